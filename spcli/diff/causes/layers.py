"""Layers that the other side runs with another setting or in another mode."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from spcli.data.tensor import Array
from spcli.diff.causes.evidence import Evidence, Hypothesis
from spcli.diff.causes.search import Setting, fitted_values, layer_groups, place_of
from spcli.diff.difference import END_TO_END, finite_part
from spcli.diff.replay import Replay
from spcli.errors import listing
from spcli.ops.activations import Clamp
from spcli.ops.bounds import Summed
from spcli.ops.layer import Node

_LARGEST_EPS = 1.0
_LARGEST_FACTOR = 1024.0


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
        given = changed.tensor(node.sources[0]).features
        if len(given) > 1 and (statistics := node.layer.batch_statistics(finite_part(given))):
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
        own = max(node.layer.norm_eps() or 0.0 for node in group)
        probe = 1e-3 if own < 3e-4 else 1e-5  # These two are by far the commonest.
        settings.append(Setting(group, partial(_with_eps, replay, group), own, probe, _LARGEST_EPS))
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
    """Such a layer passes some values and not others, and leaves the sites as they are."""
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
