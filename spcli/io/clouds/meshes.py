"""The vertices of OBJ, OFF and STL meshes."""

import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from spcli.data.cloud import NORMALS, CloudDetails
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError
from spcli.io.clouds import records, text_records
from spcli.io.clouds.contents import Contents, ReadOptions
from spcli.io.files import file_size, read_head
from spcli.io.text import is_text

_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
_STL_HEADER_BYTES, _TRIANGLES_AT_ONCE = 84, 500_000
_RGBA = ("r", "g", "b", "alpha")
_FACES = ("the faces",)

needs_whole = text_records.needs_whole


def _blocks(path: Path) -> Iterator[bytes]:
    """The text without its comments, and with a line feed before each line."""
    for block in text_records.utf8_blocks(path):
        yield b"\n" + re.sub(rb"#[^\n]*", b"", block.replace(b"\r", b"\n"))


def _vertices(
    batches: Iterable[Sequence[bytes]],
    extras: Mapping[int, Sequence[str]],
    unread: tuple[str, ...],
    at_once: int | None,
) -> Iterator[Contents]:
    """`extras` names the values after x, y and z, for each usual width of a line."""

    def record_for(width: int) -> records.Record:
        names = extras.get(width, [f"column{index}" for index in range(3, width)])
        return dict.fromkeys([*AXIS_NAMES, *names], np.dtype("f8"))

    tables = text_records.parse_batches(batches, record_for)
    for part in records.regrouped(lambda: tables, at_once, has_fixed_types=True):
        yield Contents(part, CloudDetails(unread=unread))


def read_obj(path: Path, options: ReadOptions) -> Iterator[Contents]:
    batches = filter(None, (re.findall(rb"\n[ \t]*v[ \t]+(.*)", text) for text in _blocks(path)))
    if (first := next(batches, None)) is None:
        raise SpcliError("the OBJ file has no vertices")
    has_more = any(re.search(rb"\n[ \t]*(f|l|vn|vt)[ \t]", text) for text in _blocks(path))
    unread = ("the faces, normals or textures",) if has_more else ()
    yield from _vertices(chain([first], batches), {4: ["w"], 6: "rgb"}, unread, options.at_once)
    if not has_more or re.search(rb"\sv[ \t][^\r\n]*\Z", records.mapped(path)[-1000:]):
        text_records.warn_of_cut_number(path)


def read_off(path: Path, options: ReadOptions) -> Iterator[Contents]:
    blocks = _blocks(path)
    start = next(blocks)
    header = re.match(rb"\s*(C?N?)OFF\s*([0-9]{1,18})\s+([0-9]{1,18})[ \t]*[0-9]*", start)
    if header is None:
        raise SpcliError("the text does not start with OFF and the counts of vertices and faces")
    lines = text_records.lines_in(chain([start[header.end() :]], blocks))
    vertices, faces = int(header[2]), int(header[3])

    def batches() -> Iterator[list[bytes]]:
        yield from text_records.take_lines(lines, vertices, "vertices")
        if (found := sum(1 for _ in lines)) != faces:
            raise records.count_mismatch(vertices + faces, vertices + found, "vertices and faces")

    extras = {6: NORMALS if header[1] == b"N" else "rgb", 7: _RGBA, 10: (*NORMALS, *_RGBA)}
    yield from _vertices(batches(), extras, _FACES if faces else (), options.at_once)
    if not faces:
        text_records.warn_of_cut_number(path)


def read_stl(path: Path, _: ReadOptions) -> Contents:
    """The distinct corners of the triangles, in the order in which they first occur."""
    head, size = read_head(path), file_size(path)
    count = struct.unpack_from("<I", head, 80)[0] if size >= _STL_HEADER_BYTES else 0
    if size == _STL_HEADER_BYTES + count * _TRIANGLE.itemsize:
        triangles = records.read_rows(path, _STL_HEADER_BYTES, _TRIANGLE, count, _TRIANGLES_AT_ONCE)
        parts: Iterable[Array] = (part["corners"].reshape(-1, 3) for part in triangles)
    elif not size or (is_text(head) and records.mapped(path).find(b"\0") < 0):
        parts = _corners_in_text(path)
    else:
        present = max(size - _STL_HEADER_BYTES, 0) // _TRIANGLE.itemsize
        raise records.count_mismatch(count, present, "triangles")
    corners = _distinct(np.concatenate([_distinct(part) for part in parts]))
    return Contents(dict(zip(AXIS_NAMES, corners.T, strict=True)), CloudDetails(unread=_FACES))


def _corners_in_text(path: Path) -> Iterator[Array]:
    if b"endsolid" not in records.mapped(path)[-1000:].lower():
        raise SpcliError("the STL file ends before 'endsolid'")
    name = re.compile(rb"solid((?!facet)[^\r\n])*")
    texts = (name.sub(b"", block.lower()) for block in text_records.line_blocks(path))
    batches = (re.findall(rb"vertex[ \t]+([^\r\n]*)", text) for text in texts)
    tables = text_records.parse_batches(batches, lambda _: dict.fromkeys("xyz", np.dtype("f8")))
    return (np.column_stack([*table.values()]) for table in tables)


def _distinct(corners: Array) -> Array:
    """pyarrow hashes the rows, which keeps their order and is far faster than NumPy's sort."""
    import pyarrow as pa

    rows = np.ascontiguousarray(corners + 0.0)  # So that -0.0 and 0.0 have the same bytes.
    kind, buffers = pa.binary(3 * rows.itemsize), [None, pa.py_buffer(rows)]
    found = pa.Array.from_buffers(kind, len(rows), buffers).unique()
    return np.frombuffer(found.buffers()[1], rows.dtype, 3 * len(found)).reshape(-1, 3)
