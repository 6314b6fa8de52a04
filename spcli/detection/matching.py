"""Matching two runs' boxes. A box that one run lacks may be a near tie, which rounding decided."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spcli.data.boxes import Boxes, Detections, score_tolerance
from spcli.data.precision import Precision
from spcli.data.tensor import Array
from spcli.detection.overlap import Footprints
from spcli.errors import SpcliError

MAX_BOXES = 5000  # On each side. In a pile, every box is compared with every other.
MAX_RUNNERS_UP = 5 * MAX_BOXES
RUNNER_UP = "the other run has it as a runner-up"

_ROWS_AT_ONCE = 32
_NEIGHBOURS = 32  # Only this many of a box's nearest are tested for overlap. NMS leaves fewer.
_SAME_OBJECT = 0.1  # The least IoU of two boxes that are reported as one that changed.
_RARE = 0.05  # The share of boxes that may swap without a record of runners-up.
_FEWEST_FOR_STATISTICS = 5
_WEAK_SCORE = 0.25  # Below it, a detector may predict almost no direction.
_TWIN = 0.02  # The share of the tolerances within which two boxes have one place and score.


class Tolerances(NamedTuple):
    """How far rounding may move one box."""

    score: float
    center: float  # As a share of the longest side, or of 1.
    size: float  # As a share of itself.
    heading: float  # In radians.
    velocity: float  # As a share of the speed, or of 1.


def tolerances(precision: Precision) -> Tolerances:
    """docs/diffing.md has the measured errors behind these, from benchmarks/box_errors.py."""
    score = score_tolerance(precision)
    table = {
        Precision.FP32: Tolerances(score, center=2e-4, size=1e-4, heading=3e-3, velocity=5e-4),
        Precision.FP16: Tolerances(score, center=5e-3, size=3e-3, heading=0.15, velocity=0.025),
        Precision.BF16: Tolerances(score, center=0.04, size=0.025, heading=0.6, velocity=0.2),
        Precision.INT8: Tolerances(score, center=0.1, size=0.0625, heading=0.7, velocity=0.3),
    }
    return table.get(precision, table[Precision.FP16])  # TF32 has as many digits as fp16.


@dataclass(frozen=True)
class Change:
    """Two overlapping boxes whose values differ."""

    a: int
    b: int
    fields: list[str]


@dataclass(frozen=True)
class Matching:
    agreeing: Array  # [N, 2]: a row of each side.
    worst_ratio: float  # The largest error among them, over its tolerance.
    shifted: dict[str, list[str]]  # By class, the fields that are off in most agreeing boxes.
    ties: tuple[dict[int, str], dict[int, str]]  # For each side, why the other lacks a row.
    changed: list[Change]
    unexplained: tuple[list[int], list[int]]


def match(a: Detections, b: Detections, precision: Precision) -> Matching:
    """Pair up the boxes that agree, and explain the rest. Both sides must state their cutoffs."""
    for found in (a, b):
        for kind, count, limit in (
            ("boxes", len(found.boxes), MAX_BOXES),
            ("runners-up", len(found.runners_up or ()), MAX_RUNNERS_UP),
        ):
            if count > limit:
                raise SpcliError(f"{count:,} {kind} are over the limit of {limit:,} for one frame")
    allowed = tolerances(precision)
    with np.errstate(all="ignore"):
        agreeing = _agreeing(a.boxes, b.boxes, allowed)
        ratios = _error_ratios(a.boxes, b.boxes, agreeing[:, 0], agreeing[:, 1], allowed)
        margin = _score_margin(ratios["score"] * allowed.score, allowed.score)
        sides = _Side(a, agreeing[:, 0], b, margin), _Side(b, agreeing[:, 1], a, margin)
        _find_ties(*sides, allowed)
        changed = _changes(*sides, allowed)
    if a.runners_up is None and b.runners_up is None:
        changed = _without_swaps(changed, *sides)
    if precision is Precision.INT8:
        changed = _without_weak_turn(changed, a.boxes.classes[agreeing[:, 0]], *sides)
    return Matching(
        agreeing,
        max(float(each.max(initial=0)) for each in ratios.values()),
        {} if precision is Precision.FP32 else _shifted(a.boxes.classes[agreeing[:, 0]], ratios),
        (sides[0].ties, sides[1].ties),
        changed,
        (sides[0].open_rows().tolist(), sides[1].open_rows().tolist()),
    )


def _error_ratios(a: Boxes, b: Boxes, i: Array, j: Array, allowed: Tolerances) -> dict[str, Array]:
    """Each field's error over its tolerance, for the rows `i` of `a` and `j` of `b`, broadcast."""

    def worst(first: Array, second: Array, scales: Array) -> Array:
        gaps = (np.abs(first[i, k] - second[j, k]) / scales[..., k] for k in range(first.shape[1]))
        return np.asarray(np.fmax.reduce([*gaps], initial=0))  # 0 / 0 is no error.

    def longest(vectors: Array) -> Array:
        return np.broadcast_to(np.abs(vectors).max(-1, keepdims=True, initial=1), vectors.shape)

    turns = (a.headings[i] - b.headings[j]) / math.tau
    errors = {
        "score": np.abs(a.scores[i] - b.scores[j]),
        "center": worst(a.centers, b.centers, longest(a.sizes[i])),
        "size": worst(a.sizes, b.sizes, a.sizes[i]),
        "heading": np.abs(turns - np.rint(turns)) * math.tau,
    }
    if a.velocities is not None and b.velocities is not None:
        errors["velocity"] = worst(a.velocities, b.velocities, longest(a.velocities[i]))
    elif a.velocities is not b.velocities:
        errors["velocity"] = np.full(turns.shape, np.inf)
    return {name: error / getattr(allowed, name) for name, error in errors.items()}


def _blocks(a: Boxes, rows: Array, b: Boxes, reach: float) -> Iterator[tuple[Array, Array]]:
    """A few of `rows` at a time, with the rows of `b` that lie within `reach` of them along x."""
    rows = rows[np.argsort(a.centers[rows, 0], kind="stable")]
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        block = rows[start : start + _ROWS_AT_ONCE]
        low, high = a.centers[block[[0, -1]], 0] + [-reach, reach]
        yield block, np.flatnonzero((b.centers[:, 0] >= low) & (b.centers[:, 0] <= high))


def _agreeing(a: Boxes, b: Boxes, allowed: Tolerances) -> Array:
    """[N, 2]: pairs of one class whose values are all within tolerance, the closest first."""
    _, codes = np.unique(np.concatenate([a.classes, b.classes]), return_inverse=True)
    is_free, pairs = np.ones(len(b), bool), []
    reach = allowed.center * a.sizes.max(initial=1)
    for rows, columns in _blocks(a, np.arange(len(a)), b, reach):
        if len(columns := columns[is_free[columns]]) == 0:
            continue
        errors = np.where(codes[rows, None] == codes[len(a) + columns], 0, np.inf)
        for ratio in _error_ratios(a, b, rows[:, None], columns, allowed).values():
            np.maximum(errors, ratio, out=errors)
        for row in np.argsort(errors.min(axis=1), kind="stable"):
            if errors[row, best := errors[row].argmin()] <= 1:
                pairs.append((rows[row], columns[best]))
                errors[:, best], is_free[columns[best]] = np.inf, False
    return np.array(pairs, np.intp).reshape(-1, 2)


def _score_margin(errors: Array, tolerance: float) -> float:
    """How near two scores must be to tie. The boxes that agree show how far scores do move."""
    seen = 2 * errors.max() if len(errors) >= _FEWEST_FOR_STATISTICS else tolerance / 2
    least = max(tolerance / 4, 2 * score_tolerance(Precision.FP32))
    return float(max(least, min(seen, 2 * tolerance)))


def _shifted(classes: Array, ratios: dict[str, Array]) -> dict[str, list[str]]:
    """A tolerance is for the rare worst box, so most of a class must be within a third of it."""
    shifted = {}
    names, counts = np.unique(classes, return_counts=True)
    for name, count in zip(names, counts, strict=True):
        most = (count + math.sqrt(count)) / 2  # More than half, by more than chance gives.
        fields = [f for f, ratio in ratios.items() if (ratio[classes == name] > 1 / 3).sum() > most]
        if fields and count >= _FEWEST_FOR_STATISTICS:
            shifted[name] = fields
    return shifted


def _overlaps(a: Boxes, rows: Array, b: Boxes) -> tuple[Array, Array, Array]:
    """Pairs of one of `rows` and a row of `b` that overlap, and their IoUs."""
    found = [(rows[:0], rows[:0], np.zeros(0))]
    if len(rows) and len(b):
        both = [Boxes(x.classes, x.scores, x.centers, x.sizes, x.headings) for x in (a, b)]
        footprints = Footprints(Boxes.joined(both))
        radii_a, radii_b = (np.hypot(*x.sizes[:, :2].T) / 2 for x in (a, b))
        for block, columns in _blocks(a, rows, b, radii_a.max() + radii_b.max()):
            dx, dy = (a.centers[block, None, k] - b.centers[columns, k] for k in (0, 1))
            gaps = np.sqrt(dx * dx + dy * dy) - radii_b[columns]
            is_near = gaps <= radii_a[block, None]
            if len(columns) > _NEIGHBOURS:
                farther = np.argpartition(gaps, _NEIGHBOURS)[:, _NEIGHBOURS:]
                np.put_along_axis(is_near, farther, False, axis=1)
            iou = footprints.iou_table(block, len(a) + columns, is_near)
            iou[is_near & (iou == 0) & (dx == 0) & (dy == 0)] = 1  # These have no area.
            i, j = np.nonzero(iou)
            found.append((block[i], columns[j], iou[i, j]))
    i, j, iou = map(np.concatenate, zip(*found, strict=True))
    return i, j, iou


class _Side:
    """One run's boxes that the other run lacks, and the other run's boxes that overlap them."""

    def __init__(self, run: Detections, agreeing: Array, other: Detections, margin: float) -> None:
        self.boxes, self.other, self.margin = run.boxes, other, margin
        self.is_open = np.ones(len(run.boxes), bool)
        self.is_open[agreeing] = False
        self.is_tied, self.has_twin = np.zeros((2, len(run.boxes)), bool)
        self.ties: dict[int, str] = {}
        # A runner-up with the very same centre is the cell's other class, or its other direction.
        cells = {centre.tobytes() for centre in run.runners_up.centers} if run.runners_up else ()
        in_cell = [run.runners_up is None or c.tobytes() in cells for c in run.boxes.centers]
        self.may_tie_in_cell = np.array(in_cell, bool)
        self.rows, self.rivals, self.iou = _overlaps(run.boxes, self.open_rows(), other.boxes)

        # A rival can have suppressed a box only if they compete, and it scores about as well.
        group_of = {name: n for n, each in enumerate(other.cutoffs) for name in each.classes}
        self.groups, self.other_groups = (
            np.array([group_of.get(name, -1) for name in boxes.classes], np.intp)
            for boxes in (run.boxes, other.boxes)
        )
        self.nms_iou = np.array([*(c.nms_iou for c in other.cutoffs), np.inf])[self.groups]
        self.may_suppress = (self.groups[self.rows] == self.other_groups[self.rivals]) & (
            other.boxes.scores[self.rivals] >= run.boxes.scores[self.rows] - margin
        )

    def open_rows(self) -> Array:
        return np.flatnonzero(self.is_open)

    def explain(self, rows: Array, reason: str) -> int:
        """Mark those of `rows` that are still open as near ties, and return their count."""
        rows = rows[self.is_open[rows]]
        self.is_open[rows], self.is_tied[rows] = False, True
        self.ties |= dict.fromkeys(rows.tolist(), reason)
        return len(rows)

    def find_runners_up(self, allowed: Tolerances) -> None:
        if (runners_up := self.other.runners_up) and len(rows := self.open_rows()):
            pairs = _agreeing(self.boxes.take(rows), runners_up, allowed)
            self.explain(rows[pairs[:, 0]], RUNNER_UP)

    def find_ties_at_cutoffs(self, iou_margin: float) -> None:
        scores = self.boxes.scores
        for group in np.unique(self.groups[self.is_open & (self.groups >= 0)]):
            cutoffs, rows = self.other.cutoffs[group], np.flatnonzero(self.groups == group)
            rows = rows[~self.has_twin[rows]]
            kept = self.other.boxes.scores[self.other_groups == group]
            at_cutoff = np.abs(scores[rows] - cutoffs.min_score) <= self.margin
            self.explain(rows[at_cutoff], f"its score is at the cutoff of {cutoffs.min_score:.4g}")
            if len(kept) == cutoffs.max_boxes:
                at_cap = scores[rows] <= kept.min(initial=1) + self.margin
                self.explain(rows[at_cap], f"it is at the cap of {cutoffs.max_boxes} boxes")
        at_threshold = np.abs(self.iou - self.nms_iou[self.rows]) <= iou_margin
        rows = self.rows[at_threshold & self.may_suppress & ~self.has_twin[self.rows]]
        self.explain(rows, "its overlap with a better box is at the NMS threshold")

    def follow_ties(self, other: "_Side") -> int:
        """Explain the boxes that the other run suppressed for a box which is a near tie itself."""
        suppressed = self.may_suppress & (self.iou > self.nms_iou[self.rows])
        suppressed &= (self.may_tie_in_cell | ~self.has_twin)[self.rows]
        rows = self.rows[suppressed & other.is_tied[self.rivals]]
        return self.explain(rows, "it lost to an overlapping box that is a near tie")


def _find_ties(a: _Side, b: _Side, allowed: Tolerances) -> None:
    # Twins are one box with another class, heading or size. No cutoff explains that.
    ratios = _error_ratios(a.boxes, b.boxes, a.rows, a.rivals, allowed)
    place_and_score = np.maximum(ratios["center"], ratios["score"])
    is_turned = (place_and_score <= 0.5) & (ratios["size"] <= 0.5) & (ratios["heading"] > 1)
    is_twin = ((place_and_score <= _TWIN) | is_turned) & b.is_open[a.rivals]
    a.has_twin[a.rows[is_twin]] = b.has_twin[a.rivals[is_twin]] = True
    for side in (a, b):
        side.find_runners_up(allowed)
        side.find_ties_at_cutoffs(min(10 * allowed.score, 0.05))
    while a.follow_ties(b) + b.follow_ties(a):
        pass


def _changes(a: _Side, b: _Side, allowed: Tolerances) -> list[Change]:
    """Pair up the open boxes that overlap most, and name the fields in which they differ."""
    candidates = np.flatnonzero((a.iou >= _SAME_OBJECT) & a.is_open[a.rows] & b.is_open[a.rivals])
    chosen = []
    for pair in candidates[np.argsort(-a.iou[candidates], kind="stable")].tolist():
        if a.is_open[a.rows[pair]] and b.is_open[a.rivals[pair]]:
            a.is_open[a.rows[pair]] = b.is_open[a.rivals[pair]] = False
            chosen.append(pair)
    rows, columns = a.rows[chosen], a.rivals[chosen]
    ratios = _error_ratios(a.boxes, b.boxes, rows, columns, allowed)
    ratios = {"class": np.where(a.boxes.classes[rows] == b.boxes.classes[columns], 0, 2)} | ratios
    return [
        Change(int(rows[i]), int(columns[i]), [name for name, r in ratios.items() if r[i] > 1])
        for i in np.argsort(-a.boxes.scores[rows], kind="stable")
    ]


def _without_swaps(changed: list[Change], a: _Side, b: _Side) -> list[Change]:
    """With no record of runners-up, boxes of two cells are recognized by their place and size."""

    def is_swap(change: Change) -> bool:
        gap = abs(a.boxes.scores[change.a] - b.boxes.scores[change.b])
        return bool(0 < gap <= a.margin) and {"center", "size"} <= set(change.fields)

    swaps = list(filter(is_swap, changed))
    if len(swaps) > max(1, _RARE * len(a.boxes)):
        return changed
    for swap in swaps:
        a.ties[swap.a] = b.ties[swap.b] = "its score ties with that of an overlapping box"
    return [change for change in changed if not is_swap(change)]


def _without_weak_turn(changed: list[Change], agreeing: Array, a: _Side, b: _Side) -> list[Change]:
    """A heading is the angle of a predicted vector, and int8 can turn a short one by any angle.

    So one weak box may turn in a frame, if other boxes of its class are among the `agreeing`.
    """
    if len(changed) != 1 or (turn := changed[0]).fields != ["heading"]:
        return changed
    is_weak = max(a.boxes.scores[turn.a], b.boxes.scores[turn.b]) < _WEAK_SCORE
    if not is_weak or (agreeing == a.boxes.classes[turn.a]).sum() < _FEWEST_FOR_STATISTICS:
        return changed
    a.ties[turn.a] = b.ties[turn.b] = "it is too weak to keep its heading in int8"
    return []
