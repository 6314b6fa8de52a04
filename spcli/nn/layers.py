"""A module for each layer. Its arguments are the keys that the layer has in a config."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import torch

from spcli.errors import SpcliError, located
from spcli.graph.binding import Graph
from spcli.nn.parameters import run_graph
from spcli.nn.tensor import SparseTensor
from spcli.ops import activations, convolutions, joins, norms, pooling, rearrange, rescale
from spcli.ops.layer import Layer

Steps = int | Sequence[int]


class _Layer(torch.nn.Module):
    def _describe(self, kind: type[Layer], **settings: object) -> None:
        name = type(self).__name__
        try:
            self._layer = msgspec.convert({"name": name, "from": [], **settings}, kind)
        except msgspec.ValidationError as error:
            raise SpcliError(f"{name}: {str(error).replace('$.', '')}") from None

    def _run(self, *tensors: SparseTensor) -> SparseTensor:
        inputs = {f"input {index}": tensor for index, tensor in enumerate(tensors)}
        graph = Graph({name: tensor._spec for name, tensor in inputs.items()}, {})
        layer = msgspec.structs.replace(self._layer, sources=tuple(inputs))
        with located(layer.name):
            node = self._bind(layer, graph)
        graph = Graph(graph.specs | {node.name: node.output}, {node.name: node})
        return run_graph(graph, {node.name: self}, inputs, [node.name])[node.name]

    def _bind(self, layer: Layer, graph: Graph) -> Any:
        return layer.bind(tuple(graph.specs[name] for name in layer.sources), graph.nodes)

    def extra_repr(self) -> str:
        settings = msgspec.structs.asdict(self._layer).items()
        return ", ".join(f"{k}={v}" for k, v in settings if k not in ("name", "sources", "undo"))


class _Single(_Layer):
    def forward(self, tensor: SparseTensor) -> SparseTensor:
        return self._run(tensor)


class _Weighted(_Layer):
    def _allocate(self, in_channels: int, kernel: Steps, axes: int) -> None:
        """As torch initializes its dense layers."""
        layer = self._layer
        assert isinstance(layer, convolutions.Weighted)
        sizes = (kernel,) * axes if isinstance(kernel, int) else kernel
        weight = torch.empty(layer.out, in_channels, *sizes)
        bound = 1 / math.sqrt(weight[0].numel())
        self.weight = torch.nn.Parameter(weight.uniform_(-bound, bound))
        bias = torch.empty(layer.out).uniform_(-bound, bound)
        self.register_parameter("bias", torch.nn.Parameter(bias) if layer.bias else None)


class SubmConv(_Weighted, _Single):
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


class Conv(_Weighted, _Single):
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


class ConvTranspose(_Weighted, _Single):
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
        undone: Any = msgspec.structs.replace(undo._layer, sources=("input 1",))
        self._undone = undone
        self._describe(convolutions.InverseConv, out=out_channels, bias=bias, undo=undone.name)
        kernel = undone.kernel if isinstance(undo, _Pool) else undo.weight.shape[2:]
        self._allocate(in_channels, kernel, axes)

    def forward(self, tensor: SparseTensor, fine: SparseTensor) -> SparseTensor:
        """`fine` is the tensor that `undo` was given."""
        return self._run(tensor, fine)

    def _bind(self, layer: Layer, graph: Graph) -> Any:
        undone = self._undone.bind((graph.specs["input 1"],), {})
        layer = msgspec.structs.replace(layer, sources=layer.sources[:1])
        return super()._bind(layer, replace(graph, nodes={undone.name: undone}))


class Linear(_Weighted, _Single):
    def __init__(self, in_channels: int, out_channels: int, *, bias: bool = False) -> None:
        super().__init__()
        self._describe(convolutions.Linear, out=out_channels, bias=bias)
        self._allocate(in_channels, (), 0)


class _Pool(_Single):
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


class BatchNorm(_Single, torch.nn.BatchNorm1d):  # type: ignore[misc]
    """Torch's, over the sites that are present."""

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float | None = 0.1) -> None:
        torch.nn.BatchNorm1d.__init__(self, channels, eps, momentum)
        self._describe(norms.BatchNorm, eps=eps)


class GlobalPool(_Single):
    def __init__(self, reduce: str = "mean") -> None:
        super().__init__()
        self._describe(pooling.GlobalPool, reduce=reduce)


class Bev(_Single):
    def __init__(self, reduce: str = "stack") -> None:
        super().__init__()
        self._describe(pooling.Bev, reduce=reduce)


class Rescale(_Single):
    def __init__(self, factor: Steps) -> None:
        super().__init__()
        self._describe(rescale.Rescale, factor=factor)


class Rearrange(_Single):
    def __init__(
        self, order: Sequence[int] | None = None, shape: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        self._describe(rearrange.Rearrange, order=order, shape=shape)


class LeakyReLU(_Single):
    def __init__(self, slope: float = 0.01) -> None:
        super().__init__()
        self._describe(activations.LeakyRelu, slope=slope)


class _Plain(_Layer):
    _kind: type[Layer]

    def __init__(self) -> None:
        super().__init__()
        self._describe(self._kind)


class ReLU(_Plain, _Single):
    _kind = activations.Relu


class Sigmoid(_Plain, _Single):
    _kind = activations.Sigmoid


class Softmax(_Plain, _Single):
    _kind = activations.Softmax


class _Joining(_Plain):
    def forward(self, first: SparseTensor, *others: SparseTensor) -> SparseTensor:
        return self._run(first, *others)


class Add(_Joining):
    """By coordinate, on the union of the sites."""

    _kind = joins.Add


class Concat(_Joining):
    _kind = joins.Concat
