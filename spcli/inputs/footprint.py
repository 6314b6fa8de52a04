"""How a cloud's points are spread: their density and spacing, and samples of a bounded size."""

import math
from collections.abc import Mapping

import numpy as np

from spcli.data.tensor import Array

_POINTS_IN_A_CELL = 25
_SPACING_PROBES = 301
_SPACINGS_IN_A_PATCH, _POINTS_TO_SIZE_PATCHES = 50, 20_000


class PointSample:
    """The points of a stream: all of them up to `most`, and beyond that a seeded random sample.

    Args:
        most: The number of points up to which all are kept.
        least: The size of the sample of a longer stream, which has at most twice as many.
    """

    def __init__(self, most: int, least: int) -> None:
        self._most, self._least = most, least
        self._random, self._threshold = np.random.default_rng(0), np.inf
        self._parts: list[tuple[dict[str, Array], Array]] = []
        self._count = 0

    def add(self, columns: Mapping[str, Array], ranks: Array | None = None) -> None:
        """The points of the lowest `ranks` are kept. By default the ranks are random."""
        if ranks is None:
            ranks = self._random.random(len(columns["x"]), np.float32)
        self._keep(columns, ranks)
        if self._count > self._most:
            ranks = np.concatenate([ranks for _, ranks in self._parts])
            self._threshold = np.partition(ranks, self._least)[self._least]
            parts, self._parts, self._count, self._most = self._parts, [], 0, 2 * self._least
            for part in parts:
                self._keep(*part)
            self._parts = [(self.columns(), np.concatenate([ranks for _, ranks in self._parts]))]

    def _keep(self, columns: Mapping[str, Array], ranks: Array) -> None:
        rows = slice(None) if self._threshold == np.inf else np.flatnonzero(ranks < self._threshold)
        self._parts.append(({name: values[rows] for name, values in columns.items()}, ranks[rows]))
        self._count += len(self._parts[-1][1])

    def columns(self) -> dict[str, Array]:
        """The points that are kept, in their order, with the columns that every part has."""
        parts = [columns for columns, _ in self._parts]
        if len(parts) == 1:
            return parts[0]
        shared = [name for name in parts[0] if all(name in part for part in parts)]
        return {name: np.concatenate([part[name] for part in parts]) for name in shared}


class Spacing:
    """The median distance from a point to its nearest neighbour, in a stream of points.

    A random sample would lose the neighbours, so a large cloud is sampled in whole cubic patches.
    The arguments are those of `PointSample`.
    """

    def __init__(self, most: int, least: int) -> None:
        self._most, self._sample = most, PointSample(most, least)
        self._waiting: list[tuple[Array, Array, Array]] = []  # Until there are too many to keep.
        self._points = 0
        self._patch_edge: float | None = None

    def add(self, x: Array, y: Array, z: Array) -> None:
        """Add finite points."""
        self._waiting.append((x, y, z))
        self._points += len(x)
        if self._points <= self._most:
            return
        if self._patch_edge is None:
            first = max(self._waiting, key=lambda axes: len(axes[0]))
            xyz = np.stack([values[:_POINTS_TO_SIZE_PATCHES] for values in first], axis=1)
            self._patch_edge = _SPACINGS_IN_A_PATCH * (point_spacing(xyz) or 1)
        for x, y, z in self._waiting:
            self._sample.add({"x": x, "y": y, "z": z}, _patch_ranks(x, y, z, self._patch_edge))
        self._waiting.clear()

    def median(self) -> float | None:
        if self._waiting:
            return point_spacing(np.concatenate([np.stack(axes, 1) for axes in self._waiting]))
        return point_spacing(np.stack(list(self._sample.columns().values()), axis=1))


def _patch_ranks(x: Array, y: Array, z: Array, edge: float) -> Array:
    """A hash of the cube that each point lies in."""
    with np.errstate(all="ignore"):
        i, j, k = ((v * (1 / edge)).astype(np.int32).view(np.uint32) for v in (x, y, z))
    # Fibonacci hashing in three dimensions, which spreads the lowest ranks evenly through space.
    ranks: Array = i * 0xD1B54A33 + j * 0xABC98389 + k * 0x8CB92BA7
    return ranks


def density(xy: Array) -> float | None:
    """Points per unit of the area that they cover, so gaps and stray points do not count."""
    if len(xy) < 2:
        return None
    with np.errstate(all="ignore"):
        xy = xy.astype(np.float64) - xy.min(axis=0)
        extent = xy.max(axis=0) * (1 + 1e-9)
        area = float(extent.prod())
    if not 0 < area < np.inf:
        return None
    for _ in range(8):
        cells = np.maximum(np.round(extent / np.sqrt(area / len(xy) * _POINTS_IN_A_CELL)), 1)
        before, area = area, _occupied_cells(xy / extent * cells) * (extent / cells).prod()
        if area > 0.8 * before:
            break
    return float(len(xy) / area)


def _occupied_cells(xy: Array) -> int:
    """The number of cells of size 1 that hold a point."""
    x, y = np.floor(xy).clip(-(2**30), 2**30).astype(np.int64).T
    return 1 + int(np.count_nonzero(np.diff(np.sort((x << 32) + y))))


def point_spacing(xyz: Array) -> float | None:
    """The median distance from a point to the nearest other, over an even sample of points."""
    if len(xyz) < 2:
        return None
    with np.errstate(all="ignore"):
        sample = xyz[:: 1 + len(xyz) // 10_000].astype(np.float64)
        axis = int(np.subtract(*np.percentile(sample, [90, 10], axis=0)).argmax())
        ordered = np.ascontiguousarray(xyz.take(np.argsort(xyz[:, axis]), axis=0).T, np.float64)
        keys, distances = ordered[axis], []
        for row in np.unique(np.linspace(0, len(xyz) - 1, _SPACING_PROBES).astype(np.int64)):
            # Any neighbour bounds the slab in which the nearest must lie.
            first, end = max(0, row - 2000), row + 2000
            if (bound := _nearest(ordered[:, first:end], ordered[:, row])) < math.inf:
                start, stop = keys.searchsorted([keys[row] - bound, keys[row] + bound])
                if start < first or stop > end:
                    bound = min(bound, _nearest(ordered[:, start:stop], ordered[:, row]))
                distances.append(bound)
    return float(np.median(distances)) if distances else None


def _nearest(points: Array, point: Array) -> float:
    """`points` has a row for each axis."""
    x, y, z = np.square(points - point[:, None])
    squares = x + y + z
    return math.sqrt(squares.min(where=squares > 0, initial=np.inf))


def suitable_voxel_size(spacing: float) -> float:
    """A round size at which most voxels touch another, and few hold many points."""
    exponent = math.floor(math.log10(1.4 * spacing))
    sizes = (float(f"{digit}e{exponent}") for digit in (1, 2, 5, 10))
    return next(size for size in sizes if size >= 1.399 * spacing)
