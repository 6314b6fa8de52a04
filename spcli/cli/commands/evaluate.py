import math
from typing import Annotated, Any

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import Json
from spcli.cli.truth_options import TruthOptions
from spcli.errors import SpcliError, listing

_WORST_FILES = 5

Predicted = Annotated[
    str, Argument(metavar="PREDICTED", help="A cloud or .label file, a folder or a quoted glob.")
]
Truth = Annotated[str, Argument(metavar="TRUTH", help="The same points, with their true classes.")]
MinIou = Annotated[
    float | None, Option(metavar="X", help="Exit with 1 if the mean IoU is less: 0 to 1.")
]
Columns = Annotated[
    str | None,
    Option("--fields", metavar="x,y,z,...", help="The columns of files without a header."),
]


def evaluate(
    predicted: Predicted,
    truth: Truth,
    *,
    scoring: TruthOptions,
    min_iou: MinIou = None,
    columns: Columns = None,
    as_json: Json = False,
) -> int:
    """Score predicted classes against the truth, pooled over the points of all files.

    Files pair up by name. Points pair up by their order, or by position where that differs.

    \b
    Examples:
      spcli evaluate classified/ reference/ --classes asprs
      spcli evaluate predictions/sequences/08 dataset/sequences/08 --classes semantickitti
      spcli evaluate 'out/*.laz' 'held_out/*.laz' --classes tuned/model.yaml --min-iou 0.8
    """
    from spcli.evaluate.pairing import pair_files
    from spcli.progress import progress

    if min_iou is not None and not 0 <= min_iou <= 1:
        raise SpcliError(f"--min-iou {min_iou:g} is not a share from 0 to 1")
    evaluation, pairs = scoring.evaluation(columns), pair_files(predicted, truth)
    with progress("files", len(pairs)) as advance:
        for pair in pairs:
            evaluation.add(*pair)
            advance()
    report = evaluation.report()
    is_missed = min_iou is not None and report["mean_iou"] < min_iou
    if as_json:
        output.print_json(report)
    else:
        _print_scores(report)
        _print_confusion(report)
        _print_worst(report["files"])
        if is_missed:
            output.say(
                "", f"The mean IoU, {report['mean_iou']:.6g}, is below --min-iou {min_iou:g}."
            )
    return int(is_missed)


def _share(value: float) -> str | None:
    return None if math.isnan(value) else f"{value:.3f}"


def _print_scores(report: dict[str, Any]) -> None:
    files, scores = report["files"], ("iou", "precision", "recall")
    own, true = (listing(dict.fromkeys(f"'{f['fields'][i]}'" for f in files)) for i in (0, 1))
    output.say(f"Predicted {own} against true {true}, in {output.counted(len(files), 'file')}.", "")
    rows = [(c["name"], *(_share(c[s]) for s in scores), c["points"]) for c in report["classes"]]
    total = ("mean", _share(report["mean_iou"]), "", "", report["points"])
    output.print_table(("class", "IoU>", "precision>", "recall>", "points>"), rows, total)
    output.say("", f"Accuracy is {report['accuracy']:.2%}.")
    if absent := [each["name"] for each in report["classes"] if not each["points"]]:
        output.say(f"The mean leaves out what the truth lacks: {listing(absent)}.")
    if missed := [c["name"] for c in report["classes"] if math.isnan(c["precision"])]:
        output.say(f"Never predicted: {listing(missed)}. --ignore CODE keeps one out of the mean.")
    if left_out := report["left_out"]:
        points = output.counted(sum(each["points"] for each in left_out), "point")
        output.say(f"Not counted: {points} of true code {listing(e['code'] for e in left_out)}.")


def _print_confusion(report: dict[str, Any]) -> None:
    names, table = [each["name"] for each in report["classes"]], report["confusion"]
    columns = [*names, "none"] if any(row[-1] for row in table) else names
    rows = [[n, *row[: len(columns)]] for n, row in zip(names, table, strict=True) if any(row)]
    output.say()
    output.print_table(("true \\ predicted", *(f"{name}>" for name in columns)), rows)


def _print_worst(files: list[dict[str, Any]]) -> None:
    if len(files) > 1:
        worst = sorted((f for f in files if f["points"]), key=lambda file: file["mean_iou"])
        rows = [
            (file["path"], _share(file["mean_iou"]), _share(file["accuracy"]), file["points"])
            for file in worst[:_WORST_FILES]
        ]
        output.say()
        output.print_table(("worst files", "mean IoU>", "accuracy>", "points>"), rows)
