"""Choosing the scale and offsets of the integers that LAS stores for coordinates."""

import math
from dataclasses import dataclass

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import INT32_MAX, Array
from spcli.errors import SpcliError, listing, option
from spcli.io.clouds.columns import Losses
from spcli.io.clouds.las.header import Header

_USUAL_DECIMALS, _MOST_DECIMALS = 2, 7
_MOST_STEPS = 2e9


@dataclass(frozen=True)
class _Grid:
    scales: Array
    offsets: Array
    decimals: int | None = None

    def steps(self, xyz: Array) -> Array:
        steps: Array = np.rint((xyz - self.offsets) / self.scales)
        return steps

    def nearest(self, xyz: Array) -> Array:
        nearest: Array = self.steps(xyz) * self.scales + self.offsets
        return nearest

    def holds(self, xyz: Array) -> bool:
        """But for the rounding of float64 itself."""
        allowed = max(1e-9, 2 * np.spacing(np.abs(xyz).max(initial=0)))
        return all(
            np.abs(self.nearest(part) - part).max(initial=0) <= allowed
            and np.abs(self.steps(part)).max(initial=0) <= INT32_MAX
            for part in (xyz[:100], xyz)  # Most grids fail on the first few points.
        )


def store_coordinates(header: Header, points: Array, cloud: PointCloud, losses: Losses) -> Header:
    xyz = cloud.xyz.astype(np.float64)
    grid = _shifted_grid(header, points, xyz) if cloud.details.las else None
    grid = grid or _new_grid(xyz, losses)
    header.fixed.scales, header.fixed.offsets = grid.scales, grid.offsets
    points["X"], points["Y"], points["Z"] = grid.steps(xyz).T
    needs_rounding = (
        grid.decimals is not None
        and not np.array_equal(grid.nearest(xyz), xyz)
        and np.array_equal(np.round(xyz, grid.decimals), xyz)
    )
    return header.with_notes(decimals=grid.decimals if needs_rounding else None)


def store_at_scales(
    header: Header, points: Array, cloud: PointCloud, have_moved: bool, losses: Losses
) -> Header:
    """At the demanded scales. The offsets come from the header, so all of a file's parts agree."""
    xyz, fixed = cloud.xyz.astype(np.float64), header.fixed
    scales, ends = np.array(cloud.details.las_layout.scales), np.array([fixed.mins, fixed.maxs])
    if have_moved and len(xyz):
        ends = np.array([xyz.min(axis=0), xyz.max(axis=0)])
    grid = _Grid(scales, np.array(fixed.offsets))
    if have_moved or np.abs(grid.steps(ends)).max() > _MOST_STEPS:
        grid = _Grid(scales, np.round(np.round(ends.mean(axis=0)) / scales) * scales + 0.0)
    if not np.abs(grid.steps(xyz)).max(initial=0) <= INT32_MAX:
        raise SpcliError(
            f"at a scale of {scales.min():g}, the coordinates do not fit LAS's 32 bits",
            f"Choose a larger {option('scale')}.",
        )
    if not grid.holds(xyz):
        steps = listing(dict.fromkeys(f"{scale:g}" for scale in scales))
        losses.append(f"coordinates are rounded to multiples of {steps}")
    fixed.scales, fixed.offsets = grid.scales, grid.offsets
    points["X"], points["Y"], points["Z"] = grid.steps(xyz).T
    return header


def _shifted_grid(header: Header, points: Array, xyz: Array) -> _Grid | None:
    """A cloud that was only shifted keeps its integers, under other offsets."""
    first = np.array([points[name][:1].sum() for name in "XYZ"])
    grid = _Grid(header.scales, xyz[:1].sum(axis=0) - first * header.scales)
    return grid if grid.holds(xyz) else None


def _new_grid(xyz: Array, losses: Losses) -> _Grid:
    """The coarsest grid that holds every coordinate compresses best."""
    offsets = np.round(xyz.min(axis=0) / 2 + xyz.max(axis=0) / 2) if len(xyz) else np.zeros(3)
    finest = max(float(np.abs(xyz - offsets).max(initial=0)), 1) / _MOST_STEPS
    most_decimals = min(_MOST_DECIMALS, -math.ceil(math.log10(finest)))
    for decimals in range(min(_USUAL_DECIMALS, most_decimals), most_decimals + 1):
        decimal = _Grid(
            np.full(3, 10.0**-decimals), offsets + 0.0, decimals if decimals >= 0 else None
        )
        if decimal.holds(xyz):
            return decimal
    # Many sensors, and float16, give multiples of a power of two.
    binary = _Grid(np.full(3, 2.0 ** math.ceil(math.log2(finest))), offsets + 0.0)
    if np.array_equal(binary.nearest(xyz), xyz):
        bits = int(np.bitwise_or.reduce(binary.steps(xyz).astype(np.int64), axis=None))
        return _Grid(binary.scales * (bits & -bits), binary.offsets)
    losses.append(f"coordinates are rounded to multiples of {decimal.scales[0]:g}")
    return decimal
