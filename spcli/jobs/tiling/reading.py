"""Reading a large cloud in parts, and the statistics that depend on all of its points."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES
from spcli.errors import SpcliError, located, option
from spcli.inputs.features import rescaled_colors
from spcli.inputs.reader import holds_points
from spcli.inputs.sources import Source
from spcli.inputs.store import DiskArray, median, save_arrays
from spcli.jobs import memory, whole
from spcli.jobs.recipe import Recipe

_MOST_POINTS_AT_ONCE = 1_000_000
_BYTES_OF_A_POINT_IN_HAND = 1500
_COLOR_NAMES = {"r", "g", "b", "red", "green", "blue"}


def points_at_once(recipe: Recipe) -> int:
    return min(_MOST_POINTS_AT_ONCE, recipe.memory // _BYTES_OF_A_POINT_IN_HAND)


def is_read_in_parts(recipe: Recipe, source: Source) -> bool:
    """Open3D's steps and joining sweeps need the whole cloud."""
    needs_whole = recipe.reader.remove_outliers or recipe.reader.normals
    return memory.is_las(source) and not needs_whole and source.earlier is None


def read_parts(recipe: Recipe, source: Source) -> Iterator[PointCloud]:
    """Consecutive parts of the cloud, before any adjustment. There is at least one."""
    with located(source.name):
        if not holds_points(source):
            raise SpcliError("it cannot be tiled, since it is a tensor and not a cloud of points")
        in_parts = is_read_in_parts(recipe, source)
    if in_parts:
        yield from recipe.reader.read_in_parts(source, points_at_once(recipe))
        return
    try:
        cloud = whole.load(recipe, source).contents
    except memory.TooLargeError as error:
        raise SpcliError(
            error.message,
            "Only LAS and LAZ are read in parts, and not with "
            f"{option('normals')} or {option('remove_outliers')}.",
        ) from None
    assert isinstance(cloud, PointCloud)
    yield cloud


@dataclass(frozen=True)
class FileStatistics:
    sorted_axes: list[list[DiskArray]]  # Of each part, if the median point is wanted.
    color_scale: int | None


@dataclass(frozen=True)
class CloudStatistics:
    """What every part must be adjusted by alike, to give the bits of an untiled run."""

    centre: Sequence[float] | None
    color_scale: int | None

    @classmethod
    def of(cls, recipe: Recipe, files: Sequence[FileStatistics]) -> "CloudStatistics":
        parts = [part for file in files for part in file.sorted_axes]
        centre = [median([part[axis] for part in parts]) for axis in range(3)]
        scale = max((file.color_scale or 0 for file in files), default=0)
        return cls(centre if recipe.reader.recenter else None, scale or None)


def measure_file(recipe: Recipe, source: Source, scratch: Path) -> FileStatistics:
    """A first pass over the points, which only recentring and colours need."""
    grid, reader = recipe.model.config.grid_for(source.name), recipe.reader
    fields = {name.lower() for expression in grid.expressions for name in expression.names}
    if not reader.recenter and not fields & _COLOR_NAMES:
        return FileStatistics([], None)
    before_recentring = replace(
        reader, recenter=False, crop=None, remove_outliers=False, normals=False
    )
    axes, scale = [], None
    for part in read_parts(recipe, source):
        if part.details.color_scale_inferred and rescaled_colors(part, grid):
            scale = max(scale or 0, part.color_scale or 0)
        if reader.recenter:
            placed = before_recentring.adjust(part)
            columns = (placed[axis][placed.finite].astype(np.float64) for axis in AXIS_NAMES)
            axes.append(save_arrays(scratch, *map(np.sort, columns)))
    return FileStatistics(axes, scale)
