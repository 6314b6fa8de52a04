"""`quantize`: calibrate on the inputs, measure int8's error on them, and write the weights."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypedDict

import numpy as np

from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor
from spcli.detection.detector import detect
from spcli.diff.difference import INT8_NETWORK, dot
from spcli.diff.replay import Segment
from spcli.diff.walk import COMPARED_RUNS, HeldTensors
from spcli.engine.binding import Graph, build_graph
from spcli.engine.executor import Program
from spcli.engine.ranges import input_ranges, without_ranges
from spcli.errors import SpcliError, listing, located, option, suggest, warn
from spcli.evaluate.protocols import ByIou, Precisions
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Source
from spcli.io.box_labels import Labels
from spcli.io.files import guard_writes
from spcli.io.weights.files import check_weights_suffix, write_weights
from spcli.jobs.compute import voxels_in_pieces
from spcli.jobs.memory import require_runs
from spcli.model import BoundNetwork, CompiledModel, Network
from spcli.ops.layer import INPUT
from spcli.progress import progress
from spcli.quantize.calibration import Calibration, reasons_for_fp32

# With fewer voxels, over 0.5% of a new cloud's would exceed the largest value seen, and be clipped.
FEWEST_VOXELS = 200
_USELESS_ERROR = 0.9  # An output of zeros has the error 1.
_USELESS_RELABELLED, _DOUBTFUL_RELABELLED = 0.5, 0.1
_DOUBTFUL_AP = 0.5

_Prepared = tuple[str, SparseTensor, Program]  # An input's name, its voxels and its fp32 program.


class LayerReport(TypedDict):
    name: str
    precision: str
    reason: str | None  # Why it stays in fp32.
    input_range: float | None
    error: float | None  # From exact inputs.
    accumulated_error: float | None


class QuantizeReport(TypedDict):
    """Errors are relative L2 against fp32 on the inputs, or None where all values are zero."""

    inputs: list[str]
    voxels: int
    output: str
    layers: list[LayerReport]
    outputs: dict[str, float | None]
    relabelled: float | None  # The share of voxels whose class changes.
    boxes: Precisions | None  # Of a detector: its int8 boxes, with those of fp32 as the truth.


def quantize_model(
    model: CompiledModel,
    sources: Sequence[Source],
    reader: CloudReader,
    target: Path,
    keep: Sequence[str] = (),
) -> QuantizeReport:
    """Write the model's weights with int8 ranges. `keep` has globs of layers that stay in fp32."""
    check_weights_suffix(target)
    guard_writes([target])
    model.network.require_weights("int8 weights")

    def prepared(label: str) -> Iterator[_Prepared]:
        with progress(label, len(sources)) as advance:
            for source in sources:
                for piece in voxels_in_pieces(model, reader, source):
                    with located(source.name):
                        tensor, program = model.prepare(piece)
                        require_runs(model, tensor, COMPARED_RUNS)
                    yield source.name, tensor, program
                advance()

    names, config = [source.name for source in sources], model.config
    graph, weights, reasons = _calibrate(prepared("calibrating"), keep, listing(names, 3))
    errors, ranges = _Errors(model, weights), input_ranges(graph, weights)
    agreement, detector = ByIou(), _in_int8(model, weights) if config.boxes else None
    for name, tensor, exact in prepared("measuring"):
        with located(name):
            errors.observe(exact, tensor)
            # Boxes are decoded for one sample, and a file of tensors may hold several.
            if detector is not None and len(np.unique(tensor.coords[:, 0])) == 1:
                agreement.add(
                    *(Labels(detect(m, tensor).detections.boxes) for m in (detector, model))
                )
    boxes = agreement.scores()
    layers = [
        LayerReport(
            name=name,
            precision="int8" if name in ranges else "fp32",
            reason=None if name in ranges else reasons.get(name, "saw only zeros"),
            input_range=ranges[name][0] if name in ranges else None,
            error=errors.alone[name].value,
            accumulated_error=errors.accumulated[name].value,
        )
        for name, node in graph.nodes.items()
        if node.is_weighted
    ]
    report = QuantizeReport(
        inputs=names,
        voxels=errors.input_voxels,
        output=str(target),
        layers=layers,
        outputs={name: errors.accumulated[config.results[name]].value for name in config.outputs},
        relabelled=errors.relabelled / errors.classified if errors.classified else None,
        boxes=None if math.isnan(boxes["mean_ap"]) else boxes,
    )
    _judge_errors(report)
    write_weights(target, weights)
    return report


def _in_int8(model: CompiledModel, weights: dict[str, Array]) -> CompiledModel:
    """The model with calibrated weights. Seeded ones stay so, since their boxes may overflow."""

    class Calibrated(Network):
        def bind(self, spec: TensorSpec) -> BoundNetwork:
            return BoundNetwork(build_graph(self.config, spec), weights, None)

    return CompiledModel(
        Calibrated(model.config, model.network.stored), model.device, Precision.INT8
    )


def _calibrate(
    inputs: Iterable[_Prepared], keep: Sequence[str], names: str
) -> tuple[Graph, dict[str, Array], dict[str, str]]:
    """The graph, its weights with their ranges, and why some layers stay in fp32."""
    calibration = None
    distinct: set[bytes] = set()  # Copies of an input, and voxels of zeros, add nothing.
    for name, tensor, program in inputs:
        if calibration is None:
            graph, weights = program.graph, without_ranges(program.weights)
            reasons = reasons_for_fp32(graph, _kept_layers(graph, keep))
            calibration = Calibration(graph, reasons)
        with located(name):
            if program.graph.parameters != graph.parameters:
                raise SpcliError("it has other channels or axes than the first input")
            calibration.observe(program, tensor)
        for row in np.flatnonzero(tensor.features.any(axis=1)):
            if len(distinct) == FEWEST_VOXELS:
                break
            distinct.add(tensor.coords[row, 1:].tobytes() + tensor.features[row].tobytes())
    if calibration is None or len(distinct) < FEWEST_VOXELS:
        raise SpcliError(
            f"{names}: too little data to calibrate int8. It needs at least {FEWEST_VOXELS} "
            f"distinct voxels with features that are not all zero, and got {len(distinct)}",
            "Pass a few whole clouds like those that the model will run on.",
        )
    if not (ranges := calibration.ranges(weights)):
        raise SpcliError(
            "no layer can run in int8: each reads raw features, has groups, is kept, "
            "or saw only zeros"
        )
    return graph, weights | ranges, reasons


def _kept_layers(graph: Graph, patterns: Sequence[str]) -> set[str]:
    weighted = [name for name, node in graph.nodes.items() if node.is_weighted]
    kept = set()
    for pattern in patterns:
        found = {n for n in weighted if n == pattern or fnmatchcase(f"{n}.", f"{pattern}.*")}
        if not found:
            raise SpcliError(
                f"{option('keep', pattern)} names no layer with a weight matrix",
                suggest(pattern, weighted, "layers"),
            )
        kept |= found
    return kept


def _judge_errors(report: QuantizeReport) -> None:
    """Refuse weights that are useless in int8, and warn of those that may be useless."""
    errors = {name: error for name, error in report["outputs"].items() if error is not None}
    if not errors or not all(map(math.isfinite, errors.values())):
        raise SpcliError(
            f"the outputs are {'not finite' if errors else 'empty or all zero'} on these inputs, "
            "so int8's error cannot be measured"
        )
    worst, relabelled = max(errors, key=errors.__getitem__), report["relabelled"] or 0
    cost = f"in int8, the output '{worst}' is off by {errors[worst]:.0%}"
    cost += f", and {relabelled:.0%} of the voxels get another class" if relabelled else ""
    mean_ap = report["boxes"]["mean_ap"] if report["boxes"] else 1
    cost += f", and the boxes have a mean AP of {mean_ap:.2f} against fp32's" if mean_ap < 1 else ""
    ranked = sorted(report["layers"], key=lambda layer: -(layer["error"] or 0))
    names = [layer["name"] for layer in ranked[:3] if layer["error"]]
    fix = f"Leave the layers with the largest errors in fp32: {option('keep', names)}"
    if errors[worst] > _USELESS_ERROR or relabelled > _USELESS_RELABELLED:
        raise SpcliError(f"{cost}, so no weights were written", fix)
    if errors[worst] > INT8_NETWORK or relabelled > _DOUBTFUL_RELABELLED or mean_ap < _DOUBTFUL_AP:
        warn(f"{cost}. {fix}")


@dataclass
class _RelativeError:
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


class _Errors:
    """Each layer's error in int8, against the same network in float32."""

    def __init__(self, model: CompiledModel, weights: dict[str, Array]) -> None:
        config = model.config
        self._outputs = [config.results[name] for name in config.outputs]
        self._scores = config.results[config.classes.source] if config.classes else None
        self._weights = weights
        self._int8: Program | None = None
        self.alone: dict[str, _RelativeError] = defaultdict(_RelativeError)  # From exact inputs.
        self.accumulated: dict[str, _RelativeError] = defaultdict(_RelativeError)
        self.input_voxels = self.classified = self.relabelled = 0

    def observe(self, exact: Program, tensor: SparseTensor) -> None:
        graph, int8 = exact.graph, self._int8
        if int8 is None or int8.graph is not graph:
            int8 = self._int8 = Program(graph, self._weights, exact.backend, Precision.INT8)
        self.input_voxels += len(tensor)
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
                self.alone[name].add(expected.features, alone.features)
            if name == self._scores:
                classes = (np.argmax(side.features, axis=1) for side in (expected, found))
                self.classified += len(expected)
                self.relabelled += int(np.not_equal(*classes).sum())
            held.add(name, expected)
