"""A terrestrial scanner's scans, each placed by its pose and joined into one cloud.

This also reads Leica's PTX, in which each scan is a grid of points behind its size and its pose.
"""

from pathlib import Path

import numpy as np

from spcli.data import affine
from spcli.data.cloud import COLORS, CloudDetails
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located
from spcli.io.clouds import records, text_records
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.text import as_utf8

_PTX_HEADER_LINES = 10
_NORMALS = ("nx", "ny", "nz")
_PTX_FIELDS = (*AXIS_NAMES, "intensity", *COLORS, *_NORMALS)  # A file has the first 3, 4, 7 or 10.


def placed(scan: Columns, pose: Array) -> Columns:
    """The scan's points and normals, moved from the scanner's frame into the file's."""
    for names, move in ((AXIS_NAMES, affine.moved), (_NORMALS, affine.turned)):
        if set(names) <= scan.keys():
            vectors = move(pose, np.stack([scan[name] for name in names], axis=1))
            scan = scan | dict(zip(names, vectors.T, strict=True))
    return scan


def joined(scans: list[Columns]) -> Columns:
    """One cloud, whose field `scan` numbers the scans. A field that a scan lacks is NaN there."""
    if not scans:
        return {axis: np.zeros(0) for axis in AXIS_NAMES}
    scans = [s | {"scan": np.full(len(s["x"]), i, np.int32)} for i, s in enumerate(scans)]
    names = dict.fromkeys(name for scan in scans for name in scan)
    return {
        name: np.concatenate([scan.get(name, np.full(len(scan["x"]), np.nan)) for scan in scans])
        for name in names
    }


def read_ptx(path: Path, _: ReadOptions) -> Contents:
    data = as_utf8(path.read_bytes())
    lines, start = text_records.text_lines(data[:]), 0
    scans: list[Columns] = []
    while start < len(lines) or not scans:
        with located(f"scan {len(scans)}"):
            count, pose = _ptx_header(lines[start : start + _PTX_HEADER_LINES])
            rows = lines[start + _PTX_HEADER_LINES : start + _PTX_HEADER_LINES + count]
            if len(rows) < count:
                raise records.count_mismatch(count, len(rows))
            scans.append(_ptx_scan(rows, pose))
        start += _PTX_HEADER_LINES + count
    text_records.warn_of_cut_number(path, data)
    return Contents(joined(scans), CloudDetails(unread=("the scans' poses and grids",)), 255)


def _ptx_header(lines: list[bytes]) -> tuple[int, Array]:
    if [len(line.split()) for line in lines] != [1, 1, 3, 3, 3, 3, 4, 4, 4, 4]:
        raise SpcliError("it does not start with PTX's ten lines: columns, rows, axes and a matrix")
    columns, rows = (
        records.header_count(line.strip().decode(), "the size of the grid") for line in lines[:2]
    )
    # Lines 3 to 6, the scanner's position and axes, do not move the points.
    matrix = text_records.parse_lines(lines[6:], {"rows": np.dtype(("f8", 4))})["rows"]
    if not np.allclose(matrix[:, 3], [0, 0, 0, 1], atol=1e-6):
        raise SpcliError(
            "the last column of its matrix is not 0 0 0 1",
            "PTX has the translation in the last row. Is the matrix transposed?",
        )
    return columns * rows, matrix.T  # PTX multiplies row vectors.


def _ptx_scan(rows: list[bytes], pose: Array) -> Columns:
    width = len(rows[0].split()) if rows else 3
    if width not in (3, 4, 7, 10):
        raise SpcliError(f"its points have {width} values, and PTX has 3, 4, 7 or 10")
    record = {name: np.dtype("u1" if name in COLORS else "f8") for name in _PTX_FIELDS[:width]}
    scan = text_records.parse_lines(rows, record)
    has_return = np.any([scan[axis] for axis in AXIS_NAMES], axis=0)  # Other rays are 0 0 0.
    return placed(scan | {a: np.where(has_return, scan[a], np.nan) for a in AXIS_NAMES}, pose)
