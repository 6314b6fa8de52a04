"""Reading a large cloud in parts, settling what depends on all of it, and storing its points."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES
from spcli.errors import SpcliError, located
from spcli.io.sources import Source
from spcli.jobs import memory, whole
from spcli.jobs.inputs import holds_points
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling.shelf import Shelved, median, shelve
from spcli.jobs.tiling.store import Part, store_part
from spcli.preprocess.voxelize import PointCounts, rescaled_colors, warn_of_unexpected_features

_MOST_POINTS_AT_ONCE = 1_000_000
_BYTES_OF_A_POINT_IN_HAND = 1500


def points_at_once(recipe: Recipe) -> int:
    return min(_MOST_POINTS_AT_ONCE, recipe.memory // _BYTES_OF_A_POINT_IN_HAND)


def streams(recipe: Recipe, source: Source) -> bool:
    """Open3D's steps look at each point's neighbours, so they need the whole cloud."""
    return memory.is_las(source) and not (recipe.reader.remove_outliers or recipe.reader.normals)


def read_parts(recipe: Recipe, source: Source) -> Iterator[PointCloud]:
    """As they are in the file. There is at least one."""
    with located(source.name):
        if not holds_points(source):
            raise SpcliError("it cannot be tiled, since it is a tensor and not a cloud of points")
        streamed = streams(recipe, source)
    if streamed:
        yield from recipe.reader.read_in_parts(source, points_at_once(recipe))
        return
    try:
        cloud = whole.read(recipe, source)
    except whole.TooLarge as error:
        hint = "Only LAS and LAZ are read in parts, and not with --normals or --remove-outliers."
        raise SpcliError(error.message, hint) from None
    assert isinstance(cloud, PointCloud)
    yield cloud


@dataclass(frozen=True)
class Overall:
    """What depends on all the points."""

    centre: Sequence[float] | None = None
    color_scale: int | None = None


@dataclass(frozen=True)
class Glance:
    axes: list[list[Shelved]]  # For each part, its sorted coordinates, if the median is wanted.
    color_scale: int | None


def glance(recipe: Recipe, source: Source, folder: Path) -> Glance:
    """A first pass, which most jobs do not need."""
    grid, reader = recipe.model.config.grid_for(source.name), recipe.reader
    placing = replace(reader, recenter=False, crop=None, remove_outliers=False, normals=False)
    axes, scale = [], None
    colors = {"r", "g", "b", "red", "green", "blue"}
    if not reader.recenter and not any(
        n.lower() in colors for e in grid.expressions for n in e.names
    ):
        return Glance([], None)
    for part in read_parts(recipe, source):
        if part.details.color_scale_inferred and rescaled_colors(part, grid):
            scale = max(scale or 0, part.color_scale or 0)
        if reader.recenter:
            placed = placing.adjust(part)
            columns = (placed[axis][placed.finite].astype(np.float64) for axis in AXIS_NAMES)
            axes.append(shelve(folder, *map(np.sort, columns)))
    return Glance(axes, scale)


def settle(recipe: Recipe, glances: Sequence[Glance]) -> Overall:
    parts = [part for each in glances for part in each.axes]
    centre = [median([part[axis] for part in parts]) for axis in range(3)]
    scale = max((each.color_scale or 0 for each in glances), default=0)
    return Overall(centre if recipe.reader.recenter else None, scale or None)


@dataclass(frozen=True)
class Surveyed:
    parts: list[Part]
    counts: PointCounts  # Before any cap.
    sample: PointCloud  # Adjusted, and without points.
    bytes_whole: int  # That it would take to write in one piece.


def survey(
    recipe: Recipe, source: Source, index: int, overall: Overall, folder: Path, target: Path | None
) -> Surveyed:
    grid, device = recipe.model.config.grid_for(source.name), recipe.model.device
    parts: list[Part] = []
    counts, first, size = np.zeros(6, np.int64), 0, 0
    step = points_at_once(recipe)
    device.limit_memory(recipe.memory // 8)
    for read in read_parts(recipe, source):
        if read.details.color_scale_inferred and overall.color_scale:
            read.color_scale = overall.color_scale
        cloud, size = (
            recipe.reader.adjust(read, overall.centre),
            size + whole.cloud_bytes(read, target),
        )
        for begin in range(0, max(len(cloud), 1), step):
            piece = cloud.take(slice(begin, begin + step))
            part, voxels = store_part(piece, index, first, grid, device, folder)
            if part is not None:
                if not parts:
                    warn_of_unexpected_features(piece, grid, voxels)
                parts.append(part)
            counts, first = counts + astuple(voxels.counts), first + len(piece)
    sample = cloud.take(np.zeros(0, np.intp))
    sample.details.las = None
    return Surveyed(parts, PointCounts(*counts.tolist()), sample, size)
