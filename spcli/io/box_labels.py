"""Boxes as data sets label them, a line for each: KITTI's format, and OpenPCDet's custom one."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spcli.data import affine
from spcli.data.boxes import Boxes, Detections
from spcli.data.elementary import atan2
from spcli.data.tensor import Array
from spcli.errors import SpcliError, located
from spcli.io.boxes import MAX_BYTES, holds_boxes, read_boxes
from spcli.io.files import atomic_write, read_head, read_small_text
from spcli.io.kitti import UPRIGHT, Camera, camera_for_labels

LABEL_SUFFIX = ".txt"

_KITTI_NUMBERS, _CUSTOM_NUMBERS = 14, 7  # On a line, apart from the class and the score.
_NUMBER = rb"[-+.0-9][-+.0-9eE]*"
_FIRST_LINE = re.compile(
    rb"\W*?([A-Za-z]\S*([ \t]+%b){14,15}|(%b[ \t]+){7}[A-Za-z]\S*([ \t]+%b)?)[ \t]*([\r\n]|\Z)"
    % ((_NUMBER,) * 3)
)


@dataclass(frozen=True)
class Labels:
    """One frame's boxes. If they have `rectangles`, they are in the camera's frame."""

    boxes: Boxes
    rectangles: Array | None = None  # [N, 4]: left, top, right and bottom in the image.
    truncation: Array | None = None
    occlusion: Array | None = None

    @property
    def is_kitti(self) -> bool:
        return self.rectangles is not None

    def in_lidar_frame(self, *files: Path) -> Boxes:
        """The boxes, moved if need be by the calibration beside one of the files."""
        if self.is_kitti and len(self.boxes):
            return camera_for_labels(*files).boxes_to_lidar(self.boxes)
        return self.boxes


def seen_by(camera: Camera, boxes: Boxes) -> Labels:
    """KITTI's labels for boxes in the lidar's frame."""
    boxes = camera.boxes_from_lidar(boxes)
    return Labels(boxes, camera.rectangles(boxes))


def holds_labels(path: Path) -> bool:
    """Whether `read_labels` would find boxes. A text file's first line decides."""
    if path.suffix.lower() != LABEL_SUFFIX or not path.is_file():
        return holds_boxes(path)
    head = read_head(path).replace(b"\0", b"")
    return not head.strip() or bool(_FIRST_LINE.match(head))


def read_labels(path: Path, as_truth: bool = False) -> Labels:
    """Read boxes in any format. True boxes need no scores. `DontCare` areas are left out."""
    if path.suffix.lower() != LABEL_SUFFIX:
        return Labels(read_boxes(path, as_truth).boxes)
    with located(path):
        lines = enumerate(map(str.split, read_small_text(path, MAX_BYTES).splitlines()), 1)
        rows = [(number, words) for number, words in lines if words]
        count = _CUSTOM_NUMBERS if rows and len(rows[0][1]) <= _KITTI_NUMBERS else _KITTI_NUMBERS
        parsed = [
            _parse_line(number, words, count, as_truth)
            for number, words in rows
            if words[0].lower() != "dontcare"
        ]
        names = np.array([name for name, _ in parsed], object)
        table = np.array([values for _, values in parsed]).reshape(-1, count + 1)
    if count == _CUSTOM_NUMBERS:
        return Labels(Boxes(names, table[:, -1], table[:, :3], table[:, 3:6], table[:, 6]))
    sizes = table[:, [9, 8, 7]]
    centers = affine.turned(UPRIGHT, table[:, 10:13]) + sizes * [0, 0, 0.5]
    boxes = Boxes(names, table[:, -1], centers, sizes, -table[:, 13] - math.pi / 2)
    return Labels(boxes, table[:, 3:7], table[:, 0], table[:, 1])


def read_in_lidar_frame(path: Path, scan: Path, as_truth: bool = False) -> Detections:
    """A scan's boxes in any format. KITTI's need a calibration beside either file."""
    if path.suffix.lower() != LABEL_SUFFIX:
        return read_boxes(path, as_truth)
    return Detections(read_labels(path, as_truth).in_lidar_frame(path, scan))


def _parse_line(
    number: int, words: list[str], count: int, as_truth: bool
) -> tuple[str, list[float]]:
    """The class, and `count` numbers followed by the score."""
    if len(words) - count not in (1, 2):
        raise SpcliError(
            f"line {number} has {len(words)} values",
            "Every line needs KITTI's 15, or OpenPCDet's 8: x y z dx dy dz heading class. "
            "A score may follow.",
        )
    name = words.pop(0 if count == _KITTI_NUMBERS else count)
    if len(words) == count and not as_truth:
        raise SpcliError(f"line {number} has no score", "Only true boxes may lack one.")
    try:
        values = [*map(float, words[:count]), 1 if as_truth else float(words[count])]
    except ValueError as error:
        raise SpcliError(f"line {number}: {error}") from None
    sizes = values[7:10] if count == _KITTI_NUMBERS else values[3:6]
    if not all(map(math.isfinite, values)) or min(sizes) < 0:
        raise SpcliError(f"line {number} has a negative size, or a value that is not finite")
    return name, values


def write_kitti_labels(path: Path, camera: Camera, boxes: Boxes) -> None:
    """Write boxes of the lidar's frame as the benchmark takes results."""
    boxes = camera.boxes_from_lidar(boxes)
    bottoms = affine.turned(UPRIGHT.T, boxes.centers - boxes.sizes * [0, 0, 0.5])
    rotation = -boxes.headings - math.pi / 2
    alpha = rotation - atan2(bottoms[:, 0], bottoms[:, 2])
    alpha, rotation = ((angle + math.pi) % math.tau - math.pi for angle in (alpha, rotation))
    columns = alpha, camera.rectangles(boxes), boxes.sizes[:, ::-1], bottoms, rotation
    with atomic_write(path) as file:
        for name, row, score in zip(
            boxes.classes, np.column_stack(columns), boxes.scores.tolist(), strict=True
        ):
            numbers = " ".join(f"{value:.6f}" for value in row)
            file.write(f"{'_'.join(name.split())} -1 -1 {numbers} {score!r}\n".encode())
