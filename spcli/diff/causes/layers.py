"""Layers that the other side runs with another setting, in training mode, or across samples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from spcli.data.rows import site_keys
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.diff.causes.evidence import (
    Evidence,
    Hypothesis,
    Setting,
    fitted_values,
    layer_groups,
    place_of,
)
from spcli.diff.difference import END_TO_END, Difference, finite_part
from spcli.diff.replay import Replay
from spcli.errors import SpcliError, listing
from spcli.ops.activations import Clamp
from spcli.ops.bounds import Summed
from spcli.ops.layer import Node

_LARGEST_EPS = 1.0
_LARGEST_FACTOR = 1024.0
_MOST_LEAKING_VALUES = 1 << 27


def norm_faults(evidence: Evidence) -> Iterator[Hypothesis]:
    replay = evidence.replay
    if replay is None or not replay.is_forward:
        return
    norms = [node for node in replay.segment.nodes if node.layer.norm_eps() is not None]
    yield from _other_eps(evidence, replay, norms)
    for group in layer_groups(norms):
        yield from _in_training(evidence, replay, group)


def _in_training(evidence: Evidence, replay: Replay, norms: list[Node]) -> Iterator[Hypothesis]:
    changed, trained = replay, []
    for node in norms:
        values = changed.tensor(node.sources[0]).features
        if len(values) > 1 and (statistics := node.layer.batch_statistics(finite_part(values))):
            changed = changed.with_weights({f"{node.name}.{k}": v for k, v in statistics.items()})
            trained.append(node)
    if trained:
        fix = (
            f"{place_of(trained, evidence.side)} normalizes by the batch's own mean and variance, "
            "as in training: call model.eval() there."
        )
        # The statistics are float32 sums over all rows, which the layer's bound does not cover.
        corrected = evidence.replayed(changed)
        slack = END_TO_END[evidence.precision] * corrected.difference.largest
        yield Hypothesis({"norm_training": fix}, replace(corrected, slack=slack))


def _other_eps(evidence: Evidence, replay: Replay, norms: list[Node]) -> Iterator[Hypothesis]:
    settings = []
    for group in layer_groups(norms):
        ours = max(node.layer.norm_eps() or 0.0 for node in group)
        probe = 1e-3 if ours < 3e-4 else 1e-5  # These two are by far the commonest.
        with_eps = partial(_with_eps, replay, group)
        settings.append(Setting(group, with_eps, ours, probe, _LARGEST_EPS))
    for setting, eps in fitted_values(evidence, replay, settings):
        stated = listing(dict.fromkeys(f"{node.layer.norm_eps():g}" for node in setting.nodes))
        fix = (
            f"{place_of(setting.nodes, evidence.side)} normalizes with eps {eps:g}, and the "
            f"config has {stated}: give both the same."
        )
        with np.errstate(all="ignore"):
            corrected = evidence.replayed(setting.replay_with(eps))
        yield Hypothesis({"norm_eps": fix}, corrected)


def _with_eps(replay: Replay, norms: Sequence[Node], eps: float) -> Replay:
    segment = replay.segment
    for node in norms:
        layer = msgspec.structs.replace(node.layer, eps=eps)
        segment = segment.replacing(node, [replace(node, layer=layer)])
    return replace(replay, segment=segment)


def scaled_layers(evidence: Evidence) -> Iterator[Hypothesis]:
    """A constant factor inside the segment, which a bias or a norm then hides."""
    replay = evidence.replay
    if replay is None or not replay.is_forward:
        return
    settings = [
        Setting(group, partial(_scaled, replay, group), 1.0, 1.5, _LARGEST_FACTOR)
        for group in layer_groups(replay.segment.weighted)
    ]
    for setting, factor in fitted_values(evidence, replay, settings):
        if factor > 0:
            fix = f"{place_of(setting.nodes, evidence.side)} has weights {factor:g} times as large."
            yield Hypothesis({"scale": fix}, evidence.replayed(setting.replay_with(factor)))


def clipped_layers(evidence: Evidence) -> Iterator[Hypothesis]:
    """An activation with an upper limit inside the segment, where no saved tensor shows it."""
    replay = evidence.replay
    if replay is None or not replay.is_forward:
        return
    rectifiers = [node for node in replay.segment.nodes if _is_rectifier(node)]
    if rectifiers in ([], [replay.segment.last]):
        return
    peaks = {}

    def note_peak(node: Node, values: Array) -> Array:
        peaks[node.name] = float(finite_part(values).max(initial=0))
        return values

    replay.run_changing(note_peak)
    settings = []
    for group in layer_groups(rectifiers):
        peak = max(peaks[node.name] for node in group)
        settings.append(Setting(group, partial(_clipped, replay, group), peak, peak / 2, peak))
    for setting, limit in fitted_values(evidence, replay, settings):
        if limit > 0:
            subject = place_of(setting.nodes, evidence.side)
            fix = f"{subject} clips at {limit:g}: look for a ReLU6 or a clamp."
            yield Hypothesis({"clipped": fix}, evidence.replayed(setting.replay_with(limit)))


def _is_rectifier(node: Node) -> bool:
    """Whether the layer is like a ReLU: it selects values, and keeps the sites."""
    bound = node.layer.error_bound(node)
    selects = isinstance(bound, Summed) and bound.selects
    return selects and node.geometry is None and node.output == node.inputs[0]


def _scaled(replay: Replay, nodes: Sequence[Node], factor: float) -> Replay:
    keys = [f"{node.name}.weight" for node in nodes]
    return replay.with_weights({key: replay.weights[key] * np.float32(factor) for key in keys})


def _clipped(replay: Replay, nodes: Sequence[Node], limit: float) -> Replay:
    segment = replay.segment
    for node in nodes:
        inner = replace(node, layer=msgspec.structs.replace(node.layer, name=f"{node.name}/inner"))
        clamp = Clamp(name=node.name, sources=(inner.name,), max=limit)
        segment = segment.replacing(node, [inner, clamp.bind((node.output,), {})])
    return replace(replay, segment=segment)


def batch_leak(evidence: Evidence) -> Iterator[Hypothesis]:
    """Neighbours are looked up without regard to their sample."""
    replay = evidence.replay
    if replay is None or not replay.is_forward:
        return
    windowed = [node.sources[0] for node in replay.segment.nodes if node.geometry]
    sources = [name for name in windowed if name in replay.inputs] or replay.segment.sources
    if not windowed or not any(_is_batch(replay.inputs[name]) for name in sources):
        return
    # Which sample wins a lookup may differ from row to row, so each row may match another way.
    closest = evidence.expected
    for merge in ("sum", "first", "last", "own first", "own last"):
        mixed = replay.with_inputs({name: _mixed(replay.inputs[name], merge) for name in sources})
        try:
            leaked = evidence.at_sites(mixed.run())
        except SpcliError:
            return  # A concat or a multiply no longer has equal sites.
        errors = [Difference(side, evidence.found).error.max(axis=1) for side in (closest, leaked)]
        closest = np.where((errors[1] < errors[0])[:, None], leaked, closest)
    fix = f"{evidence.side} reads voxels of other samples in the batch: run each by itself there."
    yield Hypothesis({"batch_leak": fix}, replace(evidence, expected=closest))


def _is_batch(tensor: SparseTensor) -> bool:
    """Whether there are several samples, and few enough sites to give each sample all."""
    samples = len(np.unique(tensor.coords[:, 0]))
    return 1 < samples <= _MOST_LEAKING_VALUES // max(1, tensor.features.size)


def _mixed(tensor: SparseTensor, merge: str) -> SparseTensor:
    """Each sample with every sample's sites. `merge` decides the values where they coincide."""
    positions = tensor.coords[:, 1:]
    _, first, place = np.unique(site_keys(positions), return_index=True, return_inverse=True)
    merged = tensor.features[first]
    if merge == "sum":
        merged[:] = 0
        np.add.at(merged, place, tensor.features)
    elif merge.endswith("last"):
        merged[place] = tensor.features
    samples, sample = np.unique(tensor.coords[:, 0], return_inverse=True)
    values = np.tile(merged, (len(samples), 1))
    if merge.startswith("own"):
        values[sample * len(first) + place] = tensor.features
    coords = np.column_stack(
        [np.repeat(samples, len(first)), np.tile(positions[first], (len(samples), 1))]
    )
    return trusted_tensor(coords, values, tensor.shape, tensor.stride, tensor.offset)
