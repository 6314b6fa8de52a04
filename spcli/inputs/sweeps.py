"""Joining clouds in one frame: a sweep with those before it, or a whole drive."""

from collections.abc import Sequence

import numpy as np

from spcli.data import affine
from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing, option, warn
from spcli.inputs.adjust import transformed_columns
from spcli.inputs.grid import Grid

TIME = "time"
MAX_SWEEPS = 256


def placed(cloud: PointCloud, pose: Array) -> PointCloud:
    """The cloud moved by a pose whose translation is in metres. It keeps its own units."""
    if (pose == np.eye(4)).all():
        return cloud
    scale = np.diag([*_metres(cloud), 1.0])
    matrix = affine.compose(affine.invert(scale), affine.compose(pose, scale))
    moved = cloud.with_fields({**cloud.fields, **transformed_columns(cloud.fields, matrix)})
    moved.details.crs, moved.details.units = None, cloud.units
    return moved


def _metres(cloud: PointCloud) -> tuple[float, float, float]:
    if cloud.units is None:
        return 1.0, 1.0, 1.0
    if cloud.units.metres is None:
        raise SpcliError(f"{cloud.source}: its coordinates are in degrees, which no pose can move")
    return cloud.units.metres


def without_vehicle(cloud: PointCloud, reach: float) -> PointCloud:
    """Without the points within `reach` metres of the sensor along both x and y."""
    x, y, _ = _metres(cloud)
    return cloud.take(~((np.abs(cloud["x"]) < reach / x) & (np.abs(cloud["y"]) < reach / y)))


def with_time(cloud: PointCloud, seconds: float) -> PointCloud:
    name = cloud.field_name(TIME)
    fields = {key: values for key, values in cloud.fields.items() if key != name}
    return cloud.with_fields(fields | {TIME: np.full(len(cloud), seconds, np.float32)})


def join_sweeps(
    own: PointCloud, earlier: Sequence[tuple[PointCloud, Array, float]], vehicle_reach: float
) -> PointCloud:
    """Each earlier sweep comes with its pose in the frame of `own`, and its age in seconds.

    The vehicle's own points are removed from the earlier sweeps, where they would leave a trail.
    """
    stored = np.result_type(np.float32, *(own[axis] for axis in AXIS_NAMES))
    parts = [with_time(own, 0)]
    for cloud, pose, age in earlier:
        moved = with_time(placed(without_vehicle(cloud, vehicle_reach), pose), age)
        rounded = {axis: moved[axis].astype(stored) for axis in AXIS_NAMES}
        parts.append(moved.with_fields({**moved.fields, **rounded}))
    joined = concatenate(parts)
    joined.details.own_sweep, joined.details.kept_classes = own, own.details.kept_classes
    joined.details.stamp, joined.details.frame_id = own.details.stamp, own.details.frame_id
    return joined


def own_sweep(cloud: PointCloud) -> PointCloud:
    """As it was read, without the earlier sweeps that were joined to it."""
    return cloud if cloud.details.own_sweep is None else cloud.details.own_sweep


def concatenate(clouds: Sequence[PointCloud]) -> PointCloud:
    """With the fields that all of them have."""
    first = clouds[0]
    shapes = [{(name, values.shape[1:]) for name, values in c.fields.items()} for c in clouds]
    shared = {name for name, _ in set.intersection(*shapes)}
    if partial := {name for cloud in clouds for name in cloud.fields} - shared:
        warn(f"fields that only some clouds have are left out: {listing(sorted(partial))}")
    for other in clouds[1:]:
        _check_same_frame(first, other)
    scale = max(cloud.color_scale or 0 for cloud in clouds)
    fields = {
        name: np.concatenate([_column(cloud, name, scale) for cloud in clouds])
        for name in first.fields
        if name in shared
    }
    joined = PointCloud(fields, first.source)
    joined.color_scale = scale if joined.color_scale else None
    joined.details.units, joined.details.crs = first.details.units, first.details.crs
    return joined


def _column(cloud: PointCloud, name: str, color_scale: int) -> Array:
    values = cloud.fields[name]
    if name not in COLORS or cloud.color_scale in (None, color_scale):
        return values
    return np.rint(values * (color_scale / (cloud.color_scale or 1))).astype(np.uint16)


def _check_same_frame(first: PointCloud, other: PointCloud) -> None:
    units = [(1, 1, 1) if c.units is None else c.units.metres for c in (first, other)]
    if units[0] != units[1]:
        raise SpcliError(
            f"{first.source} is in {first.units or 'metres'}, but {other.source} is in "
            f"{other.units or 'metres'}",
            f"Convert one of them, or correct a wrong header with {option('units')}.",
        )
    a, b = first.details.crs, other.details.crs
    if a is not None and b is not None and not a.same_as(b):
        raise SpcliError(
            f"{first.source} and {other.source} have different coordinate systems",
            "Reproject one of them first.",
        )


def check_sweeps(cloud: PointCloud, sweeps: int, grid: Grid) -> None:
    """Say so if a model that was trained on several sweeps is given one."""
    if sweeps == 1 or len(cloud) == 0:
        return
    trained = f"the model was trained on {sweeps} joined sweeps"
    advice = f"`spcli run` joins them with {option('sweeps', sweeps)} and {option('poses')}"
    if cloud.details.own_sweep is not None:
        advice = "No earlier sweep is joined to this one"
    if cloud.field_name(TIME) is None:
        if any(TIME in expression.names for expression in grid.expressions):
            raise SpcliError(
                f"{cloud.source}: there is no field '{TIME}', so this is a single sweep, and "
                f"{trained}",
                f"{advice}. To run on this one alone, pass {option('fields', {TIME: '0'})}. "
                f"Its fields are: {listing(cloud.fields)}.",
            )
        return
    ages = len(np.unique(cloud[TIME][:: 1 + len(cloud) // 10_000]))
    if ages == 1:
        warn(f"{cloud.source}: this is a single sweep, and {trained}. {advice}")
    elif ages > MAX_SWEEPS:
        warn(
            f"{cloud.source}: '{TIME}' differs from point to point, as within a single sweep, but "
            f"{trained} and takes it for a sweep's age. {advice}"
        )
