"""Faults in how an engine or a converter reads weights. Each is replayed to see if it fits."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from spcli.data.tensor import AXIS_NAMES, Array, Shape
from spcli.diff.causes.evidence import (
    Evidence,
    Hypothesis,
    affordable_layers,
    change_under,
    layer_groups,
    likeness,
    place_of,
)
from spcli.diff.replay import Replay
from spcli.diff.report import Causes
from spcli.errors import listing

_MOST_OFFSETS_TRIED = 27

_Change = Callable[[Array], Array]


def misread_weights(evidence: Evidence) -> Iterator[Hypothesis]:
    if (replay := evidence.replay) is None:
        return
    for group in layer_groups(replay.segment.weighted, affordable_layers(replay)):
        keys, subject = [f"{node.name}.weight" for node in group], place_of(group, evidence.side)
        axes = max(replay.weights[key].ndim for key in keys) - 2
        tried = [{key: replay.weights[key] for key in keys}]
        for causes, change in _changes(axes):
            changed = {key: np.ascontiguousarray(change(replay.weights[key])) for key in keys}
            if not any(all(np.array_equal(changed[k], old[k]) for k in keys) for old in tried):
                tried.append(changed)
                causes = {cause: f"{subject} {fix}" for cause, fix in causes.items()}
                yield Hypothesis(causes, evidence.replayed(replay.with_weights(changed)))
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
    def flip(which: tuple[int, ...]) -> tuple[Causes, _Change]:
        names = ", ".join(AXIS_NAMES[axis] for axis in which)
        fix = f"reads the kernel backwards along {names}: flip its weights there."
        return {"kernel_flip": fix}, lambda w: np.flip(
            w, tuple(2 + a for a in which if 2 + a < w.ndim)
        )

    def reorder(order: tuple[int, ...]) -> tuple[Causes, _Change]:
        names = ", ".join(AXIS_NAMES[axis] for axis in order)
        fix = f"takes the kernel's axes as {names}: permute its weights to match."

        def change(w: Array) -> Array:
            return w.transpose(0, 1, *(2 + a for a in order if 2 + a < w.ndim)).reshape(w.shape)

        return {"kernel_axis_order": fix}, change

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


def missing_offsets(evidence: Evidence) -> Iterator[Hypothesis]:
    """One kernel offset is left out, in one layer or in all with the same kernel size."""
    if (replay := evidence.replay) is None:
        return
    kernels = {node.name: node.parameters["weight"][2:] for node in replay.segment.weighted}
    for kernel in dict.fromkeys(k for k in kernels.values() if math.prod(k) > 1):
        alike = [node for node in replay.segment.weighted if kernels[node.name] == kernel]
        for group in layer_groups(alike, affordable_layers(replay)):
            keys = [f"{node.name}.weight" for node in group]
            for offset in _likely_offsets(evidence, replay, keys, kernel):
                fix = (
                    f"{place_of(group, evidence.side)} leaves out the kernel offset "
                    f"{list(offset)}: look at its table of offsets and at the end of its loop."
                )
                changed = _without(replay, keys, offset)
                yield Hypothesis({"missing_tap": fix}, evidence.replayed(changed))


def _without(replay: Replay, keys: list[str], offsets: tuple[int | slice, ...]) -> Replay:
    weights = {key: replay.weights[key].copy() for key in keys}
    for values in weights.values():
        values[(slice(None), slice(None), *offsets)] = 0
    return replay.with_weights(weights)


def _likely_offsets(
    evidence: Evidence, replay: Replay, keys: list[str], kernel: Shape
) -> list[Shape]:
    """Rank a large kernel's offsets by the effect of leaving out each plane through them."""
    offsets = list(np.ndindex(kernel))[::-1]
    if len(offsets) <= _MOST_OFFSETS_TRIED:
        return offsets
    scores = np.zeros(kernel)
    for axis, size in enumerate(kernel):
        for index in range(size):
            plane: tuple[int | slice, ...] = (*[slice(None)] * axis, index)
            change = change_under(evidence, _without(replay, keys, plane))
            scores[plane] += likeness(evidence, change)
    return sorted(offsets, key=lambda offset: -scores[offset])[:_MOST_OFFSETS_TRIED]
