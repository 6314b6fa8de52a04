"""The two ways in which a layer says how far float32 arithmetic may move its results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from spcli.data.tensor import Array

# How many terms a sum over rows counts as: it is a float32 chain only within each block.
BLOCK_TERMS = 256


@dataclass(frozen=True)
class Summed:
    """The same layer on absolute values gives S, and n roundings stay within n * 2^-24 * S."""

    terms: int
    gradient_terms: int = 0  # In the gradient of its input.
    gain: float = 1  # It multiplies its input's relative error by at most this.
    selects: bool = False  # Its input's values choose where the gradient goes, as in a maximum.


@dataclass(frozen=True)
class Point:
    """Where a layer is evaluated, in float64."""

    given: Array
    result: Array
    weights: Mapping[str, Array]


@dataclass(frozen=True)
class Curved:
    """A site-wise layer that absolute values say nothing about, such as a sigmoid."""

    # From the input's error and the unit of rounding of stored values, to the result's error.
    result_error: Callable[[Point, Array, float], Array]
    # From the size of the result's gradient, to S for the gradient of "input" or of a parameter.
    gradient_size: Callable[[Point, Array, str], Array]
    gradient_terms: int


ErrorBound = Summed | Curved
