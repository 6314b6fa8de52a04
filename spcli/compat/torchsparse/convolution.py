"""What the convolutions of both TorchSparse versions share.

Unlike TorchSparse's, they take `groups`, four axes, and a list of offsets as `kernel_size`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from spcli.compat.rows import RowIndex, linear
from spcli.compat.torchsparse.tensor import BaseTensor, Steps, make_ntuple
from spcli.data.geometry import Geometry
from spcli.data.tensor import Shape
from spcli.errors import SpcliError, warn
from spcli.nn.bridge import Arrange, Filter
from spcli.nn.layers import channels_in_group, listed_offsets
from spcli.nn.torch_integration import fx_leaf

# Says which sites to keep, from their x, y, z and the input's lowest and highest coordinates.
SiteFilter = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Window:
    """A layer's settings. TorchSparse ignores dilation, so they do not include it."""

    kernel: Shape
    stride: Shape
    offsets: tuple[Shape, ...] | None = None  # If they are listed, `kernel` is their box.

    @classmethod
    def checked(
        cls, kernel_size: Any, stride: Steps, dilation: Steps = 1, axes: int = 3
    ) -> "Window":
        if offsets := listed_offsets(kernel_size, axes):
            kernel_size = Geometry.of_offsets(offsets, (1,) * axes, (1,) * axes).kernel
        window = cls(make_ntuple(kernel_size, axes), make_ntuple(stride, axes), offsets)
        if min(*window.kernel, *window.stride) < 1:
            raise SpcliError(f"kernel_size={kernel_size} and stride={stride} must be positive")
        if dilation != 1 and set(make_ntuple(dilation, axes)) != {1} and max(window.kernel) > 1:
            warn("TorchSparse's Conv3d ignores its dilation, and so does spcli, to match it")
        return window

    @property
    def volume(self) -> int:
        return len(self.offsets) if self.offsets else math.prod(self.kernel)

    @property
    def is_strided(self) -> bool:
        return max(self.stride) > 1

    @property
    def is_product(self) -> bool:
        """Whether the layer is a plain matrix product."""
        return max(*self.kernel, *self.stride) == 1 and not self.offsets

    @property
    def is_tiling(self) -> bool:
        """Whether TorchSparse finds the output's sites by dividing the input's."""
        per_axis = zip(self.kernel, self.stride, strict=True)
        return bool(self.offsets) or all(step in (1, size) for size, step in per_axis)

    def geometry(self, padding: Shape | None = None) -> Geometry:
        return Geometry(self.kernel, self.stride, padding or self._all(0), self._all(1))

    def centred(self) -> Geometry:
        """An even kernel reaches one site further up than down."""
        if self.offsets:
            return Geometry.of_offsets(self.offsets, self.stride, self._all(1))
        return self.geometry(tuple((size - 1) // 2 for size in self.kernel))

    def divided_sites(self, source: RowIndex) -> RowIndex:
        return source.reached(Window(self.stride, self.stride).geometry())

    def _all(self, value: int) -> Shape:
        return (value,) * len(self.stride)

    def arrange(self, kernel: Tensor) -> Tensor:
        """A view as [out, in, *kernel]. Offsets run fastest along x in an odd box, else along z."""
        size, channels = [self.volume] if self.offsets else self.kernel, kernel.shape[-2:]
        if self.volume % 2:
            return kernel.reshape(*size[::-1], *channels).permute(*reversed(range(len(size) + 2)))
        return kernel.reshape(*size, *channels).movedim((-1, -2), (0, 1))

    def coarser(self, stride: Shape) -> Shape:
        return tuple(fine * step for fine, step in zip(stride, self.stride, strict=True))

    def finer(self, stride: Shape) -> Shape:
        return tuple(coarse // step for coarse, step in zip(stride, self.stride, strict=True))


@cache
def _layout_of(window: Window) -> Arrange:
    """One function for equal windows, whose bound methods would not compare equal."""
    return window.arrange


def filter_sites(reached: RowIndex, source: RowIndex, keeps: SiteFilter) -> RowIndex:
    """TorchSparse takes its bounds from the whole batch, so a sample may gain or lose by it."""
    if len(reached.coords) == 0:
        return reached
    sites, coords = reached.coords.long(), source.coords.long()
    samples, sample_of_row = torch.unique(coords[:, 0], return_inverse=True)
    index = sample_of_row[:, None].expand_as(coords[:, 1:])
    lowest, highest = (
        coords.new_zeros(len(samples), index.shape[1]).scatter_reduce(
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


@dataclass(frozen=True)
class Partner:
    """What a layer records in `kmaps`, for the transposed layer that undoes it."""

    coords: Tensor
    geometry: Geometry
    spatial_range: Shape | None = None


class Convolution:
    """One call of a layer. Each version chooses the method, and the sites that it leads to."""

    def __init__(
        self, input: BaseTensor, window: Window, kernel: Tensor, bias: Tensor | None, groups: int
    ) -> None:
        self.input, self.window, found = input, window, input.feats.shape
        if kernel.numel() != window.volume * kernel.shape[-2:].numel():
            raise SpcliError(
                f"a weight of shape {list(kernel.shape)} needs {window.volume} kernel offsets"
            )
        if found[1:] != (channels := kernel.shape[-2] * groups,):
            raise SpcliError(f"Conv3d takes {channels} channels, and feats is {list(found)}")
        self.filter = Filter(kernel, bias, _layout_of(window), groups)

    def multiply(self) -> BaseTensor:
        self.input.check_coords()
        return self.input.derive(linear(self.input.feats, self.filter))

    def onto(self, target: RowIndex, geometry: Geometry, stride: Shape) -> BaseTensor:
        """`stride` is that of the result. On the input's own sites, the rows keep their order."""
        input, source = self.input, self.input.rows()
        features = source.convolve(input.feats, target, geometry, self.filter)
        if target is source and stride == tuple(input.stride):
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
        partner = input.kmaps.get(("partner", stride, window)) if window.is_strided else itself
        if partner is None:
            raise SpcliError(
                "a transposed Conv3d returns to the input of an earlier Conv3d, and none with "
                f"kernel_size={window.kernel} and stride={window.stride} has run at tensor "
                f"stride {stride}",
                "A tensor made by hand needs the kmaps, or the _caches, of the one it comes from.",
            )
        coords = partner.coords.to(input.coords.device)
        result = input.derive(input.feats.new_empty(len(coords), 0), coords, stride)
        back = replace(partner.geometry, transposed=True)
        result.feats = input.rows().convolve(input.feats, result.rows(), back, self.filter)
        return result, partner


class BaseConv3d(torch.nn.Module):
    # The module in which `forward` looks up `conv3d` at each call, since a script may replace it.
    functional: ClassVar[Any]
    axes: ClassVar[int] = 3
    kernel: torch.nn.Parameter
    bias: torch.nn.Parameter | None
    groups = 1
    offsets: tuple[Shape, ...] | None = None

    def __init__(
        self,
        channels: tuple[int, int],
        window: Window,
        dilation: Steps,
        groups: int,
        bias: bool,
        transposed: bool,
        is_matrix: bool,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = _, out_channels = channels
        self.kernel_size, self.stride, self.offsets = window.kernel, window.stride, window.offsets
        self.dilation, self.groups, self.transposed = dilation, groups, transposed
        self.kernel_volume = window.volume
        volume = () if is_matrix and not window.offsets else (window.volume,)
        read = channels_in_group(*channels, groups)
        self.kernel = torch.nn.Parameter(torch.empty(*volume, read, out_channels))
        row = torch.nn.Parameter(torch.empty(out_channels)) if bias else None
        self.register_parameter("bias", row)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """A seed gives the weights that it gives in TorchSparse."""
        channels = self.out_channels if self.transposed else self.in_channels
        limit = 1 / math.sqrt(channels // self.groups * self.kernel_volume)
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -limit, limit)

    @fx_leaf
    def forward(self, input: BaseTensor) -> Any:
        settings = {name: getattr(self, name) for name in ("stride", "dilation", "transposed")}
        settings |= {"kernel_size": self.offsets or self.kernel_size, **self._own_settings()}
        if self.groups != 1:  # A script's own conv3d does not know of it.
            settings["groups"] = self.groups
        return self.functional.conv3d(input, weight=self.kernel, bias=self.bias, **settings)

    def _own_settings(self) -> dict[str, Any]:
        """The arguments of `conv3d` that only one version has."""
        return {}

    def extra_repr(self) -> str:
        usual = {
            "stride": (1,) * self.axes,
            "dilation": 1,
            "groups": 1,
            "bias": True,
            "transposed": False,
        }
        actual = vars(self) | {"bias": self.bias is not None, "groups": self.groups}
        unusual = "".join(f", {key}={actual[key]}" for key in usual if actual[key] != usual[key])
        kernel = self.offsets or self.kernel_size
        return f"{self.in_channels}, {self.out_channels}, kernel_size={kernel}{unusual}"
