import time
from dataclasses import replace
from statistics import median
from typing import Annotated, Any

from typer import Option

from spcli.cli import output
from spcli.cli.options import CloudOptions, ConfigArgument, InputArguments, Json, ModelOptions
from spcli.errors import located

Repeat = Annotated[int, Option(min=1, metavar="N", help="Timed runs, after one to warm up.")]


def bench(
    config: ConfigArgument,
    inputs: InputArguments,
    *,
    repeat: Repeat = 5,
    network: ModelOptions,
    clouds: CloudOptions,
    as_json: Json = False,
) -> int:
    """Time voxelizing and each layer, as the median of several runs.

    Every run builds its kernel maps anew. Arithmetic counts only the neighbours that exist.

    \b
    Examples:
      spcli bench second sample:street
      spcli bench minkunet scan.bin --threads 1 --device cpu:avx2 --repeat 9
    """
    from spcli.cli import reports
    from spcli.inputs.reader import read_input
    from spcli.jobs.facts import input_report, layer_reports
    from spcli.jobs.loop import FileTask, run_files
    from spcli.machine import processor_name

    model, reader = network.load(config), clouds.reader()
    sources = reader.sources(inputs)
    report = reports.model_report(model) | {"processor": processor_name(), "repeat": repeat}

    def work(task: FileTask) -> Any:
        source = task.source
        given = read_input(source, reader, model.voxelize)
        runs, voxelizing, running = [], [], []
        for _round in range(1 + repeat):
            started = time.perf_counter()
            tensor = given.tensor if given.cloud is None else model.voxelize(given.cloud).tensor
            voxelized = time.perf_counter()
            with located(source.name):
                model.run(tensor)
                running.append(time.perf_counter() - voxelized)
                runs.append(
                    model.run(tensor, measured=True).steps
                )  # Apart, since measuring stalls a GPU.
            voxelizing.append(voxelized - started)
        steps = [
            replace(same[0], seconds=median(step.seconds for step in same))
            for same in zip(*runs[1:], strict=True)
        ]
        return input_report(given, model.config.grid) | {
            "voxelize_seconds": None if given.cloud is None else median(voxelizing[1:]),
            "seconds": median(running[1:]),
            "runs": running[1:],
            "flops": sum(step.flops for step in steps),
            "layers": layer_reports(steps),
        }

    def show(file: dict[str, Any]) -> None:
        output.say("", f"{file['path']}: {file['voxels']:,} sites", "")
        reports.print_layers(file["layers"], with_rate=True)
        seconds, runs = file["seconds"], file["runs"]
        output.say(
            "",
            f"Network: {output.milliseconds(seconds)} ms, the median of {repeat} runs from "
            f"{output.milliseconds(min(runs))} to {output.milliseconds(max(runs))}; "
            f"{file['flops'] / 1e9:.3g} GFLOP at {file['flops'] / seconds / 1e9:.0f} GFLOP/s.",
        )
        if file["voxelize_seconds"] is not None:
            output.say(f"Voxelizing: {output.milliseconds(file['voxelize_seconds'])} ms.")

    if not as_json:
        output.say(reports.model_line(report))
        output.say(f"Processor: {report['processor']}")
    files = run_files(sources, work, output.file_printer(None if as_json else show))
    if as_json:
        output.print_json({**report, "files": files})
    return reports.exit_code(files)
