"""Printing the reports of diff, compare and check, and their exit codes."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from spcli.cli import output
from spcli.diff.align import LAYOUT_CAUSES
from spcli.diff.report import DiffReport, Finding, WorstSite, worst_verdict
from spcli.errors import listing

if TYPE_CHECKING:
    from spcli.diff.model import JudgedFile

STYLES = {"identical": "green", "rounding": "green", "precision": "yellow", "mismatch": "bold red"}
_MEANINGS = {
    "identical": "the same sites and the same bits",
    "rounding": "within what the declared precision explains",
    "precision": "of the size and spread that a lower precision gives. --allow accepts this",
    "mismatch": "a real difference",
}


def files_json(files: Sequence["JudgedFile"], is_batch: bool) -> dict[str, Any]:
    """A batch's report has the worst verdict, and the tensors of all its files."""
    entries: list[dict[str, Any]] = [dict(file) for file in files]
    for entry in entries:
        entry |= entry.pop("report").as_dict() if "report" in entry else {}
    if not is_batch:
        return entries[0]
    reports = _reports(files)
    return {
        "verdict": worst_verdict(report.verdict for report in reports) if reports else None,
        "first_difference": next(filter(None, (r.first_difference for r in reports)), None),
        "tensors": [{**t, "file": e["path"]} for e in entries for t in e.pop("tensors", ())],
        "files": entries,
    }


def _reports(files: Sequence["JudgedFile"]) -> list[DiffReport]:
    return [file["report"] for file in files if "report" in file]


def add_confirming_command(report: DiffReport, arguments: Sequence[str]) -> None:
    """`arguments` are those of the diff that made the report."""
    if overrides := dict.fromkeys(each for tensor in report.tensors for each in tensor.reproduce):
        sets = (word for each in overrides for word in ("--set", each))
        report.details["confirm"] = shlex.join(["spcli", *arguments, *sets])


def exit_code(report: DiffReport, allow: bool = False) -> int:
    return int(report.verdict == "mismatch" or (report.verdict == "precision" and not allow))


def files_exit_code(files: Sequence["JudgedFile"], allow: bool = False) -> int:
    """A difference outranks a file that failed. If all failed, nothing was compared."""
    if not (reports := _reports(files)):
        return 2
    return max(exit_code(report, allow) for report in reports) or 3 * (len(reports) < len(files))


def _small(value: float | None) -> str | None:
    if value is None:
        return None
    return f"{value:.2g}" if value == 0 or 0.01 <= value < 100 else f"{value:.1e}"


def _is_unbounded(tensor: Finding) -> bool:
    return bool(tensor.error_over_bound) and not tensor.bounded


def _cause_names(tensor: Finding) -> str:
    return ", ".join([*tensor.causes, "unknown"] if tensor.remarks else tensor.causes)


def print_tensors(report: DiffReport, kind: str = "layer", with_drift: bool = True) -> None:
    def cells(tensor: Finding) -> dict[str, object]:
        ratio = _small(tensor.error_over_bound)
        return {
            kind: tensor.name,
            "sites A>": tensor.sites_a,
            "sites B>": tensor.sites_b,
            "max error>": _small(tensor.max_abs),
            "relative L2>": _small(tensor.relative_l2),
            "error/bound>": f"~{ratio}" if _is_unbounded(tensor) else ratio,
            **({"drift>": _small(tensor.drift)} if with_drift else {}),
            "verdict": tensor.verdict,
            "causes": _cause_names(tensor),
        }

    if rows := [cells(tensor) for tensor in report.tensors]:
        output.print_table(list(rows[0]), [list(row.values()) for row in rows], styles=STYLES)
    if any(map(_is_unbounded, report.tensors)):
        output.say("", "~ Judged end to end, against a share of the tensor's largest value.")
    for side, names in (("A", report.tensors_only_a), ("B", report.tensors_only_b)):
        if names:
            output.say(f"Only in {side}: {listing(names, 12)}.")


def print_conclusion(report: DiffReport, kind: str = "layer") -> None:
    """The notes, the first difference and the verdict."""
    for note in report.notes:
        output.say(note)
    differing = [t for t in report.tensors if t.differs]
    if differing:
        _print_difference("The first difference", differing[0])
        # Neither a layout nor an untraced step should hide a fault that comes after it.
        expected = {*LAYOUT_CAUSES, "row_order", "untraced"}
        deeper = [t for t in differing if t.remarks or not set(t.causes) <= expected]
        if deeper and deeper[0] is not differing[0]:
            apart = "untraced steps" if "untraced" in differing[0].causes else "the layout"
            _print_difference(f"Apart from {apart}, the first difference", deeper[0])
    if "confirm" in report.details:
        output.say(f"To confirm, run: {report.details['confirm']}")
    _print_verdict([report], kind)


def _print_verdict(reports: Sequence[DiffReport], kind: str) -> None:
    output.say()
    verdict = worst_verdict(report.verdict for report in reports)
    line = f"Verdict: {verdict}, {_MEANINGS[verdict]}."
    if skipped := [name for report in reports for name in report.not_compared]:
        total = len(skipped) + sum(report.compared for report in reports)
        lacking = [name for report in reports for name in report.tensors_only_a]
        names = listing(dict.fromkeys(lacking or skipped), 3)
        line += f" Not compared: {len(skipped):,} of {total:,} {kind}s"
        line += f", and B lacks {names}." if lacking else f" ({names})."
    output.say(line)


def _print_difference(subject: str, tensor: Finding) -> None:
    starts = ", ".join(f"'{name}'" for name in tensor.judged_from)
    place = f"between {starts} and" if starts else "at"
    output.say("", f"{subject} is {place} '{tensor.name}'.")
    if tensor.only_a or tensor.only_b:
        output.say(f"Sites only in A: {tensor.only_a:,}. Only in B: {tensor.only_b:,}.")
    if tensor.worst_sites:
        output.say()
        headers = ("worst sites", "channel>", "A>", "B>", "allowed>")
        output.print_table(headers, map(_site_row, tensor.worst_sites))
        output.say()
    for cause, fix in zip(tensor.causes, tensor.mends, strict=True):
        if cause != "row_order":
            output.say(f"Cause: {cause}. {fix}")
    for remark in tensor.remarks:
        output.say(remark)


def _site_row(site: WorstSite) -> tuple[object, ...]:
    if site["only"]:
        presence = ("present" if site["only"] == side else "absent" for side in "ab")
        return site["site"], None, *presence, None
    values = (f"{value:.9g}" for value in (site["a"], site["b"]))
    return site["site"], site["channel"], *values, _small(site["tolerance"])


def print_files(files: Sequence["JudgedFile"]) -> None:
    def row(file: "JudgedFile") -> tuple[object, ...]:
        if (report := file.get("report")) is None:
            return file["path"], file["status"], None, None, None, ""
        worst = max(report.tensors, key=lambda tensor: tensor.error_over_bound or 0)
        return (
            file["path"],
            report.verdict,
            report.first_difference,
            worst.name if worst.error_over_bound else None,
            _small(worst.error_over_bound),
            _cause_names(report[report.first_difference]) if report.first_difference else "",
        )

    headers = ("file", "verdict", "first difference", "worst layer", "error/bound>", "causes")
    output.print_table(headers, map(row, files), styles=STYLES | {"failed": "bold red"})
    if reports := _reports(files):
        for note in dict.fromkeys(note for report in reports for note in report.notes):
            output.say(note)
        _print_verdict(reports, "layer")
