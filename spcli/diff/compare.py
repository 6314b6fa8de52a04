"""`compare`: two saved results or dumps, with no config and so with no error bound."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from typing_extensions import Unpack

from spcli.data.precision import Precision, coarsest
from spcli.data.rows import Rows
from spcli.diff.align import Aligned, align_as_declared, align_both, sorted_unique, with_zeros
from spcli.diff.boxes import box_frames, compare_boxes
from spcli.diff.judge import drift, judge
from spcli.diff.layout import Declared, Layout, TheirKeywords, declare, declared_rows
from spcli.diff.malformed import row_count_finding
from spcli.diff.report import DiffReport, Finding, missing_tensor
from spcli.errors import SpcliError, listing, located, option
from spcli.io.files import guard_writes
from spcli.io.tensors.dumps import UNNAMED, Dump, Entry, RowCountError, Saved, is_path, open_saved
from spcli.io.tensors.names import exact_targets, renamed, renaming_hint, with_name
from spcli.io.tensors.results import INPUT
from spcli.progress import progress


def compare(
    a: Saved, b: Saved, *, taps: Iterable[str] = (), **theirs: Unpack[TheirKeywords]
) -> DiffReport:
    """Compare two sets of tensors by coordinate, or two sets of boxes, as `spcli compare` does.

    Args:
        a: A file or folder, what `read_results` returns, a mapping from names to tensors, or one
            tensor. A tensor is a `SparseTensor`, a pair (coords, features) of NumPy or torch
            arrays, or a dense array. Boxes are a file, a folder, or what `Model.detect` returns.
        b: The other side, in any of the same forms. The `their_` keywords describe it.
        taps: Compare only the tensors of these names.
        their_precision: "fp32", "tf32", "fp16", "bf16" or "int8". The default is what the file
            states, or else "fp32". It is the only keyword that boxes take.
        their_axes: The order of the coordinates, such as "zyx". The default is "xyz".
        their_batch: Where the batch column is: "first" (the default), "last" or "none".
        their_scale: The factor from `a`'s coordinates to `b`'s: a number, one for each axis, or
            "stride" for each tensor's stride.
        their_channels: Where a dense array has its channels: "first" or "last".
        map: Renames `b`'s tensors, as in {"x_conv2": "conv2"} or {"backbone.*": "*"}.

    Raises:
        SpcliError: If a side cannot be read, or the sides have no values to compare.
    """
    return compare_sides(a, b, declare(**theirs), [taps] if isinstance(taps, str) else list(taps))


def compare_sides(
    first: Saved,
    second: Saved,
    declared: Declared,
    taps: Sequence[str] = (),
    plot: Path | None = None,
) -> DiffReport:
    guard_writes([plot])
    frames_a, frames_b = box_frames(first), box_frames(second)
    if frames_a or frames_b:
        if not (frames_a and frames_b):
            letter, side = ("B", second) if frames_a else ("A", first)
            with located(side if is_path(side) else letter):
                if is_path(side):
                    Path(side).stat()  # Report a missing file as missing.
                raise SpcliError("it holds no boxes, and the other side does")
        if taps or declared != Declared(precision=declared.precision):
            raise SpcliError(
                f"of the options for tensors, boxes take only {option('their_precision')}"
            )
        report = compare_boxes(frames_a, frames_b, declared.precision or Precision.FP32)
    else:
        report = _compare_tensors(first, second, declared, taps)
    if plot is not None:
        from spcli.diff.plot import plot_comparison  # It imports matplotlib.

        plot_comparison(report, (str(first), str(second)), plot)
    return report.without_places()


def _compare_tensors(
    first: Saved, second: Saved, declared: Declared, taps: Sequence[str]
) -> DiffReport:
    (a, source_a), (b, source_b) = open_saved(first, "A"), open_saved(second, "B")
    named = [*taps, *exact_targets(b, declared.names)]
    saved_names, b = list(b), renamed(b, declared.names)
    a, b = with_name(a, list(taps or b), source_a), with_name(b, list(taps or a), source_b)
    # spcli's own results list their tensors in the order of the layers.
    ordered = b | a if _is_ours(b) and not _is_ours(a) else a | b
    keys = [key for key in ordered if not taps or _is_among(key, taps)]
    both = [key for key in keys if key in a and key in b]
    report = DiffReport(
        tensors_only_a=[key for key in keys if key not in b],
        tensors_only_b=[key for key in keys if key not in a],
        compared=len(both),
        not_compared=[key for key in keys if key not in a or key not in b],
        notes=list(dict.fromkeys(note for key in both for note in _notes(a[key], b[key]))),
    )
    # That two runs had the same input says nothing of their results.
    only_inputs = all(_is_among(key, [INPUT]) for key in both)
    if not both or (only_inputs and report.not_compared):
        hint = f"To compare the inputs alone, pass {option('taps', [INPUT])}. " if both else ""
        raise SpcliError(
            f"no {'result' if both else 'tensor'} has the same name on both sides, so there is "
            f"nothing to compare. {source_a} holds {listing(a, 12)}, and {source_b} "
            f"{listing(b, 12)}",
            hint + renaming_hint(saved_names, list(a), declared.names),
        )

    likely, findings = Layout(), report.tensors
    in_other_files = {ordered[key].name for key in both if key != ordered[key].name} - {UNNAMED}
    configs_a, configs_b = ({entry.config for entry in side.values()} for side in (a, b))
    with progress("tensors", len(keys)) as advance:
        for key in keys:
            entry = ordered[key]
            lacking, configs = (source_b, configs_b) if key in a else (source_a, configs_a)
            if key in a and key in b:
                precision = coarsest(a[key].precision, declared.precision or b[key].precision)
                try:
                    sides = align_as_declared(
                        partial(_aligned, a[key], b[key]), declared.layout, likely
                    )
                except RowCountError as error:
                    finding = _malformed(key, error, a, b, declared.layout, precision)
                else:
                    finding, likely = judge(key or "tensor", sides, precision), sides.layout
                    finding.drift = drift(sides.a, sides.b)
                if not report.agrees:  # Only the first is plotted.
                    finding = replace(finding, places=None)
                elif finding.differs:
                    report.notes += declared.override_notes(b[key])
                findings.append(finding)
            elif _is_among(key, named):
                findings.append(missing_tensor(key, lacking, "which you named"))
            elif entry.is_output and entry.config in configs:
                findings.append(missing_tensor(key, lacking, "which is an output"))
            elif entry.name in in_other_files:
                findings.append(missing_tensor(key, lacking, "which its other files have"))
            advance()
    for name in named:
        if not any(_is_among(key, [name]) for key in ordered):
            findings.append(missing_tensor(name, "Each side", "which you named"))
    report.require_values()
    return report


def _malformed(
    key: str, error: RowCountError, a: Dump, b: Dump, layout: Layout, precision: Precision
) -> Finding:
    def readable(dump: Dump, keys: Iterable[str]) -> Iterator[tuple[str, Rows]]:
        for each in keys:
            with suppress(SpcliError):
                if not dump[each].is_dense:
                    yield each, dump[each].read()

    side, other = ("A", b) if error.entry is a[key] else ("B", a)
    expected = dict(readable(other, [key])).get(key)
    others = ((name, rows.coords) for dump in (a, b) for name, rows in readable(dump, dump))
    return row_count_finding(key or "tensor", side, error, layout, expected, others, precision)


def _is_ours(dump: Dump) -> bool:
    return any(entry.meta for entry in dump.values())


def _is_among(key: str, names: Sequence[str]) -> bool:
    """In a folder, a tensor's key starts with its file's name."""
    return key in names or key.rpartition("/")[2] in names


def _aligned(first: Entry, second: Entry, layout: Layout, likely: Layout) -> Aligned:
    """A dense array takes its axes and channels from the sparse tensor that it is compared with."""
    plain = Layout(channels=None if second.is_dense else layout.channels)
    if first.is_dense and not second.is_dense:
        b = declared_rows(second, layout, None)
        a = with_zeros(declared_rows(first, plain, b), sorted_unique(b)[0].coords)
    else:
        a = declared_rows(first, plain, None)
        b = declared_rows(second, layout, None if first.is_dense else a)
    return align_both(a, b, likely)


def _notes(a: Entry, b: Entry) -> list[str]:
    made_with = {
        "input files": (a.hash_of("input"), b.hash_of("input")),
        "configs": (a.config, b.config),
        "weights": (a.hash_of("weights"), b.hash_of("weights")),
    }
    different = (what for what, (x, y) in made_with.items() if x and y and x != y)
    return [f"The two sides were made with different {what}." for what in different]
