"""E57. Each scan is placed by its pose, and the field `scan` numbers the scans."""

import os
import re
import struct
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data import affine
from spcli.data.cloud import CloudDetails
from spcli.data.crs import Crs
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing, option, warn
from spcli.io.clouds.columns import quantized
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.clouds.records import count_mismatch
from spcli.io.clouds.scans import joined, placed
from spcli.io.files import read_head

try:
    import pye57
    from pye57 import libe57
except ImportError as error:
    raise SpcliError(
        f"reading E57 needs pye57, which does not load here: {error}",
        "Run `pip install pye57`, which needs a compiler and Xerces-C where it has no wheel, "
        "or convert the file: pdal translate in.e57 out.laz",
    ) from None

_HEADER_BYTES = 48
_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_COLORS = {"colorRed": "r", "colorGreen": "g", "colorBlue": "b"}
_NAMES = _COLORS | {"nor:normalX": "nx", "nor:normalY": "ny", "nor:normalZ": "nz"}

Limits = tuple[float, float]


def read(path: Path, _: ReadOptions) -> Contents:
    head, size = read_head(path), path.stat().st_size
    if not head.startswith(b"ASTM-E57"):
        raise SpcliError("this is not an E57 file: it does not start with 'ASTM-E57'")
    declared = struct.unpack_from("<Q", head, 16)[0] if size >= _HEADER_BYTES else _HEADER_BYTES
    if declared != size:
        raise count_mismatch(declared, size, "bytes")
    try:
        with pye57.E57(os.fsencode(path)) as file:  # As bytes, the name need not be UTF-8.
            headers = [file.get_header(index) for index in range(file.scan_count)]
            scans = [_read_scan(file, header, size) for header in headers]
            color_scale = _unify_colors(scans, headers)
            _unify_intensity(scans, headers)
            crs = _crs(path, file.root)
    except SpcliError:
        raise
    except (libe57.E57Exception, ValueError, KeyError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise SpcliError(f"libE57 cannot read it: {cause}") from None
    details = CloudDetails(crs=crs, unread=("the scans' poses and the file's other metadata",))
    return Contents(joined(scans), details, color_scale)


def _crs(path: Path, root: Any) -> Crs | None:
    """The CRS in `coordinateMetadata`, unless it contradicts the metres that E57 prescribes."""
    text = root["coordinateMetadata"].value() if root.isDefined("coordinateMetadata") else ""
    if not re.match(r"\s*(EPSG:[0-9]|[A-Z_]+ ?[(\[])", text, re.IGNORECASE):
        return None  # Writers also put their own name, or the like, there.
    crs = Crs(str(path), text.strip())
    if crs.units is not None and crs.units.metres != (1, 1, 1):
        warn(
            f"{path}: E57's coordinates are in metres, but its CRS, {crs.name}, is in {crs.units}. "
            f"They are read as metres, with no CRS. If they are not, pass {option('units')}"
        )
        return None
    return crs


def _read_scan(file: Any, header: Any, size: int) -> Columns:
    if header.point_count > 8 * size:
        raise SpcliError(f"a scan declares {header.point_count:,} points in {size:,} bytes")
    fields = _read_records(file, header)
    if all(name in fields for name in _CARTESIAN):
        position, state = [fields.pop(name) for name in _CARTESIAN], "cartesianInvalidState"
    elif all(name in fields for name in _SPHERICAL):
        reach, azimuth, elevation = (fields.pop(name).astype(np.float64) for name in _SPHERICAL)
        level, state = reach * np.cos(elevation), "sphericalInvalidState"
        position = [level * np.cos(azimuth), level * np.sin(azimuth), reach * np.sin(elevation)]
    else:
        raise SpcliError(f"a scan has no coordinates. Its fields are: {listing(fields)}")
    xyz = np.stack(position, dtype=np.float64)
    xyz[:, fields.get(state, np.zeros(xyz.shape[1])) != 0] = np.nan  # No return, or no range.
    scan = dict(zip(AXIS_NAMES, xyz, strict=True))
    scan |= {_NAMES.get(name, name): values for name, values in fields.items()}
    return placed(scan, _pose(header["pose"])) if header.has_pose() else scan


def _pose(node: Any) -> Array:
    """A scan's 4x4 pose. Members are read by name, since files store them in any order."""
    (w, x, y, z), translation = (
        [node[part][name].value() if node.isDefined(part) else 0 for name in names]
        for part, names in (("rotation", "wxyz"), ("translation", "xyz"))
    )
    pose, cross = np.eye(4), np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]], np.float64)
    if (size := w * w + x * x + y * y + z * z) > 0:  # Some writers leave zeros for no rotation.
        pose[:3, :3] += 2 / size * (w * cross + affine.turned(cross, cross.T).T)
    pose[:3, 3] = translation
    return pose


def _limits(header: Any, group: str, name: str) -> Limits | None:
    """The range that a scan states for a field, or else that of the field's integers."""
    paths = f"{group}/{name}Minimum", f"{group}/{name}Maximum"
    node = libe57.StructureNode(header.points.prototype())[name]
    if all(map(header.node.isDefined, paths)):
        low, high = (
            end.scaledValue() if isinstance(end, libe57.ScaledIntegerNode) else end.value()
            for end in (header.node[path] for path in paths)
        )
    elif isinstance(node, libe57.IntegerNode):
        low, high = node.minimum(), node.maximum()
    else:
        return None
    return (low, high) if 0 < high - low < 2**32 else None


def _rescaled(values: Array, stated: Limits, common: Limits) -> Array:
    if stated == common:
        return values
    stretched = (values.astype(np.float64) - stated[0]) * (common[1] - common[0])
    scaled: Array = stretched / (stated[1] - stated[0]) + common[0]
    return scaled


def _unify_colors(scans: list[Columns], headers: list[Any]) -> int | None:
    """Bring all colours to the smallest usual full scale that holds every scan's, and return it."""
    channels = [
        (scan, color, _limits(header, "colorLimits", name))
        for scan, header in zip(scans, headers, strict=True)
        for name, color in _COLORS.items()
        if color in scan
    ]
    stated = [limits for _, _, limits in channels if limits]
    if not stated:
        return None
    widest = max(high - low for low, high in stated)
    scale = next((full for full in (1, 255) if widest <= full), 65535)
    for scan, color, limits in channels:
        values = _rescaled(scan[color], limits or (0, scale), (0, scale))
        whole = quantized(values, 1, "u2" if scale > 255 else "u1")
        scan[color] = whole if scale > 1 and np.array_equal(whole, values) else values
    return scale


def _unify_intensity(scans: list[Columns], headers: list[Any]) -> None:
    """Where scans state different limits, bring each to the widest."""
    stated = []
    for scan, header in zip(scans, headers, strict=True):
        values = scan.get("intensity", np.zeros(0))
        limits = _limits(header, "intensityLimits", "intensity") if len(values) else None
        # Some writers state the range that occurs, which says nothing of the sensor's.
        if limits and not (limits[0] > 0 and np.allclose(limits, (values.min(), values.max()))):
            stated.append((scan, limits))
    widest = max((limits for _, limits in stated), key=np.ptp, default=(0, 1))
    for scan, limits in stated:
        scan["intensity"] = _rescaled(scan["intensity"], limits, widest)


def _read_records(file: Any, header: Any) -> dict[str, Array]:
    prototype = libe57.StructureNode(header.points.prototype())
    numeric = libe57.FloatNode | libe57.IntegerNode | libe57.ScaledIntegerNode
    nodes = {name: prototype[name] for name in header.point_fields}
    nodes = {name: node for name, node in nodes.items() if isinstance(node, numeric)}
    points, buffers = header.point_count, libe57.VectorSourceDestBuffer()
    columns = {name: np.zeros(points) for name in nodes}
    if points:
        for name, values in columns.items():
            buffers.append(
                libe57.SourceDestBuffer(file.image_file, name, values, points, True, True)
            )
        with closing(header.points.reader(buffers)) as reader:
            if (found := reader.read()) != points:
                raise count_mismatch(points, found)
    return {name: columns[name].astype(_type_of(node), copy=False) for name, node in nodes.items()}


def _type_of(node: Any) -> np.dtype[Any]:
    if isinstance(node, libe57.IntegerNode):
        for kind in ("u1", "i1", "u2", "i2", "u4", "i4"):
            if np.iinfo(kind).min <= node.minimum() and node.maximum() <= np.iinfo(kind).max:
                return np.dtype(kind)
    single = isinstance(node, libe57.FloatNode) and node.precision() == libe57.E57_SINGLE
    return np.dtype(np.float32 if single else np.float64)
