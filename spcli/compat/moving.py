"""Reordering and merging rows of features, with gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcli.backends.cpu import CpuBackend
from spcli.nn.autograd import backend_on
from spcli.nn.bridge import bridge_to


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return _gather(features, order)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, ctx.inverse), None, None


def permute_rows(features: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    if not (features.requires_grad and torch.is_grad_enabled()):
        return _gather(features, order)
    permuted: Tensor = _Permute.apply(features, order, inverse)  # type: ignore[no-untyped-call]
    return permuted


def _gather(features: Tensor, rows: Tensor) -> Tensor:
    core = bridge_to(features.device).core
    if not isinstance(core, CpuBackend) or features.dtype != torch.float32:
        return features.index_select(0, rows)
    pooled = torch.from_numpy(core.empty(len(rows), features.shape[1]))
    return torch.index_select(features.detach(), 0, rows, out=pooled)


def merge_rows(features: Tensor, groups: Tensor, reduce: str) -> Tensor:
    """Each group's rows reduced in their order, which torch's atomic sums on a GPU do not keep."""
    order = torch.argsort(groups, stable=True)
    columns = np.zeros((len(order), 4), np.int32)
    columns[:, 2], columns[:, 3] = groups[order].numpy(force=True), np.arange(len(order))
    backend = backend_on(features.device)
    merged: Tensor = backend.pool_columns(
        backend.load_sites(columns), features[order].float(), reduce
    )[1]
    return merged.to(features.dtype)
