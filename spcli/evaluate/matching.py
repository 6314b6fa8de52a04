"""Matching the points of two files by position, where their order differs."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.inputs.store import DiskArray, save_arrays

RECORD = np.dtype([("xyz", "f8", 3), ("code", "i4"), ("origin", "u2"), ("withheld", "u2")])

# Lengths are in tolerances. The search widens by steps, so dense scans have few candidates.
_RADII = (1 / 1024, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1)
_WIDEST = 3  # For the few points whose partner went to a neighbour that was equally near.
_FAR_AWAY = 1e15  # Stands for a coordinate that is not finite.
_MOST_CANDIDATES = 8_000_000
_SAMPLE_STEP = 256
_PRIMES = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


class UnmatchedError(SpcliError):
    """The two files do not hold the same points."""


def same_places(a: Array, b: Array, tolerance: Array) -> bool:
    """Whether the records of `a` and `b` lie, row by row, within each axis's tolerance."""
    return bool((np.abs(_scaled(a, tolerance) - _scaled(b, tolerance)) <= 1).all())


def match_in_slabs(
    parts: Iterator[tuple[Array, Array]], tolerance: Array, at_once: int
) -> Iterator[tuple[Array, Array]]:
    """Reorder the parts of two files, so that their records match row by row.

    The records wait on the disk, and are matched in slabs along the cloud's longest axis.

    Args:
        parts: Records of both files, in any order.
        tolerance: For each axis, how far apart two copies of a point may lie.
        at_once: About how many points a slab holds.
    """
    first = next(parts)
    axis = int(np.argmax(np.ptp(np.percentile(_scaled(first[0], tolerance), [5, 95], axis=0), 0)))
    with tempfile.TemporaryDirectory(prefix="spcli-") as folder:
        sides = [_SortedRuns(Path(folder), axis, tolerance) for _ in range(2)]
        for both in itertools.chain([first], parts):
            for side, records in zip(sides, both, strict=True):
                side.add(records)
        step = max(at_once // _SAMPLE_STEP, 1)
        edges = np.unique(np.sort(np.concatenate(sides[0].samples))[step::step])
        a = b = np.empty(0, RECORD)
        for low, high in itertools.pairwise([-np.inf, *edges, np.inf]):
            a = np.concatenate([a, *sides[0].between(low, high)])
            b = np.concatenate([b, *sides[1].between(low, high)])
            rows, partners = _match(a, b, tolerance)
            # A point near the edge may have a nearer partner in the next slab, so it waits.
            is_settled = _scaled(a, tolerance)[rows, axis] < high - 4 * _WIDEST
            rows, partners = rows[is_settled], partners[is_settled]
            yield a[rows], b[partners]
            a, b = np.delete(a, rows), np.delete(b, partners)
            for left in (a, b):
                if len(lost := left[_scaled(left, tolerance)[:, axis] < high - 8 * _WIDEST]):
                    place = ", ".join(f"{value:.10g}" for value in lost["xyz"][0])
                    raise UnmatchedError(
                        f"at least {len(lost):,} points lie in only one of them, such as ({place})"
                    )


class _SortedRuns:
    """One file's records on the disk. Each part is sorted along the axis, and is one run."""

    def __init__(self, folder: Path, axis: int, tolerance: Array) -> None:
        self._folder, self._axis, self._tolerance = folder, axis, tolerance
        self._runs: list[list[DiskArray]] = []
        self.samples: list[Array] = []

    def add(self, records: Array) -> None:
        keys = _scaled(records, self._tolerance)[:, self._axis]
        order = np.argsort(keys)
        self._runs.append(save_arrays(self._folder, keys[order], records[order]))
        self.samples.append(keys[order[::_SAMPLE_STEP]])

    def between(self, low: float, high: float) -> Iterator[Array]:
        for keys, records in self._runs:
            start, end = keys.open().searchsorted([low, high])
            yield np.array(records.open()[start:end])


def _scaled(records: Array, tolerance: Array) -> Array:
    return np.asarray(np.nan_to_num(records["xyz"] / tolerance, False, *[_FAR_AWAY] * 3))


def _match(a: Array, b: Array, tolerance: Array) -> tuple[Array, Array]:
    """Rows of `a` and their partners in `b`, nearest first.

    Among points at one position those with equal codes pair up, so no order changes the result.
    """
    xyz_a, xyz_b = _scaled(a, tolerance), _scaled(b, tolerance)
    partner, is_free = np.full(len(a), -1), np.ones(len(b), bool)
    for radius in (None, 0, *_RADII, _WIDEST):
        free_a, free_b = np.flatnonzero(partner < 0), np.flatnonzero(is_free)
        are_many_left = radius == _WIDEST and len(free_a) > len(a) / 100
        if not len(free_a) or not len(free_b) or are_many_left:
            break
        keys_a = np.column_stack([xyz_a[free_a], a["code"][free_a]])
        keys_b = np.column_stack([xyz_b[free_b], b["code"][free_b]])
        if radius:
            rows, partners = _nearest(keys_a, keys_b, radius)
        else:
            width = 4 if radius is None else 3
            rows, partners = _equal(keys_a[:, :width], keys_b[:, :width])
        partner[free_a[rows]], is_free[free_b[partners]] = free_b[partners], False
    rows = np.flatnonzero(partner >= 0)
    return rows, partner[rows]


def _equal(a: Array, b: Array) -> tuple[Array, Array]:
    """The nth copy of a row in `a` pairs with its nth copy in `b`."""
    both = np.concatenate([a, b])
    order = np.lexsort(both.T)  # The sort is stable, so in each group `a` comes first.
    starts = np.flatnonzero(np.append(True, np.diff(both[order], axis=0).any(axis=1)))
    in_a = np.add.reduceat((order < len(a)).astype(np.int64), starts)
    pairs = np.minimum(in_a, np.diff(starts, append=len(both)) - in_a)
    return order[_ranges(starts, pairs)], order[_ranges(starts + in_a, pairs)] - len(a)


def _nearest(a: Array, b: Array, radius: float) -> tuple[Array, Array]:
    """Pair up mutual nearest neighbours, in rounds. Rows hold x, y, z and the code."""
    rows, partners = _candidates(a[:, :3], b[:, :3], radius)
    distance = np.abs(a[rows, :3] - b[partners, :3]).max(axis=1, initial=0)
    # Unless ties are shuffled, each round settles only one of many equal points.
    ties = np.random.default_rng(0).random(len(rows), np.float32)
    order = np.lexsort((ties, a[rows, 3] != b[partners, 3], distance))
    order = order[distance[order] <= radius]
    rows, partners = rows[order], partners[order]
    partner, is_free = np.full(len(a), -1), np.ones(len(b), bool)
    while len(rows):
        firsts = [np.unique(side, return_index=True)[1] for side in (rows, partners)]
        best = np.intersect1d(firsts[0], firsts[1])
        partner[rows[best]], is_free[partners[best]] = partners[best], False
        is_open = (partner[rows] < 0) & is_free[partners]
        rows, partners = rows[is_open], partners[is_open]
    rows = np.flatnonzero(partner >= 0)
    return rows, partner[rows]


def _candidates(a: Array, b: Array, radius: float) -> tuple[Array, Array]:
    """Every pair within the radius, and some more: a point's reach covers at most eight cells."""
    keys = _hashed(np.floor(b / (2 * radius)))
    order, corner = np.argsort(keys), np.floor(a / (2 * radius) - 0.5)
    keys, rows, partners, total = keys[order], [], [], 0
    for step in itertools.product((0, 1), repeat=3):
        queries = np.argsort(wanted := _hashed(corner + step))  # Sorted lookups are much faster.
        starts = keys.searchsorted(wanted[queries])
        counts = keys.searchsorted(wanted[queries], "right") - starts
        if (total := total + counts.sum()) > _MOST_CANDIDATES:
            raise UnmatchedError("their order differs, and their points are too close to match")
        rows.append(np.repeat(queries, counts))
        partners.append(order[_ranges(starts, counts)])
    return np.concatenate(rows), np.concatenate(partners)


def _hashed(cells: Array) -> Array:
    return np.asarray(cells.clip(-(2.0**62), 2.0**62).astype(np.int64).view(np.uint64) @ _PRIMES)


def _ranges(starts: Array, counts: Array) -> Array:
    """The concatenation of `range(start, start + count)` for each start and count."""
    return np.asarray(
        np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
    )
