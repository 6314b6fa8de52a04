"""The vertices of OBJ, OFF and STL meshes."""

import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError
from spcli.io.clouds import records
from spcli.io.files import decode_text

_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def _text(path: Path) -> bytes:
    return re.sub(rb"#[^\r\n]*", b"", decode_text(path.read_bytes()).encode())


def _rows(lines: Sequence[bytes], extras: dict[int, Sequence[str]]) -> dict[str, Array]:
    width = len(lines[0].split()) if lines else 3
    names = [*AXIS_NAMES, *extras.get(width, [f"column{index}" for index in range(3, width)])]
    return records.text_records(lines, [records.Field(name, np.dtype("f8")) for name in names])


def read_obj(path: Path) -> dict[str, Array]:
    lines = re.findall(rb"^[ \t]*v[ \t]+([^\r\n]*)", _text(path), re.MULTILINE)
    if not lines:
        raise SpcliError("the OBJ file has no vertices")
    return _rows(lines, {4: ["w"], 6: "rgb"})


def read_off(path: Path) -> dict[str, Array]:
    text = _text(path)
    header = re.match(rb"\s*(C?N?)OFF\s*([0-9]{1,18})\s+([0-9]{1,18})[ \t]*[0-9]*", text)
    if header is None:
        raise SpcliError("the OFF header lacks its counts")
    lines, vertices, faces = records.text_lines(text, header.end()), int(header[2]), int(header[3])
    if len(lines) != vertices + faces:
        raise records.count_mismatch(vertices + faces, len(lines), "vertices and faces")
    three = ["nx", "ny", "nz"] if header[1] == b"N" else "rgb"
    return _rows(lines[:vertices], {6: three, 7: ["r", "g", "b", "alpha"]})


def read_stl(path: Path) -> dict[str, Array]:
    """Triangles repeat the corners that they share, and each is given once."""
    data = path.read_bytes()
    count = struct.unpack_from("<I", data, 80)[0] if len(data) >= 84 else 0
    if len(data) == 84 + count * _TRIANGLE.itemsize:
        corners = np.frombuffer(data, _TRIANGLE, offset=84)["corners"].reshape(-1, 3)
    elif data.lstrip().startswith(b"solid") and b"\0" not in data:
        if b"endsolid" not in data[-1000:]:
            raise SpcliError("the STL text ends before 'endsolid'; was it cut short?")
        corners = np.stack(
            list(_rows(re.findall(rb"vertex[ \t]+([^\r\n]*)", data), {}).values()), 1
        )
    else:
        raise records.count_mismatch(
            count, max(len(data) - 84, 0) // _TRIANGLE.itemsize, "triangles"
        )
    first = np.sort(np.unique(corners, axis=0, return_index=True)[1])
    return dict(zip(AXIS_NAMES, corners[first].T, strict=False))
