"""exp, sine, cosine and arctangent of float64 arrays, with the same bits on every machine.

NumPy's versions depend on the processor and the system's library in their last bit. The ones here
sum series, using only operations that IEEE 754 rounds exactly.
"""

import math
from typing import Any

import numpy as np

from spcli.data.tensor import Array

# Each constant is split so that a whole multiple of its first part is exact.
_LN2 = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
_HALF_PI = float.fromhex("0x1.921fb544p+0"), float.fromhex("0x1.0b4611a626331p-34")
_EXP_LIMIT = 800.0  # Beyond it, the result is zero or infinite.
_TAN_EIGHTH_OF_PI = math.sqrt(2) - 1

_EXP_SERIES = [1 / math.factorial(n) for n in range(15)]
_SIN_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10)]
_COS_SERIES = [(-1) ** n / math.factorial(2 * n) for n in range(10)]
_ATAN_SERIES = [0.0, *((-1) ** n / (2 * n + 1) for n in range(1, 22))]


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    total = np.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def exp(x: Array) -> Array:
    x = np.clip(np.asarray(x, np.float64), -_EXP_LIMIT, _EXP_LIMIT)
    twos = np.rint(np.nan_to_num(x) / _LN2[0])
    rest = x - twos * _LN2[0] - twos * _LN2[1]
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(_polynomial(rest, _EXP_SERIES), twos.astype(np.int32)))


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + exp(-x)))


def sin_cos(angle: Array) -> tuple[Array, Array]:
    angle = np.asarray(angle, np.float64)
    angle = np.fmod(angle, 2**18 * math.tau)  # To keep the count of quarter turns small.
    quarters = np.rint(angle / _HALF_PI[0])
    rest = angle - quarters * _HALF_PI[0] - quarters * _HALF_PI[1]
    sin, cos = rest * _polynomial(rest * rest, _SIN_SERIES), _polynomial(rest * rest, _COS_SERIES)
    is_odd, sign = quarters % 2 == 1, np.where(quarters % 4 >= 2, -1.0, 1.0)
    return sign * np.where(is_odd, cos, sin), sign * np.where(is_odd, -sin, cos)


def atan2(y: Any, x: Any) -> Any:
    y, x = np.asarray(y, np.float64), np.asarray(x, np.float64)
    rise, run = np.abs(y), np.abs(x)
    with np.errstate(invalid="ignore"):
        slope = np.minimum(rise, run) / np.maximum(rise, run)
    slope = np.where(rise == run, np.sign(rise), slope)  # Both may be zero, or infinite.
    is_large = slope > _TAN_EIGHTH_OF_PI
    slope = np.where(is_large, (slope - 1) / (slope + 1), slope)
    angle = slope + slope * _polynomial(slope * slope, _ATAN_SERIES)
    angle = np.where(is_large, math.pi / 4 + angle, angle)
    angle = np.where(rise > run, math.pi / 2 - angle, angle)
    angle = np.copysign(np.where(np.signbit(x), math.pi - angle, angle), y)
    return angle if angle.ndim else float(angle)
