"""Choosing a file's tiles, and computing one. Any machine that sees the store can do so."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spcli.data.geometry import Box, TensorSpec
from spcli.data.tensor import Array, SparseTensor
from spcli.engine.memory import network_bytes
from spcli.errors import SpcliError, located, option
from spcli.inputs.reader import holds_points
from spcli.inputs.sources import Source
from spcli.inputs.store import DiskArray, save_arrays
from spcli.io.tensors.results import INPUT
from spcli.jobs import memory
from spcli.jobs.facts import Report, layer_reports
from spcli.jobs.loop import FileTask
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling.halo import Halo, inside, owned
from spcli.jobs.tiling.ingest import StoredFile
from spcli.jobs.tiling.merge import TilePoints
from spcli.jobs.tiling.plan import Planner
from spcli.jobs.tiling.reading import is_read_in_parts
from spcli.jobs.tiling.store import PointStore
from spcli.outputs.kind import PointOutput, SiteOutput

POINT_VOXEL = "point_voxel"


@dataclass(frozen=True)
class TileResult:
    points: TilePoints
    tensors: dict[str, list[DiskArray]]  # The x, the coords and the features of its own sites.
    layers: list[Report]
    own_voxels: int  # Those that hold the file's own points.
    over_point_cap: int
    voxels_with_halo: int
    isolated_share: float


def check_tileable(recipe: Recipe, source: Source | None = None) -> None:
    config = recipe.model.config
    if source is not None and not holds_points(source):
        raise SpcliError("it cannot be tiled, since it is a tensor and not a cloud of points")
    if source is not None and source.earlier is not None:
        raise SpcliError("it cannot be tiled, since sweeps are joined only as whole clouds")
    if not isinstance(recipe.output, PointOutput | SiteOutput):
        raise SpcliError("it cannot be tiled, since only tensors and clouds are merged from tiles")
    if config.grid is None:
        raise SpcliError(f"it cannot be tiled, since {config.source} has no 'voxelize' section")
    halo_of(recipe)
    if config.grid.settings.max_voxels:
        raise SpcliError(
            "it cannot be tiled, since max_voxels counts the voxels of the whole cloud",
            f"Lift the cap with {option('overrides', ['voxelize.max_voxels=null'])}.",
        )


def halo_of(recipe: Recipe) -> Halo:
    return Halo(recipe.model.stated_program().graph, needed_layers(recipe).values())


def needed_layers(recipe: Recipe) -> dict[str, str]:
    """The layer behind each tensor that the output needs."""
    return {name: recipe.model.config.results[name] for name in recipe.output.tensors()}


def is_written_in_parts(recipe: Recipe, task: FileTask) -> bool:
    output, target = recipe.output, task.target
    if not isinstance(output, PointOutput) or target is None:
        return True
    return output.takes_parts(target) and is_read_in_parts(recipe, task.source)


def _point_bytes(recipe: Recipe) -> int:
    specs, output = recipe.model.stated_program().graph.specs, recipe.output
    channels = sum(specs[layer].channels for layer in needed_layers(recipe).values())
    values = output.values_per_point(channels) if isinstance(output, PointOutput) else 0
    return memory.WORKING_BYTES + 16 * specs[INPUT].channels + 12 * values


def plan_tiles(recipe: Recipe, task: FileTask, store: PointStore, stored: StoredFile) -> list[Box]:
    program, device = recipe.model.stated_program(), recipe.model.device
    per_point, kept = _point_bytes(recipe), set(needed_layers(recipe).values())
    device.limit_memory(recipe.memory // 4)

    def bytes_needed(box: Box, points: int) -> int:
        if (needed := points * per_point) > recipe.memory:
            return needed
        tensor = store.gather(box, task.index, device).voxels.tensor
        return needed + network_bytes(program, tensor, kept, recipe.memory - needed)

    edge, sizes = recipe.limits.tile, store.grid.size[:2]
    edges = None if edge is None else tuple(math.ceil(min(edge / s, 2**40)) for s in sizes)
    with located(task.source.name):
        if not is_written_in_parts(recipe, task):
            hint = "Only an .npz is written in parts, and LAS or LAZ that was read as such."
            memory.require(f"writing {task.target}", stored.bytes_whole, recipe.memory, hint)
        points_only = recipe.output.needs_points
        planner = Planner(
            store, task.index, halo_of(recipe), edges, bytes_needed, recipe.memory, points_only
        )
        return planner.tiles(has_neighbours=recipe.limits.mosaic)


def compute_tile(
    recipe: Recipe, task: FileTask, store: PointStore, box: Box, with_halo: Box, scratch: Path
) -> TileResult:
    model, output, layers = recipe.model, recipe.output, needed_layers(recipe)
    with located(task.source.name):
        model.device.limit_memory(recipe.memory - store.count(with_halo) * _point_bytes(recipe))
        given = store.gather(with_halo, task.index, model.device)
        voxels, program = given.voxels, model.stated_program()
        outcome = program.run(voxels.tensor, set(layers.values()), measured=True, warns=False)
        if recipe.limits.max_memory:
            model.device.limit_memory(0)
        tensors = {name: outcome.tensors[layer] for name, layer in layers.items()}
        own = (given.points >= 0) & inside(given.x, given.y, box)
        rows = voxels.point_voxel[own]
        values: dict[str, Array] = {}
        saved: dict[str, list[DiskArray]] = {}
        if task.target is not None and isinstance(output, PointOutput):
            decoded = output.point_values(voxels, tensors, task.target)
            values = {name: column[own] for name, column in decoded.items()}
        elif task.target is not None:
            own_row = np.cumsum(_own_sites(tensors[INPUT], box)) - 1
            values = {POINT_VOXEL: np.where(rows < 0, -1, own_row[rows])}
            saved = _save_own_sites(tensors, box, scratch)
    return TileResult(
        TilePoints.save(scratch, given.points[own], values),
        saved,
        layer_reports(outcome.steps),
        own_voxels=int(np.count_nonzero(np.bincount(rows[rows >= 0]))),
        over_point_cap=int((rows < 0).sum()),
        voxels_with_halo=len(voxels.tensor),
        isolated_share=given.isolated_share,
    )


def _own_sites(tensor: SparseTensor, box: Box) -> Array:
    return inside(tensor.coords[:, 1], tensor.coords[:, 2], owned(box, TensorSpec.of(tensor)))


def _save_own_sites(
    tensors: Mapping[str, SparseTensor], box: Box, scratch: Path
) -> dict[str, list[DiskArray]]:
    saved = {}
    for name, tensor in tensors.items():
        own = _own_sites(tensor, box)
        coords = tensor.coords[own]
        saved[name] = save_arrays(scratch, coords[:, 1], coords, tensor.features[own])
    return saved
