"""TorchSparse 2.1: the batch is the first column, and a strided layer divides the coordinates."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from spcli.compat.rows import RowIndex
from spcli.compat.stand_ins import warn_once
from spcli.compat.torchsparse import convolution, layers, tensor
from spcli.compat.torchsparse.convolution import BaseConv3d, Convolution, Partner, Window
from spcli.compat.torchsparse.layout import check_batch_is_first
from spcli.compat.torchsparse.points import get_kernel_offsets
from spcli.compat.torchsparse.settings import SETTINGS
from spcli.compat.torchsparse.tensor import BaseTensor, Steps, alias, make_ntuple, stride_of
from spcli.data.geometry import Geometry
from spcli.data.tensor import INT32_MAX, Shape
from spcli.errors import SpcliError, warn
from spcli.nn.bridge import Filter
from spcli.nn.torch_integration import eager


@dataclass(frozen=True)
class Rules:
    """The settings that decide a layer's output sites, and which input sites each one reads."""

    window: Window
    padding: Shape
    kmap_mode: str
    downsample_mode: str
    allows_negatives: bool

    @property
    def is_bounded(self) -> bool:
        """Whether TorchSparse keeps to a grid. If not, it only divides the coordinates."""
        if self.window.offsets:
            return False
        divides = self.window.is_tiling or not self.window.is_strided
        return self.kmap_mode != "hashmap" or not (divides or self.downsample_mode == "minkowski")

    def output_range(self, input_range: Shape | None) -> Shape | None:
        if input_range is None:
            return None
        if self.window.offsets:
            per_axis = zip(input_range[1:], self.window.stride, strict=True)
            return input_range[0], *(-(-size // step) for size, step in per_axis)
        return input_range[0], *self.window.geometry(self.padding).output_shape(input_range[1:])

    def geometry(self) -> Geometry:
        window = self.window
        if self.kmap_mode == "hashmap" or window.offsets:
            return window.centred()
        if window.is_strided:
            return window.geometry(self.padding)
        return window.centred() if window.volume % 2 else window.geometry()

    def sites(self, source: RowIndex, input_range: Shape | None) -> RowIndex:
        window = self.window
        if not window.is_strided:
            return source
        if not self.is_bounded:
            return window.divided_sites(source)
        geometry, extent = window.geometry(self.padding), input_range and input_range[1:]
        if not extent and source.limits[0][0] == source.limits[1][0]:
            extent = tuple(highest + 1 for highest in source.limits[1][1:])
        # With a stated range or a single sample, no sample's bounds depend on another's.
        if extent and not self.allows_negatives and min(shape := geometry.output_shape(extent)) > 0:
            return source.reached(geometry, shape)
        settings = window.stride, window.kernel, self.padding
        stride, kernel, padding = source.coords.new_tensor(settings)
        margin, output_range = 2 * padding - (kernel - 1), self.output_range(input_range)

        def keeps(sites: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
            low = torch.div(lowest - margin, stride, rounding_mode="trunc")
            high = (highest + margin) // stride
            if output_range is not None:
                high = sites.new_tensor(output_range[1:]) - 1
            return torch.logical_and(sites >= (low if self.allows_negatives else 0), sites <= high)

        return convolution.filter_sites(source.reached(geometry), source, keeps)

    def generated_sites(self, source: RowIndex, input_range: Shape | None) -> RowIndex:
        if self.kmap_mode != "hashmap" or input_range is None:
            raise SpcliError("generative=True needs kmap_mode='hashmap' and a spatial_range")
        if self.window.offsets or len(self.window.kernel) != 3:
            raise SpcliError("generative=True needs a box as its kernel, and three axes")
        coords = source.coords
        offsets = torch.nn.functional.pad(get_kernel_offsets(self.window.kernel), (1, 0))
        sites = coords * coords.new_tensor([1, *self.window.stride])
        sites = (sites[:, None] + offsets.to(coords.device)).flatten(0, 1)
        output_range = self.output_range(input_range)
        top = coords.new_tensor(output_range)[1:] - 1
        if (sites[:, 1:] > top).any():
            warn(
                f"generative=True clamps its sites into {output_range}, as TorchSparse does, "
                "which shrinks the spatial_range as if the layer were not transposed"
            )
        sites[:, 1:] = sites[:, 1:].minimum(top).clamp(min=0)
        return RowIndex.of(torch.unique(sites, dim=0))

    def generating_geometry(self) -> Geometry:
        """The geometry of a generative layer, whose kernel must be flipped along each axis."""
        padding = tuple(size // 2 for size in self.window.kernel)
        return replace(self.window.geometry(padding), transposed=True)


class SparseTensor(BaseTensor):
    batch_column = 0
    cmaps, kmaps = alias("_caches.cmaps"), alias("_caches.kmaps")

    def __init__(
        self, feats: Tensor, coords: Tensor, stride: Steps = 1, spatial_range: Steps | None = None
    ) -> None:
        self.feats, self.coords, self.stride = feats, coords, stride_of(coords, stride)
        # The batch's size, then the grid's.
        self.spatial_range = (
            None if spatial_range is None else make_ntuple(spatial_range, 1 + len(self.stride))
        )
        self._caches = SETTINGS.new_cache()

    def derive(
        self, feats: Tensor, coords: Tensor | None = None, stride: Shape | None = None
    ) -> "SparseTensor":
        coords = self.coords if coords is None else coords
        output = SparseTensor(feats, coords, stride or self.stride, self.spatial_range)
        output._caches = self._caches
        return output

    def grid_coords(self) -> Tensor:
        if self.spatial_range is None:
            check_batch_is_first(self.coords)
        return self.coords.clone()

    def from_grid_coords(self, coords: Tensor, stride: Shape) -> Tensor:
        return coords.clone()

    def dense(self) -> Tensor:
        # `cat` forgets the range, but the layers before it have recorded theirs.
        spatial_range = self.spatial_range or self.cmaps.get(self.stride, (None, None))[1]
        if spatial_range is None:
            raise SpcliError("dense() needs a spatial_range, and this tensor has none")
        rows = self.rows()
        first = rows.unsort(rows.sort(self.feats)) if rows.duplicates else self.feats
        return to_dense(first, self.coords, spatial_range)


def to_dense(feats: Tensor, coords: Tensor, spatial_range: Sequence[int]) -> Tensor:
    """[batch, x, y, z, channels]"""
    if outside := _count_outside(coords, spatial_range):
        raise SpcliError(f"{outside:,} sites lie outside spatial_range={tuple(spatial_range)}")
    zeros = feats.new_zeros(*spatial_range, feats.shape[1])
    return zeros.index_put_(tuple(coords.long().T), feats)


def _count_outside(coords: Tensor, spatial_range: Sequence[int] | None) -> int:
    outside = coords < 0
    if spatial_range is not None:
        outside |= coords >= coords.new_tensor(spatial_range)
    return int(outside.any(dim=1).sum())


def cat(inputs: Sequence[SparseTensor]) -> BaseTensor:
    """As in TorchSparse, the result has no `spatial_range`, which changes later layers' sites."""
    return _with_range(tensor.cat(inputs), None)


def _with_range(output: Any, spatial_range: Shape | None) -> SparseTensor:
    output.spatial_range = spatial_range
    return output  # type: ignore[no-any-return]


@eager
def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Steps,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    config: dict[str, Any] | None = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
    groups: int = 1,
) -> SparseTensor:
    input, axes, input_range = input.watchable(), len(input.stride), input.spatial_range
    window = Window.checked(kernel_size, stride, dilation, axes)
    modes = SETTINGS.mode("kmap_mode", config), SETTINGS.mode("downsample_mode", config)
    rules = Rules(window, make_ntuple(padding, axes), *modes, SETTINGS.allow_negative_coordinates)
    call = Convolution(input, window, weight, bias, groups)
    output_range = input_range if window.is_product else rules.output_range(input_range)
    if window.is_product:
        output = call.multiply()
    elif transposed and generative:
        target = rules.generated_sites(input.rows(), input_range)
        call.filter = Filter(window.arrange(weight).flip(2, 3, 4), bias, groups=groups)
        output = call.onto(target, rules.generating_geometry(), window.finer(input.stride))
        input.cmaps.pop(output.stride, None)
    elif transposed:
        output, partner = call.upwards(Partner(input.coords, rules.geometry(), input_range))
        output_range = partner.spatial_range
    else:
        if rules.is_bounded and not rules.allows_negatives:
            _warn_of_sites_outside(input)
        target = rules.sites(input.rows(), input_range)
        output = call.downwards(target, Partner(input.coords, rules.geometry(), input_range))
    output.cmaps.setdefault(output.stride, (output.coords, output_range))
    return _with_range(output, output_range)


def _warn_of_sites_outside(input: SparseTensor) -> None:
    bounds = input.spatial_range
    is_within = input.rows().is_within(bounds or [INT32_MAX] * input.coords.shape[1])
    if not is_within and (count := _count_outside(input.coords, bounds)):
        where = f"lie outside spatial_range={bounds}" if bounds else "have a negative coordinate"
        message = f"{count:,} of {len(input.coords):,} sites {where}"
        warn_once("outside", f"{message}. A strided Conv3d makes no sites there")


class Conv3d(BaseConv3d):
    functional = sys.modules[__name__]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Steps = 3,
        stride: Steps = 1,
        padding: Steps = 0,
        dilation: int = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        config: dict[str, Any] | None = None,
        groups: int = 1,
    ) -> None:
        if generative and not transposed:
            raise SpcliError("generative=True needs transposed=True")
        window = Window.checked(kernel_size, stride, dilation, self.axes)
        channels, margins = (in_channels, out_channels), make_ntuple(padding, self.axes)
        if window.offsets and any(margins):
            raise SpcliError("a list of offsets takes no padding", "Move the offsets instead.")
        super().__init__(channels, window, dilation, groups, bias, transposed, window.is_product)
        per_axis = zip(window.kernel, window.stride, margins, strict=True)
        self.padding = tuple(
            size // 2 if size % 2 and step == 1 else asked for size, step, asked in per_axis
        )
        self.generative, self._config = generative, config

    def _own_settings(self) -> dict[str, Any]:
        mode = {"generative": self.generative, "config": self._config, "training": self.training}
        return {"padding": self.padding, **mode}


class Conv4d(Conv3d):
    axes = 4


class SparseConvBlock(layers.ConvBlock):
    conv = Conv3d


class SparseConvTransposeBlock(SparseConvBlock):
    transposed = True


class SparseResBlock(layers.ResBlock):
    conv = Conv3d
