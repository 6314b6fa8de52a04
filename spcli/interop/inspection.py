"""What a config or a weights file holds, as `spcli describe` and `spcli weights` report it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from spcli.config.extends import presets
from spcli.data.tensor import Shape
from spcli.engine.binding import build_graph, stated_input
from spcli.interop.configs import load_config
from spcli.interop.conventions import likely_conventions
from spcli.io.weights.files import read_weights

LayerLink = TypedDict("LayerLink", {"name": str, "op": str, "from": tuple[str, ...]})


class LayerDescription(LayerLink, total=False):
    """The sizes are present only if the config states its input."""

    kernel: Shape | None  # For a list of offsets, the box around them.
    offsets: int  # Only for a list of offsets: its length.
    groups: int  # Only where there are several.
    channels: int
    shape: Shape | None
    stride: tuple[float, ...]
    offset: tuple[float, ...]
    parameters: int
    weights: dict[str, Shape]


class InputDescription(TypedDict):
    channels: int
    axes: int
    shape: Shape | None


class Description(TypedDict):
    config: str
    description: str
    input: InputDescription | None
    layers: list[LayerDescription]
    outputs: tuple[str, ...]
    parameters: int | None
    resolved: dict[str, Any]  # The flat config, with every default stated.


class StoredLayer(TypedDict):
    name: str
    parameters: dict[str, Shape]


class WeightsContents(TypedDict):
    path: str
    libraries: list[str]
    presets: list[dict[str, str]]  # Each with name, needs, layout, axes and prefix.
    layers: list[StoredLayer]
    other_tensors: int


def describe_presets() -> dict[str, str]:
    return {name: load_config(name).description for name in presets()}


def describe_config(source: str, overrides: Sequence[str]) -> Description:
    """Check a config without data, and list its layers."""
    config = load_config(source, overrides)
    spec = stated_input(config)
    layers: list[LayerDescription] = [
        {"name": layer.name, "op": layer.op, "from": layer.sources} for layer in config.layers
    ]
    nodes = {} if spec is None else build_graph(config, spec).nodes
    for layer in layers if nodes else ():
        node = nodes[layer["name"]]
        layer["kernel"] = node.geometry.kernel if node.geometry else None
        if node.geometry and node.geometry.offsets:
            layer["offsets"] = node.geometry.volume
        if node.groups > 1:
            layer["groups"] = node.groups
        layer["channels"], layer["shape"] = node.output.channels, node.output.shape
        layer["stride"], layer["offset"] = node.output.stride, node.output.offset
        layer["parameters"] = node.parameter_count
        layer["weights"] = {f"{node.name}.{key}": shape for key, shape in node.parameters.items()}
    return Description(
        config=config.source,
        description=config.description,
        input=None
        if spec is None
        else InputDescription(channels=spec.channels, axes=spec.axes, shape=spec.shape),
        layers=layers,
        outputs=config.outputs,
        parameters=None if spec is None else sum(layer["parameters"] for layer in layers),
        resolved=config.resolved(),
    )


def describe_weights(path: Path) -> WeightsContents:
    """List a file's layers, the library that probably wrote it, and the presets that it fits."""
    from spcli.interop.fitting import fitting_presets  # `describe` starts faster without it.

    stored = read_weights(path)
    fits = fitting_presets(stored, presets())
    shapes = {key: array.shape for key, array in stored.arrays.items()}
    modules: dict[str, dict[str, Shape]] = {}
    for key, shape in shapes.items():
        module, _, parameter = key.rpartition(".")
        modules.setdefault(module, {})[parameter] = shape
    layers = {name: held for name, held in modules.items() if held.keys() & {"weight", "kernel"}}
    conventions = [fit.reading.convention for fit in fits.values()] or likely_conventions(shapes)
    return WeightsContents(
        path=stored.source,
        libraries=list(dict.fromkeys(convention.library for convention in conventions)),
        presets=[
            {"name": name, "needs": str(fit), **fit.reading.facts()} for name, fit in fits.items()
        ],
        layers=[StoredLayer(name=name, parameters=held) for name, held in layers.items()],
        other_tensors=len(shapes) - sum(map(len, layers.values())),
    )
