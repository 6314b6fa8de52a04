"""From a cloud to a sparse tensor, accounting for every point."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Protocol

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import Array, SparseTensor, read_only, trusted_tensor
from spcli.errors import DeviceError, SpcliError, located, option, warn
from spcli.inputs.features import (
    as_float,
    clamped,
    feature_columns,
    feature_fields,
    held_back_points,
    lowest_z,
)
from spcli.inputs.grid import Grid
from spcli.inputs.levelling import in_metres


@dataclass(frozen=True)
class RawVoxels:
    coords: Array
    features: Array
    point_voxel: Array
    counts: dict[str, int]
    shift: Sequence[int]  # What `origin: min` subtracted from the coordinates.
    extent: Sequence[tuple[int, int]]  # Along each axis, the first and last cell with a point.
    isolated_share: float  # Of a sample of voxels, those with no neighbour.


class Voxelizer(Protocol):
    def voxelize(
        self,
        position: Sequence[Array],
        features: Sequence[Array],
        selected: Array | None,
        grid: Grid,
    ) -> RawVoxels:
        """Each column is float32 or float64, with any stride."""


@dataclass(frozen=True)
class PointCounts:
    """Where the points went. Each is counted once, under the first cause that applies."""

    kept: int
    non_finite: int
    cropped: int
    out_of_range: int
    over_voxel_cap: int
    over_point_cap: int
    held_back: int = 0  # Noise and withheld points.

    def as_json(self) -> dict[str, int]:
        """`held_back` is there only if there are such points, which most formats cannot mark."""
        return {fate: n for fate, n in asdict(self).items() if n or fate != "held_back"}

    @property
    def total(self) -> int:
        return sum(vars(self).values())


FATES = {
    "kept": "kept",
    "non_finite": "non-finite",
    "cropped": "cropped or stray",
    "held_back": "noise or withheld",
    "out_of_range": "out of range",
    "over_voxel_cap": "over the voxel cap",
    "over_point_cap": "over the point cap",
}


@dataclass(frozen=True)
class Voxels:
    """A voxelized cloud. Voxel (i, j, k) has its low corner at origin + (i, j, k) * size.

    Attributes:
        tensor: The network's input.
        point_voxel: Each point's row in `tensor`, or -1 where it was dropped.
        counts: How many points were kept, and how many were dropped for each cause.
        origin: In metres.
        size: A voxel's edges, in metres.
    """

    tensor: SparseTensor
    point_voxel: Array
    counts: PointCounts
    origin: tuple[float, ...]
    size: tuple[float, ...]


def voxelize(cloud: PointCloud, grid: Grid, device: Voxelizer) -> Voxels:
    """The bare voxels. `Intake` adds a model's dataset steps and its checks."""
    with located(cloud.source):
        return voxels_of(in_metres(cloud), grid, device)[0]


def voxels_of(
    cloud: PointCloud, grid: Grid, device: Voxelizer
) -> tuple[Voxels, RawVoxels, list[Array]]:
    """The voxels of a cloud in metres, and its points' features."""
    cloud = clamped(cloud, grid)
    grid = grid.starting_at(lowest_z(cloud, grid))
    features = feature_columns(feature_fields(cloud, grid), len(cloud), grid)
    position = [as_float(cloud[name]) for name in grid.axis_fields]
    selected, held_back = _selection(cloud, [*position, *features])
    try:
        raw = device.voxelize(position, features, selected, grid)
    except DeviceError:
        raise
    except SpcliError as error:
        hint = (
            f"Use {option('recenter', True)} for a distant cloud, {option('crop')} for stray "
            "points, or larger voxels."
        )
        if grid.axes == 4:
            name = grid.axis_fields[3]
            hint += f" For a large {name}, use {option('fields', {name: f'{name}-START'})}."
        raise SpcliError(f"at this voxel size {error.message}", hint) from None
    shape = grid.shape
    if grid.settings.shape == "occupied" and len(raw.coords):
        shape = tuple((raw.coords[:, 1:].max(axis=0) + 1).tolist())
    tensor = trusted_tensor(raw.coords, raw.features, shape)
    held_back = min(held_back, raw.counts["cropped"])  # The core counts them as cropped.
    fates = raw.counts | {"cropped": raw.counts["cropped"] - held_back, "held_back": held_back}
    counts, origin = PointCounts(**fates), grid_origin(grid, raw.shift)
    voxels = Voxels(tensor, read_only(raw.point_voxel), counts, origin, grid.size)
    _check_resolution(cloud, grid, voxels, raw.extent)
    return voxels, raw, features


def _selection(cloud: PointCloud, columns: Sequence[Array]) -> tuple[Array | None, int]:
    """The points to voxelize, and how many are left out only because they are held back."""
    selected, held = cloud.details.selected, held_back_points(cloud)
    if held is None:
        return selected, 0
    rows = np.flatnonzero(held if selected is None else held & selected)
    finite = np.logical_and.reduce([np.isfinite(column[rows]) for column in columns])
    return ~held if selected is None else selected & ~held, int(finite.sum())


def grid_origin(grid: Grid, shift: Sequence[int]) -> tuple[float, ...]:
    half = 0.5 if grid.settings.rounding == "nearest" else 0.0
    per_axis = zip(grid.low, shift, grid.size, strict=True)
    return tuple(low + (by - half) * size for low, by, size in per_axis)


def _check_resolution(
    cloud: PointCloud, grid: Grid, voxels: Voxels, extent: Sequence[tuple[int, int]]
) -> None:
    """Far from the origin, floats may lie further apart than voxels do."""
    for axis, name in enumerate(grid.axis_fields if len(voxels.tensor) else ()):
        size, stored, (first, last) = grid.size[axis], cloud[name].dtype, extent[axis]
        farthest = max(abs(voxels.origin[axis] + end * size) for end in (first, last + 1))
        if grid.settings.arithmetic == "float32" and (gap := _gap(farthest, 23)) > size:
            raise SpcliError(
                f"{name} reaches {farthest:,.0f}, where float32 values are {gap:g} apart: "
                f"coarser than a voxel of {size:g}",
                f"Pass {option('recenter', True)}, "
                f"or {option('overrides', ['voxelize.arithmetic=float64'])}.",
            )
        if stored.kind == "f" and (gap := _gap(farthest, np.finfo(stored).nmant)) > size:
            warn(
                f"{cloud.source}: {name} is stored as {stored} and reaches {farthest:,.0f}, where "
                f"its values are {gap:g} apart: coarser than a voxel of {size:g}"
            )


def _gap(magnitude: float, fraction_bits: int) -> float:
    return math.ldexp(1, math.frexp(magnitude)[1] - 1 - fraction_bits)
