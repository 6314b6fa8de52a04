"""Clouds, boxes and transforms as ROS 2 messages."""

import colorsys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from rosbags.typesys import Stores, get_typestore

from spcli.data.boxes import Boxes
from spcli.data.cloud import COLORS, PointCloud
from spcli.data.elementary import sin_cos
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import warn
from spcli.io.poses import SECOND

_FIELD_TYPES = {
    np.dtype(t): n for n, t in enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"], 1)
}
_FLOAT32_REACH = 16_384  # Within it, float32 coordinates are good to half a millimetre.
_CUBE, _ADD, _DELETE_ALL = 1, 0, 3
_GOLDEN_TURN = 0.381966  # Hues this far apart never repeat.


@cache
def types() -> Any:
    return get_typestore(Stores.ROS2_HUMBLE)


def _new(kind: str, *values: Any, **named: Any) -> Any:
    return types().types[kind.replace("/", "/msg/")](*values, **named)


def header(stamp: int, frame_id: str) -> Any:
    return _new(
        "std_msgs/Header", _new("builtin_interfaces/Time", *divmod(stamp, SECOND)), frame_id
    )


def cloud_message(cloud: PointCloud, stamped: Any) -> Any:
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
        header=stamped,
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
    if xyz.dtype == np.float32 or np.abs(xyz[cloud.finite]).max(initial=0) < _FLOAT32_REACH:
        xyz = xyz.astype(np.float32)
    else:
        warn("the coordinates are too large for float32, and RViz shows no float64 points")
    columns = dict(zip(AXIS_NAMES, xyz.T, strict=True))
    columns |= {name: _ros_type(name, v) for name, v in cloud.fields.items() if name not in columns}
    if cloud.color_scale == 255 and all(columns[name].dtype == np.uint8 for name in COLORS):
        r, g, b = (columns.pop(name).astype(np.uint32) for name in COLORS)
        columns["rgb"] = (r << 16 | g << 8 | b).view(np.float32)
    return columns


def _ros_type(name: str, values: Array) -> Array:
    if values.dtype in _FIELD_TYPES:
        return values
    if values.dtype.itemsize <= 2:
        return values.astype(np.uint8 if values.dtype == bool else np.float32)
    if values.dtype.kind in "iu" and (np.abs(values) > 2**53).any():
        warn(f"PointCloud2 has no 64-bit integers, so '{name}' is rounded to float64")
    return values.astype(np.float64)


def marker_message(boxes: Boxes, classes: Sequence[str], stamped: Any) -> Any:
    """It clears the frame before, and adds a cube for each box in its class's namespace."""
    markers = [_marker(stamped, action=_DELETE_ALL, type=0)]
    halves = zip(*(values.tolist() for values in sin_cos(boxes.headings / 2)), strict=True)
    for number, (box, (sin, cos)) in enumerate(zip(boxes.records(), halves, strict=True)):
        color = colorsys.hsv_to_rgb(classes.index(box["class"]) * _GOLDEN_TURN % 1, 0.8, 1.0)
        marker = _marker(
            stamped,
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


def _marker(stamped: Any, **stated: Any) -> Any:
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
        "texture": _new("sensor_msgs/CompressedImage", header(0, ""), "", nothing),
        "uv_coordinates": [],
        "text": "",
        "mesh_resource": "",
        "mesh_file": _new("visualization_msgs/MeshFile", "", nothing),
        "mesh_use_embedded_materials": False,
    }
    return _new("visualization_msgs/Marker", header=stamped, **defaults | stated)


def transform_message(transforms: Sequence[Any], stamp: int | None = None) -> Any:
    """From the transforms of either ROS version, with a new stamp or with their own."""
    copies = []
    for each in transforms:
        time, move, turn = each.header.stamp, each.transform.translation, each.transform.rotation
        own = time.sec * SECOND + time.nanosec
        transform = _new(
            "geometry_msgs/Transform",
            _new("geometry_msgs/Vector3", move.x, move.y, move.z),
            _new("geometry_msgs/Quaternion", turn.x, turn.y, turn.z, turn.w),
        )
        stamped = header(own if stamp is None else stamp, each.header.frame_id)
        copies.append(
            _new("geometry_msgs/TransformStamped", stamped, each.child_frame_id, transform)
        )
    return _new("tf2_msgs/TFMessage", copies)
