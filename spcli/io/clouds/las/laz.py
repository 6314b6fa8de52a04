"""Decompressing LAZ. lazrs trusts the chunk sizes and the point count, so both are checked."""

import contextlib
import io
import multiprocessing
import os
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import lazrs
import numpy as np

from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.io.clouds.las.header import LASZIP, Header
from spcli.io.clouds.records import count_mismatch

_MOST_POINTS_AT_ONCE = 2_000_000  # So that a false count cannot claim memory.
_IMPORTING_PROCESS = os.getpid()

_UNCHUNKED, _LAYERED = 1, 3
_LAYERS_OF_ITEM = {10: 9, 11: 1, 12: 2, 13: 1}  # Extra bytes have a layer each.
_SCANNER_CHANNEL = 0b110000
_CODER_SLACK = 4  # Bytes that an encoder may write beyond what its decoder reads.


class _Chunk(NamedTuple):
    start: int
    length: int
    room: int  # The most points that it holds. The last chunk is seldom full.


def may_use_threads() -> bool:
    """lazrs's threads do not survive a fork, and it would wait for them for ever."""
    is_forked_worker = multiprocessing.parent_process() is not None and (
        multiprocessing.get_start_method(allow_none=True) == "fork"
    )
    return os.getpid() == _IMPORTING_PROCESS and not is_forked_worker


def check_waveforms(points: Array, point_format: Any) -> None:
    """lazrs 0.8 garbles the waveform fields of points that come from several scanner channels."""
    if point_format.id < 9 or not (points["classification_flags"] & _SCANNER_CHANNEL).any():
        return
    settings = lazrs.LazVlr.new_for_compression(point_format.id, point_format.num_extra_bytes)
    original, copy = points.view(np.uint8), np.zeros(points.nbytes, np.uint8)
    compressed = lazrs.compress_points(settings, original, False)
    lazrs.decompress_points(compressed, settings.record_data(), copy, False)
    if not np.array_equal(original, copy):
        raise SpcliError(
            "compressing would change the waveform fields of its several scanner channels",
            "Write a .las file.",
        )


def read_points(file: BinaryIO, header: Header, size: int, at_once: int) -> Iterator[Array]:
    if not (settings := header.data_of(LASZIP)):
        raise SpcliError("the header says that the points are compressed, but no VLR says how")
    try:
        yield from _decompress(file, header.fixed, settings[0], size, at_once)
    except (SpcliError, MemoryError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # A panic in lazrs is not an Exception.
        raise SpcliError(f"cannot decompress the points: {error}") from None


def _decompress(
    file: BinaryIO, header: Any, settings: bytes, size: int, at_once: int
) -> Iterator[Array]:
    chunks, dtype = _checked_chunks(file, header, settings, size), header.point_format.dtype()
    if not chunks:
        yield np.zeros(0, dtype)
        return
    # The parallel decompressor takes memory for a whole chunk, however large it claims to be.
    is_parallel = may_use_threads() and max(c.room for c in chunks) <= _MOST_POINTS_AT_ONCE
    file.seek(header.offset_to_point_data)
    make = lazrs.ParLasZipDecompressor if is_parallel else lazrs.LasZipDecompressor
    decompressor = make(file, settings)
    for begin in range(0, header.point_count, at_once):
        count, blocks = min(at_once, header.point_count - begin), []
        for done in range(0, count, _MOST_POINTS_AT_ONCE):
            block = np.zeros(min(_MOST_POINTS_AT_ONCE, count - done) * dtype.itemsize, np.uint8)
            decompressor.decompress_many(block)
            blocks.append(block)
        yield (block if len(blocks) == 1 else np.concatenate(blocks)).view(dtype)


def _checked_chunks(file: BinaryIO, header: Any, settings: bytes, size: int) -> list[_Chunk]:
    if header.point_count == 0 and size <= header.offset_to_point_data + 8:
        return []
    (compressor,) = struct.unpack_from("<H", settings)
    if compressor <= _UNCHUNKED:
        raise SpcliError(
            "the points are compressed without chunks, as LASzip did before version 2",
            "Compress the file again with a current laszip or PDAL.",
        )
    if lazrs.LazVlr(settings).item_size() != header.point_format.size:
        raise SpcliError("the header and the compressor's settings give different point sizes")
    chunks = _read_table(file, header, settings, size)
    if compressor == _LAYERED:
        present = sum(_layered_count(file, header, settings, chunk) for chunk in chunks)
        if present != header.point_count:
            raise count_mismatch(header.point_count, present)
    room = sum(chunk.room for chunk in chunks)
    last = header.point_count - sum(chunk.room for chunk in chunks[:-1])
    if header.point_count > room or (chunks and last < 1):
        raise SpcliError(
            f"the header declares {header.point_count:,} points, "
            f"but the compressed chunks have room for {room:,}"
        )
    # Pointwise chunks have no count. If the header's counts disagree, the last chunk is decoded.
    is_doubted = sum(header.number_of_points_by_return) != header.point_count
    if compressor != _LAYERED and is_doubted and chunks and last <= _MOST_POINTS_AT_ONCE:
        file.seek(chunks[-1].start)
        shortened = file.read(chunks[-1].length - _CODER_SLACK)
        points, table = bytearray(last * header.point_format.size), [(last, len(shortened))]
        with contextlib.suppress(lazrs.LazrsError):  # If the count is right, the bytes run out.
            lazrs.decompress_points_with_chunk_table(shortened, settings, points, table)
            raise SpcliError(f"the header declares {header.point_count:,} points, but more follow")
    return chunks


def _read_table(file: BinaryIO, header: Any, settings: bytes, size: int) -> list[_Chunk]:
    file.seek(header.offset_to_point_data)
    (table_start,) = struct.unpack("<q", file.read(8))
    if table_start == -1:  # A writer that could not seek put the offset at the end.
        file.seek(-8, io.SEEK_END)
        (table_start,) = struct.unpack("<q", file.read(8))
    if not header.offset_to_point_data < table_start <= size - 8:
        raise SpcliError(
            f"the {header.point_count:,} compressed points should end at byte "
            f"{table_start:,}, but the file has {size:,} bytes",
            "Either the file was cut short, or its writer did not finish.",
        )
    file.seek(table_start + 4)
    if struct.unpack("<I", file.read(4))[0] * header.point_format.size > 2 * size:
        raise SpcliError("the table of compressed chunks lists more of them than the file can hold")
    file.seek(header.offset_to_point_data)
    chunks, start = [], header.offset_to_point_data + 8
    for room, length in lazrs.read_chunk_table(file, lazrs.LazVlr(settings)):
        if length > header.point_format.size and room:  # Some writers end with an empty one.
            chunks.append(_Chunk(start, length, room))
        start += length
    if start > table_start:
        raise SpcliError("the table of compressed chunks lists more bytes than lie before it")
    return chunks


def _layered_count(file: BinaryIO, header: Any, settings: bytes, chunk: _Chunk) -> int:
    """A layered chunk holds its first point, its count, each layer's size, and the layers."""
    items = struct.iter_unpack("<3H", settings[34 : 34 + 6 * settings[32]])
    layers = sum(_LAYERS_OF_ITEM.get(kind, length) for kind, length, _ in items)
    file.seek(chunk.start + header.point_format.size)
    count, *sizes = struct.unpack(f"<{1 + layers}I", file.read(4 + 4 * layers))
    if sum(sizes) > chunk.length:
        raise SpcliError(f"the chunk at byte {chunk.start:,} declares more bytes than it has")
    return int(count)
