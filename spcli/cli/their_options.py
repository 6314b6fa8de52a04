"""The options that diff and compare share. Most describe side B."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.diff.layout import Declared

Allow = Annotated[bool, Option("--allow", help="Exit with 0 on the verdict `precision`.")]
Only = Annotated[
    list[str] | None, Option("--tap", metavar="NAME", help="Judge only this tensor. Repeatable.")
]
Plot = Annotated[
    Path | None,
    Option(
        metavar="FILE.png", help="Plot each layer's error, and where the first difference lies."
    ),
]


@dataclass(frozen=True)
class TheirOptions:
    names: Annotated[
        list[str] | None,
        Option(
            "--map",
            metavar="THEIRS=OURS",
            help="Rename one of B's tensors, or many, as in 'backbone.*=*'. Repeatable.",
        ),
    ] = None
    their_precision: Annotated[
        str | None,
        Option(metavar="TYPE", help="What B computes in: fp32, tf32, fp16, bf16 or int8."),
    ] = None
    their_axes: Annotated[
        str, Option(metavar="ORDER", help="The order of B's coordinates, such as zyx.")
    ] = "xyz"
    their_batch: Annotated[
        str, Option(metavar="WHERE", help="B's batch column: first, last or none.")
    ] = "first"
    their_scale: Annotated[
        str,
        Option(
            metavar="S|stride",
            help="B's coordinates are A's times this, or times each tensor's stride.",
        ),
    ] = "1"
    their_channels: Annotated[
        str | None, Option(metavar="WHERE", help="The channels of a dense array: first or last.")
    ] = None

    def declared(self) -> "Declared":
        from spcli.diff.layout import declare

        layout = self.their_axes, self.their_batch, self.their_scale, self.their_channels
        return declare(self.their_precision, *layout, _renamings(self.names or []))


def _renamings(rules: list[str]) -> dict[str, str]:
    """Either side of a rule may be empty, since it may be a prefix."""
    names = {}
    for rule in rules:
        theirs, equals, ours = (part.strip() for part in rule.partition("="))
        if not equals or not (theirs or ours):
            raise SpcliError(f"--map {rule} is not THEIRS=OURS")
        if theirs in names:
            raise SpcliError(f"--map is given twice for '{theirs}'")
        names[theirs] = ours
    return names
