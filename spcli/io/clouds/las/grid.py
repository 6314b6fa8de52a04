"""Choosing the scale and offsets of the integers that LAS stores for coordinates."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, INT32_MAX, Array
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
        steps: Array = xyz - self.offsets
        steps /= self.scales
        np.rint(steps, out=steps)
        return steps

    def nearest(self, xyz: Array) -> Array:
        nearest: Array = self.steps(xyz) * self.scales + self.offsets
        return nearest

    def holds(self, xyz: Array) -> bool:
        """But for the rounding of float64 itself."""
        allowed = max(1e-9, 2 * np.spacing(max(xyz.max(initial=0), -xyz.min(initial=0))))

        def is_near(part: Array) -> bool:
            error, steps = np.abs(self.nearest(part) - part), np.abs(self.steps(part))
            return bool(error.max(initial=0) <= allowed and steps.max(initial=0) <= INT32_MAX)

        return _everywhere(is_near, xyz)

    def holds_exactly(self, xyz: Array) -> bool:
        return _everywhere(lambda part: np.array_equal(self.nearest(part), part), xyz)


def _everywhere(test: Callable[[Array], bool], xyz: Array) -> bool:
    """Most grids fail on the first few points."""
    return test(xyz[:100]) and test(xyz)


def _coordinates(cloud: PointCloud) -> Array:
    """[N, 3], with each axis contiguous, since NumPy is slow along rows of three."""
    return np.stack([cloud[axis] for axis in AXIS_NAMES], dtype=np.float64).T


def store_coordinates(header: Header, points: Array, cloud: PointCloud, losses: Losses) -> Header:
    xyz = _coordinates(cloud)
    grid = _shifted_grid(header, points, xyz) if cloud.details.las else None
    grid = grid or _new_grid(xyz, losses)
    header.fixed.scales, header.fixed.offsets = grid.scales, grid.offsets
    points["X"], points["Y"], points["Z"] = grid.steps(xyz).T
    decimals = grid.decimals
    needs_rounding = (
        decimals is not None
        and not grid.holds_exactly(xyz)
        and _everywhere(lambda part: np.array_equal(np.round(part, decimals), part), xyz)
    )
    return header.with_notes(decimals=decimals if needs_rounding else None)


def store_at_scales(
    header: Header, points: Array, cloud: PointCloud, have_moved: bool, losses: Losses
) -> Header:
    """At the demanded scales. The offsets come from the header, so all of a file's parts agree."""
    xyz, fixed = _coordinates(cloud), header.fixed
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
    ends = np.array([xyz.min(axis=0), xyz.max(axis=0)]) if len(xyz) else np.zeros((2, 3))
    offsets = np.round(ends[0] / 2 + ends[1] / 2)
    finest = max(float(np.abs(ends - offsets).max()), 1) / _MOST_STEPS
    most_decimals = min(_MOST_DECIMALS, -math.ceil(math.log10(finest)))
    for decimals in range(min(_USUAL_DECIMALS, most_decimals), most_decimals + 1):
        decimal = _Grid(
            np.full(3, 10.0**-decimals), offsets + 0.0, decimals if decimals >= 0 else None
        )
        if decimal.holds(xyz):
            return decimal
    # Many sensors, and float16, give multiples of a power of two.
    binary = _Grid(np.full(3, 2.0 ** math.ceil(math.log2(finest))), offsets + 0.0)
    if binary.holds_exactly(xyz):
        bits = int(np.bitwise_or.reduce(binary.steps(xyz).astype(np.int64), axis=None))
        return _Grid(binary.scales * (bits & -bits), binary.offsets)
    losses.append(f"coordinates are rounded to multiples of {decimal.scales[0]:g}")
    return decimal
