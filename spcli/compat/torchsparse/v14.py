"""TorchSparse 1.4 and 2.0: the batch is the last column, and sites are multiples of the stride."""

import sys
from typing import Any

from torch import Tensor

from spcli.compat.rows import RowIndex
from spcli.compat.torchsparse import convolution, layers, tensor
from spcli.compat.torchsparse.convolution import BaseConv3d, Convolution, Partner, Window
from spcli.compat.torchsparse.tensor import BaseTensor, Steps, stride_of
from spcli.data.tensor import Shape
from spcli.errors import SpcliError
from spcli.nn.torch_integration import eager

cat = tensor.cat


class SparseTensor(BaseTensor):
    batch_column = 3

    def __init__(self, feats: Tensor, coords: Tensor, stride: Steps = 1) -> None:
        self.feats, self.coords, self.stride = feats, coords, stride_of(coords, stride)
        self.cmaps, self.kmaps = {}, {}

    def derive(
        self, feats: Tensor, coords: Tensor | None = None, stride: Shape | None = None
    ) -> "SparseTensor":
        coords = self.coords if coords is None else coords
        result = SparseTensor(feats, coords, stride or self.stride)
        result.cmaps, result.kmaps = self.cmaps, self.kmaps
        return result

    def grid_coords(self) -> Tensor:
        coords = self.coords.roll(1, dims=1)
        if max(self.stride) == 1:
            return coords
        units = coords.new_tensor([1, *self.stride])
        if (coords % units).any():
            raise SpcliError(
                f"coordinates that are not multiples of the tensor's stride, {self.stride}, "
                "are not supported",
                "TorchSparse 1.4 keeps them in the units of the input, and 2.1 divides them.",
            )
        return coords // units

    def from_grid_coords(self, coords: Tensor, stride: Shape) -> Tensor:
        return (coords * coords.new_tensor([1, *stride])).roll(-1, dims=1)


def output_sites(source: RowIndex, window: Window) -> RowIndex:
    if not window.is_strided:
        return source
    if window.is_tiling:
        return window.divided_sites(source)
    # TorchSparse adds the kernel's offsets to the input's sites, which mirrors an even kernel.
    reached = source.reached(window.geometry(tuple(size // 2 for size in window.kernel)), None)
    stride = source.coords.new_tensor(window.stride)
    return convolution.filter_sites(reached, source, lambda sites, low, _: sites * stride >= low)


@eager
def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Steps,
    bias: Tensor | None = None,
    stride: Steps = 1,
    dilation: Steps = 1,
    transposed: bool = False,
    groups: int = 1,
) -> BaseTensor:
    input = input.watchable()
    window = Window.checked(kernel_size, stride, dilation, len(input.stride))
    call = Convolution(input, window, weight, bias, groups)
    if window.is_product:
        result = call.multiply()
    elif transposed:
        result = call.upwards(Partner(input.coords, window.centred()))[0]
    else:
        target = output_sites(input.rows(), window)
        result = call.downwards(target, Partner(input.coords, window.centred()))
    result.cmaps.setdefault(result.stride, result.coords)
    return result


def spdownsample(
    coords: Tensor, stride: Steps = 2, kernel_size: Steps = 2, tensor_stride: Steps = 1
) -> Tensor:
    window = Window.checked(kernel_size, stride)
    tensor = SparseTensor(coords, coords, tensor_stride)
    source = tensor.rows()
    target = window.divided_sites(source) if window.is_tiling else output_sites(source, window)
    return tensor.from_grid_coords(target.coords, window.coarser(tensor.stride))


class Conv3d(BaseConv3d):
    functional = sys.modules[__name__]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Steps = 3,
        stride: Steps = 1,
        dilation: int = 1,
        bias: bool = False,
        transposed: bool = False,
        config: dict[str, Any] | None = None,
        groups: int = 1,
    ) -> None:
        window = Window.checked(kernel_size, stride, dilation, self.axes)
        channels, is_matrix = (in_channels, out_channels), window.volume == 1
        super().__init__(channels, window, dilation, groups, bias, transposed, is_matrix)
        self.config = config or {}  # 2.0's config only tunes the speed.


class Conv4d(Conv3d):
    axes = 4


class SparseConvBlock(layers.ConvBlock):
    conv = Conv3d


class SparseConvTransposeBlock(SparseConvBlock):
    transposed = True


class SparseResBlock(layers.ResBlock):
    conv = Conv3d
