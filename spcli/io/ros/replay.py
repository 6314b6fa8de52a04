"""An MCAP file in ROS 2's profile. Each message is logged at its own stamp."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mcap.writer import Writer

from spcli.data.boxes import Boxes
from spcli.data.cloud import PointCloud
from spcli.errors import SpcliError, warn
from spcli.io.files import atomic_write
from spcli.io.poses import SECOND
from spcli.io.ros import messages
from spcli.io.ros.bags import open_bag
from spcli.io.ros.poses import read_transforms

FORMAT_VERSION = 1
POINTS_TOPIC, BOXES_TOPIC, TRANSFORMS_TOPIC = "/spcli/points", "/spcli/boxes", "/tf"

# For clouds from files, which have neither a stamp nor a frame.
_DEFAULT_FRAME, _DEFAULT_PERIOD = "lidar", SECOND // 10
_LAST_STAMP = 2**31 * SECOND


class BagWriter:
    def __init__(self, writer: Writer, classes: Sequence[str]) -> None:
        self._writer, self._classes = writer, classes
        self._channels: dict[str, int] = {}
        self._static: dict[str, Any] = {}
        self._next_stamp = _DEFAULT_PERIOD  # To ROS, a stamp of zero means "the latest".

    def copy_transforms(self, path: Path) -> None:
        """A viewer needs them to place the clouds in the world."""
        try:
            for static, transforms in _transforms(path):
                if static:
                    self._static |= {each.child_frame_id: each for each in transforms}
                elif transforms:
                    time = transforms[0].header.stamp
                    stamp = max(time.sec * SECOND + time.nanosec, 0)
                    self._add(TRANSFORMS_TOPIC, stamp, messages.transform_message(transforms))
        except SpcliError as error:
            warn(f"{path}: not all of its transforms are copied: {error.message}")

    def add_frame(self, cloud: PointCloud, boxes: Boxes | None) -> None:
        stamp = self._next_stamp if cloud.details.stamp is None else cloud.details.stamp
        if not 0 <= stamp < _LAST_STAMP:
            raise SpcliError(f"ROS has no stamp for {cloud.source}'s time, {stamp / SECOND:g} s")
        self._next_stamp = stamp + _DEFAULT_PERIOD
        frame_id = cloud.details.frame_id
        header = messages.header(stamp, _DEFAULT_FRAME if frame_id is None else frame_id)
        if self._static:  # Repeated on /tf, they need no latching, and survive seeking.
            repeated = messages.transform_message(list(self._static.values()), stamp)
            self._add(TRANSFORMS_TOPIC, stamp, repeated)
        self._add(POINTS_TOPIC, stamp, messages.cloud_message(cloud, header))
        if boxes is not None:
            self._add(BOXES_TOPIC, stamp, messages.marker_message(boxes, self._classes, header))

    def _add(self, topic: str, stamp: int, message: Any) -> None:
        kind, types = message.__msgtype__, messages.types()
        if topic not in self._channels:
            definition = types.generate_msgdef(kind, ros_version=2)[0]
            schema = self._writer.register_schema(kind, "ros2msg", definition.encode())
            self._channels[topic] = self._writer.register_channel(
                topic, "cdr", schema, {"offered_qos_profiles": ""}
            )
        data = bytes(types.serialize_cdr(message, kind))
        self._writer.add_message(self._channels[topic], stamp, data, stamp)


def _transforms(path: Path) -> Iterator[tuple[bool, list[Any]]]:
    """As a generator, so that an error in writing is not taken for a damaged input."""
    with open_bag(path) as bag:
        yield from read_transforms(bag)


@contextmanager
def writing_bag(path: Path, classes: Sequence[str]) -> Iterator[BagWriter]:
    """The classes settle the colours of the boxes."""
    with atomic_write(path) as file:
        writer = Writer(file)
        writer.start(profile="ros2", library="spcli")
        writer.add_metadata("spcli", {"format_version": str(FORMAT_VERSION)})
        yield BagWriter(writer, classes)
        writer.finish()  # type: ignore[no-untyped-call]
