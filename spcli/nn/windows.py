"""The modules that slide a window over the grid: convolutions and pools."""

import math
from typing import Any

import torch

from spcli.errors import SpcliError
from spcli.nn.functional import Steps
from spcli.nn.layers import LayerModule, SingleInput
from spcli.nn.tensor import SparseTensor
from spcli.ops import convolutions, pooling


class _Weighted(LayerModule):
    def _allocate(self, in_channels: int, kernel: Steps, axes: int) -> None:
        """Initialize the parameters as torch's dense layers do."""
        layer: Any = self._layer
        sizes = (kernel,) * axes if isinstance(kernel, int) else kernel
        weight = torch.empty(layer.out, in_channels, *sizes)
        bound = 1 / math.sqrt(weight[0].numel())
        self.weight = torch.nn.Parameter(weight.uniform_(-bound, bound))
        bias = torch.empty(layer.out).uniform_(-bound, bound)
        self.register_parameter("bias", torch.nn.Parameter(bias) if layer.bias else None)


class SubmConv(_Weighted, SingleInput):
    """A submanifold convolution: its output has exactly the sites of its input.

    The arguments are those of `Conv`, but `padding` can only move an even kernel. An odd kernel is
    always centred.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Steps,
        *,
        padding: Steps | None = None,
        dilation: Steps = 1,
        bias: bool = False,
        axes: int = 3,
    ) -> None:
        geometry = {"kernel": kernel, "padding": padding, "dilation": dilation}
        super().__init__(convolutions.SubmConv, out=out_channels, bias=bias, **geometry)
        self._allocate(in_channels, kernel, axes)


class Conv(_Weighted, SingleInput):
    """A sparse convolution that makes new sites. Its weight is [out, in, *kernel].

    Args:
        in_channels: The input's channels.
        out_channels: The output's channels.
        kernel: The window's size. This and the next three take one number, or one for each axis.
        stride: The step between windows.
        padding: The empty cells added on both sides of each axis.
        dilation: The spacing of the kernel's offsets.
        sites: "touched" makes a site wherever the window covers an input, as spconv does. "floor"
            divides the input's coordinates by the stride, as MinkowskiEngine does.
        bias: Whether to add a learnt bias.
        axes: 2 or 3, if `kernel` is one number.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Steps,
        stride: Steps = 1,
        padding: Steps = 0,
        *,
        dilation: Steps = 1,
        sites: str = "touched",
        bias: bool = False,
        axes: int = 3,
    ) -> None:
        geometry = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        super().__init__(convolutions.Conv, out=out_channels, bias=bias, sites=sites, **geometry)
        self._allocate(in_channels, kernel, axes)


class ConvTranspose(_Weighted, SingleInput):
    """A transposed convolution, with a site wherever an input's window reaches.

    The arguments are those of `Conv`. `output_padding` adds cells at the end of each axis of the
    output's grid. The weight is [out, in, *kernel], unlike torch's.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Steps,
        stride: Steps = 1,
        padding: Steps = 0,
        *,
        dilation: Steps = 1,
        output_padding: Steps = 0,
        bias: bool = False,
        axes: int = 3,
    ) -> None:
        geometry = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        geometry["output_padding"] = output_padding
        super().__init__(convolutions.ConvTranspose, out=out_channels, bias=bias, **geometry)
        self._allocate(in_channels, kernel, axes)


class InverseConv(_Weighted):
    """A transposed convolution that returns to the sites of an earlier layer's input.

    `undo` is that layer: a convolution or a pool, whose window this one uses. The other arguments
    are those of `Conv`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        undo: torch.nn.Module,
        *,
        bias: bool = False,
        axes: int = 3,
    ) -> None:
        if not isinstance(undo, Conv | SubmConv | _Pool):
            raise SpcliError(f"InverseConv undoes a conv or a pool, not {type(undo).__name__}")
        undone: Any = undo._layer  # noqa: SLF001
        super().__init__(convolutions.InverseConv, out=out_channels, bias=bias, undo=undone.name)
        self._undone = undone
        kernel = undone.kernel if isinstance(undo, _Pool) else undo.weight.shape[2:]
        self._allocate(in_channels, kernel, axes)

    def forward(self, tensor: SparseTensor, fine: SparseTensor) -> SparseTensor:
        """Convolve `tensor` onto the sites of `fine`, which was the input of `undo`."""
        return self._run(tensor, fine)


class Linear(_Weighted, SingleInput):
    """Map each site's `in_channels` to `out_channels` by one matrix, with a `bias` if asked."""

    def __init__(self, in_channels: int, out_channels: int, *, bias: bool = False) -> None:
        super().__init__(convolutions.Linear, out=out_channels, bias=bias)
        self._allocate(in_channels, (), 0)


class _Pool(SingleInput):
    _kind: type[pooling.Pool]

    def __init__(
        self,
        kernel: Steps,
        stride: Steps = 1,
        padding: Steps = 0,
        *,
        dilation: Steps = 1,
        sites: str = "touched",
    ) -> None:
        geometry = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        super().__init__(self._kind, sites=sites, **geometry)


class MaxPool(_Pool):
    """The maximum of the sites present in each window. The arguments are those of `Conv`."""

    _kind = pooling.MaxPool


class AvgPool(_Pool):
    """The mean of the sites present in each window. The arguments are those of `Conv`."""

    _kind = pooling.AvgPool
