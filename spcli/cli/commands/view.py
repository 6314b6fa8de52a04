import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import CloudOptions, Json
from spcli.cli.their_options import check_picture
from spcli.errors import SpcliError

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


def view(
    file: File,
    *,
    target: Picture = None,
    color: Color = None,
    name: Tensor = None,
    clouds: CloudOptions,
    as_json: Json = False,
) -> None:
    """Show a cloud, voxels or results in an Open3D window, or draw a picture of them.

    \b
    Examples:
      spcli view sample:street -o street.png
      spcli view tile.laz --color intensity
      spcli view out.npz --tap conv2 --color features -o conv2.png
    """
    from spcli.jobs.inputs import is_tensor_file
    from spcli.view import picture, scene, window

    check_picture(target)
    if (
        target is None
        and sys.platform == "linux"
        and not {"DISPLAY", "WAYLAND_DISPLAY"} & {*os.environ}
    ):
        raise SpcliError("there is no screen for a window", "Draw a picture with -o FILE.png.")
    reader = clouds.reader()
    source = reader.only_source(file)
    if source.path and is_tensor_file(source):
        shown = scene.tensor_scene(source.path, name, color)
    elif name is not None:
        raise SpcliError(f"--tap is for results, and {file} is a cloud")
    else:
        shown = scene.cloud_scene(reader.read(source), color)
    if len(shown.xyz) == 0:
        raise SpcliError(f"{shown.name}: there are no points to show")
    if target is not None:
        picture.draw(shown, target)
    coloring = shown.coloring
    report: dict[str, Any] = {"path": file, "points": len(shown.xyz), "color": coloring.title}
    legend = {
        key: "#" + bytes(round(255 * c) for c in rgb).hex() for key, rgb in coloring.classes.items()
    }
    if as_json:
        output.print_json(
            report | {"classes": legend, "span": coloring.span, "output": target and str(target)}
        )
    else:
        span = " from {:.4g} to {:.4g}".format(*coloring.span) if coloring.span else ""
        output.say(f"{shown.name}: {len(shown.xyz):,} points, coloured by {coloring.title}{span}.")
        if target is not None:
            output.say(f"Wrote {target}.")
        elif legend:  # The window has none.
            output.print_table(
                ("class", "colour"), legend.items(), styles={c: c for c in legend.values()}
            )
    if target is None:
        sys.stdout.flush()
        window.show(shown)
