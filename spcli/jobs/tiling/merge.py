"""Merging the tiles' results, a slice at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spcli.data.tensor import Array, site_order
from spcli.inputs.store import DiskArray, save_arrays

_SAMPLE_STEP = 64


@dataclass(frozen=True)
class TilePoints:
    """Values for the points of one tile."""

    points: DiskArray  # Ascending.
    span: tuple[int, int]
    values: Mapping[str, DiskArray]

    @classmethod
    def save(cls, folder: Path, points: Array, values: Mapping[str, Array]) -> "TilePoints":
        order = np.argsort(points)
        first, *rest = save_arrays(folder, *(array[order] for array in (points, *values.values())))
        span = (int(points.min()), int(points.max()) + 1) if len(points) else (0, 0)
        return cls(first, span, dict(zip(values, rest, strict=True)))


def merge_point_values(
    tiles: Sequence[TilePoints], dropped: Mapping[str, Array], first: int, count: int
) -> dict[str, Array]:
    """For consecutive points. `dropped` has one value for those that are in no tile."""
    joined = {name: np.repeat(value, count) for name, value in dropped.items()}
    for tile in tiles:
        if tile.span[0] < first + count and first < tile.span[1]:
            points = tile.points.open()
            rows = slice(*points.searchsorted([first, first + count]))
            for name, values in joined.items():
                values[points[rows] - first] = tile.values[name].open()[rows]
    return joined


class MergedTensor:
    """Tiles' sorted rows, as one sorted tensor that is made in slabs along x."""

    def __init__(self, tiles: Sequence[Sequence[DiskArray]], rows_at_once: int) -> None:
        """Each tile has its x, its coords and its features."""
        self._tiles, self.rows = tiles, sum(len(tile[0]) for tile in tiles)
        sample = [np.zeros(0, np.int32), *(t[0].open()[::_SAMPLE_STEP].copy() for t in tiles)]
        cuts = np.unique(np.sort(np.concatenate(sample))[:: max(1, rows_at_once // _SAMPLE_STEP)])
        self._starts = [[*t[0].open().searchsorted(cuts), len(t[0])] for t in tiles]
        self._slabs = len(cuts)

    def _each_slab(self) -> Iterator[tuple[list[tuple[int, slice]], Array, Array]]:
        """The tiles' rows in it, their coords, and the order that sorts them."""
        for slab in range(self._slabs):
            spans = ((i, slice(*starts[slab : slab + 2])) for i, starts in enumerate(self._starts))
            members = [(tile, rows) for tile, rows in spans if rows.start < rows.stop]
            coords = self._joined(members, 1)
            yield members, coords, site_order(coords)

    def _joined(self, members: list[tuple[int, slice]], which: int) -> Array:
        return np.concatenate([self._tiles[t][which].open()[rows].copy() for t, rows in members])

    def coords(self) -> Iterator[Array]:
        return (coords[order] for _, coords, order in self._each_slab())

    def features(self) -> Iterator[Array]:
        return (self._joined(members, 2)[order] for members, _, order in self._each_slab())

    def new_rows(self, folder: Path) -> list[list[DiskArray]]:
        """For each tile, in pieces: where its rows stand in the whole."""
        pieces: list[list[DiskArray]] = [[] for _ in self._tiles]
        first = 0
        for members, _, order in self._each_slab():
            rows = np.empty(len(order), np.int32)
            rows[order] = np.arange(first, first + len(order))
            ends = np.cumsum([span.stop - span.start for _, span in members])[:-1]
            for (tile, _), piece in zip(
                members, save_arrays(folder, *np.split(rows, ends)), strict=True
            ):
                pieces[tile].append(piece)
            first += len(order)
        return pieces
