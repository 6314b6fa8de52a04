from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import Json, check_picture
from spcli.cli.scores import print_confusion
from spcli.cli.their_options import Allow, Only, Plot, TheirOptions
from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.diff.report import DiffReport

Sides = Annotated[
    list[str],
    Argument(
        metavar="A B",
        help="Results, dumps, folders, dense arrays, boxes, or pairs of .npy or libspconv files "
        "written as FEATURES:COORDS.",
    ),
]
Labels = Annotated[bool, Option("--labels", help="Compare two clouds' classes, point by point.")]
LabelFields = Annotated[
    list[str] | None,
    Option("--label-field", metavar="NAME", help="The field with classes. Twice for A's and B's."),
]
Ignored = Annotated[
    list[int] | None,
    Option(
        "--ignore", metavar="CLASS", help="Leave out the points of this class in B. Repeatable."
    ),
]


def compare(
    sides: Sides,
    *,
    taps: Only = None,
    allow: Allow = False,
    plot: Plot = None,
    theirs: TheirOptions,
    labels: Labels = False,
    label_fields: LabelFields = None,
    ignored: Ignored = None,
    as_json: Json = False,
) -> int:
    """Compare two saved results or dumps by coordinate, or boxes by overlap.

    The --their options describe B.

    \b
    Examples:
      spcli compare laptop.npz server.npz
      spcli compare ours.npz dump.npz --map x_conv2=conv2 --their-axes zyx
      spcli compare ours.npz features.tensor:indices.tensor --tap conv_out --their-precision fp16
      spcli compare ours.npz dump.npz --map 'backbone_3d.*=*'
      spcli compare ours.json theirs.json
      spcli compare monday/ tuesday/
      spcli compare predicted.laz truth.laz --labels --ignore 0
    """
    from spcli.cli import verdicts
    from spcli.diff.compare import compare_sides

    first, second = _two_sides(sides)
    if labels:
        if taps or plot or theirs != TheirOptions() or len(label_fields or ()) > 2:
            raise SpcliError("--labels takes only --ignore, and --label-field once or twice")
        return _compare_labels([first, second], label_fields or [], ignored or [], as_json)
    if label_fields or ignored:
        raise SpcliError("--label-field and --ignore need --labels")
    check_picture(plot)
    report = compare_sides(first, second, theirs.declared(), taps or (), plot)
    if as_json:
        output.print_json({"a": first, "b": second, **report.as_dict()})
        return verdicts.exit_code(report, allow)
    output.say(f"A: {first}", f"B: {second}", "")
    if "boxes" in report.details:
        _print_boxes(report)
    else:
        verdicts.print_tensors(report, "tensor", with_drift=False)
        verdicts.print_conclusion(report, "tensor")
    return verdicts.exit_code(report, allow)


def _print_boxes(report: "DiffReport") -> None:
    from spcli.cli.verdicts import STYLES

    counts = {frame["name"]: list(frame.values())[1:] for frame in report.details["boxes"]}
    headers = ["frame", "A>", "B>", "agreeing>", "near ties>", "changed>", "only A>", "only B>"]
    rows = [
        [f.name, f.sites_a, f.sites_b, *counts.get(f.name, [None] * 5), f.verdict]
        for f in report.tensors
    ]
    output.print_table([*headers, "verdict"], rows, styles=STYLES)
    remarks = report[report.first_difference].remarks if report.first_difference else []
    if lines := [*report.notes, *remarks]:
        output.say("", *lines)
    meanings = {
        "identical": "the same boxes, with the same bits",
        "rounding": "the boxes differ only by rounding and near ties",
        "mismatch": f"a real difference, first in '{report.first_difference}'",
    }
    output.say("", f"Verdict: {report.verdict}, {meanings[report.verdict]}.")


def _compare_labels(paths: list[str], fields: list[str], ignored: list[int], as_json: bool) -> int:
    from spcli.evaluate.scores import compare_labels

    report = compare_labels(paths, fields, ignored)
    if as_json:
        output.print_json({"a": paths[0], "b": paths[1], **report})
        return int(report["verdict"] != "identical")
    for side, field, path in zip("AB", report["fields"], paths, strict=True):
        output.say(f"{side}: '{field}' of {path}")
    output.say()
    classes = report["classes"]
    rows = ((c["class"], c["in_a"], c["in_b"], c["in_both"], f"{c['iou']:.3f}") for c in classes)
    mean = ("mean", "", "", "", f"{report['mean_iou']:.3f}")
    output.print_table(("class", "in A>", "in B>", "in both>", "IoU>"), rows, total=mean)
    output.say("", f"{report['accuracy']:.2%} of {report['points']:,} points agree.", "")
    print_confusion([entry["class"] for entry in classes], report["confusion"], "A \\ B")
    differing = output.counted(report["differing"], "point")
    output.say("", f"Verdict: {report['verdict']}. The class differs at {differing}.")
    return int(report["verdict"] != "identical")


def _two_sides(arguments: list[str]) -> list[str]:
    """A pair may also be given as two arguments."""
    from spcli.io.tensors.dumps import is_array_file, split_pair

    sides, lone = list(arguments), None
    for index in reversed(range(len(sides)) if len(sides) > 2 else ()):
        is_lone = is_array_file(Path(sides[index])) and not split_pair(sides[index])
        if is_lone and lone == index + 1:
            sides[index : index + 2] = [":".join(sides[index : index + 2])]
        elif is_lone:
            lone = index
    if len(sides) != 2:
        raise SpcliError(
            f"compare takes two sides, and was given {len(sides)}",
            "Write a pair of arrays as FEATURES:COORDS.",
        )
    return sides
