"""A config's `voxelize` section, checked and with a value for every axis."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from msgspec import UNSET, Meta, UnsetType

from spcli.data.settings import Count, Length, Number, Settings
from spcli.data.tensor import AXIS_NAMES, GRID_AXES, INT32_MAX, Shape
from spcli.errors import SettingError, SpcliError, option, sizes
from spcli.inputs.expression import Expression

ScanKind = Literal["sweep", "survey"]


class Feature(Settings, frozen=True, kw_only=True):
    """field * scale + shift, where the field may be an expression."""

    field: str
    scale: Number = 1.0
    shift: Number = 0.0
    expect: tuple[Number, Number] | None = None  # The range that the model was trained on.


class Limits(Settings, frozen=True, kw_only=True):
    """The box into which the network's training clamped its points."""

    min: tuple[Number, Number, Number]
    max: tuple[Number, Number, Number]
    clamp: bool | None = True  # Stored configs may have null, which clamps too.


class VoxelSettings(Settings, frozen=True, kw_only=True):
    size: Length | tuple[Length, ...]
    range: tuple[Number, ...] | None = None
    shape: tuple[Count, ...] | Literal["occupied"] | None = None
    features: Annotated[tuple[str | Feature, ...], Meta(min_length=1)] = ("x", "y", "z")
    color_scale: Length = 255.0
    reduce: Literal["mean", "first", "max", "sum"] = "mean"
    arithmetic: Literal["float64", "float32"] = "float64"
    rounding: Literal["floor", "nearest"] = "floor"
    origin: Literal["zero", "min", "lowest"] = "zero"
    max_points: Count | None = None
    max_voxels: Count | None = None
    limits: Limits | UnsetType | None = UNSET  # UNSET keeps the hashes of stored trainings valid.
    fourth_axis: str | UnsetType | None = UNSET  # The field that a fourth size divides.
    optional: tuple[str, ...] | UnsetType = UNSET  # Fields that are 0 where a cloud lacks them.


@dataclass(frozen=True)
class Grid:
    settings: VoxelSettings
    size: tuple[float, ...]
    low: tuple[float, ...]
    cells: Shape | None
    shape: Shape | None
    features: tuple[Feature, ...]
    expressions: tuple[Expression, ...]

    @property
    def field_names(self) -> list[str]:
        """The fields that the features use, in their order, and that of a fourth axis."""
        used = (name for each in self.expressions for name in each.names)
        return list(dict.fromkeys([*used, *self.axis_fields[3:]]))

    @property
    def axis_fields(self) -> tuple[str, ...]:
        """The field that gives a point's position along each axis."""
        return (*AXIS_NAMES, self.settings.fourth_axis or "")[: self.axes]

    @property
    def axes(self) -> int:
        return len(self.size)

    @property
    def optional_fields(self) -> tuple[str, ...]:
        return self.settings.optional or ()

    def starting_at(self, lowest: float | None) -> "Grid":
        """The grid of `origin: lowest`, for a cloud whose lowest point has this z."""
        if lowest is None:
            return self
        # A file's heights are multiples of its scale. A third of a voxel keeps them off the
        # voxels' faces, where the rounding of a shifted cloud would decide their side.
        return replace(self, low=(*self.low[:2], lowest - self.size[2] / 3, *self.low[3:]))


def make_grid(settings: VoxelSettings) -> Grid:
    size, bounds = settings.size, settings.range
    if not isinstance(size, tuple):
        size = (size,) * (2 if bounds is not None and len(bounds) == 4 else 3)
    axes = len(size)
    if axes not in (2, 3, 4):
        raise SettingError.about(
            "size", f"'size' has {axes} numbers", "Give one, or one for each of 2 to 4 axes."
        )
    if (axes == 4) != bool(settings.fourth_axis):
        raise SettingError.about(
            "size",
            "four axes need both four sizes and 'fourth_axis', the field along the last of them",
            "For example: size: [0.1, 0.1, 0.1, 0.05] and fourth_axis: time.",
        )
    if bounds is not None and len(bounds) != 2 * axes:
        order = ", ".join(f"{axis}{end}" for end in ("min", "max") for axis in GRID_AXES[:axes])
        raise SettingError.about(
            "range", f"'range' has {len(bounds)} numbers, not {2 * axes}", f"Give {order}."
        )
    cells = None if bounds is None else _count_cells(bounds, size, settings.arithmetic)
    if settings.shape == "occupied" and (settings.origin != "min" or cells):
        raise SettingError.about("shape", "'shape: occupied' needs origin: min, and no 'range'")
    shape = None if settings.shape == "occupied" else settings.shape
    if shape is not None and cells is None:
        raise SettingError.about(
            "shape", "'shape' enlarges the grid of a 'range', and there is none", "Add range:."
        )
    if cells and shape is not None and (len(shape) != axes or np.less(shape, cells).any()):
        raise SettingError.about(
            "shape",
            f"'shape' is {sizes(shape)}, which does not hold the range's {sizes(cells)} cells",
            "Axes are x, y, z. Enlarge it, or drop it with "
            f"{option('overrides', ['voxelize.shape=null'])}.",
        )
    is_plain = not cells and (settings.rounding, settings.arithmetic) == ("floor", "float64")
    if settings.origin == "lowest" and not (is_plain and axes > 2):
        raise SettingError.about(
            "origin", "'origin: lowest' needs a z axis, and no 'range', 'rounding' or 'arithmetic'"
        )
    if settings.limits and np.greater(settings.limits.min, settings.limits.max).any():
        raise SettingError.about("limits", "'limits' has a min above its max")
    features = tuple(Feature(field=f) if isinstance(f, str) else f for f in settings.features)
    try:
        expressions = tuple(Expression(feature.field) for feature in features)
    except SpcliError as error:
        raise SettingError.about("features", f"'features': {error.message}", error.hint) from None
    low = (0.0,) * axes if bounds is None else bounds[:axes]
    return Grid(settings, size, low, cells, shape or cells, features, expressions)


def _count_cells(bounds: tuple[float, ...], size: tuple[float, ...], arithmetic: str) -> Shape:
    low, high = np.array(bounds, arithmetic).reshape(2, -1)
    with np.errstate(over="ignore"):
        exact = ((high - low) / np.array(size, arithmetic)).tolist()
    for axis, cells in enumerate(exact):
        if not 0.5 <= cells < INT32_MAX:
            raise SettingError.about(
                "range",
                f"'range' runs from {low[axis]:g} to {high[axis]:g} along {GRID_AXES[axis]}, "
                f"which is {cells:.3g} cells of {size[axis]:g}",
                "Give all the minima, then all the maxima, from 1 to 2^31 cells apart.",
            )
    return tuple(math.floor(cells + 0.5) for cells in exact)  # Halves go up, as in spconv.
