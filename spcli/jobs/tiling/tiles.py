"""The tiles of stored files: what each loads for the engine, and what it keeps of the results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spcli.data.geometry import Box, TensorSpec
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.engine.executor import Outcome, Program
from spcli.engine.halo import (
    Halo,
    Stage,
    inside,
    overlap,
    owned,
)
from spcli.errors import SpcliError
from spcli.inputs.reader import CloudStatistics
from spcli.inputs.store import DiskArray, save_arrays
from spcli.inputs.voxelize import PointCounts, Voxels, grid_origin
from spcli.jobs.facts import layer_reports
from spcli.jobs.loop import FileResult, FileTask
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling.cutting import (
    SavedVoxels,
    cut_coarse_stage,
    plan_tiles,
    point_bytes,
    read_tensor,
    rows_in,
    site_bytes,
)
from spcli.jobs.tiling.merge import (
    POINT_VOXEL,
    TiledResult,
    TilePoints,
    TileResult,
    TileSites,
    layer_totals,
    write_merged,
)
from spcli.jobs.tiling.stored import (
    PointStore,
    StoredFile,
    hash_input,
    measure_file,
    scratch_folder,
    shift_of,
    store_file,
)
from spcli.jobs.workers import Workers
from spcli.ops.layer import INPUT
from spcli.outputs.kind import PassInput, PointOutput


@dataclass(frozen=True)
class StoredTile:
    """One stage of the network on one box. Any machine that sees the scratch folder can run it."""

    stage: Stage
    box: Box
    voxels: SavedVoxels | None  # Unless the stage starts from a coarse tensor alone.
    coarse: Sequence[TileSites]  # The nearby results of the stage before.
    is_small: bool
    is_last: bool
    target: Path | None
    scratch: Path

    def load(self, recipe: Recipe) -> tuple[Program, Mapping[str, SparseTensor]]:
        program, inputs = recipe.model.stated_program(), {}
        points = (1 + self.is_small) * len(self.voxels.points) if self.voxels else 0
        room = recipe.memory - points * point_bytes(recipe)
        for name, sites in Halo(program.graph, self.stage).around(self.box).items():
            spec = program.graph.specs[name]
            if name == INPUT and self.voxels is not None:
                recipe.model.device.limit_memory(room)
                coords, features = self.voxels.coords.open(), self.voxels.features.open()
                inputs[name] = trusted_tensor(coords, features, spec.shape)
            else:
                parts = rows_in(self.coarse, sites)
                room -= sum(len(rows) for _, rows in parts) * site_bytes(spec)
                recipe.model.device.limit_memory(room)  # The core frees what the last tile used.
                inputs[name] = read_tensor(parts, spec)
        return program, inputs

    def keep(
        self, recipe: Recipe, inputs: Mapping[str, SparseTensor], outcome: Outcome
    ) -> TileResult:
        output, target, layers = recipe.output, self.target, layer_reports(outcome.steps)
        sites = {}
        if not self.is_last or (target is not None and not output.needs_points):
            sites = {name: self._save_sites(tensor) for name, tensor in outcome.tensors.items()}
        if not self.is_last or self.voxels is None:
            return TileResult(layers, sites)
        tensors = {name: outcome.tensors[layer] for name, layer in recipe.layers().items()}
        points, rows = self.voxels.points.open(), self.voxels.point_voxel.open()
        voxels = Voxels(inputs[INPUT], rows, PointCounts(len(rows), 0, 0, 0, 0, 0), (), ())
        values: dict[str, Array] = {}
        if target is not None and isinstance(output, PointOutput):
            values = output.point_values(voxels, tensors, target)
        elif target is not None:
            is_owned = inside(inputs[INPUT].coords, self.box)
            values = {POINT_VOXEL: np.append(np.cumsum(is_owned) - 1, -1)[rows]}
        wanted = rows[points >= 0] if recipe.limits.mosaic else rows
        counts = [totals.points for totals in self.voxels.totals.values()]
        tallies = recipe.class_tallies(replace(voxels, point_voxel=wanted), tensors, counts)
        by_file = dict(zip(self.voxels.totals, tallies, strict=True))
        result = TileResult(layers, sites, self.voxels.totals, tallies=by_file)
        return _with_values(recipe, result, self.voxels, values, 0, self.scratch)

    def _save_sites(self, tensor: SparseTensor) -> TileSites:
        box = owned(self.box, TensorSpec.of(tensor))
        rows = np.flatnonzero(inside(tensor.coords, box))
        arrays = (array.take(rows, axis=0) for array in (tensor.coords, tensor.features))
        return TileSites(box, *save_arrays(self.scratch, *arrays))


@dataclass(frozen=True)
class WaitingTile:
    """The values of a tile's points, of any file, before the next of the output's passes."""

    voxels: SavedVoxels
    values: Mapping[str, DiskArray]
    passes_done: int
    summary: DiskArray  # For the next pass.


def _pass_input(voxels: SavedVoxels, values: Mapping[str, Array]) -> PassInput:
    inputs = {name: column.open() for name, column in voxels.for_output.items()}
    return PassInput(voxels.coords.open(), voxels.point_voxel.open(), inputs, values)


def _with_values(
    recipe: Recipe,
    tile: TileResult,
    voxels: SavedVoxels,
    values: Mapping[str, Array],
    passes_done: int,
    scratch: Path,
) -> TileResult:
    """Save the values for the next pass, or else those of the wanted points for the outputs."""
    if values and passes_done < len(passes := recipe.output.passes):
        summary = passes[passes_done].summary(_pass_input(voxels, values))
        first, *rest = save_arrays(scratch, summary, *values.values())
        saved = dict(zip(values, rest, strict=True))
        return replace(tile, waiting=WaitingTile(voxels, saved, passes_done, first))
    points: Array | DiskArray = voxels.points
    if recipe.limits.mosaic:
        is_wanted = (numbers := voxels.points.open()) >= 0
        points, values = numbers[is_wanted], {name: v[is_wanted] for name, v in values.items()}
    return replace(tile, points=TilePoints.save(scratch, points, values), waiting=None)


def _run_pass(
    recipe: Recipe, tile: TileResult, summaries: Sequence[DiskArray], scratch: Path
) -> TileResult:
    waiting = tile.waiting
    assert waiting is not None
    recipe.model.device.limit_memory(0)
    values = {name: column.open() for name, column in waiting.values.items()}
    around = np.concatenate([summary.open() for summary in summaries])
    next_pass = recipe.output.passes[waiting.passes_done]
    values |= next_pass.changes(_pass_input(waiting.voxels, values), around)
    return _with_values(recipe, tile, waiting.voxels, values, waiting.passes_done + 1, scratch)


class TiledFile:
    """A voxelized file whose tiles wait on disk. The steps that read the disk run on workers.

    In a mosaic, the store's wanted files share the tiles, and `task` is the first of them.
    """

    def __init__(
        self,
        task: FileTask,
        workers: Workers,
        store: PointStore,
        stored: Mapping[int, StoredFile],
        scratch: Path,
    ) -> None:
        self._task, self._workers, self._stored, self._scratch = task, workers, stored, scratch
        self._origin, self._numbers = grid_origin(store.grid, store.shift), store.numbers
        self._plan = workers.call(plan_tiles, task, store, scratch)
        self.stages = list(self._plan.regions)

    def tiles(self, stage: Stage, results: Sequence[Sequence[TileResult]]) -> list[StoredTile]:
        """A stage's tiles, once those of the earlier stages have given their `results`."""
        recipe, region = self._workers.recipe, self._plan.regions[stage]
        is_last, target = stage == self.stages[-1], self._task.target
        coarse = [tile.sites[stage.inputs[-1]] for tile in results[-1]] if results else []
        halo, tiles = Halo(recipe.model.stated_program().graph, stage), []
        pieces: list[tuple[Box | None, SavedVoxels | None]]
        if INPUT not in stage.inputs:
            boxes = self._workers.call(cut_coarse_stage, self._task, stage, region, coarse)
            pieces = [(box, None) for box in boxes]
        else:
            only_own = is_last and recipe.output.needs_points and not recipe.output.reach
            used = (v for v in self._plan.voxels if v.has_wanted_points or not only_own)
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
        return self.writer(results)(self._task)

    def writer(self, results: Sequence[Sequence[TileResult]]) -> Callable[[FileTask], FileResult]:
        """Run the output's passes, and return the function that writes any of the files."""
        tiles, layers = results[-1] if results else [], layer_totals(results)
        for each in self._workers.recipe.output.passes if tiles and self._task.target else ():
            tiles = self._after_pass(tiles, each.reach)

        def write(task: FileTask) -> FileResult:
            index = task.index
            file = TiledResult(
                self._stored[index],
                self._origin,
                self._numbers[index].start,
                self._plan.owned.get(index),
                [tile for tile in tiles if index in tile.totals],
                layers if index == self._task.index else [],
            )
            return self._workers.call(write_merged, task, file, self._scratch)

        return write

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
        recipe.limits.check_kept(source, stored.counts)
        shift = shift_of(grid, [part.corner for part in stored.parts])
        numbers = {task.index: range(stored.counts.total)}
        store = PointStore(grid.starting_at(stored.lowest), stored.parts, shift, numbers)
        file = TiledFile(task, workers, store, {task.index: stored}, scratch)
        for part in stored.parts:  # The tiles have all that is still needed of them.
            part.block.cells.path.unlink()
        yield file
