"""What a config may say, once its blocks are expanded."""

import re
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, field

from spcli.config.document import Section
from spcli.data.settings import Channels, Count, Settings
from spcli.errors import SpcliError, suggest


class InputSettings(Settings, frozen=True, kw_only=True):
    channels: Channels | None = None
    axes: Literal[2, 3] | None = None
    shape: Annotated[tuple[Count, ...], Meta(min_length=2, max_length=3)] | None = None


class Naming(Settings, frozen=True, kw_only=True):
    """Another framework's keys for the same network."""

    rename: dict[str, str] = field(default_factory=dict)  # From the start of our name to theirs.
    biases: bool = True  # Else its convolutions have none, and ours are zero.


class Checkpoint(Settings, frozen=True, kw_only=True):
    """What a checkpoint's shapes cannot settle."""

    layout: (
        Literal[
            "native", "spconv1", "spconv2", "spconv2.1", "spconv2.1-native", "spconv2.1-hwio",
            "torchsparse", "minkowski",
        ]
        | None
    ) = None  # fmt: skip
    axes: Literal["xyz", "xzy", "yxz", "yzx", "zxy", "zyx"] = "xyz"
    prefix: str | None = None
    names: dict[str, Naming] = field(default_factory=dict)


class Classes(Settings, frozen=True, kw_only=True):
    """What the channels of one output stand for."""

    source: str = field(name="from")
    names: tuple[str, ...]
    asprs: tuple[Annotated[int, Meta(ge=0, le=255)], ...] | None = None  # For LAS files.
    ids: tuple[Annotated[int, Meta(ge=0, le=65_535)], ...] | None = None  # For `.label` files.
    asprs_fallback: Annotated[int, Meta(ge=0, le=31)] | None = None  # For old point formats.


_S = TypeVar("_S", bound=Settings)
_PLAIN_WORDS = {
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "text",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a mapping",
    "`null`": "nothing",
}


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
    keys = kind.__struct_encode_fields__
    refuse_unknown_keys(values, keys, section, subject)
    try:
        return msgspec.convert(dict(values), kind)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$.")
    if not path and "missing" in cause:
        missing = cause.split("`")[1]
        raise SpcliError(
            f"{section.place()}: {subject}: '{missing}' is missing", f"Add {missing}:."
        )
    key = re.split(r"\W", path)[0]
    hint = ""
    if cause.startswith("Invalid enum value"):
        choices = "".join(re.findall(r"Literal\[(.*?)\]", str(typing.get_type_hints(kind)[key])))
        cause, hint = (
            "no such choice",
            suggest(values[key], choices.replace("'", "").split(", "), "choices"),
        )
    cause = re.sub(r"`(\w+(?: \| \w+)*)`", _in_plain_words, cause[0].lower() + cause[1:])
    raise SpcliError(
        f"{section.place(key)}: {subject}: '{key}' is {str(values[key])[:60]}: {cause}", hint
    )


def _in_plain_words(match: re.Match[str]) -> str:
    return " or ".join(_PLAIN_WORDS.get(f"`{kind}`", f"'{kind}'") for kind in match[1].split(" | "))
