"""What the convolutions of both TorchSparse versions share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from spcli.compat.rows import RowIndex, linear
from spcli.compat.torchsparse.tensor import BaseTensor, Steps, make_ntuple
from spcli.data.geometry import Geometry
from spcli.data.tensor import Shape
from spcli.errors import SpcliError, warn
from spcli.nn.bridge import Filter

ONES = (1, 1, 1)

# Says which sites to keep, from their x, y, z and the input's lowest and highest coordinates.
SiteFilter = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Window:
    """A layer's settings. TorchSparse ignores dilation, so they do not include it."""

    kernel: Shape
    stride: Shape

    @classmethod
    def checked(cls, kernel_size: Steps, stride: Steps, dilation: Steps = 1) -> "Window":
        window = cls(make_ntuple(kernel_size, 3), make_ntuple(stride, 3))
        if min(*window.kernel, *window.stride) < 1:
            raise SpcliError(f"kernel_size={kernel_size} and stride={stride} must be positive")
        if make_ntuple(dilation, 3) != ONES and window.kernel != ONES:
            warn("TorchSparse's Conv3d ignores its dilation, and so does spcli, to match it")
        return window

    @property
    def is_product(self) -> bool:
        """Whether the layer is a plain matrix product."""
        return self.kernel == self.stride == ONES

    @property
    def is_tiling(self) -> bool:
        """Whether TorchSparse finds the output's sites by dividing the input's."""
        return all(step in (1, size) for size, step in zip(self.kernel, self.stride, strict=True))

    def geometry(self, padding: Shape) -> Geometry:
        return Geometry(self.kernel, self.stride, padding, ONES)

    def centred(self) -> Geometry:
        """An even kernel reaches one site further up than down."""
        return self.geometry(tuple((size - 1) // 2 for size in self.kernel))

    def divided_sites(self, source: RowIndex) -> RowIndex:
        return source.reached(Geometry(self.stride, self.stride, (0, 0, 0), ONES), None)

    def coarser(self, stride: Shape) -> Shape:
        return tuple(fine * step for fine, step in zip(stride, self.stride, strict=True))

    def finer(self, stride: Shape) -> Shape:
        return tuple(coarse // step for coarse, step in zip(stride, self.stride, strict=True))


def filter_sites(reached: RowIndex, source: RowIndex, keeps: SiteFilter) -> RowIndex:
    """TorchSparse takes its bounds from the whole batch, so a sample may gain or lose by it."""
    if len(reached.coords) == 0:
        return reached
    sites, coords = reached.coords.long(), source.coords.long()
    samples, sample_of_row = torch.unique(coords[:, 0], return_inverse=True)
    index = sample_of_row[:, None].expand(-1, 3)
    lowest, highest = (
        coords.new_zeros(len(samples), 3).scatter_reduce(
            0, index, coords[:, 1:], reduce, include_self=False
        )
        for reduce in ("amin", "amax")
    )
    kept = keeps(sites[:, 1:], lowest.amin(0), highest.amax(0)).all(dim=1)
    if len(samples) > 1:
        sample = torch.searchsorted(samples, sites[:, 0].contiguous())
        if not torch.equal(kept, keeps(sites[:, 1:], lowest[sample], highest[sample]).all(dim=1)):
            warn(
                "a strided Conv3d gave a sample other sites at its edge than it would get alone, "
                "because TorchSparse takes the grid's bounds from the whole batch"
            )
    return reached if kept.all() else RowIndex.of(reached.coords[kept])


def _native_weight(kernel: Tensor, size: Shape) -> Tensor:
    """A view as [out, in, x, y, z]. Offsets run fastest along x in an odd kernel, else along z."""
    volume, channels = math.prod(size), kernel.shape[-2:]
    if kernel.numel() != volume * channels.numel():
        raise SpcliError(f"a weight of shape {list(kernel.shape)} needs {volume} kernel offsets")
    if volume % 2:
        return kernel.reshape(*size[::-1], *channels).permute(4, 3, 2, 1, 0)
    return kernel.reshape(*size, *channels).permute(4, 3, 0, 1, 2)


@dataclass(frozen=True)
class Partner:
    """What a layer records in `kmaps`, for the transposed layer that undoes it."""

    coords: Tensor
    geometry: Geometry
    spatial_range: Shape | None = None


class Convolution:
    """One call of a layer. Each version chooses the method, and the sites that it leads to."""

    def __init__(
        self, input: BaseTensor, window: Window, kernel: Tensor, bias: Tensor | None
    ) -> None:
        self.input, self.window, self.bias = input, window, bias
        self.weight, found = _native_weight(kernel, window.kernel), input.feats.shape
        if found[1:] != (channels := kernel.shape[-2],):
            raise SpcliError(f"Conv3d takes {channels} channels, and feats is {list(found)}")

    def multiply(self) -> BaseTensor:
        self.input.rows()  # Checks the coordinates.
        return self.input.derive(linear(self.input.feats, Filter(self.weight, self.bias)))

    def _convolve(self, target: RowIndex, geometry: Geometry) -> Tensor:
        filter = Filter(self.weight, self.bias)
        return self.input.rows().convolve(self.input.feats, target, geometry, filter)

    def onto(self, target: RowIndex, geometry: Geometry, stride: Shape) -> BaseTensor:
        """`stride` is that of the result. On the input's own sites, the rows keep their order."""
        input, features = self.input, self._convolve(target, geometry)
        if target is input.rows() and stride == tuple(input.stride):
            return input.derive(features)
        return input.on_rows(features, target, stride)

    def downwards(self, target: RowIndex, partner: Partner) -> BaseTensor:
        stride = tuple(self.input.stride)
        result = self.onto(target, partner.geometry, self.window.coarser(stride))
        self.input.kmaps["partner", stride, self.window] = partner
        return result

    def upwards(self, itself: Partner) -> tuple[BaseTensor, Partner]:
        """Return to the input of the partner, which for a layer of stride 1 is `itself`."""
        input, window = self.input, self.window
        stride = window.finer(input.stride)
        partner = itself if window.stride == ONES else input.kmaps.get(("partner", stride, window))
        if partner is None:
            raise SpcliError(
                "a transposed Conv3d returns to the input of an earlier Conv3d, and none with "
                f"kernel_size={window.kernel} and stride={window.stride} has run at tensor "
                f"stride {stride}",
                "A tensor made by hand needs the kmaps, or the _caches, of the one it comes from.",
            )
        coords = partner.coords.to(input.coords.device)
        result = input.derive(input.feats.new_empty(len(coords), 0), coords, stride)
        result.feats = self._convolve(result.rows(), replace(partner.geometry, transposed=True))
        return result, partner


class BaseConv3d(torch.nn.Module):
    # The module in which `forward` looks up `conv3d` at each call, since a script may replace it.
    functional: ClassVar[Any]
    kernel: torch.nn.Parameter
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: Window,
        dilation: Steps,
        bias: bool,
        transposed: bool,
        is_matrix: bool,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = window.kernel, window.stride
        self.dilation, self.transposed = dilation, transposed
        self.kernel_volume = math.prod(window.kernel)
        volume = () if is_matrix else (self.kernel_volume,)
        self.kernel = torch.nn.Parameter(torch.empty(*volume, in_channels, out_channels))
        row = torch.nn.Parameter(torch.empty(out_channels)) if bias else None
        self.register_parameter("bias", row)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """A seed gives the weights that it gives in TorchSparse."""
        channels = self.out_channels if self.transposed else self.in_channels
        limit = 1 / math.sqrt(channels * self.kernel_volume)
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -limit, limit)

    def extra_repr(self) -> str:
        usual = {"stride": ONES, "dilation": 1, "bias": True, "transposed": False}
        actual = vars(self) | {"bias": self.bias is not None}
        unusual = "".join(f", {key}={actual[key]}" for key in usual if actual[key] != usual[key])
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}{unusual}"
