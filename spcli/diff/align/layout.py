"""How another library writes coordinates: as declared, and as found by trying the usual ways."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from spcli.data.tensor import AXIS_NAMES, INT32_MAX, Array
from spcli.diff.align.rows import Rows
from spcli.diff.findings import Causes
from spcli.errors import SpcliError, option
from spcli.io.tensors.dumps import Stored

_SAMPLED_SITES = 400
_LEAST_OVERLAP = 0.75  # So that some missing sites do not hide a layout.


@dataclass(frozen=True)
class Layout:
    """Their coordinates are ours * scale + offset, with the columns in another order."""

    axes: str = AXIS_NAMES  # The axis in each of their columns.
    batch: str = "first"  # Or last, or none.
    scale: tuple[float, ...] | str = (1,)  # Or "stride".
    offset: tuple[int, ...] = (0,)
    channels: str | None = None  # Of a dense array: first or last.

    def columns(self, coords: Array) -> Array:
        """In our order."""
        if self.batch != "first":
            coords = np.pad(coords, ((0, 0), (0, 1 if self.batch == "none" else 0)))
            coords = np.roll(coords, 1, axis=1)
        ours = AXIS_NAMES[: coords.shape[1] - 1]
        if len(theirs := [axis for axis in self.axes if axis in ours]) != coords.shape[1] - 1:
            return coords
        return coords[:, [0, *(1 + theirs.index(axis) for axis in ours)]]

    def convert(self, coords: Array) -> Array | None:
        """None where that does not give whole numbers."""
        assert not isinstance(self.scale, str)
        moved = self.columns(coords)
        if self.scale == (1,) and not any(self.offset):
            return moved
        exact = moved - np.array(self.offset, np.float64)
        exact[:, 1:] /= self.scale
        whole: Array = np.rint(exact)
        if (np.abs(exact - whole) > 1e-6).any() or (np.abs(whole) > INT32_MAX).any():
            return None
        return whole.astype(np.int32)


def declared_rows(stored: Stored, layout: Layout, other: Rows | None) -> Rows:
    """A file's tensor as rows, in our layout as far as the user has declared theirs."""
    if stored.coords is None:
        rows = _dense_rows(stored.values, layout.channels, other)
        grid = rows.grid and tuple(Layout(layout.axes).columns(np.array([rows.grid]))[0])
        return Rows(Layout(layout.axes).columns(rows.coords), rows.values, grid=grid)
    axes = stored.coords.shape[1] - (layout.batch != "none")
    stride = None
    if stored.stride is not None and stored.stride.shape in ((1,), (axes,)):
        stride = tuple(np.broadcast_to(stored.stride, axes).tolist())
    if layout.scale == "stride":
        if (known := (other and other.stride) or stride) is None:
            raise SpcliError(
                f"{option('their_scale', 'stride')} needs a stride, which neither side states",
                "Give the scale as a number.",
            )
        layout = replace(layout, scale=known)
    scale = option("their_scale", _scale_text(layout))
    if len(layout.scale) not in (1, axes):
        raise SpcliError(f"{scale} has {len(layout.scale)} numbers, for {axes} axes")
    if (coords := layout.convert(stored.coords)) is None:
        raise SpcliError(f"the coordinates are not multiples of {scale}")
    return Rows(coords, stored.values, stride)


def _dense_rows(array: Array, channels: str | None, other: Rows | None) -> Rows:
    """[batch, channels, x, y[, z]], or channels last. Beside a sparse tensor, batch is optional."""
    if other is None:
        if array.ndim < 3:  # A table, whose rows are its sites.
            array = np.atleast_1d(array)
            array, channels = (array[:, None] if array.ndim == 1 else array)[None], "last"
        array = array if channels == "last" else np.moveaxis(array, 1, -1)
        coords = np.argwhere(np.ones(array.shape[:-1], bool)).astype(np.int32)
        return Rows(coords, array.reshape(len(coords), array.shape[-1]))
    columns = other.coords.shape[1]
    if array.ndim not in (columns, columns + 1):
        raise SpcliError(
            f"this array of {list(array.shape)} has no coords, and is not a dense grid of "
            f"{columns - 1} axes either",
            "Rows are matched by coordinate. Save NAME/coords too, or pass FEATURES:COORDS.",
        )
    array = array if array.ndim > columns else array[None]
    if channels is None:
        if array.shape[1] == array.shape[-1] == other.channels:
            raise SpcliError(
                f"the {other.channels} channels of {list(array.shape)} could come first or last",
                f"Pass {option('their_channels', 'first')}, or last.",
            )
        channels = "last" if array.shape[-1] == other.channels else "first"
    array = array if channels == "last" else np.moveaxis(array, 1, -1)
    present = (array != 0).any(axis=-1)
    return Rows(np.argwhere(present).astype(np.int32), array[present], grid=array.shape[:-1])


def detect_layout(ours: Rows, theirs: Rows, likely: Layout) -> Layout:
    """The layout under which their sites are ours. `likely` is that of the tensor before."""
    if len(ours) == 0 or len(theirs) == 0:
        return Layout(batch="none" if theirs.coords.shape[1] < ours.coords.shape[1] else "first")
    sample = theirs.take(np.arange(0, len(theirs), 1 + len(theirs) // _SAMPLED_SITES))
    best, best_overlap, best_error = Layout(), 0.0, np.inf
    for layout in _candidates(ours, theirs, likely):
        if (coords := layout.convert(sample.coords)) is None:
            continue
        rows = ours.find(coords)
        found = rows >= 0
        # Few sites fit anywhere among many, so a shift must bring about as many as there are.
        share = min(1, len(ours) / len(theirs)) if len(theirs) > len(ours) else 1
        overlap = min(1.0, found.mean() / share)
        if any(layout.offset) or layout.scale not in ((1,), ours.stride):
            similar_counts = 2 * min(len(ours), len(theirs)) > max(len(ours), len(theirs))
            overlap = overlap if similar_counts else 0.0
        if overlap < max(_LEAST_OVERLAP, best_overlap - 0.1) and layout != Layout():
            continue
        error = _typical_error(ours.values[rows[found]], sample.values[found])
        # Where the sites fit in several ways, as a full grid's do, only the values can tell.
        if overlap > best_overlap + 0.1 or (overlap > best_overlap and best_overlap == 0):
            better = True
        else:
            better = error < best_error / 10 or (
                overlap == 1 > best_overlap and error <= best_error
            )
        if better:
            best, best_overlap, best_error = layout, overlap, error
        if best_overlap >= _LEAST_OVERLAP and best_error < 0.01:
            break
    return best


def _typical_error(ours: Array, theirs: Array) -> float:
    """Relative to the values' spread, and blind to a lost bias."""
    if ours.size == 0 or ours.shape != theirs.shape:
        return np.inf
    with np.errstate(all="ignore"):
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        if len(ours) > 2:
            ours, theirs = (side - np.median(side, axis=0) for side in (ours, theirs))
        error = np.median(np.nan_to_num(np.abs(ours - theirs)).mean(axis=1))
        return float(error and error / np.nan_to_num(np.abs(ours)).mean())


def _candidates(ours: Rows, theirs: Rows, likely: Layout) -> Iterator[Layout]:
    """The layouts to try, from the simplest on."""
    columns = ours.coords.shape[1]
    batches = {0: ("first", "last"), 1: ("none",)}.get(columns - theirs.coords.shape[1], ())
    names = AXIS_NAMES[: columns - 1] if columns <= 4 else ""
    orders = ["".join(order) + AXIS_NAMES[len(names) :] for order in itertools.permutations(names)]
    orders.insert(1, orders[-1])  # Reversed is by far the commonest.
    plain = [Layout(axes, batch) for batch in batches for axes in dict.fromkeys(orders)]
    plain.sort(key=lambda layout: (layout.axes, layout.batch) != (likely.axes, likely.batch))
    yield from plain
    low, high = ours.coords.min(axis=0).astype(np.int64), ours.coords.max(axis=0).astype(np.int64)
    ends = np.stack([theirs.coords.min(axis=0), theirs.coords.max(axis=0)]).astype(np.int64)
    scaled = []
    for layout in plain:
        their_low, their_high = layout.columns(ends)
        spans, their_spans = (high - low)[1:], (their_high - their_low)[1:]
        with np.errstate(all="ignore"):
            ratio = their_spans / spans
            ratio = np.where(ratio >= 1, np.rint(ratio), 1 / np.rint(1 / ratio))
        usable = np.isfinite(ratio) & (ratio > 0)
        ratio[~usable] = ratio[usable].max(initial=1)
        stride = ours.stride or (1,)
        for scale in dict.fromkeys([(1,), stride, tuple(ratio.tolist())]):
            if scale == (1,) or set(scale) != {1}:
                factors = np.array([1, *np.broadcast_to(scale, columns - 1)])
                scaled.append(
                    (layout, scale, their_low - low * factors, their_high - high * factors)
                )
    yield from (replace(layout, scale=scale) for layout, scale, *_ in scaled if scale != (1,))
    for layout, scale, *offsets in scaled:
        for offset in dict.fromkeys(tuple(map(int, offset)) for offset in offsets):
            if any(offset):
                yield replace(layout, scale=scale, offset=offset)


def _scale_text(layout: Layout) -> str:
    return ",".join(f"{factor:g}" for factor in layout.scale)


def layout_causes(layout: Layout, coords: Array) -> Causes:
    """Each part of the layout that changes these coordinates."""
    causes, plain = {}, Layout(batch=layout.batch).columns(coords)
    if not np.array_equal(plain, coords):
        where = "is last" if layout.batch == "last" else "is missing"
        causes["batch_column"] = (
            f"B's batch column {where}: pass {option('their_batch', layout.batch)}."
        )
    if not np.array_equal(layout.columns(coords), plain):
        axes = "".join(axis for axis in layout.axes if axis in AXIS_NAMES[: plain.shape[1] - 1])
        causes["axis_order"] = f"B's axes are {', '.join(axes)}: pass {option('their_axes', axes)}."
    if layout.scale != (1,):
        scale = _scale_text(layout)
        causes["coordinate_scale"] = (
            f"B's coordinates are {scale} times as large: pass {option('their_scale', scale)}, "
            f"or {option('their_scale', 'stride')} if they count input voxels."
        )
    if any(layout.offset):
        causes["coordinate_offset"] = (
            f"B's coordinates are shifted by {list(layout.offset)}, the batch first: "
            "give both the same origin and padding."
        )
    return causes
