"""Another library's sparse tensor in NumPy: rows in any order, which may repeat a site."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from typing_extensions import Self

from spcli.data.tensor import Array, Shape, SparseTensor


@dataclass(frozen=True)
class Rows:
    coords: Array  # [N, 1 + axes]
    values: Array  # [N, channels]
    stride: tuple[float, ...] | None = None
    shape: Shape | None = None  # The spatial shape, if the library states one.
    dense_shape: Shape | None = None  # Batch first, if these are a dense array's nonzero cells.

    @classmethod
    def of(cls, tensor: SparseTensor) -> Self:
        return cls(tensor.coords, tensor.features, tensor.stride, tensor.shape)

    def __len__(self) -> int:
        return len(self.coords)

    @property
    def channels(self) -> int:
        return int(self.values.shape[1])

    @cached_property
    def _index(self) -> tuple[Array, Array]:
        keys = site_keys(self.coords)
        order = np.argsort(keys, kind="stable")
        return keys[order], order

    def find(self, coords: Array) -> Array:
        """The first row at each of these sites, or -1."""
        if len(self) == 0 or coords.shape[1] != self.coords.shape[1]:
            return np.full(len(coords), -1)
        (keys, order), wanted = self._index, site_keys(coords)
        at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        return np.where(keys[at] == wanted, order[at], -1)

    def at(self, coords: Array, channels: int) -> Array:
        """The values at these sites. They are zeros where there is no row of that many channels."""
        if len(self) == 0 or self.channels != channels:
            return np.zeros((len(coords), channels), np.float32)
        if np.array_equal(self.coords, coords):
            return self.values
        rows = self.find(coords)
        return np.where(rows[:, None] >= 0, self.values[rows], 0)

    def take(self, rows: Array) -> "Rows":
        return Rows(self.coords[rows], self.values[rows], self.stride, self.shape)

    def sorted(self) -> "Rows":
        return self if is_increasing(self.coords) else self.take(self._index[1])


def site_keys(coords: Array) -> Array:
    """Byte strings that sort as the rows do, whatever their spans."""
    unsigned = np.ascontiguousarray(coords.astype(np.int64) + 2**31, ">u4")
    return unsigned.view(f"S{4 * coords.shape[1]}")[:, 0]


def is_increasing(coords: Array) -> bool:
    keys = site_keys(coords)
    return bool((keys[1:] > keys[:-1]).all())


def common_rows(a: Rows, b: Rows) -> tuple[Array | slice, Array | slice]:
    """Each side's rows at the shared sites. Both sides must be sorted and unique."""
    if np.array_equal(a.coords, b.coords):
        return slice(None), slice(None)
    in_b = b.find(a.coords)
    return np.flatnonzero(in_b >= 0), in_b[in_b >= 0]
