"""The floating-point types that other libraries compute in, as roundings of float32."""

import numpy as np

from spcli.tensor import Array

# The largest relative error of rounding to nearest.
UNIT = {"fp32": 2.0**-24, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8}
FP16_SMALLEST_NORMAL = 2.0**-14

_DROPPED_BITS = {"tf32": 13, "bf16": 16}


def round_to(values: Array, precision: str) -> Array:
    """Ties go to even. Tensor cores reach TF32 in two more ways: `tf32-away` and `tf32-cut`."""
    kind, _, manner = precision.partition("-")
    with np.errstate(over="ignore"):
        single = np.ascontiguousarray(values, np.float32)
        if kind in ("fp32", "fp16"):
            return single if kind == "fp32" else single.astype(np.float16).astype(np.float32)
    bits, dropped = single.view(np.uint32), _DROPPED_BITS[kind]
    if manner != "cut":
        bits = bits + (1 << (dropped - 1)) - (0 if manner == "away" else ~(bits >> dropped) & 1)
    return np.where(np.isnan(single), single, (bits >> dropped << dropped).view(np.float32))


def half_spacing(values: Array, precision: str) -> Array:
    """How far a number can have moved in being rounded to each of these values."""
    floor = FP16_SMALLEST_NORMAL if precision == "fp16" else 2.0**-126
    spacing: Array = np.ldexp(UNIT[precision], np.frexp(np.maximum(np.abs(values), floor))[1] - 1)
    return spacing


def coarsest(*precisions: str) -> str:
    return max(precisions, key=["fp32", "tf32", "fp16", "bf16"].index)
