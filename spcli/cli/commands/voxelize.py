import time
from typing import Annotated

from typer import Option

from spcli.cli import output
from spcli.cli.jobs import JobOptions, print_summary, print_tiles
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
from spcli.errors import SpcliError, located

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
    from spcli.config.config import config_from_text
    from spcli.interop.configs import load_config
    from spcli.io.matrix import parse_numbers
    from spcli.jobs.recipe import Recipe
    from spcli.jobs.targets import plan_targets
    from spcli.model import CompiledModel, Network
    from spcli.outputs.kinds import VOXELIZE_SUFFIXES, kind_for_voxelize

    started, limits = time.monotonic(), job.limits()
    if (size is None) == (config is None):
        raise SpcliError("give either --size or -c", "`spcli info` suggests a size for a cloud.")
    if config is not None:
        settings = load_config(config, overrides or ())
    else:
        with located("--size"):
            edges = parse_numbers(str(size))
            if len(edges) not in (1, 2, 3) or not all(1e-30 <= edge <= 1e30 for edge in edges):
                raise SpcliError(f"'{size}' is not a positive number, or one for each axis")
        text = f"voxelize: {{size: {edges[0] if len(edges) == 1 else edges}}}"
        settings = config_from_text(text, "--size", overrides or ())
    if settings.grid is None:
        raise SpcliError(f"{config} has no 'voxelize' section")
    backend, reader = open_device(job.own_device(device), threads), sweeps.reader(clouds.reader())
    model = CompiledModel(Network(settings.without_layers()), backend)
    sources = sweeps.sources(reader, inputs, target)
    targets = plan_targets(sources, target, file_format, VOXELIZE_SUFFIXES)
    kind = kind_for_voxelize(model.config, targets.suffix)
    recipe = Recipe(model, reader, kind, limits, runs_network=False)
    files = job.run(recipe, targets, device, threads)
    if as_json:
        output.print_json({"device": device if job.cluster else backend.name, "files": files})
    elif sources.is_batch:
        print_summary(files, started)
    else:
        reports.print_input(files[0])
        print_tiles(files[0])
        if target:
            output.say("", f"Wrote {kind.contents(files[0])} to {target}.")
    return reports.exit_code(files)
