"""What a diff, a compare or a check finds."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from spcli.data.tensor import Array
from spcli.errors import SpcliError, listing
from spcli.io.tensors.results import INPUT

VERDICTS = ("identical", "rounding", "precision", "mismatch")

Causes = dict[str, str]  # From a cause's name to a sentence on how to fix it.


class WorstSite(TypedDict):
    site: list[int]
    channel: int | None
    a: float | None
    b: float | None
    tolerance: float | None
    only: str | None  # The side that has the site, if the other lacks it.


@dataclass(frozen=True)
class Places:
    """The coordinates at which a tensor differs, for the plot."""

    common: Array
    ratios: Array  # For each common site, its worst error over the tolerance.
    only_a: Array
    only_b: Array


@dataclass
class Finding:
    """The verdict on one tensor. `mends[i]` is the fix for `causes[i]`."""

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
    fixes: Causes = field(default_factory=dict)
    layers: list[str] = field(default_factory=list)  # Those that the causes lie in, if known.
    reproduce: list[str] = field(default_factory=list)  # Overrides that give side B's values.
    remarks: list[str] = field(default_factory=list)  # What the causes leave unexplained.
    worst_sites: list[WorstSite] = field(default_factory=list, repr=False)
    places: Places | None = field(default=None, repr=False, compare=False)
    has_finite_values: bool = field(default=True, repr=False)

    @property
    def causes(self) -> list[str]:
        return list(self.fixes)

    @property
    def mends(self) -> list[str]:
        return list(self.fixes.values())

    @property
    def rank(self) -> int:
        return VERDICTS.index(self.verdict)

    @property
    def differs(self) -> bool:
        return self.verdict in ("precision", "mismatch")

    def as_dict(self) -> dict[str, Any]:
        internal = ("fixes", "places", "has_finite_values")
        entry = {key: value for key, value in vars(self).items() if key not in internal}
        entry["worst_sites"] = self.worst_sites if self.differs else []
        return entry | {"causes": self.causes, "mends": self.mends}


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
    confirm: str  # The command that runs the diff again with every tensor's `reproduce`.
    shrunk: ShrunkCase | None


@dataclass
class DiffReport:
    """What `Model.diff` and `spcli.compare` return. `report["conv1"]` is one tensor's entry.

    The attributes are the keys of the commands' JSON.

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

    tensors: list[Finding] = field(default_factory=list)
    tensors_only_a: list[str] = field(default_factory=list)
    tensors_only_b: list[str] = field(default_factory=list)
    compared: int = -1  # By default, one for each of `tensors`.
    not_compared: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    details: Details = field(default_factory=Details)

    def __post_init__(self) -> None:
        self.compared = len(self.tensors) if self.compared < 0 else self.compared

    def __getitem__(self, name: str) -> Finding:
        return {tensor.name: tensor for tensor in self.tensors}[name]

    def __repr__(self) -> str:
        return f"DiffReport(verdict={self.verdict!r}, first_difference={self.first_difference!r})"

    @property
    def verdict(self) -> str:
        """The worst of the tensors' verdicts."""
        return worst_verdict(tensor.verdict for tensor in self.tensors)

    @property
    def first_difference(self) -> str | None:
        """The name of the first tensor that differs, if any does."""
        return next((tensor.name for tensor in self.tensors if tensor.differs), None)

    @property
    def agrees(self) -> bool:
        """Whether the command would exit with 0."""
        return self.first_difference is None

    def as_dict(self) -> dict[str, Any]:
        """The report as plain values, as `--json` prints it."""
        facts = {"verdict": self.verdict, "first_difference": self.first_difference, **vars(self)}
        facts["tensors"] = [tensor.as_dict() for tensor in self.tensors]
        del facts["details"]
        return {**facts, **self.details}

    def without_places(self) -> "DiffReport":
        """Drop the arrays that only the plot needs."""
        return replace(self, tensors=[replace(tensor, places=None) for tensor in self.tensors])

    def require_values(self) -> None:
        """Refuse a comparison that could not have failed, since it has no values to compare."""
        tensors = [f for f in self.tensors if not f.name.endswith((".weight.grad", ".bias.grad"))]
        filled = [f for f in tensors if f.sites_a or f.sites_b or "untraced" in f.causes]
        if not filled:
            raise SpcliError(
                "every tensor is empty, so there is nothing to compare",
                "`spcli run` shows where the points and sites went.",
            )
        if names := [f.name for f in filled if not f.has_finite_values and not f.differs]:
            problem = f"every value of {listing(names, 5)} is NaN or infinite on both sides"
            computed = (f for f in filled if not f.name.endswith(("/" + INPUT, ".grad")))
            if {f.name for f in computed} <= {*names, INPUT} and self.agrees:
                raise SpcliError(f"{problem}, so there is nothing to compare")
            self.notes.append(f"The verdict says little, since {problem}.")


def worst_verdict(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=VERDICTS.index, default=VERDICTS[0])


def missing_tensor(name: str, source: str, reason: str) -> Finding:
    return Finding(name, remarks=[f"{source} lacks this tensor, {reason}."])
