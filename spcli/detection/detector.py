"""Running a detector: its network, decoding, selecting boxes, and moving them back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spcli.config.boxes import Head, Selection
from spcli.config.config import Config
from spcli.config.extends import presets
from spcli.data import affine
from spcli.data.boxes import Boxes, Cutoffs, Detections, score_tolerance
from spcli.data.cloud import Adjustments, PointCloud
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor
from spcli.detection.decoders import Candidates, Decoder, decoders_of
from spcli.detection.overlap import Footprints, suppress
from spcli.engine.executor import Outcome
from spcli.errors import SpcliError, listing, option
from spcli.inputs.levelling import metres_per_unit
from spcli.model import CompiledModel

_LARGEST = float(np.finfo(np.float32).max)
_MOST_RUNNERS_UP = 4  # Of one box. Empty regions can tie by the thousand.
_WINNERS_AT_ONCE = 64
_MOST_TILT = 0.985  # The cosine of about ten degrees.
_OVERFLOW_HINT = "Check the weights and the scale of the features, and run in fp32."

RowsAt = Callable[[Sequence[str], Array], Mapping[str, Array]]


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
