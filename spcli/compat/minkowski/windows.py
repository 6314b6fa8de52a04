"""Which sites a layer's kernel joins, and convolving or pooling over those pairs.

The core computes all that it can. Torch computes the rest from the listed pairs: float64, which
`gradcheck` needs, more than four axes, sites too far apart for a key, and tensor stride 0.
"""

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spcli.compat.minkowski.maps import CORE_AXES, CoordinateMap, reduce_rows, unless_too_wide
from spcli.compat.rows import RowIndex, linear
from spcli.data.geometry import Geometry
from spcli.data.tensor import Shape
from spcli.errors import SpcliError
from spcli.nn.bridge import Filter


class Region(NamedTuple):
    """A layer's window, in steps of the finer side's tensor stride."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    offsets: tuple[Shape, ...] | None  # Of a region that is not a box.
    transposed: bool
    # A pool whose kernel equals its stride takes each whole voxel, and is never centred.
    tiles: bool

    @classmethod
    def of(cls, generator: Any, transposed: bool = False, is_pool: bool = False) -> "Region":
        """From a `KernelGenerator`, spcli's or the real one."""
        steps = generator.kernel_size, generator.kernel_stride, generator.kernel_dilation
        kernel, stride, dilation = (tuple(map(int, each)) for each in steps)
        kind, offsets = generator.region_type.name, None
        if kind == "HYPER_CROSS":
            offsets = _cross(kernel)
        elif kind == "CUSTOM":
            offsets = tuple(map(tuple, generator.region_offsets.tolist()))
        return cls(kernel, stride, dilation, offsets, transposed, is_pool and kernel == stride)

    def stride_after(self, stride: Shape) -> Shape:
        """The tensor stride of the layer's result."""
        if not self.transposed:
            return tuple(map(operator.mul, stride, self.stride))
        if any(map(operator.mod, stride, self.stride)):
            raise SpcliError(
                f"a transposed layer of stride {list(self.stride)} cannot take a tensor of stride "
                f"{list(stride)}, which is not a multiple of it"
            )
        return tuple(map(operator.floordiv, stride, self.stride))

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (A region is a small value.)
    def geometry(self, fine: Shape, coarse: Shape, divided: bool) -> Geometry:
        """Between these tensor strides. `divided` says if coordinates are divided by them."""
        ones = (1,) * len(fine)
        stride = tuple(map(operator.floordiv, coarse, fine)) if divided else ones
        if self.tiles:
            return Geometry(
                stride if divided else coarse, stride, (0,) * len(fine), ones, self.transposed
            )
        dilation = tuple(map(operator.mul, self.dilation, ones if divided else fine))
        if self.offsets is not None:
            return Geometry.of_offsets(self.offsets, stride, dilation, self.transposed)
        # An odd axis is centred, and an even one starts at the site.
        padding = tuple(
            k // 2 * d if k % 2 else 0 for k, d in zip(self.kernel, dilation, strict=True)
        )
        return Geometry(self.kernel, stride, padding, dilation, self.transposed)

    def shifts(self, fine: Shape, coarse: Shape) -> Tensor:
        """From a coarse site to each fine one, as [offsets, 1 + axes] in the weight's order."""
        geometry = self.geometry(fine, coarse, divided=False)
        box = (cell[::-1] for cell in itertools.product(*map(range, geometry.kernel[::-1])))
        cells = torch.tensor(list(geometry.offsets or box))
        shifts = cells * torch.tensor(geometry.dilation) - torch.tensor(geometry.padding)
        return torch.nn.functional.pad(shifts, (1, 0)).int()

    def grow(self, source: CoordinateMap) -> CoordinateMap:
        """Each site plus each offset, where that lies on the result's grid."""
        stride = self.stride_after(source.stride)
        strides = (stride, source.stride) if self.transposed else (source.stride, stride)
        if self.transposed and source.is_aligned and not self.tiles:
            with unless_too_wide():
                return source.reached(self.geometry(*strides, divided=True), stride)
        coords = (source.coords[:, None] + self.shifts(*strides).to(source.coords)).flatten(0, 1)
        if not self.transposed:
            # MinkowskiEngine divides as unsigned, which matters unless the stride is a power of 2.
            remainders = coords[:, 1:].long() % 2**32 % coords.new_tensor(stride)
            coords = coords[~remainders.any(dim=1)]
        return source.with_distinct(coords, stride)


@functools.cache
def _cross(kernel: Shape) -> tuple[Shape, ...]:
    """The centre, and then for each axis 1 to its radius, and minus its radius to -1."""
    centre = (0,) * len(kernel)
    arms = (
        (*centre[:axis], step, *centre[axis + 1 :])
        for axis, size in enumerate(kernel)
        for step in (*range(1, size // 2 + 1), *range(-(size // 2), 0))
    )
    return centre, *arms


@dataclass(frozen=True)
class NativeLayout:
    """Views a weight [offsets, in, out], whose first axis runs fastest, as [out, in, *shape].

    A channelwise weight is [offsets, channels], and so has one input for each output.
    """

    shape: Shape

    def __call__(self, weight: Tensor) -> Tensor:
        by_axis = weight.reshape(*self.shape[::-1], -1, weight.shape[-1])
        return by_axis.permute(*reversed(range(by_axis.ndim)))


def multiply_rows(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 1x1 convolution, whose weight is [in, out] and whose bias is [1, out]."""
    if features.dtype == torch.float64:
        return features @ weight if bias is None else features @ weight + bias
    return linear(features, Filter(weight, None if bias is None else bias.view(-1), torch.t))


class Window:
    """A region between the sites of a layer's input and those of its result."""

    def __init__(self, region: Region, source: CoordinateMap, target: CoordinateMap) -> None:
        self.region, self.source, self.target = region, source, target
        self._fine, self._coarse = (target, source) if region.transposed else (source, target)

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """The input rows and output rows of each kernel offset."""
        fine, coarse, pairs = self._fine, self._coarse, []
        for shift in self.region.shifts(fine.stride, coarse.stride).to(coarse.coords):
            fine_rows = fine.find(coarse.coords + shift)
            coarse_rows = (fine_rows >= 0).nonzero()[:, 0]
            pair = fine_rows[coarse_rows], coarse_rows
            pairs.append(pair[::-1] if self.region.transposed else pair)
        return pairs

    def convolve(
        self, features: Tensor, weight: Tensor, bias: Tensor | None, groups: int = 1
    ) -> Tensor:
        """`weight` is [offsets, in / groups, out], or [offsets, channels] if channelwise."""
        is_channelwise, channels = weight.ndim == 2, weight.shape[-1]
        if self._fits_core(features):
            row = None if bias is None else bias.view(-1)
            with unless_too_wide():
                source, target, geometry = self._for_core()
                layout = NativeLayout(geometry.weight_shape)
                weights = Filter(weight, row, layout, channels if is_channelwise else groups)
                return source.convolve(features, target, geometry, weights)
        result = features.new_zeros(len(self.target), channels)
        multiply = torch.mul if is_channelwise else torch.matmul
        for (inputs, outputs), matrix in zip(self.pairs(), weight, strict=True):
            parts = map(multiply, features[inputs].chunk(groups, -1), matrix.chunk(groups, -1))
            result.index_add_(0, outputs, torch.cat([*parts], dim=1))
        return result if bias is None else result + bias

    def pool(self, features: Tensor, reduce: str) -> Tensor:
        if self._fits_core(features):
            with unless_too_wide():
                source, target, geometry = self._for_core()
                return source.pool(features, target, geometry, reduce)
        inputs, outputs = map(torch.cat, zip(*self.pairs(), strict=True))
        return reduce_rows(features, outputs, len(self.target), reduce, inputs)

    def _fits_core(self, features: Tensor) -> bool:
        self.source.check_rows(features)
        stride = self._fine.stride
        return features.dtype != torch.float64 and len(stride) <= CORE_AXES and min(stride) > 0

    def _for_core(self) -> tuple[RowIndex, RowIndex, Geometry]:
        fine, coarse = self._fine, self._coarse
        are_aligned = fine.is_aligned and coarse.is_aligned
        divided = are_aligned and not any(map(operator.mod, coarse.stride, fine.stride))
        geometry = self.region.geometry(fine.stride, coarse.stride, divided)
        return self.source.rows(divided), self.target.rows(divided), geometry
