"""The baseline that needs only torch: for each tap, gather, multiply and scatter.

Maps come from a sorted key and `searchsorted`, and layers on the same sites share them.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from peer_network import PeerNetwork
from torch import Tensor

from spcli.data.geometry import Geometry
from spcli.ops import convolutions
from spcli.ops.layer import Node

_Pairs = list[tuple[Tensor, Tensor]]  # For each tap, the fine rows and the coarse ones.
_FIELD = 1 << 20  # Coordinates are not negative, and far below this.


@dataclass(frozen=True)
class _Sparse:
    indices: Tensor
    features: Tensor
    maps: dict[object, Any]

    def replace_feature(self, features: Tensor) -> "_Sparse":
        return replace(self, features=features)


def _keys(xyz: Tensor) -> Tensor:
    return (xyz[..., 0].long() * _FIELD + xyz[..., 1]) * _FIELD + xyz[..., 2]


def _offsets(geometry: Geometry, like: Tensor) -> Tensor:
    taps = like.new_tensor(list(itertools.product(*map(range, geometry.kernel))))
    return (taps * like.new_tensor(geometry.dilation) - like.new_tensor(geometry.padding))[:, None]


def _pairs(fine: Tensor, coarse: Tensor, geometry: Geometry) -> _Pairs:
    keys = _keys(fine[:, 1:])
    wanted = _keys(coarse[:, 1:] * coarse.new_tensor(geometry.stride) + _offsets(geometry, coarse))
    rows = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    found = keys[rows] == wanted
    counts = found.sum(1).tolist()
    return list(
        zip(
            torch.split(rows[found], counts),
            torch.split(found.nonzero()[:, 1], counts),
            strict=True,
        )
    )


def _coarse_sites(fine: Tensor, geometry: Geometry, shape: tuple[int, ...] | None) -> Tensor:
    moved, stride = fine[:, 1:] - _offsets(geometry, fine), fine.new_tensor(geometry.stride)
    limit = fine.new_tensor(shape or (_FIELD,) * 3) * stride
    reached = ((moved % stride == 0) & (moved >= 0) & (moved < limit)).all(-1)
    keys = torch.unique(_keys(moved[reached] // stride))
    return torch.stack([keys * 0, keys // _FIELD**2, keys // _FIELD % _FIELD, keys % _FIELD], 1)


class TorchNetwork(PeerNetwork):
    def wrap(self, coords: Tensor, features: Tensor) -> _Sparse:
        return _Sparse(coords, features, {})

    def convolution(self, node: Node, weights: dict[str, Tensor]) -> Callable[..., Any]:
        layer, geometry = node.layer, node.geometry
        assert geometry is not None
        taps = weights["weight"].flatten(2).permute(2, 1, 0).contiguous()

        def convolve(x: _Sparse) -> _Sparse:
            if isinstance(layer, convolutions.InverseConv):
                sites, forward = x.maps[layer.undo]
                pairs = [(coarse, fine) for fine, coarse in forward]
            elif isinstance(layer, convolutions.SubmConv):
                sites, key = x.indices, (node.output.stride, geometry)
                pairs = x.maps[key] = x.maps.get(key) or _pairs(sites, sites, geometry)
            else:
                sites = _coarse_sites(x.indices, geometry, node.output.shape)
                pairs = _pairs(x.indices, sites, geometry)
                x.maps[node.name] = x.indices, pairs
            sums = x.features.new_zeros(len(sites), taps.shape[2])
            for weight, (sources, targets) in zip(taps, pairs, strict=True):
                sums.index_add_(0, targets, x.features[sources] @ weight)
            return _Sparse(sites, sums + weights["bias"] if "bias" in weights else sums, x.maps)

        return convolve
