"""Printing the scores of classes and of boxes, for `evaluate`, `compare` and `quantize`."""

import heapq
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from spcli.cli import output
from spcli.errors import listing

if TYPE_CHECKING:
    from spcli.evaluate.protocols import Precisions
    from spcli.evaluate.scores import FileScores, Scores

_WORST_FILES = 5
_MOST_COLUMNS = 20  # Of a confusion table. Beyond it, this many of the commonest errors are listed.


def _share(value: float) -> str | None:
    return None if math.isnan(value) else f"{value:.3f}"


def print_precisions(report: "Precisions") -> None:
    """Print each class's AP, with a column for each criterion if there are several."""
    classes = report["classes"]
    shown = slice(None if len(classes[0]["curves"]) > 1 else 0)
    criteria = [f"{curve['name']}>" for curve in classes[0]["curves"][shown]]
    rows = [
        (c["name"], *(_share(v["ap"]) for v in (c, *c["curves"][shown])), c["boxes"], c["found"])
        for c in classes
    ]
    counts = sum(c["boxes"] for c in classes), sum(c["found"] for c in classes)
    total = ("mean", _share(report["mean_ap"]), *("" for _ in criteria), *counts)
    output.print_table(("class", "AP>", *criteria, "true>", "found>"), rows, total)
    if absent := [each["name"] for each in classes if math.isnan(each["ap"])]:
        output.say(f"The mean leaves out the classes that the truth lacks: {listing(absent)}.")
    if (overall := report["benchmark_ap"]) not in (None, report["mean_ap"]):
        output.say(
            f"With 0 for its classes that neither side has, the benchmark's mean is {overall:.3f}."
        )
    if report["other_classes"]:
        output.say(f"The benchmark does not score {listing(report['other_classes'])}.")


def print_scores(report: "Scores") -> None:
    """Print each class's scores, the confusion matrix, and the worst files."""
    _print_classes(report)
    output.say()
    names = [each["name"] for each in report["classes"]]
    print_confusion(names, report["confusion"], "true \\ predicted")
    _print_worst(report["files"])


def _print_classes(report: "Scores") -> None:
    files, classes = report["files"], report["classes"]
    ours, true = (listing(dict.fromkeys(f"'{f['fields'][i]}'" for f in files)) for i in (0, 1))
    output.say(
        f"Predicted {ours} against true {true}, in {output.counted(len(files), 'file')}.", ""
    )
    rows = [
        (c["name"], *map(_share, (c["iou"], c["precision"], c["recall"])), c["points"])
        for c in classes
    ]
    total = ("mean", _share(report["mean_iou"]), "", "", report["points"])
    output.print_table(("class", "IoU>", "precision>", "recall>", "points>"), rows, total)
    output.say("", f"Accuracy is {report['accuracy']:.2%}.")
    if "kappa" in report:
        _print_ground(report)
    if absent := [each["name"] for each in classes if not each["points"]]:
        output.say(f"The mean leaves out the classes that the truth lacks: {listing(absent)}.")
    if missed := [each["name"] for each in classes if math.isnan(each["precision"])]:
        output.say(f"Never predicted: {listing(missed)}. --ignore CODE keeps one out of the mean.")
    if left_out := report["left_out"]:
        points = output.counted(sum(each["points"] for each in left_out), "point")
        output.say(f"Not counted: {points} of true code {listing(e['code'] for e in left_out)}.")
    if report["withheld"]:
        output.say(f"Of these, the truth marks {report['withheld']:,} as withheld.")
    if report["not_classified"]:
        output.say(f"Of these, the model was not asked to classify {report['not_classified']:,}.")


def _print_ground(report: "Scores") -> None:
    rows = [
        ("Cohen's kappa", report["kappa"]),
        ("type I error: the share of the ground that was missed", report["type_1"]),
        ("type II error: the share of the rest that was taken for ground", report["type_2"]),
        ("RMSE of the terrain, in metres", report["terrain_rmse"]),
        ("share of the true terrain that the predicted one covers", report["terrain_coverage"]),
    ]
    output.say()
    output.print_table(("ground", "score>"), [(name, _share(value)) for name, value in rows])
    if math.isnan(report["terrain_rmse"]):
        output.say("A terrain needs ground on both sides, with positions that are not in degrees.")


def print_confusion(names: Sequence[object], rows: Sequence[Sequence[int]], corner: str) -> None:
    """Print a confusion matrix, or its commonest errors if it has too many classes to read.

    Args:
        names: The classes, in the order of the rows and of the columns.
        rows: The counts. One further column may hold the points that got no class.
        corner: What the rows and the columns are, with a backslash between them.
    """
    columns = [*names, "none"] if any(any(row[len(names) :]) for row in rows) else names
    if len(names) <= _MOST_COLUMNS:
        table = [[n, *row[: len(columns)]] for n, row in zip(names, rows, strict=True) if any(row)]
        output.print_table((corner, *(f"{name}>" for name in columns)), table)
        return
    errors = ((n, i, j) for i, row in enumerate(rows) for j, n in enumerate(row) if n and i != j)
    table = [[names[i], columns[j], n] for n, i, j in heapq.nlargest(_MOST_COLUMNS, errors)]
    if table:
        output.say("The commonest errors are these. --json has the whole matrix.", "")
        output.print_table((*map(str.strip, corner.split("\\")), "points>"), table)


def _print_worst(files: "list[FileScores]") -> None:
    if len(files) > 1 and "terrain_rmse" in files[0]:
        scored = [file for file in files if not math.isnan(file["terrain_coverage"])]
        scored.sort(
            key=lambda file: -file["terrain_rmse"] if file["terrain_coverage"] else -math.inf
        )
        ground_rows = [
            (file["path"], _share(file["terrain_rmse"]), _share(file["kappa"]), file["points"])
            for file in scored[:_WORST_FILES]
        ]
        output.say()
        output.print_table(("worst files", "terrain RMSE>", "kappa>", "points>"), ground_rows)
    elif len(files) > 1:
        worst = sorted((f for f in files if f["points"]), key=lambda file: file["mean_iou"])
        rows = [
            (file["path"], _share(file["mean_iou"]), _share(file["accuracy"]), file["points"])
            for file in worst[:_WORST_FILES]
        ]
        output.say()
        output.print_table(("worst files", "mean IoU>", "accuracy>", "points>"), rows)
