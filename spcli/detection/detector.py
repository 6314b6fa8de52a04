"""Running a detector: its network, decoding, selecting boxes, and moving them back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spcli.config.boxes import AnchorHead, CenterHead, Group, Head, Selection
from spcli.config.config import Config
from spcli.config.extends import presets
from spcli.data import affine
from spcli.data.boxes import Boxes, Cutoffs, Detections, score_tolerance
from spcli.data.cloud import Adjustments, PointCloud
from spcli.data.elementary import atan2, exp, sigmoid
from spcli.data.tensor import Array, SparseTensor
from spcli.detection.overlap import Footprints, suppress
from spcli.engine.executor import Outcome
from spcli.errors import SpcliError, listing, option
from spcli.inputs.grid import Grid
from spcli.inputs.levelling import metres_per_unit
from spcli.model import CompiledModel

_LOGIT_SPREAD = 4  # Rounding moves a raw value up to this many times as far as a sigmoid of it.
_LARGEST = float(np.finfo(np.float32).max)
_MOST_RUNNERS_UP = 4  # For each kept box. Empty regions can tie by the thousand.
_WINNERS_AT_ONCE = 64
_MOST_TILT = 0.985  # The cosine of about ten degrees.
_OVERFLOW_HINT = "Check the weights and the scale of the features, and run in fp32."


@dataclass(frozen=True)
class Candidates:
    """The best scores, in order. Equal ones go by the cell's x, then its y, then the channel."""

    rows: Array  # In the tensor of scores.
    channels: Array
    scores: Array
    competes: Array  # False for an anchor's second class, which nearly ties with its best.


def _best(logits: Array, count: int) -> Array:
    """The indices of the largest values, and the lower index first among equal ones."""
    ranks = np.where(np.isnan(logits), np.inf, -logits)
    cut = np.partition(ranks, count - 1)[count - 1] if len(ranks) > count else np.inf
    near = np.flatnonzero(ranks <= cut)
    return near[np.argsort(ranks[near], kind="stable")[:count]]


class AnchorDecoder:
    """SECOND's coding: residuals to the anchors of each cell.

    A decoder handles one group of `classes`, whose boxes NMS compares with each other. It needs
    the tensor `scores` at every cell, and its `branches` only at the candidates' cells.
    """

    def __init__(self, head: AnchorHead, grid: Grid) -> None:
        self._head, self._range = head, np.reshape(grid.settings.range or (), (2, -1))[:, :2]
        self.classes, self.scores = head.classes, head.scores
        self.branches = [head.residuals, *([head.directions] if head.directions else [])]
        anchors = [anchor for anchor in head.anchors for _ in anchor.headings]
        self._headings = np.concatenate([anchor.headings for anchor in head.anchors])
        self._sizes = np.array([anchor.size for anchor in anchors])
        self._heights = np.array([anchor.bottom + anchor.size[2] / 2 for anchor in anchors])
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

    def decode(
        self, logits: SparseTensor, chosen: Candidates, values: Sequence[Array], near_tie: float
    ) -> tuple[Boxes, Array]:
        """The boxes, and how far each would turn if a near tie of directions fell the other way.

        `values` holds each branch's float64 row for each candidate.
        """
        count, rows = len(self._headings), np.arange(len(chosen.rows))
        anchor, label = np.divmod(chosen.channels, len(self.classes))
        residuals, *directions = (
            branch.reshape(-1, count, branch.shape[1] // count)[rows, anchor] for branch in values
        )
        length, width, height = self._sizes[anchor].T
        diagonal = np.sqrt(length * length + width * width)
        xy = self._positions(logits, chosen.rows, anchor) + residuals[:, :2] * diagonal[:, None]
        z = self._heights[anchor] + residuals[:, 2] * height
        headings, turns = self._headings[anchor] + residuals[:, 6], np.zeros(len(rows))
        if directions:
            headings, turns = self._directed(headings, directions[0], _LOGIT_SPREAD * near_tie)
        sizes = self._sizes[anchor] * exp(residuals[:, 3:6])
        names = np.array(self.classes, object)[label]
        return Boxes(names, chosen.scores, np.column_stack([xy, z]), sizes, headings), turns

    def _directed(self, headings: Array, logits: Array, near_tie: float) -> tuple[Array, Array]:
        """The headings, moved into their best bins, and the turns that `decode` returns."""
        head, period = self._head, math.tau / self._head.direction_bins
        periods = (headings - head.direction_offset) / period + head.direction_limit_offset
        headings = headings + (logits.argmax(axis=1) - np.floor(periods)) * period
        if head.direction_bins < 2:
            return headings, np.zeros(len(headings))
        past_wrap = (periods - np.rint(periods)) * period
        wraps = np.where(np.abs(past_wrap) <= near_tie, np.copysign(1, past_wrap), 0)
        ranked = np.argsort(-logits, axis=1, kind="stable")[:, :2]
        best, second = np.take_along_axis(logits, ranked, axis=1).T
        steps = np.where(best - second <= near_tie, ranked[:, 1] - ranked[:, 0], wraps)
        return headings, steps * period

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

    def decode(
        self, logits: SparseTensor, chosen: Candidates, values: Sequence[Array], near_tie: float
    ) -> tuple[Boxes, Array]:
        offsets, z, log_sizes, rotations, *velocities = values
        cell_size = np.multiply(logits.stride, self._grid.size[:2])
        xy = (logits.coords[chosen.rows, 1:] + offsets) * cell_size + self._grid.low[:2]
        names, centers = np.array(self.classes, object)[chosen.channels], np.column_stack([xy, z])
        headings = atan2(rotations[:, 1], rotations[:, 0])
        boxes = Boxes(names, chosen.scores, centers, exp(log_sizes), headings, *velocities)
        return boxes, np.zeros(len(boxes))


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
    grid = config.grid_for("the input")
    decoders: Sequence[AnchorDecoder | CenterDecoder]
    if isinstance(head, AnchorHead):
        decoders = [AnchorDecoder(head, grid)]
    else:
        decoders = [CenterDecoder(head, group, grid) for group in head.groups]
    scores = [decoder.scores for decoder in decoders]
    branches = [name for decoder in decoders for name in decoder.branches]
    outcome, deferred = model.run_deferring(tensor, scores, branches, measured)
    near_tie, groups = 2 * score_tolerance(model.precision), []
    for decoder in decoders:
        logits = outcome.tensors[decoder.scores]
        if np.isnan(logits.features).any():
            raise SpcliError(f"some scores of '{decoder.scores}' are not numbers", _OVERFLOW_HINT)
        chosen = decoder.choose(logits, near_tie)
        rows = deferred.rows_at(decoder.branches, logits.coords[chosen.rows])
        values = [rows[name].astype(np.float64) for name in decoder.branches]
        with np.errstate(all="ignore"):
            boxes, turns = decoder.decode(logits, chosen, values, near_tie)
            kept, near, lowest = _select(head, chosen, boxes, turns, near_tie)
        if model.network.stored is not None and not _fit_float32(boxes).all():
            raise SpcliError("some boxes overflow float32 or are not numbers", _OVERFLOW_HINT)
        groups.append((kept, Cutoffs(decoder.classes, lowest, head.nms_iou, head.max_boxes), near))
    winners, cutoffs, runners_up = zip(*groups, strict=True)
    found = Detections(Boxes.joined(winners), cutoffs, Boxes.joined(runners_up), model.precision)
    if config.dataset is not None and config.dataset.shift is not None:
        back = np.eye(4)
        back[:3, 3] = np.negative(config.dataset.shift)
        found = _moved(found, back)
    return DetectorOutcome(outcome.tensors, outcome.steps, found)


def _select(
    selection: Selection, chosen: Candidates, boxes: Boxes, turns: Array, near_tie: float
) -> tuple[Boxes, Boxes, float]:
    """The boxes that NMS keeps, the runners-up, and the lowest score that could enter NMS."""
    usable = _fit_float32(boxes)  # Seeded weights may well overflow, and then boxes are left out.
    if (limits := selection.center_range) is not None:
        usable &= ((boxes.centers >= limits[:3]) & (boxes.centers <= limits[3:])).all(axis=1)
    entered = np.flatnonzero(usable & chosen.competes)[: selection.nms_candidates]
    winners = entered[suppress(boxes.take(entered), selection.nms_iou, selection.max_boxes)]
    losers = boxes.take(_near_losers(boxes, usable, winners, selection.nms_iou, near_tie))
    turned = replace(boxes, headings=boxes.headings + turns).take(winners[turns[winners] != 0])
    if len(entered) == selection.nms_candidates:
        lowest = float(chosen.scores[entered[-1]])
    elif chosen.competes.sum() == selection.max_candidates:
        lowest = float(chosen.scores[chosen.competes][-1])
    else:
        lowest = selection.min_score
    return boxes.take(winners), Boxes.joined([losers, turned]), lowest


def _fit_float32(boxes: Boxes) -> Array:
    columns = [boxes.centers, boxes.sizes, boxes.headings]
    columns += [] if boxes.velocities is None else [boxes.velocities]
    return np.asarray((np.abs(np.column_stack(columns)) <= _LARGEST).all(axis=1))


def _near_losers(
    boxes: Boxes, usable: Array, winners: Array, nms_iou: float, near_tie: float
) -> Array:
    """For each kept box, the first candidates that it dropped with nearly its own score."""
    losers = np.setdiff1d(np.flatnonzero(usable), winners)
    footprints, found = Footprints(boxes), [np.zeros(0, np.intp)]
    for start in range(0, len(winners), _WINNERS_AT_ONCE):
        some = winners[start : start + _WINNERS_AT_ONCE]
        gaps = np.abs(boxes.scores[some, None] - boxes.scores[losers])
        beaten = footprints.iou_table(some, losers, gaps <= near_tie) > nms_iou
        found.append(losers[(beaten & (beaten.cumsum(axis=1) <= _MOST_RUNNERS_UP)).any(axis=0)])
    return np.unique(np.concatenate(found))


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
