"""Merging a file's tiles into its output and its report, a part at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.geometry import Box
from spcli.data.tensor import INT32_MAX, Array, SparseTensor
from spcli.engine.halo import inside, overlap, owned
from spcli.errors import SpcliError, located, warn
from spcli.inputs.reader import Input
from spcli.inputs.store import DiskArray, save_arrays
from spcli.inputs.voxelize import Voxels
from spcli.io.arrays import Streamed
from spcli.io.clouds.writers import write_cloud_parts
from spcli.io.tensors.results import INPUT, write_result_arrays
from spcli.jobs.facts import LayerReport, RunReport, input_report, result_report
from spcli.jobs.hashes import InputChangedError, InputSnapshot
from spcli.jobs.loop import FileResult, FileTask, write_output
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling.stored import StoredFile, parts_to_write, scratch_folder
from spcli.jobs.workers import overlapped
from spcli.outputs.kind import ClassTally, PointOutput

if TYPE_CHECKING:
    from spcli.jobs.tiling.tiles import WaitingTile

POINT_VOXEL = "point_voxel"


@dataclass(frozen=True)
class TilePoints:
    """Values for the points of one tile."""

    points: DiskArray  # Their numbers. Files and parts are in order, but a part's points are not.
    span: tuple[int, int]
    values: Mapping[str, DiskArray]

    @classmethod
    def save(
        cls, folder: Path, points: Array | DiskArray, values: Mapping[str, Array]
    ) -> "TilePoints | None":
        if len(points) == 0 or not values:
            return None
        saved = points if isinstance(points, DiskArray) else save_arrays(folder, points)[0]
        numbers, columns = saved.open(), save_arrays(folder, *values.values())
        span = int(numbers.min()), int(numbers.max()) + 1
        return cls(saved, span, dict(zip(values, columns, strict=True)))


def rows_between(numbers: Array, first: int, end: int) -> slice:
    """Where a tile lists the points of whole, consecutive parts."""
    ends = np.array([first, end], numbers.dtype)  # With another type NumPy would copy the numbers.
    return slice(*numbers.searchsorted(ends))


class TileTotals(NamedTuple):
    """Counts that add up over tiles. The first three are of the file's points alone."""

    points: int = 0
    over_point_cap: int = 0
    voxels: int = 0
    voxels_with_halo: int = 0
    isolated: float = 0  # An estimate of the voxels without a neighbour.


class TileSites(NamedTuple):
    """The rows of a tensor that a tile owns."""

    box: Box  # Of sites.
    coords: DiskArray
    features: DiskArray


@dataclass(frozen=True)
class TileResult:
    """What a tile keeps for the next stage, or for the output."""

    layers: Sequence[LayerReport]
    sites: Mapping[str, TileSites]  # By layer.
    totals: Mapping[int, TileTotals] = field(default_factory=dict)  # By file, in the last stage.
    tallies: Mapping[int, ClassTally] = field(default_factory=dict)
    points: TilePoints | None = None
    waiting: "WaitingTile | None" = None  # In place of `points`, while passes remain.


@dataclass(frozen=True)
class TiledResult:
    """What the tiles have found for one file."""

    stored: StoredFile
    origin: tuple[float, ...]  # Of the grid.
    first: int  # The number of the file's first point.
    owned: Box | None  # The voxels whose sites belong in its results, if it has any.
    tiles: Sequence[TileResult]  # Those of the last stage that overlap these voxels.
    layers: Sequence[LayerReport]


def write_merged(recipe: Recipe, task: FileTask, file: TiledResult, scratch: Path) -> FileResult:
    """Write a file's output and its report."""
    stored, output, tally = file.stored, recipe.output, ClassTally()
    of_file = (tile.totals[task.index] for tile in file.tiles)
    totals = TileTotals(*map(sum, zip(*of_file, strict=True)))
    empty = _input_without_points(recipe, task, stored, file.origin, totals)
    report = _report(recipe, file, empty, totals)
    for tile in file.tiles:
        tally.update(tile.tallies[task.index])
    if (target := task.target) is None:
        return FileResult(report | result_report(tally))
    recipe.model.device.limit_memory(0)
    snapshot = InputSnapshot(task.source)
    if snapshot.digest() != stored.input_hash:  # The file is read more than once.
        raise InputChangedError.of(task.source.name)

    def write() -> RunReport:
        if isinstance(output, PointOutput):
            parts = _output_parts(recipe, output, target, file, empty, snapshot, tally)
            return report | result_report(tally, write_cloud_parts(target, parts))
        meta = recipe.meta(empty, snapshot.own_digest(), recipe.model.stated_program())
        with scratch_folder(scratch) as folder:
            tiles = [_cropped(recipe, tile, file, folder) for tile in file.tiles]
            _write_tensors(recipe, target, replace(file, tiles=tiles), totals, meta, folder)
        return report | result_report(tally)

    return write_output(task, write, lambda: stored.input_hash)


def _input_without_points(
    recipe: Recipe,
    task: FileTask,
    stored: StoredFile,
    origin: tuple[float, ...],
    totals: TileTotals,
) -> Input:
    """An input with the whole file's counts, no voxels, and one point that was dropped."""
    grid, capped = recipe.model.config.grid_for(task.source.name), totals.over_point_cap
    counts = replace(stored.counts, kept=stored.counts.kept - capped, over_point_cap=capped)
    spec = recipe.model.stated_program().graph.specs[INPUT]
    empty = SparseTensor(np.zeros((0, 1 + spec.axes)), np.zeros((0, spec.channels)), spec.shape)
    voxels = Voxels(empty, np.full(1, -1, np.int32), counts, origin, grid.size)
    return Input(task.source, empty, None, stored.empty_cloud, voxels)


def _report(recipe: Recipe, file: TiledResult, empty: Input, totals: TileTotals) -> RunReport:
    assert empty.voxels is not None
    source, config, counts = empty.source, recipe.model.config, empty.voxels.counts
    isolated = totals.isolated / max(totals.voxels_with_halo, 1)
    file.stored.intake.check_spacing(totals.voxels, isolated)
    recipe.limits.check_kept(source, counts)
    report = input_report(empty, config.grid) | {
        "status": "ok" if totals.voxels else "empty",
        "voxels": totals.voxels,
        "tiles": len(file.tiles),
        "tiled_voxels": totals.voxels_with_halo,
    }
    return report | recipe.run_report(list(recipe.layers()), file.layers)


def layer_totals(results: Sequence[Sequence[TileResult]]) -> list[LayerReport]:
    """Each layer over all tiles. Sites count once, and time and arithmetic include the halos."""
    totals: dict[str, LayerReport] = {}
    for stage in results:
        counted = set()  # A later stage computes some layers again.
        for layer in (layer for tile in stage for layer in tile.layers):
            name, total = layer["name"], layer.copy()
            if before := totals.get(name):
                total["seconds"] += before["seconds"]
                total["flops"] += before["flops"]
            if before and name in counted:
                inputs = zip(before["input_sites"], layer["input_sites"], strict=True)
                total["input_sites"] = [a + b for a, b in inputs]
                total["sites"] += before["sites"]
            totals[name] = total
            counted.add(name)
    return list(totals.values())


def _point_values(
    tiles: Sequence[TilePoints], dropped: Mapping[str, Array], first: int, count: int
) -> dict[str, Array]:
    """The values of whole, consecutive parts. `dropped` has those of a point in no tile."""
    joined = {name: np.repeat(value, count) for name, value in dropped.items()}
    for tile in tiles:
        if tile.span[0] < first + count and first < tile.span[1]:
            points = tile.points.open()
            rows = rows_between(points, first, first + count)
            places = points[rows] - first
            for name, values in joined.items():
                values[places] = tile.values[name].open()[rows]
    return joined


def _output_parts(
    recipe: Recipe,
    output: PointOutput,
    target: Path,
    file: TiledResult,
    empty: Input,
    snapshot: InputSnapshot,
    tally: ClassTally,
) -> Iterator[PointCloud]:
    assert empty.voxels is not None
    stored, points = file.stored, [tile.points for tile in file.tiles if tile.points]
    with located(empty.source.name):
        tensors = recipe.model.run(empty.tensor, output.tensors()).tensors
        of_dropped_point = output.point_values(empty.voxels, tensors, target)

    def with_values(numbered: tuple[int, PointCloud]) -> PointCloud:
        index, part = numbered
        snapshot.require_unchanged()
        first = file.first + index * stored.at_once
        values = _point_values(points, of_dropped_point, first, len(part))
        with located(empty.source.name):
            return output.apply(part, values, target, tally)

    return overlapped(
        recipe, with_values, enumerate(parts_to_write(recipe, empty.source, stored)), 1
    )


def _cropped(recipe: Recipe, tile: TileResult, file: TiledResult, scratch: Path) -> TileResult:
    """A tile with only the sites that the file owns, where it shares the tile with other files."""
    assert file.owned is not None
    sites, points = dict(tile.sites), tile.points
    for name, (box, coords, features) in tile.sites.items():
        own = owned(file.owned, recipe.model.stated_program().graph.specs[name])
        if overlap(box, own) == box:
            continue
        is_own = inside(coords.open(), own)
        kept = (array.open().compress(is_own, axis=0) for array in (coords, features))
        sites[name] = TileSites(box, *save_arrays(scratch, *kept))
        if name == INPUT and points is not None:
            numbers, end = points.points.open(), file.first + file.stored.counts.total
            rows, new_row = rows_between(numbers, file.first, end), np.cumsum(is_own) - 1
            renumbered = np.append(new_row, -1)[points.values[POINT_VOXEL].open()[rows]]
            points = TilePoints.save(scratch, numbers[rows], {POINT_VOXEL: renumbered})
    return replace(tile, sites=sites, points=points)


def _write_tensors(
    recipe: Recipe,
    target: Path,
    file: TiledResult,
    totals: TileTotals,
    meta: Mapping[str, object],
    scratch: Path,
) -> None:
    arrays, specs = {}, recipe.model.stated_program().graph.specs
    for name, layer in recipe.layers().items():
        spec, sites = specs[layer], [tile.sites[layer] for tile in file.tiles]
        runs = _sorted_runs(sites)
        if (rows := int(runs[:, 2].sum())) > INT32_MAX:
            raise SpcliError(f"{target}: a results file holds at most 2^31 - 1 sites in a tensor")
        if rows == 0 and totals.voxels:
            warn(f"{target}: '{name}' has no sites: none reaches its output grid")
        coords = _rows([tile.coords for tile in sites], runs)
        features = _rows([tile.features for tile in sites], runs)
        arrays[name] = (
            Streamed((rows, 1 + spec.axes), np.dtype(np.int32), coords),
            Streamed((rows, spec.channels), np.dtype(np.float32), features),
            spec,
        )
    write_result_arrays(target, arrays, _point_voxel(file, scratch), meta)


def _sorted_runs(tiles: Sequence[TileSites]) -> Array:
    """The merged tensor as runs of rows with one x. Each is (tile, first row, count of rows).

    Tiles are sorted and do not overlap, so only their runs need sorting, and not their rows.
    """
    runs = [np.zeros((0, 5), np.int64)]
    for index, tile in enumerate(tiles):
        coords = tile.coords.open()
        x, first, count = np.unique(coords[:, 1], return_index=True, return_counts=True)
        runs.append(np.column_stack([x, coords[first, 2], np.full(len(x), index), first, count]))
    x, y, *_ = (joined := np.concatenate(runs)).T
    return joined[np.lexsort((y, x)), 2:]


def _rows(arrays: Sequence[DiskArray], runs: Array) -> Iterator[Array]:
    return (arrays[tile].open()[first : first + count] for tile, first, count in runs.tolist())


def _point_voxel(file: TiledResult, scratch: Path) -> Streamed:
    """Each point's row in the merged input, from its row in its tile."""
    stored, tiles = file.stored, file.tiles
    tile_of_run, first, count = _sorted_runs([tile.sites[INPUT] for tile in tiles]).T
    offsets, renumbered = np.cumsum(count) - count - first, []
    for index, tile in enumerate(tiles):
        if tile.points is not None:
            runs = np.flatnonzero(tile_of_run == index)
            rows = np.repeat(offsets[runs], count[runs]) + np.arange(count[runs].sum())
            merged = np.append(rows, -1).astype(np.int32)[tile.points.values[POINT_VOXEL].open()]
            (saved,) = save_arrays(scratch, merged)
            renumbered.append(replace(tile.points, values={POINT_VOXEL: saved}))
    total, step = stored.counts.total, stored.at_once
    dropped = {POINT_VOXEL: np.full(1, -1, np.int32)}
    parts = (
        _point_values(renumbered, dropped, file.first + start, min(step, total - start))
        for start in range(0, total, step)
    )
    return Streamed((total,), np.dtype(np.int32), (part[POINT_VOXEL] for part in parts))
