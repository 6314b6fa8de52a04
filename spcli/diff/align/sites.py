"""Another program's rows brought into our layout: sorted, unique and without padding."""

from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from spcli.data.tensor import INT32_MAX, Array, SparseTensor, repeated_rows
from spcli.diff.align.layout import Layout, detect_layout, layout_causes
from spcli.diff.align.rows import Rows, is_increasing
from spcli.diff.difference import Difference
from spcli.diff.findings import Causes

_FILLERS = (0, -1, INT32_MAX)  # What the unused coordinates of a buffer are filled with.


@dataclass(frozen=True)
class Aligned:
    rows: Rows
    causes: Causes  # What had to be changed.
    layout: Layout
    as_given: Rows

    @classmethod
    def of(cls, tensor: SparseTensor) -> Self:
        """A SparseTensor is in our layout already."""
        rows = Rows.of(tensor)
        return cls(rows, {}, Layout(), rows)


def align(ours: Rows, theirs: Rows, likely: Layout) -> Aligned:
    """`ours` is sorted and unique. `likely` is the layout of the tensor before."""
    if np.array_equal(ours.coords, theirs.coords) and np.array_equal(ours.values, theirs.values):
        return Aligned(theirs, {}, likely, theirs)
    used, padding = without_padding(theirs, ours, "B")
    layout = detect_layout(ours, used, likely)
    if (coords := layout.convert(used.coords)) is None:
        layout, coords = Layout(), used.coords
    causes = layout_causes(layout, used.coords) if len(coords) else {}
    rows = Rows(coords, used.values, used.stride)
    if theirs.grid is not None:
        grid = tuple(layout.columns(np.array([theirs.grid]))[0])
        rows = with_zeros(replace(rows, grid=grid), ours.coords)
        return Aligned(rows, causes, layout, theirs if causes else rows)
    rows, disorder = sorted_unique(rows, ours)
    if causes:  # Columns in another order also sort in another order.
        disorder.pop("row_order", None)
    return Aligned(rows, causes | padding | disorder, layout, theirs)


def with_zeros(rows: Rows, coords: Array) -> Rows:
    """A dense array has every site of its grid, though only those that are not zero are listed."""
    absent = coords[(rows.find(coords) < 0) & ((coords >= 0) & (coords < rows.grid)).all(axis=1)]
    values = np.pad(rows.values, ((0, len(absent)), (0, 0)))
    return Rows(np.concatenate([rows.coords, absent]), values).sorted()


def without_padding(rows: Rows, other: Rows, side: str) -> tuple[Rows, Causes]:
    """Drop the unused rows of a fixed-size buffer. They hold zeros, and no site of their own."""
    is_zero = np.count_nonzero(rows.values, axis=1) == 0
    if not is_zero.any():
        return rows, {}
    at_end = np.logical_and.accumulate(is_zero[::-1])[::-1]
    position = rows.coords[:, 1:]
    at_filler = is_zero & np.any([(position == value).all(axis=1) for value in _FILLERS], axis=0)
    if at_filler.sum() < 2:  # One row of zeros at the origin is nothing unusual.
        at_filler &= at_end

    # Of the rows at one site, the first that holds values is the real one.
    order = np.argsort(is_zero, kind="stable")
    repeats = order[rows.take(order).find(rows.coords)] != np.arange(len(rows))
    unmatched = other.find(rows.coords) < 0
    padding = at_filler & (repeats | unmatched)
    if (~at_end).any() and not unmatched[~(at_end | padding)].any():
        padding |= at_end & unmatched  # A buffer may keep stale coordinates.
    if (at_end & repeats).sum() > 1:
        padding |= at_end & repeats
    if not padding.any():
        return rows, {}
    fix = (
        f"{side} is padded with zeros in {padding.sum():,} of its {len(rows):,} rows: "
        "save only as many rows as the engine says are valid."
    )
    return rows.take(~padding), {"padded_rows": fix}


def sorted_unique(rows: Rows, like: Rows | None = None) -> tuple[Rows, Causes]:
    """Of several rows at one site and their sum, keep the one nearest to the row of `like`."""
    if is_increasing(rows.coords):
        return rows, {}
    rows = rows.sorted()
    repeats = repeated_rows(rows.coords)
    if not repeats.any():
        return rows, {"row_order": "The rows come in another order, which is harmless."}
    starts, group = np.flatnonzero(~repeats), np.cumsum(~repeats) - 1
    merged = rows.take(starts)
    if like is not None and len(like) and like.channels == rows.channels:
        wanted = like.values[like.find(merged.coords)]
        sums = np.add.reduceat(rows.values.astype(np.float64), starts)
        options = np.concatenate([rows.values, sums])
        group = np.concatenate([group, np.arange(len(starts))])
        order = np.lexsort([Difference(wanted[group], options).error.max(axis=1), group])
        merged = replace(
            merged, values=options[order[np.searchsorted(group[order], group[-len(starts) :])]]
        )
    fix = f"{repeats.sum():,} rows repeat another's site: merge them before the first layer."
    return merged, {"duplicate_sites": fix}
