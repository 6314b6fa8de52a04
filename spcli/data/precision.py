"""The types that a layer may multiply in. The floating-point ones are roundings of float32."""

from enum import Enum

import numpy as np

from spcli.data.tensor import Array
from spcli.errors import SpcliError, suggest


class Precision(str, Enum):
    """From the finest to the coarsest. Ties round to even, unless the name says otherwise."""

    FP32 = "fp32"
    TF32 = "tf32"
    TF32_AWAY = "tf32-away"  # Tensor cores also reach TF32 in these two ways.
    TF32_CUT = "tf32-cut"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"

    def __str__(self) -> str:
        return self.value

    @property
    def unit(self) -> float:
        """The largest relative error of rounding to nearest. For int8, it is of the range."""
        units = {Precision.FP32: 2.0**-24, Precision.BF16: 2.0**-8, Precision.INT8: 0.5 / 127}
        return units.get(self, 2.0**-11)

    @property
    def is_reproducible(self) -> bool:
        """Whether every device gives the same bits."""
        return self in (Precision.FP32, Precision.INT8)

    @property
    def smallest_normal(self) -> float:
        return 2.0**-14 if self is Precision.FP16 else 2.0**-126

    def round(self, values: Array) -> Array:
        """The values rounded to this type, as float32. int8's range is their largest magnitude."""
        if self is Precision.INT8:
            return round_to_int8(values)
        with np.errstate(over="ignore", invalid="ignore"):
            single = np.ascontiguousarray(values, np.float32)
            if self is Precision.FP32:
                return single
            if self is Precision.FP16:
                return single.astype(np.float16).astype(np.float32)
        return self._drop_bits(single, 16 if self is Precision.BF16 else 13)

    def _drop_bits(self, single: Array, dropped: int) -> Array:
        """bf16 and TF32 have float32's exponent. ml_dtypes would take half a second to import."""
        bits = single.view(np.uint32)
        if self is not Precision.TF32_CUT:
            bits = bits + (1 << (dropped - 1))
        if self in (Precision.TF32, Precision.BF16):
            bits = bits - (~single.view(np.uint32) >> dropped & 1)
        return np.where(np.isnan(single), single, (bits >> dropped << dropped).view(np.float32))

    def holds(self, values: Array) -> bool:
        """Whether none of these finite values overflows."""
        return bool(np.isfinite(self.round(np.array([values.min(), values.max()]))).all())

    def half_spacing(self, values: Array) -> Array:
        """How far a number can have moved in being rounded to each of these values."""
        exponents = np.frexp(np.maximum(np.abs(values), self.smallest_normal))[1]
        spacing: Array = np.ldexp(self.unit, exponents - 1)
        return spacing


def round_to_int8(values: Array, per_channel: bool = False) -> Array:
    """Round with the largest magnitude as 127: that of all the values, or of each channel."""
    axes = tuple(range(1 if per_channel else 0, values.ndim))
    largest = np.abs(values).max(axis=axes, keepdims=True, initial=0, where=np.isfinite(values))
    step = np.where(largest > 0, largest / np.float32(127), np.float32(1))
    return np.asarray(np.rint(values / step) * step, np.float32)


DEVICE_PRECISIONS = (Precision.FP32, Precision.FP16, Precision.BF16, Precision.INT8)
NAMED_PRECISIONS = (Precision.FP32, Precision.TF32, Precision.FP16, Precision.BF16, Precision.INT8)


def device_precision(name: str) -> Precision:
    if name not in DEVICE_PRECISIONS:
        raise SpcliError(
            f"there is no precision '{name}'", suggest(name, DEVICE_PRECISIONS, "precisions")
        )
    return Precision(name)


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=list(Precision).index, default=Precision.FP32)
