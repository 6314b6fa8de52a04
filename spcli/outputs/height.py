"""The pass that gives each point its height above the ground."""

import math
from dataclasses import dataclass

import numpy as np

from spcli.data.asprs import GROUND
from spcli.data.raster import windows
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.outputs.kind import PassInput

HEIGHT = "height_above_ground"
# An input: 1 or 0 where the file's own class decides whether a point is ground, and else -1.
STATED_GROUND = "stated_ground"

# The terrain is a raster of 1 m. Gaps are filled from this far along rows and columns, in turn.
_FILLS = (60, 60)
_SLOPE_REACH = 4  # Cells, from which a slope is measured.
_REACH = sum(_FILLS) + _SLOPE_REACH + 2
_UNIT = 4096  # Sums count parts of a metre, as integers, so that their order cannot matter.
_SUMS = ("points", "east", "north", "up")
_SUMMARY = np.dtype([(name, "f8") for name in ("x", "y", *_SUMS)])


@dataclass(frozen=True)
class HeightAboveGround:
    """Heights in metres, or NaN far from any ground. The inputs are x, y and z in metres.

    Attributes:
        size: A voxel's edges.
        field: The field with ASPRS codes.
    """

    size: tuple[float, ...]
    field: str

    @property
    def reach(self) -> int:
        return math.ceil((_REACH + 1) / min(self.size[:2])) + 1

    def summary(self, points: PassInput) -> Array:
        stated = points.inputs[STATED_GROUND]
        is_ground = np.where(stated < 0, points.values[self.field] == GROUND, stated > 0)
        x, y, z = _places(points, np.flatnonzero(is_ground & (points.point_voxel >= 0)))
        column, row, tables = np.floor(x), np.floor(y), [np.zeros(0, _SUMMARY)]
        terms = [np.rint(each * _UNIT) for each in (np.ones(len(x)), x - column, y - row, z)]
        for window in windows(column, row, 0):
            _, first, cell = np.unique(window.cells, return_index=True, return_inverse=True)
            tables.append(table := np.empty(len(first), _SUMMARY))
            table["x"], table["y"] = column[window.rows][first], row[window.rows][first]
            for name, values in zip(_SUMS, terms, strict=True):
                table[name] = np.bincount(cell, values[window.rows])
        return np.concatenate(tables)

    def changes(self, points: PassInput, summary: Array) -> dict[str, Array]:
        heights = np.full(len(points.point_voxel), np.nan, np.float32)
        x, y, z = _places(points, rows := np.flatnonzero(points.point_voxel >= 0))
        for name, own in (("x", x), ("y", y)):
            low, high = own.min(initial=np.inf) - _REACH - 1, own.max(initial=-np.inf) + _REACH
            summary = summary[(summary[name] >= low) & (summary[name] <= high)]
        # Each point lies between the middles of four cells, of which this is the first.
        column, row = np.floor(x - 0.5), np.floor(y - 0.5)
        cells = np.concatenate([column, summary["x"]]), np.concatenate([row, summary["y"]])
        for window in windows(*cells, _REACH):
            members = np.arange(len(cells[0]))[window.rows]
            is_ground, width = members >= len(x), window.shape[1] + 1
            at = window.cells + window.cells // window.shape[1]  # With one more row and column.
            ground = summary[members[is_ground] - len(x)]
            terrain = _terrain(ground, at[is_ground], (window.shape[0] + 1, width)).reshape(-1)
            own, at = (each[window.owned][~is_ground[window.owned]] for each in (members, at))
            u, v = x[own] - 0.5 - column[own], y[own] - 0.5 - row[own]
            west, east = (terrain[i] * (1 - v) + terrain[i + 1] * v for i in (at, at + width))
            heights[rows[own]] = z[own] - (west * (1 - u) + east * u)
        return {HEIGHT: heights}


def _places(points: PassInput, rows: Array) -> list[Array]:
    return [points.inputs[axis][rows].astype(np.float64, copy=False) for axis in AXIS_NAMES]


def _terrain(ground: Array, cells: Array, shape: tuple[int, int]) -> Array:
    """The ground's height at the middle of each cell, from summary rows in these flat cells."""
    points, *sums = (np.bincount(cells, ground[name], math.prod(shape)) for name in _SUMS)
    with np.errstate(invalid="ignore"):
        east, north, heights = ((each / points).reshape(shape) for each in sums)
    # A cell's points may lie off its middle, which matters on a slope.
    eastward, northward = _slopes(heights, east), _slopes(heights.T, north.T).T
    heights = heights - eastward * (east - 0.5) - northward * (north - 0.5)
    for distance in _FILLS:
        heights = _filled(heights, distance)
    return heights


def _slopes(heights: Array, offsets: Array) -> Array:
    """Rise over run along the first axis, between ground two or more cells to either side.

    `offsets` say where in its cell each height lies. A side without ground takes the cell itself.
    """
    padding, rows = ((_SLOPE_REACH, _SLOPE_REACH), (0, 0)), len(heights)
    around = np.pad(np.stack([heights, offsets]), ((0, 0), *padding), constant_values=np.nan)
    ends = []
    for side in (-1, 1):
        height, place = heights, offsets
        for step in range(side * _SLOPE_REACH, side, -side):
            other, offset = around[:, _SLOPE_REACH + step :][:, :rows]
            is_gap = np.isnan(other)
            height, place = np.where(is_gap, height, other), np.where(is_gap, place, offset + step)
        ends.append((height, place))
    (low, start), (high, end) = ends
    return np.asarray((high - low) / np.maximum(end - start, 1))


def _filled(raster: Array, distance: int) -> Array:
    """Fill each NaN from the nearest values in the four directions, up to this many cells away.

    Weights fall with the distance, which is linear interpolation between two opposite values. A
    value without an opposite counts only where there is no such pair.
    """
    gaps = np.nonzero(np.isnan(raster))
    total, weight = np.zeros((2, len(gaps[0])))
    for lines, (line, place) in ((raster, gaps), (raster.T, gaps[::-1])):
        places, is_gap = np.arange(lines.shape[1]), np.isnan(lines)
        before = np.maximum.accumulate(np.where(is_gap, -distance - 1, places), axis=1)
        after = np.where(is_gap, places[-1] + distance + 1, places)[:, ::-1]
        ends = before[line, place], np.minimum.accumulate(after, axis=1)[:, ::-1][line, place]
        near = [np.abs(end - place) <= distance for end in ends]
        for end, is_near in zip(ends, near, strict=True):
            share = np.where(near[0] & near[1], 1, 2.0**-20) * is_near / np.abs(end - place)
            total += share * np.nan_to_num(lines[line, end.clip(0, places[-1])])
            weight += share
    filled = raster.copy()
    with np.errstate(invalid="ignore"):
        filled[gaps] = total / weight
    return filled
