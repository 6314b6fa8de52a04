"""`key.path=value`, applied to a config before it is checked."""

from typing import Any

from spcli.config.document import Section, parse_value
from spcli.errors import SpcliError, located, option, suggest

# Where a document keeps the overrides of layers inside blocks, until those layers are expanded.
INNER_LAYERS = "overrides of inner layers"


def apply_override(document: Section, assignment: str) -> None:
    """Change the document in place. In a list, a step of the path is a name or a position."""
    path, equals, text = assignment.partition("=")
    place = option("overrides")
    with located(option("overrides", [assignment[:80]])):
        steps = path.strip().split(".")
        if not equals or "" in steps:
            example = option("overrides", ["voxelize.size=0.1"])
            raise SpcliError("this is not key.path=value", f"For example: {example}")
        if "," in text and not text.lstrip().startswith(("[", "{", '"', "'")):
            text = f"[{text}]"
        value = parse_value(text, steps[-1], place)
        node: Any = document
        if _names_inner_layer(document, steps):
            changes = document.setdefault(INNER_LAYERS, {})
            changes.setdefault(".".join(steps[1:-1]), {})[steps[-1]] = value
            return
        while True:
            key, steps = _next_key(node, steps)
            if not steps:
                break
            if isinstance(node, Section) and node.get(key) is None:
                node[key] = Section(place)
                node.places[key] = place
            node = node[key]
        node[key] = value
        if isinstance(node, Section):
            node.places[key] = place


def _names_inner_layer(document: Section, steps: list[str]) -> bool:
    """Whether the path is `layers.NAME.key`, for a layer that a block, group or repeat makes."""
    entries = document.get("layers")
    if steps[0] != "layers" or len(steps) < 3 or not isinstance(entries, list):
        return False
    try:
        index, rest = _next_key(entries, steps[1:])
    except SpcliError:
        return True
    if len(rest) < 2 or not isinstance(entry := entries[index], Section):
        return False
    return not isinstance(entry.get(rest[0]), list | Section)


def _next_key(node: Any, steps: list[str]) -> tuple[Any, list[str]]:
    if isinstance(node, Section):
        return steps[0], steps[1:]
    if not isinstance(node, list):
        raise SpcliError(f"there is no '{steps[0]}' inside the value {node!r}")
    names = [str(item.get("name", "")) if isinstance(item, Section) else "" for item in node]
    for taken in range(len(steps), 0, -1):  # A name may have dots of its own.
        if (name := ".".join(steps[:taken])) in names:
            return names.index(name), steps[taken:]
    if steps[0] in map(str, range(len(node))):
        return int(steps[0]), steps[1:]
    entries = [name or str(index) for index, name in enumerate(names)]
    raise SpcliError(f"the list has no entry '{steps[0]}'", suggest(steps[0], entries, "entries"))
