"""Recognizing layers that a model spells out as several calls.

Indexing, reshaping and summing can build a `bev` or an `add` in too many ways to list. So each
layer that could give the result is run, and the first that gives the model's values is taken.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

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
    "scatter_reduce", "sparse_coo_tensor", "coalesce", "values", "to_dense", "merge_rows",
    "dropout", "dropout1d", "dropout2d", "dropout3d",
}  # fmt: skip

Chain = list[Proposal]


def is_close(theirs: Array, ours: Array, tolerance: float) -> bool:
    """`tolerance` is a share of the largest value."""
    allowed = tolerance * np.abs(ours).max(initial=0)
    return theirs.shape == ours.shape and bool((np.abs(theirs - ours) <= allowed).all())


def same_rows(theirs: Rows, ours: Rows, tolerance: float) -> bool:
    """Whether the model's rows, in any order, are these sorted ones."""
    if theirs.coords.shape != ours.coords.shape:
        return False
    rows = theirs.take(site_order(theirs.coords))
    same_sites = np.array_equal(rows.coords, ours.coords)
    return same_sites and is_close(rows.values, ours.values, tolerance)


class _Result(NamedTuple):
    layers: list[DraftLayer]
    spec: TensorSpec
    rows: Rows


@dataclass(frozen=True)
class Search:
    """The search for layers that give what the pending calls gave."""

    recording: Recording
    pending: Pending
    values: Array  # What the model computed: rows or an image.
    coords: Array | None  # The rows' sites, if a sparse tensor states them.
    tolerance: float

    def add_layers(self) -> tuple[str, Array | None] | None:
        """Returns the name of the result and its rows' sites, or None if no layers give it."""
        names = [source.name for source in self.pending.sources]
        latest = max(names, key=list(self.recording.specs).index)
        for start in self._starts(names):
            if (begun := self._run(start, latest)) is None:
                continue
            for ending in self._endings(begun):
                result = self._run(start + ending, latest) if ending else begun
                if result is not None and (rows := self._as_rows(result)) is not None:
                    name = self.recording.append(result.layers, rows) if result.layers else latest
                    return name, None if is_image(self.values) else rows.coords
        return None

    def _run(self, chain: Chain, source: str) -> _Result | None:
        """`source` is the result of an empty chain, and the default input of any other."""
        if not chain:
            return _Result([], self.recording.specs[source], self.recording.tensors[source])
        first = replace(chain[0], sources=chain[0].sources or [source])
        layers = self.recording.bind([first, *chain[1:]], self.pending.module)
        if layers is None or (rows := self.recording.compute(layers)) is None:
            return None
        return _Result(layers, layers[-1].node.output, rows)

    def _starts(self, names: list[str]) -> Iterator[Chain]:
        """The ways to make one tensor of these sources."""
        strides = [self.recording.specs[name].stride for name in names]
        if len(names) > 1 and len(set(map(len, strides))) == 1:
            rescales: Chain = []
            addends: list[str | int] = []
            for name, factor in zip(names, strides // np.min(strides, axis=0), strict=True):
                if factor.max() > 1:
                    rescales.append(_rescale(factor, name))
                addends.append(len(rescales) - 1 if factor.max() > 1 else name)
            yield [*rescales, Proposal({"op": "add"}, addends)]
        if len(names) == 2:
            yield [Proposal({"op": "multiply"}, names)]
        yield []

    def _endings(self, start: _Result) -> Iterator[Chain]:
        """The chains that would give the observed number of channels, and perhaps the sites."""
        (rows, wanted), channels = self.values.shape[:2], start.spec.channels
        if wanted == channels:
            yield []
            if self.coords is not None and rows and self.coords.shape == start.rows.coords.shape:
                reach = np.maximum(np.abs(start.rows.coords[:, 1:]).max(axis=0), 1)
                yield [_rescale(np.maximum(np.abs(self.coords[:, 1:]).max(axis=0) // reach, 1))]
            if rows == len(np.unique(start.rows.coords[:, 0])):
                for reduce in self._reductions("mean", "max"):
                    yield [Proposal({"op": "global_pool", "reduce": reduce})]
        elif 0 < wanted < channels:
            if (first := _first_channel(self.values, start.rows.values)) is not None:
                yield [Proposal({"op": "slice_channels", "start": first, "stop": first + wanted})]
            if channels % wanted == 0:
                yield [Proposal({"op": "sum_channels", "group": channels // wanted})]
        if start.spec.axes == 3 and self.values.ndim != 5:
            yield from self._views_from_above(start)

    def _reductions(self, *choices: str) -> list[str]:
        """The choices, first those that the model called: all agree where no two sites merge."""
        called = {call for call, _ in self.pending.calls}
        was_called = {"max": called & _MAXIMA, "mean": called & _MEANS}
        return sorted(choices, key=lambda reduce: not was_called.get(reduce))

    def _views_from_above(self, start: _Result) -> Iterator[Chain]:
        """`bev` drops z. If the model drops another axis, that one is moved to z's place first."""
        axes, values, shape = self.recording.axes, self.values, start.spec.shape
        for dropped in (2, 0, 1):
            kept = axes.sizes([axis for axis in np.argsort(axes.positions(3)) if axis != dropped])
            columns = [0, *(1 + axis for axis in kept)]
            if is_image(values):
                sizes = shape and tuple(shape[axis] for axis in kept)
                fits = axes.sizes(values.shape[2:]) == sizes
            else:
                fits = len(unique_rows(start.rows.coords[:, columns])[0]) == len(values)
            reductions = self._reductions("sum", "mean", "max")
            if values.shape[1] != start.spec.channels:
                stacks = shape and values.shape[1] == start.spec.channels * shape[dropped]
                reductions = ["stack"] if stacks else []
            turn = Proposal({"op": "rearrange", "order": [*columns, 1 + dropped]})
            for reduce in reductions if fits else ():
                bev = Proposal({"op": "bev", "reduce": reduce})
                yield [bev] if dropped == 2 else [turn, bev]

    def _as_rows(self, result: _Result) -> Rows | None:
        """The observed values with their sites, if they are the result's."""
        values, ours = self.values, result.rows
        if is_image(values):
            cells = self.recording.axes.cells(values)
            if cells.shape[1:-1] != result.spec.shape or (ours.coords >= cells.shape[:-1]).any():
                return None
            present = cells[tuple(ours.coords.T)]
            is_zero_elsewhere = np.count_nonzero(values) == np.count_nonzero(present)
            equal = is_zero_elsewhere and is_close(present, ours.values, self.tolerance)
            return Rows(ours.coords, present) if equal else None
        if values.shape != ours.values.shape:
            return None
        placed = (Rows(coords, values) for coords in self._row_orders(ours))
        return next((rows for rows in placed if same_rows(rows, ours, self.tolerance)), None)

    def _row_orders(self, ours: Rows) -> Iterator[Array]:
        """The sites that the observed rows may have."""
        if self.coords is not None:
            yield self.coords
            return
        yield from (source.coords for source in self.pending.sources if source.coords is not None)
        in_model_order = 1 + np.argsort(self.recording.axes.positions(ours.coords.shape[1] - 1))
        yield ours.coords[site_order(ours.coords[:, [0, *in_model_order]])]
        # A hash table's order can be inferred only from the values.
        yield ours.coords[np.lexsort(ours.values.T)[np.argsort(np.lexsort(self.values.T))]]


def _rescale(factor: Array, *source: str) -> Proposal:
    return Proposal({"op": "rescale", "factor": factor.astype(int).tolist()}, source)


def _first_channel(observed: Array, features: Array) -> int | None:
    """Where the observed channels start among these, if only one place has their sums."""
    others = tuple(axis for axis in range(observed.ndim) if axis != 1)
    wanted = np.abs(observed).sum(axis=others, dtype=np.float64)
    windows = sliding_window_view(np.abs(features).sum(axis=0, dtype=np.float64), len(wanted))
    starts = np.flatnonzero(np.isclose(windows, wanted, rtol=1e-9, atol=0).all(axis=1))
    return int(starts[0]) if len(starts) == 1 else None
