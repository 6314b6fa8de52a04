"""Cutting stored points into tiles that fit in memory, and voxelizing each tile."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from spcli.data.geometry import Box, TensorSpec, hull
from spcli.data.tensor import Array, SparseTensor, group_rows, trusted_tensor
from spcli.engine.halo import (
    Halo,
    Stage,
    inside,
    overlap,
    split_at_coarse_levels,
    voxels_of_sites,
)
from spcli.engine.memory import network_bytes
from spcli.errors import SpcliError, located
from spcli.inputs.store import CELL_VOXELS, DiskArray, save_arrays
from spcli.jobs import memory
from spcli.jobs.loop import FileTask
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling.merge import (
    TileSites,
    TileTotals,
    rows_between,
)
from spcli.jobs.tiling.stored import (
    BoxOfVoxels,
    PointStore,
)
from spcli.jobs.workers import overlapped
from spcli.ops.layer import INPUT
from spcli.outputs.kind import PointOutput

S = TypeVar("S")
T = TypeVar("T")

MAX_TILES = 1_000_000
_TILE_ROWS = 1_300_000  # Whatever the memory, a tile with more is halved, unless it is narrow.
# A narrow tile's side, in halos. Coarse levels have wide halos and cost little to compute again.
_FINE_HALOS, _COARSE_HALOS = 16, 2


@dataclass(frozen=True)
class SavedVoxels:
    """A `BoxOfVoxels` on disk. The stages that start from the input share it."""

    box: Box
    coords: DiskArray
    features: DiskArray
    point_voxel: DiskArray
    points: DiskArray
    for_output: Mapping[str, DiskArray]
    totals: Mapping[int, TileTotals]  # For each wanted file whose sites the box may hold, in order.
    size: int  # The bytes that computing the tile takes.

    @property
    def has_wanted_points(self) -> bool:
        return any(totals.points for totals in self.totals.values())


@dataclass(frozen=True)
class TilePlan:
    regions: Mapping[Stage, Box]  # The stages in order, with the voxels that each must cover.
    voxels: Sequence[SavedVoxels]
    owned: Mapping[int, Box]  # The voxels whose sites belong in each wanted file's results.


def point_bytes(recipe: Recipe) -> int:
    specs, output = recipe.model.stated_program().graph.specs, recipe.output
    channels = sum(specs[layer].channels for layer in recipe.layers().values())
    values = output.values_per_point(channels) if isinstance(output, PointOutput) else 0
    return memory.WORKING_BYTES + 16 * specs[INPUT].channels + 12 * values


def plan_tiles(recipe: Recipe, task: FileTask, store: PointStore, scratch: Path) -> TilePlan:
    """Choose the stages and the tiles, and voxelize each tile."""
    if not (bounds := store.bounds()):
        return TilePlan({}, [], {})
    program, device, limits = recipe.model.stated_program(), recipe.model.device, recipe.limits
    whole, results = recipe.halo(), set(recipe.layers().values())
    # A cloud without neighbours also owns the sites that layers make beyond its points.
    margin = 0 if recipe.output.needs_points or limits.mosaic else whole.width + max(whole.unit)
    owned = {file: whole.rounded(box, margin) for file, box in bounds.items()}
    regions = _stage_regions(recipe, store, hull(*owned.values()))
    fine = {stage: region for stage, region in regions.items() if INPUT in stage.inputs}
    halos = [Halo(program.graph, stage) for stage in fine]
    only_near_points = recipe.output.needs_points and len(regions) == 1 and not recipe.output.reach
    device.limit_memory(recipe.memory // 4)

    def with_halo(box: Box) -> Box:
        return hull(*(halo.around(box)[INPUT] for halo in halos))

    def points(box: Box) -> int:
        is_needless = only_near_points and not store.count(box, only_wanted=True)
        return 0 if is_needless else store.count(with_halo(box))

    def load(box: Box, room: int) -> tuple[BoxOfVoxels, int]:
        voxels = store.voxelize(box, with_halo(box), device)
        return voxels, network_bytes(program, INPUT, voxels.tensor, results, room)

    sizes = store.grid.size[:2]
    edges = [math.ceil(min(limits.tile / size, 2**40)) for size in sizes] if limits.tile else None
    save = partial(_save, scratch, store.numbers, owned)
    cutter = _Cutter(recipe, halos[-1], edges, points, point_bytes(recipe), load, save)
    with located(task.source.name):
        tiles = cutter.tiles(hull(*fine.values()))
    return TilePlan(regions, [tile for tile in tiles if len(tile.coords)], owned)


def _stage_regions(recipe: Recipe, store: PointStore, owned: Box) -> dict[Stage, Box]:
    program, limits, halo = recipe.model.stated_program(), recipe.limits, recipe.halo()
    region = halo.rounded(owned, recipe.output.reach if limits.mosaic else 0)
    is_small = store.count(halo.around(region)[INPUT]) <= _TILE_ROWS
    if limits.mosaic and is_small and not (limits.tile or limits.max_memory):
        return {halo.stage: region}
    regions = {}
    for stage in reversed(split_at_coarse_levels(program.steps, halo.stage.results)):
        regions[stage], read = region, stage.inputs[-1]
        sites = Halo(program.graph, stage).around(region)[read]
        region = voxels_of_sites(sites, program.graph.specs[read])
    return dict(reversed(regions.items()))


def _save(
    scratch: Path,
    numbers: Mapping[int, range],
    owned: Mapping[int, Box],
    box: Box,
    voxels: BoxOfVoxels,
    size: int,
) -> SavedVoxels:
    tensor, is_wanted, totals = voxels.tensor, voxels.points >= 0, {}
    points, point_voxel = voxels.points[is_wanted], voxels.point_voxel[is_wanted]
    for file in (file for file in owned if overlap(owned[file], box)):
        rows = point_voxel[rows_between(points, numbers[file].start, numbers[file].stop)]
        has_point = np.zeros(len(tensor) + 1, bool)
        has_point[rows] = True
        totals[file] = TileTotals(
            points=len(rows),
            over_point_cap=int(np.count_nonzero(rows < 0)),
            voxels=int(np.count_nonzero(has_point[:-1])),
            voxels_with_halo=len(tensor),
            isolated=voxels.isolated_share * len(tensor),
        )
    arrays = tensor.coords, tensor.features, voxels.point_voxel, voxels.points
    coords, features, of_point, numbered, *rest = save_arrays(
        scratch, *arrays, *voxels.for_output.values()
    )
    for_output = dict(zip(voxels.for_output, rest, strict=True))
    return SavedVoxels(box, coords, features, of_point, numbered, for_output, totals, size)


def cut_coarse_stage(
    recipe: Recipe, task: FileTask, stage: Stage, region: Box, coarse: Sequence[TileSites]
) -> list[Box]:
    program, (name,) = recipe.model.stated_program(), stage.inputs
    halo, spec = Halo(program.graph, stage), program.graph.specs[name]
    recipe.model.device.limit_memory(recipe.memory // 4)

    def rows(box: Box) -> int:
        return sum(len(rows) for _, rows in rows_in(coarse, halo.around(box)[name]))

    def load(box: Box, room: int) -> tuple[None, int]:
        tensor = read_tensor(rows_in(coarse, halo.around(box)[name]), spec)
        return None, network_bytes(program, name, tensor, stage.results, room)

    row_bytes = site_bytes(spec)
    with located(task.source.name):
        return _Cutter(recipe, halo, None, rows, row_bytes, load, lambda box, *_: box).tiles(region)


@dataclass(frozen=True)
class _Cutter(Generic[S, T]):
    """Halves a region until each tile is small enough and fits in memory."""

    recipe: Recipe
    halo: Halo
    edges: Sequence[int] | None  # The largest tile that the user allows, in voxels.
    rows: Callable[[Box], int]  # The points or sites in a tile and its halo. Zero skips the tile.
    row_bytes: int
    load: Callable[[Box, int], tuple[S, int]]  # A tile's input, and the network's bytes for it.
    keep: Callable[[Box, S, int], T]  # From a tile that fits, its input and its bytes.

    def tiles(self, region: Box) -> list[T]:
        boxes = dict(itertools.islice(self._small_boxes(region), MAX_TILES + 1))
        if len(boxes) > MAX_TILES:
            raise SpcliError(f"that makes over {MAX_TILES:,} tiles", "Choose larger ones.")
        fit_together = 4 * max(boxes.values(), default=0) * self.row_bytes <= self.recipe.memory
        threads = 2 if fit_together and not self.recipe.limits.max_memory else 0
        return list(itertools.chain(*overlapped(self.recipe, self._fitting, boxes, threads)))

    def _small_boxes(self, box: Box) -> Iterator[tuple[Box, int]]:
        """The boxes that the user's size and _TILE_ROWS leave, with their rows."""
        if (rows := self.rows(box)) == 0:
            return
        unit = self.halo.unit
        steps = [-(-edge // by) * by for edge, by in zip(self.edges or (), unit, strict=False)]
        halves = _halves(box, steps) if steps else None
        halos = _FINE_HALOS if INPUT in self.halo.stage.inputs else _COARSE_HALOS
        # The store reads whole cells, which adds to a tile as a halo of a few voxels would.
        is_wide = _longer_side(box) > halos * max(self.halo.width, CELL_VOXELS // 4)
        if not halves and rows > _TILE_ROWS and is_wide:
            halves = _halves(box, unit)
        if not halves:
            yield box, rows
        for half in halves or ():
            yield from self._small_boxes(half)

    def _fitting(self, box: Box) -> list[T]:
        if (rows := self.rows(box)) == 0:
            return []
        needed, room = rows * self.row_bytes, self.recipe.memory
        if needed <= room:
            tile, network = self.load(box, room - needed)
            if (needed := needed + network) <= room:
                return [self.keep(box, tile, needed)]
            del tile
        # Below the halo's width, smaller tiles save little memory and cost much time.
        halves = _halves(box, self.halo.unit) if _longer_side(box) > self.halo.width else None
        if halves is None:
            memory.require("even the smallest tile, with its halo,", needed, room)
        return [tile for half in halves or () for tile in self._fitting(half)]


def _longer_side(box: Box) -> int:
    return max(high - low for low, high in box)


def _halves(box: Box, steps: Sequence[int]) -> tuple[Box, Box] | None:
    """Cut across the longer side at a multiple of its step, if one lies within."""
    for axis in sorted((0, 1), key=lambda axis: box[axis][0] - box[axis][1]):
        (low, high), step = box[axis], steps[axis]
        first, last = low // step + 1, (high - 1) // step
        if first <= last:
            cut = (first + last) // 2 * step
            before, after = ((*box[:axis], s, *box[axis + 1 :]) for s in ((low, cut), (cut, high)))
            return before, after
    return None


def rows_in(tiles: Sequence[TileSites], sites: Box) -> list[tuple[TileSites, Array]]:
    near = (tile for tile in tiles if overlap(tile.box, sites))
    return [(tile, np.flatnonzero(inside(tile.coords.open(), sites))) for tile in near]


def site_bytes(spec: TensorSpec) -> int:
    """For a coarse site that a tile reads from disk, or writes there."""
    return memory.WORKING_BYTES + 12 * spec.channels


def read_tensor(parts: Sequence[tuple[TileSites, Array]], spec: TensorSpec) -> SparseTensor:
    coords = [tile.coords.open().take(rows, axis=0) for tile, rows in parts]
    joined = np.concatenate([np.zeros((0, 1 + spec.axes), np.int32), *coords])
    first_rows, places = group_rows(joined)
    values, start = np.empty((len(joined), spec.channels), np.float32), 0
    for tile, rows in parts:
        values[places[start : start + len(rows)]] = tile.features.open().take(rows, axis=0)
        start += len(rows)
    return trusted_tensor(joined[first_rows], values, spec.shape, spec.stride, spec.offset)
