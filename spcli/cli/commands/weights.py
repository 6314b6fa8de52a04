from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import Json, Overrides
from spcli.errors import SpcliError, listing, sizes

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
    from spcli.backends.devices import open_device
    from spcli.io.files import check_target
    from spcli.io.weights.files import read_weights, write_weights
    from spcli.jobs.facts import model_facts
    from spcli.model.compiled import CompiledModel
    from spcli.model.network import Network

    if config and config_option:
        raise SpcliError("the config is given twice")
    if (config := config or config_option) is None:
        if target or overrides:
            raise SpcliError("-o and --set need a config", "Name one with -c.")
        (output.print_json if as_json else _print_contents)(_contents(read_weights(file)))
        return
    if target is not None:
        check_target(target, inputs=[file])
    model = CompiledModel(Network.load(config, file, overrides=overrides or ()), open_device())
    count = len(model.stated_program().weights)
    if target is not None:
        write_weights(target, model.stated_program().weights)
    report = {"config": config, "keys": count, **model_facts(model)["weights"]}
    if as_json:
        output.print_json(report | {"output": target and str(target)})
        return
    under = f" under '{report['prefix']}'" * bool(report["prefix"])
    output.say(
        f"{file} fits {config}: {count} weights{under}, {report['layout']}, axes {report['axes']}."
    )
    output.say(f"Wrote {target}." if target else "Nothing was written: pass -o FILE.safetensors.")


def _contents(stored: "WeightsFile") -> dict[str, Any]:
    from spcli.config.config import presets
    from spcli.graph.binding import stated_input
    from spcli.interop.checkpoint import likely_conventions
    from spcli.interop.configs import load_config
    from spcli.interop.fitting import closest_fit

    fits, conventions = [], []
    for name in presets():
        config = load_config(name)
        spec = stated_input(config)
        assert spec is not None
        if not (fit := closest_fit(config, spec, stored)).reading.faults:
            fits.append({"name": name, "needs": str(fit), **fit.reading.facts()})
            conventions.append(fit.reading.convention)
    shapes = {key: array.shape for key, array in stored.arrays.items()}
    layers: dict[str, dict[str, Any]] = {}
    for key, shape in shapes.items():
        module, _, parameter = key.rpartition(".")
        layers.setdefault(module, {})[parameter] = shape
    listed = {name: own for name, own in layers.items() if own.keys() & {"weight", "kernel"}}
    conventions = conventions or likely_conventions(shapes)
    return {
        "path": stored.source,
        "libraries": list(dict.fromkeys(convention.library for convention in conventions)),
        "presets": fits,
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
            "yes" * ("bias" in own),
        )

    output.print_table(("layer", "kind", "weight", "bias"), map(row, report["layers"]))
    if report["other_tensors"]:
        output.say(f"\nOther tensors, such as an optimizer's: {report['other_tensors']:,}.")
    output.say(f"\nLikely library: {'; or '.join(report['libraries']) or 'unknown'}.")
    fits = [f"{fit['name']}, {fit['needs']}" for fit in report["presets"]]
    output.say(f"Presets that it fits: {'; '.join(fits) or listing([])}.")
