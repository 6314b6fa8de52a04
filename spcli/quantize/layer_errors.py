"""What int8 costs each layer, against the same network in float32."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from spcli.data.tensor import Array, SparseTensor
from spcli.diff.difference import dot
from spcli.diff.segments import Segment
from spcli.diff.walk import HeldTensors
from spcli.engine.executor import Program
from spcli.ops.layer import INPUT


@dataclass
class RelativeError:
    """The L2 norm of the error over that of the values, pooled over inputs."""

    squared_error: float = 0.0
    squared_values: float = 0.0

    def add(self, expected: Array, found: Array) -> None:
        error = found - expected
        self.squared_error += dot(error, error)
        self.squared_values += dot(expected, expected)

    @property
    def value(self) -> float | None:
        return (self.squared_error / self.squared_values) ** 0.5 if self.squared_values else None


class QuantizationErrors:
    def __init__(self, outputs: list[str], scores: str | None) -> None:
        """`scores` is the layer whose largest channel is a voxel's class."""
        self._outputs, self._scores = outputs, scores
        self.own: dict[str, RelativeError] = defaultdict(RelativeError)  # From exact inputs.
        self.accumulated: dict[str, RelativeError] = defaultdict(RelativeError)
        self.voxels = self.relabelled = 0

    def observe(self, exact: Program, int8: Program, tensor: SparseTensor) -> None:
        graph = exact.graph
        weighted = [step[0] for step in exact.steps if step[0].is_weighted]
        segments = {node.name: Segment(graph, (node,)) for node in weighted}
        names = {*segments, *self._outputs, *(name for node in weighted for name in node.reads)}
        names.update(filter(None, [self._scores]))
        held = HeldTensors(segments)
        held.add(INPUT, tensor)
        # Calibration splits no step, so both runs give the tensors in one order.
        runs = (program.stream(tensor, names - {INPUT}) for program in (exact, int8))
        for (name, expected), (_, found) in zip(*runs, strict=True):
            if name in segments or name in self._outputs:
                self.accumulated[name].add(expected.features, found.features)
            if name in segments and name in int8.ranges:
                alone = int8.rerun([name], held.inputs(segments[name]))
                self.own[name].add(expected.features, alone.features)
            if name == self._scores:
                classes = (np.argmax(side.features, axis=1) for side in (expected, found))
                self.voxels += len(expected)
                self.relabelled += int(np.not_equal(*classes).sum())
            held.add(name, expected)
