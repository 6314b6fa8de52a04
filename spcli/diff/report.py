"""What `Model.diff` and `spcli.compare` return. The commands' JSON is made from it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from spcli.diff.findings import Comparison, Finding


@dataclass(frozen=True)
class TensorReport:
    """The verdict on one tensor. Each of `causes` has its fix at the same place in `mends`."""

    name: str
    verdict: str
    sites_a: int | None
    sites_b: int | None
    only_a: int
    only_b: int
    max_abs: float | None
    relative_l2: float | None
    error_over_bound: float | None
    bounded: bool
    judged_from: list[str]
    drift: float | None
    causes: list[str]
    mends: list[str]
    remarks: list[str]
    worst_sites: list[dict[str, Any]] = field(repr=False)


@dataclass(frozen=True)
class DiffReport:
    """The fields are the keys of the commands' JSON. `report["conv1"]` is one tensor's."""

    verdict: str
    first_difference: str | None
    tensors: list[TensorReport] = field(repr=False)
    tensors_only_a: list[str]
    tensors_only_b: list[str]
    compared: int
    not_compared: list[str]
    notes: list[str]
    details: dict[str, Any] = field(repr=False)  # The keys that only some comparisons have.

    @property
    def agrees(self) -> bool:
        """Whether the command would exit with 0."""
        return self.first_difference is None

    def __getitem__(self, name: str) -> TensorReport:
        return {tensor.name: tensor for tensor in self.tensors}[name]

    def as_dict(self) -> dict[str, Any]:
        facts = {key: value for key, value in asdict(self).items() if key != "details"}
        return facts | self.details


def report_of(comparison: Comparison) -> DiffReport:
    first, findings = comparison.first_difference, comparison.findings
    return DiffReport(
        verdict=comparison.verdict,
        first_difference=None if first is None else first.name,
        tensors=[_tensor_report(finding) for finding in findings],
        tensors_only_a=comparison.only_in_a,
        tensors_only_b=comparison.only_in_b,
        compared=len(findings) if comparison.compared is None else comparison.compared,
        not_compared=comparison.not_compared,
        notes=comparison.notes,
        details=comparison.details,
    )


def _tensor_report(finding: Finding) -> TensorReport:
    return TensorReport(
        name=finding.name,
        verdict=finding.verdict,
        sites_a=finding.sites_a,
        sites_b=finding.sites_b,
        only_a=finding.only_a,
        only_b=finding.only_b,
        max_abs=finding.max_abs,
        relative_l2=finding.relative_l2,
        error_over_bound=finding.error_over_bound,
        bounded=finding.bounded,
        judged_from=finding.judged_from,
        drift=finding.drift,
        causes=list(finding.causes),
        mends=list(finding.causes.values()),
        remarks=finding.remarks,
        worst_sites=[asdict(site) for site in finding.worst] if finding.differs else [],
    )
