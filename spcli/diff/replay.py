"""Running some layers again on the CPU: to bound their error, or with a fault injected."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from msgspec import structs
from typing_extensions import Self

from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.diff.difference import finite_part
from spcli.engine.binding import Graph
from spcli.engine.executor import Program
from spcli.engine.ranges import InputRanges
from spcli.engine.weights import layer_weights
from spcli.errors import SpcliError
from spcli.ops.bounds import Curved, Point, Summed
from spcli.ops.layer import Layer, Node

Tensors = Mapping[str, SparseTensor]


@dataclass(frozen=True)
class Segment:
    """The layers between a tensor and the nearest earlier tensors that both sides have."""

    graph: Graph
    nodes: tuple[Node, ...]

    @classmethod
    def ending_at(cls, graph: Graph, name: str, held: Collection[str]) -> "Segment":
        needed, pending = {name}, [name]
        while pending:
            for source in graph.nodes[pending.pop()].sources:
                if source in graph.nodes and source not in held and source not in needed:
                    needed.add(source)
                    pending.append(source)
        return cls(graph, tuple(node for node in graph.nodes.values() if node.name in needed))

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    @property
    def names(self) -> list[str]:
        return [node.name for node in self.nodes]

    @property
    def sources(self) -> list[str]:
        """The earlier tensors whose values the segment reads."""
        inside = {node.name for node in self.nodes}
        return list(dict.fromkeys(s for n in self.nodes for s in n.sources if s not in inside))

    @property
    def inputs(self) -> list[str]:
        """The sources, and the tensors whose sites an inverse convolution restores."""
        inside = {None, *(node.name for node in self.nodes)}
        undone = (str(node.sites_of) for node in self.nodes if node.sites_of not in inside)
        return list(dict.fromkeys([*self.sources, *undone]))

    @property
    def weighted(self) -> list[Node]:
        return [node for node in self.nodes if node.is_weighted]

    @property
    def is_one_chain(self) -> bool:
        """Whether each value is one sum of products, and so has a useful bound."""
        depth: dict[str, int] = {}
        for node in self.nodes:
            before = max(depth.get(source, 0) for source in node.sources)
            depth[node.name] = before + node.is_weighted
        curved = any(is_curved(node) for node in self.nodes[:-1])
        return depth[self.last.name] <= 1 and not curved

    @cached_property
    def subgraph(self) -> Graph:
        specs = self.graph.specs | {node.name: node.output for node in self.nodes}
        return Graph(specs, {node.name: node for node in self.nodes})

    @property
    def site_rules(self) -> list[object]:
        """What decides the result's sites and channels."""
        making = (n for n in self.nodes if n.site_rule or n.sites_of or len(n.sources) > 1)
        return [
            self.last.output,
            *((n.site_rule, n.output, n.reads[1:] and n.reads) for n in making),
        ]

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """Of the tensors that the layers read."""
        return {
            name: spec for n in self.nodes for name, spec in zip(n.sources, n.inputs, strict=True)
        }


def layer_groups(nodes: Sequence[Node], most_singly: int) -> Iterator[list[Node]]:
    """All the layers at once, and then, unless they are too many, each by itself."""
    if nodes:
        yield list(nodes)
    if 1 < len(nodes) <= most_singly:
        yield from ([node] for node in nodes)


def is_curved(node: Node) -> bool:
    return isinstance(node.layer.error_bound(node), Curved)


def replay_backend(threads: int) -> CpuBackend:
    return CpuBackend(instruction_sets()[0], threads)


@dataclass(frozen=True)
class Replay:
    """A segment with its weights and inputs."""

    segment: Segment
    weights: Mapping[str, Array]
    inputs: Tensors
    backend: CpuBackend
    ranges: InputRanges = field(default_factory=dict, kw_only=True)  # For int8, if calibrated.

    is_forward: ClassVar[bool] = True  # False where `run` gives a gradient.

    def with_weights(self, weights: Mapping[str, Array]) -> Self:
        return replace(self, weights={**self.weights, **weights})

    def with_matrices(self, nodes: Sequence[Node], change: Callable[[Array], Array]) -> Self:
        """The same with `change` applied to the weight matrix of each of these layers."""
        keys = (f"{node.name}.weight" for node in nodes)
        return self.with_weights({k: np.ascontiguousarray(change(self.weights[k])) for k in keys})

    def with_layers(self, chains: Mapping[str, Sequence[Layer]]) -> Self:
        """The same with a chain of layers in the place of each named one.

        Each layer of a chain reads the one before, and has the weights of its own name.
        """
        nodes: dict[str, Node] = {}
        specs, weights = self.segment.specs, dict(self.weights)
        for old in self.segment.nodes:
            chain = chains.get(old.name, [old.layer])
            for index, layer in enumerate(chain):
                owner, name = layer.name, old.name + "/inner" * (len(chain) - 1 - index)
                sources = (f"{name}/inner", *layer.sources[1:]) if index else layer.sources
                inputs, node = tuple(specs[source] for source in sources), old
                if layer is not old.layer or inputs != old.inputs or layer.layer_settings:
                    node = layer.bind(inputs, self.segment.graph.nodes | nodes)
                    node = old if node == old else node
                if (name, sources) != (owner, layer.sources):
                    node = replace(node, layer=structs.replace(layer, name=name, sources=sources))
                for key, shape in node.parameters.items():
                    if np.shape(self.weights.get(f"{owner}.{key}", ())) != shape:
                        raise SpcliError(f"'{owner}.{key}' does not fit the changed layers")
                    weights[f"{name}.{key}"] = self.weights[f"{owner}.{key}"]
                nodes[name], specs[name] = node, node.output
        segment = Segment(self.segment.graph, tuple(nodes.values()))
        if not self.inputs.keys() >= set(segment.inputs):
            raise SpcliError("the changed layers read a tensor that is not held")
        return replace(self, segment=segment, weights=weights)

    def with_inputs(self, inputs: Tensors) -> Self:
        return replace(self, inputs={**self.inputs, **inputs})

    def run(self) -> SparseTensor:
        return self.tensor(self.segment.last.name)

    def tensor(self, name: str) -> SparseTensor:
        """One of the inputs, or the result of one of the layers."""
        names = self.segment.names
        if name not in names:
            return self.inputs[name]
        return self._program().rerun(names[: names.index(name) + 1], self.inputs)

    def sites(self) -> Array:
        """The result's coordinates, without computing its values."""
        found = {name: self.backend.load_sites(t.coords) for name, t in self.inputs.items()}
        for node in self.segment.nodes:
            read = [found[name] for name in node.reads]
            found[node.name] = node.layer.find_sites(node, self.backend, read)
        return self.backend.coords(found[self.segment.last.name])

    def batch_statistics(self, are_used: bool) -> dict[str, Array]:
        """The parameters that training mode takes from each layer's input.

        If they `are_used`, each layer runs with them, which changes the later layers' inputs.
        """
        statistics: dict[str, Array] = {}
        tensors, nodes = dict(self.inputs), self.segment.nodes
        last_reader = {name: node for node in nodes for name in node.reads}
        for node in nodes:
            read = {name: tensors[name] for name in node.reads}
            if len(values := read[node.sources[0]].features) > 1:
                found = node.layer.batch_statistics(finite_part(values))
                statistics |= {f"{node.name}.{key}": found[key] for key in found}
            layer = replace(self, segment=Segment(self.segment.graph, (node,)), inputs=read)
            tensors = {n: t for n, t in tensors.items() if last_reader.get(n) is not node}
            tensors[node.name] = layer.with_weights(statistics if are_used else {}).run()
        return statistics

    def run_changing(self, change: Callable[[Node, Array], Array]) -> SparseTensor:
        """Run with `change` applied to the values that each layer reads."""
        program, tensors = self._program(), dict(self.inputs)
        for node in self.segment.nodes:
            read = {
                n: with_values(tensors[n], change(node, tensors[n].features)) for n in node.reads
            }
            tensors[node.name] = program.rerun([node.name], read)
        return tensors[self.segment.last.name]

    def run_rounded(self, precision: Precision, stored: bool = False) -> SparseTensor:
        """Run with rounded matrix operands, and if `stored`, with every tensor rounded."""

        def rounded(node: Node, values: Array) -> Array:
            if not (stored or node.is_weighted):
                return values
            if precision is not Precision.INT8 or node.name not in self.ranges:
                return precision.round(values)
            # A range may be far above these values, as where a concat shares it with larger ones.
            widest = np.full((1, values.shape[1]), max(self.ranges[node.name]), np.float32)
            return precision.round(np.concatenate([values, widest]))[:-1]

        return self.with_matrices(self.segment.weighted, precision.round).run_changing(rounded)

    def _program(self) -> Program:
        return Program(self.segment.subgraph, self.weights, self.backend)

    def on_magnitudes(self, floor: float = 0.0) -> Self:
        """The same on absolute values, so that no term of a sum cancels another."""
        least = np.float32(floor)
        weights = {key: np.abs(values) + least for key, values in self.weights.items()}
        for key, values in self.weights.items():
            if key.endswith((".running_mean", ".running_var")):
                weights[key] = -np.abs(values) if key.endswith("mean") else values
        inputs = {n: with_values(t, magnitude(t.features) + least) for n, t in self.inputs.items()}
        return replace(self, weights=weights, inputs=inputs)

    def bound(self, precision: Precision) -> SparseTensor:
        """How far each value may be off, for a segment that is one chain.

        The same layers on absolute values give S. A chain of n terms is within n * 2^-24 * S.
        """
        nodes, last = self.segment.nodes, self.segment.last
        floor = Precision.FP16.smallest_normal if precision == Precision.FP16 else 0.0
        sizes = self.on_magnitudes(floor).tensor(last.sources[0] if is_curved(last) else last.name)

        bounds = [b for node in nodes if isinstance(b := node.layer.error_bound(node), Summed)]
        terms = 2 + sum(bound.terms for bound in bounds)  # Two for the other side's own rounding.
        stored = 0 if precision is Precision.FP32 else precision.unit
        # A low precision rounds both operands, the sum, and each tensor that is stored.
        relative = terms * Precision.FP32.unit + (3 + len(nodes)) * stored
        relative *= math.prod(bound.gain for bound in bounds)
        error = relative * (magnitude(sizes.features).astype(np.float64) + floor)
        error += terms * 2.0**-126
        if isinstance(curve := last.layer.error_bound(last), Curved):
            error = curve.result_error(self.last_point(), error, stored) + floor * relative
        return with_values(sizes, error)

    def last_point(self) -> Point:
        """The input, result and weights of the segment's last layer."""
        last = self.segment.last
        source = self.tensor(last.sources[0])
        result = self._program().rerun([last.name], {last.sources[0]: source})
        arrays = (np.nan_to_num(tensor.features).astype(np.float64) for tensor in (source, result))
        return Point(next(arrays), next(arrays), layer_weights(last, self.weights))


def with_values(tensor: SparseTensor, values: Array) -> SparseTensor:
    return trusted_tensor(tensor.coords, values, tensor.shape, tensor.stride, tensor.offset)


def magnitude(values: Array) -> Array:
    sizes: Array = np.abs(values, dtype=np.float32)
    # Whatever a NaN reaches is NaN, and needs no bound.
    return sizes if np.isfinite(sizes).all() else np.nan_to_num(sizes)
