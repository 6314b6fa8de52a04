"""Running a detector: its network, decoding, selecting boxes, and moving them back."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from spcli.config.boxes import AnchorHead, CenterHead, Group, Head, Selection
from spcli.config.config import Config
from spcli.config.extends import presets
from spcli.data import affine
from spcli.data.boxes import Boxes, Cutoffs, Detections, score_tolerance
from spcli.data.cloud import Adjustments, PointCloud
from spcli.data.elementary import atan2, exp, sigmoid
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor
from spcli.detection.overlap import Footprints, suppress
from spcli.engine.executor import Outcome
from spcli.errors import SpcliError, listing, option
from spcli.inputs.grid import Grid
from spcli.inputs.levelling import metres_per_unit
from spcli.model import CompiledModel

_LOGIT_SPREAD = 4  # Rounding moves a raw value up to this many times as far as a sigmoid of it.
_LARGEST = float(np.finfo(np.float32).max)
_MOST_RUNNERS_UP = 4  # Of one box. Empty regions can tie by the thousand.
_WINNERS_AT_ONCE = 64
_MOST_TILT = 0.985  # The cosine of about ten degrees.
_OVERFLOW_HINT = "Check the weights and the scale of the features, and run in fp32."

RowsAt = Callable[[Sequence[str], Array], Mapping[str, Array]]


@dataclass(frozen=True)
class Candidates:
    """The best scores, in order. Equal ones go by the cell's x, then its y, then the channel."""

    rows: Array  # In the tensor of scores.
    channels: Array
    scores: Array
    competes: Array  # False for an anchor's other classes, where they nearly tie with its best.


class Decoder(Protocol):
    """Decodes one group of classes, whose boxes NMS compares with each other."""

    classes: tuple[str, ...]
    scores: str  # The name of the tensor that is needed at every cell.
    branches: list[str]  # The tensors that are needed only at the candidates' cells.

    def choose(self, logits: SparseTensor, near_tie: float) -> Candidates: ...

    def decode(self, logits: SparseTensor, chosen: Candidates, values: Sequence[Array]) -> Boxes:
        """`values` holds each branch's float64 row for each candidate."""

    def near_turns(self, chosen: Candidates, values: Sequence[Array], near_tie: float) -> Array:
        """How far each box would turn if its direction fell the other way in a near tie, or 0."""


def decoders_of(head: Head, grid: Grid) -> list[Decoder]:
    """One decoder for an anchor head, or one for each group of a centre head."""
    if isinstance(head, AnchorHead):
        return [AnchorDecoder(head, grid)]
    return [CenterDecoder(head, group, grid) for group in head.groups]


def _best(logits: Array, count: int) -> Array:
    """The indices of the largest values, and the lower index first among equal ones."""
    ranks = np.where(np.isnan(logits), np.inf, -logits)
    cut = np.partition(ranks, count - 1)[count - 1] if len(ranks) > count else np.inf
    near = np.flatnonzero(ranks <= cut)
    return near[np.argsort(ranks[near], kind="stable")[:count]]


class AnchorDecoder:
    """SECOND's coding: residuals to the anchors of each cell."""

    def __init__(self, head: AnchorHead, grid: Grid) -> None:
        self._head, self._range = head, np.reshape(grid.settings.range or (), (2, -1))[:, :2]
        self.classes, self.scores = head.classes, head.scores
        self.branches = [head.residuals, *([head.directions] if head.directions else [])]
        anchors = [anchor for anchor in head.anchors for _ in anchor.headings]
        self._headings = np.concatenate([anchor.headings for anchor in head.anchors])
        self._sizes = np.array([anchor.size for anchor in anchors])
        self._heights = np.array([anchor.bottom + anchor.size[2] / 2 for anchor in anchors])
        self._period = math.tau / head.direction_bins
        self._centered = np.array([anchor.centered for anchor in anchors])

    def choose(self, logits: SparseTensor, near_tie: float) -> Candidates:
        """An anchor is one candidate, of the class that it scores best."""
        classes = len(self._head.classes)
        by_anchor = logits.features.reshape(-1, classes)
        anchors = _best(np.maximum.reduce(by_anchor.T.copy()), self._head.max_candidates)
        scores, labels = sigmoid(by_anchor[anchors]), by_anchor[anchors].argmax(axis=1)
        best = scores.max(axis=1, keepdims=True)
        rank, label = np.nonzero((best >= self._head.min_score) & (scores >= best - near_tie))
        rows, channels = np.divmod(anchors[rank] * classes + label, logits.channels)
        return Candidates(rows, channels, scores[rank, label], label == labels[rank])

    def decode(self, logits: SparseTensor, chosen: Candidates, values: Sequence[Array]) -> Boxes:
        head = self._head
        anchor, label = np.divmod(chosen.channels, len(head.classes))
        residuals = self._of_anchor(chosen, values[0])
        length, width, height = self._sizes[anchor].T
        diagonal = np.sqrt(length * length + width * width)
        xy = self._positions(logits, chosen.rows, anchor) + residuals[:, :2] * diagonal[:, None]
        z = self._heights[anchor] + residuals[:, 2] * height
        headings = self._headings[anchor] + residuals[:, 6]
        if head.directions:
            bins = self._of_anchor(chosen, values[1]).argmax(axis=1)
            headings = headings + (bins - np.floor(self._in_periods(headings))) * self._period
        sizes = self._sizes[anchor] * exp(residuals[:, 3:6])
        names = np.array(head.classes, object)[label]
        return Boxes(names, chosen.scores, np.column_stack([xy, z]), sizes, headings)

    def near_turns(self, chosen: Candidates, values: Sequence[Array], near_tie: float) -> Array:
        if len(values) < 2 or self._head.direction_bins < 2:
            return np.zeros(len(chosen.rows))
        anchor = chosen.channels // len(self.classes)
        periods = self._in_periods(
            self._headings[anchor] + self._of_anchor(chosen, values[0])[:, 6]
        )
        past_wrap = (periods - np.rint(periods)) * self._period
        turns = np.where(
            np.abs(past_wrap) <= _LOGIT_SPREAD * near_tie, np.copysign(1, past_wrap), 0
        )
        logits = self._of_anchor(chosen, values[1])
        ranked = np.argsort(-logits, axis=1, kind="stable")[:, :2]
        best, second = np.take_along_axis(logits, ranked, axis=1).T
        is_tied = best - second <= _LOGIT_SPREAD * near_tie
        return np.where(is_tied, ranked[:, 1] - ranked[:, 0], turns) * self._period

    def _of_anchor(self, chosen: Candidates, rows: Array) -> Array:
        """Of each candidate's row, the channels of its anchor."""
        count, anchor = len(self._headings), chosen.channels // len(self.classes)
        return np.asarray(
            rows.reshape(-1, count, rows.shape[1] // count)[np.arange(len(rows)), anchor]
        )

    def _in_periods(self, headings: Array) -> Array:
        head = self._head
        return (headings - head.direction_offset) / self._period + head.direction_limit_offset

    def _positions(self, logits: SparseTensor, rows: Array, anchor: Array) -> Array:
        (low, high), cells, shape = self._range, logits.coords[rows, 1:], np.array(logits.shape)
        end_to_end = cells / np.maximum(shape - 1, 1)
        share = np.where(self._centered[anchor, None], (cells + 0.5) / shape, end_to_end)
        return np.asarray(low + share * (high - low))


class CenterDecoder:
    """CenterPoint's coding: an offset from the cell, log sizes, and a cosine and a sine."""

    def __init__(self, head: CenterHead, group: Group, grid: Grid) -> None:
        self._head, self._grid = head, grid
        self.classes, self.scores = group.classes, group.heatmap
        self.branches = [f"{group.source}.{branch}" for branch in head.branches]

    def choose(self, logits: SparseTensor, near_tie: float) -> Candidates:
        """Every class of a cell is a candidate, and there is no search for local peaks."""
        flat = _best(logits.features.ravel(), self._head.max_candidates)
        scores = sigmoid(logits.features.ravel()[flat])
        flat, scores = (each[scores > self._head.min_score] for each in (flat, scores))
        rows, channels = np.divmod(flat, logits.channels)
        return Candidates(rows, channels, scores, np.ones(len(flat), bool))

    def decode(self, logits: SparseTensor, chosen: Candidates, values: Sequence[Array]) -> Boxes:
        offsets, z, log_sizes, rotations, *velocities = values
        cell_size = np.multiply(logits.stride, self._grid.size[:2])
        xy = (logits.coords[chosen.rows, 1:] + offsets) * cell_size + self._grid.low[:2]
        return Boxes(
            np.array(self.classes, object)[chosen.channels],
            chosen.scores,
            np.column_stack([xy, z]),
            exp(log_sizes),
            atan2(rotations[:, 1], rotations[:, 0]),
            *velocities,
        )

    def near_turns(self, chosen: Candidates, values: Sequence[Array], near_tie: float) -> Array:
        return np.zeros(len(chosen.rows))


@dataclass(frozen=True)
class DetectorOutcome(Outcome):
    """A run of a detector's network, with its boxes."""

    detections: Detections  # In metres, in the frame of the adjusted cloud.


def head_of(config: Config) -> Head:
    """The config's `boxes` section. A config without one is refused."""
    if config.boxes is None:
        detectors = [name for name in presets() if name.endswith("_detector")]
        raise SpcliError(
            f"{config.source} has no 'boxes' section, so it gives no boxes",
            f"These presets do: {listing(detectors)}.",
        )
    return config.boxes


def detect(model: CompiledModel, tensor: SparseTensor, measured: bool = False) -> DetectorOutcome:
    """Run a detector on one sample. With `measured`, each layer is timed.

    Only the scores are computed at every cell, and the other branches at the candidates' cells.
    """
    config, head = model.config, head_of(model.config)
    if len(tensor) and tensor.coords[0, 0] != tensor.coords[-1, 0]:
        raise SpcliError("the tensor holds several samples, and boxes are for one")
    decoders = decoders_of(head, config.grid_for("the input"))
    scores = [decoder.scores for decoder in decoders]
    branches = [name for decoder in decoders for name in decoder.branches]
    outcome, later = model.run_deferring(tensor, scores, branches, measured)
    found = decode(head, decoders, outcome.tensors, later.rows_at, model.precision)
    if config.dataset is not None and config.dataset.shift is not None:
        back = np.eye(4)
        back[:3, 3] = np.negative(config.dataset.shift)
        found = _moved(found, back)
    return DetectorOutcome(outcome.tensors, outcome.steps, found)


def decode(
    head: Head,
    decoders: Sequence[Decoder],
    scores: Mapping[str, SparseTensor],
    rows_at: RowsAt,
    precision: Precision = Precision.FP32,
) -> Detections:
    """The boxes, group by group and best first. `rows_at` gives branches' values at some cells."""
    near_tie = 2 * score_tolerance(precision)
    kept, runners_up, cutoffs = [], [], []
    for decoder in decoders:
        logits = scores[decoder.scores]
        if np.isnan(logits.features).any():
            raise SpcliError(f"some scores of '{decoder.scores}' are not numbers", _OVERFLOW_HINT)
        chosen = decoder.choose(logits, near_tie)
        rows = rows_at(decoder.branches, logits.coords[chosen.rows])
        values = [rows[name].astype(np.float64) for name in decoder.branches]
        with np.errstate(all="ignore"):
            boxes = decoder.decode(logits, chosen, values)
            turns = decoder.near_turns(chosen, values, near_tie)
        usable = _usable(boxes, head)
        entered = np.flatnonzero(usable & chosen.competes)[: head.nms_candidates]
        winners = entered[suppress(boxes.take(entered), head.nms_iou, head.max_boxes)]
        kept.append(boxes.take(winners))
        runners_up.append(boxes.take(_near_losers(boxes, usable, winners, head.nms_iou, near_tie)))
        turned = replace(boxes, headings=boxes.headings + turns)
        runners_up.append(turned.take(winners[turns[winners] != 0]))
        lowest = _lowest_score(head, chosen, entered)
        cutoffs.append(Cutoffs(decoder.classes, lowest, head.nms_iou, head.max_boxes))
    return Detections(Boxes.joined(kept), tuple(cutoffs), Boxes.joined(runners_up), precision)


def _usable(boxes: Boxes, selection: Selection) -> Array:
    columns = [boxes.centers, boxes.sizes, boxes.headings]
    columns += [] if boxes.velocities is None else [boxes.velocities]
    usable = np.asarray((np.abs(np.column_stack(columns)) <= _LARGEST).all(axis=1))
    if not usable.all():
        raise SpcliError("some boxes overflow float32 or are not numbers", _OVERFLOW_HINT)
    if (limits := selection.center_range) is not None:
        usable &= ((boxes.centers >= limits[:3]) & (boxes.centers <= limits[3:])).all(axis=1)
    return usable


def _near_losers(
    boxes: Boxes, usable: Array, winners: Array, nms_iou: float, near_tie: float
) -> Array:
    """For each kept box, the first candidates that it dropped with nearly its own score."""
    losers = np.setdiff1d(np.flatnonzero(usable), winners)
    with np.errstate(all="ignore"):
        footprints = Footprints(boxes)
    found = [np.zeros(0, np.intp)]
    for start in range(0, len(winners), _WINNERS_AT_ONCE):
        some = winners[start : start + _WINNERS_AT_ONCE]
        gaps = np.abs(boxes.scores[some, None] - boxes.scores[losers])
        beaten = footprints.iou_table(some, losers, gaps <= near_tie) > nms_iou
        found.append(losers[(beaten & (beaten.cumsum(axis=1) <= _MOST_RUNNERS_UP)).any(axis=0)])
    return np.unique(np.concatenate(found))


def _lowest_score(selection: Selection, chosen: Candidates, entered: Array) -> float:
    if len(entered) == selection.nms_candidates:
        return float(chosen.scores[entered[-1]])
    if chosen.competes.sum() == selection.max_candidates:
        return float(chosen.scores[chosen.competes][-1])
    return selection.min_score


def in_cloud_frame(found: Detections, cloud: PointCloud) -> Detections:
    """The boxes in the frame that the cloud had before it was adjusted, and with its stamp."""
    stamped = replace(found, stamp=cloud.details.stamp, frame_id=cloud.details.frame_id)
    return in_input_frame(stamped, cloud.details.adjustments, metres_per_unit(cloud))


def in_input_frame(found: Detections, adjustments: Adjustments, to_metres: Array) -> Detections:
    """Undo the 3x3 matrix `to_metres`, then the recentring, then the transform."""
    back = np.eye(4)
    if (to_metres == np.diag(to_metres.diagonal())).all():
        back[:3, :3] /= to_metres.diagonal()
    else:
        back[:3, :3] = to_metres
        back = affine.invert(back)
    if adjustments.recenter is not None:
        back[:3, 3] = adjustments.recenter
    if adjustments.transform is not None:
        transform = np.array(adjustments.transform)
        if affine.determinant(transform) == 0:
            raise SpcliError(
                f"{option('transform')} flattens the cloud, so boxes cannot return to its frame"
            )
        back = affine.compose(affine.invert(transform), back)
    if abs(back[2, 2]) < _MOST_TILT * affine.lengths(back[:3, 2]):
        raise SpcliError(
            "the input's z axis is over ten degrees from the model's, and boxes have no roll or "
            "pitch, so they cannot return to its frame",
            f"Write an upright cloud first, with `spcli convert` and {option('transform')}, and "
            "detect on that.",
        )
    return _moved(found, back)


def _moved(found: Detections, matrix: Array) -> Detections:
    runners_up = found.runners_up and found.runners_up.transformed(matrix)
    return replace(found, boxes=found.boxes.transformed(matrix), runners_up=runners_up)
