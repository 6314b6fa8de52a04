"""The three files that a recording becomes: the dump, the draft config and its weights."""

from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml

from spcli.compat.capture.arrays import as_array
from spcli.compat.capture.recording import Recording, weights_of
from spcli.config.schema import FORMAT_VERSION, Checkpoint
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.engine.binding import Graph
from spcli.errors import SpcliError
from spcli.interop.checkpoint import best_readings
from spcli.interop.checkpoint_checks import choose_reading
from spcli.io.arrays import write_npz
from spcli.io.files import atomic_write
from spcli.io.weights.files import WeightsFile, write_weights
from spcli.io.weights.lazy import LazyArray
from spcli.ops.layer import INPUT


def write_draft(
    recording: Recording,
    outputs: list[str],
    checkpoint: dict[str, Any],
    files: tuple[Path, Path, Path],
) -> None:
    dump, config, weights = files
    arrays: dict[str, Array] = {}
    for name, (coords, features) in recording.tensors.items():
        arrays |= {f"{name}/coords": coords, f"{name}/features": features}
    if (shape := recording.specs[INPUT].shape) is not None:
        arrays[f"{INPUT}/shape"] = np.array(shape, np.int32)
    write_weights(weights, weights_of(list(recording.layers.values())))
    with atomic_write(config) as file:
        file.write(_config_text(recording, outputs, checkpoint, weights.name).encode())
    write_npz(dump, arrays)


def checkpoint_section(recording: Recording, model: Any, layout: str | None) -> dict[str, Any]:
    """What it takes to load the model's own state dict, whose weights have this layout."""
    section: dict[str, Any] = {}
    if recording.axes.letters != AXIS_NAMES:
        section["axes"] = recording.axes.letters
    owners = {id(value): key.rpartition(".")[0] for key, value in model.named_parameters()}
    modules = {n: owners.get(id(layer.proposal.parameter)) for n, layer in recording.layers.items()}
    if rename := {name: module for name, module in modules.items() if module and module != name}:
        section["names"] = {"model": {"rename": rename}}
    # Left unstated where it can be, so that checkpoints in other layouts load too.
    if layout is not None and layout != _guessed_layout(recording, model, section):
        section["layout"] = layout
    return section


def _guessed_layout(recording: Recording, model: Any, section: dict[str, Any]) -> str | None:
    graph = Graph(recording.specs, {name: layer.node for name, layer in recording.layers.items()})
    tensors = (*model.named_parameters(), *model.named_buffers())
    arrays = {key: LazyArray(tuple(v.shape), partial(as_array, v)) for key, v in tensors}
    stored = WeightsFile("the model", arrays, is_torch=True)
    readings = best_readings(graph, stored, msgspec.convert(section, Checkpoint))
    try:
        return (
            None if readings[0].faults else choose_reading(graph, stored, readings).convention.name
        )
    except SpcliError:
        return None


def _config_text(
    recording: Recording, outputs: list[str], checkpoint: dict[str, Any], weights: str
) -> str:
    spec = recording.specs[INPUT]
    given: dict[str, Any] = {"channels": spec.channels, "axes": spec.axes}
    if spec.shape is not None:
        given["shape"] = list(spec.shape)
    lines = [
        "# Drafted by spcli.capture. To run it on clouds, replace `input` by `voxelize`.",
        f"version: {FORMAT_VERSION}",
        f"weights: {_one_line(weights)}",
        f"input: {_one_line(given)}",
        "layers:",
    ]
    previous = INPUT
    for name, layer in recording.layers.items():
        settings = layer.proposal.settings
        entry = {"name": name, "op": settings["op"], "from": list(layer.node.sources), **settings}
        if entry["from"] == [previous]:
            del entry["from"]
        if settings["op"] == "untraced":
            lines.append(f"  # NOT TRACED: {settings['step']}. Replace this layer.")
        lines.append(f"  - {_one_line(entry)}")
        previous = name
    lines.append(f"outputs: {_one_line(outputs or [previous])}")
    if checkpoint:
        lines.append(f"checkpoint: {_one_line(checkpoint)}")
    return "\n".join(lines) + "\n"


def _one_line(value: Any) -> str:
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6)
    return text.strip()[1:-1]
