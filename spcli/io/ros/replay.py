"""Writing clouds, boxes and transforms as a bag to replay: an MCAP file in ROS 2's profile."""

import colorsys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from mcap.writer import Writer
from rosbags.typesys import Stores, get_typestore

from spcli.data.boxes import Boxes
from spcli.data.cloud import COLORS, PointCloud
from spcli.data.elementary import sin_cos
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located
from spcli.io.files import atomic_write
from spcli.io.poses import SECOND
from spcli.io.ros.bags import TRANSFORM_TYPES, open_bag, stamp_of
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
_CUBE, _ADD, _DELETE_ALL = 1, 0, 3
_GOLDEN_TURN = 0.381966  # Hues this far apart never repeat.


class BagWriter:
    """Records each message at its stamp. `classes` settle the colours of the boxes."""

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
            stamp = stamp_of(transform)
            if is_static:
                static[topic][transform.child_frame_id] = transform
                continue
            if stamp == 0 or not start <= stamp <= end:  # The publisher may have another clock.
                stamp = recorded if stamp else min(max(recorded, start), end)
            if start <= stamp <= end:
                self._add(topic, stamp, _transform_message([transform], stamp))
        for topic, transforms in static.items():
            for stamp in stamps:  # Repeated, they need no latching, and survive seeking.
                self._add(topic, stamp, _transform_message(list(transforms.values()), stamp))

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
        connections = [each for each in bag.connections if each.msgtype in TRANSFORM_TYPES]
        is_one_robot = (
            sum(not t.endswith(STATIC_SUFFIX) for t in {c.topic for c in connections}) < 2
        )
        for topic, recorded, transform in transforms_of(bag, connections):
            target = TRANSFORMS_TOPIC if is_one_robot else topic.removesuffix(STATIC_SUFFIX)
            yield target, topic.endswith(STATIC_SUFFIX), recorded, transform


@cache
def _types() -> Any:
    return get_typestore(Stores.ROS2_HUMBLE)


def _new(kind: str, *values: Any, **named: Any) -> Any:
    return _types().types[kind.replace("/", "/msg/")](*values, **named)


def _header(stamp: int, frame_id: str) -> Any:
    return _new(
        "std_msgs/Header", _new("builtin_interfaces/Time", *divmod(stamp, SECOND)), frame_id
    )


def _cloud_message(cloud: PointCloud, header: Any) -> Any:
    columns = _columns(cloud)
    layout = np.dtype([(name, v.dtype, v.shape[1:]) for name, v in columns.items()], align=True)
    points, fields = np.zeros(len(cloud), layout), []
    places: Any = layout.fields
    for name, values in columns.items():
        points[name] = values
        offset, count = places[name][1], int(np.prod(values.shape[1:]))
        fields.append(
            _new("sensor_msgs/PointField", name, offset, _FIELD_TYPES[values.dtype], count)
        )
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
    markers = [_marker(header, action=_DELETE_ALL, type=0)]
    halves = zip(*(values.tolist() for values in sin_cos(boxes.headings / 2)), strict=True)
    for number, (box, (sin, cos)) in enumerate(zip(boxes.records(), halves, strict=True)):
        color = colorsys.hsv_to_rgb(classes.index(box["class"]) * _GOLDEN_TURN % 1, 0.8, 1.0)
        marker = _marker(
            header,
            ns=box["class"],
            id=number,
            pose=_pose(box["center"], (0.0, 0.0, sin, cos)),
            scale=_new("geometry_msgs/Vector3", *box["size"]),
            color=_new("std_msgs/ColorRGBA", *color, 0.5),
            text=f"{box['class']} {box['score']:.3f}",
        )
        markers.append(marker)
    return _new("visualization_msgs/MarkerArray", markers)


def _pose(position: Sequence[float], rotation: Sequence[float]) -> Any:
    point = _new("geometry_msgs/Point", *position)
    return _new("geometry_msgs/Pose", point, _new("geometry_msgs/Quaternion", *rotation))


def _marker(header: Any, **stated: Any) -> Any:
    nothing = np.zeros(0, np.uint8)
    defaults = {
        "ns": "",
        "id": 0,
        "type": _CUBE,
        "action": _ADD,
        "pose": _pose((0.0, 0.0, 0.0), (0.0, 0.0, 0.0, 1.0)),
        "scale": _new("geometry_msgs/Vector3", 0.0, 0.0, 0.0),
        "color": _new("std_msgs/ColorRGBA", 0.0, 0.0, 0.0, 0.0),
        "lifetime": _new("builtin_interfaces/Duration", 0, 0),
        "frame_locked": False,
        "points": [],
        "colors": [],
        "texture_resource": "",
        "texture": _new("sensor_msgs/CompressedImage", _header(0, ""), "", nothing),
        "uv_coordinates": [],
        "text": "",
        "mesh_resource": "",
        "mesh_file": _new("visualization_msgs/MeshFile", "", nothing),
        "mesh_use_embedded_materials": False,
    }
    return _new("visualization_msgs/Marker", header=header, **defaults | stated)


def _transform_message(transforms: Sequence[Any], stamp: int) -> Any:
    """A TFMessage with a new stamp, from the transforms of either ROS version."""
    copies = []
    for each in transforms:
        move, turn = each.transform.translation, each.transform.rotation
        transform = _new(
            "geometry_msgs/Transform",
            _new("geometry_msgs/Vector3", move.x, move.y, move.z),
            _new("geometry_msgs/Quaternion", turn.x, turn.y, turn.z, turn.w),
        )
        header = _header(stamp, each.header.frame_id)
        copies.append(
            _new("geometry_msgs/TransformStamped", header, each.child_frame_id, transform)
        )
    return _new("tf2_msgs/TFMessage", copies)
