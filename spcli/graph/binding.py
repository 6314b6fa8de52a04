"""A config bound to one kind of input: every layer's geometry, output and parameters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from spcli.config import schema
from spcli.config.blocks import INPUT
from spcli.config.config import Config
from spcli.config.schema import Layer
from spcli.data.geometry import Geometry, TensorSpec
from spcli.data.precision import Precision
from spcli.data.settings import MAX_CHANNELS
from spcli.data.tensor import AXIS_NAMES, INT32_MAX, Shape
from spcli.errors import SpcliError, listing, located, sizes

MAX_TAPS = 32_768
MAX_PARAMETERS = 2**30
NORM_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True)
class Node:
    layer: Layer
    output: TensorSpec
    geometry: Geometry | None = None  # Which input sites reach which output sites.
    site_rule: Geometry | None = None  # Makes the output sites, where they are new.
    sites_of: str | None = None  # The tensor whose sites an inverse_conv returns to.
    parameters: Mapping[str, Shape] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def sources(self) -> tuple[str, ...]:
        return self.layer.sources

    @property
    def parameter_count(self) -> int:
        """As torch counts them: without a norm's running statistics."""
        learnt = (shape for key, shape in self.parameters.items() if key in ("weight", "bias"))
        return sum(math.prod(shape) for shape in learnt)


@dataclass(frozen=True)
class Graph:
    specs: dict[str, TensorSpec]  # Of the input and of every layer.
    nodes: dict[str, Node]

    @property
    def parameters(self) -> dict[str, Shape]:
        return {
            f"{node.name}.{key}": shape
            for node in self.nodes.values()
            for key, shape in node.parameters.items()
        }

    def precisions(self, asked: Precision) -> dict[str, Precision]:
        """Each layer's. Those that read raw features stay in fp32, since these are metres."""
        raw, chosen = {INPUT}, {}
        for name, node in self.nodes.items():
            weighted = isinstance(node.layer, schema.Weighted)
            reads_raw = not raw.isdisjoint(node.sources)
            chosen[name] = asked if weighted and not reads_raw else Precision.FP32
            if reads_raw and not weighted:
                raw.add(name)
        return chosen


def stated_input(config: Config) -> TensorSpec | None:
    """The input as far as the config settles it without data."""
    if config.grid is not None:
        return TensorSpec.of_input(len(config.grid.features), config.grid.axes, config.grid.shape)
    stated = config.input
    axes = len(stated.shape) if stated.shape else stated.axes
    if stated.channels is None or axes is None:
        return None
    return TensorSpec.of_input(stated.channels, axes, stated.shape)


def build_graph(config: Config, input_spec: TensorSpec) -> Graph:
    graph = Graph({INPUT: input_spec}, {})
    parameters = 0
    for layer in config.layers:
        with located(f"{config.source}: {config.places[layer.name]}: layer '{layer.name}'"):
            node = bind_layer(layer, [graph.specs[source] for source in layer.sources], graph)
            if node.output.channels > MAX_CHANNELS:
                raise SpcliError(
                    f"{node.output.channels:,} channels are over the limit of {MAX_CHANNELS:,}"
                )
            if (parameters := parameters + node.parameter_count) > MAX_PARAMETERS:
                raise SpcliError(f"the network grows past {MAX_PARAMETERS:,} parameters, the limit")
        graph.nodes[layer.name] = node
        graph.specs[layer.name] = node.output
    return graph


def bind_layer(layer: Layer, inputs: list[TensorSpec], graph: Graph) -> Node:
    given = inputs[0]
    match layer:
        case schema.Weighted():
            node = _bind_sites(layer, given, graph)
            assert node.geometry is not None
            kernel = () if isinstance(layer, schema.Linear) else node.geometry.kernel
            parameters: dict[str, Shape] = {"weight": (layer.out, given.channels, *kernel)}
            if layer.bias:
                parameters["bias"] = (layer.out,)
            output = replace(node.output, channels=layer.out)
            return replace(node, output=output, parameters=parameters)
        case schema.Pool() | schema.Rescale():
            return _bind_sites(layer, given, graph)
        case schema.BatchNorm():
            return Node(layer, given, parameters=dict.fromkeys(NORM_PARAMETERS, (given.channels,)))
        case schema.GlobalPool():
            return Node(layer, replace(given, shape=given.shape and (1,) * given.axes))
        case schema.Add() | schema.Concat():
            return Node(layer, _merged(layer, inputs))
        case schema.Bev():
            return Node(layer, _from_above(layer, given))
        case schema.Rearrange():
            return Node(layer, _rearranged(layer, given))
    return Node(layer, given)


def _per_axis(layer: Layer, key: str, axes: int) -> Shape:
    value = getattr(layer, key)
    values = value if isinstance(value, tuple) else (value,) * axes
    if len(values) != axes:
        raise SpcliError(
            f"'{key}' has {len(values)} numbers, but the input has {axes} axes",
            "Give one number, or one for each axis.",
        )
    return values


def _geometry(layer: Layer, axes: int, padding: Shape | None = None) -> Geometry:
    geometry = Geometry(
        _per_axis(layer, "kernel", axes),
        _per_axis(layer, "stride", axes),
        padding or _per_axis(layer, "padding", axes),
        _per_axis(layer, "dilation", axes),
        transposed=isinstance(layer, schema.ConvTranspose),
    )
    if geometry.taps > MAX_TAPS:
        raise SpcliError(f"the kernel has {geometry.taps:,} taps, over the limit of {MAX_TAPS:,}")
    return geometry


def _bind_sites(layer: Layer, given: TensorSpec, graph: Graph) -> Node:
    pointwise = Geometry.pointwise(given.axes)
    match layer:
        case schema.SubmConv():
            return Node(layer, given, _submanifold_geometry(layer, given.axes))
        case schema.InverseConv():
            return _bind_inverse(layer, given, graph)
        case schema.Conv() | schema.Pool():
            rule = geometry = _geometry(layer, given.axes)
            if layer.sites == "floor":
                rule = replace(pointwise, kernel=geometry.stride, stride=geometry.stride)
            return Node(layer, _resampled(given, geometry), geometry, rule)
        case schema.ConvTranspose():
            geometry = _geometry(layer, given.axes)
            extra = _per_axis(layer, "output_padding", given.axes)
            return Node(layer, _resampled(given, geometry, extra), geometry, geometry)
        case schema.Rescale():
            factor = _per_axis(layer, "factor", given.axes)
            rule = replace(pointwise, stride=factor, transposed=True)
            return Node(layer, _resampled(given, rule), site_rule=rule)
    return Node(layer, given, pointwise)


def _submanifold_geometry(layer: schema.SubmConv, axes: int) -> Geometry:
    kernel, dilation = _per_axis(layer, "kernel", axes), _per_axis(layer, "dilation", axes)
    centred = tuple((k - 1) // 2 * d for k, d in zip(kernel, dilation, strict=True))
    geometry = _geometry(layer, axes, centred if layer.padding is None else None)
    if max(geometry.stride) > 1:
        raise SpcliError(
            "subm_conv keeps its sites, so its stride is 1", "To stride, use op: conv."
        )
    if any(k % 2 and p != c for k, p, c in zip(kernel, geometry.padding, centred, strict=True)):
        raise SpcliError(
            f"subm_conv centres an odd kernel, so its padding is {list(centred)}",
            "Remove 'padding'.",
        )
    return geometry


def _bind_inverse(layer: schema.InverseConv, given: TensorSpec, graph: Graph) -> Node:
    forward = schema.Conv | schema.Pool | schema.SubmConv
    undone = graph.nodes.get(layer.undo)
    if undone is None or undone.geometry is None or not isinstance(undone.layer, forward):
        strided = (
            n.name for n in graph.nodes.values() if isinstance(n.layer, schema.Conv | schema.Pool)
        )
        raise SpcliError(
            f"'undo' names '{layer.undo}', which is not a conv or a pool",
            f"These can be undone: {listing(strided)}.",
        )
    if given.stride != undone.output.stride:
        raise SpcliError(
            f"its input has stride {_strides(given)}, but '{layer.undo}' gives "
            f"{_strides(undone.output)}",
            "Undo strided layers in the reverse of their order.",
        )
    if (
        layer.kernel is not None
        and _per_axis(layer, "kernel", given.axes) != undone.geometry.kernel
    ):
        raise SpcliError(
            f"its kernel is that of '{layer.undo}', {sizes(undone.geometry.kernel)}",
            "Remove 'kernel'.",
        )
    fine = undone.sources[0]
    return Node(layer, graph.specs[fine], replace(undone.geometry, transposed=True), sites_of=fine)


def _resampled(given: TensorSpec, geometry: Geometry, extra: Shape | None = None) -> TensorSpec:
    stride, offset = [], []
    for axis in range(given.axes):
        before, step = given.stride[axis], geometry.stride[axis]
        centre = geometry.reach[axis] / 2 - geometry.padding[axis]  # Of the window, in fine sites.
        stride.append(before / step if geometry.transposed else before * step)
        offset.append(
            given.offset[axis] + centre * (-stride[-1] if geometry.transposed else before)
        )
    shape = None
    if given.shape is not None:
        dense = geometry.output_shape(given.shape)
        shape = tuple(n + more for n, more in zip(dense, extra or (0,) * given.axes, strict=True))
        for axis, size in enumerate(shape):
            _check_extent(axis, given.shape[axis], size, geometry)
    return TensorSpec(given.channels, shape, tuple(stride), tuple(offset))


def _check_extent(axis: int, before: int, after: int, geometry: Geometry) -> None:
    if after > INT32_MAX:
        raise SpcliError(f"the {AXIS_NAMES[axis]} axis grows to {after:,}, beyond int32")
    if after < 1:
        raise SpcliError(
            f"the {AXIS_NAMES[axis]} axis shrinks from {before} to nothing under kernel "
            f"{geometry.kernel[axis]}, stride {geometry.stride[axis]} and padding "
            f"{geometry.padding[axis]}",
            f"Give the grid more cells along {AXIS_NAMES[axis]}, or change the layer's padding.",
        )


def _strides(spec: TensorSpec) -> str:
    return sizes(f"{step:g}" for step in spec.stride)


def _merged(layer: Layer, inputs: list[TensorSpec]) -> TensorSpec:
    first = inputs[0]
    for name, other in zip(layer.sources, inputs, strict=True):
        if other.stride != first.stride:
            raise SpcliError(
                f"'{layer.sources[0]}' has stride {_strides(first)}, but '{name}' has "
                f"{_strides(other)}",
                f"{layer.op} needs equal strides: bring both to one grid first.",
            )
        if isinstance(layer, schema.Add) and other.channels != first.channels:
            raise SpcliError(
                f"'{layer.sources[0]}' has {first.channels} channels, but '{name}' has "
                f"{other.channels}",
                "Project one of them with a convolution of kernel 1.",
            )
    shapes = [spec.shape for spec in inputs if spec.shape is not None]
    shape = tuple(map(max, zip(*shapes, strict=True))) if len(shapes) == len(inputs) else None
    channels = first.channels if isinstance(layer, schema.Add) else sum(s.channels for s in inputs)
    return replace(first, channels=channels, shape=shape)


def _from_above(layer: schema.Bev, given: TensorSpec) -> TensorSpec:
    if given.axes != 3:
        raise SpcliError("bev drops z, and its input has only two axes")
    channels = given.channels
    if layer.reduce == "stack":
        if given.shape is None:
            raise SpcliError(
                "stacking heights needs a bounded grid",
                "Give the input a range or a shape, or use reduce: sum, mean or max.",
            )
        channels *= given.shape[2]
    shape = given.shape and given.shape[:2]
    return TensorSpec(channels, shape, given.stride[:2], given.offset[:2])


def _rearranged(layer: schema.Rearrange, given: TensorSpec) -> TensorSpec:
    if given.shape is None:
        raise SpcliError("rearrange needs a bounded grid", "Give the input a range or a shape.")
    before = (given.channels, *given.shape)
    order = layer.order or tuple(range(len(before)))
    if sorted(order) != list(range(len(before))):
        raise SpcliError(f"'order' must hold each of 0 to {given.axes} once; 0 is the channels")
    turned, count = [before[dimension] for dimension in order], math.prod(before)
    known = math.prod(size for size in layer.shape or turned if size != -1) or 1
    after = [count // known if size == -1 else size for size in layer.shape or turned]
    if len(after) not in (3, 4) or math.prod(after) != count or count >= 2**62:
        raise SpcliError(
            f"{sizes(turned)} cannot be reshaped to {sizes(after)}",
            "Give the channels and two or three axes, with as many values.",
        )
    # The last axes keep their stride and offset as long as they keep their size.
    stride, offset, kept = [], [], True
    for size, was, dimension in zip(after[:0:-1], turned[::-1], order[::-1], strict=False):
        kept = kept and size == was and dimension > 0
        stride.append(given.stride[dimension - 1] if kept else 1.0)
        offset.append(given.offset[dimension - 1] if kept else 0.0)
    return TensorSpec(after[0], tuple(after[1:]), tuple(stride[::-1]), tuple(offset[::-1]))
