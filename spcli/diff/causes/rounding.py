"""Errors that come from rounding to TF32, fp16, bf16 or int8."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from spcli.data.precision import Precision, round_to_int8
from spcli.data.tensor import Array, SparseTensor
from spcli.diff.causes.evidence import Evidence, Hypothesis
from spcli.diff.difference import FP32_NOISE, Difference, dot, finite_part, norm
from spcli.diff.replay import Replay, layer_groups
from spcli.diff.report import Causes
from spcli.diff.variants import place_of
from spcli.errors import option
from spcli.ops.layer import Node

_MOST_NOISE = 8 * Precision.BF16.unit  # The relative error above which even bf16 is no excuse.
_LOW_FLOATS = (Precision.TF32, Precision.FP16, Precision.BF16)
_TF32_ROUNDINGS = (Precision.TF32, Precision.TF32_AWAY, Precision.TF32_CUT)
_FIXES = {
    Precision.TF32: "turn it off there (in torch, allow_tf32 = False)",
    Precision.FP16: "run and save it in float32",
    Precision.BF16: "run and save it in float32",
    Precision.INT8: "run it in a floating-point type",
}
_MANY_VALUES = 1 << 16
_MOST_STEPS = 255
_FEWEST_STEPS = 16  # With fewer, the values are those of a smaller type.
_FEWEST_LEVELS = 12  # Fewer could be evenly spaced by chance.


def cause(kind: Precision, side: str) -> Causes:
    return {str(kind): f"{side} rounds to {kind}: {_advice(kind)}"}


def _advice(kind: Precision) -> str:
    return f"{_FIXES[kind]}, or declare it with {option('their_precision', str(kind))}."


def storage_type(values: Array) -> Precision:
    """The coarsest type that holds every one of the values exactly."""
    for kind in reversed(_LOW_FLOATS):
        if _holds(kind, values[:16]) and _holds(kind, values):
            return kind
    return Precision.FP32


def _holds(kind: Precision, values: Array) -> bool:
    return np.array_equal(kind.round(values), values, equal_nan=True)


def low_precision(evidence: Evidence) -> Precision | None:
    """The type whose rounding shrinks the error tenfold, and leaves no value standing out."""
    difference, stored_as = evidence.difference, evidence.stored_as
    if not FP32_NOISE < difference.relative_l2 < 0.5 or np.isinf(difference.error).any():
        return None
    found, best, least = finite_part(evidence.found), None, difference.l2 / 10
    for kind in sorted(_LOW_FLOATS, key=lambda kind: kind != stored_as):
        is_stored = stored_as != Precision.FP32 and _holds(kind, found)
        slack = kind.half_spacing(found) if is_stored else np.zeros(1)
        for rerun in _rounded_runs(evidence, kind, is_stored):
            if not is_stored and 100 * Difference(rerun, evidence.expected).l2 < difference.l2:
                break  # Another way of rounding would not cost so much more.
            excess = np.maximum(Difference(rerun, evidence.found).error - slack, 0)
            usual = Difference(rerun, evidence.expected).max_abs + slack.max()
            # TF32 and fp16 differ only in tiny values, so a later type must do clearly better.
            if norm(excess) < least and (excess <= evidence.tolerance + usual).all():
                best, least = kind, norm(excess) * 0.7
        if best == stored_as:
            break
    return best


def _rounded_runs(evidence: Evidence, kind: Precision, is_stored: bool) -> Iterator[Array]:
    replay = evidence.replay
    if is_stored:  # Perhaps only the result was rounded.
        yield evidence.expected
        if evidence.whole_run is not None:
            yield evidence.at_sites(evidence.whole_run)
        if replay is not None:  # Autocast keeps biases and norms in float32, and half() does not.
            halved = {key: kind.round(values) for key, values in replay.weights.items()}
            for variant in (replay, replay.with_weights(halved)):
                yield evidence.at_sites(variant.run_rounded(kind, stored=True))
    if replay is not None and replay.segment.weighted:
        for rounding in _TF32_ROUNDINGS if kind == Precision.TF32 else (kind,):
            yield evidence.at_sites(replay.run_rounded(rounding))


def remaining_precision(evidence: Evidence) -> Precision | None:
    """The undeclared type that accounts for all that a correction has left, if one does."""
    kind, rest = evidence.stored_as, evidence.difference
    fits_storage = kind != Precision.FP32 and rest.relative_l2 <= 8 * kind.unit
    if fits_storage and rest.is_noise() and replace(evidence, precision=kind).agrees:
        return kind
    return low_precision(evidence)


def resembles_rounding(evidence: Evidence) -> bool:
    """Whether the error is spread as rounding is, and no larger than bf16 would make it."""
    difference = evidence.difference
    if difference.relative_l2 > _MOST_NOISE or not difference.is_noise():
        return False
    if difference.lost_channels(Precision.BF16):
        return False
    if evidence.replay is None:
        return True
    if not evidence.replay.segment.weighted and evidence.stored_as == Precision.FP32:
        return False  # Only a matrix product rounds its operands and yet gives float32.
    in_bf16 = evidence.at_sites(evidence.replay.run_rounded(Precision.BF16, stored=True))
    return difference.l2 <= 3 * Difference(evidence.expected, Precision.BF16.round(in_bf16)).l2


def int8_results(evidence: Evidence) -> Iterator[Hypothesis]:
    """The values lie on a grid, and the expected ones round to them."""
    if evidence.precision is Precision.INT8 or (step := int8_step(evidence)) is None:
        return
    a, b = evidence.finite_values
    if np.abs(b).max() >= 126.5 * step.min():  # The end levels are in use, so it may saturate.
        axis = None if step.size == 1 else 0
        full = np.abs(b).max(axis=axis) >= 126.5 * step
        a = np.where(full, np.clip(a, b.min(axis=axis), b.max(axis=axis)), a)
    size = f"{step.max():.3g}" if step.size == 1 else f"up to {step.max():.3g}"
    seen = f"{evidence.side} is rounded to int8, in steps of {size}"
    causes = {"int8": f"{seen}: {_advice(Precision.INT8)}"}
    to_nearest = np.clip(b - a, -step / 2, step / 2)
    towards_zero = np.clip(b - a, -step * (a > 0), step * (a < 0))
    for move in (to_nearest, towards_zero):
        if (np.abs(move) > step / 4).any():  # Else the expected values are on the grid too.
            expected = np.where(np.isfinite(evidence.expected), a + move, evidence.expected)
            slack = np.maximum(1e-4 * step, evidence.stored_as.half_spacing(b))
            yield Hypothesis(causes, replace(evidence, expected=expected, slack=slack))


def int8_step(evidence: Evidence) -> Array | None:
    """The distance between the levels of `found`: one in all, or one for each channel."""
    found, stored_as = finite_part(evidence.found), evidence.stored_as
    if len(np.unique(found[:4096, (found[:4096] != 0).sum(axis=0).argmax()])) > _MOST_STEPS + 2:
        return None
    if (step := _even_step(_levels(found), stored_as)) is not None:
        return np.array([step])
    levels = [_levels(channel) for channel in found.T]
    steps = [_even_step(each, stored_as) for each in levels if len(each) >= _FEWEST_LEVELS]
    if not steps or None in steps or 2 * len(steps) < sum(len(each) > 0 for each in levels):
        return None
    widest = max(filter(None, steps))
    return np.array([_even_step(each, stored_as) or _least_gap(each, widest) for each in levels])


def _levels(values: Array) -> Array:
    """The distinct values but zero, which a later ReLU may put off the grid."""
    return np.unique(values[values != 0]).astype(np.float64)


def _least_gap(levels: Array, otherwise: float) -> float:
    return float(np.diff(levels).min()) if len(levels) > 1 else otherwise


def _even_step(levels: Array, stored_as: Precision) -> float | None:
    if not _FEWEST_LEVELS <= len(levels) <= _MOST_STEPS + 1:
        return None
    steps = (levels[-1] - levels[0]) / np.arange(len(levels) - 1, _MOST_STEPS + 1)
    counts = (levels - levels[0]) / steps[:, None]
    spacing = 2 * stored_as.half_spacing(levels)
    allowed = np.minimum(spacing.max() / steps + 1e-3, 0.15)
    fitting = np.flatnonzero(np.abs(counts - np.rint(counts)).max(axis=1) <= allowed)
    if len(fitting) == 0 or counts[fitting[0], -1] < _FEWEST_STEPS:
        return None
    # Between two powers of two, the values of bf16 are evenly spaced too.
    return float(steps[fitting[0]]) if steps[fitting[0]] > 1.5 * spacing.min() else None


def int8_operands(evidence: Evidence, replay: Replay) -> Iterator[Hypothesis]:
    """Weights, inputs or both are quantized, each with its largest magnitude as 127."""
    if evidence.precision is Precision.INT8 or evidence.difference.relative_l2 > 0.25:
        return
    weighted, is_large = replay.segment.weighted, evidence.found.size > _MANY_VALUES
    roundings = partial(round_to_int8, per_channel=True), round_to_int8

    def with_rounded_inputs(variant: Replay, group: list[Node]) -> SparseTensor:
        return variant.run_changing(lambda node, v: round_to_int8(v) if node in group else v)

    if is_large:  # Any layer's rounding is a part of that of all, which is quicker to rule out.
        a, b = evidence.finite_values
        runs = (with_rounded_inputs(replay.with_matrices(weighted, r), weighted) for r in roundings)
        changes = (finite_part(evidence.at_sites(run) - a) for run in runs)
        if not any(dot(change, b - a) > 0.05 * norm(change) * norm(b - a) for change in changes):
            return
    for group in layer_groups(weighted, 4 if is_large else 16):
        variants = [replay, *(replay.with_matrices(group, rounding) for rounding in roundings)]
        place = place_of([node.name for node in group])
        causes = {"int8": f"{evidence.side} multiplies in int8 {place}: {_advice(Precision.INT8)}"}
        results = [variant.run() for variant in variants[1:]]
        for result in (*results, *(with_rounded_inputs(variant, group) for variant in variants)):
            corrected = replace(evidence, expected=evidence.at_sites(result), whole_run=None)
            yield Hypothesis(causes, corrected)
            yield from (Hypothesis(causes, both.corrected) for both in int8_results(corrected))
