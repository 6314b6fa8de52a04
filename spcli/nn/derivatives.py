"""The core's kernels as autograd functions."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import batch_norm

from spcli.backends.compiled import Kernel
from spcli.backends.protocol import Activation, Epilogue, Features
from spcli.backends.sites import Pairs
from spcli.data.precision import Precision
from spcli.errors import SpcliError
from spcli.nn.bridge import Bridge, CudaBridge, Norm, RowNumbers, RowOrder, in_precision
from spcli.nn.packing import Packer, View, kept, strided

Gradients = tuple[Tensor | None, ...]

NO_EPILOGUE = Epilogue()


def run_convolution(
    bridge: Bridge,
    features: Features,
    pairs: Pairs,
    kernel: Kernel,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    """Convolve without recording a gradient. `epilogue` too holds the core's features."""
    core, precision = bridge.core, kernel.precision
    if precision is Precision.FP32:
        return bridge.leave(core.convolve(features, pairs, kernel, epilogue)[-1])
    epilogue = epilogue._replace(read_as=frozenset({precision}))
    result = core.convolve(features, pairs, kernel, epilogue)[-1]
    return in_precision(bridge.leave(result), precision)


def in_callers_order(
    bridge: Bridge, pairs: Pairs, source: RowOrder | None, target: RowOrder | None
) -> Pairs:
    """Pairs that read and write the caller's own rows, on each side that has an order."""
    if source is None and target is None:
        return pairs
    rows = source and source.first_rows.held, target and target.first_rows.held
    return bridge.core.renumber_pairs(pairs, *rows)


def channel_sums(bridge: Bridge, a: Tensor, b: Tensor, centres: Tensor | None = None) -> Tensor:
    """For each channel, the sums of a and of a * b, after each is moved by its centre."""
    centres = a.new_zeros(2, a.shape[1]) if centres is None else centres
    return bridge.call(bridge.core.channel_sums, a, b, centres)


class ConvolutionCall(NamedTuple):
    bridge: Bridge
    pairs: Pairs
    view: View
    groups: int
    precision: Precision
    source: RowOrder | None  # The order of the input's rows, if they are not sorted.
    target: RowOrder | None


class Convolution(torch.autograd.Function):
    """`weight` and its view come from `readable`.

    The features and the gradient are sorted first, since the weight's gradient sums in that order.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, call: ConvolutionCall
    ) -> Tensor:
        ctx.call = bridge, pairs, view, groups, precision, source, target = call
        if source is not None:
            features = bridge.take_rows(features, source.first_rows)
        ctx.save_for_backward(features, weight)
        ctx.steps = weight.stride()
        # Weights in training change at each step, so keeping them packed would only cost memory.
        packer = Packer(bridge, weight, view, groups, precision)
        input = bridge.enter(features, precision)
        kernel = packer.forwards(bias, None, (input, pairs))
        return run_convolution(bridge, input, in_callers_order(bridge, pairs, None, target), kernel)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        bridge, pairs, view, groups, precision, source, target = ctx.call
        (features, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        if weight.stride() != ctx.steps:  # A hook on saved tensors has changed what `view` reads.
            weight = weight.new_empty_strided(weight.shape, ctx.steps).copy_(weight)
        if target is not None:
            gradient = bridge.take_rows(gradient, target.first_rows)
        gradient, by_features, by_weight, by_bias = gradient.contiguous(), None, None, None
        packer = Packer(bridge, weight, view, groups, precision)
        slopes = bridge.enter(gradient, precision)
        if needs[0]:
            mirrored = pairs.link.is_mirrored
            back = pairs if mirrored else pairs.reversed
            kernel = packer.backwards(mirrored, (slopes, back))
            back = in_callers_order(bridge, back, None, source)
            by_features = run_convolution(bridge, slopes, back, kernel)
        if needs[1]:
            by_weight = packer.gradient(bridge.enter(features, precision), slopes, pairs)
        if needs[2]:
            wide = gradient.float()
            by_bias = channel_sums(bridge, wide, wide)[0]
        return by_features, by_weight, by_bias, None


class Permutation(torch.autograd.Function):
    """Row i of the result is row order[i]. Unlike that of `index_select`, its gradient gathers."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, order: RowNumbers, inverse: RowNumbers, bridge: Bridge
    ) -> Tensor:
        ctx.inverse, ctx.bridge = inverse, bridge
        return bridge.take_rows(features, order)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return ctx.bridge.take_rows(gradient, ctx.inverse), None, None, None


class Operation(torch.autograd.Function):
    """The core's method `name`, whose gradient comes from its method `NAME_gradient`.

    `call` is (bridge, name, arguments), whose arguments have None in the place of each tensor.
    The result is features, or sites and features.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Bridge, str, list[object]], *tensors: Tensor) -> Any:
        ctx.call = bridge, name, arguments = call
        ctx.save_for_backward(*tensors)
        result = getattr(bridge.core, name)(*_filled(bridge, arguments, tensors))
        if isinstance(result, tuple):
            return result[0], bridge.leave(result[1])
        return bridge.leave(result)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        bridge, name, arguments = ctx.call
        derive = getattr(bridge.core, f"{name}_gradient")
        found = derive(bridge.enter(gradients[-1]), *_filled(bridge, arguments, ctx.saved_tensors))
        return None, *map(bridge.leave, found if isinstance(found, tuple) else [found])


def _filled(bridge: Bridge, arguments: list[object], tensors: Iterable[Tensor]) -> list[object]:
    features = map(bridge.enter, tensors)
    return [next(features) if each is None else each for each in arguments]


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


def norm_of(module: torch.nn.BatchNorm1d | torch.nn.SyncBatchNorm) -> Norm:
    """A module's state for one call. In training, this counts the batch as the module would."""
    weight, mean, variance = module.weight, module.running_mean, module.running_var
    momentum = group = None
    if mean is None or variance is None:  # Torch then uses the batch's statistics in any mode.
        mean, variance, momentum = torch.zeros_like(weight), torch.ones_like(weight), 0.0
    elif module.training and not module.track_running_stats:
        momentum = 0.0
    elif module.training:
        assert module.num_batches_tracked is not None
        count = module.num_batches_tracked.add_(1)
        momentum = 1 / int(count) if module.momentum is None else module.momentum
    is_shared = module.training and hasattr(module, "process_group")
    if is_shared and torch.distributed.is_available() and torch.distributed.is_initialized():
        group = module.process_group or torch.distributed.group.WORLD
    return Norm(weight, module.bias, mean, variance, module.eps, momentum, group)


@dataclass(frozen=True)
class Statistics:
    """A norm's terms for one batch, in float64."""

    mean: Tensor
    deviation: Tensor
    scale: Tensor
    shift: Tensor
    rows: int  # The rows in the batch, or zero if the running statistics are used.
    group: Any

    @classmethod
    def of(cls, bridge: Bridge, features: Tensor, norm: Norm) -> "Statistics":
        mean, variance, rows = norm.running_mean.double(), norm.running_var.double(), 0
        if norm.momentum is not None and (rows := _count_rows(features, norm)):
            mean, variance = _moments(bridge, features, rows, norm)
            _record(norm.running_mean, mean, norm.momentum)
            _record(norm.running_var, variance * (rows / (rows - 1)), norm.momentum)
        deviation = _root(variance + norm.eps)
        scale = norm.weight.double() / deviation
        return cls(mean, deviation, scale, norm.bias.double() - mean * scale, rows, norm.group)

    def for_epilogue(self, bridge: Bridge) -> list[Features]:
        return _as_rows(bridge, self.scale, self.shift)

    def gradients(self, bridge: Bridge, features: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        """The gradients of the features, weight and bias. The last two are this process's share."""
        scale, mean, deviation = self.scale, self.mean, self.deviation
        zero, centre = torch.zeros_like(mean), mean.float()
        centres = torch.stack([zero.float(), centre])
        by_bias, moment = channel_sums(bridge, gradient, features, centres).double()
        by_weight = (moment - by_bias * (mean - centre)) / deviation
        if self.rows:
            weight_sum, bias_sum = _summed_over(self.group, torch.stack([by_weight, by_bias]))
            share = scale * (-1 / self.rows)
            slope = share * weight_sum / deviation
            terms = torch.stack([scale, mean, slope, share * bias_sum - slope * (mean - centre)])
            by_features = bridge.call(bridge.core.norm_gradient, features, gradient, terms.float())
        else:
            scaling = Epilogue(_as_rows(bridge, scale, zero))
            by_features = bridge.call(bridge.core.apply, gradient, scaling)
        return by_features, by_weight.float(), by_bias.float()


class GpuStatistics:
    """`Statistics` with the same bits, from the CUDA core, which takes far fewer launches."""

    def __init__(
        self, bridge: CudaBridge, features: Tensor, norm: Norm, rounds_as_torch: bool = False
    ) -> None:
        has_batch = norm.momentum is not None and _count_rows(features, norm)
        batch, state = bridge.enter(features) if has_batch else None, list(map(strided, norm.state))
        settings = norm.eps, norm.momentum or 0.0, rounds_as_torch
        self._core = bridge.core
        self._found = self._core.norm_statistics(batch, norm.weight.shape[0], state, *settings)

    def for_epilogue(self, bridge: Bridge) -> list[Features]:
        return [self._found.scale, self._found.shift]

    def gradients(self, bridge: Bridge, features: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        found = self._core.norm_gradients(
            bridge.enter(features), bridge.enter(gradient), self._found
        )
        by_features, by_weight, by_bias = map(bridge.leave, found)
        return by_features, by_weight[0], by_bias[0]


def statistics_of(bridge: Bridge, features: Tensor, norm: Norm) -> Statistics | GpuStatistics:
    """The CUDA core neither exchanges sums with other processes nor records in half precision."""
    is_wide = norm.running_mean.dtype is norm.running_var.dtype is torch.float32
    if isinstance(bridge, CudaBridge) and norm.group is None and (is_wide or norm.momentum is None):
        return GpuStatistics(bridge, features, norm)
    return Statistics.of(bridge, features, norm)


def fixed_terms(bridge: Bridge, features: Tensor, norm: Norm) -> list[Features]:
    """The scale and shift of a norm that uses its running statistics."""
    if isinstance(bridge, CudaBridge):
        return GpuStatistics(bridge, features, norm, norm.rounds_as_torch).for_epilogue(bridge)

    def find() -> list[Features]:
        if not norm.rounds_as_torch:
            return Statistics.of(bridge, features, norm).for_epilogue(bridge)
        weight, bias, mean, variance = (each.detach().float() for each in norm.state)
        zeros = torch.zeros_like(weight)
        scale = batch_norm(zeros[None] + 1, zeros, variance, weight, eps=norm.eps)
        shift = batch_norm(zeros[None], mean, variance, weight, bias, eps=norm.eps)
        return _as_rows(bridge, scale[0], shift[0])

    return kept(bridge, norm.state, (norm.eps, norm.rounds_as_torch), find)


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
    if momentum:
        running.copy_(running.double() * (1 - momentum) + value * momentum)


def _root(values: Tensor) -> Tensor:
    """The correctly rounded square root, which `torch.sqrt` is not on every CPU."""
    return values.sqrt() if values.is_cuda else torch.from_numpy(np.sqrt(values.numpy()))


class ApplyEpilogue(torch.autograd.Function):
    """An `Epilogue` with gradients: a batch norm, a residual and an activation, each optional.

    The norm's weight and bias are also passed separately, so that autograd sees them.
    """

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
            ctx.statistics = statistics_of(bridge, features, norm)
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
        gradient, core = gradient.contiguous(), bridge.core
        if ctx.activation is not None:
            gradient = bridge.call(core.activation_gradient, activated, gradient, ctx.activation)
        by_residual = gradient if ctx.needs_input_grad[1] else None
        if features is None:
            return gradient, by_residual, None, None, None, None, None
        by_features, *learnt = ctx.statistics.gradients(bridge, features, gradient)
        return by_features, by_residual, *learnt, None, None, None
