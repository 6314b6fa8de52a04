from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spcli.cli import output
from spcli.cli.options import CloudArguments, CloudOptions, Json
from spcli.cli.sweep_options import SweepOptions
from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.inputs.poses import PosedSource
    from spcli.inputs.reader import CloudReader
    from spcli.inputs.sources import Sources

Target = Annotated[
    Path, Option("--output", "-o", metavar="OUT", help="Its extension picks the format.")
]


def merge(
    inputs: CloudArguments,
    *,
    target: Target,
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
    from spcli.inputs.adjust import selected_points
    from spcli.io.clouds.writers import format_to_write, write_cloud
    from spcli.io.files import guard_writes
    from spcli.jobs.merge import merged

    format_to_write(target)
    reader = sweeps.reader(clouds.reader())
    joins_sweeps = sweeps.sweeps is not None
    sources = sweeps.sources(reader, inputs, None) if joins_sweeps else reader.sources(inputs)
    guard_writes([target])
    if joins_sweeps:
        last = sources.items[-1]
        cloud, count = reader.read_as_it_is(last), 1 + len(last.earlier or ())
    else:
        cloud, count = merged(reader, _posed(sweeps, reader, sources)), len(sources.items)
    cloud = selected_points(reader.adjust(cloud))
    losses = write_cloud(target, cloud)
    if as_json:
        report = {"clouds": count, "points": len(cloud), "output": str(target), "losses": losses}
        output.print_json(report)
    else:
        output.say(f"Merged {output.counted(count, 'cloud')} into {target}: {len(cloud):,} points.")


def _posed(sweeps: SweepOptions, reader: "CloudReader", sources: "Sources") -> list["PosedSource"]:
    import numpy as np

    from spcli.inputs.poses import PosedSource

    if sweeps.poses is None:
        if sweeps != SweepOptions():
            raise SpcliError("times and frames are for clouds with poses", "Add --poses.")
        return [PosedSource(source, np.eye(4), None) for source in sources.items]
    if reader.frame is not None:
        raise SpcliError("--frame with --poses needs --sweeps N")
    return [each for sequence in sweeps.sequences(reader, sources) for each in sequence]
