"""`spcli quantize`."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
    WeightsOption,
)
from spcli.cli.sweep_options import SweepOptions
from spcli.errors import SpcliError, located, suggest

if TYPE_CHECKING:
    from spcli.data.tensor import Array, SparseTensor
    from spcli.engine.binding import Graph
    from spcli.engine.executor import Program
    from spcli.model import CompiledModel
    from spcli.quantize.layer_errors import QuantizationErrors

Prepared = tuple[str, "SparseTensor", "Program"]  # An input by name, and its fp32 program.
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
    seed: Seed = 0,
    device: DeviceName = "cpu",
    threads: Threads = None,
    overrides: Overrides = None,
    clouds: CloudOptions,
    sweeps: SweepOptions,
    as_json: Json = False,
) -> None:
    """Calibrate a network for int8 on your own clouds, and show each layer's error.

    It writes the weights with each layer's ranges, for --precision int8. A few typical clouds are
    enough. Layers that read the raw features stay in fp32.

    \b
    Examples:
      spcli quantize street sample:street -o street8.safetensors
      spcli quantize minkunet sweeps/ -w model.pth --keep head -o model8.safetensors
    """
    from spcli.cli import reports
    from spcli.inputs.reader import read_input
    from spcli.io.files import guard_writes
    from spcli.io.weights.files import check_weights_suffix, write_weights
    from spcli.progress import progress

    check_weights_suffix(target)
    model = ModelOptions(weights, seed, device, "fp32", threads, overrides).load(config)
    reader = sweeps.reader(clouds.reader())
    sources = sweeps.sources(reader, inputs, None).items
    guard_writes([target])
    report = reports.model_report(model, notes_ranges=False)

    def prepared(label: str) -> Iterator[Prepared]:
        with progress(label, len(sources)) as advance:
            for source in sources:
                tensor = read_input(source, reader, model.voxelize).tensor
                with located(source.name):
                    tensor, program = model.prepare(tensor)
                yield source.name, tensor, program
                advance()

    graph, quantized, reasons = _calibrate(prepared("Calibrating"), keep or ())
    errors = _measure(model, prepared("Measuring"), quantized)
    write_weights(target, quantized)
    report |= {
        "precision": "int8",
        "inputs": [source.name for source in sources],
        "output": str(target),
        "layers": _layer_reports(graph, quantized, reasons, errors),
        "outputs": {
            name: errors.accumulated[model.config.results[name]].value
            for name in model.config.outputs
        },
        "relabelled": errors.relabelled / errors.voxels if errors.voxels else None,
    }
    (output.print_json if as_json else _print_report)(report)


def _calibrate(
    inputs: Iterator[Prepared], keep: Sequence[str]
) -> tuple["Graph", dict[str, "Array"], dict[str, str]]:
    """The graph, its weights with their ranges, and why some layers stay in fp32."""
    from spcli.engine.ranges import without_ranges
    from spcli.quantize.calibration import Calibration, reasons_for_fp32

    calibration = None
    for name, tensor, program in inputs:
        if calibration is None:
            graph, weights = program.graph, without_ranges(program.weights)
            reasons = reasons_for_fp32(graph, _kept_layers(graph, keep))
            calibration = Calibration(graph, reasons)
        with located(name):
            if program.graph.parameters != graph.parameters:
                raise SpcliError("it has other channels or axes than the first input")
            calibration.observe(program, tensor)
    if calibration is None or not (ranges := calibration.ranges(weights)):
        raise SpcliError(
            "no layer can run in int8: each reads raw features, is kept, or saw only zeros"
        )
    return graph, weights | ranges, reasons


def _kept_layers(graph: "Graph", patterns: Sequence[str]) -> set[str]:
    weighted = [name for name, node in graph.nodes.items() if node.is_weighted]
    kept = set()
    for pattern in patterns:
        found = {n for n in weighted if n == pattern or fnmatchcase(f"{n}.", f"{pattern}.*")}
        if not found:
            raise SpcliError(
                f"--keep {pattern} names no layer with a weight matrix",
                suggest(pattern, weighted, "layers"),
            )
        kept |= found
    return kept


def _measure(
    model: "CompiledModel", inputs: Iterator[Prepared], weights: dict[str, "Array"]
) -> "QuantizationErrors":
    from spcli.data.precision import Precision
    from spcli.engine.executor import Program
    from spcli.quantize.layer_errors import QuantizationErrors

    config, int8 = model.config, None
    scores = config.results[config.classes.source] if config.classes else None
    errors = QuantizationErrors([config.results[name] for name in config.outputs], scores)
    for name, tensor, exact in inputs:
        if int8 is None or int8.graph is not exact.graph:
            int8 = Program(exact.graph, weights, model.device, Precision.INT8)
        with located(name):
            errors.observe(exact, int8, tensor)
    return errors


def _layer_reports(
    graph: "Graph",
    weights: dict[str, "Array"],
    reasons: dict[str, str],
    errors: "QuantizationErrors",
) -> list[dict[str, Any]]:
    from spcli.engine.ranges import input_ranges

    ranges = input_ranges(graph, weights)
    return [
        {
            "name": name,
            "precision": "int8" if name in ranges else "fp32",
            "reason": None if name in ranges else reasons.get(name, "saw only zeros"),
            "input_range": ranges[name][0] if name in ranges else None,
            "error": errors.own[name].value,
            "accumulated_error": errors.accumulated[name].value,
        }
        for name, node in graph.nodes.items()
        if node.is_weighted
    ]


def _print_report(report: dict[str, Any]) -> None:
    from spcli.cli import reports

    def percent(share: float | None) -> str | None:
        return None if share is None else f"{share:.2%}"

    output.say(
        f"{reports.model_line(report)}, on {output.counted(len(report['inputs']), 'input')}", ""
    )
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
    output.say("", "Errors are relative L2 against fp32. A layer's own is from exact inputs.")
    for name, error in report["outputs"].items():
        output.say(f"The output '{name}' is off by {percent(error or 0)}.")
    if report["relabelled"] is not None:
        output.say(f"{percent(report['relabelled'])} of the voxels get another class.")
    output.say(f"Wrote {report['output']}. Pass it with -w, and --precision int8.")
