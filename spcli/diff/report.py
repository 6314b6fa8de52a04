"""What a diff, a compare or a check finds, and the report that is made from it."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypedDict

from spcli.data.tensor import Array
from spcli.errors import SpcliError, listing
from spcli.io.tensors.results import INPUT

VERDICTS = ("identical", "rounding", "precision", "mismatch")

Causes = dict[str, str]  # From a cause's name to a sentence on how to fix it.


@dataclass(frozen=True)
class WorstSite:
    site: list[int]
    channel: int | None = None
    a: float | None = None
    b: float | None = None
    tolerance: float | None = None
    only: str | None = None  # The side that has the site, if the other lacks it.


@dataclass(frozen=True)
class Places:
    """The coordinates at which a tensor differs, for the plot."""

    common: Array
    ratios: Array  # For each common site, its worst error over the tolerance.
    only_a: Array
    only_b: Array


@dataclass
class Finding:
    """The verdict on one tensor, while it is being built."""

    name: str
    verdict: str = "mismatch"
    sites_a: int | None = None  # None where that side lacks the tensor.
    sites_b: int | None = None
    only_a: int = 0
    only_b: int = 0
    max_abs: float | None = None
    relative_l2: float | None = None
    error_over_bound: float | None = None
    drift: float | None = None  # End to end: the worst error over the largest value.
    bounded: bool = False  # Whether the tolerance is the arithmetic's bound.
    judged_from: list[str] = field(default_factory=list)  # The inputs of unbounded layers.
    causes: Causes = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # What the causes leave unexplained.
    worst: list[WorstSite] = field(default_factory=list)
    places: Places | None = None
    has_finite_values: bool = True

    @property
    def fixes(self) -> Causes:
        return self.causes

    @property
    def rank(self) -> int:
        return VERDICTS.index(self.verdict)

    @property
    def differs(self) -> bool:
        return self.verdict in ("precision", "mismatch")


class BoxCounts(TypedDict):
    """How the boxes of one frame were matched."""

    name: str
    agreeing: int
    near_ties: int
    changed: int
    only_a: int
    only_b: int


class TrialReport(TypedDict):
    """One trial of `check`."""

    name: str
    verdict: str  # One of VERDICTS, or "skipped".
    tensors: int
    first_difference: str | None
    detail: str  # What was changed, or why the trial was skipped.


class ShrunkCase(TypedDict):
    folder: str
    layers: int
    sites: int
    reproduces: bool
    command: str


class Details(TypedDict, total=False):
    """The keys that only some reports have."""

    against: str
    boxes: list[BoxCounts]
    checks: list[TrialReport]
    shrunk: ShrunkCase | None


@dataclass
class Comparison:
    """The findings on all tensors, while they are being collected."""

    findings: list[Finding] = field(default_factory=list)  # In the order of the layers.
    only_in_a: list[str] = field(default_factory=list)  # Tensors that the other side lacks.
    only_in_b: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The layers, or for two files the tensors, that the verdict covers and that it does not.
    compared: int | None = None  # If not stated, there is one for each finding.
    not_compared: list[str] = field(default_factory=list)
    details: Details = field(default_factory=Details)

    @property
    def verdict(self) -> str:
        return worst_verdict(finding.verdict for finding in self.findings)

    @property
    def first_difference(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.differs), None)

    def require_values(self) -> None:
        """Refuse a comparison that could not have failed, since it has no values to compare."""
        tensors = [f for f in self.findings if not f.name.endswith((".weight.grad", ".bias.grad"))]
        filled = [f for f in tensors if f.sites_a or f.sites_b or "untraced" in f.causes]
        if not filled:
            raise SpcliError(
                "every tensor is empty, so there is nothing to compare",
                "`spcli run` shows where the points and sites went.",
            )
        if names := [f.name for f in filled if not f.has_finite_values and not f.differs]:
            problem = f"every value of {listing(names, 5)} is NaN or infinite on both sides"
            computed = (f for f in filled if not f.name.endswith(("/" + INPUT, ".grad")))
            if {f.name for f in computed} <= {*names, INPUT} and not self.first_difference:
                raise SpcliError(f"{problem}, so there is nothing to compare")
            self.notes.append(f"The verdict says little, since {problem}.")


def worst_verdict(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=VERDICTS.index, default=VERDICTS[0])


def missing_tensor(name: str, source: str, reason: str) -> Finding:
    return Finding(name, remarks=[f"{source} lacks this tensor, {reason}."])


@dataclass(frozen=True)
class TensorReport:
    """The verdict on one tensor. `mends[i]` is the fix for `causes[i]`."""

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
    """What `Model.diff` and `spcli.compare` return. `report["conv1"]` is one tensor's entry.

    The fields are the keys of the commands' JSON.

    Attributes:
        verdict: The worst of the tensors': "identical", "rounding", "precision" or "mismatch".
        first_difference: The first tensor whose verdict is "precision" or "mismatch", or None.
        tensors: An entry for each tensor, or each frame of boxes, in the order of the layers.
        tensors_only_a: The names that side B lacks.
        tensors_only_b: The names that side A lacks.
        compared: How many layers the verdict covers. For `compare`, how many tensors.
        not_compared: The names of the layers or tensors that the verdict does not cover.
        notes: Remarks on the comparison as a whole.
        details: The keys that only some reports have, such as "against" and "boxes".
    """

    verdict: str
    first_difference: str | None
    tensors: list[TensorReport] = field(repr=False)
    tensors_only_a: list[str]
    tensors_only_b: list[str]
    compared: int
    not_compared: list[str]
    notes: list[str]
    details: Details = field(repr=False)

    @property
    def agrees(self) -> bool:
        """Whether the command would exit with 0."""
        return self.first_difference is None

    def __getitem__(self, name: str) -> TensorReport:
        return {tensor.name: tensor for tensor in self.tensors}[name]

    def as_dict(self) -> dict[str, Any]:
        """The report as plain values, as `--json` prints it."""
        facts = {key: value for key, value in asdict(self).items() if key != "details"}
        return {**facts, **self.details}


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
    shared = {key.name for key in fields(TensorReport)} & vars(finding).keys() - {"causes"}
    return TensorReport(
        **{key: getattr(finding, key) for key in shared},
        causes=list(finding.causes),
        mends=list(finding.causes.values()),
        worst_sites=[asdict(site) for site in finding.worst] if finding.differs else [],
    )
