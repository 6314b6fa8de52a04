"""Boxes as JSON and as CSV."""

import csv
import io
import json
import math
import re
from pathlib import Path
from typing import Any

import msgspec

from spcli.data.boxes import Boxes, BoxRecord, Cutoffs, Detections
from spcli.data.precision import Precision
from spcli.errors import SpcliError, located, require_version
from spcli.io.files import atomic_write, read_head, read_small_text

FORMAT_VERSION = 1
SUFFIXES = (".json", ".csv")
MAX_BYTES = 64 << 20

_COLUMNS = ["class", "score", "x", "y", "z", "dx", "dy", "dz", "heading"]
_VELOCITY = ["vx", "vy"]
_FORMULA = re.compile(r"'*[=+\-@\t\r]")  # A spreadsheet would compute text that starts so.


class _Document(msgspec.Struct):
    boxes: list[BoxRecord]
    cutoffs: tuple[Cutoffs, ...] = ()
    runners_up: list[BoxRecord] | None = None
    precision: Precision = Precision.FP32
    stamp: int | None = None
    frame_id: str | None = None


def write_boxes(path: Path, found: Detections) -> None:
    """Write CSV if the suffix is `.csv`, and JSON otherwise."""
    text = _as_csv(found) if path.suffix.lower() == ".csv" else _as_json(found)
    with atomic_write(path) as file:
        file.write(text.encode())


def _frame(found: Detections) -> dict[str, Any]:
    stated = {"stamp": found.stamp, "frame_id": found.frame_id}
    return {key: value for key, value in stated.items() if value is not None}


def _as_json(found: Detections) -> str:
    """JSON with a line for each box."""

    def encoded(value: Any) -> str:
        if not (isinstance(value, list) and value):
            return json.dumps(value)
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"

    document = {
        "format_version": FORMAT_VERSION,
        **_frame(found),
        "boxes": found.boxes.records(),
        "precision": found.precision,
        "cutoffs": [vars(cutoffs) for cutoffs in found.cutoffs],
        "runners_up": found.runners_up.records() if found.runners_up else [],
    }
    lines = (f'  "{key}": {encoded(value)}' for key, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _as_csv(found: Detections) -> str:
    text, frame = io.StringIO(), _frame(found)
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_COLUMNS, *([] if found.boxes.velocities is None else _VELOCITY), *frame])
    for box in found.boxes.records():
        row = [box["class"], *_numbers(box), *frame.values()]
        writer.writerow(f"'{v}" if isinstance(v, str) and _FORMULA.match(v) else v for v in row)
    return text.getvalue()


def _numbers(box: BoxRecord) -> list[float]:
    velocity = box.get("velocity") or ()
    return [box["score"], *box["center"], *box["size"], box["heading"], *velocity]


def holds_boxes(path: Path) -> bool:
    """Whether a file holds boxes. A CSV file may hold a cloud instead, so its header decides."""
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        return False
    if path.suffix.lower() == ".json":
        return True
    header = read_head(path).replace(b"\0", b"").partition(b"\n")[0].decode("latin-1")
    return set(_COLUMNS) - {"score"} <= set(re.findall("[a-z]+", header))


def read_boxes(path: Path, as_truth: bool = False) -> Detections:
    """Read a `.csv` or a JSON file of boxes. Of true boxes, scores and velocities are not read."""
    with located(path):
        text = read_small_text(path, MAX_BYTES)
        content = _from_csv(text, as_truth) if path.suffix.lower() == ".csv" else _from_json(text)
        boxes = content.get("boxes") if isinstance(content, dict) else content
        for box in boxes if as_truth and isinstance(boxes, list) else ():
            if isinstance(box, dict):
                box.update(score=1, velocity=None)
        return parse_boxes(content)


def parse_boxes(content: object) -> Detections:
    """Boxes from a parsed JSON document, or from its list of boxes alone."""
    content = {"boxes": content} if isinstance(content, list) else content
    if isinstance(content, dict) and content.get("format_version") is not None:
        require_version(content["format_version"], FORMAT_VERSION)
    try:
        stated = msgspec.convert(content, _Document, strict=False)
    except msgspec.ValidationError as error:
        raise SpcliError(f"these are not boxes as spcli writes them: {error}") from None
    runners_up = None if stated.runners_up is None else _checked(stated.runners_up)
    frame = stated.stamp, stated.frame_id
    return Detections(_checked(stated.boxes), stated.cutoffs, runners_up, stated.precision, *frame)


def _checked(boxes: list[BoxRecord]) -> Boxes:
    for number, box in enumerate(boxes, 1):
        if not all(map(math.isfinite, _numbers(box))) or min(box["size"]) < 0:
            raise SpcliError(f"box {number} has a negative size, or a value that is not finite")
        if (box.get("velocity") is None) != (boxes[0].get("velocity") is None):
            raise SpcliError(f"box {number} and box 1 do not both have a velocity")
    return Boxes.from_records(boxes)


def _from_json(text: str) -> object:
    try:
        return json.loads(text)
    except RecursionError:
        raise SpcliError("the JSON nests too deeply to hold boxes") from None
    except ValueError as error:
        raise SpcliError(f"this is not valid JSON: {error}") from None


def _from_csv(text: str, as_truth: bool) -> object:
    lines = [line for line in text.splitlines(keepends=True) if line.strip()]
    delimiter = max(",;\t", key="".join(lines[:1]).count)
    try:
        header, *rows = csv.reader(lines or [""], delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise SpcliError(f"this is not valid CSV: {error}") from None
    header = [name.strip() for name in header]
    unread = {"score": "1", "vx": "0", "vy": "0"} if as_truth else {}
    if not set(needed := [name for name in _COLUMNS if name not in unread]) <= set(header):
        raise SpcliError(f"a table of boxes has the columns {', '.join(needed)}")
    boxes = []
    for number, row in enumerate(rows, 1):
        if len(row) != len(header):
            raise SpcliError(f"box {number} has {len(row)} values for {len(header)} columns")
        boxes.append(_from_row(dict(zip(header, row, strict=True)) | unread, number))
    return boxes


def _from_row(row: dict[str, str], number: int) -> dict[str, Any]:
    columns = _COLUMNS[1:] + (_VELOCITY if set(_VELOCITY) <= set(row) else [])
    try:
        score, *values = (float(row[column].replace(",", ".")) for column in columns)
    except ValueError as error:
        raise SpcliError(f"box {number}: {error}") from None
    name = row["class"].removeprefix("'") if _FORMULA.match(row["class"]) else row["class"]
    box = {"class": name, "score": score, "center": values[:3], "size": values[3:6]}
    return box | {"heading": values[6], "velocity": values[7:] or None}
