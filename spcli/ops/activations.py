"""Elementwise activations, and softmax over each row."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from spcli.backends.protocol import Activation, Backend, Epilogue, Held, Loaded
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.settings import Number
from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.ops.bounds import Curved, Point, Summed
from spcli.ops.layer import Fitted, Node, SiteWise, Variant

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights

_EXP_TERMS = 16
_EXP_GRADIENT_TERMS = 256  # The rounding of exp's argument counts up to where the result vanishes.
_UNDERFLOW = 2.0**-110


class ActivationLayer(SiteWise, frozen=True, kw_only=True):
    """An activation that the core implements under the `op`'s name, and can fuse as an epilogue."""

    @property
    def activation(self) -> Activation:
        return Activation(self.op)

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        return Node(self, inputs, inputs[0])

    def variants(self, node: Node) -> Iterable[Variant]:
        yield from ({"op": op} for op in ("relu", "gelu", "silu", "sigmoid"))
        yield {"op": "leaky_relu", "slope": Fitted(0.1)}
        yield {"op": "clamp", "min": 0.0, "max": Fitted(0.5, of_peak=True)}

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        ((sites, features),) = inputs
        return sites, backend.apply(features, Epilogue(activation=self.activation))

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        """By default, torch's function of the same name."""
        return inputs[0].with_values(getattr(oracle.functional, self.op)(inputs[0].values))


class Relu(ActivationLayer, frozen=True, kw_only=True, tag="relu"):
    def error_bound(self, node: Node) -> Summed:
        return Summed(0, selects=True)


class LeakyRelu(ActivationLayer, frozen=True, kw_only=True, tag="leaky_relu"):
    slope: Number = 0.01

    @property
    def activation(self) -> Activation:
        return Activation("leaky_relu", (self.slope,))

    def error_bound(self, node: Node) -> Summed:
        return Summed(2, gain=max(1, abs(self.slope)), selects=True)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        return inputs[0].with_values(oracle.functional.leaky_relu(inputs[0].values, self.slope))


class Clamp(ActivationLayer, frozen=True, kw_only=True, tag="clamp"):
    min: Number | None = None
    max: Number | None = None

    @property
    def activation(self) -> Activation:
        low = -math.inf if self.min is None else self.min
        return Activation("clamp", (low, math.inf if self.max is None else self.max))

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        if self.min is None and self.max is None:
            raise SpcliError("clamp has no limit", "Give min, max or both.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise SpcliError(f"'min' is {self.min:g}, above the 'max' of {self.max:g}")
        return Node(self, inputs, inputs[0])

    def variants(self, node: Node) -> Iterable[Variant]:
        yield from ({"min": None}, {"max": None}, {"max": Fitted(0.5, of_peak=True)})
        yield from super().variants(node)

    def error_bound(self, node: Node) -> Curved:
        return Curved(lambda at, error, unit: error + unit * np.abs(at.result), _as_upstream, 0)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        # The limits are float32, as torch makes them for a float32 input.
        low, high = (
            None if end is None else float(np.float32(end)) for end in (self.min, self.max)
        )
        return inputs[0].with_values(inputs[0].values.clamp(low, high))


class Gated(ActivationLayer, frozen=True, kw_only=True):
    """x times a gate between 0 and 1. The slope of such a function is below 1.13."""

    def error_bound(self, node: Node) -> Curved:
        def result_error(at: Point, error: Array, unit: float) -> Array:
            rounding = _EXP_TERMS * Precision.FP32.unit * np.abs(at.given) + unit * np.abs(
                at.result
            )
            return np.asarray(1.13 * error + rounding + _UNDERFLOW)

        return Curved(result_error, _as_upstream, 2 * _EXP_TERMS)


class Gelu(Gated, frozen=True, kw_only=True, tag="gelu"):
    """The gate is the normal distribution function, in its exact form with erf."""


class Silu(Gated, frozen=True, kw_only=True, tag="silu"):
    """The gate is the sigmoid."""


def _as_upstream(at: Point, upstream: Array, key: str) -> Array:
    return upstream


class Sigmoid(ActivationLayer, frozen=True, kw_only=True, tag="sigmoid"):
    gives_probabilities: ClassVar[bool] = True

    def error_bound(self, node: Node) -> Curved:
        def result_error(at: Point, error: Array, unit: float) -> Array:
            moved = np.minimum(error / 4, _through_exp(at, error))
            return np.asarray(moved + _exp_rounding(at, unit))

        def gradient_size(at: Point, upstream: Array, key: str) -> Array:
            return np.asarray(at.result * upstream + 2.0**-90)

        return Curved(result_error, gradient_size, _EXP_GRADIENT_TERMS + node.output.channels)


class Softmax(SiteWise, frozen=True, kw_only=True, tag="softmax"):
    gives_probabilities: ClassVar[bool] = True

    def variants(self, node: Node) -> Iterable[Variant]:
        return [{"op": "sigmoid"}]

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        return Node(self, inputs, inputs[0])

    def error_bound(self, node: Node) -> Curved:
        def result_error(at: Point, error: Array, unit: float) -> Array:
            moved = _through_exp(at, error + error.max(axis=1, keepdims=True))
            return np.asarray(np.minimum(1, moved) + _exp_rounding(at, unit))

        def gradient_size(at: Point, upstream: Array, key: str) -> Array:
            shared = (upstream * at.result).sum(axis=1, keepdims=True)
            return np.asarray(at.result * (upstream + shared) + 2.0**-90)

        return Curved(result_error, gradient_size, _EXP_GRADIENT_TERMS + node.output.channels)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        ((sites, features),) = inputs
        return sites, backend.softmax(features)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        return inputs[0].with_values(inputs[0].values.softmax(dim=1))


def _through_exp(at: Point, error: Array) -> Array:
    """The effect of an error in the exponent. A large one can revive a result that underflowed."""
    return np.asarray(at.result * np.expm1(np.minimum(error, 100)) + (error > 10))


def _exp_rounding(at: Point, unit: float) -> Array:
    relative = (_EXP_TERMS + at.result.shape[1]) * Precision.FP32.unit + unit
    return np.asarray(relative * at.result + _UNDERFLOW)
