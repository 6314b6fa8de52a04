from pathlib import Path
from typing import Annotated, Any

from typer import Option

from spcli.cli import output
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
    kind: FileFormat = None,
    overrides: Overrides = None,
    device: DeviceName = "cpu",
    threads: Threads = None,
    clouds: CloudOptions,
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
    from spcli import voxelize as voxelizer
    from spcli.backends.devices import open_device
    from spcli.cli import reports
    from spcli.formats.matrix import parse_numbers
    from spcli.formats.results import INPUT, Results, write_results
    from spcli.formats.writers import write_cloud
    from spcli.jobs.inputs import voxelized
    from spcli.jobs.labelling import thinned
    from spcli.jobs.sources import Source, plan_outputs
    from spcli.model.config import config_from_text, load_config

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
    if (grid := settings.grid) is None:
        raise SpcliError(f"{config} has no 'voxelize' section")
    backend, reader = open_device(device, threads), clouds.reader()
    sources = reader.sources(inputs, target)

    def work(source: Source, path: Path | None) -> dict[str, Any]:
        given = voxelized(source, reader, lambda cloud: voxelizer.voxelize(cloud, grid, backend))
        voxels = given.voxels
        assert given.original is not None and voxels is not None
        if path is not None and path.suffix.lower() != ".npz":
            write_cloud(path, thinned(given.original, voxels))
        elif path is not None:
            used = {key: settings.resolved()[key] for key in ("version", "voxelize")}
            meta = given.meta() | {"device": backend.name, "config": used, "layers": []}
            write_results(path, Results({INPUT: voxels.tensor}, voxels.point_voxel, meta))
        return reports.input_report(given, grid) | {"output": path and str(path)}

    files = reports.report_files(
        sources, work, None, plan_outputs(sources, target, kind, [settings.path])
    )
    if as_json:
        output.print_json({"device": backend.name, "files": files})
    elif sources.is_batch:
        reports.print_batch(files)
    else:
        reports.print_input(files[0])
        if target:
            output.say(
                f"\nWrote {INPUT if target.suffix.lower() == '.npz' else 'the points'} to {target}."
            )
    return reports.exit_code(files)
