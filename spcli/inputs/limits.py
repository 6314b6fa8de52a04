"""`voxelize.limits`: the box into which a network's training clamped its points."""

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import option, warn
from spcli.inputs.grid import Grid


def clamped(cloud: PointCloud, grid: Grid) -> PointCloud:
    """The cloud, in metres, with each point beyond the limits moved onto them if that is asked."""
    if not (limits := grid.settings.limits) or not limits.clamp:
        return cloud
    moved = {}
    for axis, low, high in zip(AXIS_NAMES, limits.min, limits.max, strict=True):
        values = cloud[axis].astype(np.float64)
        moved[axis] = np.where(np.isfinite(values), values.clip(low, high), values)
    return cloud.with_fields({**cloud.fields, **moved})


def warn_of_points_beyond_limits(cloud: PointCloud, grid: Grid, kept: Array) -> None:
    if not (limits := grid.settings.limits) or limits.clamp is not None or not kept.any():
        return
    beyond = []
    for axis, low, high in zip(AXIS_NAMES, limits.min, limits.max, strict=True):
        values = cloud[axis][kept]
        if values.min() < low or values.max() > high:
            reach = f"{values.min():.4g} to {values.max():.4g}"
            beyond.append(f"{axis} runs from {reach}, beyond {low:g} to {high:g}")
    if beyond:
        warn(
            f"{cloud.source}: {'; '.join(beyond)}. This network's own pipeline clamps such points, "
            "but here they go in as they are. To clamp them, pass "
            f"{option('overrides', ['voxelize.limits.clamp=true'])}; false keeps them quietly."
        )
