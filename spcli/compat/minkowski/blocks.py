"""The residual blocks of `MinkowskiEngine.modules`, with its names for their parameters."""

from typing import Any, ClassVar

from torch import nn

from spcli.compat.minkowski.convolution import MinkowskiConvolution
from spcli.compat.minkowski.layers import NONLINEARITIES, MinkowskiBatchNorm, MinkowskiLinear
from spcli.compat.minkowski.samples import MinkowskiBroadcastMultiplication, MinkowskiGlobalPooling
from spcli.compat.minkowski.tensor import SparseTensor

ReLU, Sigmoid = NONLINEARITIES["MinkowskiReLU"], NONLINEARITIES["MinkowskiSigmoid"]


class _Block(nn.Module):
    expansion: ClassVar[int]
    kernel_sizes: ClassVar[tuple[int, ...]]  # The first of size 3 takes the block's stride.

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        sizes = self.kernel_sizes
        widths = [inplanes, *[planes] * (len(sizes) - 1), planes * self.expansion]
        for index, size in enumerate(sizes):
            window = size, stride if index == sizes.index(3) else 1, dilation if size > 1 else 1
            conv = MinkowskiConvolution(
                widths[index], widths[index + 1], *window, dimension=dimension
            )
            self.add_module(f"conv{index + 1}", conv)
            self.add_module(
                f"norm{index + 1}", MinkowskiBatchNorm(widths[index + 1], momentum=bn_momentum)
            )
        self.relu, self.downsample = ReLU(inplace=True), downsample

    def _branch(self, x: SparseTensor) -> Any:
        for number in range(1, len(self.kernel_sizes) + 1):
            conv, norm = getattr(self, f"conv{number}"), getattr(self, f"norm{number}")
            x = norm(conv(x if number == 1 else self.relu(x)))
        return x

    def forward(self, x: SparseTensor) -> Any:
        result = self._branch(x)
        result += x if self.downsample is None else self.downsample(x)
        return self.relu(result)


class BasicBlock(_Block):
    expansion, kernel_sizes = 1, (3, 3)


class Bottleneck(_Block):
    expansion, kernel_sizes = 4, (1, 3, 1)


class SELayer(nn.Module):
    """Squeeze and excitation: scales each sample's channels by a gate from their means."""

    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        narrow = channel // reduction
        squeeze, excite = MinkowskiLinear(channel, narrow), MinkowskiLinear(narrow, channel)
        self.fc = nn.Sequential(squeeze, ReLU(inplace=True), excite, Sigmoid())
        self.pooling = MinkowskiGlobalPooling()
        self.broadcast_mul = MinkowskiBroadcastMultiplication()

    def forward(self, x: SparseTensor) -> Any:
        return self.broadcast_mul(x, self.fc(self.pooling(x)))


class _Gated(_Block):
    def __init__(
        self, inplanes: int, planes: int, *args: Any, reduction: int = 16, D: int = 3, **kwargs: Any
    ) -> None:
        if len(args) > 3:
            raise TypeError(f"{type(self).__name__} takes reduction and D by keyword")
        super().__init__(inplanes, planes, *args, **{"dimension": D, **kwargs})
        self.se = SELayer(planes * self.expansion, reduction)

    def _branch(self, x: SparseTensor) -> Any:
        return self.se(super()._branch(x))


class SEBasicBlock(_Gated, BasicBlock):
    pass


class SEBottleneck(_Gated, Bottleneck):
    pass
