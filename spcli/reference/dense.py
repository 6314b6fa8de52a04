"""The oracle: float64 `torch.nn.functional` on dense grids. It shares nothing with the core."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spcli.backends.protocol import Epilogue, Stages
from spcli.config import schema
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape, unique_rows
from spcli.graph.binding import Node
from spcli.reference.bricks import Bricks, DenseLayer


@dataclass(frozen=True)
class Window:
    source: Array
    target: Array
    geometry: Geometry


class DenseBackend:
    """Sites are coordinates and features are float64. `operands` rounds what is multiplied."""

    _dtype: type[np.floating[Any]] = np.float64

    def __init__(self, operands: Precision | None = None) -> None:
        self.name = f"dense:{operands}" if operands else "dense"
        self._operands = operands

    def load_sites(self, coords: Array) -> Array:
        return coords

    def load_features(self, features: Array) -> Tensor:
        return torch.from_numpy(features.astype(self._dtype))

    def load_layer(self, node: Node, weights: Mapping[str, Array], precision: Precision) -> Any:
        return self.bind_layer(node, {key: self.load_features(v) for key, v in weights.items()})

    def bind_layer(self, node: Node, weights: Mapping[str, Any]) -> Any:
        if isinstance(node.layer, schema.BatchNorm):
            return partial(functional.batch_norm, **weights, eps=node.layer.eps or 1e-300)  # Not 0.
        return self._operand(weights["weight"]), weights.get("bias", 0.0)

    def _operand(self, values: Tensor) -> Tensor:
        if self._operands is None:
            return values
        rounded = self.load_features(self._operands.round(values.detach().numpy()))
        return rounded + (values - values.detach()) if values.requires_grad else rounded

    def coords(self, sites: Array) -> Array:
        return sites

    def values(self, features: Tensor) -> Array:
        return features.numpy()

    def output_sites(self, sites: Array, geometry: Geometry, shape: Shape | None) -> Array:
        bricks = Bricks(sites, geometry)
        candidates, occupancy = bricks.reachable(), torch.ones(len(sites), 1, dtype=torch.float64)
        found = [np.zeros((0, sites.shape[1]), np.int64)]
        for first, counts in bricks.evaluate(candidates, occupancy, _window_sum(geometry)):
            cells = torch.nonzero(counts[..., 0]).numpy()
            found.append(candidates[first + cells[:, 0]] * [1, *bricks.size])
            found[-1][:, 1:] += cells[:, 1:]
        reached = np.concatenate(found)
        if shape is not None:
            reached = reached[((reached[:, 1:] >= 0) & (reached[:, 1:] < shape)).all(axis=1)]
        return unique_rows(reached)[0].astype(np.int32)

    def same_sites(self, a: Array, b: Array) -> bool:
        return np.array_equal(a, b)

    def unite_sites(self, a: Array, b: Array) -> Array:
        return unique_rows(np.concatenate([a, b]))[0]

    def kernel_map(self, source: Array, target: Array, geometry: Geometry) -> Window:
        return Window(source, target, geometry)

    def count_pairs(self, pairs: Window) -> int:
        ones = torch.ones(len(pairs.source), 1, dtype=torch.float64)
        return int(_at_targets(ones, pairs, _window_sum(pairs.geometry), 1).sum())

    def synchronize(self) -> None:
        pass

    def convolve(self, features: Tensor, pairs: Window, layer: Any, epilogue: Epilogue) -> Stages:
        (weight, bias), operand, geometry = layer, self._operand(features), pairs.geometry
        if weight.ndim == 2:
            sums = functional.linear(operand, weight)
        else:
            sums = _at_targets(operand, pairs, _convolution(weight, geometry), len(weight))
        if sums.requires_grad:  # Going backwards, the gradient is an operand.
            sums.register_hook(self._operand)  # type: ignore[no-untyped-call]
        return finish(sums + bias, epilogue)

    def apply(self, features: Tensor, epilogue: Epilogue) -> Any:
        return finish(features, epilogue)[-1]

    def softmax(self, features: Tensor) -> Tensor:
        return functional.softmax(features, dim=1)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def scatter(self, features: Tensor, places: Array, shape: Shape) -> Tensor:
        moved = features.new_zeros(shape)
        moved.view(-1)[torch.from_numpy(places)] = features.flatten()
        return moved

    def pool(self, features: Tensor, pairs: Window, reduce: str) -> Tensor:
        geometry, channels = pairs.geometry, features.shape[1]
        counts = _at_targets(torch.ones_like(features[:, :1]), pairs, _window_sum(geometry), 1)
        if reduce == "max":
            pool = functional.max_pool3d if len(geometry.kernel) == 3 else functional.max_pool2d
            steps = {"stride": geometry.stride, "dilation": geometry.dilation}
            layer = partial(pool, kernel_size=geometry.kernel, **steps)
            return _at_targets(features, pairs, layer, channels, -np.inf).where(counts > 0, 0.0)
        sums = _at_targets(features, pairs, _window_sum(geometry), channels)
        return sums / counts.clamp(min=1) if reduce == "mean" else sums

    def pool_samples(self, sites: Array, features: Tensor, reduce: str) -> tuple[Array, Tensor]:
        origins = np.zeros_like(sites)
        origins[:, 0] = sites[:, 0]
        return _reduce_equal(origins, features, reduce)

    def pool_columns(self, sites: Array, features: Tensor, reduce: str) -> tuple[Array, Tensor]:
        return _reduce_equal(sites[:, :3], features, reduce)

    def stack_columns(self, sites: Array, features: Tensor, depth: int) -> tuple[Array, Tensor]:
        columns, rows = unique_rows(sites[:, :3])
        grid = features.new_zeros(len(columns), features.shape[1], depth)
        grid[torch.from_numpy(rows), :, torch.from_numpy(sites[:, 3].astype(np.int64))] = features
        return columns, grid.flatten(1)


def _convolution(weight: Tensor, geometry: Geometry) -> DenseLayer:
    if len(geometry.kernel) == 3 and not geometry.transposed:
        return _by_planes(weight, geometry)
    kind = "conv_transpose" if geometry.transposed else "conv"
    return partial(
        getattr(functional, f"{kind}{len(geometry.kernel)}d"),
        weight=weight.transpose(0, 1).contiguous() if geometry.transposed else weight,
        stride=geometry.stride,
        dilation=geometry.dilation,
    )


def _by_planes(weight: Tensor, geometry: Geometry) -> DenseLayer:
    """conv3d as a sum of conv2d, one for each tap along x: in float64 it is twice as fast."""
    planes = [plane.contiguous(memory_format=torch.channels_last) for plane in weight.unbind(2)]
    (step, *stride), (gap, *dilation) = geometry.stride, geometry.dilation

    def convolve(patches: Tensor) -> Tensor:
        grid, length = patches.movedim(1, -1), patches.shape[2] - geometry.reach[0]
        parts = [
            functional.conv2d(
                grid[:, tap * gap : tap * gap + length : step].flatten(0, 1).movedim(-1, 1),
                plane,
                stride=stride,
                dilation=dilation,
            )
            for tap, plane in enumerate(planes)
        ]
        total = sum(parts[1:], parts[0])
        return total.reshape(len(grid), -1, *total.shape[1:]).movedim(2, 1)

    return convolve


def _window_sum(geometry: Geometry) -> DenseLayer:
    def each_channel(grid: Tensor) -> Tensor:
        add_up = _convolution(grid.new_ones(1, 1, *geometry.kernel), geometry)
        sums = add_up(grid.flatten(0, 1)[:, None])
        return sums.reshape(*grid.shape[:2], *sums.shape[2:])

    return each_channel


def _at_targets(
    features: Tensor, window: Window, layer: DenseLayer, channels: int, absent: float = 0.0
) -> Tensor:
    bricks, target = Bricks(window.source, window.geometry), window.target
    occupied, brick_of = unique_rows(target // [1, *bricks.size])
    rows = np.argsort(brick_of, kind="stable")
    brick_of, cells = brick_of[rows], (target[rows, 1:] % bricks.size).T
    parts = [features.new_empty(0, channels)]
    for first, dense in bricks.evaluate(occupied, features, layer, absent):
        begin, end = np.searchsorted(brick_of, [first, first + len(dense)])
        index = np.stack([brick_of[begin:end] - first, *cells[:, begin:end]])
        parts.append(dense[tuple(torch.from_numpy(index))])
    return torch.cat(parts)[torch.from_numpy(np.argsort(rows))]


def _reduce_equal(sites: Array, features: Tensor, reduce: str) -> tuple[Array, Tensor]:
    groups, rows = unique_rows(sites)
    index = torch.from_numpy(rows)[:, None].expand_as(features)
    # Torch shares a maximum's gradient with an equal starting value, even one that is left out.
    start = features.new_full((len(groups), features.shape[1]), -np.inf if reduce == "max" else 0)
    how = reduce.replace("max", "amax")
    return groups, start.scatter_reduce(0, index, features, how, include_self=False)


def finish(summed: Tensor, epilogue: Epilogue) -> Stages:
    normed = summed if epilogue.norm is None else epilogue.norm(summed)
    result = added = normed if epilogue.residual is None else normed + epilogue.residual
    match epilogue.activation:
        case schema.Relu():
            result = functional.relu(added)
        case schema.LeakyRelu(slope=slope):
            result = functional.leaky_relu(added, slope)
        case schema.Sigmoid():
            result = torch.sigmoid(added)
    return summed, normed, added, result
