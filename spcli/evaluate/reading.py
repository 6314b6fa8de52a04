"""Reading the labels of two files side by side, in parts, so that memory stays bounded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from spcli.config.truth import LABEL_FIELDS, label_field_of
from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array, whole_numbers
from spcli.errors import SpcliError, located
from spcli.evaluate.classes import ClassMap
from spcli.evaluate.matching import RECORD, UnmatchedError, match_in_slabs, same_places
from spcli.io.clouds.formats import LABELS, LAS, detect_format
from spcli.io.clouds.labels import read_labels, scan_beside
from spcli.io.clouds.readers import locate, read_cloud, read_las_in_parts

POINTS_AT_ONCE = 500_000
_CENTIMETRE_ROUNDING = 0.011
_SAME_POINTS = "Both need the same points."


@dataclass(frozen=True)
class Matched:
    xyz: Array | None  # As the prediction has them, if either file has positions.
    predicted: Array
    true: Array


class _LabelledFile:
    def __init__(self, name: str, columns: str | None, other: str) -> None:
        self.name, self.has_positions = name, not _is_label_file(name)
        self._rest: Iterator[PointCloud] = iter(())
        with located(name):
            path = locate(name)
            is_las = detect_format(path, stated_raw=True) is LAS
        if is_las:
            self._rest = read_las_in_parts(name, POINTS_AT_ONCE, None)
            self.first = next(self._rest)
        elif self.has_positions:
            self.first = read_cloud(name, columns)
        else:
            self.first = self._bare_labels(path, None if _is_label_file(other) else columns or "")
        las = self.first.details.las
        self.points = int(las.header.fixed.point_count) if is_las and las else len(self.first)

    def _bare_labels(self, path: Path, columns: str | None) -> PointCloud:
        """Against a cloud, whose order may differ, they take their positions from their scan."""
        with located(self.name):
            labels = read_labels(path)
        xyz = dict.fromkeys(AXIS_NAMES, np.zeros(len(labels["label"]), np.float32))
        if columns is not None and (scan := scan_beside(path)):
            cloud = read_cloud(scan, columns or None)
            xyz, self.has_positions = {axis: cloud[axis] for axis in AXIS_NAMES}, True
        with located(self.name):
            return PointCloud(xyz | labels, self.name)

    def label_fields(self, preferred: Sequence[str]) -> list[str]:
        """A LAS file always has a classification, so one of only zeros gives way to others."""
        present = [name for name in preferred if self.first.field_name(name)]
        used = [n for n in present if n != "classification" or self.first[n].any()]
        return used or present

    def records(self, field: str) -> Iterator[Array]:
        for cloud in chain([self.first], self._rest):
            for start in range(0, len(cloud), POINTS_AT_ONCE):
                rows = slice(start, start + POINTS_AT_ONCE)
                records = np.empty(len(cloud["x"][rows]), RECORD)
                for index, axis in enumerate(AXIS_NAMES):
                    records["xyz"][:, index] = cloud[axis][rows]
                with located(self.name):
                    records["code"] = whole_numbers(cloud[field][rows], f"'{field}'")
                yield records

    def rounding(self) -> Array:
        """For each axis, how far storing may have moved a point."""
        cloud, finite = self.first, self.first.finite
        if not finite.any():
            return np.ones(3)
        columns = [cloud[axis][finite] for axis in AXIS_NAMES]
        spans = [float(column.max()) - float(column.min()) for column in columns]
        # A centimetre would be too lax for a small object, or for degrees.
        sizes = np.array([max(spans[:2]), max(spans[:2]), max(spans)])
        assumed = np.clip(sizes / 100, 1e-9, _CENTIMETRE_ROUNDING)
        of_type = [np.spacing(np.abs(column).max()) for column in columns]
        of_grid = np.abs(cloud.details.las.header.scales) if cloud.details.las else np.zeros(3)
        return np.asarray(np.max([assumed, of_type, of_grid], axis=0))


def _is_label_file(name: str) -> bool:
    return name.lower().endswith(LABELS.written)


class LabelledPair:
    """A prediction and its truth. `stated` names one field for both, or one for each."""

    def __init__(
        self,
        predicted: str,
        truth: str,
        stated: Sequence[str] = (),
        classes: ClassMap | None = None,
        columns: str | None = None,
    ) -> None:
        a, b = _LabelledFile(predicted, columns, truth), _LabelledFile(truth, columns, predicted)
        if a.points != b.points:
            raise SpcliError(
                f"{predicted} has {a.points:,} points, but {truth} has {b.points:,}", _SAME_POINTS
            )
        preferred = classes.fields(a.first) if classes else None
        in_a = a.label_fields(preferred[0] if preferred else LABEL_FIELDS)
        in_b = b.label_fields(preferred[1] if preferred else LABEL_FIELDS)
        shared = [] if preferred else [name for name in in_a if name in in_b]
        self._a, self._b = a, b
        self.fields = (
            _field(a, [*stated[:1], *shared, *in_a]),
            _field(b, [*stated[-1:], *shared, *in_b]),
        )

    def parts(self) -> Iterator[Matched]:
        """Points pair up by their order while their positions agree, and from there by position."""
        a, b = self._a, self._b
        parts = _in_step(a.records(self.fields[0]), b.records(self.fields[1]))
        if not (a.has_positions and b.has_positions):
            for own, other in parts:
                xyz = own["xyz"] if a.has_positions else other["xyz"] if b.has_positions else None
                yield Matched(xyz, own["code"], other["code"])
            return
        tolerance = np.maximum(a.rounding(), b.rounding())
        for own, other in parts:
            if not same_places(own, other, tolerance):
                yield from self._by_position(chain([(own, other)], parts), tolerance)
                return
            yield Matched(own["xyz"], own["code"], other["code"])

    def _by_position(
        self, parts: Iterator[tuple[Array, Array]], tolerance: Array
    ) -> Iterator[Matched]:
        try:
            for own, other in match_in_slabs(parts, tolerance, POINTS_AT_ONCE):
                yield Matched(own["xyz"], own["code"], other["code"])
        except UnmatchedError as error:
            message = f"{self._a.name} and {self._b.name}: {error.message}"
            raise SpcliError(message, _SAME_POINTS) from None


def _field(file: _LabelledFile, candidates: Sequence[str]) -> str:
    with located(file.name):
        return label_field_of(file.first, next(iter(candidates), None))


def _in_step(a: Iterator[Array], b: Iterator[Array]) -> Iterator[tuple[Array, Array]]:
    """Parts of equal length, from two streams of equal length."""
    other = np.empty(0, RECORD)
    for own in a:
        while len(other) < len(own):
            other = np.concatenate([other, next(b)]) if len(other) else next(b)
        yield own, other[: len(own)]
        other = other[len(own) :]
