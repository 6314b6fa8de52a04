"""E57. Each scan is placed by its pose, and the field `scan` numbers the scans."""

import os
import re
import struct
from collections.abc import Collection, Generator, Iterator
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
from spcli.io.clouds.scans import Block, joined, placed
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
_BLOCK_POINTS = 200_000  # Of a scan, which are decoded at once.
_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_COLORS = {"colorRed": "r", "colorGreen": "g", "colorBlue": "b"}
_NAMES = _COLORS | {"nor:normalX": "nx", "nor:normalY": "ny", "nor:normalZ": "nz"}
_UNREAD = ("the scans' poses and the file's other metadata",)

Limits = tuple[float, float]


def read(path: Path, options: ReadOptions) -> Iterator[Contents]:
    head, size = read_head(path), path.stat().st_size
    if not head.startswith(b"ASTM-E57"):
        raise SpcliError("this is not an E57 file: it does not start with 'ASTM-E57'")
    declared = struct.unpack_from("<Q", head, 16)[0] if size >= _HEADER_BYTES else _HEADER_BYTES
    if declared != size:
        raise count_mismatch(declared, size, "bytes")
    try:
        with pye57.E57(os.fsencode(path)) as file:  # As bytes, the name need not be UTF-8.
            scans = [_Scan(file, number, size) for number in range(file.scan_count)]
            color_scale, crs = _unify_colors(scans), _crs(path, file.root)
            _unify_intensity(scans)
            with closing(_blocks(scans)) as blocks:  # Its reader must end before the file does.
                for part in joined(blocks, [scan.example() for scan in scans], options.at_once):
                    yield Contents(part, CloudDetails(crs=crs, unread=_UNREAD), color_scale)
    except SpcliError:
        raise
    except (libe57.E57Exception, ValueError, KeyError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise SpcliError(f"libE57 cannot read it: {cause}") from None


def _blocks(scans: list["_Scan"]) -> Generator[Block, None, None]:
    for scan in scans:
        with closing(scan.records(scan.nodes)) as records:
            yield from map(scan.decoded, records)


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


class _Scan:
    """One scan's header, and the decoding of its points."""

    def __init__(self, file: Any, number: int, file_size: int) -> None:
        self._file, self._number, self._header = file, number, file.get_header(number)
        header = self._header
        if header.point_count > 8 * file_size:
            raise SpcliError(
                f"a scan declares {header.point_count:,} points in {file_size:,} bytes"
            )
        prototype = libe57.StructureNode(header.points.prototype())
        numeric = libe57.FloatNode | libe57.IntegerNode | libe57.ScaledIntegerNode
        nodes = {name: prototype[name] for name in header.point_fields}
        self.nodes = {name: node for name, node in nodes.items() if isinstance(node, numeric)}
        self.pose = _pose(header["pose"]) if header.has_pose() else None
        self.rescaling: dict[str, tuple[Limits, Limits]] = {}  # From and to, for some fields.
        self.types: dict[str, str] = {}  # Of the rescaled fields that are whole numbers.

    def records(self, names: Collection[str]) -> Generator[Columns, None, None]:
        """These fields as they are stored, in blocks."""
        points, found = self._header.point_count, 0
        if not (points and names):
            return
        size, buffers = min(points, _BLOCK_POINTS), libe57.VectorSourceDestBuffer()
        columns = {name: np.zeros(size) for name in names}
        for name, values in columns.items():
            buffers.append(
                libe57.SourceDestBuffer(self._file.image_file, name, values, size, True, True)
            )
        with closing(self._header.points.reader(buffers)) as reader:
            while found < points and (count := reader.read()):
                found += count
                yield {n: v[:count].astype(_type_of(self.nodes[n])) for n, v in columns.items()}
        if found != points:
            raise count_mismatch(points, found)

    def example(self) -> Block:
        """A block without points."""
        return self.decoded({n: np.zeros(0, _type_of(node)) for n, node in self.nodes.items()})

    def decoded(self, fields: Columns) -> Block:
        for name, limits in self.rescaling.items():
            values = _rescaled(fields[name], *limits)
            fields[name] = quantized(values, 1, self.types[name]) if name in self.types else values
        if all(name in fields for name in _CARTESIAN):
            position, state = [fields.pop(name) for name in _CARTESIAN], "cartesianInvalidState"
        elif all(name in fields for name in _SPHERICAL):
            reach, azimuth, elevation = (fields.pop(name).astype(np.float64) for name in _SPHERICAL)
            level, state = reach * np.cos(elevation), "sphericalInvalidState"
            position = [level * np.cos(azimuth), level * np.sin(azimuth), reach * np.sin(elevation)]
        else:
            raise SpcliError(f"a scan has no coordinates. Its fields are: {listing(fields)}")
        xyz = np.stack(position, dtype=np.float64)
        if state in fields:
            xyz[:, fields[state] != 0] = np.nan  # No return, or no range.
        scan = dict(zip(AXIS_NAMES, xyz, strict=True))
        scan |= {_NAMES.get(name, name): values for name, values in fields.items()}
        return self._number, scan if self.pose is None else placed(scan, self.pose)

    def limits(self, group: str, name: str) -> Limits | None:
        """The range that the scan states for a field, or else that of the field's integers."""
        paths, node = (f"{group}/{name}Minimum", f"{group}/{name}Maximum"), self.nodes[name]
        if all(map(self._header.node.isDefined, paths)):
            low, high = (
                end.scaledValue() if isinstance(end, libe57.ScaledIntegerNode) else end.value()
                for end in (self._header.node[path] for path in paths)
            )
        elif isinstance(node, libe57.IntegerNode):
            low, high = node.minimum(), node.maximum()
        else:
            return None
        return (low, high) if 0 < high - low < 2**32 else None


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


def _rescaled(values: Array, stated: Limits, common: Limits) -> Array:
    if stated == common:
        return values
    stretched = (values.astype(np.float64) - stated[0]) * (common[1] - common[0])
    scaled: Array = stretched / (stated[1] - stated[0]) + common[0]
    return scaled


def _unify_colors(scans: list[_Scan]) -> int | None:
    """Bring all colours to the smallest usual full scale that holds every scan's, and return it."""
    channels = [
        (scan, name, scan.limits("colorLimits", name))
        for scan in scans
        for name in _COLORS
        if name in scan.nodes
    ]
    stated = [limits for _, _, limits in channels if limits]
    if not stated:
        return None
    widest = max(high - low for low, high in stated)
    scale = next((full for full in (1, 255) if widest <= full), 65535)
    kind = "u2" if scale > 255 else "u1"
    for scan, name, limits in channels:
        scan.rescaling[name] = rescaling = limits or (0, scale), (0, scale)
        if scale == 1 or (rescaling[0] == rescaling[1] and _type_of(scan.nodes[name]) == kind):
            continue
        with closing(scan.records([name])) as records:
            blocks = (_rescaled(block[name], *rescaling) for block in records)
            if all(np.array_equal(quantized(values, 1, kind), values) for values in blocks):
                scan.types[name] = kind
    return scale


def _unify_intensity(scans: list[_Scan]) -> None:
    """Where scans state different limits, bring each to the widest."""
    stated = {s: s.limits("intensityLimits", "intensity") for s in scans if "intensity" in s.nodes}
    if len(set(stated.values()) - {None}) < 2:
        return
    ranges = {s: limits for s, limits in stated.items() if limits and _is_sensor_range(s, limits)}
    for scan, limits in ranges.items():
        scan.rescaling["intensity"] = limits, max(ranges.values(), key=np.ptp)


def _is_sensor_range(scan: _Scan, limits: Limits) -> bool:
    """Some writers state the range that occurs, which says nothing of the sensor's."""
    blocks = (block["intensity"] for block in scan.records(["intensity"]))
    ends = [end for values in blocks for end in (values.min(), values.max())]
    return bool(ends) and not (limits[0] > 0 and np.allclose(limits, (np.min(ends), np.max(ends))))


def _type_of(node: Any) -> np.dtype[Any]:
    if isinstance(node, libe57.IntegerNode):
        for kind in ("u1", "i1", "u2", "i2", "u4", "i4"):
            if np.iinfo(kind).min <= node.minimum() and node.maximum() <= np.iinfo(kind).max:
                return np.dtype(kind)
    single = isinstance(node, libe57.FloatNode) and node.precision() == libe57.E57_SINGLE
    return np.dtype(np.float32 if single else np.float64)
