"""Torch's norm and activation after a convolution, computed in the convolution's own pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import batch_norm
from typing_extensions import Self

from spcli.backends.protocol import Activation
from spcli.nn.epilogue import Norm
from spcli.nn.functional import norm_of
from spcli.nn.torch_integration import is_observed

# A subclass, or a class whose `forward` has been replaced, may compute something else.
_NORMS = {kind: kind.forward for kind in (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm)}
_ACTIVATIONS = {kind: kind.forward for kind in (torch.nn.ReLU, torch.nn.LeakyReLU)}


class Tail(NamedTuple):
    norm: Any = None
    activation: Any = None

    @classmethod
    def take(cls, modules: list[Any]) -> Self:
        """Remove from the front of this list the modules that nothing watches and that can fuse."""
        return cls(*(_take(modules, kinds) for kinds in (_NORMS, _ACTIVATIONS)))

    def call(self, features: Tensor) -> Tensor:
        """Without fusing. As in spconv, they are not called on no rows."""
        for module in self:
            if module is not None and features.shape[0]:
                features = module(features)
        return features

    def fused(self, features: Tensor, rows: int, channels: int) -> dict[str, Any]:
        """The keywords of `functional.convolve` for this size of result. If none, use `call`."""
        if self == NO_TAIL or not self._fuses(features, rows, channels):
            return {}
        norm = activation = None
        if self.norm is not None:
            norm = norm_of(self.norm) if self.norm.training else _with_torchs_terms(self.norm)
        if isinstance(self.activation, torch.nn.LeakyReLU):
            activation = Activation("leaky_relu", (self.activation.negative_slope,))
        elif self.activation is not None:
            activation = Activation("relu")
        return {"norm": norm, "activation": activation}

    def _fuses(self, features: Tensor, rows: int, channels: int) -> bool:
        norm, is_known = self.norm, self.activation is None or type(self.activation) in _ACTIVATIONS
        if features.dtype != torch.float32 or not is_known:
            return False
        if norm is None:
            return True
        if not _is_complete(norm, features, channels):
            return False
        if norm.training:  # Even without rows, other processes wait for a shared norm's sums.
            return rows > 0 or isinstance(norm, torch.nn.SyncBatchNorm)
        return not torch.is_grad_enabled()


NO_TAIL = Tail()


def _take(modules: list[Any], kinds: dict[Any, Any]) -> Any:
    kind = type(modules[0]) if modules else None
    fuses = kind in kinds and kind and kind.forward is kinds[kind] and not is_observed(modules[0])
    return modules.pop(0) if fuses else None


def _is_complete(norm: Any, features: Tensor, channels: int) -> bool:
    expected = (channels,), features.dtype, features.device
    state = norm.weight, norm.bias, norm.running_mean, norm.running_var
    return norm.track_running_stats and all(
        each is not None and (each.shape, each.dtype, each.device) == expected for each in state
    )


def _with_torchs_terms(norm: Any) -> Norm:
    """Torch's own rounded scale and shift, so that fusing changes no bit of an inference."""
    zeros = torch.zeros_like(norm.weight)
    ones, variance = zeros + 1, norm.running_var
    scale = batch_norm(ones[None], zeros, variance, norm.weight, eps=norm.eps)
    learnt = norm.weight, norm.bias
    shift = batch_norm(zeros[None], norm.running_mean, variance, *learnt, eps=norm.eps)
    return Norm(scale[0], shift[0], zeros, ones, eps=0)
