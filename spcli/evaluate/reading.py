"""Reading a prediction and its truth side by side, in parts, so that memory stays bounded."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located
from spcli.evaluate import labels
from spcli.evaluate.classes import ClassMap, judge
from spcli.evaluate.labels import LABEL_FIELDS, NO_CLASS, LabelField
from spcli.evaluate.matching import RECORD, UnmatchedError, match_in_slabs, same_places
from spcli.evaluate.pairing import LIDARSEG_ENDING, is_label_file
from spcli.inputs.reader import POINTS_AT_ONCE, CloudReader
from spcli.io.clouds.raw import read_labels, scan_beside
from spcli.io.files import file_size

# Predicted codes for the points that do not count.
NOT_COUNTED = WITHHELD, NOT_CLASSIFIED = NO_CLASS + 1, NO_CLASS + 2

_CENTIMETRE_ROUNDING = 0.011
_SAME_POINTS = "Both need the same points."


@dataclass(frozen=True)
class Matched:
    """Points of a prediction, each with its partner in the truth."""

    xyz: Array | None  # As the prediction has them, if either file has positions.
    true: Array
    predicted: Array  # The model's code, or NO_CLASS, WITHHELD or NOT_CLASSIFIED.
    differing: int  # The points, but for ignored ones, whose two codes differ, whoever wrote them.


class _LabelledFile:
    def __init__(self, name: str, reader: CloudReader, other: str) -> None:
        self.name, self.has_positions = name, not is_label_file(name)
        self._rest: Iterator[PointCloud] = iter(())
        if self.has_positions:
            self._rest = reader.read_in_parts(reader.only_source(name), POINTS_AT_ONCE)
            self.first = next(self._rest)
        else:
            self.first = self._bare_labels(None if is_label_file(other) else reader)
        with located(name):
            self.fields = labels.label_fields(self.first)

    def _bare_labels(self, reader: CloudReader | None) -> PointCloud:
        """With a reader, the labels take the positions of their scan, if that lies beside them."""
        path = Path(self.name)
        with located(self.name):
            if self.name.lower().endswith(LIDARSEG_ENDING):
                columns = {"label": np.fromfile(path, np.uint8, file_size(path))}
                reader = None
            else:
                columns = read_labels(path)
        xyz = dict.fromkeys(AXIS_NAMES, np.zeros(len(columns["label"]), np.float32))
        if reader is not None and (scan := scan_beside(path)):
            cloud = reader.read_as_it_is(reader.only_source(str(scan)))
            xyz, self.has_positions = {axis: cloud[axis] for axis in AXIS_NAMES}, True
        with located(self.name):
            return PointCloud(xyz | columns, self.name)

    def field(self, stated: Sequence[str], kinds: Sequence[str]) -> LabelField:
        """The stated field, or else the first of these kinds that the file has."""
        found = [self.fields[kind] for kind in kinds if kind in self.fields]
        if found and not stated:
            return found[0]
        with located(self.name):
            return labels.named_field(self.first, [*stated, *LABEL_FIELDS][0], self.fields)

    def records(self, field: LabelField) -> Iterator[Array]:
        for cloud in chain([self.first], self._rest):
            for start in range(0, len(cloud), POINTS_AT_ONCE):  # Some formats come whole.
                is_long = len(cloud) > POINTS_AT_ONCE
                part = cloud.take(slice(start, start + POINTS_AT_ONCE)) if is_long else cloud
                records = np.empty(len(part), RECORD)
                for index, axis in enumerate(AXIS_NAMES):
                    records["xyz"][:, index] = part[axis]
                with located(self.name):
                    records["code"], records["origin"] = field.codes(part), field.origins(part)
                    records["withheld"] = part["withheld"] if part.field_name("withheld") else 0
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


class LabelledPair:
    """A prediction and its truth, by their file names.

    `stated` names one field for both files, or one for each. Without it, `classes` chooses.
    `ignored` are the true codes whose points are left out.
    """

    def __init__(
        self,
        predicted: str,
        truth: str,
        reader: CloudReader,
        stated: Sequence[str],
        classes: ClassMap,
        ignored: Collection[int],
    ) -> None:
        a, b = _LabelledFile(predicted, reader, truth), _LabelledFile(truth, reader, predicted)
        shared = [*(k for k in LABEL_FIELDS if k in a.fields and k in b.fields), *LABEL_FIELDS]
        in_a, in_b = classes.preferred(a.fields) or (shared, shared)
        self.predicted, self.true = a.field(stated[:1], in_a), b.field(stated[-1:], in_b)
        self.predicted_is_las = a.first.details.las is not None
        self.names, self._a, self._b = (predicted, truth), a, b
        self._allowed = classes.of_truth(self.true)
        self._meant = classes.of_prediction(self.predicted)
        self._ignored = list(ignored)

    def judge(self, true: int, predicted: int) -> tuple[int, int]:
        """The true and the predicted class that a point with these two codes counts as."""
        if true in self._ignored or predicted in NOT_COUNTED:
            return NO_CLASS, NO_CLASS
        return judge(self._allowed(true), self._meant(predicted))

    def parts(self) -> Iterator[Matched]:
        """The points of both files, paired up."""
        for predicted, true in self._paired():
            codes, origin = predicted["code"].copy(), predicted["origin"]
            differs, dropped = codes != true["code"], origin == labels.DROPPED
            codes[dropped] = NO_CLASS
            codes[
                (origin == labels.KEPT)
                | ((origin == labels.KEPT_OR_CLASSIFIED) & ~differs)
                | (dropped & ~differs & (true["origin"] == labels.DROPPED))  # Two outputs of `run`.
            ] = NOT_CLASSIFIED
            codes[true["withheld"] != 0] = WITHHELD
            differing = int((~np.isin(true["code"][differs], self._ignored)).sum())
            placed = predicted if self._a.has_positions else true
            xyz = placed["xyz"] if self._a.has_positions or self._b.has_positions else None
            yield Matched(xyz, true["code"], codes, differing)

    def _paired(self) -> Iterator[tuple[Array, Array]]:
        """Points pair up by their order while their positions agree, and from there by position."""
        a, b, parts = self._a, self._b, self._in_step()
        if not (a.has_positions and b.has_positions):
            yield from parts
            return
        tolerance = np.maximum(a.rounding(), b.rounding())
        for both in parts:
            if not same_places(*both, tolerance):
                try:
                    yield from match_in_slabs(chain([both], parts), tolerance, POINTS_AT_ONCE)
                except UnmatchedError as error:
                    message = f"{a.name} and {b.name}: {error.message}"
                    raise SpcliError(message, _SAME_POINTS) from None
                return
            yield both

    def _in_step(self) -> Iterator[tuple[Array, Array]]:
        """Every part but the last has POINTS_AT_ONCE records, so the two files keep in step."""
        a, b = self._a.records(self.predicted), self._b.records(self.true)
        nothing, done = np.empty(0, RECORD), 0
        while True:
            predicted, true = next(a, nothing), next(b, nothing)
            if len(predicted) != len(true):
                in_a = done + len(predicted) + sum(map(len, a))
                in_b = done + len(true) + sum(map(len, b))
                raise SpcliError(
                    f"{self._a.name} has {in_a:,} points, but {self._b.name} has {in_b:,}",
                    _SAME_POINTS,
                )
            if len(true) == 0:
                return
            yield predicted, true
            done += len(true)
