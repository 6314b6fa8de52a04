"""Reading LAS and LAZ, whole or in parts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import laspy
import numpy as np

from spcli.data.cloud import CloudDetails, LasSource
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.io.clouds.columns import with_exact_restored
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.clouds.las import laz
from spcli.io.clouds.las.header import Header, read_header, with_extended_records
from spcli.io.clouds.records import count_mismatch

COLOR_NAMES = ("red", "green", "blue")
BYTE_TO_16_BITS = 257
_POINTS_AT_ONCE = 16_000  # So that their records stay in the cache for all three axes.


def read(path: Path, _: ReadOptions) -> Contents:
    (whole,) = read_parts(path, None)
    return whole


def read_parts(path: Path, at_once: int | None) -> Iterator[Contents]:
    """There is at least one."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header = read_header(file, size)
        is_compressed = header.fixed.are_points_compressed
        if not is_compressed:
            _check_count(header.fixed, size)
        header = with_extended_records(header, file, size)
        crs, step = header.crs(str(path)), at_once or max(header.fixed.point_count, 1)
        if is_compressed:
            parts = laz.read_points(file, header, size, step)
        else:
            parts = _read_points(file, header.fixed, step)
        for points in parts:
            details = CloudDetails(crs=crs, las=LasSource(header, points))
            yield Contents(fields_of(header, points), details, _stated_color_scale(header))


def extent(path: Path) -> tuple[int, int]:
    """The points that it declares, and the bytes of each."""
    with path.open("rb") as file:
        header = read_header(file, path.stat().st_size)
    return header.fixed.point_count, header.point_format.size


def _read_points(file: BinaryIO, fixed: Any, at_once: int) -> Iterator[Array]:
    file.seek(fixed.offset_to_point_data)
    for first in range(0, max(fixed.point_count, 1), at_once):
        yield np.fromfile(file, fixed.point_format.dtype(), min(at_once, fixed.point_count - first))


def fields_of(header: Header, points: Array) -> Columns:
    points = np.ascontiguousarray(points)
    fields = coordinates(header, points) | _standard_fields(header.point_format, points)
    fields |= {extra.name: extra.values(points) for extra in header.extra_fields}
    for name in COLOR_NAMES if _stated_color_scale(header) else ():
        high, low = np.divmod(fields[name], BYTE_TO_16_BITS)
        # Another program may have changed the colours since.
        fields[name] = fields[name] / BYTE_TO_16_BITS if low.any() else high.astype(np.uint8)
    return with_exact_restored(fields)


def _stated_color_scale(header: Header) -> int | None:
    has_colors = "red" in header.point_format.standard_dimension_names
    return 255 if has_colors and header.notes.get("color_scale") == 255 else None


def coordinates(header: Header, points: Array) -> Columns:
    columns, decimals = (
        [np.empty(len(points)) for _ in AXIS_NAMES],
        header.notes.get("decimals", -1),
    )
    per_axis = list(zip("XYZ", columns, header.scales, header.fixed.offsets, strict=True))
    for first in range(0, len(points), _POINTS_AT_ONCE):
        block = slice(first, first + _POINTS_AT_ONCE)
        for axis, column, scale, offset in per_axis:
            values = np.multiply(points[axis][block], scale, out=column[block])
            values += offset
            # 137 * 0.01 is not quite the float that the text 1.37 gives.
            if decimals in range(10) and scale == 10.0**-decimals and offset.is_integer():
                values.round(int(decimals), out=values)
    return dict(zip(AXIS_NAMES, columns, strict=True))


def _standard_fields(point_format: Any, points: Array) -> Columns:
    """As laspy gives them, but with one pass over the points for all the bits of a byte."""
    bits = laspy.PackedPointRecord(points, point_format).sub_fields_dict
    packed = {byte: points[byte].copy() for byte in {byte for byte, _ in bits.values()}}
    in_use = {byte: np.bitwise_or.reduce(values) for byte, values in packed.items()}

    def field(name: str) -> Array:
        if name not in bits:
            return points[name]
        byte, part = bits[name]
        if not in_use[byte] & part.mask:  # Most flags never are, and zeros take no time.
            return np.zeros(len(points), np.uint8)
        values: Array = packed[byte] & part.mask
        values //= part.mask & -part.mask
        return values

    return {name: field(name) for name in list(point_format.standard_dimension_names)[3:]}


def _check_count(fixed: Any, size: int) -> None:
    later_parts = [fixed.start_of_waveform_data_packet_record]
    if fixed.number_of_evlrs:
        later_parts.append(fixed.start_of_first_evlr)
    end = min([size, *(start for start in later_parts if start >= fixed.offset_to_point_data)])
    present = (end - fixed.offset_to_point_data) // fixed.point_format.size
    if present != fixed.point_count:
        raise count_mismatch(fixed.point_count, present)
