"""Finding the cells of a dense grid that must be equal, so that only one of them is computed.

A cell that no input site has reached depends only on its position relative to the grid's borders
and strides. Positions are classified along each axis separately, and cells of the same kind on
every axis are equal.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from spcli.data.geometry import Geometry
from spcli.data.tensor import Array, Shape


@dataclass(frozen=True)
class Background:
    samples: Array  # The batch index of each sample.
    reached: Array  # [samples, x, y[, z]]: whether a cell depends on some input site.
    kinds: tuple[Array, ...]  # Along each axis, a small number for each position.

    @classmethod
    def around(cls, coords: Array, shape: Shape) -> Self:
        samples, sample = np.unique(coords[:, 0], return_inverse=True)
        reached = np.zeros((len(samples), *shape), bool)
        reached[(sample, *coords[:, 1:].T)] = True
        return cls(samples, reached, tuple(np.zeros(size, np.intp) for size in shape))

    def through(self, geometry: Geometry, shape: Shape) -> "Background":
        """The background of the output of a convolution or a pool."""
        reached, kinds = self.reached, []
        for axis, size in enumerate(shape):
            read = _positions_read(geometry, axis, size, len(self.kinds[axis]))
            absent = np.zeros_like(reached.take([0], axis=1 + axis))  # What position -1 reads.
            padded = np.concatenate([reached, absent], axis=1 + axis)
            reached = np.logical_or.reduce([padded.take(row, axis=1 + axis) for row in read])
            kinds.append(_numbered(np.append(self.kinds[axis], -1)[read]))
        return Background(self.samples, reached, tuple(kinds))

    def representatives(self) -> tuple[Array, Array, Array]:
        """The sites to compute, their flat cell indices, and for each cell the site it equals."""
        counts = [int(kinds.max()) + 1 for kinds in self.kinds]
        kind = np.ravel_multi_index(np.ix_(*self.kinds), counts)
        far = np.flatnonzero(~self.reached)
        kind_of_far = kind.ravel()[far % kind.size]
        standing_for = np.zeros(np.prod(counts), np.intp)
        standing_for[kind_of_far] = far  # Any one cell of a kind will do.
        computed = self.reached.flatten()
        computed[standing_for[kind_of_far]] = True
        rows = np.cumsum(computed) - 1
        rows[far] = rows[standing_for[kind_of_far]]
        coords = np.argwhere(computed.reshape(self.reached.shape))
        coords[:, 0] = self.samples[coords[:, 0]]
        return np.ascontiguousarray(coords, np.int32), np.flatnonzero(computed), rows


def joined(parts: Sequence[Background | None]) -> Background | None:
    """The background of a layer that reads the same cell of each input."""
    first, known = parts[0], [part for part in parts if part is not None]
    if first is None or len(parts) == 1:
        return first
    alike = (
        part.reached.shape == first.reached.shape and np.array_equal(part.samples, first.samples)
        for part in known
    )
    if len(known) < len(parts) or not all(alike):
        return None
    per_axis = zip(*(part.kinds for part in known), strict=True)
    reached = np.logical_or.reduce([part.reached for part in known])
    return Background(first.samples, reached, tuple(_numbered(np.stack(k)) for k in per_axis))


def _positions_read(geometry: Geometry, axis: int, size: int, input_size: int) -> Array:
    """[kernel size, size]: the input position that each kernel offset reads, or -1."""
    stride, output = geometry.stride[axis], np.arange(size)
    shift = np.arange(geometry.kernel[axis])[:, None] * geometry.dilation[axis]
    shift -= geometry.padding[axis]
    if geometry.transposed:
        read = np.where((output - shift) % stride == 0, (output - shift) // stride, -1)
    else:
        read = output * stride + shift
    return np.where((read >= 0) & (read < input_size), read, -1)


def _numbered(columns: Array) -> Array:
    """Equal columns get equal numbers, counted from zero."""
    numbers: dict[tuple[int, ...], int] = {}
    return np.array([numbers.setdefault(tuple(c), len(numbers)) for c in columns.T.tolist()])
