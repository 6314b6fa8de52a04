"""Writing clouds, boxes and transforms as a bag to replay: an MCAP file in ROS 2's profile."""

import colorsys
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from mcap.writer import Writer
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_typestore

from spcli.data.boxes import Boxes
from spcli.data.cloud import COLORS, PointCloud
from spcli.data.elementary import sin_cos
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located
from spcli.io.files import atomic_write
from spcli.io.poses import SECOND
from spcli.io.ros.bags import TRANSFORM_TYPES, open_bag, stamp_of, topics_of
from spcli.io.ros.poses import STATIC_SUFFIX, transforms_of

FORMAT_VERSION = 1
POINTS_TOPIC, BOXES_TOPIC, TRANSFORMS_TOPIC = "/spcli/points", "/spcli/boxes", "/tf"

# For clouds from files, which have neither a stamp nor a frame.
_DEFAULT_FRAME, _DEFAULT_PERIOD = "lidar", SECOND // 10
_LAST_STAMP = 2**31 * SECOND
_LONGEST_PAUSE = 24 * 3600 * SECOND  # Frames further apart have different clocks.
_MARGIN = 10 * SECOND  # Transforms are copied from this long before the first frame, and after.
_FIELD_TYPES = {
    np.dtype(t): n for n, t in enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"], 1)
}
_FLOAT32_REACH = 16_384  # Within it, float32 coordinates are good to half a millimetre.
_CUBE, _DELETE_ALL = 1, 3  # A marker's type, and a marker's action.
_GOLDEN_TURN = 0.381966  # Hues this far apart never repeat.


class BagWriter:
    """Records each message at its stamp. A box's place in `classes` gives its colour."""

    def __init__(self, writer: Writer, classes: Sequence[str]) -> None:
        self._writer, self._classes = writer, classes
        self._channels: dict[str, int] = {}
        self._latest: int | None = None

    def add_frame(self, cloud: PointCloud, boxes: Boxes | None) -> int:
        """Append a cloud with its boxes, and return the stamp that they got."""
        stamp = cloud.details.stamp
        if stamp is None:  # The first is not at zero, which to ROS means "the latest".
            stamp = (self._latest or 0) + _DEFAULT_PERIOD
        if not 0 <= stamp < _LAST_STAMP:
            raise SpcliError(f"ROS has no stamp for {cloud.source}'s time, {stamp / SECOND:g} s")
        if self._latest is not None and abs(stamp - self._latest) > _LONGEST_PAUSE:
            raise SpcliError(
                f"{cloud.source} is stamped {stamp / SECOND:.3f} s, over a day from the "
                f"{self._latest / SECOND:.3f} s of the frame before, so a replay would stall",
                "Write a bag for each recording, or a folder with a file for each frame.",
            )
        self._latest, frame_id = stamp, cloud.details.frame_id
        header = _header(stamp, _DEFAULT_FRAME if frame_id is None else frame_id)
        self._add(POINTS_TOPIC, stamp, _cloud_message(cloud, header))
        if boxes is not None:
            self._add(BOXES_TOPIC, stamp, _marker_message(boxes, self._classes, header))
        return stamp

    def copy_transforms(self, path: Path, stamps: Sequence[int]) -> None:
        """Copy a bag's transforms around its frames' `stamps`, for a viewer to place the clouds."""
        start, end = max(min(stamps) - _MARGIN, 0), max(stamps) + _MARGIN
        static: dict[str, dict[str, Any]] = defaultdict(dict)
        for topic, is_static, recorded, transform in _transforms(path):
            if is_static:
                static[topic][transform.child_frame_id] = transform
                continue
            stamp = stamp_of(transform)
            if stamp == 0 or not start <= stamp <= end:  # The publisher may have another clock.
                stamp = recorded if stamp else min(max(recorded, start), end)
            if start <= stamp <= end:
                self._add_transforms(topic, stamp, [transform])
        for topic, transforms in static.items():
            for stamp in stamps:  # Repeated, they need no latching, and survive seeking.
                self._add_transforms(topic, stamp, transforms.values())

    def _add_transforms(self, topic: str, stamp: int, transforms: Iterable[Any]) -> None:
        """With a new header, ROS 1's transforms have the same fields as ROS 2's."""
        stamped = [replace(t, header=_header(stamp, t.header.frame_id)) for t in transforms]
        self._add(topic, stamp, _new("tf2_msgs/TFMessage", stamped))

    def _add(self, topic: str, stamp: int, message: Any) -> None:
        kind = message.__msgtype__
        if topic not in self._channels:
            definition = _types().generate_msgdef(kind, ros_version=2)[0]
            schema = self._writer.register_schema(kind, "ros2msg", definition.encode())
            self._channels[topic] = self._writer.register_channel(
                topic, "cdr", schema, {"offered_qos_profiles": ""}
            )
        data = bytes(_types().serialize_cdr(message, kind))
        self._writer.add_message(self._channels[topic], stamp, data, stamp)


@contextmanager
def writing_bag(path: Path, classes: Sequence[str]) -> Iterator[BagWriter]:
    """The file appears once the context ends without an error."""
    with atomic_write(path) as file:
        writer = Writer(file)
        writer.start(profile="ros2", library="spcli")
        writer.add_metadata("spcli", {"format_version": str(FORMAT_VERSION)})
        yield BagWriter(writer, classes)
        writer.finish()  # type: ignore[no-untyped-call]


def _transforms(path: Path) -> Iterator[tuple[str, bool, int, Any]]:
    """Each transform with its new topic, whether it is static, and the time of its recording.

    Several robots keep their topics apart. This is a generator so that an error in writing is not
    taken for a damaged input.
    """
    with located(path), open_bag(path) as bag:
        connections = bag.of_types(*TRANSFORM_TYPES)
        robots = sum(not topic.endswith(STATIC_SUFFIX) for topic in topics_of(connections))
        for topic, recorded, transform in transforms_of(bag, connections):
            target = topic.removesuffix(STATIC_SUFFIX) if robots > 1 else TRANSFORMS_TOPIC
            yield target, topic.endswith(STATIC_SUFFIX), recorded, transform


@cache
def _types() -> Any:
    return get_typestore(Stores.ROS2_HUMBLE)


def _new(kind: str, *values: Any, **named: Any) -> Any:
    return _types().types[kind.replace("/", "/msg/")](*values, **named)


def _blank(msgtype: str) -> Any:
    """A message in which every number is zero, and every text and list is empty."""
    values: list[object] = []
    for _, (node, detail) in _types().fielddefs[msgtype][1]:
        if node == Nodetype.BASE:
            values.append("" if detail[0] == "string" else 0)
        else:
            values.append(_blank(detail) if node == Nodetype.NAME else np.zeros(0, np.uint8))
    return _types().types[msgtype](*values)


def _header(stamp: int, frame_id: str) -> Any:
    time = _new("builtin_interfaces/Time", *divmod(stamp, SECOND))
    return _new("std_msgs/Header", time, frame_id)


def _cloud_message(cloud: PointCloud, header: Any) -> Any:
    columns = _columns(cloud)
    layout = np.dtype([(name, v.dtype, v.shape[1:]) for name, v in columns.items()], align=True)
    points, fields = np.zeros(len(cloud), layout), []
    places: Any = layout.fields
    for name, values in columns.items():
        points[name] = values
        layout_of_field = places[name][1], _FIELD_TYPES[values.dtype], math.prod(values.shape[1:])
        fields.append(_new("sensor_msgs/PointField", name, *layout_of_field))
    width, height = cloud.details.organized or (len(cloud), 1)
    return _new(
        "sensor_msgs/PointCloud2",
        header=header,
        height=height,
        width=width,
        fields=fields,
        is_bigendian=False,
        point_step=layout.itemsize,
        row_step=layout.itemsize * width,
        data=points.view(np.uint8),
        is_dense=bool(cloud.finite.all()),
    )


def _columns(cloud: PointCloud) -> dict[str, Array]:
    """In the types that PointCloud2 has. Viewers want float32 positions and packed colours."""
    xyz = cloud.xyz
    if np.abs(xyz[cloud.finite]).max(initial=0) < _FLOAT32_REACH:
        xyz = xyz.astype(np.float32)
    columns = dict(zip(AXIS_NAMES, xyz.T, strict=True))
    for name, values in cloud.fields.items():
        columns |= {} if name in columns else _in_ros_types(name, values)
    if cloud.color_scale == 255 and all(columns[name].dtype == np.uint8 for name in COLORS):
        r, g, b = (columns.pop(name).astype(np.uint32) for name in COLORS)
        columns["rgb"] = (r << 16 | g << 8 | b).view(np.float32)
    return columns


def _in_ros_types(name: str, values: Array) -> dict[str, Array]:
    """Humble has no 64-bit integers, so those that float64 would round are split in two."""
    if values.dtype in _FIELD_TYPES:
        return {name: values}
    if values.dtype.itemsize <= 2:
        return {name: values.astype(np.uint8 if values.dtype == bool else np.float32)}
    if values.dtype.kind in "iu" and (np.abs(values) > 2**53).any():
        high = (values >> 32).astype(f"{values.dtype.kind}4")
        return {f"{name}_high": high, f"{name}_low": values.astype(np.uint32)}
    return {name: values.astype(np.float64)}


def _marker_message(boxes: Boxes, classes: Sequence[str], header: Any) -> Any:
    """A marker that clears the previous frame, then a cube for each box, named by its class."""
    blank = _blank("visualization_msgs/msg/Marker")
    blank.header, blank.pose.orientation.w = header, 1.0
    markers, (sines, cosines) = [replace(blank, action=_DELETE_ALL)], sin_cos(boxes.headings / 2)
    for row, box in enumerate(boxes.records()):
        color = colorsys.hsv_to_rgb(classes.index(box["class"]) * _GOLDEN_TURN % 1, 0.8, 1.0)
        rotation = _new("geometry_msgs/Quaternion", 0.0, 0.0, sines[row], cosines[row])
        cube = replace(
            blank,
            type=_CUBE,
            ns=box["class"],
            id=row,
            pose=_new("geometry_msgs/Pose", _new("geometry_msgs/Point", *box["center"]), rotation),
            scale=_new("geometry_msgs/Vector3", *box["size"]),
            color=_new("std_msgs/ColorRGBA", *color, 0.5),
            text=f"{box['class']} {box['score']:.3f}",
        )
        markers.append(cube)
    return _new("visualization_msgs/MarkerArray", markers)
