"""A module for each layer type. Its arguments are the layer's settings in a config."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec
import numpy as np
import torch

from spcli.data.tensor import Shape, whole_numbers
from spcli.errors import SpcliError
from spcli.nn.derivatives import norm_of
from spcli.nn.functional import KernelSize, Steps
from spcli.nn.tensor import SparseTensor, run_layer
from spcli.nn.torch_integration import fx_leaf, keep_sparse_when_synchronized
from spcli.ops import make_layer
from spcli.ops.layer import Layer, Node


def listed_offsets(kernel: Any, axes: int | None = None) -> tuple[Shape, ...] | None:
    """The offsets of a kernel that is given as a list of them, or None for a box."""
    entries = kernel.tolist() if hasattr(kernel, "tolist") else kernel
    if not isinstance(entries, list | tuple) or all(
        type(each) is int or not np.ndim(each) for each in entries
    ):
        return None
    listed = whole_numbers(kernel, "the list of offsets")
    if listed.ndim != 2 or listed.shape[1] != (axes or listed.shape[1]):
        raise SpcliError(f"each offset of the kernel needs {axes or 'its'} numbers: {kernel}")
    offsets = tuple(map(tuple, listed.tolist()))
    if len(set(offsets)) < len(offsets):
        raise SpcliError(f"the kernel lists an offset twice: {listed.tolist()}")
    return offsets


def channels_in_group(in_channels: int, out_channels: int, groups: int) -> int:
    """The input channels that each output channel reads."""
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise SpcliError(
            f"groups={groups} must divide both {in_channels} and {out_channels} channels"
        )
    return in_channels // groups


class LayerModule(torch.nn.Module):
    """A module that runs one layer of `spcli.ops`. A subclass names its type by `op=`."""

    _op: ClassVar[str]
    _layer: Layer
    _undone: Layer | None = None  # For an inverse convolution, the layer that it undoes.

    def __init_subclass__(cls, op: str | None = None, **more: Any) -> None:
        super().__init_subclass__(**more)
        if op is not None:
            cls._op = op

    def __init__(self, **settings: object) -> None:
        super().__init__()
        self._layer = make_layer(self._op, type(self).__name__, **settings)

    def _current_layer(self) -> Layer:
        """The layer with the changes that torch's users make later, such as adding a bias."""
        layer, has_bias = self._layer, self._parameters.get("bias") is not None
        if getattr(layer, "bias", has_bias) == has_bias:
            return layer
        # A parametrized or pruned bias is an attribute, but no longer a parameter.
        return msgspec.structs.replace(layer, bias=getattr(self, "bias", None) is not None)

    def _weights(self, node: Node) -> Mapping[str, Any]:
        return {key: getattr(self, key) for key in node.parameters}

    def _run(self, *tensors: SparseTensor) -> SparseTensor:
        return run_layer(self._current_layer(), tensors, self._weights, self._undone)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles hold the layer under the name `layer`."""
        renamed = {"_layer" if key == "layer" else key: value for key, value in state.items()}
        super().__setstate__(renamed)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        """The layer's settings, for `print(module)`."""
        settings = msgspec.structs.asdict(self._layer).items()
        return ", ".join(f"{k}={v}" for k, v in settings if k not in ("name", "sources", "undo"))


class SingleInput(LayerModule):
    @fx_leaf
    def forward(self, tensor: SparseTensor) -> SparseTensor:
        """Run the layer on `tensor`."""
        return self._run(tensor)


class _Weighted(LayerModule):
    def __init__(self, in_channels: int, size: KernelSize, axes: int, **settings: Any) -> None:
        """The parameters start as those of torch's dense layers do."""
        super().__init__(**settings)
        out, offsets = settings["out"], listed_offsets(size)
        box: Any = (size,) * axes if isinstance(size, int) else size
        read = channels_in_group(in_channels, out, settings.get("groups", 1))
        weight = torch.empty(out, read, *(box if offsets is None else [len(offsets)]))
        bound = 1 / math.sqrt(weight[0].numel())
        self.weight = torch.nn.Parameter(weight.uniform_(-bound, bound))
        bias = torch.empty(len(weight)).uniform_(-bound, bound)
        self.register_parameter("bias", torch.nn.Parameter(bias) if settings["bias"] else None)


class SubmConv(_Weighted, SingleInput, op="subm_conv"):
    """A submanifold convolution: its output has exactly the sites of its input.

    The arguments are those of `Conv`, but `padding` can only move an even kernel. An odd kernel is
    always centred.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: KernelSize,
        *,
        padding: Steps | None = None,
        dilation: Steps = 1,
        groups: int = 1,
        bias: bool = False,
        axes: int = 3,
    ) -> None:
        window = {"kernel": kernel, "padding": padding, "dilation": dilation}
        weights = {"out": out_channels, "groups": groups, "bias": bias}
        super().__init__(in_channels, kernel, axes, **window, **weights)


class Conv(_Weighted, SingleInput, op="conv"):
    """A sparse convolution that makes new sites. Its weight is [out, in / groups, *kernel].

    Args:
        in_channels: The input's channels.
        out_channels: The output's channels.
        kernel: The window's size. This and the next three take one number, or one for each axis.
            Or a list of offsets, such as [[0, 0], [1, 0], [-1, 0]]: the weight is then
            [out, in / groups, offsets].
        stride: The step between windows.
        padding: The empty cells added on both sides of each axis.
        dilation: The spacing of the kernel's offsets.
        groups: Splits the channels into this many separate convolutions. A depthwise layer has as
            many groups as input channels.
        sites: "touched" makes a site wherever the window covers an input, as spconv does. "floor"
            divides the input's coordinates by the stride, as MinkowskiEngine does.
        bias: Whether to add a learnt bias.
        axes: 2, 3 or 4, if `kernel` is one number.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: KernelSize,
        stride: Steps = 1,
        padding: Steps = 0,
        *,
        dilation: Steps = 1,
        groups: int = 1,
        sites: str = "touched",
        bias: bool = False,
        axes: int = 3,
    ) -> None:
        window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        weights = {"out": out_channels, "groups": groups, "bias": bias}
        super().__init__(in_channels, kernel, axes, sites=sites, **window, **weights)


class ConvTranspose(_Weighted, SingleInput, op="conv_transpose"):
    """A transposed convolution, with a site wherever an input's window reaches.

    The arguments are those of `Conv`. `output_padding` adds cells at the end of each axis of the
    output's grid. The weight is [out, in / groups, *kernel], unlike torch's.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: KernelSize,
        stride: Steps = 1,
        padding: Steps = 0,
        *,
        dilation: Steps = 1,
        groups: int = 1,
        output_padding: Steps = 0,
        bias: bool = False,
        axes: int = 3,
    ) -> None:
        window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        weights = {"out": out_channels, "groups": groups, "bias": bias}
        super().__init__(
            in_channels, kernel, axes, output_padding=output_padding, **window, **weights
        )


class InverseConv(_Weighted, op="inverse_conv"):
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
        groups: int = 1,
        bias: bool = False,
        axes: int = 3,
    ) -> None:
        if not isinstance(undo, Conv | SubmConv | _Pool):
            raise SpcliError(f"InverseConv undoes a conv or a pool, not {type(undo).__name__}")
        undone: Any = undo._layer  # noqa: SLF001
        kernel = undone.kernel if isinstance(undo, _Pool) else undo.weight.shape[2:]
        weights = {"out": out_channels, "groups": groups, "bias": bias}
        super().__init__(in_channels, kernel, axes, undo=undone.name, **weights)
        self._undone = undone

    @fx_leaf
    def forward(self, tensor: SparseTensor, fine: SparseTensor) -> SparseTensor:
        """Convolve `tensor` onto the sites of `fine`, which was the input of `undo`."""
        return self._run(tensor, fine)


class Linear(_Weighted, SingleInput, op="linear"):
    """Map each site's `in_channels` to `out_channels` by one matrix, with a `bias` if asked."""

    def __init__(self, in_channels: int, out_channels: int, *, bias: bool = False) -> None:
        super().__init__(in_channels, (), 0, out=out_channels, bias=bias)


class _Pool(SingleInput):
    def __init__(
        self,
        kernel: KernelSize,
        stride: Steps = 1,
        padding: Steps = 0,
        *,
        dilation: Steps = 1,
        sites: str = "touched",
    ) -> None:
        window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        super().__init__(sites=sites, **window)


class MaxPool(_Pool, op="max_pool"):
    """The maximum of the sites present in each window. The arguments are those of `Conv`."""


class AvgPool(_Pool, op="avg_pool"):
    """The mean of the sites present in each window. The arguments are those of `Conv`."""


class GlobalPool(SingleInput, op="global_pool"):
    """Reduce each sample to one site at the origin.

    Args:
        reduce: "mean" or "max".
    """

    def __init__(self, reduce: str = "mean") -> None:
        super().__init__(reduce=reduce)


class Bev(SingleInput, op="bev"):
    """Drop the z axis, for a bird's-eye view.

    Args:
        reduce: "stack" puts channel c of height z in channel c * depth + z, and needs a bounded
            grid. "sum", "mean" and "max" reduce each column.
    """

    def __init__(self, reduce: str = "stack") -> None:
        super().__init__(reduce=reduce)


class Rescale(SingleInput, op="rescale"):
    """Multiply the coordinates, which puts the same rows on a finer grid.

    Args:
        factor: One whole number, or one for each axis.
    """

    def __init__(self, factor: Steps) -> None:
        super().__init__(factor=factor)


class Rearrange(SingleInput, op="rearrange"):
    """Transpose and then reshape each sample, as a dense [channels, *shape] array.

    Args:
        order: The new order of the dimensions, in which 0 is the channels.
        shape: The channels and then the grid's sizes. One of them may be -1.
    """

    def __init__(
        self, order: Sequence[int] | None = None, shape: Sequence[int] | None = None
    ) -> None:
        super().__init__(order=order, shape=shape)


class LeakyReLU(SingleInput, op="leaky_relu"):
    """x where it is positive, and `slope` * x elsewhere."""

    def __init__(self, slope: float = 0.01) -> None:
        super().__init__(slope=slope)


class Clamp(SingleInput, op="clamp"):
    """Limit each feature to the range from `min` to `max`. Either may be None."""

    def __init__(self, min: float | None = None, max: float | None = None) -> None:
        super().__init__(min=min, max=max)


class SliceChannels(SingleInput, op="slice_channels"):
    """Keep the channels from `start` up to but excluding `stop`."""

    def __init__(self, start: int = 0, stop: int | None = None) -> None:
        super().__init__(start=start, stop=stop)


class SumChannels(SingleInput, op="sum_channels"):
    """Sum each run of `group` adjacent channels into one."""

    def __init__(self, group: int) -> None:
        super().__init__(group=group)


class ReLU(SingleInput, op="relu"):
    """max(x, 0) of each feature."""


class GELU(SingleInput, op="gelu"):
    """The Gaussian error linear unit, in its exact form with erf."""


class SiLU(SingleInput, op="silu"):
    """x * sigmoid(x) of each feature."""


class Sigmoid(SingleInput, op="sigmoid"):
    """1 / (1 + exp(-x)) of each feature."""


class Softmax(SingleInput, op="softmax"):
    """Softmax over the channels of each site."""


class Densify(SingleInput, op="densify"):
    """Give every cell of a bounded grid a site, with zeros where there was none."""


class Multiply(LayerModule, op="multiply"):
    """The product of two tensors on the same sites."""

    @fx_leaf
    def forward(self, first: SparseTensor, second: SparseTensor) -> SparseTensor:
        """`first` or `second` is broadcast if it has one channel, or comes from `GlobalPool`."""
        return self._run(first, second)


class _Joining(LayerModule):
    @fx_leaf
    def forward(self, first: SparseTensor, *others: SparseTensor) -> SparseTensor:
        """Join `first` with one or more `others`."""
        return self._run(first, *others)


class Add(_Joining, op="add"):
    """The sum of tensors by coordinate, on the union of their sites."""


class Concat(_Joining, op="concat"):
    """Concatenate the channels of tensors that have the same sites."""


class BatchNorm(SingleInput, torch.nn.BatchNorm1d):  # type: ignore[misc]
    """`torch.nn.BatchNorm1d` over the sites that are present.

    Args:
        channels: The number of channels.
        eps: Added to the variance.
        momentum: A batch's share in the running statistics, or None for a cumulative average.
    """

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float | None = 0.1) -> None:
        torch.nn.BatchNorm1d.__init__(self, channels, eps, momentum)
        self._layer = make_layer("batch_norm", type(self).__name__, eps=eps)

    def _weights(self, node: Node) -> Mapping[str, Any]:
        return vars(norm_of(self))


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
        self._layer = make_layer("layer_norm", type(self).__name__, eps=eps)

    def _current_layer(self) -> Layer:
        return msgspec.structs.replace(self._layer, eps=self.eps)


keep_sparse_when_synchronized(BatchNorm, SyncBatchNorm)
