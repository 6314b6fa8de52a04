"""Two sets of boxes, or two folders of them, against each other."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data.boxes import Boxes, Cutoffs, Detections, score_tolerance
from spcli.data.precision import Precision, coarsest
from spcli.detection.matching import Matching, match
from spcli.diff.findings import Comparison, Finding
from spcli.errors import SpcliError, listing, located
from spcli.io import boxes as box_files

_MOST_LISTED = 8
_NO_CUTOFFS = (
    "Neither side states its cutoffs, so near ties are judged by the presets' score threshold of "
    "0.1 and their NMS threshold. JSON from spcli states its own."
)


def holds_boxes(side: object) -> bool:
    """`side` is a path, or what `Model.detect` returns, or the content of its JSON."""
    if isinstance(side, str | os.PathLike):
        return box_files.holds_boxes(Path(side)) or bool(_files_in(Path(side)))
    records = side.get("boxes") if isinstance(side, dict) else side
    return isinstance(records, list) and all(isinstance(r, dict) and "score" in r for r in records)


def _files_in(folder: Path) -> dict[str, Path]:
    """By their names without the extension. A folder that also holds results is one of results."""
    files = sorted(folder.rglob("*.*")) if folder.is_dir() else []
    if any(path.suffix.lower() in (".npz", ".npy", ".tensor", ".pt", ".pth") for path in files):
        return {}
    found = filter(box_files.holds_boxes, files)
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in found}


def compare_boxes(first: Any, second: Any, precision: Precision) -> Comparison:
    """`precision` is that of a side which does not state its own."""
    if not (holds_boxes(first) and holds_boxes(second)):
        letter, side = ("B", second) if holds_boxes(first) else ("A", first)
        name = side if isinstance(side, str | os.PathLike) else letter
        with located(name):
            if isinstance(side, str | os.PathLike):
                Path(side).stat()
            raise SpcliError("it holds no boxes, and the other side does")
    a, b = _frames(first), _frames(second)
    if a.keys().isdisjoint(b):
        raise SpcliError("no file of boxes has the same name on both sides")
    comparison = Comparison(details={"boxes": []})
    for name in a | b:
        if name in a and name in b:
            _compare_frame(name, _read(a[name]), _read(b[name]), precision, comparison)
        else:
            lacking = "B" if name in a else "A"
            comparison.findings.append(Finding(name, remarks=[f"{lacking} lacks this frame."]))
    comparison.notes = list(dict.fromkeys(comparison.notes))
    return comparison


def _frames(side: Any) -> dict[str, Any]:
    if not isinstance(side, str | os.PathLike):
        return {"boxes": side}
    return dict(_files_in(Path(side))) or {"boxes": Path(side)}


def _read(frame: Any) -> Detections:
    is_file = isinstance(frame, Path)
    return box_files.read_boxes(frame) if is_file else box_files.parse_boxes(frame)


def _compare_frame(
    name: str, a: Detections, b: Detections, precision: Precision, comparison: Comparison
) -> None:
    stated = a.cutoffs or b.cutoffs or _presets_cutoffs(a.boxes, b.boxes)
    tolerance = score_tolerance(coarsest(a.precision, b.precision, precision))
    with located(name):
        first, second = (replace(side, cutoffs=side.cutoffs or stated) for side in (a, b))
        found = match(first, second, tolerance)
    sides = a.boxes, b.boxes
    ties, differences = _ties(found, sides), _differences(found, sides)
    finding = Finding(name, "mismatch", len(a.boxes), len(b.boxes))
    finding.error_over_bound, finding.bounded = found.worst_ratio, True
    if differences:
        finding.remarks = _shortened(differences)
        finding.only_a, finding.only_b = map(len, found.unexplained)
        comparison.notes += [] if a.cutoffs or b.cutoffs else [_NO_CUTOFFS]
    else:
        finding.verdict = "rounding" if ties or found.worst_ratio else "identical"
    comparison.findings.append(finding)
    prefix = "" if name == "boxes" else f"{name}: "
    comparison.notes += [prefix + line for line in _shortened(ties)]
    counts = {"name": name, "agreeing": len(found.agreeing), "near_ties": len(ties)}
    counts |= {"changed": len(found.changed)}
    counts |= {"only_a": len(found.unexplained[0]), "only_b": len(found.unexplained[1])}
    comparison.details["boxes"].append(counts)


def _presets_cutoffs(a: Boxes, b: Boxes) -> tuple[Cutoffs]:
    """Those of nuScenes for boxes with a velocity, and else those of KITTI."""
    classes = tuple(np.unique(np.concatenate([a.classes, b.classes])))
    is_kitti = a.velocities is None and b.velocities is None
    return (Cutoffs(classes, 0.1, 0.01 if is_kitti else 0.2, 500),)


def _described(boxes: Boxes, row: int) -> str:
    x, y, _ = boxes.centers[row]
    return f"{boxes.classes[row]} {boxes.scores[row]:.5f} at ({x:.2f}, {y:.2f})"


def _ties(found: Matching, sides: tuple[Boxes, Boxes]) -> list[str]:
    return [
        f"Near tie: only {letter} has {_described(boxes, row)}, and {reason}."
        for letter, boxes, ties in zip("AB", sides, found.ties, strict=True)
        for row, reason in sorted(ties.items())
    ]


def _differences(found: Matching, sides: tuple[Boxes, Boxes]) -> list[str]:
    lines = []
    for change in found.changed:
        a, b = (
            x.take(np.array([row])).records()[0]
            for x, row in zip(sides, (change.a, change.b), strict=True)
        )
        values = (
            f"{key} {_value(a.get(key))} against {_value(b.get(key))}" for key in change.fields
        )
        lines.append(f"A's {_described(sides[0], change.a)} differs in B: {listing(values)}.")
    for letter, boxes, rows in zip("AB", sides, found.unexplained, strict=True):
        lines += [f"Only {letter} has {_described(boxes, row)}." for row in rows]
    return lines


def _value(value: object) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_value, value))})"
    return f"{value:.7g}" if isinstance(value, float) else str(value or "none")


def _shortened(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LISTED
    return lines if more <= 0 else [*lines[:_MOST_LISTED], f"There are {more:,} more like these."]
