"""Running some layers again on the CPU: to bound their error, or with a fault injected."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from typing_extensions import Self

from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.engine.binding import Graph
from spcli.engine.executor import Program
from spcli.engine.ranges import InputRanges
from spcli.engine.weights import layer_weights
from spcli.ops.bounds import Curved, Point, Summed
from spcli.ops.layer import Node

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

    def replacing(self, old: Node, new: Sequence[Node]) -> "Segment":
        index = self.names.index(old.name)
        return Segment(self.graph, (*self.nodes[:index], *new, *self.nodes[index + 1 :]))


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
