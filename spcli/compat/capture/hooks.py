"""`spcli.capture`, and the three files that it writes: the dump, a draft config and its weights."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml

from spcli.compat.adapter import as_array
from spcli.compat.capture.recording import AxisOrder, Recording, weights_of
from spcli.config.schema import FORMAT_VERSION, Checkpoint
from spcli.data.tensor import AXIS_NAMES, GRID_AXES, Array
from spcli.engine.binding import Graph
from spcli.errors import SpcliError, listing, warn
from spcli.interop.checkpoint import best_readings, native_weights
from spcli.interop.fitting import choose_reading, refuse_second_reading
from spcli.io.arrays import write_npz
from spcli.io.files import (
    PathLike,
    atomic_write,
    file_hash,
    guard_writes,
    resolved,
    staging_writes,
    writing,
)
from spcli.io.weights.files import WeightsFile, write_weights
from spcli.io.weights.lazy import LazyArray
from spcli.jobs.manifest import kept_name
from spcli.ops.layer import INPUT
from spcli.ops.untraced import untraced_steps


@contextmanager
def capture(model: Any, path: PathLike, *, axes: str = "xyz") -> Iterator[None]:
    """Record one call of a model that uses spcli.nn, spconv, TorchSparse or MinkowskiEngine.

        with spcli.capture(model, "dump.npz"):
            model(batch)

    This writes the input and each layer's output to `dump.npz`, a draft config to `dump.yaml`, and
    the weights to `dump.safetensors`. If those two exist and were changed since an earlier capture,
    they are kept as `dump.kept-1.yaml` and `dump.kept-1.safetensors`.

    Args:
        model: The torch module, which the block must call as `model(...)`.
        path: The dump's name, which ends in `.npz`.
        axes: The order of the model's coordinates, such as "zyx", or "txyz" with a fourth
            axis. The files have x, y, z, t.
    """
    from spcli.compat.capture.tracer import Tracer  # This imports torch.

    dump = Path(path)
    if dump.suffix.lower() != ".npz":
        raise SpcliError(f"{dump}: a capture is written to a file that ends in .npz")
    if sorted(axes) not in (sorted(AXIS_NAMES), sorted(GRID_AXES)):
        raise SpcliError(f"axes='{axes}' is not an order such as xyz or zyx")
    files = dump, dump.with_suffix(".yaml"), dump.with_suffix(".safetensors")
    guard_writes(files)
    recording = Recording(AxisOrder(axes))
    with ExitStack() as hooks:
        tracer = hooks.enter_context(Tracer(recording))
        for name, module in model.named_modules():
            enter = partial(tracer.enter, name)
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            # Before the user's hooks on a layer, so that what they compute is traced too.
            hooks.enter_context(module.register_forward_hook(tracer.leave, prepend=bool(name)))
        yield
    if not recording.layers:
        raise SpcliError(
            f"{dump}: no sparse layer ran, so there is nothing to write",
            "Call the model inside the with block, as model(...).",
        )
    checkpoint = _checkpoint_section(recording, model, tracer.layouts)
    _write_draft(recording, list(dict.fromkeys(tracer.outputs)), checkpoint, files)
    if tracer.calls > 1:
        warn(f"{dump} holds only the first of the model's {tracer.calls} calls")
    if steps := untraced_steps(layer.node.layer for layer in recording.layers.values()):
        text = listing(steps.values(), 5)
        is_training = model.training and ("batch_norm" in text or "dropout" in text)
        advice = "Call model.eval() first" if is_training else "Replace them before you run it"
        warn(f"{files[1]} has stand-ins for steps that could not be traced: {text}. {advice}.")


def _write_draft(
    recording: Recording,
    outputs: list[str],
    checkpoint: dict[str, Any],
    files: tuple[Path, Path, Path],
) -> None:
    dump, config, weights = files
    arrays: dict[str, Array] = {}
    for name, rows in recording.tensors.items():
        arrays |= {f"{name}/coords": rows.coords, f"{name}/features": rows.values}
    if (shape := recording.specs[INPUT].shape) is not None:
        arrays[f"{INPUT}/shape"] = np.array(shape, np.int32)
    text = _config_text(recording, outputs, checkpoint, weights.name).encode()
    with staging_writes() as staged:
        write_weights(weights, weights_of(list(recording.layers.values())))
        weights_hash = file_hash(staged[0].partial)
        with atomic_write(config) as file:
            file.write(text + _checksum_line(text, weights_hash))
        write_npz(dump, arrays)
        with writing(config):
            _keep_users_files(config, weights, weights_hash)
            for finished in staged:
                finished.commit()


def _checksum_line(text: bytes, weights_hash: str) -> bytes:
    digest = hashlib.sha256(text + weights_hash.encode()).hexdigest()[:16]
    return f"# Checksum {digest}: a later capture keeps this draft if you edit it.\n".encode()


def _keep_users_files(config: Path, weights: Path, new_weights_hash: str) -> None:
    """Move an earlier config and its weights aside, unless they are an unedited draft."""
    text = config.read_bytes() if config.exists() else None
    old_hash = file_hash(weights) if weights.exists() else new_weights_hash
    body = (text or b"").rpartition(b"# Checksum ")[0]
    if text == body + _checksum_line(body, old_hash):
        return
    paths = [config] * (text is not None) + [weights] * (old_hash != new_weights_hash)
    free = ({path: kept_name(resolved(path), n) for path in paths} for n in itertools.count(1))
    kept = next(names for names in free if not any(map(os.path.lexists, names.values())))
    for path, name in kept.items():
        resolved(path).rename(name)
        warn(f"{path} is not part of an unedited draft, so it is kept as {name}")
    if text is not None and weights in kept:  # The kept config must not load the new weights.
        old, new = (
            f"weights: {_one_line(path.name)}".encode() for path in (weights, kept[weights])
        )
        with atomic_write(kept[config]) as file:
            file.write(re.sub(b"(?m)^" + re.escape(old), lambda _: new, text))


def _checkpoint_section(recording: Recording, model: Any, layouts: list[str]) -> dict[str, Any]:
    """The settings that load the model's own state dict, which has one of these layouts."""
    section: dict[str, Any] = {}
    if recording.axes.letters != AXIS_NAMES:
        section["axes"] = recording.axes.letters
    owners = {id(value): key.rpartition(".")[0] for key, value in model.named_parameters()}
    modules = {n: owners.get(id(layer.proposal.parameter)) for n, layer in recording.layers.items()}
    if rename := {name: module for name, module in modules.items() if module and module != name}:
        section["names"] = {"model": {"rename": rename}}
    # Left unstated where it can be, so that checkpoints in other layouts load too.
    choices = [section | {"layout": name} for name in layouts]
    fitting = (each for each in (section, *choices) if _loads_state_dict(recording, model, each))
    return next(fitting, choices[0] if choices else section)


def _loads_state_dict(recording: Recording, model: Any, section: dict[str, Any]) -> bool:
    """Whether the model's state dict gives the draft's weights under these settings."""
    graph = Graph(recording.specs, {name: layer.node for name, layer in recording.layers.items()})
    tensors = (*model.named_parameters(), *model.named_buffers())
    arrays = {key: LazyArray(tuple(v.shape), partial(as_array, v)) for key, v in tensors}
    stored = WeightsFile("the model", arrays, is_torch=True)
    readings = best_readings(graph, stored, msgspec.convert(section, Checkpoint))
    if readings[0].faults:
        return False
    try:
        reading = choose_reading(graph, stored, readings)
        if "layout" not in section:
            refuse_second_reading(graph, stored, reading)
    except SpcliError:
        return False
    drafted = weights_of(list(recording.layers.values()))
    return all(np.array_equal(drafted[k], v) for k, v in native_weights(graph, stored, reading))


def _config_text(
    recording: Recording, outputs: list[str], checkpoint: dict[str, Any], weights: str
) -> str:
    spec = recording.specs[INPUT]
    input: dict[str, Any] = {"channels": spec.channels, "axes": spec.axes}
    if spec.shape is not None:
        input["shape"] = list(spec.shape)
    lines = [
        "# Drafted by spcli.capture. To run it on clouds, replace `input` by `voxelize`.",
        f"version: {FORMAT_VERSION}",
        f"weights: {_one_line(weights)}",
        f"input: {_one_line(input)}",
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
