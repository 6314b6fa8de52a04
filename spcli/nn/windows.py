"""The convolutions and pools. A module's arguments are its layer's settings in a config."""

import math
from typing import Any

import torch

from spcli.errors import SpcliError
from spcli.nn.functional import Steps
from spcli.nn.module import LayerModule, SingleInput
from spcli.nn.tensor import SparseTensor
from spcli.ops import (
    convolutions,
    pooling,
)


class _Weighted(LayerModule):
    def _allocate(self, in_channels: int, kernel: Steps, axes: int) -> None:
        """The parameters start as those of torch's dense layers do."""
        layer: Any = self.layer
        sizes = (kernel,) * axes if isinstance(kernel, int) else kernel
        weight = torch.empty(layer.out, in_channels, *sizes)
        bound = 1 / math.sqrt(weight[0].numel())
        self.weight = torch.nn.Parameter(weight.uniform_(-bound, bound))
        bias = torch.empty(layer.out).uniform_(-bound, bound)
        self.register_parameter("bias", torch.nn.Parameter(bias) if layer.bias else None)


class SubmConv(_Weighted, SingleInput):
    """Keeps its input's sites. `axes` counts only where `kernel` is one number."""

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
        super().__init__()
        geometry = {"kernel": kernel, "padding": padding, "dilation": dilation}
        self._describe(convolutions.SubmConv, out=out_channels, bias=bias, **geometry)
        self._allocate(in_channels, kernel, axes)


class Conv(_Weighted, SingleInput):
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
        super().__init__()
        geometry = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        self._describe(convolutions.Conv, out=out_channels, bias=bias, sites=sites, **geometry)
        self._allocate(in_channels, kernel, axes)


class ConvTranspose(_Weighted, SingleInput):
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
        super().__init__()
        geometry = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        geometry["output_padding"] = output_padding
        self._describe(convolutions.ConvTranspose, out=out_channels, bias=bias, **geometry)
        self._allocate(in_channels, kernel, axes)


class InverseConv(_Weighted):
    """Goes back through the geometry of `undo`, a conv or a pool, to the sites of its input."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        undo: torch.nn.Module,
        *,
        bias: bool = False,
        axes: int = 3,
    ) -> None:
        super().__init__()
        if not isinstance(undo, Conv | SubmConv | _Pool):
            raise SpcliError(f"InverseConv undoes a conv or a pool, not {type(undo).__name__}")
        undone: Any = undo.layer
        self._undone = undone
        self._describe(convolutions.InverseConv, out=out_channels, bias=bias, undo=undone.name)
        kernel = undone.kernel if isinstance(undo, _Pool) else undo.weight.shape[2:]
        self._allocate(in_channels, kernel, axes)

    def forward(self, tensor: SparseTensor, fine: SparseTensor) -> SparseTensor:
        """`fine` is the tensor that `undo` was given."""
        return self._run(tensor, fine)


class Linear(_Weighted, SingleInput):
    def __init__(self, in_channels: int, out_channels: int, *, bias: bool = False) -> None:
        super().__init__()
        self._describe(convolutions.Linear, out=out_channels, bias=bias)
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
        super().__init__()
        geometry = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        self._describe(self._kind, sites=sites, **geometry)


class MaxPool(_Pool):
    _kind = pooling.MaxPool


class AvgPool(_Pool):
    _kind = pooling.AvgPool
