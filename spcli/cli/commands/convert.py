from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.delivery_options import DeliveryOptions, FileFormat
from spcli.cli.options import CloudOptions, Json

if TYPE_CHECKING:
    from spcli.jobs.convert import Written

Inputs = Annotated[list[str], Argument(metavar="SOURCE...", help="Clouds, folders or globs.")]
Target = Annotated[
    Path,
    Argument(metavar="TARGET", help="A file, whose extension picks the format, a folder, or -."),
]
Force = Annotated[
    bool, Option("--force", help="In a folder, also convert the files that are done already.")
]


def convert(
    inputs: Inputs,
    target: Target,
    *,
    file_format: FileFormat = None,
    force: Force = False,
    delivery: DeliveryOptions,
    clouds: CloudOptions,
    as_json: Json = False,
) -> int:
    """Write clouds in another format, and say what that format cannot hold.

    It writes .pcd, .ply, .las, .laz, .parquet, .feather, .csv, .xyz, .txt, .npy, .npz and .bin.

    \b
    Examples:
      spcli convert scan.e57 scan.laz
      spcli convert drive.bag frame.pcd --topic /points --frame 12
      cat tile.laz | spcli convert - - --format csv
      spcli convert tile.laz part.ply --crop 770600,6277500,770620,6277520
      spcli convert tiles/ delivery/ --format laz --las-version 1.4 --scale 0.01 --crs EPSG:2154
    """
    from spcli.jobs.convert import conversion_targets, convert_files

    reader = clouds.reader()
    targets = conversion_targets(reader, inputs, target, file_format)
    on_file = output.file_printer(None if as_json else _print_file)
    files = convert_files(reader, targets, delivery.layout(targets.suffix), on_file, force)
    if as_json:
        output.print_json({"files": files} if targets.folder else files[0])
    return 3 if any(file["status"] == "failed" for file in files) else 0


def _print_file(file: "Written") -> None:
    if file.get("skipped"):
        output.say(f"{file['output']} is done already.")
    else:
        what = f"Converted {file['points']:,} points to {file['output']}"
        output.print_with_losses(what, file["losses"])
