"""The verdict on one call, and the faults of an engine that only further calls can show."""

import numpy as np

from spcli.compat.shadow.calls import Call, HostTensor
from spcli.compat.shadow.expected import expected_of
from spcli.diff.findings import Finding
from spcli.diff.tensors import judge_layer, judge_tensors

# With one of these causes, a sample that is right when alone says nothing about batches.
_EXPLAINED = {"not_repeatable", "row_count", "duplicate_sites", "outside_shape", "not_contiguous"}


def judge_call(name: str, call: Call) -> Finding:
    given, result = HostTensor.of(call.given), HostTensor.of(call.result)
    for role, tensor in (("input", given), ("output", result)):
        if not tensor.is_consistent:
            fix = (
                f"The layer's {role} has {len(tensor.coords):,} coordinates and "
                f"{len(tensor.features):,} rows of features: look for a kernel map that is reused."
            )
            return Finding(name, "mismatch", sites_b=len(result.coords), causes={"row_count": fix})
    ours = expected_of(call, given)
    theirs = result.coords, result.features
    finding = judge_layer(name, ours.node, ours.weights, ours.inputs, theirs, call.precision)
    finding.causes.pop("row_order", None)  # Each library has its own.
    if finding.differs:
        _blame_input(finding, call, given, len(given.coords) - len(ours.inputs[0]))
    return finding


def _blame(finding: Finding, cause: str, fix: str) -> None:
    finding.verdict, finding.remarks = "mismatch", []
    finding.causes[cause] = fix


def _blame_input(finding: Finding, call: Call, given: HostTensor, duplicates: int) -> None:
    if call.is_spconv and not call.given.indices.is_contiguous():
        fix = "spconv misreads indices that are not contiguous: pass indices.contiguous()."
        _blame(finding, "not_contiguous", fix)
    if duplicates:
        fix = f"{duplicates:,} rows of the input repeat another's site: merge them first."
        _blame(finding, "duplicate_sites", fix)
    if given.shape is not None:
        sites = given.coords[:, 1:]
        if outside := int(((sites < 0) | (sites >= given.shape)).any(axis=1).sum()):
            fix = (
                f"{outside:,} sites of the input lie outside spatial_shape={list(given.shape)}, "
                "where spconv loses or confuses neighbours: give a shape that holds them."
            )
            _blame(finding, "outside_shape", fix)


def _differ(a: HostTensor, b: HostTensor, call: Call) -> bool:
    if np.array_equal(a.coords, b.coords) and np.array_equal(a.features, b.features, True):
        return False
    if not (a.is_consistent and b.is_consistent):
        return True
    sides = (a.coords, a.features), (b.coords, b.features)
    return judge_tensors("", *sides, call.precision).differs


def with_second_call(finding: Finding, call: Call) -> Finding:
    repeated = call.again()
    second = judge_call(finding.name, repeated)
    worse = second if second.differs and not finding.differs else finding
    if worse.differs and _differ(HostTensor.of(call.result), HostTensor.of(repeated.result), call):
        fix = "A second call on the same input gave other rows, as a race or a stale cache would."
        if call.is_spconv and not call.given.features.is_cuda:
            fix += " On a CPU spconv races with several threads: try torch.set_num_threads(1)."
        _blame(worse, "not_repeatable", fix)
    return worse


def with_sample_alone(finding: Finding, call: Call) -> Finding:
    """The last sample, since an engine that ignores the batch index is often right on the first."""
    samples = np.unique(HostTensor.of(call.result).coords[:, 0])
    if len(samples) < 2 or call.is_inverse or not _EXPLAINED.isdisjoint(finding.causes):
        return finding
    call_alone = call.again(int(samples[-1]))
    alone = judge_call(finding.name, call_alone)
    if alone.differs == finding.differs:
        return finding
    worse = with_second_call(alone, call_alone) if alone.differs else finding
    if _EXPLAINED.isdisjoint(worse.causes):
        fix = "B gives a sample other rows in this batch than alone: run each by itself there."
        _blame(worse, "batch_leak", fix)
    return worse
