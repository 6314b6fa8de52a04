"""Stanford PLY, as text or in either byte order. The vertices are the points."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from spcli.data.cloud import EXACT_PREFIX, CloudDetails, PointCloud
from spcli.errors import SpcliError
from spcli.io.clouds import records, stamps, text_records
from spcli.io.clouds.columns import (
    Losses,
    as_records,
    byte_colors,
    columns_of,
    exact_names,
    flattened,
    with_exact_restored,
    with_single_words,
    with_stand_ins,
)
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.clouds.parts import Parts
from spcli.io.clouds.records import FileBytes, Record

_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_WRITTEN_TYPES = {"i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort", "i4": "int"}
_WRITTEN_TYPES |= {"u4": "uint", "f4": "float", "f8": "double"}
# Files also have NumPy's names, such as uint8, and types that the standard lacks.
_TYPES = {name: code for code, name in _WRITTEN_TYPES.items()} | {"half": "f2"}
_TYPES |= {np.dtype(code).name: code for code in (*_WRITTEN_TYPES, "i8", "u8", "f2")}
_COLOR_NAMES = {"r": "red", "g": "green", "b": "blue"}
_NORMAL_NAMES = {"normal_x": "nx", "normal_y": "ny", "normal_z": "nz"}


@dataclass
class _Element:
    """Each property is a name, a type, and the type of its length if it is a list."""

    name: str
    count: int
    properties: list[tuple[str, np.dtype[Any], np.dtype[Any] | None]] = field(default_factory=list)

    @property
    def scalars(self) -> Record:
        fields = [(name, dtype, 1) for name, dtype, length in self.properties if length is None]
        return records.record_of(fields)

    @property
    def lists(self) -> list[str]:
        return [name for name, _, length in self.properties if length is not None]

    @property
    def plural(self) -> str:
        return "points" if self.name == "vertex" else f"'{self.name}' elements"

    def too_few(self, found: int) -> SpcliError:
        return records.count_mismatch(self.count, found, self.plural)


def needs_whole(path: Path) -> bool:
    """Whether the vertices are binary records of varying length."""
    order, elements, _ = _read_header(records.mapped(path))
    return order != "=" and bool(_vertex_element(elements).lists)


def read(path: Path, options: ReadOptions) -> Iterator[Contents]:
    data = records.mapped(path)
    order, elements, start = _read_header(data)
    vertex = _vertex_element(elements)
    record = vertex.scalars
    elements = [each for each in elements if each is vertex or (each.properties and each.count)]
    unread = [f"the '{element.name}' elements" for element in elements if element is not vertex]
    unread += [f"the list '{name}'" for name in vertex.lists]

    def vertex_text() -> Iterator[bytes]:
        blocks = text_records.line_blocks(path, start)
        return _vertex_lines(blocks, elements) if unread else blocks

    at_once = options.part_length(records.packed_type(record).itemsize)
    if order != "=":
        parts = _read_binary(path, data, start, elements, at_once)
    else:
        parts = text_records.read_text_records(vertex_text, record, vertex.count, at_once)
    for part in parts:
        yield Contents(part, CloudDetails(unread=tuple(unread)))
    if order == "=" and len(elements) == 1:
        text_records.warn_of_cut_number(path, None if vertex.lists else record)


def write(file: BinaryIO, parts: Parts, _: Path) -> Losses:
    first, losses, cast = parts.first, Losses(), records.Casts()
    names = _NORMAL_NAMES | (_COLOR_NAMES if first.color_scale else {})
    names = {ours: theirs for ours, theirs in names.items() if theirs not in first.fields}
    names |= {EXACT_PREFIX + ours: EXACT_PREFIX + theirs for ours, theirs in names.items()}
    exact = exact_names(parts, byte_colors) if first.color_scale else set()

    def columns_to_write(part: PointCloud) -> Columns:
        columns = with_stand_ins(columns_of(part), byte_colors(part), exact)
        return with_single_words(flattened(columns), names, losses)

    types = {name: values.dtype.str[1:] for name, values in columns_to_write(first).items()}
    wide = [name for name, kind in types.items() if kind not in _WRITTEN_TYPES]
    types |= dict.fromkeys(wide, "i4")  # PLY has no 64-bit integers.
    for columns in map(columns_to_write, parts if wide else ()):
        types |= {n: "f8" for n in wide if not np.array_equal(columns[n], columns[n].astype("i4"))}
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {parts.count}"]
    if stamp := stamps.stamp_line(first.details):
        lines.insert(2, f"comment {stamp}")
    lines += [f"property {_WRITTEN_TYPES[kind]} {name}" for name, kind in types.items()]
    file.write("\n".join([*lines, "end_header\n"]).encode())
    for columns in map(columns_to_write, parts):
        file.write(as_records(columns | {n: cast(n, columns[n], types[n]) for n in wide}))
    return losses + cast.losses


def _read_header(data: FileBytes) -> tuple[str, list[_Element], int]:
    order = None
    elements: list[_Element] = []
    for number, (words, end) in enumerate(records.header_lines(data)):
        match [words[0].lower(), *words[1:]]:
            case ["ply"] if number == 0:
                pass
            case _ if number == 0:
                raise SpcliError("this is not a PLY file: it does not start with 'ply'")
            case ["comment" | "obj_info", *_]:
                pass
            case ["format", encoding, *_] if encoding.lower() in _ORDERS:
                order = _ORDERS[encoding.lower()]
            case ["element", name, count] if order:
                elements.append(_Element(name.lower(), records.header_count(count, f"'{name}'")))
            case ["property", "list", length, kind, name] if order and elements:
                item = name, _dtype(kind, order), _dtype(length, order, "iu")
                elements[-1].properties.append(item)
            case ["property", kind, *name] if order and elements and name:
                elements[-1].properties.append((" ".join(name), _dtype(kind, order), None))
            case ["end_header"] if order:
                return order, elements, end
            case _:
                raise SpcliError(f"cannot read the header line {' '.join(words)[:60]!r}")
    raise SpcliError("the PLY header ends before 'end_header'")


def _vertex_element(elements: list[_Element]) -> _Element:
    vertices = [element for element in elements if element.name == "vertex"]
    if len(vertices) != 1:
        raise SpcliError(f"the header has {len(vertices)} 'vertex' elements, not one")
    return vertices[0]


def _dtype(name: str, order: str, kinds: str = "iuf") -> np.dtype[Any]:
    code = _TYPES.get(name.lower())
    if code is None or code[0] not in kinds:
        raise SpcliError(f"the header has the type '{name[:40]}', which PLY does not allow there")
    return np.dtype(order + code)


def _vertex_lines(blocks: Iterable[bytes], elements: list[_Element]) -> Iterator[bytes]:
    """Blocks of the vertices' scalars. The other elements' lines are only counted."""
    lines = text_records.lines_in(blocks)
    for element in elements:
        for rows in text_records.take_lines(lines, element.count, element.plural):
            if element.name != "vertex":
                _without_lists(rows[-1], element)  # A cut would show in the last line.
            elif element.lists:
                yield b"\n".join(_without_lists(row, element) for row in rows)
            else:
                yield b"\n".join(rows)
    text_records.refuse_more_lines(lines, sum(each.count for each in elements), "lines of data")


def _without_lists(line: bytes, element: _Element) -> bytes:
    words, scalars, position = line.split(), [], 0
    for _, _, length in element.properties:
        word = words[position] if position < len(words) else b"0"
        if length is None:
            scalars.append(word)
        else:
            position += records.header_count(word.decode(errors="replace"), "a list's length")
        position += 1
    if position != len(words):
        raise SpcliError(f"a '{element.name}' line has {len(words)} values, but needs {position}")
    return b" ".join(scalars)


def _read_binary(
    path: Path, data: FileBytes, start: int, elements: list[_Element], at_once: int | None
) -> Iterable[Columns]:
    """The vertices in parts, once the other elements have been checked against the file's size."""
    vertex, starts = _vertex_element(elements), {}
    for element in elements:
        starts[element.name] = start
        start = _end_of(element, data, start)
    records.refuse_surplus(data, start)
    record = vertex.scalars
    if not vertex.lists:
        return records.read_records(path, starts["vertex"], record, vertex.count, at_once)
    scalars, _ = _walk(data, starts["vertex"], vertex, vertex.count)
    table = np.frombuffer(scalars, records.packed_type(record))
    return [with_exact_restored({name: table[name] for name in records.without_padding(record)})]


def _end_of(element: _Element, data: FileBytes, start: int) -> int:
    """Where an element ends. Meshes are nearly always all triangles, which needs no walk."""
    if element.count == 0:
        return start
    stride = _walk(data, start, element, 1)[1] - start
    present = (len(data) - start) // stride
    if present < element.count and not element.lists:
        raise element.too_few(present)
    position = start
    for _, dtype, length in element.properties:
        if length is None:
            position += dtype.itemsize
            continue
        lengths = np.ndarray(min(present, element.count), length, data, position, stride)
        if present < element.count or (lengths != lengths[0]).any():
            return _walk(data, start, element, element.count)[1]
        position += length.itemsize + int(lengths[0]) * dtype.itemsize
    return start + element.count * stride


def _walk(data: FileBytes, position: int, element: _Element, count: int) -> tuple[bytes, int]:
    """Step through records of varying size. Returns their scalars' bytes, and where they end."""
    scalars = bytearray()
    for found in range(count):
        for _, dtype, length in element.properties:
            if length is None:
                scalars += data[position : position + dtype.itemsize]
                position += dtype.itemsize
            else:
                stored = data[position : position + length.itemsize]
                items = int.from_bytes(stored, "big" if length.byteorder == ">" else "little")
                position += length.itemsize + items * dtype.itemsize
        if position > len(data):
            raise element.too_few(found)
    return bytes(scalars), position
