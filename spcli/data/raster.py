"""Scattered cells of a 2-D grid, worked on as dense rasters of a bounded size."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spcli.data.tensor import Array, unique_rows
from spcli.errors import SpcliError, option

_MOST_CELLS = 1 << 21  # In one raster, unless its margin alone takes more.
_CELLS_FOR_EACH_ROW, _FEWEST_CELLS = 64, 1 << 16  # Emptier rasters than this are cut up too.
# Each square that holds a row costs a raster, so only so many may be nearly empty on average.
_SQUARE_CELLS, _MOST_SQUARES, _FEWEST_ROWS_IN_A_SQUARE = 256, 4096, 64


class Window(NamedTuple):
    """A dense raster, and the rows that lie in it."""

    rows: Array | slice
    cells: Array  # Each row's flat index in the raster.
    shape: tuple[int, int]
    owned: Array | slice  # Among `rows`, those whose whole margin the raster holds.

    def lowest(self, values: Array, empty: float) -> Array:
        """The raster of each cell's least value. `values` has one for each of `rows`."""
        raster = np.full(self.shape, empty, values.dtype)
        np.minimum.at(raster.reshape(-1), self.cells, values)
        return raster

    @property
    def owned_rows(self) -> Array | slice:
        return self.owned if isinstance(self.rows, slice) else self.rows[self.owned]


def windows(x: Array, y: Array, margin: int) -> Iterator[Window]:
    """Rasters that own each row once, and hold all rows within `margin` cells of those they own."""
    _refuse_scattered(x, y)
    every = slice(None)
    pending: list[tuple[Array | slice, Array | slice]] = [(every, every)] if len(x) else []
    while pending:
        rows, owned = pending.pop()
        axes = x[rows].astype(np.int64), y[rows].astype(np.int64)
        lows = [int(axis.min()) for axis in axes]
        width, depth = (int(axis.max()) + 1 - low for axis, low in zip(axes, lows, strict=True))
        along = max(axes, key=lambda axis: np.ptp(axis[owned]))
        first, last = along[owned].min(), along[owned].max()
        most = min(_MOST_CELLS, _FEWEST_CELLS + _CELLS_FOR_EACH_ROW * len(along))
        if width * depth <= most or last - first <= 2 * margin:
            cells = (axes[0] - lows[0]) * depth + (axes[1] - lows[1])
            yield Window(rows, cells, (width, depth), owned)
            continue
        is_owned, is_first = np.zeros(len(along), bool), along <= (first + last) // 2
        is_owned[owned] = True
        for half in (is_owned & is_first, is_owned & ~is_first):
            near = np.ones(len(along), bool)
            for axis in axes:
                near &= (axis >= axis[half].min() - margin) & (axis <= axis[half].max() + margin)
            chosen = np.flatnonzero(near) if isinstance(rows, slice) else rows[near]
            pending.append((chosen, half[near]))


def _refuse_scattered(x: Array, y: Array) -> None:
    if len(x) <= (most := max(_MOST_SQUARES, len(x) // _FEWEST_ROWS_IN_A_SQUARE)):
        return
    spans = ((float(axis.max()) - float(axis.min())) // _SQUARE_CELLS + 2 for axis in (x, y))
    if math.prod(spans) <= most:
        return
    squares = len(unique_rows((np.column_stack([x, y]) // _SQUARE_CELLS).astype(np.int64))[0])
    if squares > most:
        raise SpcliError(
            f"the points are scattered over {squares:,} squares of {_SQUARE_CELLS} x "
            f"{_SQUARE_CELLS} cells, and the limit is {most:,}",
            f"If the coordinates are not in metres, state their unit with {option('units')}.",
        )


def sliding(reduce: np.ufunc, raster: Array, width: int) -> Array:
    """The minimum or maximum over the square of this odd width around each cell."""
    for _ in range(2):
        padded, covered = np.pad(raster, ((width // 2,) * 2, (0, 0)), "edge"), 1
        while (step := min(covered, width - covered)) > 0:
            padded, covered = reduce(padded[:-step], padded[step:]), covered + step
        raster = padded.T
    return raster
