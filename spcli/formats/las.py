"""LAS and LAZ, through laspy, with the checks that it leaves out."""

import io
import logging
import struct
from pathlib import Path
from typing import Any

import laspy
import lazrs
import numpy as np

from spcli.errors import SpcliError
from spcli.formats.records import count_mismatch
from spcli.tensor import Array

_CHUNK_POINTS = 2_000_000  # Reading in chunks means that a false count cannot claim memory.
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
                _check_chunks(path, header, size)
            else:
                _check_count(header, size)
            chunks = [chunk.array for chunk in reader.chunk_iterator(_CHUNK_POINTS)]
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


def _check_chunks(path: Path, header: Any, size: int) -> None:
    if header.point_count == 0:
        return
    settings = header.vlrs.get("LasZipVlr")[0].record_data
    if struct.unpack_from("<H", settings)[0] < 2:
        raise SpcliError(
            "the points are compressed without chunks, as LASzip did before version 2",
            "Compress the file again with a current laszip or PDAL.",
        )
    with path.open("rb") as file:
        file.seek(header.offset_to_point_data)
        (table_start,) = struct.unpack("<q", file.read(8))
        if table_start == -1:  # A writer that could not seek put it last.
            file.seek(-8, io.SEEK_END)
            (table_start,) = struct.unpack("<q", file.read(8))
        if not header.offset_to_point_data < table_start <= size - 8:
            raise SpcliError(
                f"the {header.point_count:,} compressed points should end at byte "
                f"{table_start:,}, but the file has {size:,} bytes",
                "The file was probably cut short: copy it again.",
            )
        file.seek(table_start + 4)
        if struct.unpack("<I", file.read(4))[0] * header.point_format.size > 2 * size:
            raise SpcliError("the table of compressed chunks is damaged")
        file.seek(header.offset_to_point_data)
        chunks = lazrs.read_chunk_table(file, lazrs.LazVlr(settings))
    if sum(length for _, length in chunks) > size:
        raise SpcliError("the table of compressed chunks is damaged")
    most = sum(points for points, _ in chunks)
    if not chunks or not most - chunks[-1][0] <= header.point_count <= most:
        raise SpcliError(
            f"the header declares {header.point_count:,} points, "
            f"but the compressed chunks have room for {most:,}"
        )
