"""Normalization: over the sites of a channel, or over the channels of a site."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from msgspec import Meta

from spcli.backends.protocol import Backend, Epilogue, Held, Loaded, norm_terms
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.settings import LARGEST
from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.ops.bounds import BLOCK_TERMS, Curved, Point, Summed
from spcli.ops.layer import Fitted, Node, SiteWise, Variant

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights

# The roundings allowed for a norm. Other libraries use more steps than one scale and shift.
_TERMS = 8
_LEARNT = {"weight": (0.7, 1.1), "bias": (-0.2, 0.2)}
_STATISTICS = {"running_mean": (-0.2, 0.2), "running_var": (0.8, 1.2)}


class Norm(SiteWise, frozen=True, kw_only=True):
    eps: Annotated[float, Meta(ge=0, le=LARGEST)] = 1e-5

    def variants(self, node: Node) -> Iterable[Variant]:
        other = 1e-3 if self.eps < 3e-4 else 1e-5  # These two are by far the commonest.
        return {"eps": other}, {"eps": Fitted(other)}, {"op": "layer_norm"}


class BatchNorm(Norm, frozen=True, kw_only=True, tag="batch_norm"):
    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        ranges = _LEARNT | _STATISTICS
        return Node(self, inputs, inputs[0], dict.fromkeys(ranges, (inputs[0].channels,)), ranges)

    def check_weights(self, weights: Mapping[str, Array]) -> None:
        with np.errstate(all="ignore"):
            terms = np.array(norm_terms(weights, self.eps), np.float32)
        if not np.isfinite(terms).all():
            raise SpcliError(f"'{self.name}.running_var' plus eps is not safely above zero")

    def batch_statistics(self, features: Array) -> dict[str, Array]:
        wide = features.astype(np.float64)
        return {"running_mean": wide.mean(axis=0), "running_var": wide.var(axis=0)}

    def error_bound(self, node: Node) -> Summed:
        return Summed(_TERMS)

    def load(
        self, node: Node, backend: Backend, weights: Mapping[str, Any], precision: Precision
    ) -> Loaded:
        return backend.load_norm(weights, self.eps)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        ((sites, features),) = inputs
        return sites, backend.apply(features, Epilogue(loaded))

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        eps = self.eps or 1e-300  # Torch refuses zero.
        return x.with_values(oracle.functional.batch_norm(x.values, **weights, eps=eps))


class LayerNorm(Norm, frozen=True, kw_only=True, tag="layer_norm"):
    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        return Node(self, inputs, inputs[0], dict.fromkeys(_LEARNT, (inputs[0].channels,)), _LEARNT)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        ((sites, features),) = inputs
        return sites, backend.layer_norm(features, loaded["weight"], loaded["bias"], self.eps)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        normed = oracle.functional.layer_norm(x.values, [x.channels], **weights, eps=self.eps)
        return x.with_values(normed)

    def error_bound(self, node: Node) -> Curved:
        return Curved(self._result_error, self._gradient_size, node.output.channels + BLOCK_TERMS)

    def _standardized(self, at: Point) -> tuple[Array, Array]:
        """The size of each value in deviations from its row's mean, and each row's deviation."""
        deviation = np.sqrt(at.given.var(axis=1, keepdims=True) + self.eps) + 2.0**-126
        return np.abs(at.given - at.given.mean(axis=1, keepdims=True)) / deviation, deviation

    def _result_error(self, at: Point, error: Array, unit: float) -> Array:
        (standard, deviation), channels = self._standardized(at), at.given.shape[1]
        relative = (channels + _TERMS) * Precision.FP32.unit
        # A row's mean and deviation each move by no more than its worst value does.
        worst = (error + relative * np.abs(at.given)).max(axis=1, keepdims=True)
        moved = (2 + standard) * worst / np.maximum(deviation - worst, 2.0**-126)
        moved = np.minimum(moved, 2 * np.sqrt(channels))
        weight, bias = np.abs(at.weights["weight"]), np.abs(at.weights["bias"])
        bound: Array = weight * moved + (relative + unit) * (weight * standard + bias)
        return bound

    def _gradient_size(self, at: Point, upstream: Array, key: str) -> Array:
        standard, deviation = self._standardized(at)
        # A row that is far from zero loses digits as it is centred.
        condition = 1 + np.abs(at.given).max(axis=1, keepdims=True) / deviation
        if key != "input":
            summed = upstream * (standard + 1) * condition if key == "weight" else upstream
            return np.asarray(summed.sum(axis=0))
        weighted = upstream * np.abs(at.weights["weight"])
        shared = (standard + 1) * (weighted * (standard + 1)).mean(axis=1, keepdims=True)
        return np.asarray((weighted + shared) * condition / deviation)
