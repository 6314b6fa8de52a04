"""Errors that come from TF32, fp16 or bf16."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from spcli.data.precision import Precision
from spcli.data.tensor import Array
from spcli.diff.causes.evidence import Evidence
from spcli.diff.difference import FP32_NOISE, Difference, finite_part, norm
from spcli.diff.findings import Causes
from spcli.errors import option

_MOST_NOISE = 8 * Precision.BF16.unit  # The relative error above which even bf16 is no excuse.
_TF32_ROUNDINGS = (Precision.TF32, Precision.TF32_AWAY, Precision.TF32_CUT)
_FIXES = {
    Precision.TF32: "turn it off there (in torch, allow_tf32 = False)",
    Precision.FP16: "run and save it in float32",
    Precision.BF16: "run and save it in float32",
}


def cause(kind: Precision, side: str) -> Causes:
    declaration = option("their_precision", str(kind))
    return {
        str(kind): f"{side} rounds to {kind}: {_FIXES[kind]}, or declare it with {declaration}."
    }


def storage_type(values: Array) -> Precision:
    """The coarsest type that holds every one of the values exactly."""
    for kind in (Precision.BF16, Precision.FP16, Precision.TF32):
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
    for kind in sorted(_FIXES, key=lambda kind: kind != stored_as):
        is_stored = stored_as != Precision.FP32 and _holds(kind, found)
        slack = kind.half_spacing(found) if is_stored else np.zeros(1)
        for rerun in _rounded_runs(evidence, kind, is_stored):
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
    if evidence.replay is None:
        return True
    if not evidence.replay.segment.weighted and evidence.stored_as == Precision.FP32:
        return False  # Only a matrix product rounds its operands and yet gives float32.
    in_bf16 = evidence.at_sites(evidence.replay.run_rounded(Precision.BF16, stored=True))
    return difference.l2 <= 3 * Difference(evidence.expected, Precision.BF16.round(in_bf16)).l2
