"""Choosing int8 ranges from the values that a float32 network gives on sample inputs."""

from collections.abc import Collection, Mapping

import numpy as np

from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor
from spcli.engine import ranges
from spcli.engine.binding import Graph
from spcli.engine.executor import Program
from spcli.engine.plan import plan_steps
from spcli.errors import SpcliError

# Magnitudes are counted by their leading bits as float32, so a bin is at most 1.6% wide.
_DROPPED_BITS = 17
_FINITE_BINS = 0x7F800000 >> _DROPPED_BITS
_CANDIDATES = 6 * 64  # A range is at most six octaves below the largest value.


def reasons_for_fp32(graph: Graph, kept: Collection[str]) -> dict[str, str]:
    """Why each weighted layer that stays in fp32 does so."""
    low, reasons = graph.precisions(Precision.FP16), {}
    for name, node in graph.nodes.items():
        if not node.is_weighted:
            continue
        if name in kept:
            reasons[name] = "kept"
        elif node.groups > 1:
            reasons[name] = "has groups"
        elif low[name] is Precision.FP32:
            reasons[name] = "reads raw features"
        elif ranges.terms_of(node) > ranges.MOST_TERMS:
            reasons[name] = "its sums could overflow"
    return reasons


class Calibration:
    """A histogram of each tensor's magnitudes, over any number of inputs in any order."""

    def __init__(self, graph: Graph, in_fp32: Collection[str]) -> None:
        self._graph = graph
        self._rounded = _rounded_sources(graph, in_fp32)
        names = {name for sources in self._rounded.values() for name in sources}
        self._counts = {name: np.zeros(_FINITE_BINS, np.int64) for name in names}

    def observe(self, program: Program, tensor: SparseTensor) -> None:
        for name, result in program.stream(tensor, self._counts):
            bins = np.abs(result.features).view(np.uint32).ravel() >> _DROPPED_BITS
            counts = np.bincount(bins, minlength=_FINITE_BINS)
            if len(counts) > _FINITE_BINS:
                raise SpcliError(f"'{name}' has values that are not finite, so it has no range")
            self._counts[name] += counts

    def ranges(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """The keys to add to the weights. A layer whose input was always zero gets no range."""
        of_tensor: dict[str, float] = {}
        for joined, parts in _concatenated(self._graph, self._counts).items():
            of_tensor |= dict.fromkeys(parts, _best_range(self._counts[joined]))
        found = {}
        for name, rounded in self._rounded.items():
            node = self._graph.nodes[name]
            limits = [of_tensor[source] if source in rounded else 0 for source in node.sources]
            if not any(limits):
                continue
            found[f"{name}.{ranges.INPUT_RANGE}"] = np.array(limits, np.float32)
            if node.is_weighted:
                largest = np.abs(weights[f"{name}.weight"]).reshape(node.output.channels, -1).max(1)
                usable = largest.clip(ranges.LEAST_RANGE, ranges.MOST_RANGE)
                found[f"{name}.{ranges.WEIGHT_RANGE}"] = usable
        return found


def _rounded_sources(graph: Graph, in_fp32: Collection[str]) -> dict[str, set[str]]:
    """The tensors that each int8 step rounds to codes: its input, and its residual."""
    rounded: dict[str, set[str]] = {}
    for step in plan_steps(graph):
        if step[0].is_weighted and step[0].name not in in_fp32:
            inside = {node.name for node in step}
            rounded |= {node.name: set(node.sources) - inside for node in step}
    return {name: sources for name, sources in rounded.items() if sources}


def _concatenated(graph: Graph, names: Collection[str]) -> dict[str, set[str]]:
    """Each tensor with those concatenated into it. They share a range, to be stored as codes."""
    groups = {name: {name} for name in names}
    for name, node in graph.nodes.items():
        if node.layer.only_moves_values and name in groups:
            groups[name].update(*(groups.pop(source, ()) for source in node.sources))
    return groups


def _best_range(counts: Array) -> float:
    """The range with the least error, from rounding within it and from clipping beyond it.

    Errors count by their fourth power. With squares, rare large values would be cut too far.
    """
    bins = np.flatnonzero(counts[1:]) + 1
    if len(bins) == 0:
        return 0.0
    values = _upper_edges(bins)
    candidates = _upper_edges(np.arange(bins[-1], max(bins[-1] - _CANDIDATES, 0), -1))[:, None]
    rounding = np.minimum(_fourth_power(candidates / 127) / 80, _fourth_power(values))
    errors = np.where(values > candidates, _fourth_power(values - candidates), rounding)
    best = candidates[(errors * counts[bins]).sum(axis=1).argmin(), 0]
    return float(np.clip(best, ranges.LEAST_RANGE, ranges.MOST_RANGE))


def _fourth_power(values: Array) -> Array:
    """NumPy's `** 4` is slow for negative values, and rounds differently on each processor."""
    squares: Array = values * values
    return squares * squares


def _upper_edges(bins: Array) -> Array:
    edges = np.minimum(bins + 1, _FINITE_BINS - 1).astype(np.uint32) << _DROPPED_BITS
    return np.asarray(edges.view(np.float32), np.float64)
