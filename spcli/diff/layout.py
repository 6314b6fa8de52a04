"""The other side's coordinate layout: as the user declares it, and as it is detected."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict

import numpy as np

from spcli.data.precision import NAMED_PRECISIONS, Precision, coarsest
from spcli.data.rows import Rows
from spcli.data.tensor import AXIS_NAMES, GRID_AXES, INT32_MAX, Array
from spcli.diff.report import Causes
from spcli.errors import SpcliError, located, option, suggest
from spcli.io.matrix import parse_numbers
from spcli.io.tensors.dumps import Entry

Scale = str | float | Sequence[float]

_SAMPLED_SITES = 400
LEAST_OVERLAP = 0.75  # So that some missing sites do not hide a layout.


@dataclass(frozen=True)
class Layout:
    """Side B's coordinates are A's * scale + offset, with the columns in another order."""

    axes: str = AXIS_NAMES  # The axis in each of their columns. Without a t, that comes last.
    batch: str = "first"  # Or last, or none.
    scale: tuple[float, ...] | str = (1,)  # Or "stride".
    offset: tuple[int, ...] = (0,)
    channels: str | None = None  # Of a dense array: first or last.

    def columns(self, coords: Array) -> Array:
        """The columns in our order: batch, x, y, z."""
        if self.batch != "first":
            coords = np.pad(coords, ((0, 0), (0, 1 if self.batch == "none" else 0)))
            coords = np.roll(coords, 1, axis=1)
        if len(theirs := self.order(coords.shape[1] - 1)) != coords.shape[1] - 1:
            return coords
        return coords[:, [0, *(1 + theirs.index(axis) for axis in GRID_AXES[: len(theirs)])]]

    def order(self, axes: int) -> str:
        """Their axes, for a tensor that has this many."""
        return "".join(axis for axis in dict.fromkeys(self.axes + "t") if axis in GRID_AXES[:axes])

    def convert(self, coords: Array) -> Array | None:
        """Their coordinates as ours, or None if those are not whole numbers."""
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


class TheirKeywords(TypedDict, total=False):
    """The arguments of `declare`."""

    their_precision: str | None
    their_axes: str
    their_batch: str
    their_scale: Scale
    their_channels: str | None
    map: Mapping[str, str] | None


@dataclass(frozen=True)
class Declared:
    """What the --their options and --map state about side B."""

    layout: Layout = field(default_factory=Layout)
    precision: Precision | None = None
    names: Mapping[str, str] = field(default_factory=dict)  # From theirs to ours.

    def override_notes(self, entry: Entry) -> list[str]:
        """For a difference that comes from declaring a finer precision than the file states."""
        stored = entry.precision
        if self.precision is None or coarsest(self.precision, stored) is self.precision:
            return []
        declared = option("their_precision", str(self.precision))
        return [f"B states that it is {stored}, and {declared} overrides that: remove it."]


def declare(
    their_precision: str | None = None,
    their_axes: str = "xyz",
    their_batch: str = "first",
    their_scale: Scale = 1,
    their_channels: str | None = None,
    map: Mapping[str, str] | None = None,
) -> Declared:
    for name, value, choices in (
        ("their_precision", their_precision, list(NAMED_PRECISIONS)),
        ("their_batch", their_batch, ["first", "last", "none"]),
        ("their_channels", their_channels, ["first", "last"]),
    ):
        if value is not None and value not in choices:
            raise SpcliError(
                f"{option(name, value)} is not a choice", suggest(value, choices, "choices")
            )
    axes, scale = _parse_axes(their_axes), _parse_scale(their_scale)
    layout = Layout(axes, their_batch, scale, channels=their_channels)
    return Declared(layout, Precision(their_precision) if their_precision else None, map or {})


def _parse_axes(stated: str) -> str:
    axes = stated.lower().replace(",", "")
    if len(axes) < 2 or sorted(axes) != sorted(GRID_AXES[: len(axes)]):
        raise SpcliError(f"{option('their_axes', stated)} is not an order such as zyx, yx or txyz")
    return _completed(axes)


def _completed(axes: str) -> str:
    """The one spelling of an order of axes, so that equal layouts compare as equal."""
    return (axes + AXIS_NAMES[len(axes) :]).removesuffix("t")


def _parse_scale(stated: Scale) -> tuple[float, ...] | str:
    if stated == "stride":
        return "stride"
    with located(option("their_scale", stated)):
        numbers = parse_numbers(stated) if isinstance(stated, str) else np.ravel(stated)
        factors = tuple(map(float, numbers))
        if not factors or not all(0 < factor < 2**31 for factor in factors):
            raise SpcliError("give a positive number, one for each axis, or 'stride'")
    return factors


def declared_rows(entry: Entry, layout: Layout, other: Rows | None) -> Rows:
    """Read a tensor, and undo its declared layout. `other` is what it will be compared with."""
    stored = entry.read_values() if entry.is_dense else entry.read()
    with located(entry):
        if isinstance(stored, Rows):
            return _sparse_rows(stored, layout, other)
        rows, reorder = _dense_rows(stored, layout.channels, other), Layout(layout.axes).columns
    shape = rows.dense_shape and tuple(reorder(np.array([rows.dense_shape]))[0])
    return Rows(reorder(rows.coords), rows.values, dense_shape=shape)


def _sparse_rows(stored: Rows, layout: Layout, other: Rows | None) -> Rows:
    axes = stored.coords.shape[1] - (layout.batch != "none")
    stride = None
    if stored.stride is not None and len(stored.stride) in (1, axes):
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
        raise SpcliError(f"the coordinates are not multiples of {scale}", "Correct or remove it.")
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
    return Rows(np.argwhere(present).astype(np.int32), array[present], dense_shape=array.shape[:-1])


def detect_layout(ours: Rows, theirs: Rows, likely: Layout) -> Layout:
    """The layout under which their sites are ours. `likely` is the previous tensor's."""
    if len(ours) == 0 or len(theirs) == 0:
        return Layout(batch="none" if theirs.coords.shape[1] < ours.coords.shape[1] else "first")
    sample = theirs.take(np.arange(0, len(theirs), 1 + len(theirs) // _SAMPLED_SITES))
    best, best_overlap, best_error = Layout(), 0.0, np.inf
    for layout in _candidates(ours, theirs, likely):
        if (coords := layout.convert(sample.coords)) is None:
            continue
        rows = ours.find(coords)
        found = rows >= 0
        overlap = min(1.0, found.mean() / min(1, len(ours) / len(theirs)))
        # A few sites fit anywhere among many, so a shift or a scale needs similar site counts.
        if any(layout.offset) or layout.scale not in ((1,), ours.stride):
            similar_counts = 2 * min(len(ours), len(theirs)) > max(len(ours), len(theirs))
            overlap = overlap if similar_counts else 0.0
        if overlap < max(LEAST_OVERLAP, best_overlap - 0.1) and layout != Layout():
            continue
        error = _typical_error(ours.values[rows[found]], sample.values[found])
        # Where the sites fit in several ways, as a full grid's do, only the values can tell.
        more_sites = overlap > best_overlap + 0.1 or overlap > best_overlap == 0
        all_sites = overlap == 1 > best_overlap and error <= best_error
        if more_sites or all_sites or error < best_error / 10:
            best, best_overlap, best_error = layout, overlap, error
        if best_overlap >= LEAST_OVERLAP and best_error < 0.01:
            break
    return best


def _typical_error(ours: Array, theirs: Array) -> float:
    """The median error over the values' spread, ignoring a constant offset per channel."""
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
    names = GRID_AXES[: columns - 1] if columns <= 5 else ""
    orders = [_completed("".join(order)) for order in itertools.permutations(names)]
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
                offsets = their_low - low * factors, their_high - high * factors
                scaled.append((layout, scale, offsets))
    yield from (replace(layout, scale=scale) for layout, scale, _ in scaled if scale != (1,))
    for layout, scale, offsets in scaled:
        for offset in dict.fromkeys(tuple(map(int, offset)) for offset in offsets):
            if any(offset):
                yield replace(layout, scale=scale, offset=offset)


def _scale_text(layout: Layout) -> str:
    scale = layout.scale
    return scale if isinstance(scale, str) else ",".join(f"{factor:g}" for factor in scale)


def layout_causes(found: Layout, coords: Array, declared: Layout) -> Causes:
    """A cause for each part of the detected layout that differs from the declared one."""

    def differs(part: str) -> bool:
        layout = replace(found, **{part: getattr(declared, part)})
        return not np.array_equal(layout.columns(coords), found.columns(coords))

    def advice(part: str, value: str, stated: str) -> str:
        needed, passed = option(f"their_{part}", value), option(f"their_{part}", stated)
        if getattr(declared, part) == getattr(Layout(), part):
            return f": pass {needed}"
        is_default = getattr(found, part) == getattr(Layout(), part)
        return f", so {passed} is wrong: " + ("remove it" if is_default else f"make it {needed}")

    causes = {}
    if differs("batch"):
        where = "missing" if found.batch == "none" else found.batch
        fix = advice("batch", found.batch, declared.batch)
        causes["batch_column"] = f"B's batch column is {where}{fix}."
    if differs("axes"):
        count = found.columns(coords).shape[1] - 1
        axes, stated = found.order(count), declared.order(count)
        causes["axis_order"] = f"B's axes are {', '.join(axes)}{advice('axes', axes, stated)}."
    if found.scale != declared.scale and len({*found.scale, *declared.scale}) > 1:
        scale = _scale_text(found)
        fix = advice("scale", scale, _scale_text(declared))
        if declared.scale == (1,):
            fix += f", or {option('their_scale', 'stride')} if they count input voxels"
        causes["coordinate_scale"] = f"B's coordinates are {scale} times as large{fix}."
    if any(found.offset):
        causes["coordinate_offset"] = (
            f"B's coordinates are shifted by {list(found.offset)}, the batch first: "
            "give both the same origin and padding."
        )
    return causes
