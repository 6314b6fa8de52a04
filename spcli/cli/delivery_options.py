"""The options for a LAS file's version, scale and extra fields."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spcli.errors import SpcliError, located

if TYPE_CHECKING:
    from spcli.data.cloud import LasLayout


FileFormat = Annotated[
    str | None,
    Option("--format", metavar="EXT", help="The format for a folder, or for standard output."),
]


@dataclass(frozen=True)
class DeliveryOptions:
    extra_fields: Annotated[
        str,
        Option(
            metavar="all|input|none",
            help="Leave out extra fields: `input` adds none, such as confidence, to the input's "
            "own. `none` writes only LAS's standard fields.",
        ),
    ] = "all"
    las_version: Annotated[
        str | None,
        Option(metavar="1.2|1.3|1.4", help="The LAS version to write.  [default: the input's]"),
    ] = None
    scale: Annotated[
        str | None,
        Option(metavar="STEP", help="The LAS scale of coordinates: 0.01, or three for x,y,z."),
    ] = None

    @property
    def adds_fields(self) -> bool:
        return self.extra_fields == "all"

    def layout(self, suffix: str) -> "LasLayout":
        from spcli.data.cloud import LasLayout
        from spcli.io.clouds.formats import LAS

        if self.extra_fields not in ("all", "input", "none"):
            raise SpcliError(f"--extra-fields {self.extra_fields} is not all, input or none")
        if self.las_version not in (None, "1.2", "1.3", "1.4"):
            raise SpcliError(f"--las-version {self.las_version} is not 1.2, 1.3 or 1.4")
        layout = LasLayout(self.las_version, self._scales(), self.extra_fields != "none")
        if layout != LasLayout() and suffix.lower() not in LAS.written:
            raise SpcliError(
                "--las-version, --scale and --extra-fields none need a .las or .laz to write"
            )
        return layout

    def _scales(self) -> tuple[float, ...] | None:
        from spcli.io.matrix import parse_numbers

        if self.scale is None:
            return None
        with located("--scale"):
            steps = tuple(map(float, parse_numbers(self.scale)))
        if len(steps) not in (1, 3) or not all(0 < step < math.inf for step in steps):
            raise SpcliError(f"--scale {self.scale} is not one or three numbers above zero")
        return steps * 3 if len(steps) == 1 else steps
