"""Leica's PTX. Each scan is a grid of points behind ten lines: its size, and then its pose."""

from pathlib import Path

import numpy as np

from spcli.data.cloud import CloudDetails
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located
from spcli.io.clouds import records
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.clouds.scans import joined, turned
from spcli.io.text import as_utf8

_HEADER_LINES = 10
_EXTRA_FIELDS = {
    3: (),
    4: ("intensity",),
    7: ("intensity", "r", "g", "b"),
    10: ("intensity", "r", "g", "b", "nx", "ny", "nz"),
}


def read(path: Path, _: ReadOptions) -> Contents:
    data = as_utf8(path.read_bytes())
    lines, start = records.text_lines(data, 0), 0
    scans: list[Columns] = []
    while start < len(lines) or not scans:
        with located(f"scan {len(scans)}"):
            count, pose = _read_header(lines[start : start + _HEADER_LINES])
            rows = lines[start + _HEADER_LINES : start + _HEADER_LINES + count]
            if len(rows) < count:
                raise records.count_mismatch(count, len(rows))
            scans.append(_read_scan(rows, pose))
        start += _HEADER_LINES + count
    records.warn_of_cut_number(path, data)
    return Contents(joined(scans), CloudDetails(unread=("the scans' poses and grids",)), 255)


def _read_header(lines: list[bytes]) -> tuple[int, Array]:
    if [len(line.split()) for line in lines] != [1, 1, 3, 3, 3, 3, 4, 4, 4, 4]:
        raise SpcliError("it does not start with PTX's ten lines: columns, rows, axes and a matrix")
    columns, rows = (
        records.header_count(line.strip().decode(), "the size of the grid") for line in lines[:2]
    )
    matrix = records.text_records(lines[6:], [records.Field("matrix", np.dtype("f8"), 4)])
    return columns * rows, matrix["matrix"].T  # PTX multiplies row vectors.


def _read_scan(rows: list[bytes], pose: Array) -> Columns:
    width = len(rows[0].split()) if rows else 3
    if width not in _EXTRA_FIELDS:
        raise SpcliError(f"its points have {width} values, and PTX has 3, 4, 7 or 10")
    layout = [
        records.Field(name, np.dtype("u1" if name in ("r", "g", "b") else "f8"))
        for name in (*AXIS_NAMES, *_EXTRA_FIELDS[width])
    ]
    fields = records.text_records(rows, layout)
    xyz = np.stack([fields[axis] for axis in AXIS_NAMES])
    xyz[:, ~xyz.any(axis=0)] = np.nan  # A ray without a return is written as 0 0 0.
    fields |= dict(zip(AXIS_NAMES, xyz, strict=True))
    return turned(fields, pose[:3, :3], pose[:3, 3])
