import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spcli.cli import output
from spcli.cli.options import (
    CloudOptions,
    ConfigArgument,
    InputArguments,
    Json,
    ModelOptions,
    check_picture,
)
from spcli.cli.their_options import Allow, Only, Plot, TheirOptions

if TYPE_CHECKING:
    from spcli.diff.report import ShrunkCase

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
    from spcli.diff.model import DiffRequest, diff_files
    from spcli.diff.sides import default_side

    check_picture(plot)
    model, reader = network.load(config, allow_untraced=True), clouds.reader()
    sources, other = reader.sources(inputs), against or default_side(model)
    request = DiffRequest(other, theirs.declared(), taps or (), grad)
    heading = reports.model_report(model)
    files = diff_files(model, sources, reader, request, output.file_printer(), shrink, plot)
    if not sources.is_batch:
        verdicts.add_confirming_command(files[0]["report"], sys.argv[1:])
    if as_json:
        judged = verdicts.files_json(files, sources.is_batch)
        output.print_json({**heading, "default_against": against is None, **judged})
        return verdicts.files_exit_code(files, allow)
    label = other if sources.is_batch else files[0]["report"].details["against"]
    default = ", the default where there is no GPU" if not against and other == "dense" else ""
    output.say(f"A: {reports.model_line(heading)}", f"B: {label}{default}", "")
    if sources.is_batch:
        verdicts.print_files(files)
    else:
        verdicts.print_tensors(report := files[0]["report"])
        verdicts.print_conclusion(report)
        if shrink is not None:
            _print_shrunk(report.details["shrunk"])
    return verdicts.files_exit_code(files, allow)


def _print_shrunk(shrunk: "ShrunkCase | None") -> None:
    if shrunk is None:
        output.say("No layer's values can be shown to differ, so there is nothing to shrink.")
        return
    layers = output.counted(shrunk["layers"], "layer")
    sites = output.counted(shrunk["sites"], "site")
    there = "There" if shrunk["reproduces"] else "The difference did not recur. To retry there"
    output.say(
        f"Wrote {layers} and {sites} to {shrunk['folder']}. {there}, run: {shrunk['command']}"
    )
