"""A compiled core whose features are torch tensors, with gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcli.backends.bridge import Bridge
from spcli.backends.derivatives import Computed, Convolution, Finish, Norm
from spcli.backends.protocol import Epilogue, Stages
from spcli.backends.sites import Pairs, Sites
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape


class AutogradBackend:
    def __init__(self, bridge: Bridge) -> None:
        self._bridge, self._core, self.name = bridge, bridge.core, bridge.core.name

    def load_sites(self, coords: Array) -> Sites:
        return self._core.load_sites(coords)

    def load_features(self, features: Array) -> Tensor:
        return torch.from_numpy(features.astype(np.float32))

    def load_row(self, values: Tensor) -> Tensor:
        return values[None]

    def load_kernel(self, weight: Tensor, bias: Tensor | None, precision: Precision) -> Any:
        return weight, bias

    def load_norm(self, weights: Mapping[str, Any], eps: float) -> Norm:
        return Norm(**weights, eps=eps)

    def coords(self, sites: Sites) -> Array:
        return self._core.coords(sites)

    def values(self, features: Tensor) -> Array:
        return features.detach().cpu().numpy()

    def output_sites(self, sites: Sites, geometry: Geometry, shape: Shape | None) -> Sites:
        return self._core.output_sites(sites, geometry, shape)

    def same_sites(self, a: Sites, b: Sites) -> bool:
        return self._core.same_sites(a, b)

    def unite_sites(self, a: Sites, b: Sites) -> Sites:
        return self._core.unite_sites(a, b)

    def kernel_map(self, source: Sites, target: Sites, geometry: Geometry) -> Pairs:
        return self._core.kernel_map(source, target, geometry)

    def count_pairs(self, pairs: Pairs) -> int:
        return self._core.count_pairs(pairs)

    def synchronize(self) -> None:
        self._core.synchronize()

    def convolve(self, features: Tensor, pairs: Pairs, kernel: Any, epilogue: Epilogue) -> Stages:
        summed = _apply(Convolution, features, *kernel, self._bridge, pairs)
        if not any(epilogue.keep[1:]):
            return summed, None, None, self.apply(summed, epilogue)
        normed = self.apply(summed, Epilogue(epilogue.norm))
        added = self.apply(normed, Epilogue(residual=epilogue.residual))
        return summed, normed, added, self.apply(added, Epilogue(activation=epilogue.activation))

    def apply(self, features: Tensor, epilogue: Epilogue) -> Tensor:
        norm, residual, activation = epilogue.norm, epilogue.residual, epilogue.activation
        if norm is None and residual is None and activation is None:
            return features
        learnt = (None, None) if norm is None else (norm.weight, norm.bias)
        return _apply(Finish, features, residual, *learnt, self._bridge, norm, activation)

    def softmax(self, features: Tensor) -> Tensor:
        call = self._bridge.call
        return _apply(
            Computed,
            features,
            lambda: call("softmax", features),
            lambda _, result, gradient: call("softmax_gradient", result, gradient),
        )

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def scatter(self, features: Tensor, places: Array, shape: Shape) -> Tensor:
        index = torch.from_numpy(places).to(features.device)
        flat = features.new_zeros(shape).flatten()
        return flat.index_put((index,), features.flatten()).view(shape)

    def pool(self, features: Tensor, pairs: Pairs, reduce: str) -> Tensor:
        call, how = self._bridge.call, self._core._choice("Reduction", reduce)
        return _apply(
            Computed,
            features,
            lambda: call("pool", features, pairs.map, how),
            lambda x, _, dy: call("pool_gradient", x, dy, pairs.map, pairs.reversed.map, how),
        )

    def pool_samples(self, sites: Sites, features: Tensor, reduce: str) -> Any:
        settings = False, self._core._choice("Reduction", reduce)
        return self._group(self._core.pool_samples, sites, features, reduce, "group", settings)

    def pool_columns(self, sites: Sites, features: Tensor, reduce: str) -> Any:
        settings = True, self._core._choice("Reduction", reduce)
        return self._group(self._core.pool_columns, sites, features, reduce, "group", settings)

    def stack_columns(self, sites: Sites, features: Tensor, depth: int) -> Any:
        return self._group(self._core.stack_columns, sites, features, depth, "stack", ())

    def _group(
        self,
        forward: Callable[..., Any],
        sites: Sites,
        features: Tensor,
        setting: object,
        kind: str,
        settings: tuple[object, ...],
    ) -> tuple[Sites, Tensor]:
        bridge = self._bridge
        groups, pooled = forward(sites, bridge.enter(features), setting)
        return groups, _apply(
            Computed,
            features,
            lambda: bridge.leave(pooled),
            lambda x, _, dy: bridge.call(f"{kind}_gradient", x, dy, sites.keys, *settings),
        )


def _apply(function: Any, *arguments: object) -> Tensor:
    result: Tensor = function.apply(*arguments)
    return result
