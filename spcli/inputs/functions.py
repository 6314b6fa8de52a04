"""The functions that expressions may call, on numbers or on float64 arrays.

Each is built from operations that IEEE 754 rounds exactly, so every machine gives the same bits.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from spcli.data.elementary import atan2


@dataclass(frozen=True)
class Function:
    compute: Callable[..., Any]
    arguments: int
    takes_more: bool = False


def remainder(value: Any, divisor: Any) -> Any:
    """Python's `%`. By a power of two, plain arithmetic gives the same bits much faster."""
    if np.ndim(value) and isinstance(divisor, int | float) and math.frexp(divisor)[0] == 0.5:
        with suppress(FloatingPointError), np.errstate(over="raise", under="raise"):
            multiple = value / divisor
            np.floor(multiple, out=multiple)
            multiple *= divisor
            return np.subtract(value, multiple, out=multiple)
    return value % divisor


def _truncate(value: Any) -> Any:
    return np.trunc(value) if np.ndim(value) or value != value else int(value)


def _sqrt(value: Any) -> Any:
    if np.ndim(value) == 0 and value < 0:
        raise ArithmeticError(f"{value} has no square root")
    return np.sqrt(value) if np.ndim(value) else math.sqrt(value)


def _choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    if np.ndim(condition):
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


# Which of 0.0 and -0.0 np.minimum returns depends on the processor. A NaN stays, as it does there.
def _minimum(*values: Any) -> Any:
    return reduce(lambda a, b: _choose((b < a) | (b != b), b, a), values)


def _maximum(*values: Any) -> Any:
    return reduce(lambda a, b: _choose((b > a) | (b != b), b, a), values)


FUNCTIONS = {
    "int": Function(_truncate, 1),
    "sqrt": Function(_sqrt, 1),
    "abs": Function(abs, 1),
    "atan2": Function(atan2, 2),
    "min": Function(_minimum, 2, takes_more=True),
    "max": Function(_maximum, 2, takes_more=True),
}
