"""A bag's own poses: from the tree of frames in /tf, or from a topic of odometry."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spcli.data import affine
from spcli.data.tensor import Array
from spcli.errors import SpcliError, listing, located, option, suggest, warn
from spcli.io.poses import SECOND, Trajectory, has_distinct_stamps, rigid_pose
from spcli.io.ros.bags import TRANSFORM_TYPES, Bag, Connection, open_bag, stamp_of
from spcli.io.ros.clouds import cloud_connections

STATIC_SUFFIX = "_static"
_SMOOTH_WORLD = "odom"  # Unlike `map`, it does not jump when the robot relocalizes.
_WORLDS = (_SMOOTH_WORLD, "map", "world", "camera_init")  # LOAM and its heirs use the last.
_VEHICLE = "base_link"
_ODOMETRY = "nav_msgs/msg/Odometry"
_POSES = (_ODOMETRY, "geometry_msgs/msg/PoseStamped", "geometry_msgs/msg/PoseWithCovarianceStamped")
_ON_TIME = SECOND // 200


class Header(NamedTuple):
    """Of one cloud. Times are in nanoseconds."""

    stamp: int
    frame: str
    recorded: int


@dataclass(frozen=True)
class Placement:
    """How to find the world pose of the clouds in one frame."""

    pose_at: Callable[[int], Array]  # From a stamp. It may raise MissingPoseError.
    is_registered: bool = False  # The clouds are in a world frame already.


def is_world(frame: str) -> bool:
    """Whether a frame has a name that ROS keeps for fixed frames, in any namespace."""
    return frame.rpartition("/")[2] in _WORLDS


def _is_vehicle(frame: str) -> bool:
    return frame.rpartition("/")[2].startswith("base_")


def read_headers(path: Path, topic: str | None) -> list[Header]:
    """The header of each cloud on a topic."""
    with open_bag(path) as bag:
        return [
            Header(stamp_of(message), _frame_of(message), recorded)
            for _, recorded, message in bag.decoded(cloud_connections(bag, topic))
        ]


def read_placements(
    path: Path,
    headers: Sequence[Header],
    topics: tuple[str | None, str | None],
    world: str | None,
    of_vehicle: bool,
    max_gap: float,
) -> dict[str, Placement]:
    """The placement of each frame that the clouds are in.

    `topics` are those of the clouds and of the poses. Without the latter, poses come from /tf if
    it moves the sensor, and else from the only odometry. With `of_vehicle` they are the vehicle's
    poses, and else the sensor's.
    """
    cloud_topic, pose_topic = topics
    world = world and world.lstrip("/")
    clock = _Clock(max_gap, all(abs(h.recorded - h.stamp) <= _ON_TIME for h in headers))
    with open_bag(path) as bag:
        named = _named_connections(bag, pose_topic) if pose_topic else []
        near = [each.topic for each in (*named, *cloud_connections(bag, cloud_topic))]
        odometry_topics = [each for each in named if each.msgtype in _POSES]
        others = [] if named else [each for each in bag.connections if each.msgtype == _ODOMETRY]

        @cache
        def tree() -> _FrameTree:
            return _read_tree(bag, _transform_connections(bag, near), clock, headers[0].recorded)

        @cache
        def odometry() -> _Link | None:
            return _read_odometry(bag, odometry_topics or others, clock, world)

        def placement(frame: str) -> Placement:
            if not odometry_topics and (
                found := _from_tree(tree(), frame, world, of_vehicle, bool(others))
            ):
                return found
            if (link := odometry()) is not None:
                return _from_odometry(link, tree, frame, of_vehicle)
            within = f" in '{world}'" if world else ""
            raise SpcliError(
                f"no transform moves the frame '{_VEHICLE if of_vehicle else frame}'{within}",
                f"Name a topic of odometry or a file of poses with {option('poses')}. If the "
                f"clouds are in the world frame already, pass {option('world_frame', frame)}.",
            )

        return {frame: placement(frame) for frame in dict.fromkeys(h.frame for h in headers)}


@dataclass(frozen=True)
class _Clock:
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


_Route = tuple[list[_Link], list[_Link]]  # From two frames up to the nearest that they share.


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

    def route(self, frame: str, target: str) -> _Route | None:
        ours, theirs = self.ancestry(frame, target), self.ancestry(target, frame)
        if (shared := next(filter(set(theirs).__contains__, ours), None)) is None:
            self.require_root(ours[-1])
            return None
        up, down = (
            [self.links[names[i]][names[i + 1]] for i in range(names.index(shared))]
            for names in (ours, theirs)
        )
        return up, down

    def require_root(self, frame: str) -> None:
        if parents := self.links.get(frame):
            raise SpcliError(
                f"the frames are no tree: '{frame}' hangs from {' and '.join(parents)}",
                f"Choose one with {option('world_frame')}, or name odometry with "
                f"{option('poses')}.",
            )

    def is_vehicles_world(self, frame: str) -> bool:
        """Whether a frame is the root in which the vehicle moves, whatever its name."""
        if frame in self.links or _is_vehicle(frame) or self.ancestry(_VEHICLE, frame)[-1] != frame:
            return False
        links, _ = self.route(_VEHICLE, frame) or ([], [])
        return not all(link.is_fixed for link in links)

    def default_world(self, frame: str) -> str:
        """`odom` if the frame is joined to it, and else the root."""
        above = self.ancestry(frame, _SMOOTH_WORLD)
        if smooth := [name for name in above if name.rpartition("/")[2] == _SMOOTH_WORLD]:
            return smooth[0]
        self.require_root(above[-1])
        is_inverted = above[-1] in self.ancestry(_SMOOTH_WORLD, None) and not is_world(above[-1])
        return _SMOOTH_WORLD if is_inverted else above[-1]


def _pose_along(route: _Route, stamp: int) -> Array:
    ends = []
    for links in route:
        pose = np.eye(4)
        for link in links:
            pose = affine.compose(link.at(stamp), pose)
        ends.append(pose)
    return affine.compose(affine.invert(ends[1]), ends[0])


def _from_tree(
    tree: _FrameTree, frame: str, world: str | None, of_vehicle: bool, has_odometry: bool
) -> Placement | None:
    """None if the transforms do not follow the vehicle, or odometry does so better."""
    is_registered = frame == world or is_world(frame) or tree.is_vehicles_world(frame)
    start = _VEHICLE if of_vehicle and not is_registered else frame
    target = world or (frame if is_registered else tree.default_world(start))
    if (route := tree.route(start, target)) is None:
        return None
    links = [*route[0], *route[1]]
    if is_registered and world is None and not any(frame in each for each in tree.links.values()):
        return None  # Nothing shows that the name means what it should.
    if all(link.is_fixed for link in links):  # It stands still, or nobody published its motion.
        is_placed = is_world(target) and not has_odometry and not all(k.is_static for k in links)
    else:  # A sensor that only turns on the vehicle still needs the vehicle's motion.
        is_placed = not (has_odometry and _is_vehicle(target))
    if world or is_registered or is_placed:
        return Placement(lambda stamp: _pose_along(route, stamp), is_registered)
    return None


def _from_odometry(
    odometry: _Link, tree: Callable[[], _FrameTree], frame: str, of_vehicle: bool
) -> Placement:
    if frame and (frame == odometry.parent or (is_world(frame) and not of_vehicle)):
        to_world = ([], []) if frame == odometry.parent else tree().route(frame, odometry.parent)
        if to_world is None:
            raise unknown_world(frame, f"poses in '{odometry.parent}'")
        return Placement(lambda stamp: _pose_along(to_world, stamp), is_registered=True)
    mounting: _Route | None = [], []
    if not of_vehicle and odometry.child not in ("", frame):
        mounting = tree().route(frame, odometry.child)
    if mounting is None:
        raise SpcliError(
            f"the odometry follows '{odometry.child}', the clouds are in '{frame}', and no "
            "transform joins the two",
            f"Give the sensor's pose on the vehicle with {option('sensor_pose')}.",
        )
    if not (of_vehicle or odometry.child):
        warn(
            f"the poses name no frame, so they are taken as those of the sensor, '{frame}'. "
            f"If they are the vehicle's, pass {option('sensor_pose')}"
        )
    return Placement(
        lambda stamp: affine.compose(odometry.at(stamp, False), _pose_along(mounting, stamp))
    )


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
    known = [each for each in bag.connections if each.msgtype in (*TRANSFORM_TYPES, *_POSES)]
    if named := [each for each in known if each.topic.lstrip("/") == topic.lstrip("/")]:
        return named
    raise SpcliError(
        f"'{topic}' is neither a file nor a topic of poses",
        suggest(topic, dict.fromkeys(each.topic for each in known), "topics of poses"),
    )


def _transform_connections(bag: Bag, near: Sequence[str]) -> list[Connection]:
    """One robot's topic of transforms and its static sibling. `near` are its other topics."""
    connections = [each for each in bag.connections if each.msgtype in TRANSFORM_TYPES]
    topics = list(dict.fromkeys(each.topic for each in connections))
    moving = [topic for topic in topics if not topic.endswith(STATIC_SUFFIX)]
    chosen = _nearest(moving, near)
    static = f"{chosen}{STATIC_SUFFIX}"
    if static not in topics:
        unpaired = [topic for topic in topics if topic.removesuffix(STATIC_SUFFIX) not in moving]
        shared = [topic for topic in topics if topic.lstrip("/") == f"tf{STATIC_SUFFIX}"]
        static = _nearest(unpaired or shared, near) or ""
    return [each for each in connections if each.topic in (chosen, static)]


def _nearest(topics: Sequence[str], near: Sequence[str]) -> str | None:
    """The topic that is named in `near`, or else the `tf` in their innermost namespace."""
    by_name = {topic.strip("/").removesuffix(STATIC_SUFFIX): topic for topic in topics}
    names = [topic.strip("/").removesuffix(STATIC_SUFFIX) for topic in near]
    for parts in (name.split("/") for name in names.copy()):
        names += ["/".join([*parts[:depth], "tf"]) for depth in range(len(parts) - 1, 0, -1)]
    if found := [by_name[name] for name in (*names, "tf") if name in by_name]:
        return found[0]
    if len(topics) > 1:
        raise SpcliError(
            f"several topics hold transforms: {listing(topics)}", f"Choose with {option('poses')}."
        )
    return next(iter(topics), None)


def transforms_of(bag: Bag, connections: Sequence[Connection]) -> Iterator[tuple[str, int, Any]]:
    """Each TransformStamped, with its topic and the time of its recording."""
    for connection, recorded, message in bag.decoded(connections):
        yield from ((connection.topic, recorded, each) for each in message.transforms)


def _read_tree(bag: Bag, connections: list[Connection], clock: _Clock, start: int) -> _FrameTree:
    """`start` is when the first cloud was recorded. Static links replace each other until then."""
    tree = _FrameTree()
    for topic, recorded, each in transforms_of(bag, connections):
        child, parent = each.child_frame_id.lstrip("/"), _frame_of(each)
        parents, is_static = tree.links.setdefault(child, {}), topic.endswith(STATIC_SUFFIX)
        link = parents.get(parent)
        if link is None or (link.is_static and (recorded <= start or not is_static)):
            link = parents[parent] = _Link(child, parent, clock, is_static)
        if link.is_static == is_static:
            link.add(stamp_of(each), recorded, each.transform.translation, each.transform.rotation)
    return tree


def _read_odometry(
    bag: Bag, connections: list[Connection], clock: _Clock, world: str | None
) -> _Link | None:
    topics = list(dict.fromkeys(connection.topic for connection in connections))
    if not topics:
        return None
    if len(topics) > 1:
        raise SpcliError(
            f"several topics hold odometry: {listing(topics)}", f"Choose with {option('poses')}."
        )
    link = None
    for _, recorded, message in bag.decoded(connections):
        frames = getattr(message, "child_frame_id", "").lstrip("/"), _frame_of(message)
        link = link or _Link(*frames, clock)
        if frames != (link.child, link.parent):
            raise SpcliError(
                f"{topics[0]} mixes poses of '{link.child}' in '{link.parent}' with those of "
                f"'{frames[0]}' in '{frames[1]}'"
            )
        pose = getattr(message.pose, "pose", message.pose)  # It may come with a covariance.
        link.add(stamp_of(message), recorded, pose.position, pose.orientation)
    if link is None:
        raise SpcliError(f"the topic {topics[0]} has no messages")
    if world not in (None, link.parent):
        raise SpcliError(f"{topics[0]} gives poses in '{link.parent}', not in '{world}'")
    return link
