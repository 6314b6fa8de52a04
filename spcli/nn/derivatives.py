"""The core's layers as functions that torch can differentiate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spcli.backends.compiled import Kernel
from spcli.backends.protocol import Epilogue
from spcli.backends.sites import Pairs
from spcli.data.precision import Precision
from spcli.nn.bridge import Bridge
from spcli.nn.packing import load_kernel, pack

Gradients = tuple[Tensor | None, ...]

NO_EPILOGUE = Epilogue()


def run_convolution(
    bridge: Bridge, features: Tensor, pairs: Pairs, kernel: Kernel, epilogue: Epilogue = NO_EPILOGUE
) -> Tensor:
    """It records no gradient. The epilogue holds the core's own features."""
    return bridge.leave(bridge.core.convolve(bridge.enter(features), pairs, kernel, epilogue)[-1])


def channel_sums(bridge: Bridge, a: Tensor, b: Tensor, centres: Tensor | None = None) -> Tensor:
    """For each channel, the sums of a and of a * b, after each is moved by its centre."""
    centres = a.new_zeros(2, a.shape[1]) if centres is None else centres
    return bridge.call(bridge.core.channel_sums, a, b, centres)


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
        return run_convolution(bridge, features, pairs, load_kernel(bridge, weight, bias))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (features, weight), bridge, pairs = ctx.saved_tensors, ctx.bridge, ctx.pairs
        gradient, by_features, by_weight, by_bias = gradient.contiguous(), None, None, None
        if ctx.needs_input_grad[0]:
            mirrored = pairs.link.is_mirrored
            packed = pack(bridge, weight.transpose(0, 1), reverse_taps=mirrored)
            back = pairs if mirrored else pairs.reversed
            by_features = run_convolution(
                bridge, gradient, back, Kernel(packed, None, Precision.FP32)
            )
        if ctx.needs_input_grad[1]:
            flat = bridge.call(bridge.core.weight_gradient, features, gradient, pairs)
            by_weight = flat.view(weight.shape)
        if ctx.needs_input_grad[2]:
            by_bias = channel_sums(bridge, gradient, gradient)[0]
        return by_features, by_weight, by_bias, None, None


class Computed(torch.autograd.Function):
    """Ties a result to its inputs. `derive` takes the result's gradient and then the inputs.

    It returns the gradient of the one input, or a tuple with that of each.
    """

    @staticmethod
    def forward(
        ctx: Any, make: Callable[[], Tensor], derive: Callable[..., Any], *inputs: Tensor
    ) -> Tensor:
        ctx.derive = derive
        ctx.save_for_backward(*inputs)
        return make()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        found = ctx.derive(gradient, *ctx.saved_tensors)
        return None, None, *(found if isinstance(found, tuple) else (found,))


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, bridge: Bridge) -> Tensor:
        result, ctx.bridge = bridge.call(bridge.core.softmax, features), bridge
        ctx.save_for_backward(result)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (result,), bridge = ctx.saved_tensors, ctx.bridge
        return bridge.call(bridge.core.softmax_gradient, result, gradient), None
