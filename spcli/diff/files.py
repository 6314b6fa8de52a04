"""Two saved results or dumps against each other, with no config and so no bound."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from spcli.data.precision import coarsest
from spcli.diff.comparison import Comparison, lacking
from spcli.diff.judge import Finding, Standard, drift, in_order, judge, reconcile, with_zeros
from spcli.diff.layout import Layout, declared_rows
from spcli.diff.rows import Rows
from spcli.diff.sides import Declared
from spcli.errors import SpcliError, listing, located
from spcli.io.tensors.dumps import UNNAMED, Dump, Entry, open_dump, renamed
from spcli.io.tensors.results import INPUT


def compare_files(
    first: str,
    second: str,
    declared: Declared,
    taps: Sequence[str] = (),
    progress: Callable[[int], Callable[[], None]] = lambda _: lambda: None,
) -> Comparison:
    a, b = open_dump(first), renamed(open_dump(second), declared.names)
    a, b = _named(a, b, taps, first), _named(b, a, taps, second)
    ordered = (
        (b | a) if any(e.meta for e in b.values()) > any(e.meta for e in a.values()) else a | b
    )
    named = [*taps, *declared.names.values()]

    def is_among(key: str, names: Sequence[str]) -> bool:
        return key in names or key.rpartition("/")[2] in names

    keys = [key for key in ordered if not taps or is_among(key, taps)]
    comparison = Comparison(
        only_in_a=[key for key in keys if key not in b],
        only_in_b=[key for key in keys if key not in a],
    )
    both = [key for key in keys if key in a and key in b]
    # That two runs had the same input says nothing of their results.
    only_inputs = all(is_among(key, [INPUT]) for key in both)
    if not both or (only_inputs and comparison.only_in_a and comparison.only_in_b):
        raise SpcliError(
            f"no {'result' if both else 'tensor'} has the same name on both sides, so there is "
            f"nothing to compare. {first} holds {listing(a, 12)}, and {second} {listing(b, 12)}",
            "Rename the second's with --map THEIRS=OURS.",
        )
    advance, likely = progress(len(both)), Layout()
    for key in keys:
        if key in a and key in b:
            finding, likely = _compare(key or "tensor", a[key], b[key], declared, likely)
            if comparison.first_difference is not None:  # Only the first is plotted.
                finding.places = None
            comparison.findings.append(finding)
            advance()
            continue
        entry, (other, source) = ordered[key], (b, second) if key in a else (a, first)
        if is_among(key, named):
            comparison.findings.append(lacking(key, source, "which you named"))
        elif entry.is_output and any(entry.config == e.config for e in other.values()):
            comparison.findings.append(lacking(key, source, "which is an output"))
    for name in named:
        if not any(is_among(key, [name]) for key in ordered):
            comparison.findings.append(lacking(name, "Each side", "which you named"))
    comparison.refuse_if_vacuous()
    comparison.notes = list(dict.fromkeys(n for key in both for n in _notes(a[key], b[key])))
    return comparison


def _named(dump: Dump, other: Dump, taps: Sequence[str], source: str) -> Dump:
    """A lone array or pair takes the name of the one tensor that it can be compared with."""
    if list(dump) != [UNNAMED]:
        return dump
    if len(names := list(taps or other)) != 1:
        raise SpcliError(
            f"{source} holds one tensor without a name, which could be {listing(names, 12)}",
            "Say which with --tap NAME.",
        )
    return {names[0]: dump[UNNAMED]}


def _compare(
    name: str, first: Entry, second: Entry, declared: Declared, likely: Layout
) -> tuple[Finding, Layout]:
    a, given = _rows(first, second, declared.layout)
    if lacks_batch := a.coords.shape[1] + 1 == given.coords.shape[1]:
        a = replace(a, coords=Layout(batch="none").columns(a.coords))
    a, disorder = in_order(a, given)
    b = reconcile(a, given, likely)
    if lacks_batch and (b.rows.find(a.coords) >= 0).any():
        disorder["batch_column"] = f"{first.source} has no batch column: put one first."
    precision = coarsest(declared.precision_of(second), Declared().precision_of(first))
    finding = judge(name, a, replace(b, causes=disorder | b.causes), Standard(precision))
    finding.drift = drift(a, b.rows)
    return finding, b.layout


def _rows(first: Entry, second: Entry, layout: Layout) -> tuple[Rows, Rows]:
    """A dense array is read in the light of the sparse tensor that it is compared with."""
    stored_a, stored_b = first.read(), second.read()
    plain = Layout(channels=layout.channels if stored_b.coords is not None else None)
    if stored_a.coords is None and stored_b.coords is not None:
        with located(second):
            b = declared_rows(stored_b, layout, None)
        with located(first):
            a = declared_rows(stored_a, plain, b)
        return with_zeros(a, in_order(b)[0].coords), b
    with located(first):
        a = declared_rows(stored_a, plain, None)
    with located(second):
        return a, declared_rows(stored_b, layout, None if stored_a.coords is None else a)


def _notes(a: Entry, b: Entry) -> list[str]:
    def stated(entry: Entry, key: str) -> object:
        value = entry.meta.get(key)
        return value.get("sha256") if isinstance(value, dict) and key != "config" else value

    return [
        f"The two were made with different {what}."
        for key, what in (("input", "input files"), ("config", "configs"), ("weights", "weights"))
        if None not in (values := (stated(a, key), stated(b, key))) and values[0] != values[1]
    ]
