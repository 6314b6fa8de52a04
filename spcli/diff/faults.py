"""Mistakes that engines and converters make, made on purpose to see which one fits."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from spcli.data.tensor import AXIS_NAMES, Array, SparseTensor, trusted_tensor
from spcli.diff.rows import Rows, site_keys
from spcli.diff.segments import Lab

_MOST_LAYERS_TRIED_ALONE = 4
_MOST_LEAKING_VALUES = 1 << 27


@dataclass(frozen=True)
class Fault:
    causes: dict[str, str]  # Each with its mend.
    weights: dict[str, Array]


_Change = Callable[[Array], Array]


def weight_faults(lab: Lab) -> Iterator[Fault]:
    """In every layer of the segment at once, then, if they are few, in each alone."""
    keys = [f"{node.name}.weight" for node in lab.segment.weighted]
    groups = [keys, *([key] for key in keys if 1 < len(keys) <= _MOST_LAYERS_TRIED_ALONE)]
    for group in groups if keys else ():
        axes = max(lab.weights[key].ndim for key in group) - 2
        tried = [{key: lab.weights[key] for key in group}]
        for causes, change in _changes(axes):
            changed = {key: np.ascontiguousarray(change(lab.weights[key])) for key in group}
            if not any(all(np.array_equal(changed[k], old[k]) for k in group) for old in tried):
                tried.append(changed)
                place = (
                    f"In '{group[0].removesuffix('.weight')}', one" if len(group) == 1 else "One"
                )
                yield Fault({c: f"{place} side {mend}" for c, mend in causes.items()}, changed)
    for key in (f"{node.name}.bias" for node in lab.segment.nodes if "bias" in node.parameters):
        if len(keys) <= _MOST_LAYERS_TRIED_ALONE:
            yield _lost_biases(lab, [key])
    biases = [
        key for key in (k.removesuffix("weight") + "bias" for k in keys) if key in lab.weights
    ]
    if len(biases) > 1:
        yield _lost_biases(lab, biases)


def _lost_biases(lab: Lab, keys: list[str]) -> Fault:
    which = f"'{keys[0]}'" if len(keys) == 1 else "the convolutions' biases"
    mend = f"One side leaves out {which}: check that it is loaded and applied."
    return Fault({"channel_offset": mend}, {key: np.zeros_like(lab.weights[key]) for key in keys})


def _changes(axes: int) -> Iterator[tuple[dict[str, str], _Change]]:
    def flip(which: tuple[int, ...]) -> tuple[dict[str, str], _Change]:
        names = ", ".join(AXIS_NAMES[axis] for axis in which)
        mend = f"reads the kernel backwards along {names}: flip its weights there."
        return {"kernel_flip": mend}, lambda w: np.flip(
            w, tuple(2 + a for a in which if 2 + a < w.ndim)
        )

    def reorder(order: tuple[int, ...]) -> tuple[dict[str, str], _Change]:
        names = ", ".join(AXIS_NAMES[axis] for axis in order)
        mend = f"takes the kernel's axes as {names}: permute its weights to match."

        def change(w: Array) -> Array:
            return w.transpose(0, 1, *(2 + a for a in order if 2 + a < w.ndim)).reshape(w.shape)

        return {"kernel_axis_order": mend}, change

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
        yield flips[0][0] | orders[0][0], lambda w: flips[0][1](orders[0][1](w))
        # Taps stored with x fastest, and read with z fastest.
        yield (
            orders[0][0],
            lambda w: w.reshape(*w.shape[:2], *w.shape[:1:-1]).transpose(
                0, 1, *range(w.ndim - 1, 1, -1)
            ),
        )


def leaked_results(lab: Lab) -> Iterator[Rows]:
    """The segment's result where neighbours are looked up without regard to their sample."""
    windowed = [node.sources[0] for node in lab.segment.nodes if node.geometry]
    sources = [name for name in windowed if name in lab.inputs] or lab.segment.sources
    if not lab.takes_other_sites:
        return
    if not windowed or not any(_shares_a_grid(lab.inputs[name]) for name in sources):
        return
    for merge in ("sum", "first", "last", "own first", "own last"):
        yield Rows.of(lab.run(inputs={name: _mixed(lab.inputs[name], merge) for name in sources}))


def _shares_a_grid(tensor: SparseTensor) -> bool:
    samples = len(np.unique(tensor.coords[:, 0]))
    return 1 < samples <= _MOST_LEAKING_VALUES // max(1, tensor.features.size)


def _mixed(tensor: SparseTensor, merge: str) -> SparseTensor:
    """Each sample with every sample's sites. `merge` settles the values where they coincide."""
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
