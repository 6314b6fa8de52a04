"""All that a diff, a compare or a check found."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from spcli.diff.judge import VERDICTS, Finding
from spcli.errors import SpcliError


@dataclass
class Comparison:
    findings: list[Finding] = field(default_factory=list)  # In the order of the layers.
    only_in_a: list[str] = field(default_factory=list)  # Tensors that the other side lacks.
    only_in_b: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return worst_verdict(finding.verdict for finding in self.findings)

    @property
    def first_difference(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.differs), None)

    def refuse_if_vacuous(self) -> None:
        tensors = (f for f in self.findings if not f.name.endswith((".weight.grad", ".bias.grad")))
        if not any(finding.sites_a or finding.sites_b for finding in tensors):
            raise SpcliError(
                "every tensor is empty, so there is nothing to compare",
                "`spcli run` shows where the points and sites went.",
            )


def worst_verdict(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=VERDICTS.index, default=VERDICTS[0])


def lacking(name: str, source: str, reason: str) -> Finding:
    return Finding(name, remarks=[f"{source} lacks this tensor, {reason}."])
