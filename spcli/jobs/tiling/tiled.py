"""A file in tiles. Each function is a task, which may run on any machine that sees the folder."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spcli.data.geometry import Box, TensorSpec
from spcli.data.tensor import Array, SparseTensor
from spcli.errors import SpcliError, located
from spcli.graph.engine import Program
from spcli.graph.memory import network_bytes
from spcli.io.clouds.writers import STREAMED
from spcli.io.sources import Source
from spcli.io.tensors.results import INPUT
from spcli.jobs import memory
from spcli.jobs.facts import Report, layer_reports
from spcli.jobs.inputs import holds_points
from spcli.jobs.recipe import Recipe, is_cloud
from spcli.jobs.tiling.halo import Halo, inside, owned
from spcli.jobs.tiling.merge import OnPoints
from spcli.jobs.tiling.plan import Planner
from spcli.jobs.tiling.shelf import Shelved, shelve
from spcli.jobs.tiling.store import Store
from spcli.jobs.tiling.survey import Surveyed, streams
from spcli.jobs.whole import TooLarge
from spcli.outputs.labels import first_in_voxel
from spcli.preprocess.voxelize import Voxels

POINT_VOXEL, KEPT = "point_voxel", "kept"


@dataclass(frozen=True)
class Large:
    source: Source
    index: int  # Among the files of a mosaic.
    target: Path | None
    folder: Path  # For scratch files.


@dataclass(frozen=True)
class Tile:
    values: OnPoints
    tensors: dict[str, list[Shelved]]
    layers: list[Report]
    voxels: int  # That hold the file's own points.
    over_point_cap: int
    sites: int  # With the halo's.
    isolated_share: float


def check_tileable(recipe: Recipe, target: Path | None, source: Source | None = None) -> None:
    if source is not None and not holds_points(source):
        raise SpcliError("it cannot be tiled, since it is a tensor and not a cloud of points")
    config = recipe.model.config
    if config.grid is None:
        raise SpcliError(f"it cannot be tiled, since {config.source} has no 'voxelize' section")
    if config.grid.settings.max_voxels:
        raise SpcliError(
            "it cannot be tiled, since max_voxels counts the voxels of the whole cloud",
            "Lift the cap with --set voxelize.max_voxels=null.",
        )
    halo_of(recipe, target)


def halo_of(recipe: Recipe, target: Path | None) -> Halo:
    return Halo(program_of(recipe).graph, layers_of(recipe, target).values())


def program_of(recipe: Recipe) -> Program:
    return recipe.model.stated_program()


def layers_of(recipe: Recipe, target: Path | None) -> dict[str, str]:
    return {name: recipe.model.config.results[name] for name in recipe.tensors(target)}


def _point_bytes(recipe: Recipe, target: Path | None) -> int:
    specs = program_of(recipe).graph.specs
    channels = sum(specs[layer].channels for layer in layers_of(recipe, target).values())
    chosen = is_cloud(target) and recipe.labelling is not None and bool(recipe.labelling.channels)
    return memory.WORKING_BYTES + 16 * specs[INPUT].channels + 12 * channels * chosen


def plan(recipe: Recipe, file: Large, store: Store, surveyed: Surveyed) -> list[Box]:
    program, target, device = program_of(recipe), file.target, recipe.model.device
    per_point, kept = _point_bytes(recipe, target), set(layers_of(recipe, target).values())
    device.limit_memory(recipe.memory // 4)

    def fits(box: Box, points: int, must: bool) -> bool:
        if (needed := points * per_point) <= recipe.memory:
            tensor = store.gather(box, file.index, device).voxels.tensor
            needed += network_bytes(program, tensor, kept, recipe.memory - needed)
        if must:
            TooLarge.unless(recipe, "even the smallest tile, with its halo,", needed)
        return needed <= recipe.memory

    edge, sizes = recipe.limits.tile, store.grid.size[:2]
    edges = None if edge is None else tuple(math.ceil(min(edge / s, 2**40)) for s in sizes)
    with located(file.source.name):
        if is_cloud(target) and not writes_in_parts(recipe, file):
            try:
                TooLarge.unless(recipe, f"writing {target}", surveyed.bytes_whole)
            except TooLarge as error:
                hint = "Only an .npz is written in parts, and LAS or LAZ that was read as such."
                raise SpcliError(error.message, hint) from None
        planner = Planner(store, file.index, halo_of(recipe, target), edges, fits, is_cloud(target))
        return planner.tiles(alone=not recipe.limits.mosaic)


def writes_in_parts(recipe: Recipe, file: Large) -> bool:
    suffix = file.target and file.target.suffix.lower()
    return suffix in STREAMED and streams(recipe, file.source)


def point_values(
    recipe: Recipe, voxels: Voxels, tensors: dict[str, SparseTensor], target: Path
) -> dict[str, Array]:
    if recipe.labelling is None:
        return {KEPT: first_in_voxel(voxels)}
    return recipe.labelling.values(voxels, tensors, target)


def compute(recipe: Recipe, file: Large, store: Store, box: Box, around: Box) -> Tile:
    program, device, target = program_of(recipe), recipe.model.device, file.target
    layers = layers_of(recipe, target)
    with located(file.source.name):
        device.limit_memory(recipe.memory - store.count(around) * _point_bytes(recipe, target))
        gathered = store.gather(around, file.index, device)
        voxels = gathered.voxels
        outcome = program.run(voxels.tensor, set(layers.values()), measured=True, warns=False)
        tensors = {name: outcome.tensors[layer] for name, layer in layers.items()}
        own = (gathered.points >= 0) & inside(gathered.x, gathered.y, box)
        rows, stored = voxels.point_voxel[own], {}
        if recipe.limits.max_memory:
            device.limit_memory(0)
        if target is not None and is_cloud(target):
            values = {n: v[own] for n, v in point_values(recipe, voxels, tensors, target).items()}
        else:
            mine = {
                n: inside(t.coords[:, 1], t.coords[:, 2], owned(box, TensorSpec.of(t)))
                for n, t in tensors.items()
            }
            values = {POINT_VOXEL: np.where(rows < 0, -1, np.cumsum(mine[INPUT])[rows] - 1)}
            for name, tensor in tensors.items() if target else ():
                coords = tensor.coords[mine[name]]
                stored[name] = shelve(
                    file.folder, coords[:, 1], coords, tensor.features[mine[name]]
                )
    return Tile(
        OnPoints.shelve(file.folder, gathered.points[own], values),
        stored,
        layer_reports(outcome.steps),
        int(np.count_nonzero(np.bincount(rows[rows >= 0]))),
        int((rows < 0).sum()),
        len(voxels.tensor),
        gathered.isolated_share,
    )
