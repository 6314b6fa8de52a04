"""The store of points on disk, for tiles and for training crops.

Rows are grouped into square cells of the voxel grid, so that any region can be read back alone.
"""

import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data.geometry import Box
from spcli.data.tensor import Array
from spcli.io.files import writing

CELL_VOXELS = 16  # Along a cell's edge.


@dataclass(frozen=True)
class DiskArray:
    """An array in a scratch file. Only the rows that are read take memory."""

    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0

    def __len__(self) -> int:
        return self.shape[0]

    def open(self) -> Array:
        """Map the array. Its memory is released with the last view of it."""
        if 0 in self.shape:
            return np.zeros(self.shape, self.dtype)
        with self.path.open("rb") as file:  # np.memmap takes several times as long to open.
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self.shape, self.dtype, mapped, self.offset)


def save_arrays(folder: Path, *arrays: Array) -> list[DiskArray]:
    """Write the arrays to a new file, so that a task which runs twice disturbs nothing."""
    path, saved = folder / os.urandom(8).hex(), []
    with writing(folder), path.open("xb") as file:
        for array in arrays:
            file.write(bytes(-file.tell() % 16))
            saved.append(DiskArray(path, array.dtype, array.shape, file.tell()))
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return saved


@dataclass(frozen=True)
class Block:
    """Rows on disk, sorted by cell, x first. The rows of one cell keep their original order."""

    columns: Mapping[str, DiskArray]
    cells: DiskArray  # [cells, 2]. Cell (i, j) starts at the voxel (i, j) * CELL_VOXELS.
    starts: DiskArray  # [cells + 1]: each cell's first row, and then the count of rows.
    voxels: DiskArray  # How many each cell has.
    box: Box  # The bounds of the voxels along x and y.

    def cells_in(self, box: Box) -> Array:
        """The indices of the cells that overlap a box of voxels."""
        (left, right), (near, far) = (
            (low // CELL_VOXELS, -(-high // CELL_VOXELS)) for low, high in box
        )
        x, y = self.cells.open().T
        return np.flatnonzero((x >= left) & (x < right) & (y >= near) & (y < far))

    def count(self, cells: Array) -> int:
        """The rows in the cells with these indices."""
        starts = self.starts.open()
        return int((starts[cells + 1] - starts[cells]).sum())

    def slices(self, cells: Array) -> dict[str, list[Array]]:
        """Each column's rows in the cells with these ascending indices, as views of the file."""
        starts = self.starts.open()
        firsts = starts[cells[np.diff(cells, prepend=-2) != 1]].tolist()
        ends = starts[cells[np.diff(cells, append=-1) != 1] + 1].tolist()
        spans = [*map(slice, firsts, ends)] or [slice(0)]
        columns = {name: column.open() for name, column in self.columns.items()}
        return {name: [column[span] for span in spans] for name, column in columns.items()}

    def read(self, cells: Array) -> dict[str, Array]:
        """As `slices`, with each column copied into one array."""
        return {name: np.concatenate(views) for name, views in self.slices(cells).items()}


def store_rows(
    folder: Path,
    coords: Array,
    voxel_of_row: Array,
    columns: Mapping[str, Array],
    corner: Sequence[int] = (0, 0),
) -> Block:
    """Write a block to a new file in `folder`.

    Args:
        folder: A scratch folder.
        coords: A tensor's coordinates, [voxels, 1 + axes]. There must be at least one voxel.
        voxel_of_row: For each row, an index into `coords`, or -1 to leave the row out.
        columns: Arrays with one entry, or one row of entries, for each row.
        corner: What to add to the x and y of `coords`.
    """
    x, y = (coords[:, 1 + axis] + np.int64(corner[axis]) for axis in (0, 1))
    box = tuple((int(along.min()), int(along.max()) + 1) for along in (x, y))
    first_x, first_y = (low // CELL_VOXELS for low, _ in box)
    cells_along_y = (box[1][1] - 1) // CELL_VOXELS - first_y + 1
    keys, cell_of_voxel, voxels = _distinct(
        (x // CELL_VOXELS - first_x) * cells_along_y + (y // CELL_VOXELS - first_y)
    )
    # Rows that are left out sort last. NumPy sorts 16-bit integers in linear time.
    narrow = np.uint16 if len(keys) < 2**16 else np.uint32
    cell_of_row = np.append(cell_of_voxel, len(keys)).astype(narrow).take(voxel_of_row)
    order = np.argsort(cell_of_row, kind="stable")
    starts = cell_of_row.searchsorted(np.arange(len(keys) + 1, dtype=narrow), sorter=order)
    cells = np.stack(np.divmod(keys, cells_along_y), axis=1) + np.array([first_x, first_y])
    in_order = (column.take(order[: starts[-1]], 0, mode="clip") for column in columns.values())
    saved = save_arrays(folder, cells, starts, voxels, *in_order)
    return Block(dict(zip(columns, saved[3:], strict=True)), saved[0], saved[1], saved[2], box)


def _distinct(keys: Array) -> tuple[Array, Array, Array]:
    """As `np.unique` with the inverse and the counts, but small keys need no sort."""
    if keys.max() > 4 * len(keys):
        return np.unique(keys, return_inverse=True, return_counts=True)
    counts = np.bincount(keys)
    present = np.flatnonzero(counts)
    return present, (np.cumsum(counts > 0) - 1)[keys], counts[present]


def median(parts: Sequence[DiskArray]) -> float:
    """The median of all the values in sorted, finite parts, as NumPy gives it."""
    arrays = [part.open() for part in parts if len(part)]
    count = sum(map(len, arrays))

    def at_rank(rank: int) -> float:
        low = np.nextafter(min(array[0] for array in arrays), -np.inf)
        high = max(array[-1] for array in arrays)
        while low < (middle := low / 2 + high / 2) < high:
            enough = sum(int(array.searchsorted(middle, "right")) for array in arrays) > rank
            low, high = (low, middle) if enough else (middle, high)
        return float(high) + 0.0

    return (at_rank((count - 1) // 2) + at_rank(count // 2)) / 2 if count else 0.0
