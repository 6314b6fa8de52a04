"""The functions that expressions may call, on numbers or on float64 arrays.

Each is built from operations that IEEE 754 rounds exactly, so every machine gives the same bits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

_TAN_EIGHTH_OF_PI = math.sqrt(2) - 1
_ATAN_TERMS = 21  # Below tan(pi / 8), the next term is less than half of the last bit.


@dataclass(frozen=True)
class Function:
    compute: Callable[..., Any]
    arguments: int
    takes_more: bool = False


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


def _atan2(y: Any, x: Any) -> Any:
    """np.arctan2 calls the machine's own library, whose last bit varies. This sums the series."""
    y, x = np.asarray(y, np.float64), np.asarray(x, np.float64)
    rise, run = np.abs(y), np.abs(x)
    slope = np.minimum(rise, run) / np.maximum(rise, run)
    slope = np.where(rise == run, np.sign(rise), slope)  # Both may be zero, or infinite.
    is_large = slope > _TAN_EIGHTH_OF_PI
    slope = np.where(is_large, (slope - 1) / (slope + 1), slope)
    square, series = slope * slope, np.zeros_like(slope)
    for term in range(_ATAN_TERMS, 0, -1):
        series += (-1) ** term / (2 * term + 1)
        series *= square
    angle = slope + slope * series
    angle = np.where(is_large, math.pi / 4 + angle, angle)
    angle = np.where(rise > run, math.pi / 2 - angle, angle)
    angle = np.copysign(np.where(np.signbit(x), math.pi - angle, angle), y)
    return angle if angle.ndim else float(angle)


FUNCTIONS = {
    "int": Function(_truncate, 1),
    "sqrt": Function(_sqrt, 1),
    "abs": Function(abs, 1),
    "atan2": Function(_atan2, 2),
    "min": Function(_minimum, 2, takes_more=True),
    "max": Function(_maximum, 2, takes_more=True),
}
