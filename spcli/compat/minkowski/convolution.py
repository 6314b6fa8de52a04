"""The layers with a window: convolutions and local pools."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from spcli.compat.minkowski.manager import CoordinateMapKey
from spcli.compat.minkowski.settings import (
    ConvolutionMode,
    KernelGenerator,
    PoolingMode,
    RegionType,
    reduction_of,
)
from spcli.compat.minkowski.tensor import SparseTensor
from spcli.compat.minkowski.windows import Region, Window, multiply_rows
from spcli.errors import SpcliError
from spcli.nn.layers import channels_in_group
from spcli.nn.torch_integration import eager, fx_leaf


class MinkowskiModuleBase(Module):
    pass


class _WindowLayer(MinkowskiModuleBase):
    is_transpose: ClassVar[bool] = False

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        """A `kernel_generator` overrides the other arguments."""
        super().__init__()
        window = kernel_size, stride, dilation
        self.kernel_generator = kernel_generator or KernelGenerator(*window, dimension=dimension)
        self.dimension = self.kernel_generator.dimension

    def _check(self, input: SparseTensor, channels: int | None = None) -> None:
        name = type(self).__name__
        if not isinstance(input, SparseTensor):
            raise SpcliError(f"{name} takes a SparseTensor, not a {type(input).__name__}")
        if self.dimension != input.D:
            raise SpcliError(f"{name} has dimension={self.dimension}, and its input {input.D} axes")
        if channels not in (None, input.shape[1]):
            raise SpcliError(
                f"{name} takes {channels} channels, and its input has {input.shape[1]}"
            )

    def _place(
        self, input: SparseTensor, region: Region, expands: bool, coordinates: Any, stride: int = 1
    ) -> tuple[Window, CoordinateMapKey]:
        """The window and the result's key. Coordinates in a torch tensor get this `stride`."""
        manager, key = input.coordinate_manager, coordinates
        if coordinates is None:
            key = manager.output_key(input.coordinate_key, region, expands)
        elif isinstance(coordinates, Tensor):
            key, _ = manager.insert_and_map(coordinates, stride)
        elif isinstance(coordinates, SparseTensor):
            if coordinates.coordinate_manager is not manager:
                raise SpcliError("the input and `coordinates` have different coordinate managers")
            key = coordinates.coordinate_key
        return Window(region, input.sites, manager.sites(key)), key

    def extra_repr(self) -> str:
        window = self.kernel_generator
        return (
            f"kernel_size={window.kernel_size}, stride={window.kernel_stride}, "
            f"dilation={window.kernel_dilation}"
        )


class _Weighted(_WindowLayer):
    in_channels: int
    out_channels: int

    def _add_parameters(self, shape: tuple[int, ...], bias: bool) -> None:
        self.kernel = Parameter(torch.empty(shape, dtype=torch.float32))
        self.bias = Parameter(self.kernel.new_empty(1, shape[-1])) if bias else None
        self.reset_parameters(self.is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        """A seed gives the weights that it gives in MinkowskiEngine."""
        channels = self.out_channels if is_transpose else self.in_channels
        limit = 1 / math.sqrt(channels * self.kernel_generator.kernel_volume)
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -limit, limit)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolutionBase(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: object = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
        *,
        groups: int = 1,
    ) -> None:
        """`groups` is as in torch. MinkowskiEngine itself lacks it."""
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.convolution_mode, window = convolution_mode, self.kernel_generator
        window.expand_coordinates = expand_coordinates
        is_product = window.kernel_volume == 1 and window.requires_strided_coordinates
        self.use_mm = is_product and groups == 1 and window.region_type != RegionType.CUSTOM
        volume = () if self.use_mm else (window.kernel_volume,)
        read = channels_in_group(in_channels, out_channels, groups)
        self._add_parameters((*volume, read, out_channels), bias)

    @fx_leaf
    @eager
    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """`coordinates` gives the result's sites: a torch tensor, a key or a sparse tensor."""
        self._check(input, self.kernel.shape[-2] * self.groups)
        if self.use_mm:
            return input.with_features(multiply_rows(input.F, self.kernel, self.bias))
        region = Region.of(self.kernel_generator, self.is_transpose)
        expands = self.kernel_generator.expand_coordinates
        # MinkowskiEngine passes this flag as the tensor stride of the given coordinates.
        window, key = self._place(input, region, expands, coordinates, int(expands))
        result = window.convolve(input.F, self.kernel, self.bias, self.groups)
        return input.with_features(result, key)


class MinkowskiConvolution(MinkowskiConvolutionBase):
    pass


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    is_transpose = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """It takes the arguments of the other convolutions, but for `expand_coordinates`."""
        last = dict(zip(("convolution_mode", "dimension"), args[7:], strict=False))
        super().__init__(*args[:7], **last, **kwargs, expand_coordinates=True)  # type: ignore[misc]


class MinkowskiChannelwiseConvolution(_Weighted):
    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        self.in_channels = self.out_channels = in_channels
        self._add_parameters((self.kernel_generator.kernel_volume, in_channels), bias)

    @fx_leaf
    @eager
    def forward(self, input: SparseTensor, coords: object = None) -> SparseTensor:
        """MinkowskiEngine ignores `coords`."""
        self._check(input, self.kernel.shape[-1])
        window, key = self._place(input, Region.of(self.kernel_generator), False, None)
        return input.with_features(window.convolve(input.F, self.kernel, self.bias), key)


class MinkowskiPoolingBase(_WindowLayer):
    pooling_mode: ClassVar[Any]

    @fx_leaf
    @eager
    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """`coordinates` gives the result's sites: a torch tensor, a key or a sparse tensor."""
        self._check(input)
        region = Region.of(self.kernel_generator, self.is_transpose, is_pool=True)
        expands = self.is_transpose and self.kernel_generator.expand_coordinates
        window, key = self._place(input, region, expands, coordinates)
        reduce = "sum" if self.is_transpose else reduction_of(self.pooling_mode)
        return input.with_features(window.pool(input.F, reduce), key)


class MinkowskiSumPooling(MinkowskiPoolingBase):
    pooling_mode = PoolingMode.LOCAL_SUM_POOLING


class MinkowskiAvgPooling(MinkowskiPoolingBase):
    pooling_mode = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiMaxPooling(MinkowskiPoolingBase):
    pooling_mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Each fine site gets the sum of the coarse sites whose windows hold it."""

    is_transpose, pooling_mode = True, PoolingMode.LOCAL_AVG_POOLING

    def __init__(
        self,
        kernel_size: Any,
        stride: Any,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        if kernel_generator is None:
            self.kernel_generator.expand_coordinates = expand_coordinates
