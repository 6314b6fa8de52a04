import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import CloudOptions, Json, check_picture
from spcli.cli.truth_options import TruthOptions
from spcli.errors import SpcliError, located

if TYPE_CHECKING:
    from spcli.view.scene import Profile, Scene

Files = Annotated[
    list[str],
    Argument(metavar="FILE...", help="Clouds, folders or globs, or one file of voxels or results."),
]
Picture = Annotated[
    Path | None,
    Option(
        "--output",
        "-o",
        metavar="PICTURE.png",
        help="Draw a .png, .svg or .pdf in place of a window. - is standard output.",
    ),
]
PictureFormat = Annotated[
    str | None,
    Option("--format", metavar="EXT", help="With -o -: png, svg or pdf.  [default: png]"),
]
Color = Annotated[
    str | None,
    Option(
        metavar="BY", help="A cloud's field, or rgb. For results: class, features, z or a channel."
    ),
]
Tensor = Annotated[
    str | None, Option("--tap", metavar="NAME", help="The tensor of a results file to show.")
]
BoxesFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Draw these boxes too: a .json, .csv or .txt from `run`."),
]
MinScore = Annotated[float, Option(metavar="S", help="Leave out the boxes that score less.")]
Truth = Annotated[
    str | None,
    Option(
        metavar="FILES",
        help="Show where the classes differ from these: a file, folder or glob. "
        "A file of boxes is drawn in black.",
    ),
]
Line = Annotated[
    str | None, Option("--profile", metavar="X1,Y1,X2,Y2", help="Cut vertically along this line.")
]
Width = Annotated[
    float | None, Option(metavar="W", help="The profile's width.  [default: 2% of its length]")
]


def view(
    files: Files,
    *,
    target: Picture = None,
    file_format: PictureFormat = None,
    color: Color = None,
    name: Tensor = None,
    boxes: BoxesFile = None,
    min_score: MinScore = 0.0,
    line: Line = None,
    width: Width = None,
    truth: Truth = None,
    scoring: TruthOptions,
    clouds: CloudOptions,
    as_json: Json = False,
) -> None:
    """Show clouds, voxels or results in an Open3D window, or draw a picture of them.

    \b
    Examples:
      spcli view sample:street -o street.png
      spcli view tile.laz --color intensity
      spcli view out.npz --tap conv2 --color features -o conv2.png
      spcli view scan.bin --boxes boxes.json -o boxes.png
      spcli view scan.bin --boxes boxes.json --truth label_2/scan.txt -o boxes.png
      spcli view classified/ --truth reference/ --classes asprs -o errors.png
      spcli view tile.laz --profile 770500,6277520,770550,6277530 -o profile.png
    """
    from spcli.io.box_labels import holds_labels, read_in_lidar_frame
    from spcli.view import picture, scene, views

    path = _picture_path(target, file_format)
    if path is None and not picture.has_screen():
        raise SpcliError("there is no screen for a window", "Draw a picture with -o FILE.png.")
    if min_score and boxes is None:
        raise SpcliError("--min-score needs --boxes")
    scan, true_boxes = Path(files[0]), None
    with located(truth):
        has_true_boxes = truth is not None and holds_labels(Path(truth))
    if truth is not None and has_true_boxes:
        true_boxes, truth = read_in_lidar_frame(Path(truth), scan, as_truth=True).boxes, None
    has_boxes = boxes is not None or has_true_boxes
    if truth is None and scoring != TruthOptions():
        raise SpcliError("--classes, --label-field and --ignore need --truth with true classes")
    if truth is not None and (len(files) > 1 or color or name):
        raise SpcliError("--truth takes one file, folder or quoted glob, and no --color or --tap")
    reader, profile = clouds.reader(), _profile(line, width)
    detections = None if boxes is None else read_in_lidar_frame(boxes, scan)
    if truth is None:
        shown = views.files_scene(
            reader, files, path, color=color, tap=name, profile=profile, behind_boxes=has_boxes
        )
    else:
        evaluation = scoring.evaluation(reader.names)
        shown = views.error_scene(reader, evaluation, files[0], truth, path, profile)
    if true_boxes is not None:
        shown = scene.with_true_boxes(shown, true_boxes)
    if detections is not None:
        shown = scene.with_boxes(shown, detections, min_score)
    if path is not None:
        picture.draw(shown, path, profile)
    elif profile is not None:
        shown = shown.take(profile.holds(shown.xyz))
    if as_json:
        _print_report(shown, files[0], target, has_boxes)
    else:
        _print_summary(shown, target, has_boxes)
    if target is None:
        sys.stdout.flush()
        picture.show(shown)


def _picture_path(target: Path | None, file_format: str | None) -> Path | None:
    from spcli.io.pipes import is_pipe, standard_output

    suffix = f".{(file_format or 'png').lower().lstrip('.')}"
    if is_pipe(target):
        target = standard_output(suffix)
    elif file_format and (target is None or target.suffix.lower() != suffix):
        raise SpcliError(f"--format {file_format} needs -o -, or a file with that extension")
    check_picture(target)
    return target


def _profile(line: str | None, width: float | None) -> "Profile | None":
    from spcli.io.matrix import parse_numbers
    from spcli.view.scene import Profile

    if line is None:
        if width is not None:
            raise SpcliError("--width needs --profile")
        return None
    with located("--profile"):
        numbers = parse_numbers(line)
    return Profile.along(numbers, width)


def _as_hex(color: Sequence[float]) -> str:
    return "#" + bytes(round(255 * channel) for channel in color).hex()


def _print_report(shown: "Scene", file: str, target: Path | None, has_boxes: bool) -> None:
    report = {
        "path": file,
        "points": shown.points or len(shown.xyz),
        "drawn_points": len(shown.xyz),
        "color": shown.coloring.title,
        "classes": {name: _as_hex(color) for name, color in shown.coloring.classes.items()},
        "span": shown.coloring.span,
        "output": target and str(target),
    }
    boxes = {o.name: {"count": o.count, "color": _as_hex(o.color)} for o in shown.outlines}
    output.print_json(report | {"boxes": boxes} if has_boxes else report)


def _print_summary(shown: "Scene", target: Path | None, has_boxes: bool) -> None:
    coloring = shown.coloring
    span = " from {:.4g} to {:.4g}".format(*coloring.span) if coloring.span else ""
    output.say(f"{shown.title}: {len(shown.xyz):,} points, coloured by {coloring.title}{span}.")
    if has_boxes:
        count = sum(outlines.count for outlines in shown.outlines)
        output.say(f"Boxes: {count:,}. The arrowhead on each points along its heading.")
    legend = [(name, _as_hex(color)) for name, color in coloring.classes.items()]
    legend += [(f"{o.name} ({o.count:,})", _as_hex(o.color)) for o in shown.outlines]
    if target is not None:
        output.say(f"Wrote {target}.")
    elif legend:  # The window has none.
        output.print_table(("class", "colour"), legend, styles={code: code for _, code in legend})
