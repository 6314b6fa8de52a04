"""Dense windows over a sparse tensor. A sweep's grid does not fit in memory, so the output is cut
into bricks, and each occupied brick gets its own dense patch of the input, with a halo."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from spcli.data.tensor import Array
from spcli.reference.values import Window, distinct_rows

_EDGE = {2: 4, 3: 2}  # By the number of axes. Surfaces leave larger bricks mostly empty.
_VALUES_AT_ONCE = 1 << 22

# From patches [bricks, channels, x, y[, z]] to the output that starts at each patch's corner.
DenseLayer = Callable[[torch.Tensor], torch.Tensor]


class Bricks:
    def __init__(self, source: Array, window: Window) -> None:
        self._source, self._transposed = source.astype(np.int64), window.transposed
        self._kernel_volume = window.volume
        self._stride, self._padding, self._reach = stride, padding, reach = tuple(
            np.array(values) for values in (window.stride, window.padding, window.span)
        )
        edge = _EDGE[len(stride)]
        if window.transposed:
            self._step = np.maximum(edge // stride, 1)  # From one patch to the next.
            self.size = self._step * stride
            self._corner = (padding - reach) // stride
            self._patch = (self.size - 1 + padding) // stride - self._corner + 1
            self._lead = padding - self._corner * stride  # Output cells before the brick.
        else:
            self.size = np.where(stride > 2, 1, edge)
            self._step, self._corner = self.size * stride, -padding
            self._patch = (self.size - 1) * stride + reach + 1
            self._lead = np.zeros_like(stride)

    def reachable(self) -> Array:
        """Each brick, as (batch, x, y[, z]), that some input's window may touch."""
        bricks = self._source
        for axis, size in enumerate(self.size if len(bricks) else ()):
            at, stride = bricks[:, 1 + axis], self._stride[axis]
            padding, reach = self._padding[axis], self._reach[axis]
            if self._transposed:
                first, last = at * stride - padding, at * stride - padding + reach
            else:
                first, last = -((reach - padding - at) // stride), (at + padding) // stride
            counts = np.maximum(last // size - first // size + 1, 0)
            steps = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            bricks = np.repeat(bricks, counts, axis=0)
            bricks[:, 1 + axis] = np.repeat(first // size, counts) + steps
            bricks = distinct_rows(bricks)[0]
        return bricks

    def evaluate(
        self, bricks: Array, features: torch.Tensor, layer: DenseLayer, absent: float = 0.0
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """For each group of bricks: the first one's index, and [bricks, x, y[, z], channels]."""
        if len(bricks) == 0:
            return
        table = torch.cat([features, features.new_full((1, features.shape[1]), absent)])
        cells = max(math.prod(self._patch), math.prod(self.size) * self._kernel_volume)
        group = max(1, _VALUES_AT_ONCE // (cells * features.shape[1]))
        find = self._finder()

        def on_patches(rows: torch.Tensor) -> torch.Tensor:
            return layer(table[rows].movedim(-1, 1))

        for first in range(0, len(bricks), group):
            rows = torch.from_numpy(find(bricks[first : first + group]))
            if features.requires_grad:  # The patches are too many to keep for the backward pass.
                output = checkpoint(on_patches, rows, use_reentrant=False)
            else:
                output = on_patches(rows)
            # A negative pad crops. A kernel narrower than its stride leaves the last cells short.
            ends = self._lead + self.size - output.shape[2:]
            pads = np.stack([-self._lead, ends], axis=1)[::-1].ravel().tolist()
            yield first, torch.nn.functional.pad(output, pads).movedim(1, -1)

    def _finder(self) -> Callable[[Array], Array]:
        """From bricks to the input row in each cell of their patches, or -1."""
        source, axes = self._source, len(self.size)
        if len(source) == 0:
            return lambda bricks: np.full((len(bricks), *self._patch), -1)
        low, spans = source.min(axis=0), np.ptp(source, axis=0) + 1
        weights = [math.prod(spans[column + 1 :].tolist()) for column in range(1 + axes)]
        keys = (source - low) @ np.array(weights, np.uint64).astype(np.int64)

        def find(bricks: Array) -> Array:
            corners = bricks * [1, *self._step] + [0, *self._corner] - low
            key, inside = np.int64(0), np.True_
            for column, length in enumerate([1, *self._patch]):
                along = corners[:, column, None] + np.arange(length)
                along = along.reshape(len(bricks), *[1] * column, length, *[1] * (axes - column))
                key = key + along * weights[column]
                inside = inside & (along >= 0) & (along < spans[column])
            rows = np.minimum(np.searchsorted(keys, key), len(keys) - 1)
            return np.where(inside & (keys[rows] == key), rows, -1)[:, 0]

        return find
