"""Faults inside the layers, which `diff` finds by running them again with the fault put in."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from spcli.data.rows import site_keys
from spcli.data.tensor import AXIS_NAMES, Array, Shape, SparseTensor, trusted_tensor
from spcli.diff.causes.evidence import (
    Evidence,
    Hypothesis,
    Setting,
    affordable_layers,
    change_under,
    fitted_values,
    layer_groups,
    likeness,
    place_of,
)
from spcli.diff.difference import END_TO_END, Difference, finite_part
from spcli.diff.replay import Replay
from spcli.diff.report import Causes
from spcli.errors import SpcliError, listing
from spcli.ops.activations import Clamp
from spcli.ops.bounds import Summed
from spcli.ops.layer import Node

_LARGEST_EPS = 1.0
_LARGEST_FACTOR = 1024.0
_MOST_LEAKING_VALUES = 1 << 27
_MOST_OFFSETS_TRIED = 27

_Change = Callable[[Array], Array]


def norm_faults(evidence: Evidence, replay: Replay) -> Iterator[Hypothesis]:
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


def scaled_layers(evidence: Evidence, replay: Replay) -> Iterator[Hypothesis]:
    """A constant factor inside the segment, which a bias or a norm then hides."""
    settings = [
        Setting(group, partial(_scaled, replay, group), 1.0, 1.5, _LARGEST_FACTOR)
        for group in layer_groups(replay.segment.weighted)
    ]
    for setting, factor in fitted_values(evidence, replay, settings):
        if factor > 0:
            fix = f"{place_of(setting.nodes, evidence.side)} has weights {factor:g} times as large."
            yield Hypothesis({"scale": fix}, evidence.replayed(setting.replay_with(factor)))


def clipped_layers(evidence: Evidence, replay: Replay) -> Iterator[Hypothesis]:
    """An activation with an upper limit inside the segment, where no saved tensor shows it."""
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
    return replay.with_matrices(nodes, lambda matrix: matrix * np.float32(factor))


def _clipped(replay: Replay, nodes: Sequence[Node], limit: float) -> Replay:
    segment = replay.segment
    for node in nodes:
        inner = replace(node, layer=msgspec.structs.replace(node.layer, name=f"{node.name}/inner"))
        clamp = Clamp(name=node.name, sources=(inner.name,), max=limit)
        segment = segment.replacing(node, [inner, clamp.bind((node.output,), {})])
    return replace(replay, segment=segment)


def batch_leak(evidence: Evidence, replay: Replay) -> Iterator[Hypothesis]:
    """Neighbours are looked up without regard to their sample."""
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


def misread_weights(evidence: Evidence, replay: Replay) -> Iterator[Hypothesis]:
    for group in layer_groups(replay.segment.weighted, affordable_layers(replay)):
        keys, subject = [f"{node.name}.weight" for node in group], place_of(group, evidence.side)
        axes = max(replay.weights[key].ndim for key in keys) - 2
        tried = [replay.weights]
        for causes, change in _changes(axes):
            changed = replay.with_matrices(group, change)
            if not any(
                all(np.array_equal(changed.weights[k], old[k]) for k in keys) for old in tried
            ):
                tried.append(changed.weights)
                causes = {cause: f"{subject} {fix}" for cause, fix in causes.items()}
                yield Hypothesis(causes, evidence.replayed(changed))
    yield from _lost_biases(evidence, replay)


def _lost_biases(evidence: Evidence, replay: Replay) -> Iterator[Hypothesis]:
    biased = [node for node in replay.segment.nodes if "bias" in node.parameters]
    singly = len(replay.segment.weighted) <= affordable_layers(replay)
    groups = [[node] for node in biased] if singly else []
    groups.append([node for node in biased if node.is_weighted])
    for keys in dict.fromkeys(tuple(f"{node.name}.bias" for node in g) for g in groups if g):
        fix = f"{evidence.side} leaves out {listing(keys, 3)}: check that biases are applied."
        zeros = {key: np.zeros_like(replay.weights[key]) for key in keys}
        yield Hypothesis({"channel_offset": fix}, evidence.replayed(replay.with_weights(zeros)))


def _changes(axes: int) -> Iterator[tuple[Causes, _Change]]:
    """Each way to misread a weight `w` of [out, in, *kernel], the commonest first."""

    def kernel_axes(w: Array, which: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(2 + axis for axis in which if 2 + axis < w.ndim)

    def flip(which: tuple[int, ...]) -> tuple[Causes, _Change]:
        names = ", ".join(AXIS_NAMES[axis] for axis in which)
        fix = f"reads the kernel backwards along {names}: flip its weights there."
        return {"kernel_flip": fix}, lambda w: np.flip(w, kernel_axes(w, which))

    def reorder(order: tuple[int, ...]) -> tuple[Causes, _Change]:
        names = ", ".join(AXIS_NAMES[axis] for axis in order)
        fix = f"takes the kernel's axes as {names}: permute its weights to match."
        causes = {"kernel_axis_order": fix}
        return causes, lambda w: w.transpose(0, 1, *kernel_axes(w, order)).reshape(w.shape)

    def x_fastest(w: Array) -> Array:
        """Kernel offsets that were stored with x fastest, and are read with z fastest."""
        return w.reshape(*w.shape[:2], *w.shape[:1:-1]).transpose(0, 1, *range(w.ndim - 1, 1, -1))

    every = tuple(range(axes))
    flips = [flip(w) for n in range(axes, 0, -1) for w in itertools.combinations(every, n)]
    orders = [reorder(order) for order in reversed(list(itertools.permutations(every)))]
    swapped = {
        "weight_transposed": "takes the weights' input channels for their output "
        "channels: transpose them there, and do not reshape."
    }
    yield from flips[:1] + orders[:1]
    yield swapped, lambda w: w.swapaxes(0, 1).reshape(w.shape)
    yield swapped, lambda w: w.reshape(w.shape[1], w.shape[0], *w.shape[2:]).swapaxes(0, 1)
    yield from flips[1:] + orders[1:]
    if flips:
        (flipped, flip_all), (reversed_axes, reverse) = flips[0], orders[0]
        yield flipped | reversed_axes, lambda w: flip_all(reverse(w))
        yield reversed_axes, x_fastest


def missing_offsets(evidence: Evidence, replay: Replay) -> Iterator[Hypothesis]:
    """One kernel offset is left out, in one layer or in all with the same kernel size."""
    kernels = {node.name: node.parameters["weight"][2:] for node in replay.segment.weighted}
    for kernel in dict.fromkeys(k for k in kernels.values() if math.prod(k) > 1):
        alike = [node for node in replay.segment.weighted if kernels[node.name] == kernel]
        for group in layer_groups(alike, affordable_layers(replay)):
            for offset in _likely_offsets(evidence, replay, group, kernel):
                fix = (
                    f"{place_of(group, evidence.side)} leaves out the kernel offset "
                    f"{list(offset)}: look at its table of offsets and at the end of its loop."
                )
                changed = _without(replay, group, offset)
                yield Hypothesis({"missing_tap": fix}, evidence.replayed(changed))


def _without(replay: Replay, group: list[Node], offsets: tuple[int | slice, ...]) -> Replay:
    is_kept = np.ones(group[0].parameters["weight"][2:], bool)
    is_kept[offsets] = False
    return replay.with_matrices(group, lambda matrix: np.where(is_kept, matrix, 0))


def _likely_offsets(
    evidence: Evidence, replay: Replay, group: list[Node], kernel: Shape
) -> list[Shape]:
    """Rank a large kernel's offsets by the effect of leaving out each plane through them."""
    offsets = list(np.ndindex(kernel))[::-1]
    if len(offsets) <= _MOST_OFFSETS_TRIED:
        return offsets
    scores = np.zeros(kernel)
    for axis, size in enumerate(kernel):
        for index in range(size):
            plane: tuple[int | slice, ...] = (*[slice(None)] * axis, index)
            change = change_under(evidence, _without(replay, group, plane))
            scores[plane] += likeness(evidence, change)
    return sorted(offsets, key=lambda offset: -scores[offset])[:_MOST_OFFSETS_TRIED]
