"""Recognizing layers that a model spells out as several calls.

Indexing, reshaping and summing can build a `bev` or an `add` in too many ways to list. So each
layer that could give the result is run, and the first that gives the model's values is taken.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spcli.compat.capture.recording import DraftLayer, Pending, Proposal, Recording, is_image
from spcli.data.geometry import TensorSpec
from spcli.data.rows import Rows
from spcli.data.tensor import Array, site_order, unique_rows

_MAXIMA = {"max", "amax"}
_MEANS = {"mean", "div", "truediv", "itruediv"}
# A call whose effect one input can hide, such as a threshold, must not be listed here.
MOVES = _MAXIMA | _MEANS | {
    "get", "getitem", "setitem", "copy", "index_select", "gather", "narrow", "select", "unbind",
    "chunk", "split", "split_with_sizes", "tensor_split", "cat", "concat", "concatenate", "stack",
    "view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute",
    "transpose", "t", "movedim", "expand", "expand_as", "repeat", "repeat_interleave",
    "add", "iadd", "radd", "mul", "imul", "rmul", "multiply", "sum",
    "index_add", "index_put", "index_copy", "index_reduce", "scatter", "scatter_add",
    "scatter_reduce", "sparse_coo_tensor", "coalesce", "values", "to_dense",
    "dropout", "dropout1d", "dropout2d", "dropout3d",
}  # fmt: skip

Chain = list[Proposal]


@dataclass(frozen=True)
class Observed:
    """What the model computed: rows or an image."""

    values: Array
    coords: Array | None  # None  # | The rows' sites, if a sparse tensor states them.
    tolerance: float  # As a share of the largest value.

    @property
    def channels(self) -> int:
        return int(self.values.shape[1])

    def equals(self, coords: Array, result: Rows) -> bool:
        """Whether the observed rows, placed at `coords`, are this sorted result."""
        if coords.shape != result.coords.shape:
            return False
        rows = Rows(coords, self.values).take(site_order(coords))
        return np.array_equal(rows.coords, result.coords) and self.close(rows.values, result.values)

    def close(self, theirs: Array, ours: Array) -> bool:
        allowed = self.tolerance * np.abs(ours).max(initial=0)
        return theirs.shape == ours.shape and bool((np.abs(theirs - ours) <= allowed).all())


def recognize(
    recording: Recording, pending: Pending, observed: Observed
) -> tuple[str, Array | None] | None:
    """Add the layers that give these values. Returns the result's name, and its rows' sites."""
    for start, source in _starts(recording, pending):
        if (begun := _run(recording, pending, start, source)) is None:
            continue
        for ending in _endings(recording, pending, observed, begun):
            if ending and not start:
                ending[0] = Proposal(ending[0].settings, [source])
            result = _run(recording, pending, start + ending, source) if ending else begun
            if result is None or (rows := _as_rows(recording, pending, observed, result)) is None:
                continue
            name = recording.append(result.layers, rows) if result.layers else source
            return name, None if is_image(observed.values) else rows.coords
    return None


@dataclass(frozen=True)
class _Result:
    layers: list[DraftLayer]
    spec: TensorSpec
    rows: Rows


def _run(recording: Recording, pending: Pending, chain: Chain, source: str) -> _Result | None:
    if not chain:
        return _Result([], recording.specs[source], recording.tensors[source])
    layers = recording.bind(chain, pending.module)
    if layers is None or (tensor := recording.compute(layers)) is None:
        return None
    return _Result(layers, layers[-1].node.output, tensor)


def _starts(recording: Recording, pending: Pending) -> Iterator[tuple[Chain, str]]:
    """The ways to make one tensor of the sources. An empty chain stands for the named source."""
    names = [source.name for source in pending.sources]
    latest = max(names, key=list(recording.specs).index)
    strides = [recording.specs[name].stride for name in names]
    if len(names) > 1 and len(set(map(len, strides))) == 1:
        rescales: Chain = []
        addends: list[str | int] = []
        for name, factor in zip(names, np.array(strides) // np.min(strides, axis=0), strict=True):
            if factor.max() > 1:
                rescales.append(_rescale(factor, name))
            addends.append(len(rescales) - 1 if factor.max() > 1 else name)
        yield [*rescales, Proposal({"op": "add"}, addends)], latest
    if len(names) == 2:
        yield [Proposal({"op": "multiply"}, names)], latest
    yield [], latest


def _rescale(factor: Array, *source: str) -> Proposal:
    return Proposal({"op": "rescale", "factor": factor.astype(int).tolist()}, source)


def _endings(
    recording: Recording, pending: Pending, observed: Observed, start: _Result
) -> Iterator[Chain]:
    """The chains that would give the observed number of channels, and perhaps the sites."""
    channels, rows = start.spec.channels, len(observed.values)
    if observed.channels == channels:
        yield []
        if (
            observed.coords is not None
            and rows
            and observed.coords.shape == start.rows.coords.shape
        ):
            reach = np.abs(start.rows.coords[:, 1:]).max(axis=0)
            observed_reach = np.abs(observed.coords[:, 1:]).max(axis=0)
            yield [_rescale(np.maximum(observed_reach // np.maximum(reach, 1), 1))]
        if rows == len(np.unique(start.rows.coords[:, 0])):
            for reduce in _reductions(pending, "mean", "max"):
                yield [Proposal({"op": "global_pool", "reduce": reduce})]
    elif 0 < observed.channels < channels:
        if (first := _first_channel(observed, start.rows.values)) is not None:
            stop = first + observed.channels
            yield [Proposal({"op": "slice_channels", "start": first, "stop": stop})]
        if channels % observed.channels == 0:
            yield [Proposal({"op": "sum_channels", "group": channels // observed.channels})]
    if start.spec.axes == 3 and observed.values.ndim != 5:
        yield from _views_from_above(recording, pending, observed, start)


def _reductions(pending: Pending, *choices: str) -> list[str]:
    """The choices, first those that the model called: all agree where no two sites merge."""
    called = {call for call, _ in pending.calls}
    was_called = {"max": called & _MAXIMA, "mean": called & _MEANS}
    return sorted(choices, key=lambda reduce: not was_called.get(reduce))


def _first_channel(observed: Observed, features: Array) -> int | None:
    """Where the observed channels start among these, if only one place has their sums."""
    others = tuple(axis for axis in range(observed.values.ndim) if axis != 1)
    wanted = np.abs(observed.values).sum(axis=others, dtype=np.float64)
    windows = sliding_window_view(np.abs(features).sum(axis=0, dtype=np.float64), len(wanted))
    starts = np.flatnonzero(np.isclose(windows, wanted, rtol=1e-9, atol=0).all(axis=1))
    return int(starts[0]) if len(starts) == 1 else None


def _views_from_above(
    recording: Recording, pending: Pending, observed: Observed, start: _Result
) -> Iterator[Chain]:
    """`bev` drops z. If the model drops another axis, that one is moved to z's place first."""
    in_model_order = np.argsort(recording.axes.positions(3)).tolist()
    shape, channels = start.spec.shape, start.spec.channels
    for dropped in (2, 0, 1):
        kept = recording.axes.sizes([axis for axis in in_model_order if axis != dropped])
        if is_image(observed.values):
            image_shape = recording.axes.sizes(observed.values.shape[2:])
            fits = shape is not None and image_shape == tuple(shape[axis] for axis in kept)
        else:
            columns = unique_rows(start.rows.coords[:, [0, *(1 + axis for axis in kept)]])[0]
            fits = len(columns) == len(observed.values)
        reductions = _reductions(pending, "sum", "mean", "max")
        if observed.channels != channels:
            stacks = shape is not None and observed.channels == channels * shape[dropped]
            reductions = ["stack"] if stacks else []
        turn = Proposal({"op": "rearrange", "order": [0, *(1 + axis for axis in (*kept, dropped))]})
        for reduce in reductions if fits else ():
            bev = Proposal({"op": "bev", "reduce": reduce})
            yield [bev] if dropped == 2 else [turn, bev]


def _as_rows(
    recording: Recording, pending: Pending, observed: Observed, result: _Result
) -> Rows | None:
    """The observed values with their sites, if they are the result's."""
    values, ours = observed.values, result.rows
    if is_image(values):
        cells = recording.axes.cells(values)
        if cells.shape[1:-1] != result.spec.shape or (ours.coords >= cells.shape[:-1]).any():
            return None
        present = cells[tuple(ours.coords.T)]
        is_zero_elsewhere = np.count_nonzero(values) == np.count_nonzero(present)
        equal = is_zero_elsewhere and observed.close(present, ours.values)
        return Rows(ours.coords, present) if equal else None
    if values.shape != ours.values.shape:
        return None
    orders = _row_orders(recording, pending, observed, result)
    return next((Rows(coords, values) for coords in orders if observed.equals(coords, ours)), None)


def _row_orders(
    recording: Recording, pending: Pending, observed: Observed, result: _Result
) -> Iterator[Array]:
    """The sites that the observed rows may have."""
    if observed.coords is not None:
        yield observed.coords
        return
    yield from (source.coords for source in pending.sources if source.coords is not None)
    in_model_order = 1 + np.argsort(recording.axes.positions(result.spec.axes))
    yield result.rows.coords[site_order(result.rows.coords[:, [0, *in_model_order]])]
    # A hash table's order can be inferred only from the values.
    theirs, ours = np.lexsort(observed.values.T), np.lexsort(result.rows.values.T)
    yield result.rows.coords[ours[np.argsort(theirs)]]
