"""The differentiable backend: a compiled core whose features are torch tensors.

Results have the type of the input. Only a GPU's convolutions compute in half precision, and under
autocast they return that.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled

from spcli.backends.protocol import Epilogue, Features, Stages
from spcli.backends.sites import Pairs, Sites
from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape
from spcli.nn.bridge import Bridge, CudaBridge, Filter, Norm, RowNumbers, RowOrder, bridge_to
from spcli.nn.derivatives import (
    NO_EPILOGUE,
    ApplyEpilogue,
    Convolution,
    ConvolutionCall,
    Operation,
    Permutation,
    Softmax,
    fixed_terms,
    in_callers_order,
    run_convolution,
)
from spcli.nn.packing import load_kernel, readable
from spcli.nn.torch_integration import in_forward_mode, one_torch_call


class AutogradBackend:
    def __init__(self, bridge: Bridge) -> None:
        core = bridge.core
        self.bridge, self.name = bridge, core.name
        # Sites and kernel maps have no gradients, so these operations are the core's.
        self.load_sites, self.coords = core.load_sites, core.coords
        self.same_sites, self.unite_sites = core.same_sites, core.unite_sites
        self.output_sites, self.kernel_map = core.output_sites, core.kernel_map
        self.count_pairs, self.synchronize = core.count_pairs, core.synchronize

    def working_copy(self, features: Tensor) -> Tensor:
        """Half-precision features stay so only where convolutions can use that."""
        is_wide = features.dtype is torch.float32
        return features if is_wide or isinstance(self.bridge, CudaBridge) else features.float()

    def load_features(self, features: Array) -> Tensor:
        if isinstance(self.bridge, CudaBridge):
            return self.bridge.leave(self.bridge.core.load_features(features))
        return torch.from_numpy(features.astype(np.float32))

    def load_row(self, values: Tensor) -> Tensor:
        return values.float()[None]

    def load_kernel(
        self, weight: Tensor, bias: Tensor | None, precision: Precision, groups: int = 1
    ) -> Filter:
        return Filter(weight, bias, groups=groups)

    def load_norm(self, weights: Mapping[str, Any], eps: float) -> Norm:
        return Norm(**{"eps": eps, **weights})  # A module also passes its mode, as `vars(norm)`.

    def values(self, features: Tensor) -> Array:
        return features.detach().cpu().numpy()

    def convolve(
        self, features: Tensor, pairs: Pairs, kernel: Filter, epilogue: Epilogue
    ) -> Stages:
        if not any(epilogue.keep):
            return None, None, None, self.convolve_fused(features, pairs, kernel, epilogue)
        summed = self.convolve_fused(features, pairs, kernel, NO_EPILOGUE)
        if not any(epilogue.keep[1:]):
            return summed, None, None, self.apply(summed, epilogue)
        normed = self.apply(summed, Epilogue(epilogue.norm))
        added = self.apply(normed, Epilogue(residual=epilogue.residual))
        return summed, normed, added, self.apply(added, Epilogue(activation=epilogue.activation))

    def convolve_fused(
        self,
        features: Tensor,
        pairs: Pairs,
        filter: Filter,
        epilogue: Epilogue,
        source: RowOrder | None = None,
        target: RowOrder | None = None,
    ) -> Tensor:
        """Apply the epilogue in the same pass, unless gradients or statistics need the sums.

        `source` and `target` are the orders of an input or result that has one unsorted row for
        each site. With `target`, the epilogue has no residual.
        """
        bridge, groups = self.bridge, filter.groups
        precision = bridge.precision_for(features) if groups == 1 else Precision.FP32
        if _is_inference(features, filter, epilogue):
            pairs = in_callers_order(bridge, pairs, source, target)
            return _like(features, self._infer(features, pairs, filter, precision, epilogue))
        if target is not None and epilogue.norm is not None:  # A norm sums over sorted rows.
            result = self.convolve_fused(features, pairs, filter, epilogue, source)
            return self.permute(result, target.site_of_row, target.first_rows)
        weight, view = readable(bridge, filter)
        call = ConvolutionCall(bridge, pairs, view, groups, precision, source, target)
        summed = _apply(Convolution, features, weight, filter.bias, call)
        return _like(features, self.apply(summed, epilogue))

    def _infer(
        self,
        features: Tensor,
        pairs: Pairs,
        filter: Filter,
        precision: Precision,
        epilogue: Epilogue,
    ) -> Tensor:
        bridge, norm, terms = self.bridge, epilogue.norm, None
        if isinstance(bridge, CudaBridge) and filter.groups == 1:
            kernel = load_kernel(bridge, filter, precision, norm)
        else:
            kernel = load_kernel(bridge, filter, precision)
            terms = norm and fixed_terms(bridge, features, norm)
        if epilogue is not NO_EPILOGUE:
            added = None if epilogue.residual is None else bridge.enter(epilogue.residual)
            epilogue = Epilogue(terms, added, epilogue.activation)
        return run_convolution(bridge, bridge.enter(features, precision), pairs, kernel, epilogue)

    def apply(self, features: Tensor, epilogue: Epilogue) -> Tensor:
        norm, residual, activation = epilogue.norm, epilogue.residual, epilogue.activation
        if norm is None and residual is None and activation is None:
            return features
        learnt = (None, None) if norm is None else (norm.weight, norm.bias)
        steps = residual, *learnt, self.bridge, norm, activation
        return _like(features, _apply(ApplyEpilogue, features.float(), *steps))

    def softmax(self, features: Tensor) -> Tensor:
        return _like(features, _apply(Softmax, features, self.bridge))

    @one_torch_call
    def permute(self, features: Tensor, order: RowNumbers, inverse: RowNumbers) -> Tensor:
        """Row i of the result is row order[i]. `inverse` is the order that undoes that."""
        if in_forward_mode():
            return features.index_select(0, order.tensor)
        if features.requires_grad and is_grad_enabled():
            return _apply(Permutation, features, order, inverse, self.bridge)
        return self.bridge.take_rows(features, order)

    def layer_norm(self, features: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Features:
        return self._record("layer_norm", features, weight, bias, eps)

    def multiply(self, a: Tensor, b: Tensor) -> Features:
        return self._record("multiply", a, b)

    def sum_channels(self, features: Tensor, group: int) -> Features:
        return self._record("sum_channels", features, group)

    def pool(self, features: Tensor, pairs: Pairs, reduce: str) -> Features:
        return self._record("pool", features, pairs, reduce)

    def spread_samples(self, pooled_sites: Sites, pooled: Tensor, sites: Sites) -> Features:
        return self._record("spread_samples", pooled_sites, pooled, sites)

    def pool_samples(self, sites: Sites, features: Tensor, reduce: str) -> Features:
        return self._record("pool_samples", sites, features, reduce)

    def pool_columns(self, sites: Sites, features: Tensor, reduce: str) -> Features:
        return self._record("pool_columns", sites, features, reduce)

    def stack_columns(self, sites: Sites, features: Tensor, depth: int) -> Features:
        return self._record("stack_columns", sites, features, depth)

    def _record(self, name: str, *arguments: object) -> Features:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        others = [None if isinstance(each, Tensor) else each for each in arguments]
        result: Any = _apply(Operation, (self.bridge, name, others), *tensors)
        if isinstance(result, tuple):
            return result[0], _like(tensors[0], result[1])
        return _like(tensors[0], result)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def slice_channels(self, features: Tensor, start: int, stop: int) -> Tensor:
        return features[:, start:stop].clone(memory_format=torch.contiguous_format)

    def scatter(self, features: Tensor, places: Array, shape: Shape) -> Tensor:
        index = torch.from_numpy(places).to(features.device)
        flat = features.new_zeros(shape).flatten()
        return flat.index_put((index,), features.flatten()).view(shape)


def backend_on(device: torch.device) -> AutogradBackend:
    """The backend for torch's current thread count, or on a GPU for its current stream."""
    return _backend_over(bridge_to(device))


_backend_over = functools.lru_cache(maxsize=8)(AutogradBackend)


def _is_inference(features: Tensor, filter: Filter, epilogue: Epilogue) -> bool:
    """Whether a convolution needs neither gradients nor a batch's statistics."""
    norm = epilogue.norm
    if in_forward_mode() or (norm is not None and norm.momentum is not None):
        return False
    if not is_grad_enabled():
        return True
    learnt = () if norm is None else (norm.weight, norm.bias)
    tensors = filter.weight, features, filter.bias, epilogue.residual, *learnt
    return not any(each is not None and each.requires_grad for each in tensors)


def _like(input: Tensor, result: Tensor) -> Tensor:
    """A float32 result in the type of the input."""
    is_wider = result.dtype is torch.float32 and input.dtype is not torch.float32
    return result.to(input.dtype) if is_wider else result


def _apply(function: Any, *arguments: object) -> Tensor:
    result: Tensor = function.apply(*arguments)
    return result
