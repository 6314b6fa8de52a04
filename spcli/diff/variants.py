"""The networks next to ours: a layer is changed, skipped or moved, or its weight is misread."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec
import numpy as np

from spcli.data.tensor import GRID_AXES, Array
from spcli.diff.replay import Segment
from spcli.diff.report import Causes
from spcli.ops import LAYERS, make_layer
from spcli.ops.layer import Layer, Node, Variant

_CAUSES = {"eps": "norm_eps", "max": "clipped", "bias": "channel_offset"}
_CAUSES |= {"op": "layer_type", "from": "layer_input"}
_NEAREST_INPUTS = 3

WeightChange = Callable[[Array], Array]


@dataclass(frozen=True)
class Edit:
    """A change to a segment, as the layers that run in the place of some of ours."""

    cause: str
    action: str  # What the other side does, as in "skips the relu".
    chains: Mapping[str, Sequence[Layer]]  # As `Replay.with_layers` takes them.
    settings: Mapping[str, Variant] = field(default_factory=dict)  # By layer, if `--set` can do it.

    def causes(self, side: str) -> Causes:
        return {self.cause: f"{side} {self.action} {place_of(list(self.chains))}."}

    @property
    def overrides(self) -> list[str]:
        return [
            f"layers.{name}.{key}={_text(value)}"
            for name, changes in self.settings.items()
            for key, value in changes.items()
        ]


def place_of(names: Sequence[str]) -> str:
    if len(names) == 1:
        return f"in '{names[0]}'"
    return f"in the {len(names)} layers from '{names[0]}' to '{names[-1]}'"


def _text(value: object) -> str:
    """As `--set` takes it."""
    if isinstance(value, tuple) and len(set(value)) == 1 and isinstance(value[0], int):
        value = value[0]
    if isinstance(value, str | float):
        return value if isinstance(value, str) else f"{value:.9g}"
    return json.dumps(value, separators=(",", ":"), default=repr)


def grouped_variants(segment: Segment) -> Iterator[tuple[list[Node], Variant]]:
    """Each layer's variants, and then each variant in all the layers of a type that have it."""
    alike: dict[str, tuple[list[Node], Variant]] = {}
    for node in segment.nodes:
        settings = msgspec.to_builtins(node.layer)
        for variant in node.layer.variants(node):
            if any(_text(settings.get(key)) != _text(value) for key, value in variant.items()):
                alike.setdefault(repr(variant), ([], variant))[0].append(node)
                yield [node], variant
    for nodes, variant in alike.values():
        by_op = defaultdict(list)
        for node in nodes:
            by_op[node.layer.op].append(node)
        for group in [*by_op.values(), nodes] if len(by_op) > 1 else [nodes]:
            if len(group) > 1:
                yield group, variant


def with_settings(nodes: Sequence[Node], variant: Variant) -> Edit:
    """The variant in each of these layers. It raises `SpcliError` if one cannot take it."""
    chains, settings, ours = {}, {}, {}
    for node in nodes:
        ours = msgspec.to_builtins(node.layer)
        op = str(variant.get("op", ours["op"]))
        kept = {k: v for k, v in ours.items() if k in LAYERS[op].__struct_encode_fields__}
        changes = {k: v for k, v in variant.items() if _text(v) != _text(ours.get(k))}
        layer = make_layer(
            op, node.name, **{**kept, **{k: v for k, v in changes.items() if k != "op"}}
        )
        layer.check_input_count()
        chains[node.name] = [layer]
        settings[node.name] = changes | dict.fromkeys(k for k in ours if k not in {*kept, "op"})
    shown = {k: v for k, v in settings[nodes[-1].name].items() if k in variant}
    theirs, stated = (
        ", ".join(f"{key} {_text(values[key])}" for key in shown if key in values)
        for values in (shown, ours)
    )
    cause = next((_CAUSES[key] for key in _CAUSES if key in shown), "layer_setting")
    clips = f"clips at {_text(shown['max'])}: it " if shown.get("max") is not None else ""
    return Edit(cause, f"{clips}uses {theirs}, where the config has {stated},", chains, settings)


def _passing_on(node: Node, source: str) -> Layer:
    return make_layer("slice_channels", node.name, [source])


def _reading(layer: Layer, sources: Sequence[str]) -> Layer:
    return msgspec.structs.replace(layer, sources=tuple(sources))


def rewirings(segment: Segment) -> Iterator[Edit]:
    """A layer is skipped, applied twice, given another input, moved, or followed by a ReLU."""
    by_op = defaultdict(list)
    for node in segment.nodes:
        name, layer, op = node.name, node.layer, node.layer.op
        by_op[op].append(node)
        for source in node.sources:
            is_join = len(node.sources) > 1
            action = f"skips the {op}" + f" and passes on only '{source}'" * is_join
            settings = {"when": False, "from": (source,)} if is_join else {"when": False}
            yield Edit(
                "layer_skipped", action, {name: [_passing_on(node, source)]}, {name: settings}
            )
        # A repeat in a config would need weights of its own.
        repeat = {} if node.parameters else {name: {"repeat": 2}}
        yield Edit("layer_repeated", f"applies the {op} twice", {name: [layer, layer]}, repeat)
    for op, nodes in by_op.items():
        for index in range(min(len(node.sources) for node in nodes) if len(nodes) > 1 else 0):
            chains = {n.name: [_passing_on(n, n.sources[index])] for n in nodes}
            skips = {n.name: {"when": False, "from": (n.sources[index],)} for n in nodes}
            yield Edit("layer_skipped", f"skips the {op}", chains, skips)
    yield from _other_inputs(segment)
    nodes_by_name = segment.subgraph.nodes
    for node in segment.nodes:
        for index, source in enumerate(node.sources):
            if (first := nodes_by_name.get(source)) is None:
                continue
            if index == 0 and len(first.sources) == 1:
                chains = {
                    source: [_passing_on(first, first.sources[0])],
                    node.name: [node.layer, first.layer],
                }
            elif index == 0:
                chains = {
                    source: [_reading(node.layer, first.sources[:1]), first.layer],
                    node.name: [_passing_on(node, source)],
                }
            else:
                continue
            yield Edit(
                "layer_order", f"applies the {node.layer.op} before the {first.layer.op}", chains
            )
    for node in segment.nodes:
        chain = [node.layer, make_layer("relu", node.name, [node.name])]
        yield Edit("layer_added", f"adds a relu after the {node.layer.op}", {node.name: chain})


def _other_inputs(segment: Segment) -> Iterator[Edit]:
    earlier = {name: segment.specs[name] for name in segment.sources}
    for node in segment.nodes:
        for index, spec in enumerate(node.inputs[: len(node.sources)]):
            alike = [name for name in earlier if earlier[name] == spec and name not in node.sources]
            count = 3 * _NEAREST_INPUTS if len(node.sources) > 1 else _NEAREST_INPUTS
            for other in alike[-count:] if node.is_weighted or len(node.sources) > 1 else ():
                sources = (*node.sources[:index], other, *node.sources[index + 1 :])
                yield with_settings([node], {"from": sources})
        earlier[node.name] = node.output


def usual_misreadings(axes: int) -> Iterator[tuple[Causes, WeightChange]]:
    """Each way to misread a weight `w` of [out, in, *kernel], the commonest first."""

    def kernel_axes(w: Array, which: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(2 + axis for axis in which if 2 + axis < w.ndim)

    def flip(which: tuple[int, ...]) -> tuple[Causes, WeightChange]:
        names = ", ".join(GRID_AXES[axis] for axis in which) if axes > 1 else "its list of offsets"
        fix = f"reads the kernel backwards along {names} {{}}: flip its weights there."
        return {"kernel_flip": fix}, lambda w: np.flip(w, kernel_axes(w, which))

    def reorder(order: tuple[int, ...]) -> tuple[Causes, WeightChange]:
        names = ", ".join(GRID_AXES[axis] for axis in order)
        causes = {"kernel_axis_order": f"takes the kernel's axes as {names} {{}}: permute them."}
        return causes, lambda w: w.transpose(0, 1, *kernel_axes(w, order)).reshape(w.shape)

    def x_fastest(w: Array) -> Array:
        """Kernel offsets that were stored with x fastest, and are read with z fastest."""
        return w.reshape(*w.shape[:2], *w.shape[:1:-1]).transpose(0, 1, *range(w.ndim - 1, 1, -1))

    every = tuple(range(axes))
    flips = [flip(w) for n in range(axes, 0, -1) for w in itertools.combinations(every, n)]
    orders = [reorder(order) for order in reversed(list(itertools.permutations(every)))]
    swapped = {
        "weight_transposed": "swaps the weights' input and output channels {}: transpose them."
    }
    yield from flips[:1] + orders[:1]
    yield swapped, lambda w: w.swapaxes(0, 1).reshape(w.shape)
    yield swapped, lambda w: w.reshape(w.shape[1], w.shape[0], *w.shape[2:]).swapaxes(0, 1)
    yield from flips[1:] + orders[1:]
    if flips:
        (flipped, flip_all), (reversed_axes, reverse) = flips[0], orders[0]
        yield flipped | reversed_axes, lambda w: flip_all(reverse(w))
        yield reversed_axes, x_fastest


def other_layouts(axes: int) -> Iterator[tuple[Causes, WeightChange]]:
    """A weight is stored with its channels and offsets in one order, and read in another."""

    def misread(stored: Sequence[int], read: Sequence[int], w: Array) -> Array:
        blocks = w.reshape(*w.shape[:2], -1)
        as_read = blocks.transpose(stored).reshape([blocks.shape[axis] for axis in read])
        return as_read.transpose(np.argsort(read)).reshape(w.shape)

    orders = list(itertools.permutations(range(3)))
    for stored, read in itertools.permutations(orders if axes else [], 2):
        a, b = (", ".join(("out", "in", "kernel")[i] for i in order) for order in (stored, read))
        fix = f"reads weights stored as [{a}] as if they were [{b}] {{}}: transpose them."
        yield {"weight_order": fix}, partial(misread, stored, read)
