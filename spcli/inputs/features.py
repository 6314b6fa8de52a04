"""What the voxelizer reads of a cloud: which points, where they lie, and the config's features."""

from functools import cache

import numpy as np

from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.inputs.expression import Expression, Lookup
from spcli.inputs.grid import Feature, Grid

NOISE_CLASSES = (7, 18)  # Low and high noise, in ASPRS's codes.
_POINTS_AT_ONCE = 16_000  # So that the steps of an expression stay in the cache.


def feature_columns(cloud: PointCloud, grid: Grid) -> list[Array]:
    """One column for each of the config's features, of a cloud in metres."""
    same_scale = cloud.color_scale == grid.settings.color_scale
    colors = set() if same_scale else rescaled_colors(cloud, grid)
    columns, computed = [], []
    for feature, expression in zip(grid.features, grid.expressions, strict=True):
        names, is_plain = expression.names, (feature.scale, feature.shift) == (1, 0)
        if not names:
            constant = _evaluate(feature, expression, cloud.__getitem__)
            columns.append(np.broadcast_to(constant, len(cloud)))
        elif is_plain and expression.is_name and cloud.field_name(names[0]) not in colors:
            columns.append(as_float(cloud[names[0]]))
        else:
            columns.append(np.empty(len(cloud)))
            computed.append((columns[-1], feature, expression))
    for first in range(0, max(len(cloud), 1), _POINTS_AT_ONCE) if computed else ():
        points = slice(first, first + _POINTS_AT_ONCE)
        lookup = _lookup(cloud, grid, points, colors)
        for column, feature, expression in computed:
            column[points] = _evaluate(feature, expression, lookup)
    return columns


def _lookup(cloud: PointCloud, grid: Grid, points: slice, colors: set[str]) -> Lookup:
    @cache
    def field(name: str) -> Array:
        values: Array = cloud[name][points].astype(np.float64, copy=False)
        if cloud.color_scale and cloud.field_name(name) in colors:
            return values * grid.settings.color_scale / cloud.color_scale
        return values

    return field


def _evaluate(feature: Feature, expression: Expression, lookup: Lookup) -> Array:
    values = np.asarray(expression.evaluate(lookup), np.float64)
    if (feature.scale, feature.shift) == (1, 0):
        return values
    with np.errstate(all="ignore"):
        return values * feature.scale + feature.shift


def rescaled_colors(cloud: PointCloud, grid: Grid) -> set[str]:
    """The colours in use that come from the file, and so are brought to the config's scale."""
    used = set(map(cloud.field_name, grid.field_names)) if cloud.color_scale else set()
    return {name for name in COLORS if name in used} - set(cloud.details.adjustments.fields)


def clamped(cloud: PointCloud, grid: Grid) -> PointCloud:
    """Move each point of a cloud in metres that lies beyond the config's `limits` onto them."""
    if not (limits := grid.settings.limits) or limits.clamp is False:
        return cloud
    moved = {}
    for axis, low, high in zip(AXIS_NAMES, limits.min, limits.max, strict=True):
        moved[axis] = values = cloud[axis].astype(np.float64)
        is_finite = np.isfinite(values)
        values.clip(low, high, out=values, where=bool(is_finite.all()) or is_finite)
    return cloud.with_fields(cloud.fields | moved)


def held_back_points(cloud: PointCloud) -> Array | None:
    """A mask of the noise, the withheld points and the kept classes, or None if there are none.

    These points stay out of the voxels, and keep their class.
    """
    if (kept := cloud.details.kept_classes) is None:
        return None
    withheld, classes = (plain_column(cloud, name) for name in ("withheld", "classification"))
    # Outside LAS and what was converted from it, the codes 7 and 18 may mean anything.
    has_asprs_codes = cloud.details.las is not None or withheld is not None
    codes = {*kept, *NOISE_CLASSES} if has_asprs_codes else set(kept)
    masks = [] if classes is None else [classes == code for code in codes]
    if withheld is not None:
        masks.append(withheld != 0)
    held: Array = np.logical_or.reduce(masks)
    return held if held.any() else None


def plain_column(cloud: PointCloud, name: str) -> Array | None:
    """The field, if the cloud has it with one value for each point. Packed, it compares faster."""
    if (key := cloud.field_name(name)) is None or cloud.fields[key].ndim != 1:
        return None
    return np.ascontiguousarray(cloud.fields[key])


def as_float(column: Array) -> Array:
    if column.dtype in (np.float32, np.float64):
        return column
    return column.astype(np.float32 if column.itemsize <= 2 else np.float64)
