"""`spcli weights`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import Json, Overrides
from spcli.errors import SpcliError, sizes

if TYPE_CHECKING:
    from spcli.io.weights.files import WeightsFile

File = Annotated[Path, Argument(metavar="FILE", help="A torch checkpoint, or native weights.")]
Config = Annotated[str | None, Argument(metavar="[CONFIG]", help="Load it for this config.")]
ConfigOption = Annotated[
    str | None, Option("--config", "-c", metavar="CONFIG", help="The same, as an option.")
]
Target = Annotated[
    Path | None, Option("--output", "-o", metavar="OUT", help="Write native .safetensors or .npz.")
]


def weights(
    file: File,
    config: Config = None,
    *,
    config_option: ConfigOption = None,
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
    from spcli.io.weights.files import read_weights

    if config and config_option:
        raise SpcliError("the config is given twice")
    if (config := config or config_option) is not None:
        report = _convert(file, config, overrides or (), target)
        (output.print_json if as_json else _print_conversion)(report)
    elif target or overrides:
        raise SpcliError("-o and --set need a config", "Name one with -c.")
    else:
        (output.print_json if as_json else _print_contents)(_contents(read_weights(file)))


def _convert(
    file: Path, config: str, overrides: Sequence[str], target: Path | None
) -> dict[str, Any]:
    from spcli.io.files import guard_writes
    from spcli.io.weights.files import write_weights
    from spcli.model import Network

    network = Network.load(config, file, overrides=overrides, allow_untraced=True)
    guard_writes([target])
    bound = network.bind(network.stated_input())
    assert bound.reading is not None
    if target is not None:
        write_weights(target, bound.weights)
    return {
        "config": config,
        "keys": len(bound.weights),
        "path": str(file),
        "seed": None,
        **bound.reading.facts(),
        "output": target and str(target),
    }


def _print_conversion(report: dict[str, Any]) -> None:
    under = f" under '{report['prefix']}'" if report["prefix"] else ""
    output.say(
        f"{report['path']} fits {report['config']}: {report['keys']} weights{under}, "
        f"{report['layout']}, axes {report['axes']}."
    )
    target = report["output"]
    output.say(f"Wrote {target}." if target else "Nothing was written: pass -o FILE.safetensors.")


def _contents(stored: "WeightsFile") -> dict[str, Any]:
    from spcli.config.extends import presets
    from spcli.interop.conventions import likely_conventions
    from spcli.interop.fitting import fitting_presets

    fits = fitting_presets(stored, presets())
    shapes = {key: array.shape for key, array in stored.arrays.items()}
    layers: dict[str, dict[str, Any]] = {}
    for key, shape in shapes.items():
        module, _, parameter = key.rpartition(".")
        layers.setdefault(module, {})[parameter] = shape
    listed = {name: own for name, own in layers.items() if own.keys() & {"weight", "kernel"}}
    conventions = [fit.reading.convention for fit in fits.values()] or likely_conventions(shapes)
    return {
        "path": stored.source,
        "libraries": list(dict.fromkeys(convention.library for convention in conventions)),
        "presets": [
            {"name": name, "needs": str(fit), **fit.reading.facts()} for name, fit in fits.items()
        ],
        "layers": [{"name": name, "parameters": own} for name, own in listed.items()],
        "other_tensors": len(shapes) - sum(map(len, listed.values())),
    }


def _print_contents(report: dict[str, Any]) -> None:
    def row(layer: dict[str, Any]) -> tuple[object, ...]:
        own = layer["parameters"]
        shape = own.get("kernel", own.get("weight"))
        kinds = {0: "other", 1: "norm", 2: "convolution" if "kernel" in own else "linear"}
        return (
            layer["name"],
            kinds.get(len(shape), "convolution"),
            sizes(shape),
            "yes" if "bias" in own else "",
        )

    output.print_table(("layer", "kind", "weight", "bias"), map(row, report["layers"]))
    if report["other_tensors"]:
        output.say("", f"Other tensors, such as an optimizer's: {report['other_tensors']:,}.")
    output.say("", f"Likely library: {'; or '.join(report['libraries']) or 'unknown'}.")
    fits = [f"{fit['name']}, {fit['needs']}" for fit in report["presets"]]
    output.say(f"Presets that it fits: {'; '.join(fits) or 'none'}.")
