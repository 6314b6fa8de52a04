"""The two forms of a layer's bound on its float32 rounding error."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from spcli.data.tensor import Array

# How many terms a sum over rows counts as: it is a float32 chain only within each block.
BLOCK_TERMS = 256


@dataclass(frozen=True)
class Summed:
    """The bound of a sum: n roundings err by at most n * 2^-24 * S.

    S is the result of the same layer on absolute values.
    """

    terms: int
    gradient_terms: int = 0  # In the gradient of its input.
    gain: float = 1  # The most by which the layer multiplies its input's relative error.
    selects: bool = False  # Whether the input's values route the gradient, as in a maximum.


@dataclass(frozen=True)
class Point:
    """A layer's input, result and weights at which a bound is evaluated, in float64."""

    given: Array
    result: Array
    weights: Mapping[str, Array]


@dataclass(frozen=True)
class Curved:
    """The bound of a nonlinear site-wise layer, such as a sigmoid, for which S says nothing."""

    # (point, the input's error, the rounding unit of stored values) gives the result's error.
    result_error: Callable[[Point, Array, float], Array]
    # (point, the upstream gradient's size, "input" or a parameter) gives S for that gradient.
    gradient_size: Callable[[Point, Array, str], Array]
    gradient_terms: int


ErrorBound = Summed | Curved
