"""How far the terrain of the predicted ground lies from that of the true ground.

Each side's ground is averaged in cells of 1 m and triangulated. The two surfaces are compared at
the middles of evenly spread cells that hold a point. Points and cells wait on the disk.
"""

import math
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from typing_extensions import Self

from spcli.data.tensor import Array
from spcli.evaluate.pairing import SortedRuns
from spcli.inputs.reader import POINTS_AT_ONCE
from spcli.inputs.store import DiskArray, save_arrays

_MOST_PLACES = 20_000
_NEIGHBOURS = 5  # Most places lie in a triangle of this many of their nearest cells.
_FEW_CIRCLES = 16  # For so few, building a tree takes longer than trying every point.
_POINT = np.dtype([("xyz", "f8", 3), ("is_ground", "?", 2)])


@dataclass(frozen=True)
class TerrainError:
    """Sums over the compared area, so that those of several files add up."""

    squares: float = 0  # Of the error in height, times the area.
    area: float = 0  # Where both sides have a surface.
    true_area: float = 0

    def __add__(self, other: "TerrainError") -> "TerrainError":
        squares, area = self.squares + other.squares, self.area + other.area
        return TerrainError(squares, area, self.true_area + other.true_area)

    @property
    def rmse(self) -> float:
        return math.sqrt(self.squares / self.area) if self.area else math.nan

    @property
    def coverage(self) -> float:
        return self.area / self.true_area if self.true_area else math.nan


class Terrains:
    """The true and the predicted ground of one file. Leaving its `with` block deletes them."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="spcli-")
        self._folder = Path(self._scratch.name)
        self._runs, self._corner = SortedRuns(self._folder), np.full(3, np.inf)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._scratch.cleanup()

    def add(self, xyz: Array, is_true: Array, is_predicted: Array) -> None:
        """Take a part's positions in metres, and which of them are ground on each side."""
        points = np.empty(len(xyz), _POINT)
        points["xyz"], points["is_ground"] = xyz, np.column_stack([is_true, is_predicted])
        if len(points := points.compress(np.isfinite(xyz.T).all(axis=0))):
            self._corner = np.minimum(self._corner, [axis.min() for axis in points["xyz"].T])
            self._runs.add(points["xyz"][:, 0], points)

    def error(self) -> TerrainError:
        """Compare the two surfaces, once all parts are added."""
        if not np.isfinite(west := self._corner[0]):
            return TerrainError()
        edges = np.unique(west + np.ceil(self._runs.edges(POINTS_AT_ONCE) - west))
        strips = [
            save_arrays(self._folder, *self._cells(self._runs.between(low, high)))
            for low, high in zip([-np.inf, *edges], [*edges, np.inf], strict=True)
        ]
        occupied, *sides = zip(*strips, strict=True)
        *starts, total = np.cumsum([0, *map(len, occupied)]).tolist()
        step = total // _MOST_PLACES + 1
        numbered = zip(occupied, starts, strict=True)
        places = np.concatenate([cells.open()[-at % step :: step] + 0.5 for cells, at in numbered])
        true, predicted = (_heights(means, places) for means in sides)
        errors = (predicted - true)[np.isfinite(predicted - true)]
        squares, true_area = float(np.square(errors).sum()), int(np.isfinite(true).sum())
        return TerrainError(squares * step, len(errors) * step, true_area * step)

    def _cells(self, points: Array) -> list[Array]:
        """The cells that hold a point, and for each side the mean of its ground in each cell."""
        xyz = points["xyz"] - self._corner
        x, y = np.floor(xyz[:, :2]).T
        _, firsts, cell = np.unique(x * (y.max(initial=0) + 1) + y, True, True)
        tables = [np.column_stack([x[firsts], y[firsts]])]
        for is_ground in points["is_ground"].T:
            counts = np.bincount(cell[is_ground])
            sums = np.column_stack([np.bincount(cell[is_ground], c) for c in xyz[is_ground].T])
            tables.append(sums[counts > 0] / counts[counts > 0, None])
        return tables


def _heights(strips: Sequence[DiskArray], places: Array) -> Array:
    """Interpolate in the Delaunay triangulation of all the strips' points. Outside it is NaN.

    Only the points around the places are triangulated. A triangle belongs to the whole
    triangulation if no point lies in its circumcircle, and else such points join the next round.
    A place keeps every point that it has gained, since one on an edge could else cycle for ever.
    """
    from scipy.spatial import Delaunay, QhullError  # It takes a while to import.

    heights, waiting = np.full(len(places), np.nan), np.arange(len(places))
    if not (strips := [strip for strip in strips if len(strip)]):
        return heights
    points = np.concatenate([_first_points(strip.open(), places) for strip in strips])
    gained = np.zeros((len(places), 0, 3))  # For each place that is waiting.
    while len(waiting):
        try:
            mesh = Delaunay((points := np.unique(points, axis=0))[:, :2])
        except QhullError:  # The ground has too few points, or they lie on a line.
            break
        triangles = mesh.find_simplex(places[waiting])
        waiting, gained, triangles = (each[triangles >= 0] for each in (waiting, gained, triangles))
        corners = points[mesh.simplices[triangles]]
        first, edges = corners[:, 0], corners[:, 1:] - corners[:, :1]
        # The slope of each triangle's plane, and the way from its first corner to its circumcentre.
        sums = np.stack([edges[..., 2], np.square(edges[..., :2]).sum(axis=2) / 2], axis=2)
        slope, radial = np.linalg.solve(edges[..., :2], sums).transpose(2, 0, 1)
        heights[waiting] = first[:, 2] + (slope * (places[waiting] - first[:, :2])).sum(axis=1)
        inside = _nearest_within(strips, first[:, :2] + radial, np.hypot(*radial.T) * (1 - 1e-9))
        # Only rounding can put a point that was triangulated inside a circle.
        is_known = (inside[:, None] == gained).all(axis=2).any(axis=1)
        is_open = np.isfinite(inside[:, 0]) & ~is_known
        gained = np.concatenate([gained, corners, inside[:, None]], axis=1)[is_open]
        waiting, points = waiting[is_open], gained.reshape(-1, 3)
    return heights


def _first_points(strip: Array, places: Array) -> Array:
    """The strip's outline, and its nearest points to each place in it."""
    from scipy.spatial import ConvexHull, KDTree, QhullError

    with suppress(QhullError):
        xy, x = strip[:, :2], places[:, 0]
        outline = ConvexHull(xy).vertices
        within = places[(x > xy[0, 0] - 2) & (x < xy[-1, 0] + 2)]
        nearest = KDTree(xy, balanced_tree=False).query(within, min(_NEIGHBOURS, len(xy)))[1]
        return np.asarray(strip[np.union1d(outline, nearest)])
    return strip


def _nearest_within(strips: Sequence[DiskArray], centres: Array, radii: Array) -> Array:
    """For each circle, the point in it that is nearest to its centre, or NaN."""
    from scipy.spatial import KDTree, distance

    found, radii = np.full((len(centres), 3), np.nan), radii.copy()
    for strip in (each.open() for each in strips):
        west, east = strip[0, 0] - 1, strip[-1, 0] + 1  # Its cells are sorted by column.
        near = np.flatnonzero((centres[:, 0] + radii > west) & (centres[:, 0] - radii < east))
        if len(near) > _FEW_CIRCLES:
            distances, rows = KDTree(strip[:, :2], balanced_tree=False).query(centres[near])
        else:
            table = distance.cdist(centres[near], strip[:, :2])
            distances, rows = table.min(axis=1), table.argmin(axis=1)
        is_nearer = distances < radii[near]
        near = near[is_nearer]
        found[near], radii[near] = strip[rows[is_nearer]], distances[is_nearer]
    return found
