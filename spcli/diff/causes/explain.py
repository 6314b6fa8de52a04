"""The verdict on two sides' values. A cause is named only if correcting for it works."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from spcli.data.precision import Precision
from spcli.diff.causes import layers, rounding, values, weights
from spcli.diff.causes.evidence import Evidence, Hypothesis
from spcli.diff.difference import FP32_NOISE, Difference
from spcli.diff.report import Causes
from spcli.errors import listing

# Inside the bound, only an error this large and this varied is searched for a fault.
_LEAST_HIDDEN_ERROR = 1e-5
_FEWEST_DISTINCT_VALUES = 64


@dataclass(frozen=True)
class Explanation:
    verdict: str
    causes: Causes = field(default_factory=dict)
    is_complete: bool = True  # Whether the causes account for all of the difference.
    observations: tuple[str, ...] = ()  # What was seen of the rest.


def explain_values(evidence: Evidence) -> Explanation:
    difference = evidence.difference
    if difference.is_identical:
        return Explanation("identical")
    if evidence.agrees and difference.relative_l2 <= FP32_NOISE:
        return Explanation("rounding")
    # Without a replay, nothing says which of the two sides is right.
    suspects = [evidence] if evidence.replay else [evidence, evidence.swapped()]
    suspects = [replace(s, stored_as=rounding.storage_type(s.found)) for s in suspects]

    if not (evidence.agrees and evidence.precision != Precision.FP32):
        for suspect in suspects:
            if (kind := rounding.low_precision(suspect)) is not None:
                return Explanation("precision", rounding.cause(kind, suspect.side))
    if evidence.agrees:
        causes = _first_confirmed(suspects, within_tolerance=True)
        return Explanation("mismatch", causes) if causes else Explanation("rounding")
    return _explain_mismatch(suspects)


def _explain_mismatch(suspects: list[Evidence]) -> Explanation:
    evidence, causes = suspects[0], {}
    if (odd := np.isinf(evidence.difference.error)).any():
        causes["non_finite"] = (
            f"{odd.sum():,} values are NaN or infinite on one side only: look for an overflow, "
            "a variance of zero or memory that is never written."
        )
        if replace(evidence, found=np.where(odd, evidence.expected, evidence.found)).agrees:
            return Explanation("mismatch", causes)
    if confirmed := _first_confirmed(suspects, within_tolerance=False):
        return Explanation("mismatch", causes | confirmed)
    for suspect in suspects:
        if suspect.precision is not Precision.INT8 and rounding.int8_step(suspect) is not None:
            seen = f"{suspect.side}'s values have at most 256 evenly spaced levels, as int8 has."
            return Explanation("mismatch", causes, False, (seen,))
    if evidence.lost_channels and evidence.difference.within(evidence.tolerance):
        seen = f"No signal is left in these channels: {listing(evidence.lost_channels, 8)}."
        return Explanation("mismatch", causes, False, (seen,))
    verdict = "precision" if rounding.resembles_rounding(evidence) else "mismatch"
    return Explanation(verdict, causes, is_complete=False)


def _first_confirmed(suspects: list[Evidence], within_tolerance: bool) -> Causes:
    for suspect in suspects:
        for hypothesis in (_small_faults if within_tolerance else _all_faults)(suspect):
            if causes := _confirmed(hypothesis, suspect.difference):
                return causes
    return {}


def _all_faults(evidence: Evidence) -> Iterator[Hypothesis]:
    """Every known fault, the likeliest first, since several may fit a small tensor."""
    yield from layers.norm_faults(evidence)
    yield from rounding.int8_results(evidence)
    yield from values.value_faults(evidence)
    for causes, changed in weights.misread_weights(evidence):
        yield Hypothesis(causes, changed)
        for more, corrected in values.channel_faults(changed):
            yield Hypothesis(causes | more, corrected)
    yield from layers.batch_leak(evidence)
    yield from weights.missing_offsets(evidence)
    yield from rounding.int8_operands(evidence)
    yield from layers.scaled_layers(evidence)
    yield from layers.clipped_layers(evidence)


def _small_faults(evidence: Evidence) -> Iterator[Hypothesis]:
    """The faults that can hide inside the tolerance of a long sum or of a low precision."""
    yield from rounding.int8_results(evidence)
    usual_error = max(_LEAST_HIDDEN_ERROR, 4 * evidence.precision.unit)
    if evidence.is_one_chain and evidence.difference.relative_l2 > usual_error:
        # Equal sums round alike, which would look like a constant factor.
        sample = evidence.expected[:: 1 + len(evidence.expected) // 1024]
        if len(np.unique(sample)) >= _FEWEST_DISTINCT_VALUES:
            yield from layers.norm_faults(evidence)
            yield from values.scale(evidence)


def _confirmed(hypothesis: Hypothesis, before: Difference) -> Causes:
    """The causes, if correcting for them removes the difference. Else none."""
    causes, evidence = hypothesis
    if not (finite := np.isfinite(evidence.found)).all():  # `non_finite` covers these.
        evidence = replace(evidence, found=np.where(finite, evidence.found, evidence.expected))
    rest = evidence.difference
    # A correction that only nudges an error under the tolerance has not explained it.
    shrunk = rest.l2 <= before.l2 / 10
    only_rounding = rest.relative_l2 <= max(FP32_NOISE, 4 * evidence.precision.unit)
    if (shrunk or (only_rounding and rest.max_abs <= before.max_abs / 4)) and evidence.agrees:
        return causes
    if shrunk and (kind := rounding.remaining_precision(evidence)) is not None:
        return causes | rounding.cause(kind, evidence.side)
    return {}
