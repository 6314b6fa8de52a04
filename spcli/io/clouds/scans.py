"""A terrestrial scanner's scans, each placed by its pose and joined into one cloud.

This also reads Leica's PTX, in which each scan is a grid of points behind its size and its pose.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from spcli.data import affine
from spcli.data.cloud import COLORS, NORMALS, CloudDetails
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located
from spcli.io.clouds import records, text_records
from spcli.io.clouds.contents import Columns, Contents, ReadOptions

Block = tuple[int, Columns]  # A scan's number, and some consecutive points of it.

_NO_POINTS = {axis: np.zeros(0) for axis in AXIS_NAMES}
_PTX_HEADER_LINES, _PTX_LINE_BYTES = 10, 40
_PTX_FIELDS = (*AXIS_NAMES, "intensity", *COLORS, *NORMALS)  # A file has the first 3, 4, 7 or 10.

needs_whole = text_records.needs_whole


def placed(scan: Columns, pose: Array) -> Columns:
    """The scan's points and normals, moved from the scanner's frame into the file's."""
    for names, move in ((AXIS_NAMES, affine.moved), (NORMALS, affine.turned)):
        if set(names) <= scan.keys():
            vectors = move(pose, np.stack([scan[name] for name in names], axis=1))
            scan = scan | dict(zip(names, vectors.T, strict=True))
    return scan


def joined(
    blocks: Iterable[Block], examples: Iterable[Block], at_once: int | None
) -> Iterator[Columns]:
    """One cloud in parts, whose field `scan` numbers the scans.

    The `examples` show each scan's fields and types. A field that a scan lacks is NaN there.
    """
    found = [{n: v.dtype for n, v in _numbered(example).items()} for example in examples]
    types = {
        name: np.result_type(*(each.get(name, np.float64) for each in found))
        for name in dict.fromkeys(chain(*found))
    }

    def completed() -> Iterator[Columns]:
        yield {name: np.zeros(0, kind) for name, kind in types.items()} or _NO_POINTS
        for block in map(_numbered, blocks):
            missing = np.broadcast_to(np.nan, len(block["x"]))
            yield {n: block.get(n, missing).astype(kind, copy=False) for n, kind in types.items()}

    return records.regrouped(completed, at_once, has_fixed_types=True)


def _numbered(block: Block) -> Columns:
    number, columns = block
    return columns | {"scan": np.full(len(columns["x"]), number, np.int32)}


def read_ptx(path: Path, options: ReadOptions) -> Iterator[Contents]:
    """A file of several parts is parsed twice, first to find its fields and their types."""
    is_split = options.at_once and path.stat().st_size > options.at_once * _PTX_LINE_BYTES
    whole = [] if is_split else list(_ptx_blocks(path))
    for part in joined(whole or _ptx_blocks(path), whole or _ptx_blocks(path), options.at_once):
        yield Contents(part, CloudDetails(unread=("the scans' poses and grids",)), 255)
    text_records.warn_of_cut_number(path)


def _ptx_blocks(path: Path) -> Iterator[Block]:
    lines = text_records.lines_in(text_records.utf8_blocks(path))
    number = 0
    while (header := list(islice(lines, _PTX_HEADER_LINES))) or number == 0:
        with located(f"scan {number}"):
            count, pose = _ptx_header(header)
            batches = text_records.take_lines(lines, count)
            for scan in text_records.parse_batches(batches, _ptx_record):
                yield number, _placed_returns(scan, pose)
        number += 1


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


def _ptx_record(width: int) -> records.Record:
    if width not in (3, 4, 7, 10):
        raise SpcliError(f"its points have {width} values, and PTX has 3, 4, 7 or 10")
    return {name: np.dtype("u1" if name in COLORS else "f8") for name in _PTX_FIELDS[:width]}


def _placed_returns(scan: Columns, pose: Array) -> Columns:
    has_return = np.any([scan[axis] for axis in AXIS_NAMES], axis=0)  # Other rays are 0 0 0.
    return placed(scan | {a: np.where(has_return, scan[a], np.nan) for a in AXIS_NAMES}, pose)
