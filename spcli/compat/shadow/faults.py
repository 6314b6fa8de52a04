"""The verdict on one call, and the faults of an engine that only further calls can show."""

import numpy as np

from spcli.compat.shadow.calls import Call, HostTensor
from spcli.compat.shadow.expected import expected_of
from spcli.diff.findings import Finding
from spcli.diff.tensors import judge_layer, judge_tensors

_NOT_REPEATABLE = "not_repeatable"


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
        _blame_input(finding, given, len(given.coords) - len(ours.inputs[0]))
    return finding


def _blame(finding: Finding, cause: str, fix: str) -> None:
    finding.verdict, finding.remarks = "mismatch", []
    finding.causes[cause] = fix


def _blame_input(finding: Finding, given: HostTensor, duplicates: int) -> None:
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
        _blame(worse, _NOT_REPEATABLE, fix)
    return worse


def with_sample_alone(finding: Finding, call: Call) -> Finding:
    """The last sample, since an engine that ignores the batch index is often right on the first."""
    given, result = HostTensor.of(call.given), HostTensor.of(call.result)
    if _NOT_REPEATABLE in finding.causes or not (given.is_consistent and result.is_consistent):
        return finding
    if call.is_inverse or len(np.unique(given.coords[:, 0])) < 2 or len(result.coords) == 0:
        return finding
    sample = int(result.coords[:, 0].max())
    alone = call.again(sample)
    own = judge_call(finding.name, alone)
    own = with_second_call(own, alone) if own.differs else own
    worse = own if own.differs and not finding.differs else finding
    if not worse.differs or _NOT_REPEATABLE in own.causes:
        return worse
    if own.differs != finding.differs or _differ(
        result.alone(sample), HostTensor.of(alone.result), call
    ):
        fix = "The layer gives a sample other rows in this batch than it does alone."
        _blame(worse, "batch_dependent", fix)
    return worse
