"""The whole networks of `torchsparse.backbones`, with TorchSparse's names for their weights."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

from torch import nn

from spcli.compat.torchsparse.tensor import BaseTensor, Steps


class SparseResNet(nn.ModuleList):
    """Each entry of `blocks` is a stage: its depth, channels, kernel size and stride."""

    version: ClassVar[Any]

    def __init__(
        self,
        blocks: Sequence[tuple[int, int, Steps, Steps]],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.blocks, self.in_channels, self.width_multiplier = blocks, in_channels, width_multiplier
        width = in_channels
        for depth, channels, kernel, stride in blocks:
            before, width = width, int(channels * width_multiplier)
            first = self.version.SparseConvBlock(before, width, kernel, stride)
            others = [self.version.SparseResBlock(width, width, kernel) for _ in range(depth - 1)]
            self.append(nn.Sequential(first, *others))

    def forward(self, x: BaseTensor) -> list[BaseTensor]:
        """The result of each stage."""
        return [x := stage(x) for stage in self]


class SparseResNet21D(SparseResNet):
    def __init__(self, **kwargs: Any) -> None:
        stages = [(3, 16, 3, 1), (3, 32, 3, 2), (3, 64, 3, 2), (3, 128, 3, 2)]
        super().__init__([*stages, (1, 128, (1, 3, 1), (1, 2, 1))], **kwargs)


class SparseResUNet(nn.Module):
    version: ClassVar[Any]

    def __init__(
        self,
        stem_channels: int,
        encoder_channels: list[int],
        decoder_channels: list[int],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.in_channels, self.width_multiplier = in_channels, width_multiplier
        self.stem_channels, self.encoder_channels = stem_channels, encoder_channels
        self.decoder_channels = decoder_channels
        block, residual = self.version.SparseConvBlock, self.version.SparseResBlock
        width, skips = int(stem_channels * width_multiplier), []
        self.stem = nn.Sequential(*block(in_channels, width, 3), *block(width, width, 3))
        self.encoders, self.decoders = nn.ModuleList(), nn.ModuleList()
        for channels in encoder_channels:
            skips.append(width)
            before, width = width, int(channels * width_multiplier)
            down = block(before, before, 2, stride=2)
            self.encoders.append(
                nn.Sequential(down, residual(before, width, 3), residual(width, width, 3))
            )
        for channels in decoder_channels:
            before, width = width, int(channels * width_multiplier)
            up = self.version.SparseConvTransposeBlock(before, width, 2, stride=2)
            fuse = nn.Sequential(residual(width + skips.pop(), width, 3), residual(width, width, 3))
            self.decoders.append(nn.ModuleDict({"upsample": up, "fuse": fuse}))

    def forward(self, x: BaseTensor) -> list[BaseTensor]:
        """The results of the stem, each encoder and each decoder."""
        results = [self.stem(x)]
        for encoder in self.encoders:
            results.append(encoder(results[-1]))
        decoder: Any
        for decoder, skip in zip(self.decoders, results[-2::-1], strict=False):
            joined = self.version.cat([decoder["upsample"](results[-1]), skip])
            results.append(decoder["fuse"](joined))
        return results


class SparseResUNet42(SparseResUNet):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(32, [32, 64, 128, 256], [256, 128, 96, 96], **kwargs)


def add_to(version: ModuleType) -> None:
    """Add the networks, made of its layers, to a version's module, where pickle looks for them."""
    members = {"version": version, "__module__": version.__name__}
    for kind in (SparseResNet, SparseResNet21D, SparseResUNet, SparseResUNet42):
        vars(version).setdefault(kind.__name__, type(kind.__name__, (kind,), members))
