"""The layers between a tensor and the nearest tensors that both sides have."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.config import schema
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.graph.binding import Graph, Node
from spcli.graph.engine import Program

Tensors = Mapping[str, SparseTensor]

# A norm rounds its scale and its shift, and other libraries spend more steps on it than one.
_NORM_TERMS = 8
_EXP_TERMS = 16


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
        return [node for node in self.nodes if isinstance(node.layer, schema.Weighted)]

    @property
    def is_one_chain(self) -> bool:
        """Whether each value is one sum of products, and so has a useful bound."""
        depth: dict[str, int] = {}
        for node in self.nodes:
            before = max(depth.get(source, 0) for source in node.sources)
            depth[node.name] = before + isinstance(node.layer, schema.Weighted)
        squashed = any(_squashes(node) for node in self.nodes[:-1])
        return depth[self.last.name] <= 1 and not squashed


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
        return program.rerun(self.segment.nodes, {**self.inputs, **(inputs or {})})

    def run_storing(self, precision: Precision, parameters: Precision) -> SparseTensor:
        """As a network in half precision runs: every tensor on the way is rounded."""
        weights = {key: parameters.round(values) for key, values in self.weights.items()}
        program, tensors = self._program(weights, precision), dict(self.inputs)
        for node in self.segment.nodes:
            read = filter(None, (*node.sources, node.sites_of))
            rounded = {
                n: with_values(tensors[n], precision.round(tensors[n].features)) for n in read
            }
            tensors[node.name] = program.rerun([node], rounded)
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
        summing = nodes[:-1] if _squashes(last) else nodes
        program = self._program(self.absolute_weights(float(floor)), Precision.FP32)
        sizes = program.rerun(summing, inputs) if summing else inputs[last.sources[0]]

        terms = 2 + sum(map(_terms, summing))  # Two for the other side's own rounding.
        relative = terms * Precision.FP32.unit
        if precision != Precision.FP32:  # Both operands, the sum, and each tensor that is stored.
            relative += (3 + len(nodes)) * precision.unit
        relative *= math.prod(max(1, abs(getattr(node.layer, "slope", 1))) for node in nodes)
        error = relative * (magnitude(sizes.features).astype(np.float64) + floor)
        error += terms * 2.0**-126
        if _squashes(last):
            error = (
                _through_exp(last, error, magnitude(self.run().features), precision)
                + floor * relative
            )
        return with_values(sizes, error)


def with_values(tensor: SparseTensor, values: Array) -> SparseTensor:
    return trusted_tensor(tensor.coords, values, tensor.shape, tensor.stride, tensor.offset)


def magnitude(values: Array) -> Array:
    sizes: Array = np.abs(values, dtype=np.float32)
    # Whatever a NaN reaches is NaN, and needs no bound.
    return sizes if np.isfinite(sizes).all() else np.nan_to_num(sizes)


def _squashes(node: Node) -> bool:
    return isinstance(node.layer, schema.Sigmoid | schema.Softmax)


def _terms(node: Node) -> int:
    match node.layer:
        case schema.Weighted():
            return math.prod(node.parameters["weight"][1:]) + node.layer.bias
        case schema.BatchNorm():
            return _NORM_TERMS
        case schema.AvgPool():
            assert node.geometry is not None
            return node.geometry.taps + 1
        case schema.GlobalPool(reduce="mean") | schema.Bev(reduce="mean" | "sum"):
            return 1024  # The count depends on the data. Others sum in float32, in blocks.
        case schema.Add() | schema.LeakyRelu():
            return len(node.sources) + 1
    return 0


def _through_exp(node: Node, error: Array, result: Array, precision: Precision) -> Array:
    own = (_EXP_TERMS + result.shape[1]) * Precision.FP32.unit + (
        precision != Precision.FP32
    ) * precision.unit
    if isinstance(node.layer, schema.Sigmoid):
        moved = np.minimum(error / 4, result * np.expm1(np.minimum(error, 100)) + (error > 10))
    else:
        shift = error + error.max(axis=1, keepdims=True)
        moved = np.minimum(1, result * np.expm1(np.minimum(shift, 100)) + (shift > 10))
    bound: Array = moved + own * result + 2.0**-110
    return bound
