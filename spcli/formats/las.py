"""LAS and LAZ, through laspy, with the checks that it leaves out."""

import logging
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import laspy
import numpy as np

from spcli.cloud import LasSource
from spcli.errors import SpcliError
from spcli.formats import laz
from spcli.formats.records import Contents, count_mismatch
from spcli.machine import default_threads
from spcli.tensor import Array
from spcli.units import Crs

_SHORTEST_HEADER = 227
_RECORD_HEADER = 54
_EXTENDED_RECORD_HEADER = 60

logging.getLogger("laspy").addHandler(logging.NullHandler())


def read(path: Path) -> Contents:
    size = path.stat().st_size
    with path.open("rb") as file:
        _check_layout(file.read(375), size)
    try:
        with laspy.open(path, read_evlrs=False) as reader:
            header = reader.header
            if header.are_points_compressed:
                with path.open("rb") as file:
                    rooms = [chunk.room for chunk in laz.checked_chunks(file, header, size)]
                if max(rooms, default=0) > laz.MOST_POINTS_AT_ONCE:
                    reader.laz_backend = laspy.LazBackend.Lazrs  # The parallel one takes it whole.
            else:
                _check_count(header, size)
            chunks = [chunk.array for chunk in reader.chunk_iterator(laz.MOST_POINTS_AT_ONCE)]
            _read_extended_records(path, header, size)
        chunks = chunks or [np.zeros(0, header.point_format.dtype())]
        stored = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
        if len(stored) != header.point_count:
            raise count_mismatch(header.point_count, len(stored))
        return Contents(_fields(stored, header), las=LasSource(header, stored, _crs(path, header)))
    except (SpcliError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in lazrs is not an Exception.
        raise SpcliError(f"the LAS data is damaged or cut short ({error})") from None


def _fields(stored: Array, header: Any) -> dict[str, Array]:
    """As laspy gives them, but with one pass over the records for all the bits of a byte."""
    points = laspy.ScaleAwarePointRecord(stored, header.point_format, header.scales, header.offsets)
    packed = {byte: stored[byte].copy() for byte in {b for b, _ in points.sub_fields_dict.values()}}

    def field(name: str) -> Array:
        if name in ("X", "Y", "Z"):
            values: Array = stored[name] * header.scales["XYZ".index(name)]
            values += header.offsets["XYZ".index(name)]
        elif name in points.sub_fields_dict:
            byte, part = points.sub_fields_dict[name]
            values = packed[byte] & part.mask
            values //= part.mask & -part.mask
        else:
            values = np.asarray(points[name])
        return values

    names = list(header.point_format.dimension_names)
    with ThreadPoolExecutor(min(3, default_threads())) as pool:
        return dict(zip(["x", "y", "z", *names[3:]], pool.map(field, names), strict=True))


def _read_extended_records(path: Path, header: Any, size: int) -> None:
    with path.open("rb") as file:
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
