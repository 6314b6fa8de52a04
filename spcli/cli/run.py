from pathlib import Path
from typing import Annotated, Any

from typer import Option

from spcli.cli import output
from spcli.cli.options import (
    CloudOptions,
    ConfigArgument,
    InputArguments,
    Json,
    ModelOptions,
    Output,
)
from spcli.errors import listing

Taps = Annotated[
    list[str] | None,
    Option("--tap", metavar="NAME|all", help="Store this layer or block too. Repeatable."),
]


def run(
    config: ConfigArgument,
    inputs: InputArguments,
    *,
    target: Output = None,
    taps: Taps = None,
    network: ModelOptions,
    clouds: CloudOptions,
    as_json: Json = False,
) -> int:
    """Run a network on clouds or tensors.

    \b
    Examples:
      spcli run second sample:street -o out.npz
      spcli run minkunet sweeps/ -w model.safetensors -o results/
      spcli run centerpoint scan.pcd.bin --field time=0 --tap conv2 -o out.npz
      spcli run minkunet tile.laz --recenter --field intensity=intensity/65535 -o out.npz
    """
    from spcli.cli import reports
    from spcli.jobs.inference import infer, model_facts
    from spcli.jobs.inputs import read_input
    from spcli.jobs.sources import Source, find_sources, plan_outputs

    model, reader, sources = network.load(config), clouds.reader(), find_sources(inputs, target)
    model._config.select(taps or ())
    targets = plan_outputs(sources, target, [model._weights_path, model._config.path])
    report = reports.model_report(model)

    def work(source: Source, path: Path | None) -> dict[str, Any]:
        given = read_input(source, reader, model.voxelize)
        outcome = infer(model, given, taps or (), path)
        return reports.input_report(given, model._config.grid) | {
            "layers": reports.layer_reports(outcome.steps),
            "seconds": sum(step.seconds for step in outcome.steps),
            "tensors": list(outcome.tensors),
            "output": path and str(path),
        }

    files = reports.report_files(sources, work, None, targets)
    report |= model_facts(
        model
    )  # Where the input settles the shapes, the layout is known only now.
    if as_json:
        output.print_json({**report, "files": files})
    elif sources.is_batch:
        output.say(reports.model_line(report))
        reports.print_batch(files)
    else:
        (file,) = files
        reports.print_input(file)
        output.say()
        output.say(reports.model_line(report))
        output.say()
        reports.print_layers(file["layers"])
        written = f"Wrote {listing(file['tensors'], 8)} to {target}."
        output.say("\n" + (written if target else "Nothing was written: pass -o FILE.npz."))
    return reports.exit_code(files)
