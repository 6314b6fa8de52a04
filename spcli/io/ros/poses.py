"""A bag's own poses: from the tree of frames in /tf, or from a topic of odometry."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spcli.data import affine
from spcli.data.tensor import Array
from spcli.errors import SpcliError, listing, located, option, suggest, warn
from spcli.io.poses import SECOND, Trajectory, has_distinct_stamps, rigid_pose
from spcli.io.ros.bags import (
    TRANSFORM_TYPES,
    Bag,
    Connection,
    cloud_connections,
    cloud_messages,
    on_topic,
    stamp_of,
    topics_of,
)

STATIC_SUFFIX = "_static"
_SMOOTH_WORLD = "odom"  # Unlike `map`, it does not jump when the robot relocalizes.
_WORLDS = (_SMOOTH_WORLD, "map", "world", "camera_init")  # LOAM and its heirs use the last.
_VEHICLE = "base_link"
_ODOMETRY = "nav_msgs/msg/Odometry"
_POSES = (_ODOMETRY, "geometry_msgs/msg/PoseStamped", "geometry_msgs/msg/PoseWithCovarianceStamped")
_ON_TIME = SECOND // 200  # A cloud that is recorded this near its stamp has the recorder's clock.


class Header(NamedTuple):
    """A cloud's stamp and frame_id, and the time of its recording. Times are in nanoseconds."""

    stamp: int
    frame: str
    recorded: int


def is_world(frame: str) -> bool:
    """Whether a frame has a name that ROS keeps for fixed frames, in any namespace."""
    return frame.rpartition("/")[2] in _WORLDS


def _is_vehicle(frame: str) -> bool:
    return frame.rpartition("/")[2].startswith("base_")


def read_headers(path: Path, topic: str | None) -> list[Header]:
    """The header of each cloud on a topic."""
    headers = []
    for message in cloud_messages(path, topic):
        cloud = message.decode()
        headers.append(Header(stamp_of(cloud), _frame_of(cloud), message.recorded))
    return headers


class _Clock(NamedTuple):
    max_gap: float
    records_on_time: bool  # Clouds are recorded at their stamps, so those times can stand in.


class _Link:
    """The poses of a child frame in its parent."""

    def __init__(self, child: str, parent: str, clock: _Clock, is_static: bool = False) -> None:
        self.child, self.parent, self.is_static, self._clock = child, parent, is_static, clock
        self._stamps, self._recorded, self._numbers = array("q"), array("q"), array("d")

    def add(self, stamp: int, recorded: int, position: Any, rotation: Any) -> None:
        self._stamps.append(stamp)
        self._recorded.append(recorded)
        self._numbers.extend([position.x, position.y, position.z])
        self._numbers.extend([rotation.x, rotation.y, rotation.z, rotation.w])

    @cached_property
    def _poses(self) -> Array:
        return np.reshape(self._numbers, (-1, 7))

    @cached_property
    def is_fixed(self) -> bool:
        """ROS 1 repeats a fixed mounting on /tf itself, so only the values can tell."""
        return bool((self._poses == self._poses[0]).all())

    @cached_property
    def _trajectory(self) -> Trajectory:
        stamps = self._stamps
        if self._clock.records_on_time and not has_distinct_stamps(stamps, self._poses):
            stamps = self._recorded
        return Trajectory(stamps, self._poses, self._clock.max_gap)

    def at(self, stamp: int, may_be_fixed: bool = True) -> Array:
        with located(f"'{self.child or 'the sensor'}' in '{self.parent}'"):
            if may_be_fixed and self.is_fixed:
                return rigid_pose(self._poses[0])
            return self._trajectory.at(stamp)


@dataclass(frozen=True)
class Route:
    """The links from the clouds' frame to the world: up the tree, down it, and then by odometry."""

    up: Sequence[_Link] = ()
    down: Sequence[_Link] = ()  # From the world frame upwards.
    odometry: _Link | None = None
    is_registered: bool = False  # The clouds are in a world frame already.

    def pose_at(self, stamp: int) -> Array:
        """The 4x4 pose. Raises MissingPoseError where it is not known."""
        pose = affine.compose(affine.invert(_chained(self.down, stamp)), _chained(self.up, stamp))
        if self.odometry is None:
            return pose
        return affine.compose(self.odometry.at(stamp, may_be_fixed=False), pose)


def _chained(links: Sequence[_Link], stamp: int) -> Array:
    pose = np.eye(4)
    for link in links:
        pose = affine.compose(link.at(stamp), pose)
    return pose


class _FrameTree:
    def __init__(self) -> None:
        self.links: dict[str, dict[str, _Link]] = {}  # By child, then by parent.

    def ancestry(self, frame: str, target: str | None) -> list[str]:
        """The frame, its parent and so on. Of several parents, only `target` is followed."""
        frames = {frame: None}
        while parents := self.links.get(frame, {}):
            frame = target if target is not None and target in parents else next(iter(parents))
            if frame in frames or (len(parents) > 1 and frame != target):
                break
            frames[frame] = None
        return list(frames)

    def route(self, frame: str, target: str) -> Route | None:
        ours, theirs = self.ancestry(frame, target), self.ancestry(target, frame)
        if (shared := next(filter(set(theirs).__contains__, ours), None)) is None:
            self.require_root(ours[-1])
            return None
        up, down = (
            [self.links[names[i]][names[i + 1]] for i in range(names.index(shared))]
            for names in (ours, theirs)
        )
        return Route(up, down)

    def require_root(self, frame: str) -> None:
        if parents := self.links.get(frame):
            raise SpcliError(
                f"the frames are no tree: '{frame}' hangs from {' and '.join(parents)}",
                f"Choose one with {option('world_frame')}, or name odometry with "
                f"{option('poses')}.",
            )

    def vehicle_of(self, frame: str) -> str:
        """`base_link`, in the frame's namespace if there is one."""
        namespaced = f"{frame.rpartition('/')[0]}/{_VEHICLE}"
        return namespaced if namespaced in self.links else _VEHICLE

    def is_vehicles_world(self, frame: str) -> bool:
        """Whether a frame is the root in which the vehicle moves, whatever its name."""
        if frame in self.links or _is_vehicle(frame) or self.ancestry(_VEHICLE, frame)[-1] != frame:
            return False
        return not all(link.is_fixed for link in (self.route(_VEHICLE, frame) or Route()).up)

    def default_world(self, frame: str) -> str:
        """`odom` if the frame is joined to it, and else the root."""
        above = self.ancestry(frame, _SMOOTH_WORLD)
        if smooth := [name for name in above if name.rpartition("/")[2] == _SMOOTH_WORLD]:
            return smooth[0]
        self.require_root(above[-1])
        is_inverted = above[-1] in self.ancestry(_SMOOTH_WORLD, None) and not is_world(above[-1])
        return _SMOOTH_WORLD if is_inverted else above[-1]


@dataclass
class BagPoses:
    """Finds the route from each of the clouds' frames to the world, reading only what it needs."""

    bag: Bag
    headers: Sequence[Header]
    cloud_topic: str | None
    pose_topic: str | None  # The default is /tf if that moves the sensor, and else the odometry.
    world: str | None
    of_vehicle: bool  # Whether routes start at the vehicle, since the user gave the sensor's pose.
    max_gap: float

    def __post_init__(self) -> None:
        self.world = self.world and self.world.lstrip("/")
        on_time = all(abs(each.recorded - each.stamp) <= _ON_TIME for each in self.headers)
        self._clock = _Clock(self.max_gap, on_time)
        self._named = _named_connections(self.bag, self.pose_topic) if self.pose_topic else []
        named_odometry = [each for each in self._named if each.msgtype in _POSES]
        self._odometry_connections = named_odometry if self._named else self.bag.of_types(_ODOMETRY)

    def route(self, frame: str) -> Route:
        names_odometry = self._named and self._odometry_connections
        if not names_odometry and (route := self._by_transforms(frame)):
            return route
        if self._odometry_connections:
            return self._by_odometry(frame)
        within = f" in '{self.world}'" if self.world else ""
        raise SpcliError(
            f"no transform moves the frame '{_VEHICLE if self.of_vehicle else frame}'{within}",
            f"Name a topic of odometry or a file of poses with {option('poses')}. If the "
            f"clouds are in the world frame already, pass {option('world_frame', frame)}.",
        )

    def _by_transforms(self, frame: str) -> Route | None:
        """None if the transforms do not follow the vehicle, or odometry does so better."""
        tree, world, has_odometry = self._tree, self.world, bool(self._odometry_connections)
        is_registered = frame == world or is_world(frame) or tree.is_vehicles_world(frame)
        start = tree.vehicle_of(frame) if self.of_vehicle and not is_registered else frame
        target = world or (frame if is_registered else tree.default_world(start))
        if (route := tree.route(start, target)) is None:
            return None
        links = [*route.up, *route.down]
        if world:
            is_placed = True
        elif is_registered:  # The frame's name counts only if another frame hangs from it.
            is_placed = any(frame in parents for parents in tree.links.values())
        elif all(link.is_fixed for link in links):  # It stands still, or its motion is not here.
            is_static = all(link.is_static for link in links)
            is_placed = is_world(target) and not (has_odometry or is_static)
        else:  # A sensor that only turns on the vehicle still needs the vehicle's motion.
            is_placed = not (has_odometry and _is_vehicle(target))
        return replace(route, is_registered=is_registered) if is_placed else None

    def _by_odometry(self, frame: str) -> Route:
        link = self._odometry
        if frame and (frame == link.parent or (is_world(frame) and not self.of_vehicle)):
            route = Route() if frame == link.parent else self._tree.route(frame, link.parent)
            if route is None:
                raise unknown_world(frame, f"poses in '{link.parent}'")
            return replace(route, is_registered=True)
        if not (self.of_vehicle or link.child):
            warn(
                f"the poses name no frame, so they are taken as those of the sensor, '{frame}'. "
                f"If they are the vehicle's, pass {option('sensor_pose')}"
            )
        if self.of_vehicle or link.child in ("", frame):
            return Route(odometry=link)
        if (mounting := self._tree.route(frame, link.child)) is None:
            raise SpcliError(
                f"the odometry follows '{link.child}', the clouds are in '{frame}', and no "
                "transform joins the two",
                f"Give the sensor's pose on the vehicle with {option('sensor_pose')}.",
            )
        return replace(mounting, odometry=link)

    @cached_property
    def _tree(self) -> _FrameTree:
        """Static links replace each other until the first cloud is recorded."""
        near = topics_of([*self._named, *cloud_connections(self.bag, self.cloud_topic)])
        tree, start = _FrameTree(), self.headers[0].recorded
        for topic, recorded, each in transforms_of(self.bag, _robots_transforms(self.bag, near)):
            child, parent = each.child_frame_id.lstrip("/"), _frame_of(each)
            parents, is_static = tree.links.setdefault(child, {}), topic.endswith(STATIC_SUFFIX)
            link, pose = parents.get(parent), each.transform
            if link is None or (link.is_static and (recorded <= start or not is_static)):
                link = parents[parent] = _Link(child, parent, self._clock, is_static)
            if link.is_static == is_static:
                link.add(stamp_of(each), recorded, pose.translation, pose.rotation)
        return tree

    @cached_property
    def _odometry(self) -> _Link:
        topic, link = _only_topic(topics_of(self._odometry_connections), "odometry"), None
        for message in self.bag.messages(self._odometry_connections):
            each = message.decode()
            frames = getattr(each, "child_frame_id", "").lstrip("/"), _frame_of(each)
            link = link or _Link(*frames, self._clock)
            if frames != (link.child, link.parent):
                raise SpcliError(
                    f"{topic} mixes poses of '{link.child}' in '{link.parent}' with those of "
                    f"'{frames[0]}' in '{frames[1]}'"
                )
            pose = getattr(each.pose, "pose", each.pose)  # It may come with a covariance.
            link.add(stamp_of(each), message.recorded, pose.position, pose.orientation)
        if link is None:
            raise SpcliError(f"the topic {topic} has no messages")
        if self.world not in (None, link.parent):
            raise SpcliError(f"{topic} gives poses in '{link.parent}', not in '{self.world}'")
        return link


def unknown_world(frame: str, poses: str) -> SpcliError:
    """The error for clouds whose frame is named as a world, but not as that of the poses."""
    return SpcliError(
        f"the clouds are in '{frame}', so they seem to be placed already, and {poses} would move "
        "them again",
        f"If so, pass {option('world_frame', frame)} without {option('poses')}. If they are in "
        f"the sensor's frame, pass {option('sensor_pose', '0,0,0,0,0,0,1')}.",
    )


def _frame_of(message: Any) -> str:
    return str(message.header.frame_id).lstrip("/")


def _named_connections(bag: Bag, topic: str) -> list[Connection]:
    known = bag.of_types(*TRANSFORM_TYPES, *_POSES)
    if named := on_topic(known, topic):
        return named
    hint = suggest(topic, topics_of(known), "topics of poses")
    raise SpcliError(f"'{topic}' is neither a file nor a topic of poses", hint)


def _robots_transforms(bag: Bag, near: Sequence[str]) -> list[Connection]:
    """One robot's topic of transforms and its static sibling. `near` are its other topics."""
    topics = topics_of(connections := bag.of_types(*TRANSFORM_TYPES))
    moving = [topic for topic in topics if not topic.endswith(STATIC_SUFFIX)]
    chosen = _nearest(moving, near)
    static: str | None = f"{chosen}{STATIC_SUFFIX}"
    if static not in topics:
        unpaired = [topic for topic in topics if topic.removesuffix(STATIC_SUFFIX) not in moving]
        shared = [topic for topic in topics if topic.lstrip("/") == f"tf{STATIC_SUFFIX}"]
        static = _nearest(unpaired or shared, near)
    return [each for each in connections if each.topic in (chosen, static)]


def _nearest(topics: Sequence[str], near: Sequence[str]) -> str | None:
    """The topic that is named in `near`, or else the `tf` in their innermost namespace."""
    by_name = {topic.strip("/").removesuffix(STATIC_SUFFIX): topic for topic in topics}
    names = [topic.strip("/").removesuffix(STATIC_SUFFIX) for topic in near]
    for parts in (name.split("/") for name in names.copy()):
        names += ["/".join([*parts[:depth], "tf"]) for depth in range(len(parts) - 1, 0, -1)]
    found = [by_name[name] for name in (*names, "tf") if name in by_name]
    return found[0] if found else _only_topic(topics, "transforms")


def _only_topic(topics: Sequence[str], what: str) -> str | None:
    if len(topics) > 1:
        raise SpcliError(
            f"several topics hold {what}: {listing(topics)}", f"Choose with {option('poses')}."
        )
    return next(iter(topics), None)


def transforms_of(bag: Bag, connections: Sequence[Connection]) -> Iterator[tuple[str, int, Any]]:
    """Each TransformStamped, with its topic and the time of its recording."""
    for message in bag.messages(connections):
        for transform in message.decode().transforms:
            yield message.connection.topic, message.recorded, transform
