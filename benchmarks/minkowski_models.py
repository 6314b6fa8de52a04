"""A MinkUNet34C written on MinkowskiEngine's API, to be timed on it and under `spcli exec`."""

from typing import Any

import MinkowskiEngine as ME
import numpy as np
import torch
from MinkowskiEngine.modules.resnet_block import BasicBlock
from torch import nn

CLASSES = 20
ENCODER = (32, 2), (64, 3), (128, 4), (256, 6)  # The channels and blocks of each stage.
DECODER = (256, 2), (128, 2), (96, 2), (96, 2)


def normalized(convolution: nn.Module, channels: int) -> nn.Sequential:
    return nn.Sequential(convolution, ME.MinkowskiBatchNorm(channels), ME.MinkowskiReLU(True))


def stage(into: int, out: int, blocks: int) -> nn.Sequential:
    shortcut = None
    if into != out:
        projection = ME.MinkowskiConvolution(into, out, 1, dimension=3)
        shortcut = nn.Sequential(projection, ME.MinkowskiBatchNorm(out))
    first = BasicBlock(into, out, downsample=shortcut, dimension=3)
    return nn.Sequential(first, *(BasicBlock(out, out, dimension=3) for _ in range(blocks - 1)))


class MinkUNet34C(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = normalized(ME.MinkowskiConvolution(channels, 32, 5, dimension=3), 32)
        self.encoder, self.upwards, self.decoder = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        widths = [32]
        for out, blocks in ENCODER:
            into = widths[-1]
            down = normalized(ME.MinkowskiConvolution(into, into, 2, 2, dimension=3), into)
            self.encoder.append(nn.Sequential(down, stage(into, out, blocks)))
            widths.append(out)
        into = widths.pop()
        for out, blocks in DECODER:
            up = ME.MinkowskiConvolutionTranspose(into, out, 2, 2, dimension=3)
            self.upwards.append(normalized(up, out))
            self.decoder.append(stage(out + widths.pop(), out, blocks))
            into = out
        self.head = ME.MinkowskiConvolution(into, CLASSES, 1, bias=True, dimension=3)

    def forward(self, x: Any) -> Any:
        x, skips = self.stem(x), []
        for down in self.encoder:
            skips.append(x)
            x = down(x)
        for up, blocks in zip(self.upwards, self.decoder, strict=True):
            x = blocks(ME.cat(up(x), skips.pop()))
        return self.head(x)


class Script:
    """Each call starts from a new tensor, and so builds every kernel map."""

    def __init__(self, features: Any, coords: Any) -> None:
        torch.manual_seed(0)
        self._given = torch.tensor(features), torch.tensor(coords)
        self._network = MinkUNet34C(features.shape[1])
        for name, kernel in self._network.named_parameters():
            if name.endswith("kernel"):
                ME.utils.kaiming_normal_(kernel, mode="fan_out", nonlinearity="relu")

    @torch.no_grad()
    def infer(self) -> tuple[Any, Any]:
        result = self._network.eval()(ME.SparseTensor(*self._given))
        return result.C.numpy(), result.F.numpy()

    def train(self) -> Any:
        """One step, which changes every weight. It returns the first weight's gradient."""
        optimizer = torch.optim.SGD(self._network.train().parameters(), 1e-4)
        optimizer.zero_grad()
        scores = self._network(ME.SparseTensor(*self._given)).F
        labels = torch.arange(len(scores)) % CLASSES
        torch.autograd.backward(nn.functional.cross_entropy(scores, labels))
        optimizer.step()
        return np.asarray(next(self._network.parameters()).grad)
