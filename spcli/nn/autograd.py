"""The differentiable backend: a compiled core whose features are float32 torch tensors."""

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
from spcli.nn.bridge import Bridge, Filter, bridge_to, load_kernel
from spcli.nn.derivatives import (
    NO_EPILOGUE,
    ApplyEpilogue,
    Convolution,
    Norm,
    Operation,
    Softmax,
    Statistics,
    run_convolution,
)
from spcli.nn.torch_integration import in_forward_mode


class AutogradBackend:
    def __init__(self, bridge: Bridge) -> None:
        core = bridge.core
        self._bridge, self._core, self.name = bridge, core, core.name
        # Sites and kernel maps have no gradients, so these operations are the core's.
        self.load_sites, self.coords = core.load_sites, core.coords
        self.same_sites, self.unite_sites = core.same_sites, core.unite_sites
        self.output_sites, self.kernel_map = core.output_sites, core.kernel_map
        self.count_pairs, self.synchronize = core.count_pairs, core.synchronize

    def load_features(self, features: Array) -> Tensor:
        return torch.from_numpy(features.astype(np.float32))

    def load_row(self, values: Tensor) -> Tensor:
        return values.float()[None]

    def load_kernel(self, weight: Tensor, bias: Tensor | None, precision: Precision) -> Filter:
        return Filter(weight, bias)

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
        self, features: Tensor, pairs: Pairs, filter: Filter, epilogue: Epilogue
    ) -> Tensor:
        """Apply the epilogue in the same pass, unless gradients or statistics need the sums."""
        bridge, norm, residual = self._bridge, epilogue.norm, epilogue.residual
        weight, bias, arrange, _ = filter
        trains_norm = norm is not None and norm.momentum is not None
        records = is_grad_enabled() and _needs_gradient(norm, features, weight, bias, residual)
        if trains_norm or records or in_forward_mode():
            summed = _apply(Convolution, features, arrange(weight), bias, bridge, pairs)
            return self.apply(summed, epilogue)
        if epilogue is not NO_EPILOGUE:
            terms = norm and Statistics.of(bridge, features, norm).for_epilogue(bridge)
            added = None if residual is None else bridge.enter(residual)
            epilogue = Epilogue(terms, added, epilogue.activation)
        return run_convolution(bridge, features, pairs, load_kernel(bridge, filter), epilogue)

    def apply(self, features: Tensor, epilogue: Epilogue) -> Tensor:
        norm, residual, activation = epilogue.norm, epilogue.residual, epilogue.activation
        if norm is None and residual is None and activation is None:
            return features
        learnt = (None, None) if norm is None else (norm.weight, norm.bias)
        return _apply(ApplyEpilogue, features, residual, *learnt, self._bridge, norm, activation)

    def softmax(self, features: Tensor) -> Tensor:
        return _apply(Softmax, features, self._bridge)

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
        return _apply(Operation, (self._bridge, name, others), *tensors)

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


def _needs_gradient(norm: Norm | None, *tensors: Tensor | None) -> bool:
    learnt = () if norm is None else (norm.weight, norm.bias)
    return any(each is not None and each.requires_grad for each in (*tensors, *learnt))


def _apply(function: Any, *arguments: object) -> Tensor:
    result: Tensor = function.apply(*arguments)
    return result
