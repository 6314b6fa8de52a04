"""The `...Function` classes, whose `apply` runs a layer on bare features, keys and a manager.

An output key that has not been set yet is set to that of the result.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from spcli.compat.minkowski import samples
from spcli.compat.minkowski.layers import prune
from spcli.compat.minkowski.manager import CoordinateManager as Manager
from spcli.compat.minkowski.manager import CoordinateMapKey as Key
from spcli.compat.minkowski.maps import reduce_rows
from spcli.compat.minkowski.settings import BroadcastMode, reduction_of
from spcli.compat.minkowski.tensor import SparseTensor, combine_on_union, interpolate, spmm
from spcli.compat.minkowski.windows import Region, Window


def _report(out_key: Key | None, key: Key) -> None:
    if out_key is not None and not out_key.is_key_set():
        out_key.set_key(*key.get_key())


def _window(
    region: Region, expands: bool, key: Key, out_key: Key | None, manager: Manager
) -> Window:
    if out_key is None or not out_key.is_key_set():
        _report(out_key, found := manager.output_key(key, region, expands))
        out_key = found
    return Window(region, manager.sites(key), manager.sites(out_key))


def _convolve(
    transposed: bool, features: Tensor, weight: Tensor, generator: Any, _: object, *keys: Any
) -> Tensor:
    window = _window(Region.of(generator, transposed), generator.expand_coordinates, *keys)
    return window.convolve(features, weight, None)


def _pool(transposed: bool, features: Tensor, mode: Any, generator: Any, *keys: Any) -> Tensor:
    expands = transposed and generator.expand_coordinates
    window = _window(Region.of(generator, transposed, is_pool=True), expands, *keys)
    return window.pool(features, "sum" if transposed else reduction_of(mode))


def _pool_samples(
    features: Tensor, mode: Any, key: Key, out_key: Key | None, manager: Manager
) -> Tensor:
    source = manager.sites_or_field(key)
    _report(out_key, manager.origin_of(source))
    return samples.pool_samples(source, features, reduction_of(mode))


def _broadcast(
    features: Tensor, pooled: Tensor, mode: Any, key: Key, pooled_key: Key, manager: Manager
) -> Tensor:
    spread = samples.spread_samples(manager.sites(key), manager.sites(pooled_key), pooled)
    return features + spread if mode == BroadcastMode.ELEMENTWISE_ADDITON else features * spread


def _normalize(
    features: Tensor, key: Key, out_key: Key | None, manager: Manager, *_: object
) -> Tensor:
    _report(out_key, manager.origin_of(manager.sites(key)))
    return samples.normalize_samples(manager.sites(key), features)


def _prune(
    features: Tensor, mask: Tensor, key: Key, out_key: Key | None, manager: Manager
) -> Tensor:
    kept, kept_key = prune(features, mask, key, manager)
    _report(out_key, kept_key)
    return kept


def _unite(keys: Sequence[Key], out_key: Key, manager: Manager, *features: Tensor) -> Tensor:
    parts = [SparseTensor(f, None, 1, key, manager) for f, key in zip(features, keys, strict=True)]
    union = combine_on_union(parts, operator.add)
    _report(out_key, union.coordinate_key)
    return union.F


def _max_of_pairs(
    inputs: Tensor, outputs: Tensor, features: Tensor, count: int, *_: object
) -> Tensor:
    return reduce_rows(features, outputs, count, "max", inputs)


def _mean_of_pairs(
    outputs: Tensor, inputs: Tensor, size: Sequence[int], features: Tensor, *_: object
) -> Tensor:
    return reduce_rows(features, outputs, size[0], "mean", inputs)


_APPLY: dict[str, Callable[..., Any]] = {
    "MinkowskiBroadcastFunction": _broadcast,
    "MinkowskiConvolutionFunction": partial(_convolve, False),
    "MinkowskiConvolutionTransposeFunction": partial(_convolve, True),
    "MinkowskiDirectMaxPoolingFunction": _max_of_pairs,
    "MinkowskiGlobalPoolingFunction": _pool_samples,
    "MinkowskiInstanceNormFunction": _normalize,
    "MinkowskiInterpolationFunction": interpolate,
    "MinkowskiLocalPoolingFunction": partial(_pool, False),
    "MinkowskiLocalPoolingTransposeFunction": partial(_pool, True),
    "MinkowskiPruningFunction": _prune,
    "MinkowskiSPMMAverageFunction": _mean_of_pairs,
    "MinkowskiSPMMFunction": spmm,
    "MinkowskiUnionFunction": _unite,
}
FUNCTIONS = {name: type(name, (), {"apply": staticmethod(apply)}) for name, apply in _APPLY.items()}
