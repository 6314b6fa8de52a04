"""A compiled core whose features are torch tensors, with gradients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from spcli.backends.bridge import Bridge
from spcli.backends.derivatives import Computed, Convolution, Finish, Link, Norm, Pairs
from spcli.backends.protocol import Epilogue, Sites, Stages
from spcli.config import schema
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape
from spcli.graph.binding import Node


class LinkedSites:
    """Sites with what has been derived from them, so that separate modules share their maps."""

    def __init__(self, own: Sites) -> None:
        self.own = own
        self.reached: dict[tuple[Geometry, Shape | None], LinkedSites] = {}
        self.links: WeakKeyDictionary[LinkedSites, dict[Geometry, Link]] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self.own)


class AutogradBackend:
    def __init__(self, bridge: Bridge) -> None:
        self._bridge, self._core, self.name = bridge, bridge.core, bridge.core.name

    def load_sites(self, coords: Array) -> LinkedSites:
        return LinkedSites(self._core.load_sites(coords))

    def load_features(self, features: Array) -> Tensor:
        return torch.from_numpy(features.astype(np.float32))

    def load_layer(self, node: Node, weights: Mapping[str, Array], precision: Precision) -> Any:
        return self.bind_layer(node, {key: self.load_features(v) for key, v in weights.items()})

    def bind_layer(self, node: Node, weights: Mapping[str, Any]) -> Any:
        if isinstance(node.layer, schema.BatchNorm):
            return Norm(**weights, eps=node.layer.eps)
        return weights["weight"], weights.get("bias")

    def coords(self, sites: LinkedSites) -> Array:
        return self._core.coords(sites.own)

    def values(self, features: Tensor) -> Array:
        return features.detach().cpu().numpy()

    def output_sites(
        self, sites: LinkedSites, geometry: Geometry, shape: Shape | None
    ) -> LinkedSites:
        if (geometry, shape) not in sites.reached:
            made = self._core.output_sites(sites.own, geometry, shape)
            sites.reached[geometry, shape] = LinkedSites(made)
        return sites.reached[geometry, shape]

    def same_sites(self, a: LinkedSites, b: LinkedSites) -> bool:
        return self._core.same_sites(a.own, b.own)

    def unite_sites(self, a: LinkedSites, b: LinkedSites) -> LinkedSites:
        return LinkedSites(self._core.unite_sites(a.own, b.own))

    def kernel_map(self, source: LinkedSites, target: LinkedSites, geometry: Geometry) -> Pairs:
        fine, coarse = (target, source) if geometry.transposed else (source, target)
        link = Link(self._core, fine.own, coarse.own, replace(geometry, transposed=False))
        link = fine.links.setdefault(coarse, {}).setdefault(link.geometry, link)
        return Pairs(link, geometry.transposed)

    def count_pairs(self, pairs: Pairs) -> int:
        return self._core.count_pairs(pairs.forward)

    def synchronize(self) -> None:
        self._core.synchronize()

    def convolve(self, features: Tensor, pairs: Pairs, layer: Any, epilogue: Epilogue) -> Stages:
        summed = _apply(Convolution, features, *layer, self._bridge, pairs)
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
            lambda: call("pool", features, pairs.forward, how),
            lambda x, _, dy: call("pool_gradient", x, dy, pairs.forward, pairs.backward, how),
        )

    def pool_samples(self, sites: LinkedSites, features: Tensor, reduce: str) -> Any:
        settings = False, self._core._choice("Reduction", reduce)
        return self._group(self._core.pool_samples, sites, features, reduce, "group", settings)

    def pool_columns(self, sites: LinkedSites, features: Tensor, reduce: str) -> Any:
        settings = True, self._core._choice("Reduction", reduce)
        return self._group(self._core.pool_columns, sites, features, reduce, "group", settings)

    def stack_columns(self, sites: LinkedSites, features: Tensor, depth: int) -> Any:
        return self._group(self._core.stack_columns, sites, features, depth, "stack", ())

    def _group(
        self,
        forward: Callable[..., Any],
        sites: LinkedSites,
        features: Tensor,
        setting: object,
        kind: str,
        settings: tuple[object, ...],
    ) -> tuple[LinkedSites, Tensor]:
        bridge = self._bridge
        groups, pooled = forward(sites.own, bridge.enter(features), setting)
        return LinkedSites(groups), _apply(
            Computed,
            features,
            lambda: bridge.leave(pooled),
            lambda x, _, dy: bridge.call(f"{kind}_gradient", x, dy, sites.own, *settings),
        )


def _apply(function: Any, *arguments: object) -> Tensor:
    result: Tensor = function.apply(*arguments)
    return result
