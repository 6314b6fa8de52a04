"""Choosing the scales and offsets of the 32-bit integers that LAS stores for coordinates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, option
from spcli.io.clouds.columns import Losses
from spcli.io.clouds.las.header import Header

_FEWEST_DECIMALS, _USUAL_DECIMALS, _MOST_DECIMALS = 2, 7, 9
_MOST_STEPS = 2e9
# In metres. Rounding to a finer step than the first is not reported, and to a coarser one than the
# second is refused.
_HARMLESS_STEP, _COARSEST_STEP = 1.1e-6, 1.1e-4
_METRES_OF_DEGREES = (1e5, 1e5, 1)
_SAMPLE = 100  # Most grids fail on the first few points.


@dataclass(frozen=True)
class _Grid:
    scale: float
    offset: float

    def steps(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            steps: Array = np.subtract(values, self.offset, dtype=np.float64)
            steps /= self.scale
        return np.rint(steps, out=steps)

    def holds(self, values: Array) -> bool:
        """Whether the values lie on the grid, but for the rounding of float64 itself."""

        def is_near(some: Array) -> bool:
            error = np.abs(self.steps(some) * self.scale + self.offset - some)
            allowed = np.maximum(2 * np.spacing(np.abs(some)), min(1e-9, abs(self.scale) / 100))
            return bool((error <= allowed).all())

        return is_near(values[:_SAMPLE]) and is_near(values)


class _Axis:
    """What a pass over the parts has found out about one axis."""

    def __init__(self, name: str, first: PointCloud) -> None:
        self.name, self.low, self.high = name, math.inf, -math.inf
        self.sample: list[Array] = []
        self.decimals: int | None = _FEWEST_DECIMALS  # The fewest that hold every value.
        self.is_rounded = True  # Whether each value is the very float that its decimals give.
        self.binary_step = math.inf  # The largest power of two that divides every value.
        self.source: _Grid | None = None
        self.candidates: list[_Grid] = []  # The source's grids that hold every value.
        if (las := first.details.las) is not None:
            index = AXIS_NAMES.index(name)
            self.source = _Grid(las.header.scales[index], las.header.fixed.offsets[index])
            # A cloud that was only shifted keeps its integers, under another offset.
            stored = las.records[name.upper()][:1] * self.source.scale
            shifted = _Grid(self.source.scale, float((first[name][:1] - stored).sum()))
            self.candidates = [shifted] if first.details.adjustments.moves_points else []
            self.candidates.append(self.source)

    def add(self, values: Array) -> None:
        values = values.astype(np.float64, copy=False)
        self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
        self.sample.append(values[:: 1 + len(values) // _SAMPLE].copy())
        self.candidates = [grid for grid in self.candidates if grid.holds(values)]
        while self.decimals and not _Grid(10.0**-self.decimals, round(values[0], 0)).holds(values):
            self.decimals = self.decimals + 1 if self.decimals < _MOST_DECIMALS else None
        with np.errstate(over="ignore"):
            if self.decimals and self.is_rounded:
                self.is_rounded = np.array_equal(values.round(self.decimals), values)
        for some in (values[::10], values):  # A tenth of the points rules out most clouds.
            if self.fits(_Grid(self.binary_step, self.middle)):
                self.binary_step = min(self.binary_step, _lowest_bit(some))

    @property
    def middle(self) -> float:
        return round(self.low / 2 + self.high / 2, 0) + 0.0 if self.sample else 0.0

    def fits(self, grid: _Grid) -> bool:
        ends = np.array([self.low, self.high] if self.sample else [])
        return bool((np.abs(grid.steps(ends)) < 2**31).all())

    @property
    def most_decimals(self) -> int:
        """The most that 32 bits have room for."""
        reach = max(self.high / 2 - self.low / 2 + 0.5, 1)
        return min(_MOST_DECIMALS, -math.ceil(math.log10(reach / _MOST_STEPS)))

    def too_wide(self, scale: float) -> SpcliError:
        median = float(np.median(np.concatenate(self.sample)))
        far = max(self.low, self.high, key=lambda end: abs(end - median))
        return SpcliError(
            f"a point at {self.name} = {far:.10g} is too far from the others, near {median:.10g}, "
            f"for LAS's 32 bits at a scale of {scale:g}",
            f"Remove it, as `spcli convert --crop` does, or choose a coarser {option('scale')}.",
        )


def _lowest_bit(values: Array) -> float:
    fractions, exponents = np.frexp(values[values != 0])
    digits = np.ldexp(fractions, 53).astype(np.int64)
    return float(np.ldexp((digits & -digits).astype(float), exponents - 53).min(initial=math.inf))


def with_grid(header: Header, parts: Iterable[PointCloud], losses: Losses) -> Header:
    """The header with scales and offsets for these points. It takes one pass over them."""
    axes: list[_Axis] = []
    for part in parts:
        if not any(axis.sample for axis in axes):
            axes = [_Axis(name, part) for name in AXIS_NAMES]
        for axis in axes if len(part) else ():
            axis.add(part[axis.name])
    scales, decimals = part.details.las_layout.scales, None
    if scales:
        grids = [_at_scale(axis, scale) for axis, scale in zip(axes, scales, strict=True)]
    else:
        metres = (part.units.metres or _METRES_OF_DEGREES) if part.units else (1, 1, 1)
        grids = [_best(axis, axes, unit, losses) for axis, unit in zip(axes, metres, strict=True)]
        # Readers round the axes that have a decimal scale, if that restores the original floats.
        if not any(axis.decimals and not axis.is_rounded for axis in axes):
            used = {grid.scale for axis, grid in zip(axes, grids, strict=True) if axis.decimals}
            decimals = max((n for n in range(_MOST_DECIMALS + 1) if 10.0**-n in used), default=None)
    scales_and_offsets = np.array([(grid.scale, grid.offset) for grid in grids]).T
    header = header.with_fixed(scales=scales_and_offsets[0], offsets=scales_and_offsets[1])
    return header.with_notes(decimals=decimals)


def store_coordinates(header: Header, points: Array, cloud: PointCloud, losses: Losses) -> None:
    for name, scale, offset in zip(AXIS_NAMES, header.scales, header.fixed.offsets, strict=True):
        grid = _Grid(scale, offset)
        points[name.upper()] = grid.steps(cloud[name])
        if cloud.details.las_layout.scales and not grid.holds(cloud[name].astype(np.float64)):
            losses.append(f"'{name}' is rounded to multiples of {scale:g}")


def _best(axis: _Axis, axes: list[_Axis], metres: float, losses: Losses) -> _Grid:
    """The source's grid, or else the coarsest that holds every value, which compresses best."""
    if grid := next(filter(axis.fits, axis.candidates), None):
        return grid
    if axis.decimals and axis.decimals <= axis.most_decimals:
        # Axes share a scale where they can, as most programs expect.
        shared = max(a.decimals for a in axes if a.decimals and a.decimals <= a.most_decimals)
        return _Grid(10.0 ** -min(shared, axis.most_decimals), axis.middle)
    # Many sensors, and float16, give multiples of a power of two.
    if axis.fits(binary := _Grid(min(axis.binary_step, 1), axis.middle)):
        return binary
    shared = max(_USUAL_DECIMALS, min(each.most_decimals for each in axes))
    step = 10.0 ** -min(shared, axis.most_decimals)
    if step * metres > _HARMLESS_STEP:
        step = 10.0**-axis.most_decimals
    accepted = max(10.0**-_USUAL_DECIMALS, axis.source.scale / 10 if axis.source else 0)
    coarsest = max(_COARSEST_STEP / metres, 1.1 * accepted)
    if step > coarsest:
        raise axis.too_wide(10.0 ** -(axis.decimals or -math.floor(math.log10(coarsest))))
    if step * metres > _HARMLESS_STEP:
        losses.append(f"'{axis.name}' is rounded to multiples of {step:g}")
    return _Grid(step, axis.middle)


def _at_scale(axis: _Axis, scale: float) -> _Grid:
    """With the source's offset, unless the points were moved or it is too far from them."""
    offsets = [grid.offset for grid in axis.candidates if grid == axis.source]
    offsets.append(round(axis.middle / scale, 0) * scale + 0.0)
    if grid := next(filter(axis.fits, (_Grid(scale, offset) for offset in offsets)), None):
        return grid
    raise axis.too_wide(scale)
