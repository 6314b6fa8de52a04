"""The three benchmark networks as a spconv user writes them, for compat.py. It knows no spcli."""

from typing import Any

import spconv.pytorch as spconv
import torch
from torch import nn


def unit(convolution: Any) -> Any:
    norm = nn.BatchNorm1d(convolution.out_channels, eps=1e-3)
    return spconv.SparseSequential(convolution, norm, nn.ReLU())


def subm(before: int, after: int, key: str, bias: bool = False) -> Any:
    return spconv.SubMConv3d(before, after, 3, bias=bias, indice_key=key)


class Residual(spconv.SparseModule):  # type: ignore[misc]
    """As in most code bases, its norms and activations are called on the features."""

    def __init__(self, before: int, after: int, key: str, bias: bool = False) -> None:
        super().__init__()
        self.conv1, self.bn1 = subm(before, after, key, bias), nn.BatchNorm1d(after, eps=1e-3)
        self.conv2, self.bn2 = subm(after, after, key, bias), nn.BatchNorm1d(after, eps=1e-3)
        self.relu, self.shortcut = nn.ReLU(), nn.Identity()
        if before != after:
            projection = spconv.SubMConv3d(before, after, 1, bias=False)
            self.shortcut = spconv.SparseSequential(projection, nn.BatchNorm1d(after, eps=1e-3))

    def forward(self, x: Any) -> Any:
        y = self.conv1(x)
        y = self.conv2(y.replace_feature(self.relu(self.bn1(y.features))))
        return y.replace_feature(self.relu(self.bn2(y.features) + self.shortcut(x).features))


def backbone(channels: int, residual: bool) -> Any:
    """That of SECOND, or with residual blocks that of CenterPoint. Its axes are z, y, x."""
    widths = 16, 32, 64, 128 if residual else 64
    layers = [unit(subm(channels, 16, "0"))]
    for level, width in enumerate(widths):
        key, padding = str(level), (0, 1, 1) if level == 3 else 1
        if level:
            down = spconv.SparseConv3d(widths[level - 1], width, 3, 2, padding, bias=False)
            layers.append(unit(down))
        if residual:
            layers += [Residual(width, width, key, bias=True) for _ in range(2)]
        else:
            layers += [unit(subm(width, width, key)) for _ in range(2 if level else 1)]
    last = spconv.SparseConv3d(widths[-1], 128, (3, 1, 1), (2, 1, 1), bias=False)
    return spconv.SparseSequential(*layers, unit(last))


class MinkUNet(nn.Module):
    """At half width, as the preset is."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = spconv.SparseSequential(unit(subm(channels, 16, "0")), unit(subm(16, 16, "0")))
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        widths = 16, 16, 32, 64, 128
        for level in range(4):
            before, after = widths[level : level + 2]
            down = spconv.SparseConv3d(before, before, 2, 2, bias=False, indice_key=f"down{level}")
            self.down.append(nn.Sequential(unit(down), self._blocks(before, after, level + 1)))
        for level, before, after in ((3, 128, 128), (2, 128, 64), (1, 64, 48), (0, 48, 48)):
            up = spconv.SparseInverseConv3d(before, after, 2, f"down{level}", bias=False)
            self.up.append(unit(up))
            self.merge.append(self._blocks(after + widths[level], after, level))
        self.classifier = nn.Linear(48, 19)

    def _blocks(self, before: int, after: int, level: int) -> nn.Module:
        return nn.Sequential(
            Residual(before, after, str(level)), Residual(after, after, str(level))
        )

    def forward(self, x: Any) -> Any:
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = up(x)
            x = merge(x.replace_feature(torch.cat([x.features, skips.pop().features], dim=1)))
        return x.replace_feature(self.classifier(x.features))


class Script:
    """Each call starts from a new tensor, and so builds every kernel map. `half` is autocast."""

    def __init__(
        self,
        name: str,
        features: Any,
        indices: Any,
        shape: list[int],
        device: str = "cpu",
        half: bool = False,
    ) -> None:
        torch.manual_seed(0)
        spconv.ops.get_current_stream = lambda: 0  # spconv's CPU build asks for one even so.
        self._given = torch.tensor(features).to(device), torch.tensor(indices).to(device), shape
        self._half = half
        channels = features.shape[1]
        self._network = (
            (
                MinkUNet(channels)
                if name == "minkunet"
                else backbone(channels, name == "centerpoint")
            )
            .to(device)
            .eval()
        )
        for module in self._network.modules():  # In eval() its CPU build refuses a bias.
            if device == "cpu" and isinstance(module, spconv.conv.SparseConvolution):
                module.train()

    def _forward(self) -> Any:
        features, indices, shape = self._given
        with torch.autocast(features.device.type, torch.float16, self._half):
            return self._network(spconv.SparseConvTensor(features, indices.clone(), shape, 1))

    @torch.no_grad()
    def infer(self) -> tuple[Any, Any]:
        result = self._forward()
        return result.indices.numpy(force=True), result.features.numpy(force=True)

    def train(self) -> Any:
        """One step, which changes every weight. It returns the first weight's gradient."""
        scale = 1024 if self._half else 1  # Of the loss, so that no gradient underflows.
        optimizer = torch.optim.SGD(self._network.train().parameters(), 1e-4 / scale)
        optimizer.zero_grad()
        scores = self._forward().features.float()
        labels = torch.arange(len(scores), device=scores.device) % 19
        torch.autograd.backward(scale * nn.functional.cross_entropy(scores, labels))
        optimizer.step()
        gradient = next(self._network.parameters()).grad
        assert gradient is not None
        return gradient.numpy(force=True)
