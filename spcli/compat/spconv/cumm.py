"""What code around spconv uses of `cumm.tensorview`."""

from enum import Enum

from spcli.data.tensor import Array


class Tensor:
    """A NumPy array, as spconv's voxelizers take and give it."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    def dim(self, axis: int) -> int:
        return int(self._array.shape[axis])

    def cpu(self) -> "Tensor":
        return self

    def numpy(self) -> Array:
        return self._array.copy()

    def numpy_view(self) -> Array:
        return self._array


def from_numpy(array: Array) -> Tensor:
    return Tensor(array)


class Activation(Enum):
    None_ = 0
    ReLU = 1
    Sigmoid = 2
    LeakyReLU = 3
