"""The sections of a config, and checking their values with errors in plain words."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, UnsetType, field, inspect

from spcli.config.document import Section
from spcli.data.settings import LARGEST, Channels, Count, Length, Settings
from spcli.data.tensor import AXIS_NAMES, GRID_AXES
from spcli.errors import SpcliError, listing, suggest
from spcli.inputs.grid import ScanKind

FORMAT_VERSION = 1


class General(Settings, frozen=True, kw_only=True):
    """The plain values at the top of a config."""

    weights: str | None = None
    sweeps: Count = 1
    sweep_period: Length | None = None
    expects: ScanKind | None = None


class InputSettings(Settings, frozen=True, kw_only=True):
    channels: Channels | None = None
    axes: Literal[2, 3, 4] | None = None
    shape: Annotated[tuple[Count, ...], Meta(min_length=2, max_length=4)] | None = None


class Naming(Settings, frozen=True, kw_only=True):
    """Another framework's keys for the same network."""

    rename: dict[str, str] = field(default_factory=dict)  # From our names' prefixes to theirs.
    biases: bool = True  # Else its convolutions have none, and ours are zero.
    endings: dict[str, str] = field(default_factory=dict)  # As `rename`, for the names' last parts.


class Checkpoint(Settings, frozen=True, kw_only=True):
    """What a checkpoint's shapes cannot settle."""

    layout: (
        Literal[
            "native", "spconv1", "spconv2", "spconv2.1", "spconv2.1-native", "spconv2.1-hwio",
            "spconv1-permuted", "spconv2-permuted", "torchsparse", "minkowski", "torch",
        ]
        | None
    ) = None  # fmt: skip
    axes: str = "xyz"
    prefix: str | None = None
    names: dict[str, Naming | None] = field(default_factory=dict)
    keep_geometry: bool = False  # Apply a dilation or stride that the checkpoint's library ignored.

    def __post_init__(self) -> None:
        if sorted(self.axes) not in (sorted(AXIS_NAMES), sorted(GRID_AXES)):
            raise ValueError(f"'axes' is {self.axes[:60]}, not an order such as zyx or txyz")


class Classes(Settings, frozen=True, kw_only=True):
    """What the channels of one output stand for."""

    source: str = field(name="from")
    names: tuple[str, ...]
    asprs: tuple[Annotated[int, Meta(ge=0, le=255)], ...] | None = None  # For LAS files.
    ids: tuple[Annotated[int, Meta(ge=0, le=65_535)], ...] | None = None  # For `.label` files.
    asprs_fallback: Annotated[int, Meta(ge=0, le=31)] | None = None  # For old point formats.
    # The codes of labelled files that count as each class. UNSET keeps trainings' hashes valid.
    truth: tuple[int | tuple[int, ...], ...] | UnsetType | None = UNSET
    consistent_ground: bool | UnsetType = UNSET  # Whether floating and sunken ground is dropped.


_Share = Annotated[float, Meta(ge=0, le=1)]


class Training(Settings, frozen=True, kw_only=True):
    steps: Annotated[int, Meta(ge=1, le=10_000_000)] = 1000
    batch: Annotated[int, Meta(ge=1, le=1024)] = 2  # Crops in a step.
    voxels: Count = 25_000  # In a crop.
    rate: Length = 6e-3
    decay: _Share = 0.05
    balance: _Share = 0.25  # A class's weight is its rarity to this power.
    turn: bool = True
    tilt: _Share = 0.012  # A deviation, in radians.
    scale: Annotated[float, Meta(ge=0, le=0.9)] = 0.1
    shift: Annotated[float, Meta(ge=0, le=65_536)] = 8  # In voxels.
    thin: Annotated[float, Meta(ge=1e-4, le=1)] = 0.5  # The least share of a crop's points to keep.


_S = TypeVar("_S", bound=Settings)


def refuse_unknown_keys(
    values: Iterable[str], known: Iterable[str], section: Section, subject: str
) -> None:
    known = list(known)
    for key in values:
        if key not in known:
            raise SpcliError(
                f"{section.place(key)}: {subject}: unknown key '{key}'", suggest(key, known, "keys")
            )


def convert(kind: type[_S], values: Mapping[str, Any], section: Section, subject: str) -> _S:
    """Check `values`, which came from `section`, and say on which line they are wrong."""
    refuse_unknown_keys(values, kind.__struct_encode_fields__, section, subject)
    try:
        return msgspec.convert(dict(values), kind)
    except msgspec.ValidationError as error:
        for member in msgspec.structs.fields(kind):
            key = member.encode_name
            if key in values:
                _check_value(values[key], member.type, f"{section.place(key)}: {subject}: '{key}'")
            elif member.required:
                raise SpcliError(
                    f"{section.place()}: {subject}: '{key}' is missing", f"Add {key}:."
                ) from None
        raise SpcliError(f"{section.place()}: {subject}: {error}") from None


def _check_value(value: Any, annotation: Any, subject: str) -> None:
    try:
        msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        wanted, stated = inspect.type_info(annotation), f"{subject} is {str(value)[:60]}"
        options = wanted.types if isinstance(wanted, inspect.UnionType) else (wanted,)
        if choices := [v for o in options if isinstance(o, inspect.LiteralType) for v in o.values]:
            hint = suggest(value, map(str, choices), "choices")
            raise SpcliError(f"{stated}: no such choice", hint) from None
        raise SpcliError(f"{stated}, and must be {_in_words(wanted)}") from None


def _in_words(wanted: inspect.Type) -> str:
    match wanted:
        case inspect.IntType(ge=low, le=high):
            return "a whole number" + _limits(low, high)
        case inspect.FloatType(ge=low, le=high):
            return "a number" + _limits(low, high)
        case inspect.StrType():
            return "text"
        case inspect.BoolType():
            return "true or false"
        case inspect.LiteralType(values=choices):
            return f"one of {listing(choices)}"
        case inspect.UnionType(types=options):
            stated = (option for option in options if not isinstance(option, inspect.NoneType))
            return ", or ".join(map(_in_words, stated))
        case inspect.VarTupleType(item_type=item, min_length=fewest, max_length=most):
            count = f" of {fewest} to {most} entries" if most else " that is not empty"
            return f"a list{count if fewest else ''} in which each is {_in_words(item)}"
        case inspect.TupleType(item_types=items):
            return f"a list of {len(items)} entries"
        case inspect.DictType(value_type=item):
            return f"a mapping in which each value is {_in_words(item)}"
        case inspect.StructType(fields=fields):
            keys = (f"{member.encode_name} ({_in_words(member.type)})" for member in fields)
            return f"a mapping with the keys {listing(keys)}"
    return "another kind of value"


def _limits(low: float | None, high: float | None) -> str:
    if low is None or low == -LARGEST:
        return ""
    if high is None or high == LARGEST:
        return " above 0" if low == 1 / LARGEST else f" of {low:g} or more"
    return f" from {low:,} to {high:,}"
