"""How a layer's fine sites relate to its coarse ones, and what is known of a tensor beforehand."""

import math
from dataclasses import dataclass
from typing import Self

from spcli.data.tensor import Shape, SparseTensor


@dataclass(frozen=True)
class Geometry:
    """Through tap j on each axis: fine = coarse * stride - padding + j * dilation."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool = False  # The input is the coarse side.

    @classmethod
    def pointwise(cls, axes: int) -> Self:
        return cls((1,) * axes, (1,) * axes, (0,) * axes, (1,) * axes)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def reach(self) -> Shape:
        """From the first tap to the last."""
        return tuple((k - 1) * d for k, d in zip(self.kernel, self.dilation, strict=True))

    def output_shape(self, shape: Shape) -> Shape:
        """As torch's dense layer gives it."""
        per_axis = zip(shape, self.stride, self.padding, self.reach, strict=True)
        if self.transposed:
            return tuple((n - 1) * s - 2 * p + reach + 1 for n, s, p, reach in per_axis)
        return tuple((n + 2 * p - reach - 1) // s + 1 for n, s, p, reach in per_axis)


@dataclass(frozen=True)
class TensorSpec:
    channels: int
    shape: Shape | None
    stride: tuple[float, ...]
    offset: tuple[float, ...]

    @classmethod
    def of_input(cls, channels: int, axes: int, shape: Shape | None) -> Self:
        return cls(channels, shape, (1.0,) * axes, (0.0,) * axes)

    @classmethod
    def of(cls, tensor: SparseTensor) -> Self:
        return cls(tensor.channels, tensor.shape, tensor.stride, tensor.offset)

    @property
    def axes(self) -> int:
        return len(self.stride)
