"""Upright boxes with classes and scores, as a detector gives them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from msgspec import Meta
from typing_extensions import NotRequired, Self, TypedDict

from spcli.data import affine
from spcli.data.elementary import atan2, sin_cos
from spcli.data.precision import Precision
from spcli.data.tensor import Array

_Pair = Annotated[list[float], Meta(min_length=2, max_length=2)]
_Triple = Annotated[list[float], Meta(min_length=3, max_length=3)]
# One box, as Python callers get it and as JSON holds it. `class` is a keyword, hence this form.
BoxRecord = TypedDict(
    "BoxRecord",
    {
        "class": str,
        "score": float,
        "center": _Triple,
        "size": _Triple,
        "heading": float,
        "velocity": NotRequired[_Pair | None],
    },
)

_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
EDGES = [(a, b) for a, b in itertools.combinations(range(8), 2) if a ^ b in (1, 2, 4)]


@dataclass(frozen=True)
class Boxes:
    """A row for each box. All numbers are float64."""

    classes: Array  # Names, as Python strings.
    scores: Array
    centers: Array  # [N, 3]: the middle, not the bottom.
    sizes: Array  # [N, 3]: along the heading, across it, and up.
    headings: Array  # In radians, from +x towards +y.
    velocities: Array | None = None  # [N, 2], along x and y.

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, rows: Array | slice) -> Self:
        columns = {name: values for name, values in vars(self).items() if values is not None}
        return replace(self, **{name: values[rows] for name, values in columns.items()})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = [name for name, values in vars(parts[0]).items() if values is not None]
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})

    @classmethod
    def from_records(cls, records: Sequence[BoxRecord]) -> Self:
        def numbers(key: str, *width: int) -> Array:
            values = [record.get(key) for record in records]
            return np.array(values, np.float64).reshape(len(records), *width)

        moving = bool(records) and all(record.get("velocity") for record in records)
        return cls(
            np.array([record["class"] for record in records], object),
            numbers("score"),
            numbers("center", 3),
            numbers("size", 3),
            numbers("heading"),
            numbers("velocity", 2) if moving else None,
        )

    def records(self) -> list[BoxRecord]:
        records = []
        for row in range(len(self)):
            record: BoxRecord = {
                "class": self.classes[row],
                "score": float(self.scores[row]),
                "center": self.centers[row].tolist(),
                "size": self.sizes[row].tolist(),
                "heading": float(self.headings[row]),
            }
            if self.velocities is not None:
                record["velocity"] = self.velocities[row].tolist()
            records.append(record)
        return records

    def axes(self) -> tuple[Array, Array, Array]:
        """Unit vectors [N, 3] along each box's length, width and height."""
        sin, cos = sin_cos(self.headings)
        zero = np.zeros(len(self))
        ahead, left, up = (cos, sin, zero), (-sin, cos, zero), (zero, zero, zero + 1)
        return np.stack(ahead, axis=1), np.stack(left, axis=1), np.stack(up, axis=1)

    def corners(self) -> Array:
        """[N, 8, 3]. Bits 2, 1 and 0 of a corner's index say front, left and top."""
        offsets = (
            _CORNERS[:, index, None] * (axis * self.sizes[:, index, None])[:, None]
            for index, axis in enumerate(self.axes())
        )
        return np.asarray(sum(offsets, self.centers[:, None]))

    def transformed(self, matrix: Array) -> Self:
        """The boxes moved by a 4x4 matrix. They have no roll or pitch, so only headings turn."""
        if (matrix[:3, :3] == np.eye(3)).all():
            return replace(self, centers=self.centers + matrix[:3, 3])
        ahead, left, up = (affine.turned(matrix, axis) for axis in self.axes())
        stretch = np.stack([affine.lengths(axis) for axis in (ahead, left, up)], axis=1)
        velocities = self.velocities
        if velocities is not None:
            velocities = affine.turned(matrix, np.pad(velocities, ((0, 0), (0, 1))))[:, :2]
        return replace(
            self,
            centers=affine.moved(matrix, self.centers),
            sizes=self.sizes * stretch,
            headings=atan2(ahead[:, 1], ahead[:, 0]),
            velocities=velocities,
        )


@dataclass(frozen=True)
class Cutoffs:
    """The limits under which the boxes of some classes competed with each other."""

    classes: tuple[str, ...]
    min_score: float  # The threshold, or the last candidate's score where there were too many.
    nms_iou: float
    max_boxes: int


@dataclass(frozen=True)
class Detections:
    """One frame's boxes, and the limits that let `compare` recognize near ties."""

    boxes: Boxes
    cutoffs: tuple[Cutoffs, ...] = ()
    runners_up: Boxes | None = None  # Candidates that lost to a kept box only by a near tie.
    precision: Precision = Precision.FP32
    stamp: int | None = None  # In nanoseconds.
    frame_id: str | None = None


def score_tolerance(precision: Precision) -> float:
    """How far rounding moves a score, through a network some thirty layers deep."""
    return max(1e-4, 16 * precision.unit)
