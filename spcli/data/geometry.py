"""How a layer's fine sites relate to its coarse ones, and what is known of a tensor beforehand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from typing_extensions import Self

from spcli.data.tensor import Shape, SparseTensor
from spcli.errors import sizes

Span = tuple[int, int]  # From the first cell to before the last.
Box = tuple[Span, ...]  # Along x and y.


def hull(*boxes: Box) -> Box:
    return tuple(
        (min(s[0] for s in spans), max(s[1] for s in spans)) for spans in zip(*boxes, strict=True)
    )


@dataclass(frozen=True)
class Geometry:
    """Through kernel offset j on each axis: fine = coarse * stride - padding + j * dilation."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool = False  # The input is the coarse side.
    # The cells j of the box `kernel` that are used, in the weight's order. None uses them all.
    offsets: tuple[Shape, ...] | None = None

    @classmethod
    def pointwise(cls, axes: int) -> Self:
        return cls((1,) * axes, (1,) * axes, (0,) * axes, (1,) * axes)

    @classmethod
    def of_offsets(
        cls,
        offsets: Sequence[Sequence[int]],
        stride: Shape,
        dilation: Shape,
        transposed: bool = False,
    ) -> Self:
        """From signed offsets, through each of which fine = coarse * stride + offset * dilation.

        The kernel is the smallest box that holds them and the origin.
        """
        per_axis = list(zip(*offsets, strict=True))
        lows = [min(0, *values) for values in per_axis]
        kernel = tuple(max(0, *values) - min(0, *values) + 1 for values in per_axis)
        cells = tuple(tuple(j - low for j, low in zip(each, lows, strict=True)) for each in offsets)
        padding = tuple(-low * step for low, step in zip(lows, dilation, strict=True))
        return cls(kernel, stride, padding, dilation, transposed, cells)

    @property
    def weight_shape(self) -> Shape:
        """The axes of a weight that follow its channels."""
        return self.kernel if self.offsets is None else (len(self.offsets),)

    @property
    def volume(self) -> int:
        """The number of kernel offsets."""
        return math.prod(self.weight_shape)

    def only(self, offset: Shape) -> "Geometry":
        """The geometry of one cell of the kernel."""
        per_axis = zip(self.padding, offset, self.dilation, strict=True)
        padding, ones = tuple(p - j * d for p, j, d in per_axis), (1,) * len(offset)
        return Geometry(ones, self.stride, padding, ones, self.transposed)

    @cached_property
    def reversed(self) -> "Geometry":
        """The same window, from the output to the input."""
        return replace(self, transposed=not self.transposed)

    @cached_property
    def is_centred(self) -> bool:
        """Whether the kernel is a box of stride 1 that reaches equally far to both sides."""
        is_even = self.reach == tuple(2 * padding for padding in self.padding)
        return is_even and self.offsets is None and max(self.stride) == 1

    @property
    def reach(self) -> Shape:
        """The distance from the first kernel offset to the last."""
        return tuple((k - 1) * d for k, d in zip(self.kernel, self.dilation, strict=True))

    def output_shape(self, shape: Shape) -> Shape:
        """The output's shape, as torch's dense layer gives it."""
        per_axis = zip(shape, self.stride, self.padding, self.reach, strict=True)
        if self.transposed:
            return tuple((n - 1) * s - 2 * p + reach + 1 for n, s, p, reach in per_axis)
        return tuple((n + 2 * p - reach - 1) // s + 1 for n, s, p, reach in per_axis)

    def read_through(self, box: Box) -> Box:
        """The input sites that a box of output sites reads."""
        per_axis = zip(box, self.stride, self.padding, self.reach, strict=False)
        if self.transposed:
            return tuple(
                (-((reach - padding - low) // step), (high - 1 + padding) // step + 1)
                for (low, high), step, padding, reach in per_axis
            )
        return tuple(
            (low * step - padding, (high - 1) * step - padding + reach + 1)
            for (low, high), step, padding, reach in per_axis
        )


@dataclass(frozen=True)
class TensorSpec:
    channels: int
    shape: Shape | None
    stride: tuple[float, ...]
    offset: tuple[float, ...]
    pooled: bool = False  # It has one row for each sample, from a global_pool.
    dense: bool = False  # It comes from a densify, so layers fill their whole output grid.

    @classmethod
    def of_input(cls, channels: int, axes: int, shape: Shape | None) -> Self:
        return cls(channels, shape, (1.0,) * axes, (0.0,) * axes)

    @classmethod
    def of(cls, tensor: SparseTensor) -> Self:
        return cls(tensor.channels, tensor.shape, tensor.stride, tensor.offset)

    @property
    def axes(self) -> int:
        return len(self.stride)

    @property
    def stride_text(self) -> str:
        return sizes(f"{step:g}" for step in self.stride)
