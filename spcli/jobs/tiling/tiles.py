"""Cutting a stored file into tiles, and what each tile keeps of the engine's results."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from spcli.data.geometry import Box, TensorSpec, hull
from spcli.data.tensor import Array, SparseTensor, group_rows, trusted_tensor
from spcli.engine.executor import Outcome, Program
from spcli.engine.halo import (
    Halo,
    Stage,
    inside,
    overlap,
    owned,
    split_at_coarse_levels,
    voxels_of_sites,
)
from spcli.engine.memory import network_bytes
from spcli.errors import SpcliError, located
from spcli.inputs.reader import CloudStatistics
from spcli.inputs.store import CELL_VOXELS, DiskArray, save_arrays
from spcli.inputs.voxelize import PointCounts, Voxels, grid_origin
from spcli.jobs import memory
from spcli.jobs.facts import layer_reports
from spcli.jobs.loop import FileResult, FileTask
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling.merge import (
    POINT_VOXEL,
    TilePoints,
    TileResult,
    TileSites,
    TileTotals,
    write_merged,
)
from spcli.jobs.tiling.stored import (
    BoxOfVoxels,
    PointStore,
    StoredFile,
    hash_input,
    measure_file,
    scratch_folder,
    shift_of,
    store_file,
)
from spcli.jobs.workers import Workers, overlapped
from spcli.ops.layer import INPUT
from spcli.outputs.kind import PassInput, PointOutput

S = TypeVar("S")
T = TypeVar("T")

MAX_TILES = 1_000_000
# Whatever the memory, a tile with more rows is halved if it is this many times its halo's width.
_TILE_ROWS, _WIDE_TILE = 1_300_000, 16


@dataclass(frozen=True)
class _SavedVoxels:
    """A `BoxOfVoxels` on disk. The stages that start from the input share it."""

    box: Box
    coords: DiskArray
    features: DiskArray
    point_voxel: DiskArray
    points: DiskArray
    for_output: Mapping[str, DiskArray]
    totals: TileTotals
    size: int  # The bytes that computing the tile takes.


@dataclass(frozen=True)
class _Plan:
    regions: Mapping[Stage, Box]  # The stages in order, with the voxels that each must cover.
    voxels: Sequence[_SavedVoxels]


@dataclass(frozen=True)
class StoredTile:
    """One stage of the network on one box. Any machine that sees the scratch folder can run it."""

    stage: Stage
    box: Box
    voxels: _SavedVoxels | None  # Unless the stage starts from a coarse tensor alone.
    coarse: Sequence[TileSites]  # The nearby results of the stage before.
    is_small: bool
    is_last: bool
    target: Path | None
    scratch: Path

    def load(self, recipe: Recipe) -> tuple[Program, Mapping[str, SparseTensor]]:
        program, inputs = recipe.model.stated_program(), {}
        points = (1 + self.is_small) * len(self.voxels.points) if self.voxels else 0
        room = recipe.memory - points * _point_bytes(recipe)
        for name, sites in Halo(program.graph, self.stage).around(self.box).items():
            spec = program.graph.specs[name]
            if name == INPUT and self.voxels is not None:
                recipe.model.device.limit_memory(room)
                coords, features = self.voxels.coords.open(), self.voxels.features.open()
                inputs[name] = trusted_tensor(coords, features, spec.shape)
            else:
                parts = _rows_in(self.coarse, sites)
                room -= sum(len(rows) for _, rows in parts) * _site_bytes(spec)
                recipe.model.device.limit_memory(room)  # The core frees what the last tile used.
                inputs[name] = _read_tensor(parts, spec)
        return program, inputs

    def keep(
        self, recipe: Recipe, inputs: Mapping[str, SparseTensor], outcome: Outcome
    ) -> TileResult:
        output, target, layers = recipe.output, self.target, layer_reports(outcome.steps)
        sites = {}
        if not self.is_last or (target is not None and not output.needs_points):
            sites = {name: self._save_sites(tensor) for name, tensor in outcome.tensors.items()}
        if not self.is_last or self.voxels is None:
            return TileResult(layers, sites, TileTotals())
        tensors = {name: outcome.tensors[layer] for name, layer in recipe.layers().items()}
        points, rows = self.voxels.points.open(), self.voxels.point_voxel.open()
        voxels = Voxels(inputs[INPUT], rows, PointCounts(len(rows), 0, 0, 0, 0, 0), (), ())
        values: dict[str, Array] = {}
        if target is not None and isinstance(output, PointOutput):
            values = output.point_values(voxels, tensors, target)
        elif target is not None:
            is_owned = inside(inputs[INPUT].coords, self.box)
            values = {POINT_VOXEL: np.append(np.cumsum(is_owned) - 1, -1)[rows]}
        of_file = points >= 0 if recipe.limits.mosaic else slice(None)
        tally = recipe.class_tally(replace(voxels, point_voxel=rows[of_file]), tensors)
        result = TileResult(layers, sites, self.voxels.totals, tally=tally)
        return _with_values(recipe, result, self.voxels, values, 0, self.scratch)

    def _save_sites(self, tensor: SparseTensor) -> TileSites:
        box = owned(self.box, TensorSpec.of(tensor))
        rows = np.flatnonzero(inside(tensor.coords, box))
        arrays = (array.take(rows, axis=0) for array in (tensor.coords, tensor.features))
        return TileSites(box, *save_arrays(self.scratch, *arrays))


@dataclass(frozen=True)
class WaitingTile:
    """The values of a tile's points, of any file, before the next of the output's passes."""

    voxels: _SavedVoxels
    values: Mapping[str, DiskArray]
    passes_done: int
    summary: DiskArray  # For the next pass.


def _pass_input(voxels: _SavedVoxels, values: Mapping[str, Array]) -> PassInput:
    inputs = {name: column.open() for name, column in voxels.for_output.items()}
    return PassInput(voxels.coords.open(), voxels.point_voxel.open(), inputs, values)


def _with_values(
    recipe: Recipe,
    tile: TileResult,
    voxels: _SavedVoxels,
    values: Mapping[str, Array],
    passes_done: int,
    scratch: Path,
) -> TileResult:
    """Save the values for the next pass, or else those of the file's own points for its output."""
    if values and passes_done < len(passes := recipe.output.passes):
        summary = passes[passes_done].summary(_pass_input(voxels, values))
        first, *rest = save_arrays(scratch, summary, *values.values())
        saved = dict(zip(values, rest, strict=True))
        return replace(tile, waiting=WaitingTile(voxels, saved, passes_done, first))
    points = voxels.points.open()
    of_file = points >= 0 if recipe.limits.mosaic else slice(None)
    values = {name: column[of_file] for name, column in values.items()}
    return replace(tile, points=TilePoints.save(scratch, points[of_file], values), waiting=None)


def _run_pass(
    recipe: Recipe, tile: TileResult, summaries: Sequence[DiskArray], scratch: Path
) -> TileResult:
    waiting = tile.waiting
    assert waiting is not None
    values = {name: column.open() for name, column in waiting.values.items()}
    around = np.concatenate([summary.open() for summary in summaries])
    next_pass = recipe.output.passes[waiting.passes_done]
    values |= next_pass.changes(_pass_input(waiting.voxels, values), around)
    return _with_values(recipe, tile, waiting.voxels, values, waiting.passes_done + 1, scratch)


def _rows_in(tiles: Sequence[TileSites], sites: Box) -> list[tuple[TileSites, Array]]:
    near = (tile for tile in tiles if overlap(tile.box, sites))
    return [(tile, np.flatnonzero(inside(tile.coords.open(), sites))) for tile in near]


def _site_bytes(spec: TensorSpec) -> int:
    """For a coarse site that a tile reads from disk, or writes there."""
    return memory.WORKING_BYTES + 12 * spec.channels


def _read_tensor(parts: Sequence[tuple[TileSites, Array]], spec: TensorSpec) -> SparseTensor:
    coords = [tile.coords.open().take(rows, axis=0) for tile, rows in parts]
    joined = np.concatenate([np.zeros((0, 1 + spec.axes), np.int32), *coords])
    first_rows, places = group_rows(joined)
    values, start = np.empty((len(joined), spec.channels), np.float32), 0
    for tile, rows in parts:
        values[places[start : start + len(rows)]] = tile.features.open().take(rows, axis=0)
        start += len(rows)
    return trusted_tensor(joined[first_rows], values, spec.shape, spec.stride, spec.offset)


class TiledFile:
    """A voxelized file whose tiles wait on disk. The steps that read the disk run on workers."""

    def __init__(
        self, task: FileTask, workers: Workers, store: PointStore, stored: StoredFile, scratch: Path
    ) -> None:
        workers.recipe.limits.check_kept(task.source, stored.counts)
        self._task, self._workers, self._stored, self._scratch = task, workers, stored, scratch
        self._origin = grid_origin(store.grid, store.shift)
        self._plan = workers.call(_plan_tiles, task, store, scratch)
        self.stages = list(self._plan.regions)

    def tiles(self, stage: Stage, results: Sequence[Sequence[TileResult]]) -> list[StoredTile]:
        """A stage's tiles, once those of the earlier stages have given their `results`."""
        recipe, region = self._workers.recipe, self._plan.regions[stage]
        is_last, target = stage == self.stages[-1], self._task.target
        coarse = [tile.sites[stage.inputs[-1]] for tile in results[-1]] if results else []
        halo, tiles = Halo(recipe.model.stated_program().graph, stage), []
        pieces: list[tuple[Box | None, _SavedVoxels | None]]
        if INPUT not in stage.inputs:
            boxes = self._workers.call(_cut_coarse_stage, self._task, stage, region, coarse)
            pieces = [(box, None) for box in boxes]
        else:
            only_own = is_last and recipe.output.needs_points and not recipe.output.reach
            used = (v for v in self._plan.voxels if v.totals.points or not only_own)
            pieces = [(overlap(voxels.box, region), voxels) for voxels in used]
        for box, voxels in pieces:
            if box is not None:
                sites = halo.around(box)[stage.inputs[-1]]
                near = [tile for tile in coarse if overlap(tile.box, sites)]
                is_small = voxels is not None and 2 * voxels.size <= recipe.memory
                flags = is_small, is_last
                tiles.append(StoredTile(stage, box, voxels, near, *flags, target, self._scratch))
        return tiles

    def inputs(self) -> Iterator[SparseTensor]:
        """Each tile's voxels, with its halo."""
        shape = self._workers.recipe.model.stated_program().graph.specs[INPUT].shape
        return (
            trusted_tensor(v.coords.open(), v.features.open(), shape) for v in self._plan.voxels
        )

    def write(self, recipe: Recipe, results: Sequence[Sequence[TileResult]]) -> FileResult:
        for each in recipe.output.passes if results and self._task.target else ():
            results = [*results[:-1], self._after_pass(results[-1], each.reach)]
        file = self._task, self._stored, self._origin
        return self._workers.call(write_merged, *file, results, self._scratch)

    def _after_pass(self, tiles: Sequence[TileResult], reach: int) -> list[TileResult]:
        waiting = [tile.waiting for tile in tiles if tile.waiting]
        ends = np.array([each.voxels.box for each in waiting]).reshape(-1, 2, 2)
        arguments = []
        for tile, (low, high) in zip(tiles, ends.transpose(0, 2, 1), strict=True):
            is_near = ((ends[..., 0] < high + reach) & (low - reach < ends[..., 1])).all(axis=1)
            summaries = [waiting[index].summary for index in np.flatnonzero(is_near)]
            arguments.append((tile, summaries, self._scratch))
        are_small = all(2 * each.voxels.size <= self._workers.recipe.memory for each in waiting)
        return list(self._workers.map(_run_pass, arguments, 1 + are_small))


@contextmanager
def tiled_file(
    recipe: Recipe, task: FileTask, workers: Workers, too_large: str | None
) -> Iterator[TiledFile]:
    """Store a file, and cut it. `too_large` says why it cannot be one tile, if that was tried."""
    source, home = task.source, task.target and task.target.parent
    if error := recipe.why_not_tileable(source):
        before = f"{too_large}, and" if too_large else f"{source.name}:"
        raise SpcliError(f"{before} {error.message}", error.hint)
    grid, input_hash = recipe.model.config.grid_for(source.name), workers.call(hash_input, task)
    with scratch_folder(home) as scratch:
        statistics = CloudStatistics.of(workers.call(measure_file, source, scratch))
        stored = workers.call(store_file, task, input_hash, statistics, None, scratch)
        shift = shift_of(grid, [part.corner for part in stored.parts])
        store = PointStore(grid.starting_at(stored.lowest), stored.parts, shift)
        file = TiledFile(task, workers, store, stored, scratch)
        for part in stored.parts:  # The tiles have all that is still needed of them.
            part.block.cells.path.unlink()
        yield file


def _point_bytes(recipe: Recipe) -> int:
    specs, output = recipe.model.stated_program().graph.specs, recipe.output
    channels = sum(specs[layer].channels for layer in recipe.layers().values())
    values = output.values_per_point(channels) if isinstance(output, PointOutput) else 0
    return memory.WORKING_BYTES + 16 * specs[INPUT].channels + 12 * values


def _plan_tiles(recipe: Recipe, task: FileTask, store: PointStore, scratch: Path) -> _Plan:
    """Choose the stages and the tiles, and voxelize each tile."""
    if (bounds := store.bounds(task.index)) is None:
        return _Plan({}, [])
    program, device, limits = recipe.model.stated_program(), recipe.model.device, recipe.limits
    regions, results = _stage_regions(recipe, store, bounds), set(recipe.layers().values())
    fine = {stage: region for stage, region in regions.items() if INPUT in stage.inputs}
    halos = [Halo(program.graph, stage) for stage in fine]
    only_near_points = recipe.output.needs_points and len(regions) == 1 and not recipe.output.reach
    device.limit_memory(recipe.memory // 4)

    def with_halo(box: Box) -> Box:
        return hull(*(halo.around(box)[INPUT] for halo in halos))

    def points(box: Box) -> int:
        is_needless = only_near_points and not store.count(box, task.index)
        return 0 if is_needless else store.count(with_halo(box))

    def load(box: Box, room: int) -> tuple[BoxOfVoxels, int]:
        voxels = store.voxelize(box, with_halo(box), task.index, device)
        return voxels, network_bytes(program, INPUT, voxels.tensor, results, room)

    sizes = store.grid.size[:2]
    edges = [math.ceil(min(limits.tile / size, 2**40)) for size in sizes] if limits.tile else None
    save = partial(_save, scratch)
    cutter = _Cutter(recipe, halos[-1], edges, points, _point_bytes(recipe), load, save)
    with located(task.source.name):
        return _Plan(regions, [v for v in cutter.tiles(hull(*fine.values())) if len(v.coords)])


def _stage_regions(recipe: Recipe, store: PointStore, bounds: Box) -> dict[Stage, Box]:
    program, limits, halo = recipe.model.stated_program(), recipe.limits, recipe.halo()
    # A cloud without neighbours also owns the sites that layers make beyond its points.
    margin = 0 if recipe.output.needs_points else halo.width + max(halo.unit)
    region = halo.rounded(bounds, recipe.output.reach if limits.mosaic else margin)
    is_small = store.count(halo.around(region)[INPUT]) <= _TILE_ROWS
    if limits.mosaic and is_small and not (limits.tile or limits.max_memory):
        return {halo.stage: region}
    regions = {}
    for stage in reversed(split_at_coarse_levels(program.steps, halo.stage.results)):
        regions[stage], read = region, stage.inputs[-1]
        sites = Halo(program.graph, stage).around(region)[read]
        region = voxels_of_sites(sites, program.graph.specs[read])
    return dict(reversed(regions.items()))


def _save(scratch: Path, box: Box, voxels: BoxOfVoxels, size: int) -> _SavedVoxels:
    tensor, rows = voxels.tensor, voxels.point_voxel[voxels.points >= 0]
    has_point = np.zeros(len(tensor) + 1, bool)
    has_point[rows] = True
    totals = TileTotals(
        points=len(rows),
        over_point_cap=int(np.count_nonzero(rows < 0)),
        voxels=int(np.count_nonzero(has_point[:-1])),
        voxels_with_halo=len(tensor),
        isolated=voxels.isolated_share * len(tensor),
    )
    arrays = tensor.coords, tensor.features, voxels.point_voxel, voxels.points
    coords, features, point_voxel, points, *rest = save_arrays(
        scratch, *arrays, *voxels.for_output.values()
    )
    for_output = dict(zip(voxels.for_output, rest, strict=True))
    return _SavedVoxels(box, coords, features, point_voxel, points, for_output, totals, size)


def _cut_coarse_stage(
    recipe: Recipe, task: FileTask, stage: Stage, region: Box, coarse: Sequence[TileSites]
) -> list[Box]:
    program, (name,) = recipe.model.stated_program(), stage.inputs
    halo, spec = Halo(program.graph, stage), program.graph.specs[name]
    recipe.model.device.limit_memory(recipe.memory // 4)

    def rows(box: Box) -> int:
        return sum(len(rows) for _, rows in _rows_in(coarse, halo.around(box)[name]))

    def load(box: Box, room: int) -> tuple[None, int]:
        tensor = _read_tensor(_rows_in(coarse, halo.around(box)[name]), spec)
        return None, network_bytes(program, name, tensor, stage.results, room)

    row_bytes = _site_bytes(spec)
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
        # The store reads whole cells, which adds to a tile as a halo of a few voxels would.
        is_wide = _longer_side(box) > _WIDE_TILE * max(self.halo.width, CELL_VOXELS // 4)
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
