"""E57. Every scan is brought into the file's frame by its pose, and the field `scan` says which."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
import pye57
from pye57 import libe57

from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError
from spcli.io.clouds.records import count_mismatch
from spcli.io.files import read_head

_HEADER_BYTES = 48
_CHUNK_POINTS = 1 << 20
_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_NAMES = {"colorRed": "r", "colorGreen": "g", "colorBlue": "b"}
_NAMES |= {"nor:normalX": "nx", "nor:normalY": "ny", "nor:normalZ": "nz"}


def read(path: Path) -> dict[str, Array]:
    head, size = read_head(path), path.stat().st_size
    if not head.startswith(b"ASTM-E57"):
        raise SpcliError("this is not an E57 file: it does not start with 'ASTM-E57'")
    declared = struct.unpack_from("<Q", head, 16)[0] if size >= _HEADER_BYTES else _HEADER_BYTES
    if declared != size:
        raise count_mismatch(declared, size, "bytes")
    try:
        with pye57.E57(str(path)) as file:
            scans = [_read_scan(file, index, size) for index in range(file.scan_count)]
    except (libe57.E57Exception, ValueError, KeyError) as error:
        if isinstance(error, SpcliError):
            raise
        raise SpcliError(
            f"the E57 file is damaged ({str(error).strip().splitlines()[0]})"
        ) from None
    if not scans:
        return {axis: np.zeros(0) for axis in AXIS_NAMES}
    names = dict.fromkeys(name for scan in scans for name in scan)
    return {
        name: np.concatenate([scan.get(name, np.full(len(scan["x"]), np.nan)) for scan in scans])
        for name in names
    }


def _read_scan(file: Any, index: int, size: int) -> dict[str, Array]:
    header = file.get_header(index)
    if header.point_count > 8 * size:
        raise SpcliError(f"scan {index} declares {header.point_count:,} points in {size:,} bytes")
    fields = _read_records(file, header)
    if all(name in fields for name in _CARTESIAN):
        position, state = [fields.pop(name) for name in _CARTESIAN], "cartesianInvalidState"
    else:
        reach, azimuth, elevation = (fields.pop(name).astype(np.float64) for name in _SPHERICAL)
        level, state = reach * np.cos(elevation), "sphericalInvalidState"
        position = [level * np.cos(azimuth), level * np.sin(azimuth), reach * np.sin(elevation)]
    xyz = np.stack(position, dtype=np.float64)
    xyz[:, fields.get(state, np.zeros(xyz.shape[1])) != 0] = np.nan  # No return, or no range.
    fields = {_NAMES.get(name, name): values for name, values in fields.items()}
    if header.has_pose():
        pose = header["pose"]
        rotation = _rotation(*_members(pose, "rotation", "wxyz", (1, 0, 0, 0)))
        xyz = _turned(rotation, xyz) + _members(pose, "translation", "xyz", (0, 0, 0))[:, None]
        if {"nx", "ny", "nz"} <= fields.keys():
            normals = _turned(rotation, np.stack([fields[f"n{axis}"] for axis in AXIS_NAMES]))
            fields |= dict(zip(("nx", "ny", "nz"), normals, strict=True))
    scan = np.full(xyz.shape[1], index, np.int32)
    return {**dict(zip(AXIS_NAMES, xyz, strict=True)), **fields, "scan": scan}


def _read_records(file: Any, header: Any) -> dict[str, Array]:
    prototype = libe57.StructureNode(header.points.prototype())
    numeric = libe57.FloatNode | libe57.IntegerNode | libe57.ScaledIntegerNode
    nodes = {name: prototype[name] for name in header.point_fields}
    nodes = {name: node for name, node in nodes.items() if isinstance(node, numeric)}
    capacity, buffers = min(header.point_count, _CHUNK_POINTS), libe57.VectorSourceDestBuffer()
    chunk = np.zeros((len(nodes), capacity))
    parts = [chunk[:, :0]]
    if capacity:
        for name, values in zip(nodes, chunk, strict=True):
            buffers.append(
                libe57.SourceDestBuffer(file.image_file, name, values, capacity, True, True)
            )
        reader = header.points.reader(buffers)
        try:
            while count := reader.read():
                parts.append(chunk[:, :count].copy())
        finally:
            reader.close()
    table = np.concatenate(parts, axis=1)
    if table.shape[1] != header.point_count:
        raise count_mismatch(header.point_count, table.shape[1])
    return {
        name: values.astype(_type_of(node))
        for (name, node), values in zip(nodes.items(), table, strict=True)
    }


def _type_of(node: Any) -> np.dtype[Any]:
    if isinstance(node, libe57.IntegerNode):
        for kind in ("u1", "i1", "u2", "i2", "u4", "i4"):
            if np.iinfo(kind).min <= node.minimum() and node.maximum() <= np.iinfo(kind).max:
                return np.dtype(kind)
    single = isinstance(node, libe57.FloatNode) and node.precision() == libe57.E57_SINGLE
    return np.dtype(np.float32 if single else np.float64)


def _members(pose: Any, part: str, names: str, default: tuple[int, ...]) -> Array:
    """By name, since files store them in any order."""
    values = [pose[part][name].value() for name in names] if pose.isDefined(part) else default
    return np.array(values, np.float64)


def _rotation(w: float, x: float, y: float, z: float) -> Array:
    if not (size := w * w + x * x + y * y + z * z) > 0:
        return np.eye(3)  # Some writers leave zeros for no rotation.
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix: Array = np.eye(3) + 2 / size * (w * cross + _turned(cross, cross))
    return matrix


def _turned(matrix: Array, vectors: Array) -> Array:
    # Not matmul: BLAS picks its own order of operations on each machine.
    return np.stack(
        [row[0] * vectors[0] + row[1] * vectors[1] + row[2] * vectors[2] for row in matrix]
    )
