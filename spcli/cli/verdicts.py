"""The report that diff, compare and check share."""

from collections.abc import Sequence
from typing import Any

from spcli.cli import output
from spcli.diff.findings import Comparison, worst_verdict
from spcli.diff.report import report_of
from spcli.errors import listing

Report = dict[str, Any]

STYLES = {"identical": "green", "rounding": "green", "precision": "yellow", "mismatch": "bold red"}
_LAYOUT = {"row_order", "axis_order", "batch_column", "coordinate_offset", "coordinate_scale"}
_MEANINGS = {
    "identical": "the same sites and the same bits",
    "rounding": "within what the declared precision explains",
    "precision": "of the size and spread that a lower precision gives. --allow accepts this",
    "mismatch": "a real difference",
}


def comparison_report(comparison: Comparison) -> Report:
    return report_of(comparison).as_dict()


def summary_report(files: Sequence[Report], is_batch: bool) -> Report:
    """A batch's report has the worst verdict, and the tensors of all its files."""
    if not is_batch:
        return files[0]
    done = [file for file in files if file["status"] == "ok"]
    return {
        "verdict": worst_verdict(file["verdict"] for file in done) if done else None,
        "first_difference": next(filter(None, (file["first_difference"] for file in done)), None),
        "tensors": [{**t, "file": file["path"]} for file in done for t in file["tensors"]],
        "files": [{k: v for k, v in file.items() if k != "tensors"} for file in files],
    }


def exit_code(report: Report, allow: bool = False) -> int:
    if report["verdict"] is None:
        return 2
    if report["verdict"] == "mismatch" or (report["verdict"] == "precision" and not allow):
        return 1
    return 3 if any(file["status"] == "failed" for file in report.get("files", ())) else 0


def _small(value: float | None) -> str | None:
    if value is None:
        return None
    return f"{value:.2g}" if value == 0 or 0.01 <= value < 100 else f"{value:.1e}"


def _is_unbounded(tensor: Report) -> bool:
    return bool(tensor["error_over_bound"]) and not tensor["bounded"]


def _cause_names(tensor: Report) -> str:
    return ", ".join([*tensor["causes"], "unknown"] if tensor["remarks"] else tensor["causes"])


def print_tensors(report: Report, kind: str = "layer", with_drift: bool = True) -> None:
    def cells(tensor: Report) -> Report:
        ratio = _small(tensor["error_over_bound"])
        return {
            kind: tensor["name"],
            "sites A>": tensor["sites_a"],
            "sites B>": tensor["sites_b"],
            "max error>": _small(tensor["max_abs"]),
            "relative L2>": _small(tensor["relative_l2"]),
            "error/bound>": f"~{ratio}" if _is_unbounded(tensor) else ratio,
            **({"drift>": _small(tensor["drift"])} if with_drift else {}),
            "verdict": tensor["verdict"],
            "causes": _cause_names(tensor),
        }

    if rows := [cells(tensor) for tensor in report["tensors"]]:
        output.print_table(list(rows[0]), [list(row.values()) for row in rows], styles=STYLES)
    if any(map(_is_unbounded, report["tensors"])):
        output.say("", "~ Judged end to end, against a share of the tensor's largest value.")
    for side in "ab":
        if names := report[f"tensors_only_{side}"]:
            output.say(f"Only in {side.upper()}: {listing(names, 12)}.")
    for note in report["notes"]:
        output.say(note)


def print_conclusion(report: Report, kind: str = "layer") -> None:
    differing = [t for t in report["tensors"] if t["verdict"] in ("precision", "mismatch")]
    if differing:
        _print_difference("The first difference", differing[0])
        # Neither a layout nor a stand-in should hide a fault that comes after it.
        expected = {*_LAYOUT, "untraced"}
        deeper = [t for t in differing if t["remarks"] or not set(t["causes"]) <= expected]
        if deeper and deeper[0] is not differing[0]:
            apart = "untraced steps" if "untraced" in differing[0]["causes"] else "the layout"
            _print_difference(f"Apart from {apart}, the first difference", deeper[0])
    _print_verdict(report["verdict"], [report], kind)


def _print_verdict(verdict: str, reports: Sequence[Report], kind: str) -> None:
    output.say()
    line = f"Verdict: {verdict}, {_MEANINGS[verdict]}."
    if skipped := [name for report in reports for name in report["not_compared"]]:
        total = len(skipped) + sum(report["compared"] for report in reports)
        lacking = [name for report in reports for name in report["tensors_only_a"]]
        names = listing(dict.fromkeys(lacking or skipped), 3)
        line += f" Not compared: {len(skipped):,} of {total:,} {kind}s"
        line += f", and B lacks {names}." if lacking else f" ({names})."
    output.say(line)


def _print_difference(subject: str, tensor: Report) -> None:
    starts = ", ".join(f"'{name}'" for name in tensor["judged_from"])
    place = f"between {starts} and" if starts else "at"
    output.say("", f"{subject} is {place} '{tensor['name']}'.")
    if tensor["only_a"] or tensor["only_b"]:
        output.say(f"Sites only in A: {tensor['only_a']:,}. Only in B: {tensor['only_b']:,}.")
    if tensor["worst_sites"]:
        output.say()
        headers = ("worst sites", "channel>", "A>", "B>", "allowed>")
        output.print_table(headers, map(_site_row, tensor["worst_sites"]))
        output.say()
    for cause, fix in zip(tensor["causes"], tensor["mends"], strict=True):
        if cause != "row_order":
            output.say(f"Cause: {cause}. {fix}")
    for remark in tensor["remarks"]:
        output.say(remark)


def _site_row(site: Report) -> tuple[object, ...]:
    if site["only"]:
        presence = ("present" if site["only"] == side else "absent" for side in "ab")
        return site["site"], None, *presence, None
    values = (f"{site[side]:.9g}" for side in "ab")
    return site["site"], site["channel"], *values, _small(site["tolerance"])


def print_files(report: Report) -> None:
    def row(file: Report) -> tuple[object, ...]:
        own = [tensor for tensor in report["tensors"] if tensor["file"] == file["path"]]
        if not own:
            return file["path"], file["status"], None, None, None, ""
        worst = max(own, key=lambda tensor: tensor["error_over_bound"] or 0)
        first = next((t for t in own if t["name"] == file["first_difference"]), None)
        return (
            file["path"],
            file["verdict"],
            file["first_difference"],
            worst["name"] if worst["error_over_bound"] else None,
            _small(worst["error_over_bound"]),
            _cause_names(first) if first else "",
        )

    headers = ("file", "verdict", "first difference", "worst layer", "error/bound>", "causes")
    output.print_table(headers, map(row, report["files"]), styles=STYLES | {"failed": "bold red"})
    if done := [file for file in report["files"] if file["status"] == "ok"]:
        _print_verdict(report["verdict"], done, "layer")
