from pathlib import Path
from typing import Annotated, Any

from typer import Option

from spcli.cli import output
from spcli.cli.options import (
    CloudOptions,
    ConfigArgument,
    FileFormat,
    InputArguments,
    Json,
    ModelOptions,
    Output,
)
from spcli.errors import SpcliError, listing

Taps = Annotated[
    list[str] | None,
    Option("--tap", metavar="NAME|all", help="Store this layer or block too. Repeatable."),
]
Channels = Annotated[
    list[str] | None,
    Option(
        metavar="NAME[:0,1]", help="Put a layer's values on the points, not classes. Repeatable."
    ),
]
LabelField = Annotated[
    str | None, Option(metavar="NAME", help="The field for classes.  [default: classification]")
]


def run(
    config: ConfigArgument,
    inputs: InputArguments,
    *,
    target: Output = None,
    kind: FileFormat = None,
    taps: Taps = None,
    channels: Channels = None,
    label_field: LabelField = None,
    network: ModelOptions,
    clouds: CloudOptions,
    as_json: Json = False,
) -> int:
    """Run a network on clouds or tensors.

    To an .npz it writes tensors. To a cloud it writes the input's points with their classes.

    \b
    Examples:
      spcli run second sample:street -o out.npz
      spcli run minkunet sweeps/ -w model.safetensors -o results/
      spcli run centerpoint scan.pcd.bin --field time=0 --tap conv2 -o out.npz
      spcli run minkunet tile.laz --recenter --field intensity=intensity/65535 -o labelled.laz
    """
    from spcli.cli import reports
    from spcli.jobs.inference import infer, model_facts
    from spcli.jobs.inputs import read_input
    from spcli.jobs.labelling import Labelling
    from spcli.jobs.sources import Source, plan_outputs

    model, reader = network.load(config), clouds.reader()
    sources = reader.sources(inputs, target)
    model._config.select(taps or ())
    targets = plan_outputs(sources, target, kind, [model._weights_path, model._config.path])
    labelling = Labelling(model._config, channels or (), label_field)
    onto_points = targets[0] is not None and targets[0].suffix.lower() != ".npz"
    if onto_points and taps:
        raise SpcliError("--tap is for an .npz", "--channels NAME puts a layer on the points.")
    if not onto_points and (channels or label_field):
        raise SpcliError("--channels and --label-field need a cloud to write, such as -o out.laz")
    report = reports.model_report(model)

    def work(source: Source, path: Path | None) -> dict[str, Any]:
        given = read_input(source, reader, model.voxelize)
        outcome = infer(model, given, taps or (), path, labelling)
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
