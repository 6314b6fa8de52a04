from pathlib import Path
from typing import Annotated

from typer import Option

from spcli.cli import output
from spcli.cli.delivery_options import DeliveryOptions, FileFormat
from spcli.cli.options import CloudArguments, CloudOptions, Json
from spcli.cli.sweep_options import SweepOptions

Target = Annotated[
    Path, Option("--output", "-o", metavar="OUT", help="Its extension picks the format.")
]


def merge(
    inputs: CloudArguments,
    *,
    target: Target,
    file_format: FileFormat = None,
    delivery: DeliveryOptions,
    sweeps: SweepOptions,
    clouds: CloudOptions,
    as_json: Json = False,
) -> None:
    """Write several clouds as one.

    With poses, all go into the poses' world frame. With --sweeps, it writes what `run` would give
    the network for the last sweep, in that sweep's frame.

    \b
    Examples:
      spcli merge north.laz south.laz -o both.laz
      spcli merge sweeps/ --poses poses.txt -o map.laz
      spcli merge drive.mcap --poses /tf -o map.pcd
      spcli merge drive.mcap --sweeps 10 --frame 40 -o joined.pcd
    """
    from spcli.inputs.poses import SweepSettings, posed_sources
    from spcli.jobs.convert import merge_files, merge_target

    reader = sweeps.reader(clouds.reader())
    if sweeps.sweeps is None:
        sources, settings = reader.sources(inputs).items, sweeps.settings()
    else:  # The last source comes with its earlier sweeps, and stays in its own frame.
        sources, settings = sweeps.sources(reader, inputs, None).items[-1:], SweepSettings()
    posed = posed_sources(sources, settings, reader.topic, reader.frame)
    targets = merge_target(posed, target, file_format)
    report = merge_files(reader, posed, targets, delivery.layout(targets.suffix))
    if as_json:
        output.print_json(report)
    else:
        what = f"Merged {output.counted(report['clouds'], 'cloud')} into {report['output']}"
        output.print_with_losses(f"{what}: {report['points']:,} points", report["losses"])
