"""The layers between a tensor and the nearest tensors that both sides have."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.graph.binding import Graph
from spcli.graph.engine import Program
from spcli.graph.weights import layer_weights
from spcli.ops.bounds import Curved, Point, Summed
from spcli.ops.layer import Node

Tensors = Mapping[str, SparseTensor]


@dataclass(frozen=True)
class Segment:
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
        """The tensors whose values it reads."""
        own = {node.name for node in self.nodes}
        return list(dict.fromkeys(s for n in self.nodes for s in n.sources if s not in own))

    @property
    def inputs(self) -> list[str]:
        """Also those whose sites it returns to."""
        own = {None, *(node.name for node in self.nodes)}
        undone = (str(node.sites_of) for node in self.nodes if node.sites_of not in own)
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
        curved = any(_is_curved(node) for node in self.nodes[:-1])
        return depth[self.last.name] <= 1 and not curved


class _RoundingBackend(CpuBackend):
    bf16_unit = None

    def _rounded(self, values: Array, precision: Precision) -> Array:
        return precision.round(values)


class Lab:
    """Runs a segment again on the CPU, from fixed inputs, with something changed."""

    takes_other_sites = True

    def __init__(
        self, segment: Segment, weights: Mapping[str, Array], inputs: Tensors, backend: CpuBackend
    ) -> None:
        self.segment, self.inputs, self._backend = segment, inputs, backend
        self._graph = Graph(segment.graph.specs, {node.name: node for node in segment.nodes})
        self.weights = {key: weights[key] for key in self._graph.parameters}

    @staticmethod
    def backend(threads: int) -> CpuBackend:
        return _RoundingBackend(instruction_sets()[0], threads)

    def run(
        self,
        weights: Mapping[str, Array] | None = None,
        inputs: Tensors | None = None,
        operands: Precision = Precision.FP32,
    ) -> SparseTensor:
        program = self._program(weights or {}, operands)
        return program.rerun(self.segment.names, {**self.inputs, **(inputs or {})})

    def run_storing(self, precision: Precision, parameters: Precision) -> SparseTensor:
        """As a network in half precision runs: every tensor on the way is rounded."""
        weights = {key: parameters.round(values) for key, values in self.weights.items()}
        program, tensors = self._program(weights, precision), dict(self.inputs)
        for node in self.segment.nodes:
            read = node.reads
            rounded = {
                n: with_values(tensors[n], precision.round(tensors[n].features)) for n in read
            }
            tensors[node.name] = program.rerun([node.name], rounded)
        return tensors[self.segment.last.name]

    def _program(self, weights: Mapping[str, Array], operands: Precision) -> Program:
        precisions = dict.fromkeys(self._graph.nodes, operands)
        return Program(self._graph, {**self.weights, **weights}, self._backend, precisions)

    def absolute_weights(self, floor: float = 0.0) -> dict[str, Array]:
        """With which no term of a layer cancels another."""
        weights = {key: np.abs(values) + np.float32(floor) for key, values in self.weights.items()}
        for key, values in self.weights.items():
            if key.endswith((".running_mean", ".running_var")):
                weights[key] = -np.abs(values) if key.endswith("mean") else values
        return weights

    def bound(self, precision: Precision) -> SparseTensor:
        """How far each value may be off, for a segment that is one chain.

        The same layers on absolute values give S. A chain of n terms is within n * 2^-24 * S.
        """
        nodes, last = self.segment.nodes, self.segment.last
        floor = np.float32(Precision.FP16.smallest_normal if precision == Precision.FP16 else 0)
        inputs = {n: with_values(t, magnitude(t.features) + floor) for n, t in self.inputs.items()}
        summing = nodes[:-1] if _is_curved(last) else nodes
        names = [node.name for node in summing]
        program = self._program(self.absolute_weights(float(floor)), Precision.FP32)
        sizes = program.rerun(names, inputs) if summing else inputs[last.sources[0]]

        bounds = [b for n in summing if isinstance(b := n.layer.error_bound(n), Summed)]
        terms = 2 + sum(bound.terms for bound in bounds)  # Two for the other side's own rounding.
        stored = 0 if precision is Precision.FP32 else precision.unit
        # In a low precision: both operands, the sum, and each tensor that is stored.
        relative = terms * Precision.FP32.unit + (3 + len(nodes)) * stored
        relative *= math.prod(bound.gain for bound in bounds)
        error = relative * (magnitude(sizes.features).astype(np.float64) + floor)
        error += terms * 2.0**-126
        if isinstance(curve := last.layer.error_bound(last), Curved):
            error = curve.result_error(self.last_point(), error, stored) + floor * relative
        return with_values(sizes, error)

    def last_point(self) -> Point:
        """Where the segment's last layer is evaluated."""
        *before, last = self.segment.nodes
        program, source = self._program({}, Precision.FP32), last.sources[0]
        given = (
            program.rerun(self.segment.names[:-1], self.inputs) if before else self.inputs[source]
        )
        result = program.rerun([last.name], {source: given})
        arrays = (np.nan_to_num(tensor.features).astype(np.float64) for tensor in (given, result))
        return Point(next(arrays), next(arrays), layer_weights(last, self.weights))


def with_values(tensor: SparseTensor, values: Array) -> SparseTensor:
    return trusted_tensor(tensor.coords, values, tensor.shape, tensor.stride, tensor.offset)


def magnitude(values: Array) -> Array:
    sizes: Array = np.abs(values, dtype=np.float32)
    # Whatever a NaN reaches is NaN, and needs no bound.
    return sizes if np.isfinite(sizes).all() else np.nan_to_num(sizes)


def _is_curved(node: Node) -> bool:
    return isinstance(node.layer.error_bound(node), Curved)
