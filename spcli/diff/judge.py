"""The verdict on one tensor: first its sites, then its values, and the causes of a difference."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from spcli.data.precision import Precision
from spcli.data.rows import Rows, common_rows
from spcli.data.tensor import Array, SparseTensor
from spcli.diff.align import Aligned, align, align_both
from spcli.diff.causes import batches, neighbours, rounding, values, weights
from spcli.diff.causes.evidence import Evidence, Hypothesis, screened
from spcli.diff.difference import FP32_NOISE, Difference
from spcli.diff.layout import Layout
from spcli.diff.replay import Replay, Segment, replay_backend
from spcli.diff.report import Causes, Finding, Places, WorstSite
from spcli.diff.trials import OutOfWork
from spcli.engine.binding import Graph
from spcli.errors import SpcliError, listing
from spcli.ops.layer import Node
from spcli.progress import progress

_WORST_SITES = 5
_FEW_ROWS = 8  # So few may be equal by design.
# Inside the bound, only an error this large and this varied is searched for a fault.
_LEAST_HIDDEN_ERROR = 1e-5
_FEWEST_DISTINCT_VALUES = 64


@dataclass(frozen=True)
class Explanation:
    """The verdict on the values at the shared sites."""

    verdict: str
    causes: Causes = field(default_factory=dict)
    is_complete: bool = True  # Whether the causes account for all of the difference.
    observations: tuple[str, ...] = ()  # What was seen of the rest.
    layers: Sequence[str] = ()
    overrides: Sequence[str] = ()


def judge(
    name: str,
    sides: Aligned,
    precision: Precision = Precision.FP32,
    replay: Replay | None = None,
    whole_run: Rows | None = None,
) -> Finding:
    """Compare two aligned tensors, and look for the causes of any difference.

    Args:
        name: The tensor's name in the report.
        sides: The one that is farther from `replay` is blamed for a difference.
        precision: The coarsest that either side is declared to compute in.
        replay: The layers that gave the tensor. Without it there is no error bound.
        whole_run: The tensor as computed from the network's input.
    """
    a, b = sides.a, sides.b
    finding = Finding(name, sites_a=len(a), sites_b=len(sides.saved_b), fixes=dict(sides.causes))
    in_a, in_b = common_rows(a, b)
    coords = a.coords[in_a]
    only_a, only_b = np.delete(a.coords, in_a, axis=0), np.delete(b.coords, in_b, axis=0)
    explanation, ratios = Explanation("mismatch"), np.zeros(len(coords))
    _count_sites(finding, sides, only_a, only_b)

    by_config = (
        _explain_by_config(sides, precision, replay) if replay and replay.is_forward else None
    )

    if a.channels != b.channels:
        finding.remarks.append(f"The sides have {a.channels} and {b.channels} channels.")
    elif len(coords):
        evidence = Evidence(coords, a.values[in_a], b.values[in_b], precision, replay, whole_run)
        ratios = _measure(finding, evidence)
        if by_config is None:
            explanation = _explain_values(_oriented(evidence))
        finding.fixes |= explanation.causes
    else:
        explanation, finding.max_abs, finding.relative_l2 = Explanation("identical"), 0.0, 0.0

    finding.places = Places(coords, ratios, only_a, only_b)
    finding.layers = list((by_config or explanation).layers)
    finding.reproduce = list((by_config or explanation).overrides)
    if by_config is not None:
        finding.fixes, finding.remarks = by_config.causes, []
        return finding
    if "rows_misaligned" in finding.fixes or not explanation.is_complete:
        finding.fixes.pop("row_order", None)  # It is harmless only where the values agree.
    _explain_sites(finding, finding.places, explanation)
    if not explanation.is_complete:
        finding.remarks += [_unexplained(finding, explanation, ratios), *explanation.observations]
    sites_agree = not (len(only_a) or len(only_b) or sides.causes.keys() - {"row_order"})
    finding.verdict = explanation.verdict if sites_agree else "mismatch"
    return finding


def _count_sites(finding: Finding, sides: Aligned, only_a: Array, only_b: Array) -> None:
    finding.only_a, finding.only_b = len(only_a), len(only_b)
    if sides.causes.keys() - {"row_order", "duplicate_sites"}:
        finding.only_a = int((sides.saved_b.find(sides.a.coords) < 0).sum())
        finding.only_b = int((sides.a.find(sides.saved_b.coords) < 0).sum())
    for side, sites in (("a", only_a), ("b", only_b)):
        finding.worst_sites += [
            WorstSite(site=site, channel=None, a=None, b=None, tolerance=None, only=side)
            for site in sites[:2].tolist()
        ]


def _measure(finding: Finding, evidence: Evidence) -> Array:
    """Fill in the finding's figures, and return each row's worst error over its tolerance."""
    difference, expected = evidence.difference, evidence.expected
    finding.bounded = evidence.is_bounded
    finding.has_finite_values = any(np.isfinite(v).any() for v in (expected[:1], expected))
    if difference.is_identical:
        finding.max_abs = finding.relative_l2 = finding.error_over_bound = 0.0
        return np.zeros(len(evidence.coords))
    ratios = difference.error / evidence.tolerance
    by_row: Array = ratios.max(axis=1)
    finding.max_abs, finding.relative_l2 = difference.max_abs, difference.relative_l2
    finding.error_over_bound = float(by_row.max())
    tolerance = np.broadcast_to(evidence.tolerance, ratios.shape)
    for row in np.argsort(-by_row, kind="stable")[:_WORST_SITES]:
        at = row, int(ratios[row].argmax())
        if ratios[at] > (1 if finding.error_over_bound > 1 else 0):
            a, b, allowed = (float(v[at]) for v in (evidence.expected, evidence.found, tolerance))
            site = evidence.coords[row].tolist()
            finding.worst_sites.append(
                WorstSite(site=site, channel=at[1], a=a, b=b, tolerance=allowed, only=None)
            )
    return by_row


def _oriented(evidence: Evidence) -> Evidence:
    """The side that is farther from the replay is the one under suspicion.

    Else any edit that changes nothing would explain the error of side A's own low precision.
    """
    difference = evidence.difference
    if evidence.replay is None or difference.is_identical:
        return evidence
    if difference.relative_l2 <= FP32_NOISE and evidence.agrees:
        return evidence
    sides = evidence.expected, evidence.found
    a, b = (Difference(evidence.exact, side).error.sum() for side in sides)
    return evidence.swapped() if a > b else evidence


def _explain_sites(finding: Finding, places: Places, explanation: Explanation) -> None:
    common, only_a, only_b = len(places.common), len(places.only_a), len(places.only_b)
    if not only_a and not only_b:
        return
    is_subset = not (only_a and only_b)
    if is_subset or (explanation.is_complete and common >= only_a + only_b):
        finding.fixes["missing_sites"] = (
            f"{only_a + only_b:,} sites are on one side only: compare the ranges, voxel caps, "
            "shapes and paddings."
        )
    else:
        finding.remarks.append("The sites differ, and no usual layout makes them agree.")


def _unexplained(finding: Finding, explanation: Explanation, ratios: Array) -> str:
    the = "Beyond that, the" if finding.fixes else "The"
    if explanation.verdict == "precision":
        return f"{the} error is spread as rounding is, but no type's rounding was found to give it."
    if (beyond := int((ratios > 1).sum())) == 0:
        return f"{the} error is within the tolerance at each site, but is not rounding."
    sites = f"{beyond:,} of {len(ratios):,} sites"
    return f"{the} values differ at {sites}, for none of the known causes."


def _explain_values(evidence: Evidence) -> Explanation:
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
        return _first_confirmed(suspects, within_tolerance=True) or Explanation("rounding")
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
        return replace(confirmed, causes=causes | confirmed.causes)
    for suspect in suspects:
        if suspect.precision is not Precision.INT8 and rounding.int8_step(suspect) is not None:
            seen = f"{suspect.side}'s values have at most 256 evenly spaced levels, as int8 has."
            return Explanation("mismatch", causes, False, (seen,))
    if evidence.lost_channels and evidence.difference.within(evidence.tolerance):
        seen = f"No signal is left in these channels: {listing(evidence.lost_channels, 8)}."
        return Explanation("mismatch", causes, False, (seen,))
    verdict = "precision" if rounding.resembles_rounding(evidence) else "mismatch"
    return Explanation(verdict, causes, is_complete=False)


def _first_confirmed(suspects: list[Evidence], within_tolerance: bool) -> Explanation | None:
    for suspect in suspects:
        methods = (_small_faults if within_tolerance else _all_faults)(suspect)
        with progress("causes", len(methods)) as advance:
            for method in methods:
                with suppress(OutOfWork):
                    for hypothesis in method():
                        if causes := _confirmed(hypothesis, suspect):
                            return Explanation("mismatch", causes, True, (), *hypothesis[2:])
                advance()
    return None


_Method = Callable[[], Iterable[Hypothesis]]


def _all_faults(evidence: Evidence) -> list[_Method]:
    """The ways to find a fault, the simplest first, since several may fit a small tensor."""
    replay, side, found = evidence.replay, evidence.side, evidence.found
    in_int8, in_values = (
        partial(f, evidence) for f in (rounding.int8_results, values.value_faults)
    )
    # Values that do not vary, such as zeros, could come from a fault in any layer.
    if replay is None or (len(found) > _FEW_ROWS and (found == found[0]).all()):
        return [in_int8, in_values]
    in_weights: list[_Method] = [
        lambda: screened(evidence, neighbours.misread_weights(replay, side)),
        lambda: neighbours.misread_weights_and_channels(evidence, replay),
        lambda: screened(evidence, weights.fitted(evidence, replay)),
        lambda: screened(evidence, neighbours.misread_weights(replay, side, usual=False)),
    ]
    if not replay.is_forward:
        return [in_int8, in_values, *in_weights]
    return [
        in_int8,
        partial(neighbours.config_faults, evidence, replay),
        in_values,
        lambda: screened(evidence, batches.norms_in_training(replay, side)),
        lambda: batches.batch_leak(evidence, replay),
        *in_weights,
        lambda: screened(evidence, weights.solved(evidence, replay)),
        lambda: rounding.int8_operands(evidence, replay),
    ]


def _small_faults(evidence: Evidence) -> list[_Method]:
    """The faults that can hide inside the tolerance of a long sum or of a low precision."""
    methods: list[_Method] = [partial(rounding.int8_results, evidence)]
    if evidence.is_one_chain and _stands_out_from_rounding(evidence):
        if (replay := evidence.replay) and replay.is_forward:
            methods.append(partial(neighbours.config_faults, evidence, replay))
        methods.append(partial(values.scale, evidence))
    return methods


def _stands_out_from_rounding(evidence: Evidence) -> bool:
    """Rounding can imitate any edit that is no larger than itself, as it flattens a small slope."""
    error, precision = evidence.difference.relative_l2, evidence.precision
    if error <= max(_LEAST_HIDDEN_ERROR, 4 * precision.unit):
        return False
    # Equal sums round alike, which would look like a constant factor.
    sample = evidence.expected[:: 1 + len(evidence.expected) // 1024]
    if len(np.unique(sample)) < _FEWEST_DISTINCT_VALUES:
        return False
    if precision is Precision.FP32:
        return True
    return error > 2 * Difference(evidence.exact, precision.round(evidence.rounded)).relative_l2


def _confirmed(hypothesis: Hypothesis, suspect: Evidence) -> Causes:
    """The causes, if correcting for them removes the difference. Else none."""
    causes, evidence, before = hypothesis.causes, hypothesis.corrected, suspect.difference
    if "clipped" in causes and suspect.precision is Precision.INT8 and suspect.agrees:
        return {}  # int8 itself clips, at its range.
    if not (finite := np.isfinite(evidence.found)).all():  # `non_finite` covers these.
        evidence = replace(evidence, found=np.where(finite, evidence.found, evidence.expected))
    rest = evidence.difference
    # A correction that only nudges an error under the tolerance has not explained it.
    shrunk = rest.l2 <= before.l2 / 10
    only_rounding = rest.relative_l2 <= max(FP32_NOISE, 4 * evidence.precision.unit)
    is_removed = shrunk or (only_rounding and rest.max_abs <= before.max_abs / 4)
    if hypothesis.layers and evidence.precision is Precision.FP32:
        # Among so many changes to the layers, some come near a small error by chance.
        is_removed &= rest.relative_l2 <= _LEAST_HIDDEN_ERROR or rest.l2 <= before.l2 / 1000
    if is_removed and evidence.agrees:
        return causes
    if shrunk and (kind := rounding.remaining_precision(evidence)) is not None:
        return causes | rounding.cause(kind, evidence.side)
    return {}


def _explain_by_config(sides: Aligned, precision: Precision, replay: Replay) -> Explanation | None:
    """A config next to ours that gives B's sites and channels, and its values too."""
    a, readings = sides.a, []
    if a.channels != sides.b.channels or not np.array_equal(a.coords, sides.b.coords):
        readings.append(sides.b)
    # Another padding or stride can look like another layout.
    if (readings and sides.causes) or sides.causes.keys() & {
        "coordinate_offset",
        "coordinate_scale",
    }:
        readings.append(sides.saved_b.sorted())
    if not any(map(len, readings)):
        return None
    for candidate, theirs in neighbours.other_sites(replay, readings):
        with suppress(SpcliError):
            expected = candidate.replay.run().features
            if Evidence(theirs.coords, expected, theirs.values, precision, candidate.replay).agrees:
                layout = sides.causes if theirs is sides.b else {}
                causes, _, layers, overrides = candidate
                return Explanation("mismatch", layout | causes, layers=layers, overrides=overrides)
    return None


def drift(a: Rows, b: Rows) -> float | None:
    """The worst error at the sites that both have, over the largest value."""
    if a.channels != b.channels or a.coords.shape[1] != b.coords.shape[1]:
        return None
    in_a, in_b = common_rows(a, b)
    difference = Difference(a.values[in_a], b.values[in_b])
    if difference.is_identical:
        return 0.0 if difference.expected.size or len(a) == len(b) else None
    scale = difference.largest or difference.max_abs  # One side may be all zeros.
    return difference.max_abs / scale if scale else None


def judge_layer(
    name: str,
    node: Node,
    parameters: Mapping[str, Array],
    inputs: Sequence[SparseTensor],
    theirs: Rows,
    precision: Precision = Precision.FP32,
    threads: int = 1,
) -> Finding:
    """Judge another library's result of one layer. `inputs` are in the order of `node.reads`."""
    graph = Graph({node.name: node.output}, {node.name: node})
    replay = Replay(
        Segment(graph, (node,)),
        {f"{node.name}.{key}": parameters[key] for key in node.parameters},
        dict(zip(node.reads, inputs, strict=True)),
        replay_backend(threads),
    )
    return judge(name, align(Rows.of(replay.run()), theirs, Layout()), precision, replay)


def judge_tensors(name: str, a: Rows, b: Rows, precision: Precision = Precision.FP32) -> Finding:
    """Judge two of another library's results against each other."""
    return judge(name, align_both(a, b, Layout()), precision)
