import heapq
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import Json
from spcli.cli.their_options import check_picture
from spcli.cli.truth_options import TruthOptions
from spcli.errors import SpcliError, listing

if TYPE_CHECKING:
    from spcli.evaluate.protocols import Precisions
    from spcli.evaluate.scores import FileScores, Scores

_WORST_FILES = 5
_MOST_COLUMNS = 20  # Of a confusion table. Beyond it, this many of the commonest errors are listed.

Predicted = Annotated[
    str,
    Argument(
        metavar="PREDICTED", help="A cloud, labels or boxes: a file, a folder or a quoted glob."
    ),
]
Truth = Annotated[str, Argument(metavar="TRUTH", help="The true classes, or the true boxes.")]
MinIou = Annotated[
    float | None, Option(metavar="X", help="Exit with 1 if the mean IoU is less: 0 to 1.")
]
Columns = Annotated[
    str | None,
    Option("--fields", metavar="x,y,z,...", help="The columns of files without a header."),
]
Iou = Annotated[
    float | None,
    Option(metavar="X", help="Boxes: the 3-D IoU that a hit needs.  [default: 0.5]"),
]
Benchmark = Annotated[
    str | None, Option(metavar="kitti|nuscenes", help="Boxes: score as this benchmark does.")
]
Frames = Annotated[
    Path | None,
    Option(metavar="FILE", help="Boxes: score the frames that this file lists, such as val.txt."),
]
Plot = Annotated[
    Path | None,
    Option(metavar="FILE", help="Boxes: draw precision against recall, as a .png, .svg or .pdf."),
]


def evaluate(
    predicted: Predicted,
    truth: Truth,
    *,
    scoring: TruthOptions,
    min_iou: MinIou = None,
    columns: Columns = None,
    iou: Iou = None,
    protocol: Benchmark = None,
    frames: Frames = None,
    plot: Plot = None,
    as_json: Json = False,
) -> int:
    """Score predicted classes or boxes against the truth, pooled over all files.

    Files pair up by name. Points pair up by their order, or by position where that differs.
    Withheld points do not count, nor do those whose class `run` kept. Boxes get an average
    precision (AP) for each class. They may be JSON, CSV, or KITTI's or OpenPCDet's labels.

    \b
    Examples:
      spcli evaluate classified/ reference/ --classes asprs
      spcli evaluate classified/ reference/ --classes ground
      spcli evaluate predictions/sequences/08 dataset/sequences/08 --classes semantickitti
      spcli evaluate 'out/*.laz' 'held_out/*.laz' --classes tuned/model.yaml --min-iou 0.8
      spcli evaluate boxes/ true_boxes/ --iou 0.5 --plot curves.png
      spcli evaluate boxes/ training/label_2 --protocol kitti --frames ImageSets/val.txt
    """
    from spcli.evaluate.boxes import names_boxes, score_boxes
    from spcli.evaluate.protocols import choose_protocol

    if any(each is not None for each in (iou, protocol, frames, plot)) or names_boxes(predicted):
        if scoring != TruthOptions() or min_iou is not None or columns is not None:
            raise SpcliError(
                "--classes, --label-field, --ignore, --min-iou and --fields are not for boxes"
            )
        check_picture(plot)
        precisions = score_boxes(predicted, truth, choose_protocol(protocol, iou), frames, plot)
        _report_boxes(precisions, plot, as_json)
        return 0
    if min_iou is not None and not 0 <= min_iou <= 1:
        raise SpcliError(f"--min-iou {min_iou:g} is not a share from 0 to 1")
    report = scoring.evaluation(columns).score(predicted, truth)
    is_missed = min_iou is not None and report["mean_iou"] < min_iou
    if as_json:
        output.print_json(report)
    else:
        _print_scores(report)
        output.say()
        names = [each["name"] for each in report["classes"]]
        print_confusion(names, report["confusion"], "true \\ predicted")
        _print_worst(report["files"])
        if is_missed:
            output.say(
                "", f"The mean IoU, {report['mean_iou']:.6g}, is below --min-iou {min_iou:g}."
            )
    return int(is_missed)


def _share(value: float) -> str | None:
    return None if math.isnan(value) else f"{value:.3f}"


def _report_boxes(report: "Precisions", plot: Path | None, as_json: bool) -> None:
    if plot is not None:
        from spcli.view.curves import draw_curves

        draw_curves(report, plot)
    if as_json:
        output.print_json(report)
        return
    output.say(f"In {output.counted(report['frames'], 'frame')}. AP is {report['criterion']}.", "")
    print_precisions(report)
    if plot is not None:
        output.say(f"Wrote {plot}.")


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


def _print_scores(report: "Scores") -> None:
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
