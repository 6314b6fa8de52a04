"""Expanding blocks, groups and parameters into a flat list of layers with dotted names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from spcli.config.document import Section
from spcli.config.schema import convert, refuse_unknown_keys
from spcli.data.tensor import GRID_AXES
from spcli.errors import SpcliError, located, option, suggest
from spcli.inputs.expression import Expression
from spcli.ops import LAYERS
from spcli.ops.layer import INPUT, Layer

MAX_ENTRIES = 20_000
MAX_NESTING = 32

_ENTRY_KEYS = ("name", "from", "when", "repeat")
_NAME = re.compile(r"[^\x00-\x1f\x7f/\\]{1,200}")


def substitute(value: Any, params: Mapping[str, Any]) -> Any:
    """Replace text that has a `$name` in it by its value."""
    if isinstance(value, list):
        return [substitute(item, params) for item in value]
    if isinstance(value, Section):
        return {key: substitute(item, params) for key, item in value.items()}
    if not isinstance(value, str) or "$" not in value:
        return value
    expression = Expression(value)

    def lookup(name: str) -> Any:
        if not name.startswith("$") or name[1:] not in params:
            known = [f"${known}" for known in params]
            raise SpcliError(f"there is no parameter {name}", suggest(name, known, "parameters"))
        found = params[name[1:]]
        if isinstance(found, list) and not all(map(_is_value_or_offset, found)):
            raise SpcliError(f"{name} is a list of lists, and they are not kernel offsets")
        if not expression.is_name and not isinstance(found, int | float):
            raise SpcliError(f"{name} is {found!r}, and '{value}' needs a number")
        return found

    result = expression.evaluate(lookup)
    if expression.is_name:
        return result
    if not abs(result) < 2**53:
        raise SpcliError(f"'{value}' is too large")
    return int(result) if result == int(result) else result


def _is_value_or_offset(item: Any) -> bool:
    """Any deeper or longer lists would let a few parameters expand without limit."""
    if not isinstance(item, list):
        return True
    return len(item) <= len(GRID_AXES) and all(isinstance(number, int) for number in item)


def substituted(section: Section, params: Mapping[str, Any]) -> dict[str, Any]:
    """A section's values with the parameters filled in. A group's layers wait for their turn."""
    values = {}
    for key, value in section.items():
        with located(section.place(key)):
            values[key] = value if key == "layers" else substitute(value, params)
    return values


def section_at(parent: Section, key: str) -> Section:
    """The mapping under a key that may be left out."""
    value = parent.get(key)
    if value is not None and not isinstance(value, Section):
        raise SpcliError(f"{parent.place(key)}: '{key}' must be a mapping of keys to values")
    return Section(parent.start) if value is None else value


@dataclass(frozen=True)
class _Scope:
    """The names and parameters that are visible inside a group, or one use of a block."""

    prefixes: tuple[str, ...]  # Where names are looked for, innermost first.
    input: str
    params: Mapping[str, Any]


@dataclass
class Expansion:
    blocks: Section
    params: Mapping[str, Any]
    changes: dict[str, dict[str, Any]]  # The overrides not yet applied, by their layer's name.
    layers: list[Layer] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict)
    # Every name, a block's too, and the layer whose result it stands for.
    results: dict[str, str] = field(default_factory=lambda: {INPUT: INPUT})
    _entries: int = 0

    def expand(self, document: Section) -> None:
        self._expand_list(document, _Scope(("",), INPUT, self.params))
        for name in self.changes:
            names = [layer.name for layer in self.layers]
            raise SpcliError(
                f"{option('overrides')}: there is no layer '{name}'", suggest(name, names, "layers")
            )

    def _expand_list(self, owner: Section, scope: _Scope) -> str:
        entries = owner.get("layers")
        if not isinstance(entries, list) or not all(isinstance(e, Section) for e in entries):
            raise SpcliError(
                f"{owner.place('layers')}: 'layers' must be a list of mappings",
                "For example: - {name: stem, op: subm_conv, out: 16, kernel: 3}",
            )
        if len(scope.prefixes) > MAX_NESTING:
            raise SpcliError(
                f"{owner.place()}: blocks nest deeper than the limit of {MAX_NESTING}",
                "Does a block use itself?",
            )
        latest = scope.input
        for position, entry in enumerate(entries):
            latest = self._expand_entry(entry, position, latest, scope)
        return latest

    def _expand_entry(self, entry: Section, position: int, latest: str, scope: _Scope) -> str:
        self._count(entry)
        values = substituted(entry, scope.params)
        local = str(values.pop("name", position))
        name = scope.prefixes[0] + local
        subject = f"layer '{name}'"
        stated = values.pop("from", None)
        with located(f"{entry.place('from')}: {subject}"):
            references = stated if isinstance(stated, list) else [] if stated is None else [stated]
            sources = [self._resolve(reference, scope) for reference in references] or [latest]
        when, repeat = values.pop("when", True), values.pop("repeat", None)
        if not isinstance(when, int | float):
            raise SpcliError(f"{entry.place('when')}: {subject}: 'when' must be true or false")
        if repeat is not None and (type(repeat) is not int or repeat < 0):
            raise SpcliError(f"{entry.place('repeat')}: {subject}: 'repeat' must be a count")
        if not when:
            return self._define(name, sources[0], entry)
        if repeat is None:
            return self._expand_once(entry, values, name, sources, scope)
        for index in range(repeat):
            self._count(entry)
            numbered = name.replace("#", str(index)) if "#" in local else f"{name}.{index}"
            sources = [self._expand_once(entry, values, numbered, sources, scope), *sources[1:]]
        return sources[0] if "#" in local else self._define(name, sources[0], entry)

    def _count(self, entry: Section) -> None:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise SpcliError(f"{entry.place()}: the config grows past {MAX_ENTRIES:,} entries")

    def _expand_once(
        self, entry: Section, values: dict[str, Any], name: str, sources: list[str], scope: _Scope
    ) -> str:
        subject = f"layer '{name}'"
        if "block" not in values and "layers" not in values:
            if name in self.changes:
                return self._expand_changed(self._layer(entry, values, name, sources, scope))
            self.layers.append(self._layer(entry, values, name, sources, scope))
            return self._define(name, name, entry)
        if len(sources) > 1:
            raise SpcliError(
                f"{entry.place('from')}: {subject}: a block or group has one input",
                "Pass the names of others as parameters.",
            )
        inner = replace(scope, prefixes=(f"{name}.", *scope.prefixes), input=sources[0])
        if "block" not in values:
            refuse_unknown_keys(values, (*_ENTRY_KEYS, "layers"), entry, subject)
            return self._define(name, self._expand_list(entry, inner), entry)
        block, params = self._bind_block(entry, values, subject)
        return self._define(name, self._expand_list(block, replace(inner, params=params)), entry)

    def _expand_changed(self, layer: Layer) -> str:
        """Apply overrides to one layer. The names in them are whole, as at the top level."""
        entry = Section(option("overrides"))
        entry.update(msgspec.json.decode(msgspec.json.encode(layer)))
        entry.update(self.changes.pop(layer.name))
        return self._expand_entry(entry, 0, INPUT, _Scope(("",), INPUT, self.params))

    def _bind_block(
        self, entry: Section, values: dict[str, Any], subject: str
    ) -> tuple[Section, dict[str, Any]]:
        kind = str(values["block"])
        if kind not in self.blocks:
            raise SpcliError(
                f"{entry.place('block')}: {subject}: there is no block '{kind}'",
                suggest(kind, self.blocks, "blocks"),
            )
        block = section_at(self.blocks, kind)
        refuse_unknown_keys(block, ("params", "layers"), block, f"block '{kind}'")
        defaults = section_at(block, "params")
        refuse_unknown_keys(values, (*_ENTRY_KEYS, "block", *defaults), entry, subject)
        params = dict(self.params)
        for key, default in defaults.items():
            with located(f"{defaults.place(key)}: block '{kind}'"):
                if key in (*_ENTRY_KEYS, "block", "layers"):
                    raise SpcliError(f"'{key}' cannot be a parameter's name")
                params[key] = values[key] if key in values else substitute(default, params)
            if key not in values and default is None:
                raise SpcliError(f"{entry.place()}: {subject}: the block '{kind}' needs '{key}'")
        return block, params

    def _layer(
        self, entry: Section, values: dict[str, Any], name: str, sources: list[str], scope: _Scope
    ) -> Layer:
        subject = f"layer '{name}'"
        if "op" not in values:
            raise SpcliError(
                f"{entry.place()}: {subject} has no 'op', 'block' or 'layers'",
                f"Add one of them. Its keys are: {', '.join(entry)}.",
            )
        settings = {**values, "name": name, "from": sources}
        op = str(settings.pop("op"))
        if op not in LAYERS:
            raise SpcliError(
                f"{entry.place('op')}: {subject}: unknown op '{op}'",
                suggest(op, LAYERS, "ops"),
            )
        # An override that changes the op removes the old op's settings with null.
        known = LAYERS[op].__struct_encode_fields__
        settings = {k: v for k, v in settings.items() if v is not None or k in known}
        for key in settings.keys() & LAYERS[op].layer_settings:
            with located(f"{entry.place(key)}: {subject}"):
                settings[key] = self._resolve(settings[key], scope)
        layer = convert(LAYERS[op], settings, entry, subject)
        with located(f"{entry.place('from')}: {subject}"):
            layer.check_input_count()
        return layer

    def _resolve(self, reference: Any, scope: _Scope) -> str:
        if reference == INPUT:
            return scope.input
        for prefix in scope.prefixes:
            if f"{prefix}{reference}" in self.results:
                return self.results[f"{prefix}{reference}"]
        visible = [name.removeprefix(scope.prefixes[0]) for name in reversed(self.results)]
        raise SpcliError(
            f"no earlier layer is named '{reference}'", suggest(reference, visible, "earlier names")
        )

    def _define(self, name: str, result: str, entry: Section) -> str:
        place = entry.place("name")
        if name in (INPUT, "all") or name.endswith(f".{INPUT}") or not _NAME.fullmatch(name):
            raise SpcliError(
                f"{place}: {name[:60]!r} cannot be a layer's name",
                "'input' and 'all' are taken, and a name has at most 200 characters and no slash.",
            )
        if name in self.results:
            raise SpcliError(
                f"{place}: the name '{name}' is taken, on {self.places[name]}", "Choose another."
            )
        self.results[name] = result
        self.places[name] = entry.place()
        return result
