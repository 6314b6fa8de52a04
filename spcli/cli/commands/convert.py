from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.delivery_options import DeliveryOptions
from spcli.cli.options import CloudOptions, Json
from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.data.cloud import LasLayout, PointCloud
    from spcli.inputs.reader import CloudReader

Inputs = Annotated[list[str], Argument(metavar="SOURCE...", help="Clouds, folders or globs.")]
Target = Annotated[
    Path, Argument(metavar="TARGET", help="A file, whose extension picks the format, or a folder.")
]
FileFormat = Annotated[
    str | None, Option("--format", metavar="EXT", help="The extension of a folder's outputs.")
]


def convert(
    inputs: Inputs,
    target: Target,
    *,
    file_format: FileFormat = None,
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
      spcli convert tile.laz part.ply --crop 770600,6277500,770620,6277520
      spcli convert tiles/ delivery/ --format laz --las-version 1.4 --scale 0.01 --crs EPSG:2154
    """
    from spcli.io.clouds.writers import format_to_write
    from spcli.io.files import guard_writes

    reader = clouds.reader()
    if file_format and target.suffix[1:].lower() != file_format.lower().lstrip("."):
        return _convert_to_folder(reader, inputs, target, file_format, delivery, as_json)
    if len(inputs) > 1 or target.is_dir() or not target.suffix:
        raise SpcliError(
            f"{target} is not the name of one output for one input",
            "To fill a folder, give the format of its files, such as --format laz.",
        )
    source = reader.only_source(inputs[0])
    format_to_write(target)
    layout = delivery.layout(target.suffix)
    guard_writes([target])
    report = _write(reader.read(source), target, layout, quietly=as_json)
    if as_json:
        output.print_json({"path": inputs[0], **report})
    return 0


def _convert_to_folder(
    reader: "CloudReader",
    inputs: list[str],
    folder: Path,
    file_format: str,
    delivery: DeliveryOptions,
    as_json: bool,
) -> int:
    from spcli.cli import reports
    from spcli.inputs.sources import Sources
    from spcli.io.clouds.formats import SUFFIXES
    from spcli.io.files import resolved
    from spcli.jobs.loop import FileTask, run_files
    from spcli.jobs.targets import plan_targets

    if folder.suffix.lower() in SUFFIXES and not folder.is_dir():
        raise SpcliError(f"--format {file_format} contradicts the extension of {folder}")
    # The folder may lie among the inputs, and hold the outputs of an earlier run.
    found, home = reader.sources(inputs).items, resolved(folder)
    outside = [each for each in found if not (each.path and home in resolved(each.path).parents)]
    is_within = any(resolved(Path(argument)) in home.parents for argument in inputs)
    sources = Sources(outside if is_within and outside else found, is_batch=True)
    targets = plan_targets(sources, folder, file_format, SUFFIXES)
    layout = delivery.layout(targets.suffix)

    def work(task: FileTask) -> Any:
        source = task.source
        target = targets.path_for(source)
        assert target is not None
        return _write(reader.read(source), target, layout, quietly=as_json)

    files = run_files(targets, work, output.file_printer(), force=True)
    if as_json:
        output.print_json({"files": files})
    return reports.exit_code(files)


def _write(whole: "PointCloud", target: Path, layout: "LasLayout", quietly: bool) -> dict[str, Any]:
    from spcli.inputs.adjust import selected_points
    from spcli.io.clouds.round_trip import differences_on_reading
    from spcli.io.clouds.writers import write_cloud

    cloud = selected_points(whole)
    cloud.details = replace(cloud.details, las_layout=layout)
    warned = write_cloud(target, cloud)
    # Writers warn of what matters most. Without such a warning, the output has to prove itself.
    differences = [] if warned else differences_on_reading(target, cloud)
    if len(whole) and not len(cloud):
        differences.insert(0, f"all {len(whole):,} points are left out")
    losses = [*warned, *differences]
    if not quietly:
        verdict = "" if losses else ", losing nothing"
        output.say(f"Converted {len(cloud):,} points to {target}{verdict}.")
        for difference in differences:
            output.say(f"  {difference[0].upper()}{difference[1:]}.")
    return {"output": str(target), "points": len(cloud), "losses": losses}
