"""Renaming a dump's tensors to match the other side, as `--map` does."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from spcli.errors import SpcliError, listing, option
from spcli.io.tensors.dumps import UNNAMED, Dump
from spcli.io.tensors.results import INPUT

_SEPARATORS = (".", "/", "_", "-")


def renamed(dump: Dump, names: Mapping[str, str]) -> Dump:
    """Each key of `names` is a tensor's name, a prefix of some, or a pattern with one `*`.

    A whole name wins over a pattern, and a longer pattern over a shorter one. In a folder, every
    file's tensors are renamed.
    """
    patterns = dict(sorted(_patterns(dump, names).values(), key=lambda rule: -len(rule[0])))
    result: Dump = {}
    for key, entry in dump.items():
        folder = key.removesuffix(entry.name)
        spellings = {key: "", entry.name: folder}
        exact = (start + names[name] for name, start in spellings.items() if name in names)
        by_pattern = (
            start + new
            for theirs, ours in patterns.items()
            for name, start in reversed(spellings.items())
            if (new := _applied(theirs, ours, name)) is not None
        )
        if (new_key := next(exact, None) or next(by_pattern, key)) in result:
            raise SpcliError(f"{entry.source}: renaming gives two tensors the name '{new_key}'")
        result[new_key] = entry
    return result


def exact_targets(dump: Dump, names: Mapping[str, str]) -> list[str]:
    """The new names that are not patterns. The user expects a tensor under each."""
    patterns = _patterns(dump, names)
    return [ours for theirs, ours in names.items() if theirs not in patterns]


def _patterns(dump: Dump, names: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Each rule that is a prefix or a pattern, as a pair of patterns with one `*` each."""
    known = {*dump, *(entry.name for entry in dump.values())}
    patterns = {}
    for theirs, ours in names.items():
        rule = option("map", {theirs: ours})
        if theirs in known and ours:
            continue
        if "*" in theirs or "*" in ours:
            if theirs.count("*") != 1 or ours.count("*") > 1 or (ours and "*" not in ours):
                raise SpcliError(f"{rule} needs one * on each side")
            patterns[theirs] = theirs, ours or "*"
        elif not theirs or theirs.endswith(_SEPARATORS):
            patterns[theirs] = f"{theirs}*", f"{ours}*"
        elif not ours or any(name.startswith(f"{theirs}.") for name in known):
            patterns[theirs] = f"{theirs}.*", f"{ours.removesuffix('.')}.*" if ours else "*"
        else:
            continue
        if all(_applied(*patterns[theirs], name) is None for name in known):
            raise SpcliError(f"{rule} matches no tensor of these: {listing(dump, 12)}")
    return patterns


def _applied(theirs: str, ours: str, name: str) -> str | None:
    if (theirs, name) == ("*", INPUT):  # The input has this name on both sides.
        return None
    found = re.fullmatch(re.escape(theirs).replace(r"\*", "(.+)"), name, re.DOTALL)
    return None if found is None else ours.replace("*", found[1])


def renaming_hint(theirs: Collection[str], ours: Collection[str], names: Mapping[str, str]) -> str:
    """Suggest the change of prefix that matches the most names.

    `theirs` are the names in the dump, before the rules in `names` are applied.
    """
    if names and not set(theirs).isdisjoint(set(ours) - {INPUT}):
        return f"The names match without {option('map', dict(names))}: remove it."
    prefixes_by_ending: dict[str, list[str]] = {}
    for name in ours:
        for prefix, ending in _splits(name):
            prefixes_by_ending.setdefault(ending, []).append(prefix)
    votes = Counter(
        (prefix, our_prefix)
        for name in list(theirs)[:200]
        for prefix, ending in _splits(name)
        for our_prefix in prefixes_by_ending.get(ending, ())[:200]
        if prefix != our_prefix
    )
    if not votes:
        return f"Rename them with {option('map', {'THEIRS': 'OURS'})}."
    (prefix, our_prefix), count = votes.most_common(1)[0]
    return f"With {option('map', {f'{prefix}*': f'{our_prefix}*'})}, {count:,} of them would match."


def _splits(name: str) -> list[tuple[str, str]]:
    starts = [0, *(index + 1 for index, mark in enumerate(name[:-1]) if mark in _SEPARATORS)]
    return [(name[:start], name[start:]) for start in starts]


def with_name(dump: Dump, candidates: Sequence[str], source: str) -> Dump:
    """Name a lone array or pair after the only tensor that it can be compared with."""
    if list(dump) != [UNNAMED]:
        return dump
    if len(candidates) != 1:
        raise SpcliError(
            f"{source} holds one tensor without a name, which could be {listing(candidates, 12)}",
            f"Say which with {option('taps', ['NAME'])}.",
        )
    return {candidates[0]: dump[UNNAMED]}
