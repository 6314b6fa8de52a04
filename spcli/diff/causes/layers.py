"""Layers that the other side runs with another setting, in another mode or across samples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from spcli.data.tensor import SparseTensor, trusted_tensor
from spcli.diff.align.rows import site_keys
from spcli.diff.causes.evidence import Evidence, Hypothesis
from spcli.diff.causes.search import fitted_setting, layer_groups, place_of, short_forms
from spcli.diff.difference import END_TO_END, Difference, finite_part
from spcli.diff.replay import Replay
from spcli.errors import SpcliError, listing
from spcli.ops.activations import Clamp
from spcli.ops.layer import Node

_MOST_FITTED_SINGLY = 16  # A layer that is not at fault costs one run.
_LARGEST_EPS = 1.0
_MOST_LEAKING_VALUES = 1 << 27


def norm_faults(evidence: Evidence) -> Iterator[Hypothesis]:
    replay = evidence.replay
    if replay is None or not replay.is_forward:
        return
    norms = [node for node in replay.segment.nodes if node.layer.norm_eps() is not None]
    for group in layer_groups(norms, _MOST_FITTED_SINGLY):
        yield from _in_training(evidence, replay, group)
        yield from _other_eps(evidence, replay, group)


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
    def with_eps(eps: float) -> Replay:
        segment = replay.segment
        for node in norms:
            layer = msgspec.structs.replace(node.layer, eps=eps)
            segment = segment.replacing(node, [replace(node, layer=layer)])
        return replace(replay, segment=segment)

    stated = sorted({node.layer.norm_eps() or 0.0 for node in norms})
    own = stated[-1]
    probe = 1e-3 if own < 3e-4 else own / 100
    if (fitted := fitted_setting(evidence, with_eps, own, probe, (0, _LARGEST_EPS))) is None:
        return
    values = short_forms(fitted)
    if fitted < own / 1000:
        values.insert(0, 0.0)
    for eps in values:
        fix = (
            f"{place_of(norms, evidence.side)} normalizes with eps {eps:g}, and the config has "
            f"{listing(f'{value:g}' for value in stated)}: give both the same."
        )
        with np.errstate(all="ignore"):
            corrected = evidence.replayed(with_eps(eps))
        yield Hypothesis({"norm_eps": fix}, corrected)


def scaled_or_clipped_layers(evidence: Evidence) -> Iterator[Hypothesis]:
    """The faults `scale` and `clipped` inside a segment, where no saved tensor shows them."""
    replay = evidence.replay
    if replay is None or not replay.is_forward:
        return
    for group in layer_groups(replay.segment.weighted):
        scaled = partial(_scaled, replay, group)
        fitted = fitted_setting(evidence, scaled, 1.0, 1.5, (0.0, 1024.0))
        for factor in short_forms(fitted) if fitted else ():
            fix = f"{place_of(group, evidence.side)} has weights {factor:g} times as large."
            yield Hypothesis({"scale": fix}, evidence.replayed(scaled(factor)))

    rectifiers = [node for node in replay.segment.nodes if _is_rectifier(node)]
    for group in layer_groups(rectifiers, _MOST_FITTED_SINGLY):
        if group == [replay.segment.last]:
            continue
        tensors = (finite_part(replay.tensor(node.name).features) for node in group)
        largest = max(float(values.max(initial=0)) for values in tensors)
        clipped = partial(_clipped, replay, group)
        fitted = fitted_setting(evidence, clipped, largest, largest / 2, (0.0, largest))
        for limit in short_forms(fitted) if fitted else ():
            fix = (
                f"{place_of(group, evidence.side)} clips at {limit:g}: look for a ReLU6 or a clamp."
            )
            yield Hypothesis({"clipped": fix}, evidence.replayed(clipped(limit)))


def _is_rectifier(node: Node) -> bool:
    """Such a layer passes some values and not others, and leaves the sites as they are."""
    selects = getattr(node.layer.error_bound(node), "selects", False)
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
    """Of several samples, and small enough to give each of them all the sites."""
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
