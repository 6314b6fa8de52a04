"""The oracle: float64 `torch.nn.functional` on dense grids. It shares nothing with the engine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.ops.layer import Layer
from spcli.reference.bricks import Bricks, DenseLayer
from spcli.reference.values import Exact, ExactWeights, Window, distinct_rows


class Oracle:
    """The operations that each layer's `reference` uses. Products round to `operands`."""

    torch, functional = torch, functional  # So that the layers need not import them.
    dtype: type[np.floating[Any]] = np.float64

    def __init__(self, layers: Sequence[Layer], operands: Precision | None = None) -> None:
        self.name = f"dense:{operands}" if operands else "dense"
        self.layers = {layer.name: layer for layer in layers}
        self._operands = None if operands is Precision.INT8 else operands  # See `_multiply`.

    def as_values(self, values: Array) -> Tensor:
        return self.torch.from_numpy(values.astype(self.dtype))

    def coarse_grid(self, x: Exact, window: Window, floor: bool) -> Exact:
        """The sites that a strided layer gives, still without values."""
        shape = None
        if x.shape is not None:
            room = np.array(x.shape) + 2 * np.array(window.padding) - window.span - 1
            shape = tuple((room // window.stride + 1).tolist())
        if x.dense:
            sites = x.cells(shape or ())
        else:
            sites = x.coords // [1, *window.stride] if floor else self.touched(x.coords, window)
        unmoved = window.volume == 1 and max(window.stride) == 1 and max(window.padding) == 0
        return Exact(_inside(sites, shape), x.values, shape, x.pooled and unmoved, x.dense)

    def fine_grid(self, x: Exact, window: Window, extra: int | Shape) -> Exact:
        """The sites that a transposed layer gives, still without values."""
        shape = None
        if x.shape is not None:
            last = (np.array(x.shape) - 1) * window.stride + window.span
            shape = tuple((last + 1 - 2 * np.array(window.padding) + extra).tolist())
        sites = x.cells(shape or ()) if x.dense else self.touched(x.coords, window)
        return Exact(_inside(sites, shape), x.values, shape, dense=x.dense)

    def union(self, inputs: Sequence[Exact]) -> Exact:
        shapes = [x.shape for x in inputs if x.shape is not None]
        shape = tuple(np.max(shapes, axis=0).tolist()) if len(shapes) == len(inputs) else None
        sites = distinct_rows(np.concatenate([x.coords for x in inputs]))[0]
        pooled = all(x.pooled for x in inputs)
        dense = all(x.dense and x.shape == shape for x in inputs)
        return Exact(sites, inputs[0].values, shape, pooled, dense)

    def shared_grid(self, inputs: Sequence[Exact]) -> Exact:
        if not all(np.array_equal(x.coords, inputs[0].coords) for x in inputs):
            raise SpcliError(f"in {self.name}, its inputs have different sites")
        return self.union(inputs)

    def touched(self, coords: Array, window: Window) -> Array:
        """The active output sites: where a kernel of ones on the occupancy grid is nonzero."""
        bricks = Bricks(coords, window)
        candidates, ones = bricks.reachable(), self.as_values(np.ones((len(coords), 1)))
        found = [np.zeros((0, coords.shape[1]), np.int64)]
        for first, counts in bricks.evaluate(candidates, ones, _window_sum(window)):
            cells = counts[..., 0].nonzero().numpy()
            found.append(candidates[first + cells[:, 0]] * [1, *bricks.size])
            found[-1][:, 1:] += cells[:, 1:]
        return np.concatenate(found)

    def convolve(self, x: Exact, target: Array, window: Window, weights: ExactWeights) -> Tensor:
        def product(values: Tensor, weight: Tensor) -> Tensor:
            if not (values.isfinite().all() and weight.isfinite().all()):
                return _by_pairs(x.with_values(values), target, window, weight)
            layer = _convolution(weight, window)
            return _at_targets(x.with_values(values), target, window, layer, len(weight))

        return self._multiply(product, x, weights)

    def convolve_in_place(self, x: Exact, window: Window, weights: ExactWeights) -> Tensor:
        return self.convolve(x, x.coords, window, weights)

    def convolve_back(self, x: Exact, fine: Array, window: Window, weights: ExactWeights) -> Tensor:
        return self.convolve(x, fine, window, weights)

    def linear(self, x: Exact, weights: ExactWeights) -> Tensor:
        return self._multiply(self.functional.linear, x, weights)

    def pool(self, x: Exact, target: Array, window: Window, reduce: str) -> Tensor:
        ones = x.with_values(x.values.new_ones(len(x.coords), 1))
        counts = _at_targets(ones, target, window, _window_sum(window), 1)
        if reduce == "mean":
            sums = _at_targets(x, target, window, _window_sum(window), x.channels)
            return sums / counts.clamp(min=1)
        pool = getattr(self.functional, f"max_pool{x.axes}d")
        steps = {"stride": window.stride, "dilation": window.dilation}
        layer = partial(pool, kernel_size=window.kernel, **steps)
        return _at_targets(x, target, window, layer, x.channels, -np.inf).where(counts > 0, 0.0)

    def _multiply(
        self, product: Callable[[Tensor, Tensor], Tensor], x: Exact, weights: ExactWeights
    ) -> Tensor:
        if "weight_range" in weights:
            return _int8_product(product, x.values, weights)
        sums = product(self._operand(x.values), self._operand(weights["weight"]))
        if sums.requires_grad:  # Going backwards, the gradient is an operand.
            sums.register_hook(self._operand)  # type: ignore[no-untyped-call]
        return sums.add(weights.get("bias", 0.0))

    def _operand(self, values: Tensor) -> Tensor:
        if self._operands is None:
            return values
        rounded = self.as_values(self._operands.round(values.detach().numpy()))
        return rounded + (values - values.detach()) if values.requires_grad else rounded


def _inside(sites: Array, shape: Shape | None) -> Array:
    if shape is not None:
        sites = sites[((sites[:, 1:] >= 0) & (sites[:, 1:] < shape)).all(axis=1)]
    return distinct_rows(sites)[0]


def _convolution(weight: Tensor, window: Window) -> DenseLayer:
    if len(window.kernel) == 3 and not window.transposed:
        return _by_planes(weight, window)
    kind = "conv_transpose" if window.transposed else "conv"
    return partial(
        getattr(functional, f"{kind}{len(window.kernel)}d"),
        weight=weight.transpose(0, 1).contiguous() if window.transposed else weight,
        stride=window.stride,
        dilation=window.dilation,
    )


def _by_planes(weight: Tensor, window: Window) -> DenseLayer:
    """conv3d as a sum of conv2d, one per kernel offset along x: twice as fast in float64."""
    planes = [plane.contiguous(memory_format=torch.channels_last) for plane in weight.unbind(2)]
    (step, *stride), (gap, *dilation) = window.stride, window.dilation

    def convolve(patches: Tensor) -> Tensor:
        grid, length = patches.movedim(1, -1), patches.shape[2] - int(window.span[0])
        parts = [
            functional.conv2d(
                grid[:, offset * gap : offset * gap + length : step].flatten(0, 1).movedim(-1, 1),
                plane,
                stride=stride,
                dilation=dilation,
            )
            for offset, plane in enumerate(planes)
        ]
        total = sum(parts[1:], parts[0])
        return total.reshape(len(grid), -1, *total.shape[1:]).movedim(2, 1)

    return convolve


def _by_pairs(x: Exact, target: Array, window: Window, weight: Tensor) -> Tensor:
    """Zero times NaN is NaN, so empty cells are left out. A dense layer still finds the pairs."""
    numbers = torch.arange(1, len(x.coords) + 1, dtype=torch.float64)[:, None]
    each_offset = torch.eye(window.volume, dtype=torch.float64).reshape(-1, 1, *window.kernel)
    layer = _convolution(each_offset, window)
    sources = _at_targets(x.with_values(numbers), target, window, layer, window.volume).long() - 1
    sums = x.values.new_zeros(len(target), len(weight))
    for source, matrix in zip(sources.T, weight.flatten(2).unbind(2), strict=True):
        rows = (source >= 0).nonzero()[:, 0]
        sums = sums.index_add(0, rows, x.values[source[rows]] @ matrix.T)
    return sums


def _window_sum(window: Window) -> DenseLayer:
    def each_channel(grid: Tensor) -> Tensor:
        add_up = _convolution(grid.new_ones(1, 1, *window.kernel), window)
        sums = add_up(grid.flatten(0, 1)[:, None])
        return sums.reshape(*grid.shape[:2], *sums.shape[2:])

    return each_channel


def _at_targets(
    x: Exact, target: Array, window: Window, layer: DenseLayer, channels: int, absent: float = 0.0
) -> Tensor:
    bricks = Bricks(x.coords, window)
    occupied, brick_of = distinct_rows(target // [1, *bricks.size])
    rows = np.argsort(brick_of, kind="stable")
    brick_of, cells = brick_of[rows], (target[rows, 1:] % bricks.size).T
    parts = [x.values.new_empty(0, channels)]
    for first, dense in bricks.evaluate(occupied, x.values, layer, absent):
        begin, end = np.searchsorted(brick_of, [first, first + len(dense)])
        index = np.stack([brick_of[begin:end] - first, *cells[:, begin:end]])
        parts.append(dense[tuple(torch.from_numpy(index))])
    return torch.cat(parts)[torch.from_numpy(np.argsort(rows))]


def rounded_to_int8(values: Tensor, limit: Tensor) -> Tensor:
    """Each value as the nearest of 255 levels from -limit to limit, or as it is if that is zero."""
    return (_codes(values, limit) * _step(limit)).double() if limit else values


def _int8_product(
    product: Callable[[Tensor, Tensor], Tensor], values: Tensor, weights: ExactWeights
) -> Tensor:
    """Sum the codes, which is exact in float64, then scale and add the bias in float32."""
    weight, (input_limit,), limits = (weights[k] for k in ("weight", "input_range", "weight_range"))
    weight_codes = _codes(weight, limits.reshape(-1, *[1] * (weight.ndim - 1)))
    sums = product(_codes(values, input_limit).double(), weight_codes.double())
    scaled: Tensor = sums.float() * (_step(limits) * _step(input_limit))
    bias: Tensor = weights.get("bias", torch.zeros(1))
    return (scaled + bias.float()).double()


def _step(limit: Tensor) -> Tensor:
    return (limit / 127).float()


def _codes(values: Tensor, limit: Tensor) -> Tensor:
    factor = torch.where(limit > 0, 127 / limit, 0).float()
    return (values.float() * factor).nan_to_num(127).clamp(-127, 127).round() + 0.0  # No -0.
