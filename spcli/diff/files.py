"""Two saved results or dumps against each other, with no config and so no bound."""

from collections.abc import Sequence

from spcli.data.precision import Precision, coarsest
from spcli.diff.align.layout import Layout, declared_rows
from spcli.diff.align.rows import Rows
from spcli.diff.align.sites import sorted_unique, with_zeros
from spcli.diff.boxes import compare_boxes, holds_boxes
from spcli.diff.declared import Declared
from spcli.diff.findings import Comparison, Progress, missing_tensor, no_progress
from spcli.diff.tensors import judge_rows
from spcli.errors import SpcliError, listing, located, option
from spcli.io.tensors.dumps import Dump, Entry
from spcli.io.tensors.names import exact_targets, renamed, renaming_hint, with_name
from spcli.io.tensors.results import INPUT
from spcli.io.tensors.saved import Saved, open_saved


def compare_sides(
    first: Saved,
    second: Saved,
    declared: Declared,
    taps: Sequence[str] = (),
    progress: Progress = no_progress,
) -> Comparison:
    if holds_boxes(first) or holds_boxes(second):
        if taps or declared != Declared(precision=declared.precision):
            raise SpcliError(
                f"of the options for tensors, boxes take only {option('their_precision')}"
            )
        return compare_boxes(first, second, declared.precision or Precision.FP32)
    (a, source_a), (b, source_b) = open_saved(first, "A"), open_saved(second, "B")
    named = [*taps, *exact_targets(b, declared.names)]
    b = renamed(b, declared.names)
    a, b = with_name(a, list(taps or b), source_a), with_name(b, list(taps or a), source_b)
    # spcli's own results list their tensors in the order of the layers.
    ordered = b | a if _is_ours(b) and not _is_ours(a) else a | b
    keys = [key for key in ordered if not taps or _is_among(key, taps)]
    both = [key for key in keys if key in a and key in b]
    comparison = Comparison(
        only_in_a=[key for key in keys if key not in b],
        only_in_b=[key for key in keys if key not in a],
        compared=len(both),
        not_compared=[key for key in keys if key not in a or key not in b],
        notes=list(dict.fromkeys(note for key in both for note in _notes(a[key], b[key]))),
    )
    # That two runs had the same input says nothing of their results.
    only_inputs = all(_is_among(key, [INPUT]) for key in both)
    if not both or (only_inputs and comparison.only_in_a and comparison.only_in_b):
        raise SpcliError(
            f"no {'result' if both else 'tensor'} has the same name on both sides, so there is "
            f"nothing to compare. {source_a} holds {listing(a, 12)}, and {source_b} "
            f"{listing(b, 12)}",
            renaming_hint(b, list(a)),
        )

    advance, likely, findings = progress(len(both)), Layout(), comparison.findings
    for key in keys:
        if key in a and key in b:
            precision = coarsest(Declared().precision_of(a[key]), declared.precision_of(b[key]))
            rows = _read_rows(a[key], b[key], declared.layout)
            finding, likely = judge_rows(key or "tensor", *rows, precision, likely)
            if comparison.first_difference is not None:  # Only the first is plotted.
                finding.places = None
            findings.append(finding)
            advance()
            continue
        entry, (other, source) = ordered[key], (b, source_b) if key in a else (a, source_a)
        if _is_among(key, named):
            findings.append(missing_tensor(key, source, "which you named"))
        elif entry.is_output and any(entry.config == e.config for e in other.values()):
            findings.append(missing_tensor(key, source, "which is an output"))
    for name in named:
        if not any(_is_among(key, [name]) for key in ordered):
            findings.append(missing_tensor(name, "Each side", "which you named"))
    comparison.refuse_if_all_empty()
    return comparison


def _is_ours(dump: Dump) -> bool:
    return any(entry.meta for entry in dump.values())


def _is_among(key: str, names: Sequence[str]) -> bool:
    """In a folder, a tensor's key starts with its file's name."""
    return key in names or key.rpartition("/")[2] in names


def _read_rows(first: Entry, second: Entry, layout: Layout) -> tuple[Rows, Rows]:
    """A dense array takes its axes and channels from the sparse tensor that it is compared with."""
    stored_a, stored_b = first.read(), second.read()
    plain = Layout(channels=layout.channels if stored_b.coords is not None else None)
    if stored_a.coords is None and stored_b.coords is not None:
        with located(second):
            b = declared_rows(stored_b, layout, None)
        with located(first):
            a = declared_rows(stored_a, plain, b)
        return with_zeros(a, sorted_unique(b)[0].coords), b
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
