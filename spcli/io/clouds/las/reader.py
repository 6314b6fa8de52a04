"""Reading LAS and LAZ in parts. A field is decoded from the point records when it is first used."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import laspy
import numpy as np

from spcli.data.cloud import EXACT_PREFIX, CloudDetails, Fields, PointCloud
from spcli.data.crs import Crs
from spcli.data.tensor import AXIS_NAMES, Array, read_only
from spcli.io.clouds.columns import stands_for
from spcli.io.clouds.contents import Contents, ReadOptions
from spcli.io.clouds.las import laz
from spcli.io.clouds.las.header import Header, read_header, with_extended_records
from spcli.io.clouds.records import count_mismatch

COLOR_NAMES = ("red", "green", "blue")
_BYTE_TO_16_BITS = 257


@dataclass
class LasPoints:
    """Point records, and the header that says how to decode them."""

    header: Header
    records: Array
    decoded: dict[str, Array] = field(default_factory=dict, init=False)

    def contents(self, crs: Crs | None) -> Contents:
        fields = Fields(dict.fromkeys(self.header.names), self)
        return Contents(
            fields, CloudDetails(crs=crs, las=self), 255 if self._has_byte_colors else None
        )

    def field(self, name: str) -> Array:
        if name not in self.decoded:
            stored = self.header.names[name]
            stored = EXACT_PREFIX + stored if stored in self.header.exact else stored
            self.decoded[name] = read_only(self.stored_field(stored))
        return self.decoded[name]

    def take(self, points: Array | slice) -> "LasPoints":
        kind = self.records.dtype  # NumPy would copy a structured array field by field.
        taken = np.ascontiguousarray(self.records.view(f"V{kind.itemsize}")[points])
        return LasPoints(self.header, taken.view(kind))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"decoded": {}}

    def stored_field(self, name: str) -> Array:
        if name in tuple(AXIS_NAMES):
            return self._coordinate(AXIS_NAMES.index(name))
        for extra in self.header.extra_fields:
            if extra.name == name:
                return extra.values(self.records)
        record = laspy.PackedPointRecord(self.records, self.header.point_format)
        values: Array = np.asarray(record[name])
        if name == "gps_time" and self.header.time_shift:
            return values + self.header.time_shift
        if name in COLOR_NAMES and self._has_byte_colors:
            high, low = np.divmod(values, _BYTE_TO_16_BITS)
            # Another program may have changed the colours since spcli wrote them.
            return values / _BYTE_TO_16_BITS if low.any() else high.astype(np.uint8)
        return values

    @property
    def _has_byte_colors(self) -> bool:
        return self.header.notes.get("color_scale") == 255 and "red" in self.header.names.values()

    def _coordinate(self, axis: int) -> Array:
        scale, offset = self.header.scales[axis], self.header.fixed.offsets[axis]
        values: Array = self.records["XYZ"[axis]] * scale
        values += offset
        # 137 * 0.01 is not quite the float that the text 1.37 gives.
        if (most := self.header.notes.get("decimals", -1)) in range(10) and offset.is_integer():
            for decimals in range(int(most) + 1):
                if scale == 10.0**-decimals:
                    values.round(decimals, out=values)
        return values


def read(path: Path, options: ReadOptions) -> Iterator[Contents]:
    """The parts, of which there is at least one."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header = read_header(file, size)
        if not header.fixed.are_points_compressed:
            _check_count(header.fixed, size)
        header = with_extended_records(header, file, size)
        crs = header.crs(str(path))
        at_once = options.part_length(header.point_format.size) or max(header.fixed.point_count, 1)

        read_points = laz.read_points if header.fixed.are_points_compressed else _read_points
        blocks = partial(read_points, file, header, size, at_once)
        whole = list(blocks()) if at_once >= header.fixed.point_count else None
        header = replace(header, exact=_exact_fields(header, whole or blocks()))
        for records in whole or blocks():
            yield LasPoints(header, records).contents(crs)


def with_records(cloud: PointCloud, records: Array) -> PointCloud:
    """Another part of the LAS file that `cloud` was read from."""
    assert cloud.details.las is not None
    points = LasPoints(cloud.details.las.header, np.asarray(records))
    return cloud.with_fields(points.contents(None).fields)


def _exact_fields(header: Header, blocks: Iterable[Array]) -> frozenset[str]:
    """The fields that no other program has changed since spcli wrote their `exact_NAME`."""
    stored = header.names.values()
    names = {name for name in stored if EXACT_PREFIX + name in stored}
    for records in blocks if names else ():
        values = LasPoints(header, records).stored_field
        names = {name for name in names if stands_for(values(name), values(EXACT_PREFIX + name))}
    return frozenset(names)


def extent(path: Path) -> tuple[int, int]:
    """The number of points that the header declares, and the bytes of each."""
    with path.open("rb") as file:
        header = read_header(file, path.stat().st_size)
    return header.fixed.point_count, header.point_format.size


def _read_points(file: BinaryIO, header: Header, _: int, at_once: int) -> Iterator[Array]:
    fixed = header.fixed
    file.seek(fixed.offset_to_point_data)
    for first in range(0, max(fixed.point_count, 1), at_once):
        yield np.fromfile(file, fixed.point_format.dtype(), min(at_once, fixed.point_count - first))


def _check_count(fixed: Any, size: int) -> None:
    later_parts = [fixed.start_of_waveform_data_packet_record]
    if fixed.number_of_evlrs:
        later_parts.append(fixed.start_of_first_evlr)
    end = min([size, *(start for start in later_parts if start >= fixed.offset_to_point_data)])
    present = (end - fixed.offset_to_point_data) // fixed.point_format.size
    if present != fixed.point_count:
        raise count_mismatch(fixed.point_count, present)
