"""The vertices of OBJ, OFF and STL meshes."""

import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spcli.data.cloud import CloudDetails
from spcli.data.tensor import AXIS_NAMES
from spcli.errors import SpcliError
from spcli.io.clouds import records, text_records
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.text import as_utf8, is_text

_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
_NORMALS, _RGBA = ("nx", "ny", "nz"), ("r", "g", "b", "alpha")
_FACES = ("the faces",)


def _text(path: Path) -> bytes:
    """The text without its comments, and with line feeds for carriage returns."""
    return re.sub(rb"#[^\n]*", b"", as_utf8(path.read_bytes()).replace(b"\r", b"\n"))


def _rows(lines: Sequence[bytes], extras: dict[int, Sequence[str]]) -> Columns:
    """`extras` names the values after x, y and z, for each usual width of a line."""
    width = len(lines[0].split()) if lines else 3
    names = [*AXIS_NAMES, *extras.get(width, [f"column{index}" for index in range(3, width)])]
    return text_records.parse_lines(lines, dict.fromkeys(names, np.dtype("f8")))


def read_obj(path: Path, _: ReadOptions) -> Contents:
    text = _text(path)
    lines = re.findall(rb"^[ \t]*v[ \t]+(.*)", text, re.MULTILINE)
    if not lines:
        raise SpcliError("the OBJ file has no vertices")
    if text.endswith(lines[-1]):
        text_records.warn_of_cut_number(path)
    has_more = re.search(rb"^[ \t]*(f|l|vn|vt)[ \t]", text, re.MULTILINE)
    details = CloudDetails(unread=("the faces, normals or textures",) if has_more else ())
    return Contents(_rows(lines, {4: ["w"], 6: "rgb"}), details)


def read_off(path: Path, _: ReadOptions) -> Contents:
    text = _text(path)
    header = re.match(rb"\s*(C?N?)OFF\s*([0-9]{1,18})\s+([0-9]{1,18})[ \t]*[0-9]*", text)
    if header is None:
        raise SpcliError("the text does not start with OFF and the counts of vertices and faces")
    lines = text_records.text_lines(text[header.end() :])
    vertices, faces = int(header[2]), int(header[3])
    if len(lines) != vertices + faces:
        raise records.count_mismatch(vertices + faces, len(lines), "vertices and faces")
    if not faces:
        text_records.warn_of_cut_number(path)
    three = _NORMALS if header[1] == b"N" else "rgb"
    columns = _rows(lines[:vertices], {6: three, 7: _RGBA, 10: (*_NORMALS, *_RGBA)})
    return Contents(columns, CloudDetails(unread=_FACES if faces else ()))


def read_stl(path: Path, _: ReadOptions) -> Contents:
    """The distinct corners of the triangles, in the order in which they first occur."""
    data = path.read_bytes()
    count = struct.unpack_from("<I", data, 80)[0] if len(data) >= 84 else 0
    if len(data) == 84 + count * _TRIANGLE.itemsize:
        corners = np.frombuffer(data, _TRIANGLE, offset=84)["corners"].reshape(-1, 3)
    elif not data or (is_text(data[:512]) and b"\0" not in data):
        text = as_utf8(data).lower()
        if b"endsolid" not in text[-1000:]:
            raise SpcliError("the STL file ends before 'endsolid'")
        without_names = re.sub(rb"solid((?!facet)[^\r\n])*", b"", text)
        lines = re.findall(rb"vertex[ \t]+([^\r\n]*)", without_names)
        corners = text_records.parse_lines(lines, {"xyz": np.dtype(("f8", 3))})["xyz"]
    else:
        present = max(len(data) - 84, 0) // _TRIANGLE.itemsize
        raise records.count_mismatch(count, present, "triangles")
    first = np.sort(np.unique(corners, axis=0, return_index=True)[1])
    columns = dict(zip(AXIS_NAMES, corners[first].T, strict=False))
    return Contents(columns, CloudDetails(unread=_FACES))
