"""LAS and LAZ, through laspy, with the checks that it leaves out."""

import logging
import struct
from pathlib import Path
from typing import Any

import laspy
import numpy as np

from spcli.errors import SpcliError
from spcli.formats import laz
from spcli.formats.records import count_mismatch
from spcli.tensor import Array

_SHORTEST_HEADER = 227
_RECORD_HEADER = 54
_EXTENDED_RECORD_HEADER = 60

logging.getLogger("laspy").addHandler(logging.NullHandler())


def read(path: Path) -> dict[str, Array]:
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
        stored = np.concatenate(chunks) if chunks else np.zeros(0, header.point_format.dtype())
        if len(stored) != header.point_count:
            raise count_mismatch(header.point_count, len(stored))
        points = laspy.ScaleAwarePointRecord(
            stored, header.point_format, header.scales, header.offsets
        )
        names = [
            name.lower() if name in "XYZ" else name for name in header.point_format.dimension_names
        ]
        return {name: np.asarray(points[name]) for name in names}
    except (SpcliError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in lazrs is not an Exception.
        raise SpcliError(f"the LAS data is damaged or cut short ({error})") from None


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
    needed = header.start_of_first_evlr + header.number_of_evlrs * _EXTENDED_RECORD_HEADER
    if header.number_of_evlrs and size < needed:
        raise count_mismatch(needed, size, "bytes or more")
