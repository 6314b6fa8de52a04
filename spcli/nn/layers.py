"""The base of all layer modules, and the layers without a window: norms, activations, joins.

A module's arguments are its layer's settings in a config.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from spcli.backends.protocol import Backend, Loaded
from spcli.nn.derivatives import Norm, norm_of
from spcli.nn.functional import Steps
from spcli.nn.tensor import SparseTensor, check_weights, load_weights, make_layer, run_layer
from spcli.nn.torch_integration import keep_sparse_when_synchronized
from spcli.ops import activations, channels, joins, norms, pooling, rearrange
from spcli.ops.layer import Layer, Node


class LayerModule(torch.nn.Module):
    """A module that runs one layer of `spcli.ops`."""

    _layer: Layer
    _undone: Layer | None = None  # For an inverse convolution, the layer that it undoes.

    def __init__(self, kind: type[Layer], **settings: object) -> None:
        super().__init__()
        self._layer = make_layer(kind, type(self).__name__, **settings)

    def _current_layer(self) -> Layer:
        """The layer with the changes that torch's users make later, such as adding a bias."""
        layer, has_bias = self._layer, self._parameters.get("bias") is not None
        if getattr(layer, "bias", has_bias) == has_bias:
            return layer
        # A parametrized or pruned bias is an attribute, but no longer a parameter.
        return msgspec.structs.replace(layer, bias=getattr(self, "bias", None) is not None)

    def _load(self, node: Node, backend: Backend, device: torch.device) -> Loaded:
        weights = {key: getattr(self, key) for key in node.parameters}
        return load_weights(weights, node, backend, device)

    def _run(self, *tensors: SparseTensor) -> SparseTensor:
        return run_layer(self._current_layer(), tensors, self._load, self._undone)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles hold the layer under the name `layer`."""
        renamed = {"_layer" if key == "layer" else key: value for key, value in state.items()}
        super().__setstate__(renamed)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        """The layer's settings, for `print(module)`."""
        settings = msgspec.structs.asdict(self._layer).items()
        return ", ".join(f"{k}={v}" for k, v in settings if k not in ("name", "sources", "undo"))


class SingleInput(LayerModule):
    def forward(self, tensor: SparseTensor) -> SparseTensor:
        """Run the layer on `tensor`."""
        return self._run(tensor)


class GlobalPool(SingleInput):
    """Reduce each sample to one site at the origin.

    Args:
        reduce: "mean" or "max".
    """

    def __init__(self, reduce: str = "mean") -> None:
        super().__init__(pooling.GlobalPool, reduce=reduce)


class Bev(SingleInput):
    """Drop the z axis, for a bird's-eye view.

    Args:
        reduce: "stack" puts channel c of height z in channel c * depth + z, and needs a bounded
            grid. "sum", "mean" and "max" reduce each column.
    """

    def __init__(self, reduce: str = "stack") -> None:
        super().__init__(pooling.Bev, reduce=reduce)


class Rescale(SingleInput):
    """Multiply the coordinates, which puts the same rows on a finer grid.

    Args:
        factor: One whole number, or one for each axis.
    """

    def __init__(self, factor: Steps) -> None:
        super().__init__(rearrange.Rescale, factor=factor)


class Rearrange(SingleInput):
    """Transpose and then reshape each sample, as a dense [channels, *shape] array.

    Args:
        order: The new order of the dimensions, in which 0 is the channels.
        shape: The channels and then the grid's sizes. One of them may be -1.
    """

    def __init__(
        self, order: Sequence[int] | None = None, shape: Sequence[int] | None = None
    ) -> None:
        super().__init__(rearrange.Rearrange, order=order, shape=shape)


class LeakyReLU(SingleInput):
    """x where it is positive, and `slope` * x elsewhere."""

    def __init__(self, slope: float = 0.01) -> None:
        super().__init__(activations.LeakyRelu, slope=slope)


class Clamp(SingleInput):
    """Limit each feature to the range from `min` to `max`. Either may be None."""

    def __init__(self, min: float | None = None, max: float | None = None) -> None:
        super().__init__(activations.Clamp, min=min, max=max)


class SliceChannels(SingleInput):
    """Keep the channels from `start` up to but excluding `stop`."""

    def __init__(self, start: int = 0, stop: int | None = None) -> None:
        super().__init__(channels.SliceChannels, start=start, stop=stop)


class SumChannels(SingleInput):
    """Sum each run of `group` adjacent channels into one."""

    def __init__(self, group: int) -> None:
        super().__init__(channels.SumChannels, group=group)


class _Plain(LayerModule):
    _kind: type[Layer]

    def __init__(self) -> None:
        super().__init__(self._kind)


class ReLU(_Plain, SingleInput):
    """max(x, 0) of each feature."""

    _kind = activations.Relu


class GELU(_Plain, SingleInput):
    """The Gaussian error linear unit, in its exact form with erf."""

    _kind = activations.Gelu


class SiLU(_Plain, SingleInput):
    """x * sigmoid(x) of each feature."""

    _kind = activations.Silu


class Sigmoid(_Plain, SingleInput):
    """1 / (1 + exp(-x)) of each feature."""

    _kind = activations.Sigmoid


class Softmax(_Plain, SingleInput):
    """Softmax over the channels of each site."""

    _kind = activations.Softmax


class Densify(_Plain, SingleInput):
    """Give every cell of a bounded grid a site, with zeros where there was none."""

    _kind = rearrange.Densify


class Multiply(_Plain):
    """The product of two tensors on the same sites."""

    _kind = joins.Multiply

    def forward(self, first: SparseTensor, second: SparseTensor) -> SparseTensor:
        """`first` or `second` is broadcast if it has one channel, or comes from `GlobalPool`."""
        return self._run(first, second)


class _Joining(_Plain):
    def forward(self, first: SparseTensor, *others: SparseTensor) -> SparseTensor:
        """Join `first` with one or more `others`."""
        return self._run(first, *others)


class Add(_Joining):
    """The sum of tensors by coordinate, on the union of their sites."""

    _kind = joins.Add


class Concat(_Joining):
    """Concatenate the channels of tensors that have the same sites."""

    _kind = joins.Concat


class BatchNorm(SingleInput, torch.nn.BatchNorm1d):  # type: ignore[misc]
    """`torch.nn.BatchNorm1d` over the sites that are present.

    Args:
        channels: The number of channels.
        eps: Added to the variance.
        momentum: A batch's share in the running statistics, or None for a cumulative average.
    """

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float | None = 0.1) -> None:
        torch.nn.BatchNorm1d.__init__(self, channels, eps, momentum)
        self._layer = make_layer(norms.BatchNorm, type(self).__name__, eps=eps)

    def _load(self, node: Node, backend: Backend, device: torch.device) -> Norm:
        norm = norm_of(self)
        check_weights(node, vars(norm), device)
        return norm


class SyncBatchNorm(BatchNorm):
    """A `BatchNorm` that trains on the statistics of all processes in `process_group`.

    The default group is all processes, and the other arguments are those of `BatchNorm`. It is no
    subclass of torch's SyncBatchNorm, which DistributedDataParallel refuses on the CPU.
    """

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        *,
        process_group: Any = None,
    ) -> None:
        super().__init__(channels, eps, momentum)
        self.process_group = process_group


class LayerNorm(SingleInput, torch.nn.LayerNorm):  # type: ignore[misc]
    """`torch.nn.LayerNorm` over the `channels` of each site, with `eps` added to the variance."""

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        torch.nn.LayerNorm.__init__(self, channels, eps)
        self._layer = make_layer(norms.LayerNorm, type(self).__name__, eps=eps)

    def _current_layer(self) -> Layer:
        return msgspec.structs.replace(self._layer, eps=self.eps)


keep_sparse_when_synchronized(BatchNorm, SyncBatchNorm)
