"""The layers and blocks that are the same in both TorchSparse versions."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from spcli.backends.protocol import Epilogue
from spcli.compat.torchsparse.tensor import BaseTensor, Steps, fapply, make_ntuple
from spcli.nn.autograd import backend_on
from spcli.nn.derivatives import norm_of
from spcli.nn.torch_integration import eager, fx_leaf, keep_sparse_when_synchronized


class _OnFeatures(nn.Module):
    """A first base class that passes the features to the torch layer after it."""

    @fx_leaf
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class ReLU(_OnFeatures, nn.ReLU):
    pass


class LeakyReLU(_OnFeatures, nn.LeakyReLU):
    pass


class SiLU(_OnFeatures, nn.SiLU):
    pass


class BatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SyncBatchNorm(nn.SyncBatchNorm):
    """TorchSparse has none. Unlike torch's, it also trains across processes on a CPU."""

    @fx_leaf
    def forward(self, input: Any) -> Any:
        feats = input.feats
        if feats.is_cuda or not (self.training and self.affine and self.track_running_stats):
            return fapply(input, super().forward)
        normalized = backend_on(feats.device).apply(feats.float(), Epilogue(norm_of(self)))
        return input.derive(normalized.to(feats.dtype))


keep_sparse_when_synchronized(BatchNorm, SyncBatchNorm)


class InstanceNorm(_OnFeatures, nn.InstanceNorm1d):
    pass


def relu(input: BaseTensor, inplace: bool = True) -> BaseTensor:
    return fapply(input, nn.functional.relu, inplace)


def leaky_relu(input: BaseTensor, negative_slope: float = 0.1, inplace: bool = True) -> BaseTensor:
    return fapply(input, nn.functional.leaky_relu, negative_slope, inplace)


def silu(input: BaseTensor, inplace: bool = True) -> BaseTensor:
    return fapply(input, nn.functional.silu, inplace)


@eager
def _rows_by_sample(tensor: BaseTensor) -> Sequence[Tensor]:
    samples = tensor.rows().coords[:, 0].long()
    return torch.split(samples.argsort(stable=True), samples.bincount().tolist())


class GroupNorm(nn.GroupNorm):
    """Normalizes each sample separately."""

    @fx_leaf
    def forward(self, input: Any) -> Any:
        result = torch.empty_like(input.feats)
        for rows in filter(len, _rows_by_sample(input)):
            result[rows] = super().forward(input.feats[rows].T[None])[0].T.to(result.dtype)
        return input.derive(result)


def _pool_samples(tensor: BaseTensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """A sample without sites gets zeros."""
    feats = tensor.feats
    zeros = feats.new_zeros(feats.shape[1])
    pooled = [reduce(feats[rows]) if len(rows) else zeros for rows in _rows_by_sample(tensor)]
    return torch.stack(pooled).to(feats.dtype) if pooled else feats


def global_avg_pool(inputs: BaseTensor) -> Tensor:
    # In float64, torch's order of summing does not show in the result.
    return _pool_samples(inputs, lambda feats: feats.mean(dim=0, dtype=torch.float64))


def global_max_pool(inputs: BaseTensor) -> Tensor:
    return _pool_samples(inputs, lambda feats: feats.max(dim=0).values)


class GlobalAvgPool(nn.Module):
    @fx_leaf
    def forward(self, input: BaseTensor) -> Tensor:
        return global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    @fx_leaf
    def forward(self, input: BaseTensor) -> Tensor:
        return global_max_pool(input)


class ConvBlock(nn.Sequential):
    """A block of `torchsparse.backbones.modules`. Each version's subclass sets `conv`."""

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
