"""Two runs' boxes, matched by overlap. A box that one run lacks may hang on a near tie."""

import math
from dataclasses import dataclass

import numpy as np

from spcli.data.boxes import Boxes, Cutoffs, Detections
from spcli.data.tensor import Array
from spcli.detection.overlap import Footprints
from spcli.errors import SpcliError

MAX_BOXES = 5000  # On each side. Every box is compared with every other.

# What each value may move by, in multiples of the score's tolerance.
_ALLOWED = {"score": 1, "center": 2, "size": 1, "heading": 30, "velocity": 5}
_IOU_ALLOWED, _IOU_MOST = 10, 0.05
_SAME_OBJECT = 0.1  # The least IoU of two boxes that are reported as one that changed.
_RARE = 0.05  # Ties touch few boxes, and a fault in decoding touches most.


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
    ties: tuple[dict[int, str], dict[int, str]]  # For each side, why the other lacks a row.
    changed: list[Change]
    unexplained: tuple[list[int], list[int]]


def error_ratios(a: Boxes, b: Boxes, tolerance: float) -> dict[str, Array]:
    """For boxes in pairs, each value's error over its tolerance."""
    with np.errstate(all="ignore"):
        errors = {
            "score": np.abs(a.scores - b.scores),
            "center": _relative(a.centers - b.centers, a.sizes),
            "size": np.nan_to_num(np.abs(a.sizes - b.sizes) / a.sizes).max(axis=1),
            "heading": np.abs((a.headings - b.headings + math.pi) % math.tau - math.pi),
        }
        if a.velocities is not None and b.velocities is not None:
            errors["velocity"] = _relative(a.velocities - b.velocities, a.velocities)
        elif a.velocities is not b.velocities:
            errors["velocity"] = np.full(len(a), np.inf)
        ratios = {name: error / (tolerance * _ALLOWED[name]) for name, error in errors.items()}
    return {"class": np.where(a.classes == b.classes, 0, np.inf), **ratios}


def _relative(gap: Array, scale: Array) -> Array:
    return np.asarray(np.abs(gap).max(axis=1) / np.abs(scale).max(axis=1, initial=1))


def match(a: Detections, b: Detections, tolerance: float) -> Matching:
    """Both must state their cutoffs."""
    if (count := max(len(a.boxes), len(b.boxes))) > MAX_BOXES:
        raise SpcliError(f"{count:,} boxes are over the limit of {MAX_BOXES:,} for one frame")
    iou = _iou_table(a.boxes, b.boxes)
    agreeing, worst = _agreeing(a.boxes, b.boxes, iou, tolerance)
    sides = _Side(a, agreeing[:, 0], iou), _Side(b, agreeing[:, 1], iou.T)
    for side, other in (sides, sides[::-1]):
        side.find_ties(other, tolerance)
    while sum(side.follow_ties(other, tolerance) for side, other in (sides, sides[::-1])):
        pass
    changed = _changes(*sides, tolerance)
    if a.runners_up is None and b.runners_up is None:
        changed = _without_swaps(changed, *sides, tolerance)
    unexplained = sorted(sides[0].open), sorted(sides[1].open)
    return Matching(agreeing, worst, (sides[0].ties, sides[1].ties), changed, unexplained)


def _iou_table(a: Boxes, b: Boxes) -> Array:
    flat = (Boxes(x.classes, x.scores, x.centers, x.sizes, x.headings) for x in (a, b))
    with np.errstate(all="ignore"):
        footprints = Footprints(Boxes.joined(list(flat)))
        table = footprints.iou_table(np.arange(len(a)), len(a) + np.arange(len(b)))
    # A box without an area overlaps nothing, yet it is the same as its copy.
    in_place = np.logical_and.reduce([a.centers[:, [i]] == b.centers[:, i] for i in range(3)])
    return np.where(in_place & (table == 0), 1, table)


def _agreeing(a: Boxes, b: Boxes, iou: Array, tolerance: float) -> tuple[Array, float]:
    pairs = np.argwhere(iou > 0)
    ratios = error_ratios(a.take(pairs[:, 0]), b.take(pairs[:, 1]), tolerance)
    worst = np.maximum.reduce(list(ratios.values()))
    order = np.argsort(worst, kind="stable")
    chosen = _one_to_one(pairs, order[worst[order] <= 1])
    return pairs[chosen], float(worst[chosen].max(initial=0))


def _one_to_one(pairs: Array, best_first: Array) -> list[int]:
    chosen, used_a, used_b = [], set(), set()
    for index in best_first.tolist():
        a, b = pairs[index].tolist()
        if a not in used_a and b not in used_b:
            chosen.append(index)
            used_a.add(a)
            used_b.add(b)
    return chosen


class _Side:
    """One run, with the rows that the other run lacks."""

    def __init__(self, found: Detections, agreeing: Array, iou: Array) -> None:
        self.found, self.boxes, self.iou = found, found.boxes, iou
        self.open = set(range(len(found.boxes))) - set(agreeing.tolist())
        self.ties: dict[int, str] = {}

    def explain(self, row: int, reason: str) -> None:
        self.open.discard(row)
        self.ties[row] = reason

    def group_of(self, name: str) -> tuple[Cutoffs, Array] | None:
        """The cutoffs for a class, and the rows that competed under them."""
        cutoffs = next((each for each in self.found.cutoffs if name in each.classes), None)
        if cutoffs is None:
            return None
        return (cutoffs, np.flatnonzero(np.isin(self.boxes.classes, cutoffs.classes)))

    def find_ties(self, other: "_Side", tolerance: float) -> None:
        if runners_up := other.found.runners_up:
            rows = np.array(sorted(self.open), np.intp)
            lacking = self.boxes.take(rows)
            pairs, _ = _agreeing(lacking, runners_up, _iou_table(lacking, runners_up), tolerance)
            for row in rows[pairs[:, 0]].tolist():
                self.explain(row, "the other run has it as a runner-up")
        for row in sorted(self.open):
            if reason := self._at_a_cutoff(row, other, tolerance):
                self.explain(row, reason)

    def _at_a_cutoff(self, row: int, other: "_Side", tolerance: float) -> str | None:
        if (group := other.group_of(self.boxes.classes[row])) is None:
            return None
        (cutoffs, rivals), score, near = group, self.boxes.scores[row], 2 * tolerance
        scores = other.boxes.scores[rivals]
        if abs(score - cutoffs.min_score) <= near:
            return f"its score is at the cutoff of {cutoffs.min_score:.4g}"
        if len(rivals) >= cutoffs.max_boxes and score <= scores.min(initial=1) + near:
            return f"it is at the cap of {cutoffs.max_boxes} boxes"
        overlaps = self.iou[row, rivals[scores >= score - near]]
        at_threshold = np.abs(overlaps - cutoffs.nms_iou) <= min(
            _IOU_ALLOWED * tolerance, _IOU_MOST
        )
        if (at_threshold & (overlaps > 0)).any():
            return f"its overlap with a better box is at the NMS threshold of {cutoffs.nms_iou:g}"
        return None

    def follow_ties(self, other: "_Side", tolerance: float) -> int:
        """Explain the rows that the other run dropped for a box which hangs on a tie itself."""
        before = len(self.open)
        for row in sorted(self.open) if other.ties else ():
            if (group := other.group_of(self.boxes.classes[row])) is None:
                continue
            rivals = np.intersect1d(group[1], list(other.ties))
            better = other.boxes.scores[rivals] >= self.boxes.scores[row] - 2 * tolerance
            if (self.iou[row, rivals[better]] > group[0].nms_iou).any():
                self.explain(row, "it lost to an overlapping box that hangs on a near tie")
        return before - len(self.open)


def _changes(a: _Side, b: _Side, tolerance: float) -> list[Change]:
    rows, columns = (np.array(sorted(side.open), np.intp) for side in (a, b))
    table = a.iou[np.ix_(rows, columns)]
    pairs = np.argwhere(table >= _SAME_OBJECT)
    pairs = pairs[_one_to_one(pairs, np.argsort(-table[tuple(pairs.T)], kind="stable"))]
    rows, columns = rows[pairs[:, 0]], columns[pairs[:, 1]]
    a.open -= set(rows.tolist())
    b.open -= set(columns.tolist())
    ratios = error_ratios(a.boxes.take(rows), b.boxes.take(columns), tolerance)
    return [
        Change(int(rows[i]), int(columns[i]), [name for name, r in ratios.items() if r[i] > 1])
        for i in np.argsort(-a.boxes.scores[rows], kind="stable")
    ]


def _without_swaps(changed: list[Change], a: _Side, b: _Side, tolerance: float) -> list[Change]:
    """With no record of runners-up, two cells' boxes are told by differing in place and size."""

    def is_swap(change: Change) -> bool:
        gap = abs(a.boxes.scores[change.a] - b.boxes.scores[change.b])
        return bool(0 < gap <= 2 * tolerance) and {"center", "size"} <= set(change.fields)

    swaps = list(filter(is_swap, changed))
    if len(swaps) > max(1, _RARE * len(a.boxes)):
        return changed
    for swap in swaps:
        for side, row in ((a, swap.a), (b, swap.b)):
            side.explain(row, "its score ties with that of an overlapping box")
    return [change for change in changed if change not in swaps]
