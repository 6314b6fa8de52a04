from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spcli.cli import output
from spcli.cli.options import (
    CloudOptions,
    ConfigArgument,
    DeviceName,
    InputArguments,
    Json,
    ModelOptions,
    Overrides,
    Seed,
    Threads,
    TrustInput,
    WeightsOption,
)
from spcli.cli.scores import print_precisions
from spcli.cli.sweep_options import SweepOptions

if TYPE_CHECKING:
    from spcli.quantize.job import QuantizeReport

Target = Annotated[
    Path,
    Option("--output", "-o", metavar="OUT", help="The weights to write: .safetensors or .npz."),
]
Keep = Annotated[
    list[str] | None,
    Option(metavar="LAYER", help="Keep a layer, a block or a glob of them in fp32. Repeatable."),
]


def quantize(
    config: ConfigArgument,
    inputs: InputArguments,
    *,
    target: Target,
    keep: Keep = None,
    weights: WeightsOption = None,
    seed: Seed = None,
    device: DeviceName = "cpu",
    threads: Threads = None,
    overrides: Overrides = None,
    trust_input: TrustInput = False,
    clouds: CloudOptions,
    sweeps: SweepOptions,
    as_json: Json = False,
) -> None:
    """Calibrate a network for int8 on your own clouds, and show each layer's error.

    The weights are written with each layer's ranges, for --precision int8. A few typical clouds
    are enough. Layers that read the raw features stay in fp32. For a detector, the AP of its int8
    boxes against its fp32 ones is shown too.

    \b
    Examples:
      spcli quantize street sample:street -o street8.safetensors
      spcli quantize minkunet sweeps/ -w model.pth --keep head -o model8.safetensors
    """
    from spcli.cli import reports
    from spcli.data.precision import Precision
    from spcli.quantize.job import quantize_model

    options = ModelOptions(weights, seed, device, "fp32", threads, overrides)
    model, reader = options.load(config, trust_input=trust_input), sweeps.reader(clouds.reader())
    sources = sweeps.sources(reader, inputs, None, model.config).items
    report = quantize_model(model, sources, reader, target, keep or ())
    heading = reports.model_report(model, notes_ranges=False)
    heading["precision"] = Precision.INT8
    if as_json:
        output.print_json({**heading, **report})
        return
    data = f"{output.counted(len(report['inputs']), 'input')} of {report['voxels']:,} voxels"
    output.say(f"{reports.model_line(heading)}, on {data}", "")
    _print_report(report)


def _print_report(report: "QuantizeReport") -> None:
    def percent(share: float | None) -> str | None:
        return None if share is None else f"{share:.2%}"

    rows = [
        (
            layer["name"],
            f"fp32: {layer['reason']}" if layer["reason"] else "int8",
            output.number(layer["input_range"]),
            percent(layer["error"]),
            percent(layer["accumulated_error"]),
        )
        for layer in report["layers"]
    ]
    output.print_table(("layer", "type", "input range>", "own error>", "accumulated>"), rows)
    output.say("", "Errors are relative L2 against fp32, on the calibration inputs.")
    output.say("A layer's own error is measured from exact inputs.")
    for name, error in report["outputs"].items():
        state = "all zero" if error is None else f"off by {percent(error)}"
        output.say(f"The output '{name}' is {state}.")
    if report["relabelled"] is not None:
        output.say(f"{percent(report['relabelled'])} of the voxels get another class.")
    if boxes := report["boxes"]:
        output.say(
            "", f"With fp32's boxes as the truth, int8's have this AP {boxes['criterion']}:", ""
        )
        print_precisions(boxes)
        output.say()
    output.say(f"Wrote {report['output']}. Pass it with -w, and --precision int8.")
