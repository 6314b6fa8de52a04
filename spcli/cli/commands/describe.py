"""`spcli describe`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from spcli.cli import output
from spcli.cli.options import Json, Overrides
from spcli.errors import listing, sizes

if TYPE_CHECKING:
    from spcli.interop.inspection import Description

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
    from spcli.interop.inspection import describe_config, describe_presets

    if config is not None:
        report = describe_config(config, overrides or ())
        (output.print_json if as_json else _print_description)(report)
    elif as_json:
        presets = [{"name": n, "description": text} for n, text in describe_presets().items()]
        output.print_json({"presets": presets})
    else:
        output.print_table(("preset", "what it is"), describe_presets().items())


def _print_description(report: "Description") -> None:
    output.say(f"{report['config']}: {report['description'] or 'the config is valid.'}")
    if voxelize := report["resolved"].get("voxelize"):
        stated = {key: value for key, value in voxelize.items() if value is not None}
        stated["features"] = listing(
            f if isinstance(f, str) else f["field"] for f in stated["features"]
        )
        del stated["color_scale"]
        output.say("Voxels: " + "; ".join(f"{key} {value}" for key, value in stated.items()) + ".")
    rows: list[list[object]] = []
    previous = "input"
    for layer in report["layers"]:
        sources = "" if layer["from"] == (previous,) else ", ".join(layer["from"])
        rows.append([layer["name"], layer["op"], sources])
        if report["input"]:
            box = sizes(layer["kernel"] or ())
            kernel = f"{layer['offsets']} of {box}" if "offsets" in layer else box
            rows[-1] += [
                f"{kernel}, {layer['groups']} groups" if "groups" in layer else kernel,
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
