"""The oracle's int8. Whole numbers are exact in float64, so its dense layers sum the codes."""

from collections.abc import Callable

import torch
from torch import Tensor

from spcli.reference.values import ExactWeights


def rounded(values: Tensor, limit: Tensor) -> Tensor:
    """Each value as the nearest of 255 levels from -limit to limit, or as it is if that is zero."""
    return (_codes(values, limit) * _step(limit)).double() if limit else values


def multiply(
    product: Callable[[Tensor, Tensor], Tensor], values: Tensor, weights: ExactWeights
) -> Tensor:
    """The exact sum, then in float32 a multiplication by both steps, and the bias."""
    weight, (input_limit,), limits = (weights[k] for k in ("weight", "input_range", "weight_range"))
    weight_codes = _codes(weight, limits.reshape(-1, *[1] * (weight.ndim - 1)))
    sums = product(_codes(values, input_limit).double(), weight_codes.double())
    scaled: Tensor = sums.float() * (_step(limits) * _step(input_limit))
    bias: Tensor = weights.get("bias", torch.zeros(1))
    return (scaled + bias.float()).double()


def _step(limit: Tensor) -> Tensor:
    return (limit / 127).float()


def _codes(values: Tensor, limit: Tensor) -> Tensor:
    factor = torch.where(limit > 0, 127 / limit, 0).float()
    return (values.float() * factor).nan_to_num(127).clamp(-127, 127).round() + 0.0  # No -0.
