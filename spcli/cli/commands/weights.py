"""`spcli weights`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import Json, Overrides
from spcli.errors import SpcliError, sizes

if TYPE_CHECKING:
    from spcli.interop.inspection import StoredLayer, WeightsContents
    from spcli.model import Conversion

File = Annotated[Path, Argument(metavar="FILE", help="A torch checkpoint, or native weights.")]
Config = Annotated[
    str | None, Option("--config", "-c", metavar="CONFIG", help="Load the file for this config.")
]
Target = Annotated[
    Path | None, Option("--output", "-o", metavar="OUT", help="Write native .safetensors or .npz.")
]


def weights(
    file: File,
    *,
    config: Config = None,
    target: Target = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """List a checkpoint's layers, its likely library and the presets that it fits, or convert it.

    \b
    Examples:
      spcli weights model.pth
      spcli weights model.pth -c second -o model.safetensors
      spcli weights model.pth -c net.yaml --set checkpoint.axes=zyx -o model.safetensors
    """
    from spcli.interop.inspection import describe_weights
    from spcli.model import convert_weights

    if config is not None:
        report = convert_weights(file, config, overrides or (), target)
        (output.print_json if as_json else _print_conversion)(report)
    elif target or overrides:
        raise SpcliError("-o and --set need a config", "Name one with -c.")
    else:
        (output.print_json if as_json else _print_contents)(describe_weights(file))


def _print_conversion(report: "Conversion") -> None:
    under = f" under '{report['prefix']}'" if report["prefix"] else ""
    output.say(
        f"{report['path']} fits {report['config']}: {report['keys']} weights{under}, "
        f"{report['layout']}, axes {report['axes']}."
    )
    target = report["output"]
    output.say(f"Wrote {target}." if target else "Nothing was written: pass -o FILE.safetensors.")


def _print_contents(report: "WeightsContents") -> None:
    def row(layer: "StoredLayer") -> tuple[object, ...]:
        shapes = layer["parameters"]
        shape = shapes["kernel" if "kernel" in shapes else "weight"]
        kinds = {0: "other", 1: "norm", 2: "convolution" if "kernel" in shapes else "linear"}
        kind = kinds.get(len(shape), "convolution")
        return layer["name"], kind, sizes(shape), "yes" if "bias" in shapes else ""

    output.print_table(("layer", "kind", "weight", "bias"), map(row, report["layers"]))
    if report["other_tensors"]:
        output.say("", f"Other tensors, such as an optimizer's: {report['other_tensors']:,}.")
    output.say("", f"Likely library: {'; or '.join(report['libraries']) or 'unknown'}.")
    fits = [f"{fit['name']}, {fit['needs']}" for fit in report["presets"]]
    output.say(f"Presets that it fits: {'; '.join(fits) or 'none'}.")
