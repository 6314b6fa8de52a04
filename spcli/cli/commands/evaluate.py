from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import Json, check_picture
from spcli.cli.scores import print_precisions, print_scores
from spcli.cli.truth_options import TruthOptions
from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.evaluate.protocols import Precisions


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
        print_scores(report)
        if is_missed:
            output.say(
                "", f"The mean IoU, {report['mean_iou']:.6g}, is below --min-iou {min_iou:g}."
            )
    return int(is_missed)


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
