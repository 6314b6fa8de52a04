"""The oracles' own window, and the cells that it covers. It shares no code with the engine."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from typing_extensions import Self

from spcli.data.tensor import Array, Shape

_CELLS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Window:
    """The arguments of one of torch's dense layers."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool = False
    listed: tuple[Shape, ...] | None = None  # The kernel's cells that are used, if not all are.

    @classmethod
    def of(cls, layer: Any, axes: int, transposed: bool) -> Self:
        """The window of a layer. Without a padding, the kernel is centred."""
        stride, dilation = (np.broadcast_to(each, axes) for each in (layer.stride, layer.dilation))
        listed = None
        if np.ndim(layer.kernel) == 2:  # The kernel is the box around the offsets and the origin.
            low, high = np.min(layer.kernel, 0, initial=0), np.max(layer.kernel, 0, initial=0)
            kernel, listed = high - low + 1, tuple(map(tuple, (layer.kernel - low).tolist()))
            padding = np.broadcast_to(layer.padding or 0, axes) - low * dilation
        else:
            kernel = np.broadcast_to(layer.kernel, axes)
            centred = (kernel - 1) // 2 * dilation
            padding = np.broadcast_to(centred if layer.padding is None else layer.padding, axes)
        sizes = (tuple(each.tolist()) for each in (kernel, stride, padding, dilation))
        return replace(cls(*sizes), transposed=transposed, listed=listed)  # type: ignore[arg-type]

    @property
    def span(self) -> Array:
        """The distance from the first kernel offset to the last."""
        return np.asarray((np.array(self.kernel) - 1) * self.dilation)

    @cached_property
    def shifts(self) -> Array:
        """[volume, axes], in the weight's order: a fine cell is a coarse one * stride + shift."""
        cells = np.array(self.listed or [*np.ndindex(self.kernel)])
        return np.asarray(cells * self.dilation - self.padding)

    @property
    def volume(self) -> int:
        return len(self.shifts)

    def reached(self, inputs: Array) -> Array:
        """Every output site whose window holds one of these sites. Some may come twice."""
        found = [np.zeros((0, inputs.shape[1]), np.int64)]
        for part in np.array_split(inputs, 1 + len(inputs) * self.volume // _CELLS_AT_ONCE):
            columns = [np.broadcast_to(part[:, 0], (self.volume, len(part)))]
            exists = np.ones(columns[0].shape, bool)
            for cells, are_whole, offsets in self._across(part, upwards=self.transposed):
                columns.append(cells[offsets])
                exists &= are_whole[offsets]
            found.append(distinct_rows(np.stack([each[exists] for each in columns], axis=1))[0])
        return np.concatenate(found)

    def rows_read(self, inputs: Array, outputs: Array, at_once: int) -> Iterator[Array]:
        """For some outputs at a time, [volume, outputs]: the input's row in each cell, or -1."""
        if len(inputs) == 0:
            yield np.full((self.volume, len(outputs)), -1)
            return
        columns = np.ascontiguousarray(inputs.T, np.int64)
        low, spans = columns.min(axis=1), np.ptp(columns, axis=1) + 1
        steps = [math.prod(spans[column + 1 :].tolist()) for column in range(len(spans))]
        keys = np.array(steps, np.uint64).astype(np.int64) @ (columns - low[:, None])
        for part in np.array_split(outputs, 1 + len(outputs) // at_once):
            batch = part[:, 0] - low[0]
            key, exists = batch * steps[0], (batch >= 0) & (batch < spans[0])
            along = self._across(part, upwards=not self.transposed)
            for column, (cells, are_whole, offsets) in enumerate(along, 1):
                cells = cells - low[column]
                key = key + (cells * steps[column])[offsets]
                exists = exists & (are_whole & (cells >= 0) & (cells < spans[column]))[offsets]
            rows = np.searchsorted(keys[:-1], key)
            yield np.where(exists & (keys[rows] == key), rows, -1)

    def _across(self, sites: Array, upwards: bool) -> Iterator[tuple[Array, Array, Array]]:
        """The cells that the sites are joined to, from coarse to fine if `upwards`.

        For each axis: [distinct shifts, sites] of those cells, which of them fall on the grid, and
        each kernel offset's row in both.
        """
        for axis, stride in enumerate(self.stride):
            at = sites[:, 1 + axis].astype(np.int64)
            shifts, offsets = np.unique(self.shifts[:, axis], return_inverse=True)
            if upwards:
                cells = at * stride + shifts[:, None]
                yield cells, np.ones(cells.shape, bool), offsets
            else:
                cells, remainder = np.divmod(at - shifts[:, None], stride)
                yield cells, remainder == 0, offsets


def distinct_rows(rows: Array) -> tuple[Array, Array]:
    """The distinct rows in order, and where each row went."""
    rows = rows.astype(np.int64)
    if len(rows) == 0:
        return rows, np.zeros(0, np.intp)
    columns = np.ascontiguousarray(rows.T)
    spans = np.ptp(columns, axis=1) + 1
    if spans.prod(dtype=np.float64) >= 2**62:
        sites, inverse = np.unique(rows, axis=0, return_inverse=True)
        return sites, inverse.ravel()
    columns = columns - columns.min(axis=1, keepdims=True)
    keys = np.ravel_multi_index(tuple(columns), spans)  # Far quicker to sort.
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[first], inverse
