"""Turning a section of a config into settings, and saying in plain words what is wrong with it."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from spcli.config.document import Section
from spcli.data.settings import LARGEST, Settings
from spcli.errors import SpcliError, listing, suggest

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
        for field in msgspec.structs.fields(kind):
            key = field.encode_name
            if key in values:
                _check_value(values[key], field.type, f"{section.place(key)}: {subject}: '{key}'")
            elif field.required:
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
            keys = (f"{field.encode_name} ({_in_words(field.type)})" for field in fields)
            return f"a mapping with the keys {listing(keys)}"
    return "another kind of value"


def _limits(low: float | None, high: float | None) -> str:
    if low is None or low == -LARGEST:
        return ""
    if high is None or high == LARGEST:
        return " above 0" if low == 1 / LARGEST else f" of {low:g} or more"
    return f" from {low:,} to {high:,}"
