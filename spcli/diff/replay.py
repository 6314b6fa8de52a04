"""Running a segment again on the CPU: to bound its error, or with a fault put in on purpose."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from typing_extensions import Self

from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.diff.segments import Segment, is_curved
from spcli.engine.executor import Program
from spcli.engine.weights import layer_weights
from spcli.ops.bounds import Curved, Point, Summed
from spcli.ops.layer import Node

Tensors = Mapping[str, SparseTensor]


def replay_backend(threads: int) -> CpuBackend:
    return CpuBackend(instruction_sets()[0], threads)


@dataclass(frozen=True)
class Replay:
    segment: Segment
    weights: Mapping[str, Array]  # Those of the segment alone.
    inputs: Tensors
    backend: CpuBackend

    is_forward: ClassVar[bool] = True  # Else it gives a gradient.

    def with_weights(self, weights: Mapping[str, Array]) -> Self:
        return replace(self, weights={**self.weights, **weights})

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
        """Each layer reads what `change` makes of its inputs' values."""
        program, tensors = self._program(), dict(self.inputs)
        for node in self.segment.nodes:
            read = {
                n: with_values(tensors[n], change(node, tensors[n].features)) for n in node.reads
            }
            tensors[node.name] = program.rerun([node.name], read)
        return tensors[self.segment.last.name]

    def run_rounded(self, precision: Precision, stored: bool = False) -> SparseTensor:
        """The operands of matrix products are rounded, and if `stored`, every tensor on the way."""
        matrices = {key: precision.round(self.weights[key]) for key in self.segment.matrices}
        return self.with_weights(matrices).run_changing(
            lambda node, values: precision.round(values) if stored or node.is_weighted else values
        )

    def _program(self) -> Program:
        return Program(self.segment.own_graph, self.weights, self.backend)

    def on_magnitudes(self, floor: float = 0.0) -> Self:
        """With weights and inputs under which no term of a sum cancels another."""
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
        """Where the segment's last layer is evaluated."""
        last = self.segment.last
        given = self.tensor(last.sources[0])
        result = self._program().rerun([last.name], {last.sources[0]: given})
        arrays = (np.nan_to_num(tensor.features).astype(np.float64) for tensor in (given, result))
        return Point(next(arrays), next(arrays), layer_weights(last, self.weights))


def with_values(tensor: SparseTensor, values: Array) -> SparseTensor:
    return trusted_tensor(tensor.coords, values, tensor.shape, tensor.stride, tensor.offset)


def magnitude(values: Array) -> Array:
    sizes: Array = np.abs(values, dtype=np.float32)
    # Whatever a NaN reaches is NaN, and needs no bound.
    return sizes if np.isfinite(sizes).all() else np.nan_to_num(sizes)
