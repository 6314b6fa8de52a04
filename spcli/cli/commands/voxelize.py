import time
from typing import Annotated

from typer import Option

from spcli.cli import output
from spcli.cli.jobs import JobOptions, print_summary, print_written
from spcli.cli.options import (
    CloudArguments,
    CloudOptions,
    DeviceName,
    FileFormat,
    Json,
    Output,
    Overrides,
    Threads,
)
from spcli.cli.sweep_options import SweepOptions

Size = Annotated[
    str | None, Option(metavar="S", help="The voxel's edge, or one for each axis: 0.05,0.05,0.1.")
]
ConfigOption = Annotated[
    str | None, Option("--config", "-c", metavar="CONFIG", help="Voxelize as this config does.")
]


def voxelize(
    inputs: CloudArguments,
    *,
    size: Size = None,
    config: ConfigOption = None,
    target: Output = None,
    file_format: FileFormat = None,
    overrides: Overrides = None,
    device: DeviceName = "cpu",
    threads: Threads = None,
    job: JobOptions,
    clouds: CloudOptions,
    sweeps: SweepOptions,
    as_json: Json = False,
) -> int:
    """Turn clouds into voxels, and say where every point went.

    With --size the grid is unbounded, and a voxel's features are the mean x, y and z of its points.
    To a cloud, such as a .laz, it writes the first point of each voxel.

    \b
    Examples:
      spcli voxelize sample:street --size 0.1
      spcli voxelize tile.laz --size 0.5 -o thinned.laz
      spcli voxelize scan.bin -c second -o voxels.npz
      spcli voxelize scan.pcd --size 0.1 --set voxelize.features=x,y,z,intensity -o voxels.npz
    """
    from spcli.backends.devices import open_device
    from spcli.cli import reports
    from spcli.io.clouds.formats import SUFFIXES
    from spcli.jobs.recipe import Recipe, voxelizing_model
    from spcli.jobs.targets import plan_targets
    from spcli.outputs.kinds import kind_for_voxelize

    started, limits = time.monotonic(), job.limits()
    backend, reader = open_device(job.own_device(device), threads), sweeps.reader(clouds.reader())
    model = voxelizing_model(size, config, overrides or (), backend)
    sources = sweeps.sources(reader, inputs, target, model.config)
    targets = plan_targets(sources, target, file_format, SUFFIXES)
    kind = kind_for_voxelize(model.config, targets.suffix)
    recipe = Recipe(model, reader, kind, limits, runs_network=False)
    files = job.run(recipe, targets, device, threads)
    if as_json:
        output.print_json({"device": device if job.cluster else backend.name, "files": files})
    elif sources.is_batch:
        print_summary(files, started)
    else:
        reports.print_input(files[0])
        if target:
            print_written(kind, files[0])
    return reports.exit_code(files)
