"""The layers without parameters or a window. Their arguments are their settings in a config."""

from collections.abc import Sequence

from spcli.nn.functional import Steps
from spcli.nn.module import LayerModule, SingleInput
from spcli.nn.tensor import SparseTensor
from spcli.ops import activations, channels, densify, joins, pooling, rearrange, rescale
from spcli.ops.layer import Layer


class GlobalPool(SingleInput):
    def __init__(self, reduce: str = "mean") -> None:
        super().__init__()
        self._describe(pooling.GlobalPool, reduce=reduce)


class Bev(SingleInput):
    def __init__(self, reduce: str = "stack") -> None:
        super().__init__()
        self._describe(pooling.Bev, reduce=reduce)


class Rescale(SingleInput):
    def __init__(self, factor: Steps) -> None:
        super().__init__()
        self._describe(rescale.Rescale, factor=factor)


class Rearrange(SingleInput):
    def __init__(
        self, order: Sequence[int] | None = None, shape: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        self._describe(rearrange.Rearrange, order=order, shape=shape)


class LeakyReLU(SingleInput):
    def __init__(self, slope: float = 0.01) -> None:
        super().__init__()
        self._describe(activations.LeakyRelu, slope=slope)


class Clamp(SingleInput):
    def __init__(self, min: float | None = None, max: float | None = None) -> None:
        super().__init__()
        self._describe(activations.Clamp, min=min, max=max)


class SliceChannels(SingleInput):
    def __init__(self, start: int = 0, stop: int | None = None) -> None:
        super().__init__()
        self._describe(channels.SliceChannels, start=start, stop=stop)


class SumChannels(SingleInput):
    def __init__(self, group: int) -> None:
        super().__init__()
        self._describe(channels.SumChannels, group=group)


class _Plain(LayerModule):
    _kind: type[Layer]

    def __init__(self) -> None:
        super().__init__()
        self._describe(self._kind)


class ReLU(_Plain, SingleInput):
    _kind = activations.Relu


class GELU(_Plain, SingleInput):
    _kind = activations.Gelu


class SiLU(_Plain, SingleInput):
    _kind = activations.Silu


class Sigmoid(_Plain, SingleInput):
    _kind = activations.Sigmoid


class Softmax(_Plain, SingleInput):
    _kind = activations.Softmax


class Densify(_Plain, SingleInput):
    _kind = densify.Densify


class Multiply(_Plain):
    """Either input may have one channel, or come from `GlobalPool`, and is then broadcast."""

    _kind = joins.Multiply

    def forward(self, first: SparseTensor, second: SparseTensor) -> SparseTensor:
        return self._run(first, second)


class _Joining(_Plain):
    def forward(self, first: SparseTensor, *others: SparseTensor) -> SparseTensor:
        return self._run(first, *others)


class Add(_Joining):
    """By coordinate, on the union of the sites."""

    _kind = joins.Add


class Concat(_Joining):
    _kind = joins.Concat
