"""Values that were quantized to eight bits. The error is like noise, but it is no rounding mode."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from spcli.data.precision import Precision, round_to_int8
from spcli.data.tensor import Array
from spcli.diff.causes.evidence import Evidence, Hypothesis
from spcli.diff.causes.search import affordable_layers, layer_groups, place_of
from spcli.diff.difference import finite_part
from spcli.errors import option
from spcli.ops.layer import Node

_MOST_STEPS = 255
_FEWEST_STEPS = 16  # With fewer, the values are those of a smaller type.
_FEWEST_LEVELS = 12  # Fewer could be evenly spaced by chance.


def _advice() -> str:
    return (
        f"run it in a floating-point type, or declare it with {option('their_precision', 'int8')}."
    )


def rounded_results(evidence: Evidence) -> Iterator[Hypothesis]:
    """The values lie on a grid, and the expected ones round to them."""
    if evidence.precision is Precision.INT8 or (step := step_of(evidence)) is None:
        return
    a, b = evidence.finite_values
    if np.abs(b).max() >= 126.5 * step.min():  # The end levels are in use, so it may saturate.
        axis = None if step.size == 1 else 0
        full = np.abs(b).max(axis=axis) >= 126.5 * step
        a = np.where(full, np.clip(a, b.min(axis=axis), b.max(axis=axis)), a)
    size = f"{step.max():.3g}" if step.size == 1 else f"up to {step.max():.3g}"
    causes = {"int8": f"{evidence.side} is rounded to int8, in steps of {size}: {_advice()}"}
    to_nearest = np.clip(b - a, -step / 2, step / 2)
    towards_zero = np.clip(b - a, -step * (a > 0), step * (a < 0))
    for move in (to_nearest, towards_zero):
        if (np.abs(move) > step / 4).any():  # Else the expected values are on the grid too.
            expected = np.where(np.isfinite(evidence.expected), a + move, evidence.expected)
            slack = np.maximum(1e-4 * step, evidence.stored_as.half_spacing(b))
            yield Hypothesis(causes, replace(evidence, expected=expected, slack=slack))


def step_of(evidence: Evidence) -> Array | None:
    """The distance between the levels of `found`: one in all, or one for each channel."""
    found, stored_as = finite_part(evidence.found), evidence.stored_as
    if len(np.unique(found[:4096, (found[:4096] != 0).sum(axis=0).argmax()])) > _MOST_STEPS + 2:
        return None
    if (step := _even_step(_levels(found), stored_as)) is not None:
        return np.array([step])
    levels = [_levels(channel) for channel in found.T]
    steps = [_even_step(own, stored_as) for own in levels if len(own) >= _FEWEST_LEVELS]
    if not steps or None in steps or 2 * len(steps) < sum(len(own) > 0 for own in levels):
        return None
    widest = max(filter(None, steps))
    return np.array([_even_step(own, stored_as) or _least_gap(own, widest) for own in levels])


def _levels(values: Array) -> Array:
    """Without zero, which a later ReLU puts off the grid."""
    return np.unique(values[values != 0]).astype(np.float64)


def _least_gap(levels: Array, otherwise: float) -> float:
    return float(np.diff(levels).min()) if len(levels) > 1 else otherwise


def _even_step(levels: Array, stored_as: Precision) -> float | None:
    if not _FEWEST_LEVELS <= len(levels) <= _MOST_STEPS + 1:
        return None
    steps = (levels[-1] - levels[0]) / np.arange(len(levels) - 1, _MOST_STEPS + 1)
    counts = (levels - levels[0]) / steps[:, None]
    spacing = 2 * stored_as.half_spacing(levels)
    allowed = np.minimum(spacing.max() / steps + 1e-3, 0.15)
    fitting = np.flatnonzero(np.abs(counts - np.rint(counts)).max(axis=1) <= allowed)
    if len(fitting) == 0 or counts[fitting[0], -1] < _FEWEST_STEPS:
        return None
    # Between two powers of two, the values of bf16 are evenly spaced too.
    return float(steps[fitting[0]]) if steps[fitting[0]] > 1.5 * spacing.min() else None


def rounded_operands(evidence: Evidence) -> Iterator[Hypothesis]:
    """Weights, inputs or both are quantized, each with its largest magnitude as 127."""
    replay = evidence.replay
    if replay is None or not replay.is_forward or evidence.difference.relative_l2 > 0.25:
        return
    if evidence.precision is Precision.INT8:  # It was declared, and so is no fault.
        return
    for group in layer_groups(replay.segment.weighted, affordable_layers(replay)):
        matrices = {f"{node.name}.weight": replay.weights[f"{node.name}.weight"] for node in group}
        variants = [replay]
        for per_channel in (True, False):
            quantized = {key: round_to_int8(w, per_channel) for key, w in matrices.items()}
            variants.append(replay.with_weights(quantized))

        def on_entry(node: Node, values: Array, group: list[Node] = group) -> Array:
            return round_to_int8(values) if node in group else values

        causes = {"int8": f"{place_of(group, evidence.side)} multiplies in int8: {_advice()}"}
        results = [variant.run() for variant in variants[1:]]
        for result in (*results, *(variant.run_changing(on_entry) for variant in variants)):
            corrected = replace(evidence, expected=evidence.at_sites(result), whole_run=None)
            yield Hypothesis(causes, corrected)
            yield from (Hypothesis(causes, both) for _, both in rounded_results(corrected))
