"""The last task of a tiled file: joining its tiles into the output and the report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import INT32_MAX, Array, SparseTensor
from spcli.errors import SpcliError, located, warn
from spcli.io.arrays import Streamed
from spcli.io.clouds.writers import write_cloud_parts
from spcli.io.tensors.results import INPUT, write_result_arrays
from spcli.jobs.facts import Report, input_report
from spcli.jobs.inputs import Input
from spcli.jobs.recipe import Recipe, is_cloud
from spcli.jobs.tiling.merge import MergedTensor, on_points
from spcli.jobs.tiling.shelf import shelve
from spcli.jobs.tiling.survey import Surveyed, points_at_once, read_parts
from spcli.jobs.tiling.tiled import (
    KEPT,
    POINT_VOXEL,
    Large,
    Tile,
    layers_of,
    point_values,
    program_of,
    writes_in_parts,
)
from spcli.preprocess.voxelize import (
    Voxels,
    grid_origin,
    warn_of_dropped_points,
    warn_of_isolated_voxels,
)


def finish(
    recipe: Recipe, file: Large, shift: Sequence[int], surveyed: Surveyed, tiles: Sequence[Tile]
) -> Report:
    """Write the output, and report on the whole file."""
    source, target, program = file.source, file.target, program_of(recipe)
    grid, capped = recipe.model.config.grid_for(source.name), sum(t.over_point_cap for t in tiles)
    counts = replace(surveyed.counts, kept=surveyed.counts.kept - capped, over_point_cap=capped)
    count, sites = sum(tile.voxels for tile in tiles), sum(tile.sites for tile in tiles)
    warn_of_dropped_points(surveyed.sample, grid, counts)
    warn_of_isolated_voxels(
        source.name, count, sum(t.isolated_share * t.sites for t in tiles) / max(sites, 1)
    )
    recipe.limits.check_kept(source, counts.kept, counts.total)
    spec = program.graph.specs[INPUT]
    nothing = SparseTensor(np.zeros((0, 1 + spec.axes)), np.zeros((0, spec.channels)), spec.shape)
    # One dropped point, which shows what such points are given.
    voxels = Voxels(nothing, np.full(1, -1, np.int32), counts, grid_origin(grid, shift), grid.size)
    given = Input(source, nothing, None, surveyed.sample, voxels)
    recipe.model.device.limit_memory(0)
    if target is not None and is_cloud(target):
        with located(source.name):
            dropped = point_values(
                recipe, voxels, recipe.model.run(nothing, recipe.tensors(target)).tensors, target
            )
        write_cloud_parts(target, _labelled(recipe, file, target, tiles, dropped))
    elif target is not None:
        _write_results(recipe, file, target, given, tiles)
    report = input_report(given, grid) | {
        "voxels": count,
        "tiles": len(tiles),
        "tiled_voxels": sites,
    }
    if recipe.labelling is not None:
        layers = _summed(tiles)
        seconds = sum(layer["seconds"] for layer in layers)
        report |= {"layers": layers, "tensors": recipe.tensors(target), "seconds": seconds}
    return report


def _labelled(
    recipe: Recipe, file: Large, target: Path, tiles: Sequence[Tile], dropped: dict[str, Array]
) -> Iterator[PointCloud]:
    first, streamed = 0, writes_in_parts(recipe, file)
    for part in (
        read_parts(recipe, file.source) if streamed else [recipe.reader.read_as_it_is(file.source)]
    ):
        values = on_points([tile.values for tile in tiles], dropped, first, len(part))
        first += len(part)
        labelling = recipe.labelling
        yield labelling.attach(part, values, target) if labelling else part.take(values[KEPT])


def _write_results(
    recipe: Recipe, file: Large, target: Path, given: Input, tiles: Sequence[Tile]
) -> None:
    program, step = program_of(recipe), points_at_once(recipe)
    merged, tensors = {}, {}
    for name, layer in layers_of(recipe, target).items():
        spec = program.graph.specs[layer]
        at_once = step * 100 // (100 + spec.channels * 4)
        whole = merged[name] = MergedTensor([tile.tensors[name] for tile in tiles], at_once)
        if whole.rows == 0 and any(tile.voxels for tile in tiles):
            warn(f"{file.source.name}: '{name}' has no sites: none reaches its output grid")
        coords = Streamed((whole.rows, 1 + spec.axes), np.dtype(np.int32), whole.coords())
        features = Streamed((whole.rows, spec.channels), np.dtype(np.float32), whole.features())
        tensors[name] = coords, features, spec
    if merged[INPUT].rows > INT32_MAX:
        raise SpcliError(f"{target}: a results file holds at most 2^31 - 1 voxels")
    renumbered = []
    for tile, pieces in zip(tiles, merged[INPUT].new_rows(file.folder), strict=True):
        rows = np.concatenate([*(piece.open() for piece in pieces), np.full(1, -1, np.int32)])
        (moved,) = shelve(file.folder, rows[tile.values.values[POINT_VOXEL].open()])
        renumbered.append(replace(tile.values, values={POINT_VOXEL: moved}))
    assert given.voxels is not None
    total, dropped = given.voxels.counts.total, {POINT_VOXEL: given.voxels.point_voxel}
    parts = (
        on_points(renumbered, dropped, first, min(step, total - first))[POINT_VOXEL]
        for first in range(0, total, step)
    )
    point_voxel = Streamed((total,), np.dtype(np.int32), parts)
    write_result_arrays(target, tensors, point_voxel, recipe.meta(given, program))


def _summed(tiles: Sequence[Tile]) -> list[Report]:
    """Each layer over all tiles, their halos included."""
    totals: dict[str, Report] = {}
    for layer in (layer for tile in tiles for layer in tile.layers):
        if (total := totals.setdefault(layer["name"], layer)) is not layer:
            inputs = zip(total["input_sites"], layer["input_sites"], strict=True)
            sums = {key: total[key] + layer[key] for key in ("sites", "seconds", "flops")}
            totals[layer["name"]] = total | sums | {"input_sites": [a + b for a, b in inputs]}
    return list(totals.values())
