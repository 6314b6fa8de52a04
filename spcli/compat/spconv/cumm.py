"""What code around spconv uses of `cumm.tensorview`."""

from dataclasses import dataclass
from typing import ClassVar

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


@dataclass(unsafe_hash=True)
class Activation:
    """Not an Enum, so that models which spconv has pickled whole can be loaded."""

    value: int
    None_: ClassVar["Activation"]
    ReLU: ClassVar["Activation"]
    Sigmoid: ClassVar["Activation"]
    LeakyReLU: ClassVar["Activation"]

    @property
    def name(self) -> str:
        return ("None_", "ReLU", "Sigmoid", "LeakyReLU")[self.value]

    def __getstate__(self) -> tuple[int]:
        return (self.value,)

    def __setstate__(self, state: int | tuple[int]) -> None:
        self.value = state if isinstance(state, int) else state[0]


Activation.None_, Activation.ReLU, Activation.Sigmoid, Activation.LeakyReLU = map(
    Activation, range(4)
)
