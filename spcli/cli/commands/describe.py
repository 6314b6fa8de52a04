from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from spcli.cli import output
from spcli.cli.options import Json, Overrides
from spcli.errors import listing, sizes

if TYPE_CHECKING:
    from spcli.ops.layer import Node

OptionalConfig = Annotated[
    str | None, Argument(metavar="CONFIG", help="A YAML file or a preset's name.")
]


def describe(
    config: OptionalConfig = None, *, overrides: Overrides = None, as_json: Json = False
) -> None:
    """Check a config, and show its layers, shapes and parameters. Alone, list the presets.

    \b
    Examples:
      spcli describe
      spcli describe minkunet --set params.width=1
      spcli describe net.yaml --set input.channels=4 --set input.shape=64,64,16
    """
    from spcli.engine.binding import build_graph, stated_input
    from spcli.interop.configs import load_config

    if config is None:
        _list_presets(as_json)
        return
    loaded = load_config(config, overrides or ())
    spec = stated_input(loaded)
    layers: list[dict[str, Any]] = [
        {"name": layer.name, "op": layer.op, "from": layer.sources} for layer in loaded.layers
    ]
    if spec is not None:
        nodes = build_graph(loaded, spec).nodes
        layers = [layer | _sizes_of(nodes[layer["name"]]) for layer in layers]
    report = {
        "config": loaded.source,
        "description": loaded.description,
        "input": spec and {"channels": spec.channels, "axes": spec.axes, "shape": spec.shape},
        "layers": layers,
        "outputs": loaded.outputs,
        "parameters": spec and sum(layer["parameters"] for layer in layers),
        "resolved": loaded.resolved(),
    }
    (output.print_json if as_json else _print_description)(report)


def _list_presets(as_json: bool) -> None:
    from spcli.config.extends import presets
    from spcli.interop.configs import load_config

    described = {name: load_config(name).description for name in presets()}
    if as_json:
        output.print_json(
            {"presets": [{"name": n, "description": d} for n, d in described.items()]}
        )
    else:
        output.print_table(("preset", "what it is"), described.items())


def _sizes_of(node: "Node") -> dict[str, Any]:
    return {
        "kernel": node.geometry.kernel if node.geometry else None,
        "channels": node.output.channels,
        "shape": node.output.shape,
        "stride": node.output.stride,
        "offset": node.output.offset,
        "parameters": node.parameter_count,
        "weights": {f"{node.name}.{key}": shape for key, shape in node.parameters.items()},
    }


def _print_description(report: dict[str, Any]) -> None:
    output.say(f"{report['config']}: {report['description'] or 'the config is valid.'}")
    if voxelize := report["resolved"].get("voxelize"):
        stated = {key: value for key, value in voxelize.items() if value is not None}
        stated["features"] = listing(
            f if isinstance(f, str) else f["field"] for f in stated["features"]
        )
        del stated["color_scale"]
        output.say("Voxels: " + "; ".join(f"{key} {value}" for key, value in stated.items()) + ".")
    rows, previous = [], "input"
    for layer in report["layers"]:
        sources = "" if layer["from"] == (previous,) else ", ".join(layer["from"])
        rows.append([layer["name"], layer["op"], sources])
        if report["input"]:
            rows[-1] += [
                sizes(layer["kernel"] or ()),
                layer["channels"],
                sizes(f"{step:g}" for step in layer["stride"]),
                sizes(layer["shape"]) if layer["shape"] else "unbounded",
                layer["parameters"] or "",
            ]
        previous = layer["name"]
    output.say()
    if report["input"]:
        headers = ("layer", "op", "from", "kernel", "channels>", "stride", "shape", "parameters>")
        output.print_table(headers, rows, total=("total", *[""] * 6, report["parameters"]))
    else:
        output.print_table(("layer", "op", "from"), rows)
        output.say(
            "",
            "Shapes and channels are not checked, since they depend on the input. "
            "State it as input: {channels, axes, shape}.",
        )
    output.say("", f"Outputs: {listing(report['outputs'])}.")
