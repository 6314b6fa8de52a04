"""The pass that makes the predicted ground one surface, by dropping what floats or sinks.

The ground is split into patches of smoothly joined cells, and each patch is judged by the ground
and the roofs around it. A wide patch always stays, which bounds the reach.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from spcli.data.asprs import BUILDING, GROUND, LOW_NOISE, UNCLASSIFIED
from spcli.data.raster import sliding, windows
from spcli.data.tensor import Array
from spcli.outputs.kind import PassInput

_CELL = 2.0  # In metres, as are all heights here. Widths and distances are in cells.
_WIDEST_PATCHES = (4, 60, 4)  # In each round. Dropping one patch may expose another.
_LONGEST_LINK, _LONGEST_JOIN = 10, 2  # Between two cells that see each other, or share a patch.
_STEP, _JOINING_SLOPE, _VOTING_SLOPE = 0.6, 0.4, 0.15
_NEARLY_ALL = 0.7
_SMALL_PATCH = 16  # Cells. A larger patch may be a hilltop or a pit, so it needs more evidence.
_SURE, _ROOF_SHARE = 0.8, 0.15
_VOTES_ALONG_A_SIDE = 8  # For each cell of its width. A whole square border has 12.
_ENCLOSED = 5  # Of a cell and its eight neighbours, those with a building.
_TOLERANCE = 1.5  # Of a point above or below the cells around it.

_SUMMARY = np.dtype(
    [
        *((axis, "i8") for axis in "xy"),
        ("ground", "f8"),  # The lowest ground's height, or infinity.
        ("roof", "f8"),  # The highest building's height, or minus infinity.
        ("confidence", "f8"),  # The highest in any ground, in whole thousandths.
    ]
)


@dataclass(frozen=True)
class ConsistentGround:
    """Floating ground becomes building or unclassified, and sunken ground low noise.

    Attributes:
        size: A voxel's edges.
        field: The field with ASPRS codes.
        recode: Gives the values in which these points have these codes.
    """

    size: tuple[float, ...]
    field: str
    recode: Callable[[Mapping[str, Array], Array, Array], dict[str, Array]]

    @property
    def _voxels_in_a_cell(self) -> list[int]:
        return [max(round(_CELL / edge), 1) for edge in self.size[:2]]

    @property
    def _reach_in_cells(self) -> int:
        return sum(widest + _LONGEST_LINK for widest in _WIDEST_PATCHES) + 1

    @property
    def reach(self) -> int:
        return (self._reach_in_cells + 1) * max(self._voxels_in_a_cell)

    def _of_voxels(self, points: PassInput, name: str) -> Array:
        values = np.zeros(len(points.coords) + 1, points.values[name].dtype)
        values[points.point_voxel] = points.values[name]
        return values[:-1]

    def _places(self, points: PassInput, rows: Array) -> tuple[Array, Array, Array]:
        """The cells and the heights of these voxels."""
        _, x, y, z = points.coords.take(rows, axis=0).T[:4]
        along_x, along_y = self._voxels_in_a_cell
        return x // along_x, y // along_y, z * self.size[2]

    def summary(self, points: PassInput) -> Array:
        codes = self._of_voxels(points, self.field)
        rows = np.flatnonzero((codes == GROUND) | (codes == BUILDING))
        (x, y, z), is_ground = self._places(points, rows), codes[rows] == GROUND
        confidence = np.rint(self._of_voxels(points, "confidence")[rows] * 1000) * is_ground
        ground, roof = np.where(is_ground, z, np.inf), np.where(is_ground, -np.inf, z)
        return _by_cell(x, y, ground, roof, confidence.astype(np.float64))

    def changes(self, points: PassInput, summary: Array) -> dict[str, Array]:
        rows = np.flatnonzero(self._of_voxels(points, self.field) == GROUND)
        if len(rows) == 0:
            return {}
        (x, y, z), reach = self._places(points, rows), self._reach_in_cells
        for name, own in (("x", x), ("y", y)):
            along = summary[name]
            summary = summary[(along >= int(own.min()) - reach) & (along <= int(own.max()) + reach)]
        cells = _by_cell(*(summary[name] for name in _SUMMARY.names or ()))
        codes = _codes_of_voxels(x, y, z, cells, _judged(cells))
        of_voxel = np.zeros(len(points.coords) + 1, np.uint8)
        of_voxel[rows[codes != GROUND]] = codes[codes != GROUND]
        changed = np.flatnonzero(of_voxel.take(points.point_voxel))
        return self.recode(points.values, changed, of_voxel[points.point_voxel[changed]])


def _by_cell(x: Array, y: Array, ground: Array, roof: Array, confidence: Array) -> Array:
    """A summary with one row for each cell."""
    tables = [np.zeros(0, _SUMMARY)]
    for window in windows(x, y, 0):
        row_in_cell = np.full(np.prod(window.shape), -1)
        row_in_cell[window.cells] = np.arange(len(window.cells))
        cells = np.flatnonzero(row_in_cell >= 0)
        tables.append(table := np.empty(len(cells), _SUMMARY))
        table["x"], table["y"] = (axis[window.rows][row_in_cell[cells]] for axis in (x, y))
        table["ground"] = window.lowest(ground[window.rows], np.inf).take(cells)
        table["roof"] = -window.lowest(-roof[window.rows], np.inf).take(cells)
        table["confidence"] = -window.lowest(-confidence[window.rows], 0).take(cells)
    return np.concatenate(tables)


def _lines(x: Array, y: Array) -> Iterator[tuple[Array, Array, Array]]:
    """For rows, columns and both diagonals: the cells in order, each one's line, and its place."""
    for line, place in ((x, y), (y, x), (x + y, x), (x - y, x)):
        order = np.lexsort((place, line))
        yield order, line, place


def _links(lines: list[tuple[Array, Array, Array]], chosen: Array, longest: int) -> Array:
    """[3, links]: two chosen cells that follow each other on a line, and their distance."""
    found = []
    for order, line, place in lines:
        cells = order[chosen[order]]
        distance = np.diff(place[cells])
        linked = np.flatnonzero((np.diff(line[cells]) == 0) & (distance <= longest))
        found.append(np.stack([cells[linked], cells[linked + 1], distance[linked]]))
    return np.concatenate(found, axis=1)


def _patches(cells: int, first: Array, second: Array) -> Array:
    """For each cell, the least index among the cells to which links join it."""
    patch = np.arange(cells)
    while len(first):
        np.minimum.at(patch, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(further := patch[patch], patch):
            patch = further
        first, second = patch[first], patch[second]
        first, second = first[is_open := first != second], second[is_open]
    return patch


def _judged(cells: Array) -> Array:
    """The code that each cell's lowest ground gets, or 0 if it has none."""
    x, y, z, roof, confidence = (np.array(cells[name]) for name in _SUMMARY.names or ())
    count, lines = len(cells), list(_lines(x, y))
    codes = np.where(np.isfinite(z), GROUND, 0)
    # How often each cell borders on a building that is no higher than it, or on one that is.
    a, b, _ = _links(lines, np.ones(count, bool), 1)
    a, b = (np.concatenate([*pair, np.arange(count)]) for pair in ((a, b), (b, a)))
    a, b = a[has_roof := np.isfinite(roof[b])], b[has_roof]
    is_level = roof[b] < z[a] + _TOLERANCE
    by_roofs, by_walls = (np.bincount(a[which], minlength=count) for which in (is_level, ~is_level))

    for widest in _WIDEST_PATCHES:
        a, b, distance = _links(lines, codes == GROUND, _LONGEST_LINK)
        rise, run = z[b] - z[a], distance * _CELL
        joins = (distance <= _LONGEST_JOIN) & (np.abs(rise) <= _STEP + _JOINING_SLOPE * run)
        patch = _patches(count, a[joins], b[joins])
        between = np.flatnonzero(patch[a] != patch[b])
        sides = patch[np.concatenate([a[between], b[between]])]
        step = np.sign(rise[between]) * (
            np.abs(rise[between]) > _STEP + _VOTING_SLOPE * run[between]
        )
        step = np.concatenate([step, -step])
        lower, level, higher = (np.bincount(sides[step == s], minlength=count) for s in (-1, 0, 1))
        size, roofs, walls, sure = (
            np.bincount(patch, weights, count) for weights in (None, by_roofs, by_walls, confidence)
        )
        links, is_small = lower + level + higher, size <= _SMALL_PATCH
        is_roof = roofs > _ROOF_SHARE * (links + roofs)
        floats = lower + roofs > _NEARLY_ALL * (links + roofs + walls * (lower == 0))
        floats &= is_small | is_roof | (sure < _SURE * 1000 * size)
        # In a small tile all the ground is one patch, which a few false roofs must not outvote.
        floats &= (lower + roofs >= _VOTES_ALONG_A_SIDE * np.sqrt(size)) | is_small & (lower > 0)
        # A doubtful speck among buildings is more often a wall or an echo than a yard.
        floats |= is_small & (sure < _SURE * 1000 * size) & (roofs + walls > _ENCLOSED * size)
        sinks = is_small & (higher > _NEARLY_ALL * links) & ~floats
        verdict = np.select(
            [floats & (is_roof | ~is_small), floats, sinks],
            [BUILDING, UNCLASSIFIED, LOW_NOISE],
            GROUND,
        )
        for axis in (x, y):
            low, high = axis.copy(), axis.copy()
            np.minimum.at(low, patch, axis)
            np.maximum.at(high, patch, axis)
            verdict[high - low >= widest] = GROUND
        codes = np.where(codes == GROUND, verdict[patch], codes)
    return codes


def _codes_of_voxels(x: Array, y: Array, z: Array, cells: Array, verdicts: Array) -> Array:
    """A ground voxel stays ground if it lies among the heights of the ground cells around it."""
    codes, heights = np.empty(len(z), np.uint8), cells["ground"]
    kept = (
        np.where(verdicts == GROUND, heights, np.inf),
        np.where(verdicts == GROUND, -heights, np.inf),
    )
    columns = [np.concatenate([np.full(len(z), np.inf), each]) for each in (*kept, verdicts)]
    for window in windows(np.concatenate([x, cells["x"]]), np.concatenate([y, cells["y"]]), 1):
        low, high, verdict = (window.lowest(each[window.rows], np.inf) for each in columns)
        rows = np.arange(len(z) + len(cells))[window.owned_rows]
        at, rows = window.cells[window.owned][rows < len(z)], rows[rows < len(z)]
        is_above = z[rows] > _TOLERANCE - sliding(np.minimum, high, 3).take(at)
        is_below = z[rows] < sliding(np.minimum, low, 3).take(at) - _TOLERANCE
        dropped = verdict.take(at)
        dropped[(dropped == GROUND) | ((dropped == LOW_NOISE) & ~is_below)] = UNCLASSIFIED
        codes[rows] = np.where(is_above | is_below, dropped, GROUND)
    return codes
