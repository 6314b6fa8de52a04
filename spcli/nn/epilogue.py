"""What follows a convolution in training, in one pass: a batch norm, a residual, an activation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spcli.backends.protocol import Activation, Epilogue, Features
from spcli.errors import SpcliError
from spcli.nn.bridge import Bridge
from spcli.nn.derivatives import Gradients, channel_sums


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    eps: float
    momentum: float | None = None  # If given, the batch's own statistics are used, and recorded.
    group: Any = None  # The processes whose rows together make the batch.


@dataclass(frozen=True)
class Statistics:
    """A norm's terms for one batch, in float64."""

    mean: Tensor
    deviation: Tensor
    scale: Tensor
    shift: Tensor
    rows: int  # How many rows gave the mean. It is zero where the running statistics are used.

    @classmethod
    def of(cls, bridge: Bridge, features: Tensor, norm: Norm) -> "Statistics":
        mean, variance, rows = norm.running_mean.double(), norm.running_var.double(), 0
        if norm.momentum is not None and (rows := _count_rows(features, norm)):
            mean, variance = _moments(bridge, features, rows, norm)
            _record(norm.running_mean, mean, norm.momentum)
            _record(norm.running_var, variance * (rows / (rows - 1)), norm.momentum)
        deviation = _root(variance + norm.eps)
        scale = norm.weight.double() / deviation
        return cls(mean, deviation, scale, norm.bias.double() - mean * scale, rows)

    def for_epilogue(self, bridge: Bridge) -> list[Features]:
        return _as_rows(bridge, self.scale, self.shift)


def _as_rows(bridge: Bridge, *terms: Tensor) -> list[Features]:
    return [bridge.enter(term.float()[None]) for term in terms]


def _summed_over(group: Any, values: Tensor) -> Tensor:
    if group is not None:
        values = values.clone()
        torch.distributed.all_reduce(values, group=group)
    return values


def _count_rows(features: Tensor, norm: Norm) -> int:
    rows = len(features)
    if norm.group is not None:
        rows = int(_summed_over(norm.group, torch.tensor(rows, device=features.device)))
    if rows == 1:
        raise SpcliError("a batch_norm cannot be trained on one site", "Use larger batches.")
    return rows


def _moments(bridge: Bridge, features: Tensor, rows: int, norm: Norm) -> tuple[Tensor, Tensor]:
    """A first pass finds a rough mean, so that the second loses no digits far from zero."""
    share = 1 / rows  # Torch on a GPU divides through the reciprocal, so every device is made to.
    rough = _summed_over(norm.group, channel_sums(bridge, features, features)[0]) * share
    centred = channel_sums(bridge, features, features, rough.expand(2, -1)).double()
    rest, squares = _summed_over(norm.group, centred) * share
    return rough + rest, (squares - rest * rest).clamp(min=0)


def _record(running: Tensor, value: Tensor, momentum: float) -> None:
    running.copy_(running.double() * (1 - momentum) + value * momentum)


def _root(values: Tensor) -> Tensor:
    """Correctly rounded, which torch's own is not on every CPU."""
    return values.sqrt() if values.is_cuda else torch.from_numpy(np.sqrt(values.numpy()))


class Finish(torch.autograd.Function):
    """Any of the three steps may be left out. The norm's weight and bias are passed for torch."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        bridge: Bridge,
        norm: Norm | None,
        activation: Activation | None,
    ) -> Tensor:
        core, terms = bridge.core, None
        if norm is not None:
            ctx.statistics, ctx.group = Statistics.of(bridge, features, norm), norm.group
            terms = ctx.statistics.for_epilogue(bridge)
        added = None if residual is None else bridge.enter(residual)
        activated = None  # What the activation's gradient is computed from.
        if activation is None or core.gradient_reads_output(activation):
            result = bridge.call(core.apply, features, Epilogue(terms, added, activation))
            activated = None if activation is None else result
        else:
            activated = features
            if terms is not None or added is not None:
                activated = bridge.call(core.apply, features, Epilogue(terms, added))
            result = bridge.call(core.apply, activated, Epilogue(activation=activation))
        ctx.save_for_backward(None if norm is None else features, activated)
        ctx.bridge, ctx.activation = bridge, activation
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (features, activated), bridge = ctx.saved_tensors, ctx.bridge
        gradient = gradient.contiguous()
        if ctx.activation is not None:
            derive = bridge.core.activation_gradient
            gradient = bridge.call(derive, activated, gradient, ctx.activation)
        by_residual = gradient if ctx.needs_input_grad[1] else None
        if features is None:
            return gradient, by_residual, None, None, None, None, None
        by_features, *learnt = _norm_gradients(
            bridge, features, gradient, ctx.statistics, ctx.group
        )
        return by_features, by_residual, *learnt, None, None, None


def _norm_gradients(
    bridge: Bridge, features: Tensor, gradient: Tensor, statistics: Statistics, group: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """By the features, the weight and the bias. The last two are this process's share."""
    scale, mean, deviation = statistics.scale, statistics.mean, statistics.deviation
    zero, centre = torch.zeros_like(mean), mean.float()
    centres = torch.stack([zero.float(), centre])
    by_bias, moment = channel_sums(bridge, gradient, features, centres).double()
    by_weight = (moment - by_bias * (mean - centre)) / deviation
    if statistics.rows:
        all_by_weight, all_by_bias = _summed_over(group, torch.stack([by_weight, by_bias]))
        share = scale * (-1 / statistics.rows)
        slope = share * all_by_weight / deviation
        terms = torch.stack([scale, mean, slope, share * all_by_bias - slope * (mean - centre)])
        by_features = bridge.call(bridge.core.norm_gradient, features, gradient, terms.float())
    else:
        scaling = Epilogue(_as_rows(bridge, scale, zero))
        by_features = bridge.call(bridge.core.apply, gradient, scaling)
    return by_features, by_weight.float(), by_bias.float()
