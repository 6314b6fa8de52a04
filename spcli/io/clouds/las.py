"""LAS and LAZ, through laspy, with the checks that it leaves out."""

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import laspy
import numpy as np

from spcli.data.cloud import LasSource
from spcli.data.tensor import Array
from spcli.data.units import Crs
from spcli.errors import SpcliError
from spcli.io.clouds import laz
from spcli.io.clouds.records import Contents, count_mismatch

_SHORTEST_HEADER = 227
_RECORD_HEADER = 54
_EXTENDED_RECORD_HEADER = 60

logging.getLogger("laspy").addHandler(logging.NullHandler())


def read(path: Path) -> Contents:
    (whole,) = read_parts(path, None)
    return whole


def read_parts(path: Path, at_once: int | None) -> Iterator[Contents]:
    """There is at least one."""
    with _opened(path) as (file, header, size):
        step, crs = at_once or max(header.point_count, 1), None
        if header.are_points_compressed:
            parts = laz.read_records(file, header, size, step)
        else:
            parts = _read_records(file, header, size, step)
        for stored in parts:
            if crs is None:
                with path.open("rb") as apart:
                    _read_extended_records(apart, header, size)
                crs = _crs(path, header)
            yield Contents(_fields(stored, header), las=LasSource(header, stored, crs))


def extent(path: Path) -> tuple[int, int]:
    """The points that it declares, and the bytes of each."""
    with _opened(path) as (_, header, _):
        return header.point_count, header.point_format.size


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, Any, int]]:
    size = path.stat().st_size
    with path.open("rb") as file:
        _check_layout(file.read(375), size)
        file.seek(0)
        try:
            yield file, laspy.LasHeader.read_from(file), size
        except (SpcliError, MemoryError, KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as error:  # A panic in lazrs is not an Exception.
            raise SpcliError(f"the LAS data is damaged or cut short ({error})") from None


def _read_records(file: BinaryIO, header: Any, size: int, at_once: int) -> Iterator[Array]:
    _check_count(header, size)
    file.seek(header.offset_to_point_data)
    for first in range(0, max(header.point_count, 1), at_once):
        count = min(at_once, header.point_count - first)
        yield np.fromfile(file, header.point_format.dtype(), count)


def _fields(stored: Array, header: Any) -> dict[str, Array]:
    """As laspy gives them, but with one pass over the records for all the bits of a byte."""
    points = laspy.ScaleAwarePointRecord(stored, header.point_format, header.scales, header.offsets)
    packed = {byte: stored[byte].copy() for byte in {b for b, _ in points.sub_fields_dict.values()}}
    in_use = {byte: np.bitwise_or.reduce(values) for byte, values in packed.items()}

    def field(name: str) -> Array:
        if name in ("X", "Y", "Z"):
            values: Array = stored[name] * header.scales["XYZ".index(name)]
            values += header.offsets["XYZ".index(name)]
        elif name in points.sub_fields_dict:
            byte, part = points.sub_fields_dict[name]
            if not in_use[byte] & part.mask:  # Most flags never are, and zeros take no time.
                return np.zeros(len(stored), np.uint8)
            values = packed[byte] & part.mask
            values //= part.mask & -part.mask
        else:
            values = np.asarray(points[name])
        return values

    names = header.point_format.dimension_names
    return {name.lower() if name in ("X", "Y", "Z") else name: field(name) for name in names}


def _read_extended_records(file: BinaryIO, header: Any, size: int) -> None:
    end = header.start_of_first_evlr
    for _ in range(header.number_of_evlrs):  # laspy would trust their sizes.
        file.seek(min(end + 20, size))
        end += _EXTENDED_RECORD_HEADER + int.from_bytes(file.read(8), "little")
        if end > size:
            raise count_mismatch(end, size, "bytes or more")
    header.read_evlrs(file)


def _crs(path: Path, header: Any) -> Crs:
    records = [*header.vlrs, *(header.evlrs or ())]
    texts = [r.string for r in records if isinstance(r, laspy.vlrs.known.WktCoordinateSystemVlr)]
    entries = (key for record in records for key in getattr(record, "geo_keys", ()))
    keys = {key.id: key.value_offset for key in entries if key.tiff_tag_location == 0}
    return Crs(str(path), next(iter(texts), "").strip("\0 '"), keys)


def _check_layout(head: bytes, size: int) -> None:
    if not head.startswith(b"LASF"):
        raise SpcliError("this is not a LAS file: it does not start with 'LASF'")
    if size < _SHORTEST_HEADER:
        raise SpcliError(f"a LAS header needs {_SHORTEST_HEADER} bytes, but the file has {size}")
    header_size, points_start, record_count = struct.unpack_from("<HII", head, 94)
    if size < points_start:
        raise count_mismatch(points_start, size, "bytes before the first point")
    if header_size + record_count * _RECORD_HEADER > points_start:
        raise SpcliError(f"the header's {record_count:,} VLRs do not fit before the points")
    scales = np.array(struct.unpack_from("<3d", head, 131))
    if not (np.isfinite(scales) & (scales != 0)).all():
        raise SpcliError(f"the header's coordinate scales are {scales.tolist()}")


def _check_count(header: Any, size: int) -> None:
    later_parts = [header.start_of_waveform_data_packet_record]
    if header.number_of_evlrs:
        later_parts.append(header.start_of_first_evlr)
    end = min([size, *(start for start in later_parts if start >= header.offset_to_point_data)])
    present = (end - header.offset_to_point_data) // header.point_format.size
    if present != header.point_count:
        raise count_mismatch(header.point_count, present)
