"""Faults that the two tensors show by themselves, so that `compare` finds them too."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from spcli.data.precision import Precision
from spcli.data.tensor import Array
from spcli.diff.causes.evidence import Evidence, Hypothesis
from spcli.diff.difference import dot, finite_part, norm
from spcli.errors import listing

_MOST_CHANNELS_MATCHED = 4096
_SAMPLED_ROWS = 512
_FEWEST_VALUES = 3  # A fitted number must explain at least this many distinct values.
_FARTHEST_RANK = 2048  # How far noise may move a row among the rows sorted by one number.


def value_faults(evidence: Evidence) -> Iterator[Hypothesis]:
    for fault in (zero_rows, clipped, scale, channel_faults, misaligned_rows):
        yield from fault(evidence)


def zero_rows(evidence: Evidence) -> Iterator[Hypothesis]:
    is_zero = np.count_nonzero(evidence.found, axis=1) == 0
    lost = is_zero & evidence.expected.any(axis=1)
    if not lost.any() or is_zero.all():
        return
    # A ReLU that one side lacks also leaves rows of zeros, where all values are negative.
    if (evidence.found >= 0).all() and (evidence.expected[lost] <= 0).all():
        return
    at_end = " They are the last by coordinate." if is_zero[lost.argmax() :].all() else ""
    fix = (
        f"{evidence.side} has zeros in {lost.sum():,} of {len(lost):,} rows.{at_end} Look for rows "
        "that are never written, as under a launch or a buffer that is too small."
    )
    found = np.where(lost[:, None], evidence.expected, evidence.found)
    yield Hypothesis({"zero_rows": fix}, replace(evidence, found=found))


def clipped(evidence: Evidence) -> Iterator[Hypothesis]:
    (a, b), limits = evidence.finite_values, {}
    low, high = float(b.min()), float(b.max())
    if not ((a > low) & (a < high)).any():  # Clipping would turn any values into these.
        return
    for word, limit, beyond in (("below", low, a < low), ("above", high, a > high)):
        cut = beyond & (evidence.difference.error > evidence.tolerance)
        # One extreme value that is merely wrong would pass for a limit, unless that is round.
        is_round = np.float32(limit) == np.float32(f"{limit:.2g}")
        if len(np.unique(a[cut])) >= (1 if is_round else _FEWEST_VALUES):
            limits[word] = limit
    if limits:
        ends = " and ".join(f"{word} at {limit:.6g}" for word, limit in limits.items())
        suspects = "a ReLU6, a clamp or a missing activation"
        fix = f"{evidence.side} is clipped {ends}: look for {suspects}."
        low, high = limits.get("below", -np.inf), limits.get("above", np.inf)
        expected = np.clip(evidence.expected, low, high)
        yield Hypothesis({"clipped": fix}, replace(evidence, expected=expected))


def scale(evidence: Evidence) -> Iterator[Hypothesis]:
    a, b = evidence.finite_values
    if len(np.unique(a[a != 0][:4096])) < _FEWEST_VALUES:
        return
    with np.errstate(all="ignore"):
        factor = float(np.divide(dot(a, b), dot(a, a)))
        found = evidence.found / np.float64(factor)
    if factor != 0 and np.isfinite(factor):
        fix = (
            f"{evidence.side}'s values are {factor:.6g} times the other's: look for a constant "
            "factor, such as a unit, a quantization scale or a dropout's."
        )
        slack = 4 * Precision.FP32.unit * np.abs(a)
        yield Hypothesis({"scale": fix}, replace(evidence, found=found, slack=slack))


def channel_faults(evidence: Evidence) -> Iterator[Hypothesis]:
    """The channels are permuted, off by constants, or both."""
    a, b = evidence.difference.sample(_SAMPLED_ROWS)
    causes = {}
    if (order := _channel_order(a, b)) is not None:
        evidence, b = replace(evidence, found=evidence.found[:, order]), b[:, order]
        fix = f"{evidence.side} has the channels at {listing(order, 8)}: reorder them there."
        causes = {"channel_order": fix}
        yield Hypothesis(causes, evidence)
    offset = np.median(b - a, axis=0)
    spread = np.median(np.abs(b - a - offset), axis=0)
    # Offsets make any two tensors alike whose rows vary little, so the variation must agree too.
    variation = np.median(np.abs(a - a.mean(axis=0)), axis=0)
    alike = spread.sum() <= max(0.1 * variation.sum(), 1e-6 * np.abs(offset).sum())
    if len(a) >= _FEWEST_VALUES and alike and np.abs(offset).max() > 10 * np.median(spread):
        fix = (
            f"{evidence.side}'s channels are off by constants of up to "
            f"{np.abs(offset).max():.3g}: look for a bias that is lost or added twice."
        )
        uncertainty = np.minimum(spread, 1e-5 * np.abs(a).max())
        slack = 4 * (Precision.FP32.unit * np.abs(offset) + uncertainty)
        corrected = replace(evidence, found=evidence.found - offset, slack=slack)
        yield Hypothesis(causes | {"channel_offset": fix}, corrected)


def _channel_order(a: Array, b: Array) -> Array | None:
    """For each channel of `a`, the one of `b` that is most like it, unless that is itself."""
    channels = a.shape[1]
    if channels > _MOST_CHANNELS_MATCHED:
        return None
    apart = np.abs(a.mean(axis=0)[:, None] - b.mean(axis=0))
    if len(a) > 2:  # Offsets then only break ties.
        a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    distance = (a * a).sum(axis=0)[:, None] + (b * b).sum(axis=0) - 2 * a.T @ b + 1e-9 * apart**2
    order = np.zeros(channels, np.intp)
    for channel in np.argsort(distance.min(axis=1), kind="stable"):
        row = distance[channel]
        order[channel] = channel if row[channel] <= row.min() else row.argmin()
        distance[:, order[channel]] = np.inf
    return None if (order == np.arange(channels)).all() else order


def misaligned_rows(evidence: Evidence) -> Iterator[Hypothesis]:
    """The feature rows are right, but in another order than their coordinates."""
    if (order := _row_order(evidence)) is not None:
        fix = (
            f"{evidence.side} has the right rows of values, but in another order than its "
            "coordinates: reorder its features and its coordinates together."
        )
        yield Hypothesis({"rows_misaligned": fix}, replace(evidence, found=evidence.found[order]))


def _row_order(evidence: Evidence) -> Array | None:
    """For each expected row a found row that equals it, if the two sides hold the same rows."""
    a, b = (finite_part(side).astype(np.float64) for side in (evidence.expected, evidence.found))
    direction = np.random.default_rng(0).standard_normal((a.shape[1], 1))
    keys_a, keys_b = a @ direction, b @ direction
    by_a, by_b = np.argsort(keys_a[:, 0]), np.argsort(keys_b[:, 0])
    if norm(keys_a[by_a] - keys_b[by_b]) > norm(keys_a - keys_b) / 10:
        return None
    a, b, every = a[by_a], b[by_b], np.arange(len(a))
    share = max(2e-5, 4 * evidence.precision.unit, 4 * evidence.stored_as.unit)
    if _partners(a, b, every[:: 1 + len(a) // 64], share) is None:  # A sample fails quickly.
        return None
    partners = _partners(a, b, every, share)
    if partners is None or _partners(b, a, np.setdiff1d(every, partners), share) is None:
        return None
    return np.asarray(by_b[partners][np.argsort(by_a)])


def _partners(a: Array, b: Array, rows: Array, share: float) -> Array | None:
    """For these rows of `a`, rows of `b` that differ by at most this share of their size.

    Both are sorted by one projection. Rounding swaps near neighbours in that order, so a row that
    does not equal the one of its own rank looks ever farther to both sides.
    """
    sizes = np.linalg.norm(a, axis=1)
    allowed = share * (sizes + sizes.mean())
    partners, waiting = np.empty(len(rows), np.intp), np.arange(len(rows))
    farthest = min(len(b), _FARTHEST_RANK)
    for shift in sorted(range(-farthest, farthest + 1), key=abs):
        pending = rows[waiting]
        partners[waiting] = np.clip(pending + shift, 0, len(b) - 1)
        gaps = np.linalg.norm(a[pending] - b[partners[waiting]], axis=1)
        waiting = waiting[gaps > allowed[pending]]
        if len(waiting) == 0:
            return partners
    return None
