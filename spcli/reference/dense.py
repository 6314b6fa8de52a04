"""The oracle: what torch's dense layers give, in float64. It shares nothing with the engine.

A sweep's grid does not fit in memory, so only the windows around the output's sites are read.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.ops.layer import Layer
from spcli.reference.values import Exact, ExactWeights
from spcli.reference.window import Window, distinct_rows

_VALUES_AT_ONCE = 1 << 22

# From the input's values, and [volume, sites] of the row in each cell of some windows or -1.
_Layer = Callable[[Tensor, Array], Tensor]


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
        unmoved = not window.listed and max(*window.kernel, *window.stride) == 1
        unmoved = unmoved and not any(window.padding)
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
        """The output sites whose window holds an input, in any order."""
        return window.reached(coords)

    def convolve(self, x: Exact, target: Array, window: Window, weights: ExactWeights) -> Tensor:
        def product(values: Tensor, weight: Tensor) -> Tensor:
            layer = _convolution(weight, groups=x.channels // weight.shape[1])
            return _on_windows(x.with_values(values), target, window, layer)

        return self._multiply(product, x, weights)

    def convolve_in_place(self, x: Exact, window: Window, weights: ExactWeights) -> Tensor:
        return self.convolve(x, x.coords, window, weights)

    def convolve_back(self, x: Exact, fine: Array, window: Window, weights: ExactWeights) -> Tensor:
        return self.convolve(x, fine, window, weights)

    def linear(self, x: Exact, weights: ExactWeights) -> Tensor:
        return self._multiply(self.functional.linear, x, weights)

    def pool(self, x: Exact, target: Array, window: Window, reduce: str) -> Tensor:
        absent = x.values.new_full((1, x.channels), -np.inf if reduce == "max" else 0.0)
        padded = x.with_values(self.torch.cat([x.values, absent]))
        return _on_windows(padded, target, window, partial(_pool, reduce=reduce))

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


def _on_windows(x: Exact, target: Array, window: Window, layer: _Layer) -> Tensor:
    parts, at_once = [], max(1, _VALUES_AT_ONCE // (window.volume * max(x.channels, 16)))
    for rows in window.rows_read(x.coords, target, at_once):
        if x.values.requires_grad:  # The windows are too many to keep for the backward pass.
            parts.append(checkpoint(layer, x.values, rows, use_reentrant=False))
        else:
            parts.append(layer(x.values, rows))
    return torch.cat(parts)


def _convolution(weight: Tensor, groups: int) -> _Layer:
    """A dense layer's sums without the terms of the empty cells, which are zero."""
    out, into = weight.shape[:2]
    matrices = weight.reshape(groups, out // groups, into, -1).permute(3, 0, 2, 1).contiguous()

    def convolve(values: Tensor, rows: Array) -> Tensor:
        is_present = rows >= 0
        read = values.index_select(0, torch.from_numpy(rows[is_present]))
        cells = torch.split(read.view(len(read), groups, into), is_present.sum(axis=1).tolist())
        sums = values.new_zeros(rows.shape[1], out)
        for present, cell, matrix in zip(is_present, cells, matrices, strict=True):
            products = (cell.transpose(0, 1) @ matrix).transpose(0, 1).flatten(1)
            sums.index_add_(0, torch.from_numpy(np.flatnonzero(present)), products)
        return sums

    return convolve


def _pool(values: Tensor, rows: Array, reduce: str) -> Tensor:
    """`values` ends with the row that stands in the empty cells."""
    windows, counts = values[torch.from_numpy(rows)], torch.from_numpy(rows >= 0).sum(0)[:, None]
    if reduce == "mean":
        return windows.sum(0) / counts.clamp(min=1)
    largest = functional.max_pool1d(windows.movedim(0, -1), len(rows))[..., 0]
    return largest.where(counts > 0, 0.0)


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
