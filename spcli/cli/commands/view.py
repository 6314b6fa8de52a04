import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import CloudOptions, Json
from spcli.cli.their_options import check_picture
from spcli.cli.truth_options import TruthOptions
from spcli.errors import SpcliError, listing, located

if TYPE_CHECKING:
    from spcli.data.cloud import PointCloud
    from spcli.inputs.reader import CloudReader
    from spcli.inputs.sources import Source
    from spcli.view.profile import Profile
    from spcli.view.scene import Scene

Files = Annotated[
    list[str],
    Argument(metavar="FILE...", help="Clouds, folders or globs, or one file of voxels or results."),
]
Picture = Annotated[
    Path | None, Option("--output", "-o", metavar="PICTURE.png", help="Draw it, without a window.")
]
Color = Annotated[
    str | None,
    Option(
        metavar="BY", help="A cloud's field, or rgb. For results: class, features, z or a channel."
    ),
]
Tensor = Annotated[str | None, Option("--tap", metavar="NAME", help="Which tensor of the results.")]
BoxesFile = Annotated[
    Path | None, Option(metavar="FILE", help="Draw these boxes too: a .json or .csv from `run`.")
]
MinScore = Annotated[float, Option(metavar="S", help="Leave out the boxes that score less.")]
Truth = Annotated[
    str | None,
    Option(
        metavar="FILES", help="Show where the classes differ from these: a file, folder or glob."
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
      spcli view classified/ --truth reference/ --classes asprs -o errors.png
      spcli view tile.laz --profile 770500,6277520,770550,6277530 -o profile.png
    """
    from spcli.inputs.reader import is_tensor_file
    from spcli.io.boxes import read_boxes
    from spcli.io.files import guard_writes, note_inputs
    from spcli.view import picture, scene, window

    check_picture(target)
    if target is None and not _has_screen():
        raise SpcliError("there is no screen for a window", "Draw a picture with -o FILE.png.")
    if min_score and boxes is None:
        raise SpcliError("--min-score needs --boxes")
    if truth is None and scoring != TruthOptions():
        raise SpcliError("--classes, --label-field and --ignore need --truth")
    reader, profile = clouds.reader(), _profile(line, width)
    if truth is not None:
        if len(files) > 1 or color or name:
            raise SpcliError(
                "--truth takes one file, folder or quoted glob, and no --color or --tap"
            )
        shown = _error_map(files[0], truth, scoring, reader, profile, target, boxes)
    else:
        sources = _sources(reader, files)
        note_inputs([boxes] if boxes else [])
        guard_writes([target])
        if len(sources) == 1 and sources[0].path and is_tensor_file(sources[0]):
            shown = scene.tensor_scene(sources[0].path, name, color)
        elif name is not None:
            raise SpcliError(f"--tap is for results, and {listing(files, 3)} is a cloud")
        else:
            cloud = _joined(reader, sources, listing(files, 1), color, profile)
            shown = scene.cloud_scene(cloud, color, behind_boxes=boxes is not None)
    if len(shown.xyz) == 0:
        raise SpcliError(f"{shown.name}: there are no points to show")
    if profile is not None and not profile.holds(shown.xyz).any():
        low, high = shown.xyz[:, :2].min(axis=0), shown.xyz[:, :2].max(axis=0)
        spans = ",".join(f"{end:.10g}" for end in (*low, *high))
        raise SpcliError(f"{shown.name}: no point lies along the profile. The points span {spans}")
    if boxes is not None:
        shown = scene.with_boxes(shown, read_boxes(boxes), min_score)
    if target is not None:
        picture.draw(shown, target, profile)
    elif profile is not None:
        shown = shown.take(profile.holds(shown.xyz))
    if as_json:
        _print_report(shown, files[0], target, boxes is not None)
    else:
        _print_summary(shown, target, boxes is not None)
    if target is None:
        sys.stdout.flush()
        window.show(shown)


def _profile(line: str | None, width: float | None) -> "Profile | None":
    import numpy as np

    from spcli.io.matrix import parse_numbers
    from spcli.view.profile import Profile

    if line is None:
        if width is not None:
            raise SpcliError("--width needs --profile")
        return None
    with located("--profile"):
        numbers = np.array(parse_numbers(line))
    return Profile.along(numbers, width)


def _sources(reader: "CloudReader", files: list[str]) -> list["Source"]:
    """The frames of a bag are not tiles, so one of them has to be chosen."""
    sources = reader.sources(files).items
    if reader.frame is None and any(source.frame is not None for source in sources):
        return [reader.only_source(file) for file in files]
    return sources


def _joined(
    reader: "CloudReader",
    sources: list["Source"],
    name: str,
    color: str | None,
    profile: "Profile | None",
) -> "PointCloud":
    from spcli.data.cloud import COLORS
    from spcli.view.gathering import USUAL_FIELDS, gathered

    if len(sources) == 1:
        return reader.read(sources[0])
    if reader.recenter:
        raise SpcliError("--recenter would move each cloud apart", "Use --transform.")
    fields = USUAL_FIELDS if color is None else COLORS if color == "rgb" else (color,)
    return gathered(map(reader.read, sources), name, fields, profile)


def _error_map(
    predicted: str,
    truth: str,
    scoring: TruthOptions,
    reader: "CloudReader",
    profile: "Profile | None",
    target: Path | None,
    boxes: Path | None,
) -> "Scene":
    from spcli.evaluate.pairing import pair_files
    from spcli.io.clouds.formats import files_read
    from spcli.io.files import guard_writes, note_inputs
    from spcli.view.error_map import JUDGED_FIELDS, by_error, judged_clouds
    from spcli.view.gathering import gathered
    from spcli.view.scene import colored_scene

    if reader.recenter:
        raise SpcliError("--recenter does not go with --truth", "Use --transform.")
    evaluation, pairs = scoring.evaluation(reader.names), pair_files(predicted, truth)
    note_inputs(path for pair in pairs for name in pair for path in files_read(Path(name)))
    guard_writes([target])
    clouds = map(reader.adjust, judged_clouds(evaluation, pairs))
    cloud = gathered(clouds, predicted, JUDGED_FIELDS, profile)
    return colored_scene(cloud, by_error(cloud, evaluation.classes))


def _has_screen() -> bool:
    return sys.platform != "linux" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ


def _as_hex(color: Sequence[float]) -> str:
    return "#" + bytes(round(255 * channel) for channel in color).hex()


def _print_report(shown: "Scene", file: str, target: Path | None, has_boxes: bool) -> None:
    report = {
        "path": file,
        "points": len(shown.xyz),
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
    output.say(f"{shown.name}: {len(shown.xyz):,} points, coloured by {coloring.title}{span}.")
    if has_boxes:
        count = sum(outlines.count for outlines in shown.outlines)
        output.say(f"Boxes: {count:,}. The arrowhead on each points along its heading.")
    legend = [(name, _as_hex(color)) for name, color in coloring.classes.items()]
    legend += [(f"{o.name} ({o.count:,})", _as_hex(o.color)) for o in shown.outlines]
    if target is not None:
        output.say(f"Wrote {target}.")
    elif legend:  # The window has none.
        output.print_table(("class", "colour"), legend, styles={code: code for _, code in legend})
