"""Cutting the first difference down to the fewest layers and sites that still show it."""

import json
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from spcli import __version__
from spcli.config.config import config_from_text
from spcli.config.schema import FORMAT_VERSION
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.rows import Rows
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.diff.layout import Declared, Layout
from spcli.diff.replay import Segment
from spcli.diff.report import Finding, ShrunkCase
from spcli.diff.sides import is_runnable, open_side
from spcli.diff.walk import FirstDifference, NetworkWalk, against_backend, against_dump
from spcli.engine.binding import Graph, build_graph
from spcli.engine.executor import Program
from spcli.engine.ranges import is_range
from spcli.io.arrays import write_npz
from spcli.io.files import atomic_write, file_hash, staging_writes, writing
from spcli.io.tensors.dumps import Entry
from spcli.io.weights.files import write_weights
from spcli.jobs.folders import locked, move_aside
from spcli.machine import processor_name
from spcli.model import CompiledModel
from spcli.ops.layer import INPUT

CONFIG, WEIGHTS, SITES, THEIRS = "config.yaml", "weights.safetensors", "input.npz", "theirs.npz"
README = "README.md"
FILES = (CONFIG, WEIGHTS, SITES, THEIRS, README)
_MOST_TRIES = 400


def write_smallest_case(
    folder: Path,
    model: CompiledModel,
    tensor: SparseTensor,
    first: FirstDifference,
    against: str,
    declared: Declared,
) -> ShrunkCase:
    """Write the case for a bug report. Other files of the same names are kept under new ones."""
    tensor, whole = model.prepare(tensor)
    segment = _with_one_input(whole.graph, first.segment)
    (start,), name = segment.inputs, segment.last.name
    source = first.inputs.get(start)
    source = whole.run(tensor, [start]).tensors[start] if source is None else source
    config, weights = _network(model, whole, segment, source, declared.precision or against)
    parsed = config_from_text(json.dumps(config), CONFIG)
    graph = build_graph(parsed, TensorSpec.of_input(source.channels, source.axes, source.shape))
    # Without a range, none of these layers is int8.
    is_float = model.precision is Precision.INT8 and not any(map(is_range, weights))
    program = Program(graph, weights, model.device, Precision.FP32 if is_float else model.precision)
    worst = first.finding.worst_sites
    site = np.array([worst[0]["site"]] if worst else first.theirs.coords[:1], np.int32)
    nearest = _by_distance(source, site, graph.specs[name])

    summary = (
        f"spcli {__version__} on {processor_name()} gave the verdict {first.finding.verdict} at "
        f"{first.finding.name!r}. Causes: {', '.join(first.finding.causes) or 'unknown'}."
    )
    archives = {}
    if is_runnable(against):
        with open_side(against, model, program, source, declared.precision) as side:

            def shows(part: SparseTensor) -> bool:
                (found,) = against_backend(NetworkWalk(program), part, side, [name])
                return _is_like(found, first.finding)

            smallest, reproduces = _fewest_sites(source, nearest, shows)
    else:
        known = first.theirs.take(Rows(site, site).find(first.theirs.coords) >= 0)
        theirs = {"coords": known.coords, "features": known.values, "judged": site}
        test = _dump_test(program, name, source, theirs, declared.precision or Precision.FP32)
        smallest, reproduces = _fewest_sites(source, nearest, test)
        archives[THEIRS] = {f"{name}/{role}": array for role, array in theirs.items()}
        summary += f"\n{THEIRS} has the other side's result at one site, from its full run."
        against = THEIRS
    shape = {} if smallest.shape is None else {"shape": np.array(smallest.shape)}
    archives[SITES] = {"coords": smallest.coords, "features": smallest.features, **shape}

    words = ["spcli", "diff", CONFIG, SITES, "--device", model.device.name, "--against", against]
    words += ["--precision", program.precision] if program.precision != "fp32" else []
    words += ["--their-precision", declared.precision] if declared.precision else []
    texts = {
        CONFIG: yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=200),
        README: f"{summary}\n\n    {shlex.join(words)}\n",
    }
    _write_files(folder, weights, archives, texts)
    return ShrunkCase(
        folder=str(folder),
        layers=len(config["layers"]),
        sites=len(smallest),
        reproduces=reproduces,
        command=shlex.join(words),
    )


def _write_files(
    folder: Path,
    weights: dict[str, Array],
    archives: dict[str, dict[str, Array]],
    texts: dict[str, str],
) -> None:
    with locked(folder), staging_writes() as files:
        write_weights(folder / WEIGHTS, weights)
        for name, arrays in archives.items():
            write_npz(folder / name, arrays)
        for name, text in texts.items():
            with atomic_write(folder / name) as file:
                file.write(text.encode())
        for name, staged in zip([WEIGHTS, *archives, *texts], files, strict=True):
            with writing(folder / name):
                if staged.final.is_file() and file_hash(staged.final) != file_hash(staged.partial):
                    move_aside(folder / name)
                staged.commit()


def _dump_test(
    program: Program,
    name: str,
    source: SparseTensor,
    theirs: dict[str, Array],
    precision: Precision,
) -> Callable[[SparseTensor], bool]:
    """A dump cannot be rerun, but its value holds for any input that leaves A's value unchanged."""
    entries = {name: {name: Entry(THEIRS, name, {role: a.copy for role, a in theirs.items()})}}

    def at_site(part: SparseTensor) -> bytes:
        result = Rows.of(dict(program.stream(part, [name]))[name])
        return result.values[[row for row in result.find(theirs["judged"]) if row >= 0]].tobytes()

    def judged(part: SparseTensor) -> Finding:
        return next(against_dump(NetworkWalk(program), part, entries, Layout(), precision))

    whole = _part(source, np.arange(len(source)))
    unchanged, finding = at_site(whole), judged(whole)
    return lambda part: (
        finding.differs and at_site(part) == unchanged and _is_like(judged(part), finding)
    )


def _part(source: SparseTensor, rows: Array) -> SparseTensor:
    rows = np.sort(rows)
    return trusted_tensor(source.coords[rows], source.features[rows], source.shape)


def _is_like(found: Finding, first: Finding) -> bool:
    return found.verdict == first.verdict and set(first.causes) <= set(found.causes)


def _with_one_input(graph: Graph, segment: Segment) -> Segment:
    """Grow the segment until it has one input, and holds each layer that another undoes."""
    names = {node.name for node in segment.nodes}
    while True:
        layers = [node.layer for node in segment.nodes]
        undone = {getattr(layer, key) for layer in layers for key in layer.layer_settings}
        if undone <= names and len(segment.inputs) == 1:
            return segment
        names |= undone - names or {max(segment.inputs, key=list(graph.specs).index)}
        segment = replace(segment, nodes=tuple(n for n in graph.nodes.values() if n.name in names))


def _network(
    model: CompiledModel,
    whole: Program,
    segment: Segment,
    source: SparseTensor,
    their_precision: str,
) -> tuple[dict[str, Any], dict[str, Array]]:
    names, first = {node.name for node in segment.nodes}, INPUT
    layers: list[dict[str, Any]] = []
    weights = {key: w for key, w in whole.weights.items() if key.rpartition(".")[0] in names}
    is_low = not {model.precision, their_precision}.isdisjoint({Precision.FP16, Precision.BF16})
    rounds = whole.graph.precisions(Precision.FP16)
    if is_low and any(rounds[node.name] != Precision.FP32 for node in segment.weighted):
        # A network's first layer stays in fp32, so the one at fault must not be first.
        first = "copy of input"
        layers.append({"name": first, "op": "linear", "out": source.channels})
        weights[f"{first}.weight"] = np.eye(source.channels, dtype=np.float32)
    for layer in model.config.resolved()["layers"]:
        if layer["name"] in names:
            sources = [name if name in names else first for name in layer["from"]]
            stated = {key: value for key, value in layer.items() if value is not None}
            layers.append({"name": layer["name"], **stated, "from": sources})
    inputs = {"channels": source.channels, "axes": source.axes}
    config = {"version": FORMAT_VERSION, "weights": WEIGHTS, "input": inputs, "layers": layers}
    return config, weights


def _by_distance(source: SparseTensor, site: Array, spec: TensorSpec) -> Array:
    if site.shape != (1, 1 + spec.axes):
        return np.arange(len(source))
    centre = site[0, 1:] * spec.stride + spec.offset
    distance = np.abs(source.coords[:, 1 : 1 + spec.axes] - centre).max(axis=1)
    return np.argsort(distance, kind="stable")


def _fewest_sites(
    source: SparseTensor, rows: Array, shows: Callable[[SparseTensor], bool]
) -> tuple[SparseTensor, bool]:
    """The fewest of the nearest `rows` that show the difference, and whether they do show it."""
    count = 1
    while count < len(rows) and not shows(_part(source, rows[:count])):
        count *= 2
    rows, tries = rows[:count], 0
    chunk = len(rows)
    while chunk > 1 and tries < _MOST_TRIES:
        chunk, start = (chunk + 1) // 2, 0
        while start < len(rows) and tries < _MOST_TRIES:
            rest, tries = np.delete(rows, slice(start, start + chunk)), tries + 1
            if len(rest) and shows(_part(source, rest)):
                rows = rest
            else:
                start += chunk
    smallest = _part(source, rows)
    return smallest, shows(smallest)
