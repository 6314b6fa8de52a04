"""A bag's own poses: from /tf, or from a topic of odometry."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data import affine
from spcli.data.tensor import Array
from spcli.errors import SpcliError, listing, option, suggest
from spcli.io.poses import SECOND, Poses
from spcli.io.ros.bags import TRANSFORM_TYPES, Bag, Connection, open_bag
from spcli.io.ros.clouds import cloud_connections
from spcli.io.ros.tf import FrameTree, Track, pose_along

_ODOMETRY = "nav_msgs/msg/Odometry"
_POSES = (_ODOMETRY, "geometry_msgs/msg/PoseStamped", "geometry_msgs/msg/PoseWithCovarianceStamped")
_VEHICLE = "base_link"
_SMOOTH_WORLD = "odom"  # Unlike `map`, it does not jump when the robot relocalizes.
_WORLDS = (_SMOOTH_WORLD, "map", "world")


def read_headers(path: Path, topic: str | None) -> list[tuple[int, str]]:
    """The stamp and the frame of each cloud."""
    with open_bag(path) as bag:
        messages = bag.messages(cloud_connections(bag, topic))
        return [_header(bag.decode(raw, connection.msgtype)) for connection, _, raw in messages]


def read_bag_poses(
    path: Path,
    cloud_topic: str | None,
    pose_topic: str | None,
    world: str | None,
    of_vehicle: bool,
) -> Poses:
    """The sensor's pose at each cloud's stamp, or else the vehicle's.

    Without a topic, they come from /tf if it moves the sensor, and else from the only odometry.
    """
    headers = read_headers(path, cloud_topic)
    with open_bag(path) as bag:
        tree, chosen = _read_tree(bag), _pose_connections(bag, pose_topic)
        frames = {_VEHICLE} if of_vehicle else {frame for _, frame in headers}
        paths = {frame: _moving_path(tree, frame, world) for frame in frames}
        if all(paths.values()) and not (pose_topic and chosen):
            moving = {frame: found for frame, found in paths.items() if found}
            matrices = [pose_along(moving[_VEHICLE if of_vehicle else f], t) for t, f in headers]
        else:
            odometry = _read_odometry(bag, _only_topic(chosen, frames, world), world)
            matrices = [
                affine.compose(odometry.at(t), _mounting(tree, frame, odometry, of_vehicle, t))
                for t, frame in headers
            ]
    return Poses(matrices, [stamp for stamp, _ in headers])


def _header(message: Any) -> tuple[int, str]:
    stamp = message.header.stamp
    return stamp.sec * SECOND + stamp.nanosec, message.header.frame_id.lstrip("/")


def _numbers(position: Any, rotation: Any) -> list[float]:
    return [position.x, position.y, position.z, rotation.x, rotation.y, rotation.z, rotation.w]


def read_transforms(bag: Bag) -> Iterator[tuple[bool, list[Any]]]:
    """Each message's transforms, and whether they are static."""
    chosen = [each for each in bag.connections if each.msgtype in TRANSFORM_TYPES]
    for connection, _, raw in bag.messages(chosen):
        yield connection.topic.endswith("tf_static"), bag.decode(raw, connection.msgtype).transforms


def _read_tree(bag: Bag) -> FrameTree:
    tree = FrameTree()
    for is_static, transforms in read_transforms(bag):
        for each in transforms:
            stamp, parent = _header(each)
            track = tree.track(each.child_frame_id.lstrip("/"), parent, is_static)
            track.add(stamp, _numbers(each.transform.translation, each.transform.rotation))
    return tree


def _moving_path(
    tree: FrameTree, frame: str, world: str | None
) -> tuple[list[Track], list[Track]] | None:
    """A vehicle that stands still has a path too, if its frames reach a world by name."""
    above = tree.ancestry(frame)
    default = _SMOOTH_WORLD if _SMOOTH_WORLD in above[1:] else above[-1]
    path = tree.path(frame, world.lstrip("/") if world else default)
    if path is None or not all(track.is_fixed for tracks in path for track in tracks):
        return path
    is_published = not all(track.is_static for track in path[0])
    return path if world or (is_published and default in _WORLDS) else None


def _pose_connections(bag: Bag, topic: str | None) -> list[Connection]:
    if topic is None:
        return [each for each in bag.connections if each.msgtype == _ODOMETRY]
    known = [each for each in bag.connections if each.msgtype in (*TRANSFORM_TYPES, *_POSES)]
    named = [each for each in known if each.topic.lstrip("/") == topic.lstrip("/")]
    if not named:
        raise SpcliError(
            f"'{topic}' is neither a file nor a topic of poses",
            suggest(topic, dict.fromkeys(each.topic for each in known), "topics of poses"),
        )
    return [each for each in named if each.msgtype in _POSES]


def _only_topic(chosen: list[Connection], frames: set[str], world: str | None) -> list[Connection]:
    topics = list(dict.fromkeys(connection.topic for connection in chosen))
    if len(topics) > 1:
        raise SpcliError(
            f"several topics hold odometry: {listing(topics)}", f"Choose with {option('poses')}."
        )
    if not topics:
        within = f" in '{world}'" if world else ""
        raise SpcliError(
            f"no transform moves the frame {listing(map(repr, sorted(frames)))}{within}",
            f"Name a topic of odometry or a file of poses with {option('poses')}.",
        )
    return chosen


def _read_odometry(bag: Bag, connections: list[Connection], world: str | None) -> Track:
    track = None
    for connection, _, raw in bag.messages(connections):
        message = bag.decode(raw, connection.msgtype)
        stamp, parent = _header(message)
        track = track or Track(getattr(message, "child_frame_id", "").lstrip("/"), parent)
        pose = getattr(message.pose, "pose", message.pose)  # It may come with a covariance.
        track.add(stamp, _numbers(pose.position, pose.orientation))
    if track is None:
        raise SpcliError(f"the topic {connections[0].topic} has no messages")
    if world is not None and world.lstrip("/") != track.parent:
        raise SpcliError(
            f"{connections[0].topic} gives poses in '{track.parent}', not in '{world}'"
        )
    return track


def _mounting(tree: FrameTree, frame: str, odometry: Track, of_vehicle: bool, stamp: int) -> Array:
    """The sensor's pose in the frame that the odometry follows, which a bare pose does not name."""
    if of_vehicle or odometry.name in ("", frame):
        return np.eye(4)
    if (path := tree.path(frame, odometry.name)) is None:
        raise SpcliError(
            f"the odometry follows '{odometry.name}', the clouds are in '{frame}', and no "
            "transform joins the two",
            f"Give the sensor's pose on the vehicle with {option('sensor_pose')}.",
        )
    return pose_along(path, stamp)
