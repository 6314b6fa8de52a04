"""The blocks of `torchsparse.backbones.modules`. Each version names its own convolution."""

from collections.abc import Callable
from typing import ClassVar

from torch import nn

from spcli.compat.torchsparse.layers import BatchNorm, ReLU
from spcli.compat.torchsparse.tensor import BaseTensor, Steps, make_ntuple


class ConvBlock(nn.Sequential):
    conv: ClassVar[Callable[..., nn.Module]]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Steps,
        stride: Steps = 1,
        dilation: int = 1,
    ) -> None:
        settings = {"stride": stride, "dilation": dilation, "transposed": self.transposed}
        conv = type(self).conv(in_channels, out_channels, kernel_size, **settings)
        super().__init__(conv, BatchNorm(out_channels), ReLU(inplace=True))


class ResBlock(nn.Module):
    conv: ClassVar[Callable[..., nn.Module]]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Steps,
        stride: Steps = 1,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        conv, out = type(self).conv, out_channels
        first = conv(in_channels, out, kernel_size, stride=stride, dilation=dilation)
        second = conv(out, out, kernel_size, dilation=dilation)
        self.main = nn.Sequential(first, BatchNorm(out), ReLU(inplace=True), second, BatchNorm(out))
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out or max(make_ntuple(stride, 3)) > 1:
            self.shortcut = nn.Sequential(conv(in_channels, out, 1, stride=stride), BatchNorm(out))
        self.relu = ReLU(inplace=True)

    def forward(self, x: BaseTensor) -> BaseTensor:
        result: BaseTensor = self.relu(self.main(x) + self.shortcut(x))
        return result
