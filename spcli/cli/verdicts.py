"""The report that diff, compare and check share."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from spcli.cli import output
from spcli.diff.comparison import Comparison, worst_verdict
from spcli.diff.judge import Finding
from spcli.errors import listing

Report = dict[str, Any]

STYLES = {"identical": "green", "rounding": "green", "precision": "yellow", "mismatch": "bold red"}
_LAYOUT = {"row_order", "axis_order", "batch_column", "coordinate_offset", "coordinate_scale"}
_MEANINGS = {
    "identical": "the same sites and the same bits",
    "rounding": "within what the declared precision explains",
    "precision": "of the size and spread that a narrower type gives. --allow accepts this",
    "mismatch": "a real difference",
}


def comparison_report(comparison: Comparison) -> Report:
    first = comparison.first_difference
    return {
        "verdict": comparison.verdict,
        "first_difference": first and first.name,
        "tensors": [_finding_report(finding) for finding in comparison.findings],
        "tensors_only_a": comparison.only_in_a,
        "tensors_only_b": comparison.only_in_b,
        "notes": comparison.notes,
    }


def _finding_report(finding: Finding) -> Report:
    keys = ("name", "verdict", "sites_a", "sites_b", "only_a", "only_b", "max_abs", "relative_l2")
    return {key: getattr(finding, key) for key in keys} | {
        "error_over_bound": finding.ratio,
        "bounded": finding.bounded,
        "judged_from": finding.after,
        "drift": finding.drift,
        "causes": list(finding.causes),
        "mends": list(finding.causes.values()),
        "remarks": finding.remarks,
        "worst_sites": [asdict(site) for site in finding.worst] if finding.differs else [],
    }


def summary_report(files: Sequence[Report], is_batch: bool) -> Report:
    """One input's report as it is. For several: the worst verdict, and all of their tensors."""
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
    return (
        None
        if value is None
        else f"{value:.2g}"
        if value == 0 or 0.01 <= value < 100
        else f"{value:.1e}"
    )


def print_tensors(report: Report, kind: str = "layer", with_drift: bool = True) -> None:
    unbounded = [t for t in report["tensors"] if t["error_over_bound"] and not t["bounded"]]
    rows = [
        (
            tensor["name"],
            tensor["sites_a"],
            tensor["sites_b"],
            _small(tensor["max_abs"]),
            _small(tensor["relative_l2"]),
            "~" * (tensor in unbounded) + (_small(tensor["error_over_bound"]) or "-"),
            *[_small(tensor["drift"])] * with_drift,
            tensor["verdict"],
            ", ".join([*tensor["causes"], *["unknown"] * bool(tensor["remarks"])]),
        )
        for tensor in report["tensors"]
    ]
    headers = (kind, "sites A>", "sites B>", "max error>", "relative L2>", "error/bound>")
    output.print_table(
        (*headers, *["drift>"] * with_drift, "verdict", "causes"), rows, styles=STYLES
    )
    if unbounded:
        output.say("\n~ Judged end to end, against a share of the tensor's largest value.")
    for side in "ab":
        if names := report[f"tensors_only_{side}"]:
            output.say(f"Only in {side.upper()}: {listing(names, 12)}.")
    for note in report["notes"]:
        output.say(note)


def print_conclusion(report: Report) -> None:
    differing = [t for t in report["tensors"] if t["verdict"] in ("precision", "mismatch")]
    if differing:
        _print_difference("The first difference", differing[0])
        deeper = [t for t in differing if t["remarks"] or not set(t["causes"]) <= _LAYOUT]
        deeper = deeper or [t for t in differing if not t["causes"]]
        if deeper and deeper[0] is not differing[0]:
            _print_difference("Apart from the layout, the first difference", deeper[0])
    output.say(f"\nVerdict: {report['verdict']}, {_MEANINGS[report['verdict']]}.")


def _print_difference(subject: str, tensor: Report) -> None:
    starts = ", ".join(f"'{name}'" for name in tensor["judged_from"])
    place = f"between {starts} and" if starts else "at"
    output.say(f"\n{subject} is {place} '{tensor['name']}'.")
    if tensor["only_a"] or tensor["only_b"]:
        output.say(f"Sites only in A: {tensor['only_a']:,}. Only in B: {tensor['only_b']:,}.")
    if tensor["worst_sites"]:
        output.say()
        headers = ("worst sites", "channel>", "A>", "B>", "allowed>")
        output.print_table(headers, map(_site_row, tensor["worst_sites"]))
        output.say()
    for cause, mend in zip(tensor["causes"], tensor["mends"], strict=True):
        if cause != "row_order":
            output.say(f"Cause: {cause}. {mend}")
    for remark in tensor["remarks"]:
        output.say(remark)


def _site_row(site: Report) -> tuple[object, ...]:
    if site["only"]:
        return (
            site["site"],
            None,
            *("present" if site["only"] == s else "absent" for s in "ab"),
            None,
        )
    values = (f"{site[side]:.9g}" for side in "ab")
    return site["site"], site["channel"], *values, _small(site["tolerance"])


def print_files(report: Report) -> None:
    def row(file: Report) -> tuple[object, ...]:
        own = [tensor for tensor in report["tensors"] if tensor["file"] == file["path"]]
        if not own:
            return file["path"], file["status"], None, None, None, ""
        worst = max(own, key=lambda tensor: tensor["error_over_bound"] or 0)
        first: Report = next(
            (t for t in own if t["name"] == file["first_difference"]), {"causes": []}
        )
        found = worst["error_over_bound"] and worst["name"], _small(worst["error_over_bound"])
        return (
            file["path"],
            file["verdict"],
            file["first_difference"],
            found[0] or None,
            found[1],
            ", ".join(first["causes"]),
        )

    headers = ("file", "verdict", "first difference", "worst layer", "error/bound>", "causes")
    output.print_table(headers, map(row, report["files"]), styles=STYLES | {"failed": "bold red"})
    if report["verdict"]:
        output.say(f"\nVerdict: {report['verdict']}, {_MEANINGS[report['verdict']]}.")
