"""Running a detector: its network, then decoding, then the selection of boxes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spcli.config.boxes import AnchorHead, Head, Selection, check_channels
from spcli.config.config import Config
from spcli.config.extends import presets
from spcli.data.boxes import Boxes, Cutoffs, Detections, score_tolerance
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor
from spcli.detection.decoders import Candidates, Decoder, decoders_of
from spcli.detection.overlap import Footprints, suppress
from spcli.engine.executor import Outcome
from spcli.errors import SpcliError, listing, located, warn
from spcli.model import CompiledModel

_LARGEST = float(np.finfo(np.float32).max)
_MOST_RUNNERS_UP = 4  # Of one box. Empty regions can tie by the thousand.
_WINNERS_AT_ONCE = 64

RowsAt = Callable[[Sequence[str], Array], Mapping[str, Array]]


@dataclass(frozen=True)
class DetectorOutcome(Outcome):
    detections: Detections  # In the model's frame.


def head_of(config: Config) -> Head:
    if config.boxes is None:
        detectors = [name for name in presets() if name.endswith("_detector")]
        raise SpcliError(
            f"{config.source} has no 'boxes' section, so it gives no boxes",
            f"These presets do: {listing(detectors)}.",
        )
    return config.boxes


def detect(model: CompiledModel, tensor: SparseTensor, measured: bool = False) -> DetectorOutcome:
    """Only the scores are computed at every cell."""
    config, head = model.config, head_of(model.config)
    if len(tensor) and tensor.coords[0, 0] != tensor.coords[-1, 0]:
        raise SpcliError("the tensor holds several samples, and boxes are for one")
    specs = model.prepare(tensor)[1].graph.specs
    with located(config.source):
        _check_maps(head, {name: specs[config.results[name]] for name in head.tensors})
    decoders = decoders_of(head, config.grid_for("the input"))
    scores = [decoder.scores for decoder in decoders]
    branches = [name for decoder in decoders for name in decoder.branches]
    outcome, later = model.run_deferring(tensor, scores, branches, measured)
    found = decode(head, decoders, outcome.tensors, later.rows_at, model.precision)
    return DetectorOutcome(outcome.tensors, outcome.steps, found)


def _check_maps(head: Head, specs: Mapping[str, TensorSpec]) -> None:
    check_channels(head, {name: spec.channels for name, spec in specs.items()})
    first = next(iter(specs.values()))
    for name, spec in specs.items():
        if spec.axes != 2 or spec.shape is None:
            raise SpcliError(f"boxes: '{name}' is not a map seen from above", "Drop z with bev.")
        if isinstance(head, AnchorHead) and spec.shape != first.shape:
            raise SpcliError(f"boxes: '{name}' is not on the grid of the scores")


def decode(
    head: Head,
    decoders: Sequence[Decoder],
    scores: Mapping[str, SparseTensor],
    rows_at: RowsAt,
    precision: Precision = Precision.FP32,
) -> Detections:
    """The boxes come group by group, and best first."""
    near_tie = 2 * score_tolerance(precision)
    kept, runners_up, cutoffs = [], [], []
    for decoder in decoders:
        logits = scores[decoder.scores]
        if np.isnan(logits.features).any():
            warn(f"some scores of '{decoder.scores}' are not numbers, and give no boxes")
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
        warn("some boxes are left out, because their values overflow float32 or are not numbers")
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
