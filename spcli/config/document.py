"""YAML as plain values that remember their lines.

PyYAML parses; the values are built here, so that `1e-3` is a number, a repeated key is an error,
no tag makes an object, and neither nesting nor aliases can blow up.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from spcli.errors import SpcliError

MAX_BYTES = 4 << 20
MAX_DEPTH = 64
MAX_VALUES = 500_000

# These keys' values are names, so `0.10` there is not the number 0.1.
_NAME_KEYS = {"name", "from", "undo", "outputs", "block", "aliases", "weights"}
_NAME_KEYS |= {"extends", "rename", "prefix", "layout"}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS_FOR_NOTHING = ("", "~", "null")
_INFINITE = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,30}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


class Section(dict[str, Any]):
    """A mapping, with the place where it starts and the place of each key, such as "line 3"."""

    def __init__(self, start: str = "the config") -> None:
        super().__init__()
        self.start = start
        self.places: dict[str, str] = {}

    def place(self, key: str | None = None) -> str:
        return self.places.get(key or "", self.start)


def parse_document(text: str, file: str = "") -> Any:
    """Parse YAML. `file` is added to each place, for a base that the config extends."""
    return _parse(text, lambda line: f"line {line} of {file}" if file else f"line {line}", False)


def parse_value(text: str, key: str, place: str) -> Any:
    """Parse the value of one key, which was given at `place` and not in a file."""
    return _parse(text, lambda _: place, key in _NAME_KEYS)


def _parse(text: str, place_of: Callable[[int], str], as_name: bool) -> Any:
    try:
        events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        return _Builder(events, place_of).document(as_name)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        context = f" ({error.context}{start})" if error.context else ""
        hint = "YAML is indented with spaces, not tabs." if "\t" in text else ""
        raise SpcliError(f"{line}this is not valid YAML: {error.problem}{context}", hint) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise SpcliError(f"this is not valid YAML: {str(error).splitlines()[0]}") from None


class _Builder:
    def __init__(self, events: Iterator[Any], place_of: Callable[[int], str]) -> None:
        self._events = events
        self._place_of = place_of
        self._anchors: dict[str, Any] = {}
        self._values = 0

    def document(self, as_name: bool) -> Any:
        documents = [
            self._build(next(self._events), 0, as_name)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        documents = [document for document in documents if document is not None]
        if len(documents) > 1:
            raise SpcliError(f"the file holds {len(documents)} YAML documents, not one")
        return documents[0] if documents else None

    def _place(self, event: Any) -> str:
        return self._place_of(event.start_mark.line + 1)

    def _count(self, depth: int, place: str) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise SpcliError(f"{place}: values nest deeper than the limit of {MAX_DEPTH}")
        if self._values > MAX_VALUES:
            raise SpcliError(f"{place}: there are more than the limit of {MAX_VALUES:,} values")

    def _build(self, event: Any, depth: int, as_name: bool) -> Any:
        place = self._place(event)
        self._count(depth, place)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise SpcliError(f"{place}: no anchor &{event.anchor} ends before this line")
            return self._copy(self._anchors[event.anchor], depth, place)
        if event.tag not in (None, "!", "tag:yaml.org,2002:str", "tag:yaml.org,2002:float"):
            raise SpcliError(f"{place}: a config takes no tags, such as {event.tag}")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.style or event.tag == "tag:yaml.org,2002:str"
            value = event.value if is_text else _scalar(event.value, as_name)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._build(item, depth + 1, as_name) for item in self._children()]
        else:
            value = self._section(place, depth, as_name)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _section(self, place: str, depth: int, as_name: bool) -> Section:
        section = Section(place)
        for event in self._children():
            here = self._place(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise SpcliError(f"{here}: a key must be a plain word")
            key = event.value
            if key in section:
                raise SpcliError(
                    f"{here}: the key '{key}' is given twice, first on {section.place(key)}"
                )
            section[key] = self._build(next(self._events), depth + 1, as_name or key in _NAME_KEYS)
            section.places[key] = here
        merged = section.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, Section):
                raise SpcliError(f"{section.place('<<')}: only mappings can be merged with <<")
            for key, value in other.items():
                section.setdefault(key, value)
        return section

    def _copy(self, value: Any, depth: int, place: str) -> Any:
        self._count(depth, place)
        if isinstance(value, list):
            return [self._copy(item, depth + 1, place) for item in value]
        if not isinstance(value, Section):
            return value
        section = Section(value.start)
        section.places = dict(value.places)
        section.update({key: self._copy(item, depth + 1, place) for key, item in value.items()})
        return section


def _scalar(text: str, as_name: bool) -> Any:
    lower = text.lower()
    if lower in _WORDS_FOR_NOTHING:
        return None
    if as_name:
        return text
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(lower, _INFINITE.get(lower, text))
