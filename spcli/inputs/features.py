"""What the voxelizer reads of a cloud: which points, where they lie, and the config's features."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from spcli.data.asprs import NOISE_CLASSES
from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.inputs.expression import Expression, Lookup
from spcli.inputs.grid import Feature, Grid

_POINTS_AT_ONCE = 16_000  # So that the steps of an expression stay in the cache.


def feature_fields(cloud: PointCloud, grid: Grid) -> dict[str, Array]:
    """The fields of a cloud in metres that the features use, with colours on the config's scale."""
    same_scale = cloud.color_scale == grid.settings.color_scale
    colors, fields = set() if same_scale else rescaled_colors(cloud, grid), {}
    for name in grid.field_names:
        if name in grid.optional_fields and not cloud.field_like(name):
            fields[name] = np.broadcast_to(0.0, len(cloud))
        elif cloud.color_scale and cloud.field_name(name) in colors:
            values = cloud[name].astype(np.float64)
            fields[name] = values * grid.settings.color_scale / cloud.color_scale
        else:
            fields[name] = cloud[name]
    return fields


def feature_columns(fields: Mapping[str, Array], points: int, grid: Grid) -> list[Array]:
    """One column for each of the config's features, from the `feature_fields` of so many points."""
    if grid.settings.origin == "lowest":
        heights = (name for name in fields if name.lower() == "z")
        fields = {**fields, **{name: fields[name] - np.array([grid.low[2]]) for name in heights}}
    columns, computed = [], []
    for feature, expression in zip(grid.features, grid.expressions, strict=True):
        names, is_plain = expression.names, (feature.scale, feature.shift) == (1, 0)
        if not names:
            constant = _evaluate(feature, expression, fields.__getitem__)
            columns.append(np.broadcast_to(constant, points))
        elif is_plain and expression.is_name:
            columns.append(as_float(fields[names[0]]))
        else:
            columns.append(np.empty(points))
            computed.append((columns[-1], feature, expression))
    for first in range(0, max(points, 1), _POINTS_AT_ONCE) if computed else ():
        rows = slice(first, first + _POINTS_AT_ONCE)
        lookup = _lookup(fields, rows)
        for column, feature, expression in computed:
            column[rows] = _evaluate(feature, expression, lookup)
    return columns


def _lookup(fields: Mapping[str, Array], rows: slice) -> Lookup:
    return cache(lambda name: fields[name][rows].astype(np.float64, copy=False))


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


def lowest_z(cloud: PointCloud, grid: Grid) -> float | None:
    """Under `origin: lowest`, the least z of the points that the network may see, if it has any."""
    if grid.settings.origin != "lowest":
        return None
    is_seen, selected, held_back = cloud.finite, cloud.details.selected, held_back_points(cloud)
    is_seen &= True if selected is None else selected
    is_seen &= True if held_back is None else ~held_back
    heights = cloud["z"] if is_seen.all() else cloud["z"][is_seen]
    return float(heights.min()) if len(heights) else None


def held_back_points(cloud: PointCloud) -> Array | None:
    """A mask of the noise and the withheld points, which stay out of the voxels, or None."""
    return _marked_points(cloud, {*NOISE_CLASSES} & {*(cloud.details.kept_classes or ())})


def kept_points(cloud: PointCloud) -> Array | None:
    """A mask of the held-back points and those of the kept classes, or None if there are none."""
    return _marked_points(cloud, {*(cloud.details.kept_classes or ())})


def _marked_points(cloud: PointCloud, codes: set[int]) -> Array | None:
    """The noise, the withheld points and these classes."""
    if cloud.details.kept_classes is None:
        return None
    withheld, classes = (plain_column(cloud, name) for name in ("withheld", "classification"))
    # Outside LAS and what was converted from it, the codes 7 and 18 may mean anything.
    if cloud.details.las is not None or withheld is not None:
        codes = codes | {*NOISE_CLASSES}
    masks = [] if classes is None else [classes == code for code in codes]
    if withheld is not None:
        masks.append(withheld != 0)
    marked: Array = np.logical_or.reduce(masks)
    return marked if marked.any() else None


def plain_column(cloud: PointCloud, name: str) -> Array | None:
    """The field, if the cloud has it with one value for each point. Packed, it compares faster."""
    if (key := cloud.field_like(name)) is None or cloud.fields[key].ndim != 1:
        return None
    return np.ascontiguousarray(cloud.fields[key])


def as_float(column: Array) -> Array:
    if column.dtype in (np.float32, np.float64):
        return column
    return column.astype(np.float32 if column.itemsize <= 2 else np.float64)
