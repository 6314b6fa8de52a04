"""From a model's torch tensors to NumPy arrays, and from its order of axes to x, y, z."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spcli.data.tensor import AXIS_NAMES, Array, Shape


def as_array(tensor: Any) -> Array:
    """As float32. It may share the tensor's memory."""
    array: Array = tensor.detach().cpu().float().numpy()
    return array


def is_image(tensor: Any) -> bool:
    """Whether it has the dimensions of [batch, channels, *grid], rather than of rows."""
    return tensor.ndim in (4, 5)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


@dataclass(frozen=True)
class AxisOrder:
    letters: str  # Such as zyx. A 2-D tensor has the same order without z.

    def positions(self, count: int) -> list[int]:
        """Where the model keeps x, y and z."""
        theirs = [axis for axis in self.letters if axis in AXIS_NAMES[:count]]
        return [theirs.index(axis) for axis in AXIS_NAMES[:count]]

    def sizes(self, values: Sequence[int]) -> Shape:
        return tuple(int(values[axis]) for axis in self.positions(len(values)))

    def coords(self, coords: Array) -> Array:
        columns = [0, *(1 + axis for axis in self.positions(coords.shape[1] - 1))]
        return np.ascontiguousarray(coords[:, columns], np.int32)

    def grid(self, array: Array) -> Array:
        """An image or a kernel, whose axes follow its first two dimensions."""
        if array.ndim <= 2:
            return array
        return array.transpose(0, 1, *(2 + axis for axis in self.positions(array.ndim - 2)))

    def cells(self, image: Array) -> Array:
        """An image as [batch, x, y[, z], channels]."""
        return np.moveaxis(self.grid(image), 1, -1)
