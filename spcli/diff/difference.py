"""Measures of the difference between two tables of values whose rows line up."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spcli.data.precision import Precision
from spcli.data.tensor import Array

# End to end there is no bound, and a value may be off by this share of its tensor's largest.
END_TO_END = {
    Precision.FP32: 1e-4,
    Precision.TF32: 1e-2,
    Precision.FP16: 1e-2,
    Precision.BF16: 8e-2,
    Precision.INT8: 0.5,
}

# The tolerances of low precisions are wide, so the relative L2 error is limited too. A layer may
# pass its limit only if rounding its operands does.
ONE_LAYER = {Precision.TF32: 1e-2, Precision.FP16: 1e-2, Precision.BF16: 3e-2, Precision.INT8: 0.1}
INT8_NETWORK = 0.3

FP32_NOISE = 1e-6  # Below this relative error, no low precision is at work.

_OUTLIER = 16  # A row is an outlier if its error is this many times the 90th percentile.
_CLIPPED_ROW = 0.3  # The row error that int8's clipping may cause. A lost row has about 0.5.
_LOST = 0.9  # A channel's error over its spread. Zeros give 1, shuffled rows 1.4, a wrong sign 2.
_FEWEST_VALUES_TO_JUDGE = 32


@dataclass(frozen=True)
class Difference:
    expected: Array
    found: Array

    @cached_property
    def is_identical(self) -> bool:
        a, b = self.expected, self.found
        if a.dtype == b.dtype == np.float32 and np.array_equal(a.view("u4"), b.view("u4")):
            return True
        return not self.error.any() and bool(((np.signbit(a) == np.signbit(b)) | (a != a)).all())

    @cached_property
    def error(self) -> Array:
        """The absolute error. It is infinite where NaNs or infinities do not match."""
        with np.errstate(all="ignore"):
            error: Array = np.abs(np.subtract(self.expected, self.found, dtype=np.float64))
            if (odd := ~np.isfinite(error)).any():
                # float64 holds what float32 can only call infinite.
                a, b = (side[odd].astype(np.float32) for side in (self.expected, self.found))
                error[odd] = np.where((a == b) | ((a != a) & (b != b)), 0, np.inf)
        return error

    @cached_property
    def finite_error(self) -> Array:
        return finite_part(self.error)

    @cached_property
    def max_abs(self) -> float:
        """Over the values that are finite on both sides, as are the measures below."""
        return float(self.finite_error.max(initial=0))

    @cached_property
    def l2(self) -> float:
        return norm(self.finite_error)

    @property
    def relative_l2(self) -> float:
        if self.l2 == 0:
            return 0.0
        return self.l2 / (norm(finite_part(self.expected)) or norm(finite_part(self.found)))

    @cached_property
    def largest(self) -> float:
        """The lesser of the two sides' largest magnitudes, so that a wild value hides nothing."""
        sides = (finite_part(side) for side in (self.expected, self.found))
        return min(max(float(s.max(initial=0)), -float(s.min(initial=0))) for s in sides)

    def sample(self, most_rows: int = 4096) -> tuple[Array, Array]:
        """Evenly spaced rows of both sides in float64, with zeros for NaN and infinity."""
        step = 1 + len(self.expected) // most_rows
        a, b = (finite_part(s[::step]).astype(np.float64) for s in (self.expected, self.found))
        return a, b

    def end_to_end_tolerance(self, precision: Precision) -> float:
        return END_TO_END[precision] * self.largest + 2.0**-126

    def within(self, tolerance: Array | float) -> bool:
        return bool((self.error <= tolerance).all())

    def has_outliers(self, precision: Precision = Precision.FP32) -> bool:
        """Whether a row's error stands out, as from a lost update. Rounding affects all alike."""
        sizes = _row_norms(finite_part(self.expected))
        if (live := sizes > 0).sum() < 2:
            return False
        errors = _row_norms(self.finite_error) / (sizes + np.sqrt(np.mean(sizes[live] ** 2)))
        usual = max(np.quantile(errors[live], 0.9, method="lower"), precision.unit)
        clipped = _CLIPPED_ROW if precision is Precision.INT8 else 0
        return bool(errors.max() > max(_OUTLIER * usual, clipped))

    def lost_channels(self, precision: Precision) -> list[int]:
        """The channels whose error varies as much as their values do, so that no signal is left.

        A tolerance that follows the largest value cannot see these beside a larger channel, a
        large mean or a few huge rows.
        """
        a, b = self.sample()
        if len(a) < _FEWEST_VALUES_TO_JUDGE:
            return []
        peaks = np.minimum(np.abs(a), np.abs(b)).max(axis=1, initial=0)
        ordinary = peaks <= np.quantile(peaks, 0.99, method="lower")
        a, b = a[ordinary], b[ordinary]
        spread = np.maximum(a.std(axis=0), b.std(axis=0))
        size = np.abs(a).mean(axis=0)
        # Rounding may erase a spread of a few units: of the range in int8, and else of the
        # channel's own size or, where its terms cancel, of a typical channel's.
        typical = self.largest if precision is Precision.INT8 else np.median(size)
        erasable = max(4 * precision.unit, 10 * FP32_NOISE) * np.maximum(size, typical)
        is_active = ((a != 0) | (b != 0)).mean(axis=0) >= 0.25  # A ReLU may leave few values.
        is_lost = (b - a).std(axis=0) > _LOST * spread
        lost: list[int] = np.flatnonzero(is_lost & is_active & (spread > erasable + 1e-37)).tolist()
        return lost

    def is_noise(self) -> bool:
        """Whether the error is spread like rounding: over all rows and channels, unpatterned."""
        if self.error.size < _FEWEST_VALUES_TO_JUDGE or np.isinf(self.error).any():
            return False
        a, b = self.sample()
        live = (a != 0) & (b != 0)  # A ReLU's zeros have no error.
        if self.has_outliers() or not live.any():
            return False
        error, counts = (b - a) * live, np.maximum(live.sum(axis=0), 1)
        per_channel = np.sqrt((error**2).sum(axis=0) / counts)
        per_channel /= np.sqrt((a**2 * live).sum(axis=0) / counts) + norm(a) / np.sqrt(live.sum())
        if per_channel.max() > _OUTLIER * np.median(per_channel[live.any(axis=0)]):
            return False
        if len(a) < 8:  # Too few rows for a line through each channel, so one serves all.
            a, error, live = (values.reshape(-1, 1) for values in (a, error, live))
            counts = live.sum(axis=0)
        # A wrong eps or bias gives an error that is linear in the value.
        a, rest = ((v - (v * live).sum(axis=0) / counts) * live for v in (a, error))
        rest -= a * (a * rest).sum(axis=0) / np.maximum((a * a).sum(axis=0), 1e-300)
        return norm(rest) > 0.1 * norm(error)


def finite_part(values: Array) -> Array:
    finite = np.isfinite(values)
    return values if finite.all() else np.where(finite, values, 0)


def dot(a: Array, b: Array) -> float:
    return float(np.einsum("ij,ij->", a, b, dtype=np.float64))


def norm(values: Array) -> float:
    return float(np.sqrt(dot(values, values)))


def _row_norms(values: Array) -> Array:
    norms: Array = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))
    return norms
