"""ROS 1 bags, ROS 2 bags and MCAP: each message of one topic of clouds is a frame."""

from spcli.io.clouds.bags.frames import count_frames, read
from spcli.io.clouds.bags.storage import Bag, Connection, open_bag

__all__ = ["Bag", "Connection", "count_frames", "open_bag", "read"]
