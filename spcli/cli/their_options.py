"""The options with which diff and compare are told about the other side."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spcli.cli.options import pairs
from spcli.errors import SpcliError, located, suggest

if TYPE_CHECKING:
    from spcli.diff.sides import Declared

Allow = Annotated[bool, Option("--allow", help="Exit with 0 on the verdict `precision`.")]
Only = Annotated[
    list[str] | None, Option("--tap", metavar="NAME", help="Judge only this tensor. Repeatable.")
]
Plot = Annotated[
    Path | None, Option(metavar="FILE.png", help="Draw the errors, and where they lie.")
]


@dataclass(frozen=True)
class TheirOptions:
    names: Annotated[
        list[str] | None,
        Option("--map", metavar="THEIRS=OURS", help="Rename one of their tensors. Repeatable."),
    ] = None
    their_precision: Annotated[
        str | None, Option(metavar="TYPE", help="What they compute in: fp32, tf32, fp16 or bf16.")
    ] = None
    their_axes: Annotated[
        str, Option(metavar="ORDER", help="The order of their coordinates, such as zyx.")
    ] = "xyz"
    their_batch: Annotated[
        str, Option(metavar="WHERE", help="Their batch column: first, last or none.")
    ] = "first"
    their_scale: Annotated[
        str,
        Option(
            metavar="S|stride",
            help="Their coordinates are ours times this, or times each tensor's stride.",
        ),
    ] = "1"
    their_channels: Annotated[
        str | None, Option(metavar="WHERE", help="The channels of a dense array: first or last.")
    ] = None

    def declared(self) -> "Declared":
        from spcli.data.precision import NAMED_PRECISIONS, Precision
        from spcli.diff.layout import Layout
        from spcli.diff.sides import Declared
        from spcli.io.matrix import parse_numbers

        for flag, value, choices in (
            ("--their-precision", self.their_precision, list(NAMED_PRECISIONS)),
            ("--their-batch", self.their_batch, ["first", "last", "none"]),
            ("--their-channels", self.their_channels, ["first", "last"]),
        ):
            if value is not None and value not in choices:
                raise SpcliError(f"{flag} cannot be '{value}'", suggest(value, choices, "choices"))
        axes = self.their_axes.lower().replace(",", "")
        axes += "z" * (sorted(axes) == ["x", "y"])
        if sorted(axes) != ["x", "y", "z"]:
            raise SpcliError(f"--their-axes {self.their_axes} is not an order such as zyx or yx")
        scale: tuple[float, ...] | str = self.their_scale
        if scale != "stride":
            with located("--their-scale"):
                scale = tuple(parse_numbers(self.their_scale))
                if not scale or not all(0 < factor < 2**31 for factor in scale):
                    raise SpcliError("give a positive number, one for each axis, or 'stride'")
        layout = Layout(axes, self.their_batch, scale, channels=self.their_channels)
        precision = Precision(self.their_precision) if self.their_precision else None
        return Declared(layout, precision, pairs("--map", self.names, "THEIRS=OURS"))


def check_picture(path: Path | None) -> None:
    from spcli.io.files import check_target

    if path is not None:
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise SpcliError(f"{path}: a picture is a .png, .svg or .pdf file")
        check_target(path)
