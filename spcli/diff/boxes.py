"""`compare` on two sets of boxes, or on two folders of them."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from spcli.data.boxes import Boxes, Cutoffs, Detections
from spcli.data.precision import Precision, coarsest
from spcli.detection.matching import RUNNER_UP, Matching, match
from spcli.diff.report import BoxCounts, DiffReport, Finding
from spcli.errors import SpcliError, listing, located
from spcli.io.boxes import holds_boxes, parse_boxes, read_boxes
from spcli.progress import progress

_MOST_LISTED = 8
_FEW_TIES = 2
_MOST_TIES = 0.8  # As a share of the boxes. With nearly equal scores, int8 has reached 0.72.
_MOST_SURPLUS = 0.25  # Ties go both ways, so the two sides keep about as many boxes.
_NO_CUTOFFS = (
    "Neither side states its cutoffs, so near ties are judged by the presets' score threshold of "
    "0.1 and their NMS threshold. JSON from spcli states its own."
)


def box_frames(side: object) -> dict[str, object]:
    """A side's frames of boxes by name, not yet read. There are none if it holds tensors.

    `side` may be a file, a folder, what `Model.detect` returns, or the content of a JSON file.
    """
    if not isinstance(side, str | os.PathLike):
        boxes = side.get("boxes") if isinstance(side, dict) else side
        are_boxes = isinstance(boxes, list) and all(
            isinstance(b, dict) and "score" in b for b in boxes
        )
        return {"boxes": side} if are_boxes else {}
    if not (root := Path(side)).is_dir():
        return {"boxes": root} if holds_boxes(root) else {}
    files = sorted(root.rglob("*.*"))
    if any(path.suffix.lower() in (".npz", ".npy", ".tensor", ".pt", ".pth") for path in files):
        return {}
    return {p.relative_to(root).with_suffix("").as_posix(): p for p in files if holds_boxes(p)}


def compare_boxes(a: dict[str, object], b: dict[str, object], precision: Precision) -> DiffReport:
    """Compare two `box_frames`, in the coarsest of `precision` and those that the files state."""
    if a.keys().isdisjoint(b):
        raise SpcliError("no file of boxes has the same name on both sides")
    report = DiffReport(compared=len(a | b), details={"boxes": []})
    with progress("frames", len(a | b)) as advance:
        for name in a | b:
            if name in a and name in b:
                _compare_frame(name, _read(a[name]), _read(b[name]), precision, report)
            else:
                lacking = "B" if name in a else "A"
                report.tensors.append(Finding(name, remarks=[f"{lacking} lacks this frame."]))
            advance()
    if report.agrees:
        _judge_all_frames(report)
    report.notes = list(dict.fromkeys(report.notes))
    return report


def _judge_all_frames(report: DiffReport) -> None:
    """One near tie in each frame may still add up to nearly all the boxes."""
    frames = report.details["boxes"]
    agreeing, ties = sum(f["agreeing"] for f in frames), sum(f["near_ties"] for f in frames)
    if ties > max(2 * _FEW_TIES, _MOST_TIES * (ties + 2 * agreeing)):
        tied = (f for f, n in zip(report.tensors, frames, strict=True) if n["near_ties"])
        first = next(tied)
        first.verdict = "mismatch"
        first.remarks = [f"In all frames, {ties:,} boxes are near ties and {agreeing:,} agree."]
    elif not ties and not agreeing:
        report.notes.append("Neither side has any box, so the verdict says little.")


def _read(frame: object) -> Detections:
    return read_boxes(frame) if isinstance(frame, Path) else parse_boxes(frame)


def _compare_frame(
    name: str, a: Detections, b: Detections, precision: Precision, report: DiffReport
) -> None:
    stated = a.cutoffs or b.cutoffs or _presets_cutoffs(a.boxes, b.boxes)
    precision = coarsest(a.precision, b.precision, precision)
    with located(name):
        first, second = (replace(side, cutoffs=side.cutoffs or stated) for side in (a, b))
        found = match(first, second, precision)
    sides = a.boxes, b.boxes
    counts = BoxCounts(
        name=name,
        agreeing=len(found.agreeing),
        near_ties=sum(map(len, found.ties)),
        changed=len(found.changed),
        only_a=len(found.unexplained[0]),
        only_b=len(found.unexplained[1]),
    )
    finding = Finding(name, "mismatch", len(a.boxes), len(b.boxes))
    finding.only_a, finding.only_b = counts["only_a"], counts["only_b"]
    finding.error_over_bound, finding.bounded = found.worst_ratio, True
    differing = counts["changed"] + counts["only_a"] + counts["only_b"]
    finding.remarks = _shortened(_differences(found, sides), differing)
    finding.remarks += islice(_differences_of_sets(found, sides, precision), _MOST_LISTED)
    if not finding.remarks:
        finding.verdict = "rounding" if counts["near_ties"] or found.worst_ratio else "identical"
    elif not (a.cutoffs or b.cutoffs):
        report.notes.append(_NO_CUTOFFS)
    report.tensors.append(finding)
    report.details["boxes"].append(counts)
    prefix = "" if name == "boxes" else f"{name}: "
    ties = _shortened(_ties(found, sides), counts["near_ties"])
    report.notes += [prefix + line for line in ties]


def _presets_cutoffs(a: Boxes, b: Boxes) -> tuple[Cutoffs]:
    """The nuScenes presets' cutoffs for boxes with a velocity, and else the KITTI preset's."""
    classes = tuple(np.unique(np.concatenate([a.classes, b.classes])))
    is_kitti = a.velocities is None and b.velocities is None
    return (Cutoffs(classes, 0.1, 0.01 if is_kitti else 0.2, 500),)


def _described(boxes: Boxes, row: int) -> str:
    x, y, _ = boxes.centers[row]
    return f"{boxes.classes[row]} {boxes.scores[row]:.5f} at ({x:.2f}, {y:.2f})"


def _ties(found: Matching, sides: tuple[Boxes, Boxes]) -> Iterator[str]:
    for letter, boxes, ties in zip("AB", sides, found.ties, strict=True):
        for row, reason in sorted(ties.items()):
            yield f"Near tie: only {letter} has {_described(boxes, row)}, and {reason}."


def _differences(found: Matching, sides: tuple[Boxes, Boxes]) -> Iterator[str]:
    for change in found.changed:
        (a,) = sides[0].take(np.array([change.a])).records()
        (b,) = sides[1].take(np.array([change.b])).records()
        values = (f"{k} {_value(a.get(k))} against {_value(b.get(k))}" for k in change.fields)
        yield f"A's {_described(sides[0], change.a)} differs in B: {listing(values)}."
    for letter, boxes, rows in zip("AB", sides, found.unexplained, strict=True):
        yield from (f"Only {letter} has {_described(boxes, row)}." for row in rows)


def _differences_of_sets(
    found: Matching, sides: tuple[Boxes, Boxes], precision: Precision
) -> Iterator[str]:
    """Rounding may explain each box alone, but never most of a set."""
    for name, fields in found.shifted.items():
        yield f"Most {name} boxes are off in {listing(fields)}, by more than rounding usually is."
    for letter, boxes, other, ties in zip("AB", sides, sides[::-1], found.ties, strict=True):
        surplus = min(len(ties), len(boxes) - len(other))
        if surplus > max(_FEW_TIES if len(other) else 1, _MOST_SURPLUS * len(boxes)):
            yield f"{letter} has {len(boxes):,} boxes against {len(other):,}: too many for ties."
        elif len(boxes) == len(ties) > _FEW_TIES:
            yield f"None of {letter}'s {len(boxes):,} boxes has a match."
        else:
            # In fp32, a runner-up is so near a box that it proves a tie.
            proof = RUNNER_UP if precision is Precision.FP32 else None
            unproven = [row for row, reason in ties.items() if reason != proof]
            totals = Counter(boxes.classes)
            for name, count in Counter(boxes.classes[unproven]).items():
                if count > max(2 * _FEW_TIES, _MOST_TIES * totals[name]):
                    yield f"{count:,} of {letter}'s {totals[name]:,} {name} boxes have no match."


def _value(value: object) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_value, value))})"
    return f"{value:.7g}" if isinstance(value, float) else str(value or "none")


def _shortened(lines: Iterator[str], count: int) -> list[str]:
    more = [f"There are {count - _MOST_LISTED:,} more like these."] if count > _MOST_LISTED else []
    return [*islice(lines, _MOST_LISTED), *more]
