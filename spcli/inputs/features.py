"""The columns that the voxelizer reads: coordinates in metres, and the config's features."""

from functools import cache

import numpy as np

from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located, option
from spcli.inputs.expression import Lookup
from spcli.inputs.grid import Grid
from spcli.inputs.limits import clamped

_POINTS_AT_ONCE = 16_000  # So that the steps of an expression stay in the cache.


def feature_columns(cloud: PointCloud, grid: Grid) -> list[Array]:
    with located(cloud.source):
        cloud = clamped(in_metres(cloud), grid)
        same_scale = cloud.color_scale == grid.settings.color_scale
        colors = set() if same_scale else rescaled_colors(cloud, grid)
        ready = [_ready_column(cloud, grid, index, colors) for index in range(len(grid.features))]
        missing = [index for index, column in enumerate(ready) if column is None]
        table = np.empty((len(missing), len(cloud)))
        for first in range(0, max(len(cloud), 1), _POINTS_AT_ONCE) if missing else ():
            points = slice(first, first + _POINTS_AT_ONCE)
            lookup = _lookup(cloud, grid, points, colors)
            for row, index in zip(table, missing, strict=True):
                row[points] = _evaluate(grid, index, lookup)
    computed = iter(table)
    return [next(computed) if column is None else column for column in ready]


def _ready_column(cloud: PointCloud, grid: Grid, index: int, colors: set[str]) -> Array | None:
    """A constant, or a field as it is stored. Neither needs work on each point."""
    feature, expression = grid.features[index], grid.expressions[index]
    if not expression.names:
        return np.broadcast_to(_evaluate(grid, index, cloud.__getitem__), len(cloud))
    name, is_plain = expression.names[0], (feature.scale, feature.shift) == (1, 0)
    if is_plain and expression.is_name and cloud.field_name(name) not in colors:
        return as_float(cloud[name])
    return None


def _lookup(cloud: PointCloud, grid: Grid, points: slice, colors: set[str]) -> Lookup:
    @cache
    def field(name: str) -> Array:
        values: Array = cloud[name][points].astype(np.float64, copy=False)
        if cloud.color_scale and cloud.field_name(name) in colors:
            return values * grid.settings.color_scale / cloud.color_scale
        return values

    return field


def _evaluate(grid: Grid, index: int, lookup: Lookup) -> Array:
    feature = grid.features[index]
    values = np.asarray(grid.expressions[index].evaluate(lookup), np.float64)
    if (feature.scale, feature.shift) == (1, 0):
        return values
    with np.errstate(all="ignore"):
        return values * feature.scale + feature.shift


def rescaled_colors(cloud: PointCloud, grid: Grid) -> set[str]:
    """The fields in use that are the file's own colours, and so come in the config's scale."""
    used = {cloud.field_name(name) for expression in grid.expressions for name in expression.names}
    own = set(COLORS) - set(cloud.details.adjustments.fields) if cloud.color_scale else set()
    return {name for name in own if name in used}


def in_metres(cloud: PointCloud) -> PointCloud:
    if (units := cloud.units) is None or units.metres == (1, 1, 1):
        return cloud
    if units.metres is None:
        raise SpcliError(
            f"its coordinates are in degrees ({units.crs or 'by its CRS'}), not lengths",
            "Reproject it first, for example to its UTM zone: pdal translate in.laz out.laz "
            "reprojection --filters.reprojection.out_srs=EPSG:326NN\n"
            f"If the CRS is wrong, pass {option('units')}.",
        )
    per_axis = zip(AXIS_NAMES, units.metres, strict=True)
    return cloud.with_fields({**cloud.fields, **{a: cloud[a] * np.float64(m) for a, m in per_axis}})


def as_float(column: Array) -> Array:
    if column.dtype in (np.float32, np.float64):
        return column
    return column.astype(np.float32 if column.itemsize <= 2 else np.float64)
