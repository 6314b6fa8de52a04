"""Muon for the convolutions' kernels, and AdamW for all other parameters."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.99
_USUAL_ADAM_STEP = 0.2  # Kernels' steps are scaled to this, so that one rate serves both.
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315

Moments = dict[str, Tensor]


class Optimizer:
    """`weights` are the parameters, each with its share of the rate. `decay` is weight decay."""

    def __init__(self, weights: Sequence[tuple[Tensor, float]], decay: float) -> None:
        self._weights, self._decay = weights, decay
        self.moments: list[Moments] = [{} for _ in weights]

    @torch.no_grad()
    def descend(self, rate: float) -> None:
        """Take one step at this learning rate, and clear the gradients."""
        for (weight, share), moments in zip(self._weights, self.moments, strict=True):
            if weight.grad is not None:
                step = (_muon if weight.ndim > 2 else _adam)(weight.grad, moments)
                weight.mul_(1 - rate * share * self._decay).sub_(step, alpha=rate * share)
                weight.grad = None


def _running_mean(moments: Moments, key: str, value: Tensor, momentum: float) -> Tensor:
    return moments.setdefault(key, torch.zeros_like(value)).lerp_(value, 1 - momentum)


def _adam(gradient: Tensor, moments: Moments) -> Tensor:
    steps = moments.setdefault("step", torch.zeros(())).add_(1).item()
    mean = _running_mean(moments, "exp_avg", gradient, _MOMENTUM) / (1 - _MOMENTUM**steps)
    squares = _running_mean(moments, "exp_avg_sq", gradient.square(), _SQUARES_MOMENTUM)
    return mean / ((squares / (1 - _SQUARES_MOMENTUM**steps)).sqrt() + 1e-8)


def _muon(gradient: Tensor, moments: Moments) -> Tensor:
    mean = _running_mean(moments, "exp_avg", gradient, _MOMENTUM)
    nesterov = gradient.lerp(mean, _MOMENTUM).flatten(1)
    size = _USUAL_ADAM_STEP * math.sqrt(max(nesterov.shape))
    return (_orthogonalized(nesterov) * size).reshape(gradient.shape)


def _orthogonalized(matrix: Tensor) -> Tensor:
    """The same singular vectors, with the singular values brought near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
