"""Lining up two tensors by coordinate, in whatever layout the other program saved its rows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from spcli.data.rows import Rows, is_increasing
from spcli.data.tensor import INT32_MAX, Array, SparseTensor, repeated_rows
from spcli.diff.difference import Difference
from spcli.diff.layout import LEAST_OVERLAP, Layout, detect_layout, layout_causes
from spcli.diff.report import Causes
from spcli.errors import SpcliError, option

LAYOUT_CAUSES = {"axis_order", "batch_column", "coordinate_offset", "coordinate_scale"}
_FILLERS = (0, -1, INT32_MAX)  # What the unused coordinates of a buffer are filled with.


@dataclass(frozen=True)
class Aligned:
    """Two tensors whose rows are sorted, unique and in our layout."""

    a: Rows
    b: Rows
    causes: Causes  # What had to be corrected.
    layout: Layout  # The one detected in B.
    saved_b: Rows  # Before any correction.

    @classmethod
    def of(cls, a: SparseTensor, b: SparseTensor) -> Self:
        """A SparseTensor is in our layout already."""
        rows = Rows.of(b)
        return cls(Rows.of(a), rows, {}, Layout(), rows)

    @property
    def overlaps(self) -> bool:
        shared = int((self.b.find(self.a.coords) >= 0).sum())
        return shared >= LEAST_OVERLAP * min(len(self.a), len(self.b))


def align(ours: Rows, theirs: Rows, likely: Layout) -> Aligned:
    """`ours` is sorted and unique. `likely` is the layout of the previous tensor."""
    if np.array_equal(ours.coords, theirs.coords) and np.array_equal(ours.values, theirs.values):
        return Aligned(ours, theirs, {}, likely, theirs)
    used, padding = without_padding(theirs, ours, "B")
    layout = detect_layout(ours, used, likely)
    if (coords := layout.convert(used.coords)) is None:
        layout, coords = Layout(), used.coords
    causes = layout_causes(layout, used.coords, Layout()) if len(coords) else {}
    rows = Rows(coords, used.values, used.stride)
    if theirs.dense_shape is not None:
        shape = tuple(layout.columns(np.array([theirs.dense_shape]))[0])
        rows = with_zeros(replace(rows, dense_shape=shape), ours.coords)
        return Aligned(ours, rows, causes, layout, theirs if causes else rows)
    rows, disorder = sorted_unique(rows, ours)
    if causes:  # Columns in another order also sort in another order.
        disorder.pop("row_order", None)
    return Aligned(ours, rows, causes | padding | disorder, layout, theirs)


def align_both(a: Rows, b: Rows, likely: Layout) -> Aligned:
    """As `align`, but A may be unsorted or padded too, or lack the batch column."""
    if lacks_batch := a.coords.shape[1] + 1 == b.coords.shape[1]:
        a = replace(a, coords=Layout(batch="none").columns(a.coords))
    a, padding = without_padding(a, b, "A")
    a, causes = sorted_unique(a, b)
    aligned = align(a, b, likely)
    if lacks_batch and (aligned.b.find(a.coords) >= 0).any():
        causes["batch_column"] = "A has no batch column: put one first."
    return replace(aligned, causes=padding | causes | aligned.causes)


def align_as_declared(
    read_and_align: Callable[[Layout, Layout], Aligned], declared: Layout, likely: Layout
) -> Aligned:
    """Align under the declared layout. Where that layout is itself the fault, name the option.

    `read_and_align(declared, likely)` reads both sides under one declared layout.
    """
    aligned = read_and_align(declared, likely)
    same_width = aligned.a.channels == aligned.b.channels
    is_corrected = not LAYOUT_CAUSES.isdisjoint(aligned.causes)
    if declared == Layout() or (same_width and not is_corrected and aligned.overlaps):
        return aligned
    with suppress(SpcliError):  # The dump may be unreadable without the declared layout.
        plain = read_and_align(Layout(channels=declared.channels if same_width else None), Layout())
        if not plain.overlaps or plain.a.channels != plain.b.channels:
            return aligned
        stride = aligned.a.stride or aligned.b.stride
        if declared.scale == "stride" and np.all(np.equal(stride or 1, plain.layout.scale)):
            declared = replace(declared, scale=plain.layout.scale)
        causes = layout_causes(plain.layout, plain.saved_b.coords, declared)
        if not same_width:
            wrong = option("their_channels", declared.channels)
            causes["axis_order"] = f"B's channels are not where {wrong} says: remove it."
        if causes:
            others = {k: fix for k, fix in plain.causes.items() if k not in LAYOUT_CAUSES}
            return replace(plain, causes=causes | others, layout=likely, saved_b=aligned.saved_b)
    return aligned


def with_zeros(rows: Rows, coords: Array) -> Rows:
    """Add rows of zeros to a dense array's nonzero cells, at those `coords` that lie in it."""
    inside = ((coords >= 0) & (coords < rows.dense_shape)).all(axis=1)
    absent = coords[(rows.find(coords) < 0) & inside]
    values = np.pad(rows.values, ((0, len(absent)), (0, 0)))
    return Rows(np.concatenate([rows.coords, absent]), values).sorted()


def without_padding(rows: Rows, other: Rows, side: str) -> tuple[Rows, Causes]:
    """Drop the unused rows of a fixed-size buffer. They hold zeros, and no real site."""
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
