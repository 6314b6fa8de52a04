"""The last step of a tiled file: merging its tiles into the output and the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import INT32_MAX, Array, SparseTensor
from spcli.errors import SpcliError, located, warn
from spcli.inputs.footprint import warn_of_misfit
from spcli.inputs.reader import Input
from spcli.inputs.store import save_arrays
from spcli.inputs.voxelize import Voxels, grid_origin, warn_of_dropped_points
from spcli.io.arrays import Streamed
from spcli.io.tensors.results import INPUT
from spcli.jobs.facts import Report, input_report
from spcli.jobs.hashes import InputChangedError, InputSnapshot
from spcli.jobs.loop import FileResult, FileTask, write_output
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling.ingest import StoredFile
from spcli.jobs.tiling.merge import MergedTensor, merge_point_values
from spcli.jobs.tiling.reading import points_at_once, read_parts
from spcli.jobs.tiling.tile import POINT_VOXEL, TileResult, is_written_in_parts, needed_layers
from spcli.outputs.kind import PointOutput, SiteOutput


@dataclass(frozen=True)
class TiledFile:
    """A file whose tiles are all computed."""

    task: FileTask
    input_hash: str  # From before its first pass.
    stored: StoredFile
    shift: Sequence[int]
    tiles: Sequence[TileResult]
    scratch: Path


def finish_file(recipe: Recipe, file: TiledFile) -> FileResult:
    task, output = file.task, recipe.output
    given = _input_without_points(recipe, file)
    report: Any = _report(recipe, file, given)
    if (target := task.target) is None:
        return FileResult(report)
    recipe.model.device.limit_memory(0)

    def write() -> Any:
        if isinstance(output, PointOutput):
            output.write_merged(target, _parts_with_values(recipe, output, file, given, target))
        elif isinstance(output, SiteOutput):
            _write_tensors(recipe, output, file, given, target)
        return report

    return write_output(task, write, lambda: file.input_hash)


def _unchanged_input(file: TiledFile) -> InputSnapshot:
    """A tiled file is read several times, and each time must find the same bytes."""
    snapshot = InputSnapshot(file.task.source)
    if snapshot.digest() != file.input_hash:
        raise InputChangedError.of(file.task.source.name)
    return snapshot


def _input_without_points(recipe: Recipe, file: TiledFile) -> Input:
    """It has the whole file's counts, no voxels, and one point that was dropped."""
    source, counts = file.task.source, file.stored.counts
    grid = recipe.model.config.grid_for(source.name)
    capped = sum(tile.over_point_cap for tile in file.tiles)
    counts = replace(counts, kept=counts.kept - capped, over_point_cap=capped)
    spec = recipe.model.stated_program().graph.specs[INPUT]
    empty = SparseTensor(np.zeros((0, 1 + spec.axes)), np.zeros((0, spec.channels)), spec.shape)
    origin = grid_origin(grid, file.shift)
    voxels = Voxels(empty, np.full(1, -1, np.int32), counts, origin, grid.size)
    return Input(source, empty, None, file.stored.empty_cloud, voxels)


def _report(recipe: Recipe, file: TiledFile, given: Input) -> Report:
    assert given.voxels is not None
    source, tiles, counts = file.task.source, file.tiles, given.voxels.counts
    grid = recipe.model.config.grid_for(source.name)
    voxels = sum(tile.own_voxels for tile in tiles)
    with_halos = sum(tile.voxels_with_halo for tile in tiles)
    isolated = sum(tile.isolated_share * tile.voxels_with_halo for tile in tiles)
    warn_of_dropped_points(file.stored.empty_cloud, grid, counts)
    expects, share = recipe.model.config.expects, isolated / max(with_halos, 1)
    warn_of_misfit(source.name, expects, file.stored.footprint, voxels, share)
    recipe.limits.check_kept(source, counts.kept, counts.total)
    report = input_report(given, grid)
    report |= {"voxels": voxels, "tiles": len(tiles), "tiled_voxels": with_halos}
    report["status"] = "ok" if voxels else "empty"
    if recipe.runs_network:
        layers = _layer_totals(tiles)
        seconds = sum(layer["seconds"] for layer in layers)
        report |= {"layers": layers, "tensors": recipe.output.tensors(), "seconds": seconds}
    return report


def _layer_totals(tiles: Sequence[TileResult]) -> list[Report]:
    """Each layer over all tiles, their halos included."""
    totals: dict[str, Report] = {}
    for layer in (layer for tile in tiles for layer in tile.layers):
        if (total := totals.setdefault(layer["name"], layer)) is not layer:
            inputs = zip(total["input_sites"], layer["input_sites"], strict=True)
            sums = {key: total[key] + layer[key] for key in ("sites", "seconds", "flops")}
            totals[layer["name"]] = total | sums | {"input_sites": [a + b for a, b in inputs]}
    return list(totals.values())


def _parts_with_values(
    recipe: Recipe, output: PointOutput, file: TiledFile, given: Input, target: Path
) -> Iterator[tuple[PointCloud, dict[str, Array]]]:
    assert given.voxels is not None
    source, points, first = file.task.source, [tile.points for tile in file.tiles], 0
    with located(source.name):
        tensors = recipe.model.run(given.tensor, output.tensors()).tensors
        of_dropped_point = output.point_values(given.voxels, tensors, target)
    in_parts = is_written_in_parts(recipe, file.task)
    for part in read_parts(recipe, source) if in_parts else [recipe.reader.read_as_it_is(source)]:
        _unchanged_input(file)
        yield part, merge_point_values(points, of_dropped_point, first, len(part))
        first += len(part)


def _write_tensors(
    recipe: Recipe, output: SiteOutput, file: TiledFile, given: Input, target: Path
) -> None:
    program, tiles = recipe.model.stated_program(), file.tiles
    meta = recipe.meta(given, _unchanged_input(file).own_digest(), program)
    merged, arrays = {}, {}
    for name, layer in needed_layers(recipe).items():
        spec = program.graph.specs[layer]
        at_once = points_at_once(recipe) * 100 // (100 + spec.channels * 4)
        tensor = merged[name] = MergedTensor([tile.tensors[name] for tile in tiles], at_once)
        if tensor.rows == 0 and any(tile.own_voxels for tile in tiles):
            warn(f"{file.task.source.name}: '{name}' has no sites: none reaches its output grid")
        coords = Streamed((tensor.rows, 1 + spec.axes), np.dtype(np.int32), tensor.coords())
        features = Streamed((tensor.rows, spec.channels), np.dtype(np.float32), tensor.features())
        arrays[name] = coords, features, spec
    if merged[INPUT].rows > INT32_MAX:
        raise SpcliError(f"{target}: a results file holds at most 2^31 - 1 voxels")
    output.write_merged(target, arrays, _point_voxel(recipe, file, merged[INPUT]), meta)


def _point_voxel(recipe: Recipe, file: TiledFile, merged_input: MergedTensor) -> Streamed:
    """Each point's row in the merged input, from its row in its tile."""
    no_row, renumbered = np.full(1, -1, np.int32), []
    for tile, pieces in zip(file.tiles, merged_input.new_rows(file.scratch), strict=True):
        rows = np.concatenate([*(piece.open() for piece in pieces), no_row])
        (moved,) = save_arrays(file.scratch, rows[tile.points.values[POINT_VOXEL].open()])
        renumbered.append(replace(tile.points, values={POINT_VOXEL: moved}))
    total, step, dropped = file.stored.counts.total, points_at_once(recipe), {POINT_VOXEL: no_row}
    parts = (
        merge_point_values(renumbered, dropped, first, min(step, total - first))[POINT_VOXEL]
        for first in range(0, total, step)
    )
    return Streamed((total,), np.dtype(np.int32), parts)
