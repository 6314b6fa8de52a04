import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from spcli.cli import output
from spcli.cli.options import CloudOptions, ConfigArgument, InputArguments, Json, ModelOptions
from spcli.cli.their_options import Allow, Only, Plot, TheirOptions, check_picture
from spcli.errors import SpcliError, located

if TYPE_CHECKING:
    from spcli.data.tensor import SparseTensor
    from spcli.diff.declared import Declared
    from spcli.diff.model import ModelDiff
    from spcli.model import CompiledModel

Against = Annotated[
    str | None,
    Option(
        metavar="OTHER",
        help="dense, dense:tf32, spconv, a device such as cpu:avx2, a precision such as fp16, "
        "or saved results or a dump.  [default: cuda, or without a GPU dense]",
    ),
]
Grad = Annotated[bool, Option("--grad", help="Compare each layer's gradients too.")]
Shrink = Annotated[
    Path | None, Option(metavar="DIR", help="Write the smallest case that shows the difference.")
]


def diff(
    config: ConfigArgument,
    inputs: InputArguments,
    *,
    against: Against = None,
    taps: Only = None,
    grad: Grad = False,
    allow: Allow = False,
    shrink: Shrink = None,
    plot: Plot = None,
    theirs: TheirOptions,
    network: ModelOptions,
    clouds: CloudOptions,
    as_json: Json = False,
) -> int:
    """Judge a network against an oracle, a device or a dump, and say where and why it differs.

    Both sides get the same input for each layer, so the layer at fault is the one named. With
    several inputs, a folder after --against holds <stem>.npz for each.

    \b
    Examples:
      spcli diff second sample:street
      spcli diff street sample:street --grad --tap stem.conv
      spcli diff second sample:street --against bf16 --plot errors.png
      spcli diff net.yaml scan.bin -w net.safetensors --against dump.npz --their-axes zyx
      spcli diff net.yaml scan.bin --against cpu:avx2 --shrink bug/
    """
    from spcli.cli import reports, verdicts
    from spcli.diff.model import diff_model
    from spcli.diff.shrink import FILES
    from spcli.diff.sides import default_side, is_runnable
    from spcli.inputs.reader import read_input
    from spcli.io.files import guard_writes, note_inputs
    from spcli.io.tensors.dumps import dump_files
    from spcli.jobs.loop import FileTask, run_files

    model, reader = network.load(config, allow_untraced=True), clouds.reader()
    sources = reader.sources(inputs)
    declared, other = theirs.declared(), against or default_side(model)
    if sources.is_batch and (shrink or plot):
        raise SpcliError("--shrink and --plot take one input")
    if sources.is_batch and not is_runnable(other) and not Path(other).is_dir():
        raise SpcliError(f"with several inputs, --against names a folder, and {other} is none")
    check_picture(plot)
    if shrink or plot:
        note_inputs([] if is_runnable(other) else dump_files(other))
        case = [shrink / name for name in FILES] if shrink else []
        guard_writes([plot, *case])
    report: dict[str, Any] = reports.model_report(model) | {"default_against": against is None}
    ours = f"{model.device.name}, {model.precision}"

    def work(task: FileTask) -> Any:
        source = task.source
        given = read_input(source, reader, model.voxelize)
        own_file = sources.is_batch and not is_runnable(other)
        side = str(Path(other, f"{source.stem}.npz")) if own_file else other
        with located(source.name):
            diffed = diff_model(model, given.tensor, side, declared, taps or (), grad=grad)
        file = {"against": diffed.other, **verdicts.comparison_report(diffed.comparison)}
        if plot is not None:
            from spcli.diff.plot import plot_comparison

            plot_comparison(diffed.comparison, (ours, diffed.other), plot)
        if shrink is not None:
            file["shrunk"] = _shrink(model, given.tensor, diffed, other, declared, shrink)
        return file

    report |= verdicts.summary_report(
        run_files(sources, work, output.file_printer()), sources.is_batch
    )
    if as_json:
        output.print_json(report)
        return verdicts.exit_code(report, allow)
    default = ", the default where there is no GPU" if not against and other == "dense" else ""
    output.say(
        f"A: {reports.model_line(report)}", f"B: {report.get('against', other)}{default}", ""
    )
    if sources.is_batch:
        verdicts.print_files(report)
    else:
        verdicts.print_tensors(report)
        verdicts.print_conclusion(report)
    if shrink is not None:
        _print_shrunk(report["shrunk"])
    return verdicts.exit_code(report, allow)


def _shrink(
    model: "CompiledModel",
    tensor: "SparseTensor",
    diffed: "ModelDiff",
    against: str,
    declared: "Declared",
    folder: Path,
) -> dict[str, Any] | None:
    from spcli import __version__
    from spcli.diff import shrink
    from spcli.machine import processor_name

    if (first := diffed.first_difference) is None:
        return None
    case = shrink.shrink(model, tensor, first, against, declared)
    words = ["spcli", "diff", shrink.CONFIG, shrink.SITES, "--device", model.device.name]
    words += ["--against", against if case.theirs is None else shrink.THEIRS]
    words += ["--precision", case.precision] if case.precision != "fp32" else []
    words += ["--their-precision", declared.precision] if declared.precision else []
    finding = first.finding
    summary = (
        f"spcli {__version__} on {processor_name()} gave the verdict {finding.verdict} at "
        f"{finding.name!r}. Causes: {', '.join(finding.causes) or 'unknown'}."
    )
    case.write(folder, shlex.join(words), summary)
    return {
        "folder": str(folder),
        "layers": len(case.config["layers"]),
        "sites": len(case.tensor),
        "reproduces": case.reproduces,
        "command": shlex.join(words),
    }


def _print_shrunk(shrunk: dict[str, Any] | None) -> None:
    if shrunk is None:
        output.say("No layer's result differs, so there is nothing to shrink.")
        return
    layers, sites = (
        output.counted(shrunk["layers"], "layer"),
        output.counted(shrunk["sites"], "site"),
    )
    shows = "There" if shrunk["reproduces"] else "It did not recur on its own. To try again there"
    output.say(
        f"Wrote {layers} and {sites} to {shrunk['folder']}. {shows}, run: {shrunk['command']}"
    )
