"""What the user says of the other side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from spcli.data.precision import NAMED_PRECISIONS, Precision
from spcli.diff.align.layout import Layout
from spcli.errors import SpcliError, located, option, suggest
from spcli.io.matrix import parse_numbers
from spcli.io.tensors.dumps import Entry

Scale = str | float | Sequence[float]


class TheirKeywords(TypedDict, total=False):
    """The arguments of `declare`."""

    their_precision: str | None
    their_axes: str
    their_batch: str
    their_scale: Scale
    their_channels: str | None
    map: Mapping[str, str] | None


@dataclass(frozen=True)
class Declared:
    layout: Layout = field(default_factory=Layout)
    precision: Precision | None = None
    names: Mapping[str, str] = field(default_factory=dict)  # From theirs to ours.

    def precision_of(self, entry: Entry) -> Precision:
        stated = self.precision or entry.meta.get("precision")
        return Precision(stated) if stated in NAMED_PRECISIONS else Precision.FP32


def declare(
    their_precision: str | None = None,
    their_axes: str = "xyz",
    their_batch: str = "first",
    their_scale: Scale = 1,
    their_channels: str | None = None,
    map: Mapping[str, str] | None = None,
) -> Declared:
    for name, value, choices in (
        ("their_precision", their_precision, list(NAMED_PRECISIONS)),
        ("their_batch", their_batch, ["first", "last", "none"]),
        ("their_channels", their_channels, ["first", "last"]),
    ):
        if value is not None and value not in choices:
            raise SpcliError(
                f"{option(name, value)} is not a choice", suggest(value, choices, "choices")
            )
    layout = Layout(_axes(their_axes), their_batch, _scale(their_scale), channels=their_channels)
    return Declared(layout, Precision(their_precision) if their_precision else None, map or {})


def _axes(given: str) -> str:
    axes = given.lower().replace(",", "")
    if sorted(axes) not in (["x", "y"], ["x", "y", "z"]):
        raise SpcliError(f"{option('their_axes', given)} is not an order such as zyx or yx")
    return axes if "z" in axes else f"{axes}z"


def _scale(given: Scale) -> tuple[float, ...] | str:
    if given == "stride":
        return "stride"
    with located(option("their_scale", given)):
        if isinstance(given, str):
            factors = tuple(parse_numbers(given))
        else:
            factors = tuple(map(float, given)) if isinstance(given, Sequence) else (float(given),)
        if not factors or not all(0 < factor < 2**31 for factor in factors):
            raise SpcliError("give a positive number, one for each axis, or 'stride'")
    return factors
