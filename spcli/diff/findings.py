"""What a diff, a compare or a check found: for each tensor, and in all."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from spcli.data.tensor import Array
from spcli.errors import SpcliError

VERDICTS = ("identical", "rounding", "precision", "mismatch")

Causes = dict[str, str]  # From a cause's name to a sentence on how to fix it.
# It is told how many steps there are, and returns what to call after each.
Progress = Callable[[int], Callable[[], None]]


def no_progress(steps: int) -> Callable[[], None]:
    return lambda: None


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
    """Where a tensor differs."""

    common: Array
    ratios: Array  # For each common site, its worst error over the tolerance.
    only_a: Array
    only_b: Array


@dataclass
class Finding:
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
    judged_from: list[str] = field(default_factory=list)  # Where an unbounded stretch starts.
    causes: Causes = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # What the causes leave unexplained.
    worst: list[WorstSite] = field(default_factory=list)
    places: Places | None = None

    @property
    def rank(self) -> int:
        return VERDICTS.index(self.verdict)

    @property
    def differs(self) -> bool:
        return self.verdict in ("precision", "mismatch")


@dataclass
class Comparison:
    findings: list[Finding] = field(default_factory=list)  # In the order of the layers.
    only_in_a: list[str] = field(default_factory=list)  # Tensors that the other side lacks.
    only_in_b: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The layers, or for two files the tensors, that the verdict covers and that it does not.
    compared: int | None = None  # If not stated, there is one for each finding.
    not_compared: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # Further keys for the report.

    @property
    def verdict(self) -> str:
        return worst_verdict(finding.verdict for finding in self.findings)

    @property
    def first_difference(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.differs), None)

    def refuse_if_all_empty(self) -> None:
        tensors = (f for f in self.findings if not f.name.endswith((".weight.grad", ".bias.grad")))
        if not any(f.sites_a or f.sites_b or "untraced" in f.causes for f in tensors):
            raise SpcliError(
                "every tensor is empty, so there is nothing to compare",
                "`spcli run` shows where the points and sites went.",
            )


def worst_verdict(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=VERDICTS.index, default=VERDICTS[0])


def missing_tensor(name: str, source: str, reason: str) -> Finding:
    return Finding(name, remarks=[f"{source} lacks this tensor, {reason}."])
