"""Cutting a cloud into tiles of a given size, or into tiles that fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spcli.data.geometry import Box
from spcli.errors import SpcliError
from spcli.jobs import memory
from spcli.jobs.tiling.halo import Halo
from spcli.jobs.tiling.store import PointStore

MAX_TILES = 1_000_000
_SMALLEST = "even the smallest tile, with its halo,"


@dataclass(frozen=True)
class Planner:
    store: PointStore
    source: int
    halo: Halo
    edges: tuple[int, ...] | None  # In voxels.
    bytes_needed: Callable[[Box, int], int]  # For a box that holds this many points.
    room: int
    points_only: bool  # Whether results go on points, so that a tile without any has none.

    def tiles(self, has_neighbours: bool) -> list[Box]:
        """A cloud without neighbours also owns the sites that layers make beyond its points."""
        if (bounds := self.store.bounds(self.source)) is None:
            return []
        halo = self.halo
        margin = 0 if has_neighbours or self.points_only else halo.width + max(halo.unit)
        root = halo.rounded(bounds, margin)
        if self.edges is None:
            self._require_smallest_tile(root)
        found = []
        for box in self._cut(root):
            found.append(box)
            if len(found) > MAX_TILES:
                raise SpcliError(f"that makes over {MAX_TILES:,} tiles", "Choose larger ones.")
        return found

    def _require_smallest_tile(self, box: Box) -> None:
        """Refuse a hopeless run at once, and not after estimating ever smaller tiles."""
        while (halves := self._worthwhile_halves(box)) is not None:
            box = next((half for half in halves if self.store.count(half, self.source)), halves[0])
        around = self.halo.around(box)
        memory.require(_SMALLEST, self.bytes_needed(around, self.store.count(around)), self.room)

    def _worthwhile_halves(self, box: Box) -> tuple[Box, Box] | None:
        """Below the halo's width, smaller tiles save little memory and cost much time."""
        is_wide = max(high - low for low, high in box) > self.halo.width
        return _halves(box, self.halo.unit) if is_wide else None

    def _cut(self, box: Box) -> Iterator[Box]:
        halo, around = self.halo, self.halo.around(box)
        if self.points_only and self.store.count(box, self.source) == 0:
            return
        if (points := self.store.count(around)) == 0:
            return
        halves = None
        if self.edges is not None:
            edges = (
                -(-edge // unit) * unit for edge, unit in zip(self.edges, halo.unit, strict=True)
            )
            halves = _halves(box, tuple(edges))
        if halves is None:
            halves = self._worthwhile_halves(box)
            needed = self.bytes_needed(around, points)
            if halves is None:
                memory.require(_SMALLEST, needed, self.room)
            if needed <= self.room:
                yield box
                return
        for half in halves or ():
            yield from self._cut(half)


def _halves(box: Box, steps: tuple[int, ...]) -> tuple[Box, Box] | None:
    """Cut across the longer side at a multiple of its step, if one lies within."""
    for axis in sorted((0, 1), key=lambda axis: box[axis][0] - box[axis][1]):
        (low, high), step = box[axis], steps[axis]
        first, last = low // step + 1, (high - 1) // step
        if first <= last:
            cut = (first + last) // 2 * step
            before, after = ((*box[:axis], s, *box[axis + 1 :]) for s in ((low, cut), (cut, high)))
            return before, after
    return None
