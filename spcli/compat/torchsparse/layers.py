"""TorchSparse's layers other than convolutions, which are the same in both versions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from spcli.backends.protocol import Epilogue
from spcli.compat.torchsparse.tensor import BaseTensor, fapply
from spcli.nn.autograd import backend_on
from spcli.nn.functional import norm_of
from spcli.nn.torch_integration import children_of


class _OnFeatures(nn.Module):
    """Comes before one of torch's layers among a class's bases, and gives it the features."""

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

    def forward(self, input: Any) -> Any:
        feats = input.feats
        if feats.is_cuda or not (self.training and self.affine and self.track_running_stats):
            return fapply(input, super().forward)
        normalized = backend_on(feats.device).apply(feats.float(), Epilogue(norm_of(self)))
        return input.derive(normalized.to(feats.dtype))


def _keep_sparse(parent: nn.Module, name: str, added: nn.Module | None) -> None:
    """Torch's `convert_sync_batchnorm` replaces a BatchNorm with one for plain tensors."""
    if (
        isinstance(children_of(parent).get(name), BatchNorm | SyncBatchNorm)
        and type(added) is nn.SyncBatchNorm
    ):
        added.__class__ = SyncBatchNorm


register_module_module_registration_hook(_keep_sparse)


class InstanceNorm(_OnFeatures, nn.InstanceNorm1d):
    pass


def relu(input: BaseTensor, inplace: bool = True) -> BaseTensor:
    return fapply(input, nn.functional.relu, inplace)


def leaky_relu(input: BaseTensor, negative_slope: float = 0.1, inplace: bool = True) -> BaseTensor:
    return fapply(input, nn.functional.leaky_relu, negative_slope, inplace)


def silu(input: BaseTensor, inplace: bool = True) -> BaseTensor:
    return fapply(input, nn.functional.silu, inplace)


def _rows_by_sample(given: BaseTensor) -> Sequence[Tensor]:
    samples = given.coords[:, given.batch_column].long()
    return torch.split(samples.argsort(stable=True), samples.bincount().tolist())


class GroupNorm(nn.GroupNorm):
    """Each sample by itself."""

    def forward(self, input: Any) -> Any:
        result = torch.empty_like(input.feats)
        for rows in filter(len, _rows_by_sample(input)):
            result[rows] = super().forward(input.feats[rows].T[None])[0].T.to(result.dtype)
        return input.derive(result)


def _pool_samples(given: BaseTensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """A sample without sites gets zeros."""
    feats = given.feats
    zeros = feats.new_zeros(feats.shape[1])
    pooled = [reduce(feats[rows]) if len(rows) else zeros for rows in _rows_by_sample(given)]
    return torch.stack(pooled).to(feats.dtype) if pooled else feats


def global_avg_pool(inputs: BaseTensor) -> Tensor:
    # In float64, torch's order of summing does not show in the result.
    return _pool_samples(inputs, lambda feats: feats.mean(dim=0, dtype=torch.float64))


def global_max_pool(inputs: BaseTensor) -> Tensor:
    return _pool_samples(inputs, lambda feats: feats.max(dim=0).values)


class GlobalAvgPool(nn.Module):
    def forward(self, input: BaseTensor) -> Tensor:
        return global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    def forward(self, input: BaseTensor) -> Tensor:
        return global_max_pool(input)
