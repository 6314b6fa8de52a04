"""Average precision of boxes: by 3-D IoU, and as the KITTI and nuScenes benchmarks define it."""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypedDict

import numpy as np

from spcli.data.boxes import Boxes
from spcli.data.tensor import Array
from spcli.detection.overlap import Footprints
from spcli.errors import SpcliError, listing, option
from spcli.io.box_labels import Labels

DEFAULT_IOU = 0.5
RECALLS = 40
MAX_BOXES = 5000  # Of one class in a frame. Each found box is compared with each true one.

_ROUNDING = 1e-9  # An IoU that is exactly the threshold may be computed this much lower.


class Curve(TypedDict):
    """One class's precision at even steps of recall from 0 to 1, under one criterion."""

    name: str
    ap: float
    boxes: int
    precision: list[float]


class ClassAp(TypedDict):
    """One class's AP, with its true `boxes` and those `found`. An AP of NaN is not in the mean."""

    name: str
    ap: float
    boxes: int
    found: int
    curves: list[Curve]


class Precisions(TypedDict):
    """The scores of all frames. docs/evaluating.md describes the keys."""

    protocol: str
    criterion: str
    mean_ap: float
    benchmark_ap: float | None
    frames: int
    classes: list[ClassAp]
    other_classes: list[str]


class Protocol(ABC):
    """Gathers frames, and scores them together. Class names match in any letter case."""

    name: ClassVar[str]
    classes: ClassVar[Collection[str]] = ()  # Of a benchmark, which scores no others.

    def __init__(self) -> None:
        self._frames = 0
        self._spellings: dict[str, str] = {}

    def add(self, found: Labels, truth: Labels) -> None:
        """Match one frame's boxes, which must be in the same coordinate frame."""
        keys = []
        for side in (truth, found):
            key_of = {name: "_".join(name.lower().split()) for name in side.boxes.classes}
            self._spellings = {key: name for name, key in key_of.items()} | self._spellings
            keys.append(np.array([key_of[name] for name in side.boxes.classes], object))
            for key, count in Counter(keys[-1]).most_common(1):
                if count > MAX_BOXES:
                    raise SpcliError(
                        f"{count:,} boxes of '{key}' are over the limit of {MAX_BOXES:,} in a frame"
                    )
        self._frames += 1
        with np.errstate(all="ignore"):
            self._add(found, keys[1], truth, keys[0])

    def scores(self) -> Precisions:
        """The mean is NaN if no true box counts."""
        keys = self.classes or sorted(self._spellings)
        classes = [self._score(key, self._spellings[key]) for key in keys if key in self._spellings]
        if not self.classes:  # The benchmarks give 0 to a class that the truth lacks.
            for each in classes:
                each["ap"] = each["ap"] if each["boxes"] else math.nan
        aps = [each["ap"] for each in classes if not math.isnan(each["ap"])]
        has_truth = any(curve["boxes"] for each in classes for curve in each["curves"])
        return {
            "protocol": self.name,
            "criterion": self.criterion,
            "mean_ap": sum(aps) / len(aps) if has_truth else math.nan,
            "benchmark_ap": sum(aps) / len(keys) if self.classes else None,
            "frames": self._frames,
            "classes": classes,
            "other_classes": sorted(n for key, n in self._spellings.items() if key not in keys),
        }

    @property
    @abstractmethod
    def criterion(self) -> str:
        """What `ap` is, to finish the sentence "AP is ..."."""

    @abstractmethod
    def _add(self, found: Labels, found_keys: Array, truth: Labels, true_keys: Array) -> None: ...

    @abstractmethod
    def _score(self, key: str, name: str) -> ClassAp: ...


def iou_3d(a: Boxes, b: Boxes) -> Array:
    """[A, B]: the shared volume of each pair over their union."""
    sides = [Boxes(s.classes, s.scores, s.centers, s.sizes, s.headings) for s in (a, b)]
    both = Boxes.joined(sides)
    footprints, z, height = Footprints(both), both.centers[:, 2], both.sizes[:, 2]
    table = footprints.iou_table(np.arange(len(a)), len(a) + np.arange(len(b)))
    rows, columns = np.nonzero(table)
    i, j, area, from_above = rows, len(a) + columns, footprints.area, table[rows, columns]
    spans = np.minimum(height[i], height[j]), (height[i] + height[j]) / 2 - np.abs(z[i] - z[j])
    shared = from_above / (1 + from_above) * (area[i] + area[j]) * np.minimum(*spans).clip(0)
    union = area[i] * height[i] + area[j] * height[j] - shared
    table[rows, columns] = np.where(shared > 0, shared / union, 0)
    return table


def _hits(costs: Array, allowed: Array, order: Array) -> Array:
    """Which rows get a column, if in this order each takes its cheapest free one."""
    hits, is_free = np.zeros(len(costs), bool), np.ones(costs.shape[1], bool)
    for row in order[allowed[order].any(axis=1)]:
        if len(columns := np.flatnonzero(allowed[row] & is_free)):
            hits[row], is_free[columns[costs[row, columns].argmin()]] = True, False
    return hits


def _curve_at_40(name: str, boxes: int, precision: Array) -> Curve:
    """Each of the 41 precisions rises to the best at any higher recall. Recall 0 is not in AP."""
    best = np.maximum.accumulate(precision[::-1])[::-1]
    return Curve(name=name, ap=float(best[1:].mean()), boxes=boxes, precision=best.tolist())


@dataclass
class _Matched:
    """One class's found boxes, frame by frame, and how many true ones it has."""

    scores: list[Array] = field(default_factory=list)
    hits: list[Array] = field(default_factory=list)
    boxes: int = 0

    def add(self, scores: Array, hits: Array, boxes: int) -> None:
        self.scores.append(scores)
        self.hits.append(hits)
        self.boxes += boxes

    def ranked(self) -> tuple[Array, Array]:
        """The scores from the best down, and the hits so far. Of equal ones the last is first."""
        scores = np.concatenate(self.scores)
        order = np.argsort(scores, kind="stable")[::-1]
        return scores[order], np.concatenate(self.hits)[order].cumsum(axis=0)


class ByIou(Protocol):
    """From the best score down, each box takes the free true one that it overlaps most."""

    name = "iou"

    def __init__(self, iou: float = DEFAULT_IOU) -> None:
        super().__init__()
        if not 0 < iou <= 1:
            raise SpcliError(f"{option('iou', iou)} is not a share above 0 and up to 1")
        self._iou, self._matched = iou, defaultdict[str, _Matched](_Matched)

    @property
    def criterion(self) -> str:
        return f"at a 3-D IoU of at least {self._iou:g}"

    def _add(self, found: Labels, found_keys: Array, truth: Labels, true_keys: Array) -> None:
        for key in {*found_keys, *true_keys}:
            ours, true = found.boxes.take(found_keys == key), truth.boxes.take(true_keys == key)
            ious, order = iou_3d(ours, true), np.argsort(-ours.scores, kind="stable")
            hits = _hits(-ious, ious >= self._iou * (1 - _ROUNDING), order)
            self._matched[key].add(ours.scores, hits, len(true))

    def _score(self, key: str, name: str) -> ClassAp:
        boxes, (scores, hits) = self._matched[key].boxes, self._matched[key].ranked()
        # No threshold separates equal scores, so their order must not matter.
        ends = np.flatnonzero(np.diff(scores, append=-np.inf))
        precision = np.zeros(RECALLS + 1)
        np.maximum.at(precision, hits[ends] * RECALLS // max(boxes, 1), hits[ends] / (ends + 1))
        curve = _curve_at_40(f"IoU {self._iou:g}", boxes, precision)
        return ClassAp(name=name, ap=curve["ap"], boxes=boxes, found=len(scores), curves=[curve])


class NuScenes(Protocol):
    """The benchmark's AP, in which a hit goes by the distance of the centres from above."""

    name, criterion = "nuscenes", "the mean over centre distances of 0.5, 1, 2 and 4 m"
    classes: ClassVar[dict[str, int]] = {  # The range of each, in metres.
        **dict.fromkeys(("car", "truck", "bus", "trailer", "construction_vehicle"), 50),
        **dict.fromkeys(("pedestrian", "motorcycle", "bicycle"), 40),
        **dict.fromkeys(("traffic_cone", "barrier"), 30),
    }
    _DISTANCES = (0.5, 1, 2, 4)
    _LEAST_PRECISION, _LEAST_RECALL_PERCENT = 0.1, 10

    def __init__(self) -> None:
        super().__init__()
        self._matched = defaultdict[str, _Matched](_Matched)

    def _add(self, found: Labels, found_keys: Array, truth: Labels, true_keys: Array) -> None:
        for key in self.classes.keys() & {*found_keys, *true_keys}:
            ours, true = (
                boxes.take((keys == key) & (np.hypot(*boxes.centers.T[:2]) < self.classes[key]))
                for boxes, keys in ((found.boxes, found_keys), (truth.boxes, true_keys))
            )
            apart = np.hypot(*(ours.centers[:, None, k] - true.centers[:, k] for k in (0, 1)))
            order = np.argsort(ours.scores, kind="stable")[::-1]
            hits = [_hits(apart, apart < limit, order) for limit in self._DISTANCES]
            self._matched[key].add(ours.scores, np.stack(hits, axis=1), len(true))

    def _score(self, key: str, name: str) -> ClassAp:
        boxes, (scores, all_hits) = self._matched[key].boxes, self._matched[key].ranked()
        curves, recalls = [], np.linspace(0, 1, 101)
        for limit, hits in zip(self._DISTANCES, all_hits.T, strict=True):
            precision = np.zeros(len(recalls))
            if hits.any():
                precision = np.interp(
                    recalls, hits / boxes, hits / (np.arange(len(hits)) + 1), None, 0
                )
            above = (precision[self._LEAST_RECALL_PERCENT + 1 :] - self._LEAST_PRECISION).clip(0)
            ap = min(float(above.mean()) / (1 - self._LEAST_PRECISION), 1.0)
            curves.append(
                Curve(name=f"{limit:g} m", ap=ap, boxes=boxes, precision=precision.tolist())
            )
        ap = sum(curve["ap"] for curve in curves) / len(curves)
        return ClassAp(name=name, ap=ap, boxes=boxes, found=len(scores), curves=curves)


class _Difficulty(NamedTuple):
    name: str
    height: int  # In pixels. A true box must be taller, and a found one at least as tall.
    occlusion: int
    truncation: float


class _TrueBox(NamedTuple):
    counts: Array  # At each difficulty. A box that does not count still takes a found one.
    rows: Array  # The found boxes that overlap it enough, among those of all frames.
    ious: Array


class Kitti(Protocol):
    """The benchmark's 3-D AP at 40 recalls. Without rectangles, a box counts at each difficulty."""

    name = "kitti"
    criterion = "the moderate one, at a 3-D IoU over 0.7 for cars and 0.5 for the others"
    classes: ClassVar[dict[str, float]] = {"car": 0.7, "pedestrian": 0.5, "cyclist": 0.5}
    _NEIGHBOURS: ClassVar = {"car": "van", "pedestrian": "person_sitting"}
    _DIFFICULTIES = (
        _Difficulty("easy", 40, 0, 0.15),
        _Difficulty("moderate", 25, 1, 0.3),
        _Difficulty("hard", 25, 2, 0.5),
    )

    def __init__(self) -> None:
        super().__init__()
        self._found: list[tuple[Array, Array, Array]] = []  # Classes, scores and heights.
        self._rows, self._truth = 0, defaultdict[str, list[_TrueBox]](list)

    def _add(self, found: Labels, found_keys: Array, truth: Labels, true_keys: Array) -> None:
        true_heights, occlusion, truncation = (
            np.zeros((len(true_keys), 1)) if column is None else column[:, None]
            for column in (_heights(truth), truth.occlusion, truth.truncation)
        )
        limits = np.array([difficulty[1:] for difficulty in self._DIFFICULTIES]).T
        counts = (true_heights > limits[0]) & (occlusion <= limits[1]) & (truncation <= limits[2])
        for key, least in self.classes.items():
            rows = np.flatnonzero((true_keys == key) | (true_keys == self._NEIGHBOURS.get(key)))
            table = iou_3d(truth.boxes.take(rows), found.boxes) if len(rows) else np.zeros((0, 0))
            for row, ious in zip(rows, table, strict=True):
                near, levels = np.flatnonzero(ious > least), counts[row] & (true_keys[row] == key)
                self._truth[key].append(_TrueBox(levels, self._rows + near, ious[near]))
        self._found.append((found_keys, found.boxes.scores, np.abs(_heights(found))))
        self._rows += len(found_keys)

    def _score(self, key: str, name: str) -> ClassAp:
        keys, scores, heights = map(np.concatenate, zip(*self._found, strict=True))
        curves, is_class = [], keys == key
        for level, difficulty in enumerate(self._DIFFICULTIES):
            truth = [box._replace(counts=box.counts[level]) for box in self._truth[key]]
            boxes, is_small = sum(bool(box.counts) for box in truth), heights < difficulty.height
            is_valid = is_class & ~is_small
            hit_scores = _hit_scores(truth, scores, is_valid, is_small)
            precision = _precisions(truth, scores, is_valid, _thresholds(hit_scores, boxes))
            curves.append(_curve_at_40(difficulty.name, boxes, precision))
        moderate = curves[1]
        found = int((is_class & (heights >= self._DIFFICULTIES[1].height)).sum())
        return ClassAp(
            name=name, ap=moderate["ap"], boxes=moderate["boxes"], found=found, curves=curves
        )


def _heights(labels: Labels) -> Array:
    if labels.rectangles is None:
        return np.full(len(labels.boxes), np.inf)
    return np.asarray(labels.rectangles[:, 3] - labels.rectangles[:, 1])


def _hit_scores(
    truth: list[_TrueBox], scores: Array, is_valid: Array, is_small: Array
) -> Iterator[float]:
    """KITTI's first pass: each true box takes the best score. Small boxes of any class compete."""
    is_free = is_valid | is_small
    for box in truth:
        if len(rows := box.rows[is_free[box.rows]]):
            best = rows[scores[rows].argmax()]
            is_free[best] = False
            if box.counts and is_valid[best]:
                yield scores[best]


def _thresholds(hit_scores: Iterator[float], boxes: int) -> Array:
    """The score nearest to each step of recall. A hit serves one step, so few hits run out."""
    ranked, wanted, chosen = sorted(hit_scores, reverse=True), 0.0, []
    for hits, score in enumerate(ranked, 1):
        if hits == len(ranked) or (hits + 1) / boxes - wanted >= wanted - hits / boxes:
            chosen.append(score)
            wanted += 1 / RECALLS
    return np.array(chosen)


def _precisions(truth: list[_TrueBox], scores: Array, is_valid: Array, thresholds: Array) -> Array:
    """KITTI's second pass, at all thresholds at once: each true box takes the largest overlap."""
    is_free = is_valid[:, None] & (scores[:, None] >= thresholds)
    hits, steps = np.zeros(len(thresholds)), np.arange(len(thresholds))
    for box in truth:
        if len(box.rows):
            best = box.rows[(is_free[box.rows] * box.ious[:, None]).argmax(axis=0)]
            hits += is_free[best, steps] & box.counts
            is_free[best, steps] = False
    precision = hits / np.maximum(hits + is_free.sum(axis=0), 1)
    return np.pad(precision, (0, RECALLS + 1 - len(precision)))


def choose_protocol(name: str | None, iou: float | None) -> Protocol:
    """The benchmark of this name, or else AP at this IoU."""
    benchmarks = {"kitti": Kitti, "nuscenes": NuScenes}
    if name is None:
        return ByIou(DEFAULT_IOU if iou is None else iou)
    if name.lower() not in benchmarks:
        raise SpcliError(f"{option('protocol', name)} is not one of {listing(benchmarks)}")
    if iou is not None:
        raise SpcliError(
            f"{option('protocol', name)} has its own thresholds, so drop {option('iou')}"
        )
    return benchmarks[name.lower()]()
