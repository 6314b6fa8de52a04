import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import CloudOptions, Json
from spcli.cli.their_options import check_picture
from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.view.scene import Scene

File = Annotated[str, Argument(metavar="FILE", help="A cloud, voxels or results.")]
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


def view(
    file: File,
    *,
    target: Picture = None,
    color: Color = None,
    name: Tensor = None,
    boxes: BoxesFile = None,
    min_score: MinScore = 0.0,
    clouds: CloudOptions,
    as_json: Json = False,
) -> None:
    """Show a cloud, voxels or results in an Open3D window, or draw a picture of them.

    \b
    Examples:
      spcli view sample:street -o street.png
      spcli view tile.laz --color intensity
      spcli view out.npz --tap conv2 --color features -o conv2.png
      spcli view scan.bin --boxes boxes.json -o boxes.png
    """
    from spcli.io.boxes import read_boxes
    from spcli.io.files import guard_writes
    from spcli.jobs.inputs import is_tensor_file
    from spcli.view import picture, scene, window

    check_picture(target)
    if target is None and not _has_screen():
        raise SpcliError("there is no screen for a window", "Draw a picture with -o FILE.png.")
    if min_score and boxes is None:
        raise SpcliError("--min-score needs --boxes")
    reader = clouds.reader()
    source = reader.only_source(file)
    guard_writes([target], [*source.files, *reader.files, boxes])
    if source.path and is_tensor_file(source):
        shown = scene.tensor_scene(source.path, name, color)
    elif name is not None:
        raise SpcliError(f"--tap is for results, and {file} is a cloud")
    else:
        shown = scene.cloud_scene(reader.read(source), color, behind_boxes=boxes is not None)
    if len(shown.xyz) == 0:
        raise SpcliError(f"{shown.name}: there are no points to show")
    if boxes is not None:
        shown = scene.with_boxes(shown, read_boxes(boxes), min_score)
    if target is not None:
        picture.draw(shown, target)
    if as_json:
        _print_report(shown, file, target, boxes is not None)
    else:
        _print_summary(shown, target, boxes is not None)
    if target is None:
        sys.stdout.flush()
        window.show(shown)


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
