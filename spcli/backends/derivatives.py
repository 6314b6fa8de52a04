"""The core's layers as functions that torch can differentiate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spcli.backends.bridge import Bridge
from spcli.backends.compiled import Kernel
from spcli.backends.protocol import Activation, Epilogue
from spcli.backends.sites import Pairs
from spcli.data.precision import Precision
from spcli.errors import SpcliError

Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    eps: float
    momentum: float | None = None  # If given, the batch's own statistics are used, and recorded.


def _multiply(
    bridge: Bridge, features: Tensor, pairs: Pairs, weight: Tensor, bias: Tensor | None
) -> Tensor:
    core, taps = bridge.core, weight[0, 0].numel()
    packed = core._pack(bridge.enter(weight.flatten(1)), taps, Precision.FP32)
    kernel = Kernel(packed, None if bias is None else bridge.enter(bias[None]), Precision.FP32)
    return bridge.leave(core.convolve(bridge.enter(features), pairs, kernel, Epilogue())[-1])


def _sums(bridge: Bridge, a: Tensor, b: Tensor, centres: Tensor | None = None) -> Tensor:
    """For each channel, the sums of a and of a * b, after each is moved by its centre."""
    centres = a.new_zeros(2, a.shape[1]) if centres is None else centres
    return bridge.call("channel_sums", a, b, centres)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        bridge: Bridge,
        pairs: Pairs,
    ) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.bridge, ctx.pairs = bridge, pairs
        return _multiply(bridge, features, pairs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (features, weight), bridge, pairs = ctx.saved_tensors, ctx.bridge, ctx.pairs
        gradient, by_features, by_weight, by_bias = gradient.contiguous(), None, None, None
        if ctx.needs_input_grad[0]:
            turned = weight.reshape(*weight.shape[:2], -1).transpose(0, 1)
            if pairs.link.is_mirrored:
                by_features = _multiply(bridge, gradient, pairs, turned.flip(2), None)
            else:
                by_features = _multiply(bridge, gradient, pairs.reversed, turned, None)
        if ctx.needs_input_grad[1]:
            flat = bridge.call("weight_gradient", features, gradient, pairs.map)
            by_weight = flat.view(weight.shape)
        if ctx.needs_input_grad[2]:
            by_bias = _sums(bridge, gradient, gradient)[0]
        return by_features, by_weight, by_bias, None, None


def _batch_statistics(bridge: Bridge, features: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    rows = len(features)
    if rows == 1:
        raise SpcliError("a batch_norm cannot be trained on one site", "Use larger batches.")
    # Torch on a GPU divides by a number through its reciprocal, so every device is made to.
    rough = _sums(bridge, features, features)[0] * (1 / rows)
    rest, squares = _sums(bridge, features, features, rough.expand(2, -1)).double() * (1 / rows)
    mean, variance = rough + rest, (squares - rest * rest).clamp(min=0)
    assert norm.momentum is not None
    unbiased = variance * (rows / (rows - 1))
    for running, value in ((norm.running_mean, mean), (norm.running_var, unbiased)):
        running.copy_(running.double() * (1 - norm.momentum) + value * norm.momentum)
    return mean, variance


def _root(values: Tensor) -> Tensor:
    """Correctly rounded, which torch's own is not on every CPU."""
    return values.sqrt() if values.is_cuda else torch.from_numpy(np.sqrt(values.numpy()))


class Finish(torch.autograd.Function):
    """A norm, a residual and an activation in one pass. Any of them may be left out."""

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
        terms = None
        if norm is not None:
            ctx.own_statistics = norm.momentum is not None and len(features) > 0
            mean, variance = (
                _batch_statistics(bridge, features, norm)
                if ctx.own_statistics
                else (norm.running_mean.double(), norm.running_var.double())
            )
            deviation = _root(variance + norm.eps)
            scale = norm.weight.double() / deviation
            ctx.statistics = scale, mean, deviation
            shift = norm.bias.double() - mean * scale
            terms = [bridge.enter(term.float()[None]) for term in (scale, shift)]
        added = None if residual is None else bridge.enter(residual)
        steps = Epilogue(terms, added, activation)
        result = bridge.leave(bridge.core.apply(bridge.enter(features), steps))
        signs = result if activation is not None else None
        if (
            activation and min(activation.settings, default=0) < 0
        ):  # The result no longer has its input's sign.
            before = bridge.core.apply(bridge.enter(features), steps._replace(activation=None))
            signs = bridge.leave(before)
        ctx.save_for_backward(None if norm is None else features, signs)
        ctx.bridge, ctx.activation = bridge, activation
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (features, signs), bridge, activation = ctx.saved_tensors, ctx.bridge, ctx.activation
        if activation is not None:
            kind = bridge.core._choice("Activation", activation.kind)
            slope = activation.settings[0] if activation.settings else 0.0
            gradient = bridge.call("activation_gradient", signs, gradient, kind, slope)
        by_residual = gradient if ctx.needs_input_grad[1] else None
        if features is None:
            return gradient, by_residual, None, None, None, None, None
        scale, mean, deviation = ctx.statistics
        gradient, zero, centre = gradient.contiguous(), torch.zeros_like(mean), mean.float()
        centres = torch.stack([zero.float(), centre])
        by_bias, moment = _sums(bridge, gradient, features, centres).double()
        by_weight = (moment - by_bias * (mean - centre)) / deviation
        if ctx.own_statistics:
            share = scale * (-1 / len(features))
            by_value = share * by_weight / deviation
            terms = torch.stack(
                [scale, mean, by_value, share * by_bias - by_value * (mean - centre)]
            )
            by_features = bridge.call("norm_gradient", features, gradient, terms.float())
        else:
            fixed = [bridge.enter(term.float()[None]) for term in (scale, zero)]
            by_features = bridge.leave(bridge.core.apply(bridge.enter(gradient), Epilogue(fixed)))
        return by_features, by_residual, by_weight.float(), by_bias.float(), None, None, None


class Computed(torch.autograd.Function):
    """Ties a result to its one input. `derive` takes the input, the result and its gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        make: Callable[[], Tensor],
        derive: Callable[[Tensor, Tensor, Tensor], Tensor],
    ) -> Tensor:
        result, ctx.derive = make(), derive
        ctx.save_for_backward(features, result)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return ctx.derive(*ctx.saved_tensors, gradient), None, None
