from typing import Annotated

from typer import Option

from spcli.cli import output
from spcli.cli.options import CloudOptions, ConfigArgument, InputArguments, Json, ModelOptions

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
    from spcli.jobs.bench import BenchReport, bench_file
    from spcli.jobs.loop import run_files
    from spcli.machine import processor_name

    model, reader = network.load(config), clouds.reader()
    sources = reader.sources(inputs)
    report = reports.model_report(model)
    processor = processor_name()

    def show(file: BenchReport) -> None:
        output.say("", f"{file['path']}: {file['voxels']:,} sites", "")
        reports.print_layers(file["layers"], with_rate=True)
        reports.print_unions(file["layers"])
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
        output.say(reports.model_line(report), f"Processor: {processor}")
    on_file = output.file_printer(None if as_json else show)
    files = run_files(sources, lambda task: bench_file(model, reader, task.source, repeat), on_file)
    if as_json:
        output.print_json({**report, "processor": processor, "repeat": repeat, "files": files})
    return reports.exit_code(files)
