"""The differentiable backend: a compiled core whose features are float32 torch tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled

from spcli.backends.protocol import Epilogue, Held, Stages
from spcli.backends.sites import Pairs, Sites
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape
from spcli.nn.bridge import Arrange, Bridge, as_stored, bridge_to, load_kernel
from spcli.nn.derivatives import (
    NO_EPILOGUE,
    ApplyEpilogue,
    Computed,
    Convolution,
    Norm,
    Softmax,
    Statistics,
    run_convolution,
)
from spcli.nn.torch_integration import check_floats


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

    def load_kernel(self, weight: Tensor, bias: Tensor | None, precision: Precision) -> Any:
        return weight, bias

    def load_norm(self, weights: Mapping[str, Any], eps: float) -> Norm:
        return Norm(**weights, eps=eps)

    def values(self, features: Tensor) -> Array:
        return features.detach().cpu().numpy()

    def convolve(self, features: Tensor, pairs: Pairs, kernel: Any, epilogue: Epilogue) -> Stages:
        weight, bias = kernel
        if not any(epilogue.keep):
            result = self.convolve_fused(features, pairs, weight, bias, epilogue)
            return None, None, None, result
        summed = _apply(Convolution, features, weight, bias, self._bridge, pairs)
        if not any(epilogue.keep[1:]):
            return summed, None, None, self.apply(summed, epilogue)
        normed = self.apply(summed, Epilogue(epilogue.norm))
        added = self.apply(normed, Epilogue(residual=epilogue.residual))
        return summed, normed, added, self.apply(added, Epilogue(activation=epilogue.activation))

    def convolve_fused(
        self,
        features: Tensor,
        pairs: Pairs,
        weight: Tensor,
        bias: Tensor | None,
        epilogue: Epilogue,
        arrange: Arrange = as_stored,
    ) -> Tensor:
        """Apply the epilogue in the same pass, unless gradients or statistics need the sums."""
        bridge, norm, residual = self._bridge, epilogue.norm, epilogue.residual
        trains_norm = norm is not None and norm.momentum is not None
        if trains_norm or (
            is_grad_enabled() and _needs_gradient(norm, features, weight, bias, residual)
        ):
            summed = _apply(Convolution, features, arrange(weight), bias, bridge, pairs)
            return self.apply(summed, epilogue)
        if epilogue is not NO_EPILOGUE:
            terms = norm and Statistics.of(bridge, features, norm).for_epilogue(bridge)
            added = None if residual is None else bridge.enter(residual)
            epilogue = Epilogue(terms, added, epilogue.activation)
        kernel = load_kernel(bridge, weight, bias, arrange)
        return run_convolution(bridge, features, pairs, kernel, epilogue)

    def apply(self, features: Tensor, epilogue: Epilogue) -> Tensor:
        norm, residual, activation = epilogue.norm, epilogue.residual, epilogue.activation
        if norm is None and residual is None and activation is None:
            return features
        learnt = (None, None) if norm is None else (norm.weight, norm.bias)
        return _apply(ApplyEpilogue, features, residual, *learnt, self._bridge, norm, activation)

    def softmax(self, features: Tensor) -> Tensor:
        return _apply(Softmax, features, self._bridge)

    def layer_norm(self, features: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        core, bridge = self._core, self._bridge
        return _apply(
            Computed,
            lambda: bridge.call(core.layer_norm, features, weight, bias, eps),
            lambda dy, x, w, _: bridge.call_for_several(core.layer_norm_gradient, x, w, dy, eps),
            features,
            weight,
            bias,
        )

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        core, bridge = self._core, self._bridge
        return _apply(
            Computed,
            lambda: bridge.call(core.multiply, a, b),
            lambda dy, x, y: bridge.call_for_several(core.multiply_gradient, x, y, dy),
            a,
            b,
        )

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def slice_channels(self, features: Tensor, start: int, stop: int) -> Tensor:
        return features[:, start:stop].clone(memory_format=torch.contiguous_format)

    def sum_channels(self, features: Tensor, group: int) -> Tensor:
        core, call = self._core, self._bridge.call
        return _apply(
            Computed,
            lambda: call(core.sum_channels, features, group),
            lambda dy, _: call(core.sum_channels_gradient, dy, group),
            features,
        )

    def scatter(self, features: Tensor, places: Array, shape: Shape) -> Tensor:
        index = torch.from_numpy(places).to(features.device)
        flat = features.new_zeros(shape).flatten()
        return flat.index_put((index,), features.flatten()).view(shape)

    def pool(self, features: Tensor, pairs: Pairs, reduce: str) -> Tensor:
        core, call = self._core, self._bridge.call
        return _apply(
            Computed,
            lambda: call(core.pool, features, pairs, reduce),
            lambda dy, x: call(core.pool_gradient, x, dy, pairs, reduce),
            features,
        )

    def spread_samples(self, pooled_sites: Sites, pooled: Tensor, sites: Sites) -> Tensor:
        core, call = self._core, self._bridge.call
        return _apply(
            Computed,
            lambda: call(core.spread_samples, pooled_sites, pooled, sites),
            lambda dy, _: call(core.spread_samples_gradient, pooled_sites, sites, dy),
            pooled,
        )

    def pool_samples(self, sites: Sites, features: Tensor, reduce: str) -> Held:
        pooled = self._core.pool_samples(sites, self._bridge.enter(features), reduce)
        return self._grouped(pooled, self._core.pool_samples_gradient, sites, features, reduce)

    def pool_columns(self, sites: Sites, features: Tensor, reduce: str) -> Held:
        pooled = self._core.pool_columns(sites, self._bridge.enter(features), reduce)
        return self._grouped(pooled, self._core.pool_columns_gradient, sites, features, reduce)

    def stack_columns(self, sites: Sites, features: Tensor, depth: int) -> Held:
        stacked = self._core.stack_columns(sites, self._bridge.enter(features), depth)
        return self._grouped(stacked, self._core.stack_columns_gradient, sites, features)

    def _grouped(
        self, result: Held, derive: Callable[..., Any], sites: Sites, features: Tensor, *how: str
    ) -> Held:
        bridge = self._bridge
        return result[0], _apply(
            Computed,
            lambda: bridge.leave(result[1]),
            lambda dy, x: bridge.call(derive, sites, x, dy, *how),
            features,
        )


def backend_on(device: torch.device) -> AutogradBackend:
    """The backend for torch's current thread count, or on a GPU for its current stream."""
    return _backend_over(bridge_to(device))


_backend_over = functools.lru_cache(maxsize=8)(AutogradBackend)


def convolve(
    features: Tensor,
    source: Sites,
    target: Sites,
    geometry: Geometry,
    weight: Tensor,
    bias: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    arrange: Arrange = as_stored,
) -> Tensor:
    """Convolve between any two sets of sites, for libraries with their own rules for sites."""
    device, dtype = features.device, features.dtype
    if dtype is not torch.float32:
        check_floats("the input", features, device)
        features = features.float()
    check_floats("the weight", weight, device)
    backend = backend_on(device)
    pairs = backend.kernel_map(source, target, geometry)
    result = backend.convolve_fused(features, pairs, weight, bias, epilogue, arrange)
    return result if dtype is torch.float32 else result.to(dtype)


def pool(features: Tensor, source: Sites, target: Sites, geometry: Geometry, reduce: str) -> Tensor:
    """As `convolve`, with the `max`, `mean` or `sum` of the inputs that are present."""
    check_floats("the input", features, features.device)
    backend = backend_on(features.device)
    pairs = backend.kernel_map(source, target, geometry)
    return backend.pool(features.float(), pairs, reduce).to(features.dtype)


def _needs_gradient(norm: Norm | None, *tensors: Tensor | None) -> bool:
    learnt = () if norm is None else (norm.weight, norm.bias)
    return any(each is not None and each.requires_grad for each in (*tensors, *learnt))


def _apply(function: Any, *arguments: object) -> Tensor:
    result: Tensor = function.apply(*arguments)
    return result
