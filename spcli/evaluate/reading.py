"""Reading a prediction and its truth side by side, in parts, so that memory stays bounded."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from spcli.data.asprs import GROUND
from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located, option, warn
from spcli.evaluate import labels
from spcli.evaluate.classes import ClassMap
from spcli.evaluate.confusion import judge
from spcli.evaluate.labels import ASPRS, LABEL_FIELDS, NO_CLASS, LabelField
from spcli.evaluate.pairing import LIDARSEG_ENDING, RECORD, SAME_POINTS, is_label_file, pair_points
from spcli.evaluate.terrain import Terrains
from spcli.inputs.features import plain_column
from spcli.inputs.levelling import in_metres, levelling_of
from spcli.inputs.reader import POINTS_AT_ONCE, CloudReader
from spcli.io.clouds.raw import read_labels, scan_beside
from spcli.io.clouds.records import regrouped
from spcli.io.files import file_size

# Predicted codes for the points that do not count.
NOT_COUNTED = WITHHELD, NOT_CLASSIFIED = NO_CLASS + 1, NO_CLASS + 2

_CENTIMETRE_ROUNDING = 0.011
MANY_POINTS = 1000  # A real model is hardly ever right on all of them.


@dataclass(frozen=True)
class Rules:
    """How files are read and scored."""

    classes: ClassMap
    label_fields: Sequence[str]  # One for both sides, or one for each. Else `classes` chooses.
    ignored: Collection[int]  # Codes of the truth whose points are left out.
    reader: CloudReader


class _LabelledFile:
    def __init__(self, name: str, reader: CloudReader, partner: str) -> None:
        """A `.label` takes the positions of its scan, if its partner is a cloud."""
        self.name, self.has_positions = name, not is_label_file(name)
        self._rest: Iterator[PointCloud] = iter(())
        if self.has_positions:
            self._rest = reader.read_in_parts(reader.only_source(name), POINTS_AT_ONCE)
            self.first = next(self._rest)
        else:
            path, is_bytes = Path(name), name.lower().endswith(LIDARSEG_ENDING)
            with located(name):
                if is_bytes:
                    columns = {"label": np.fromfile(path, np.uint8, file_size(path))}
                else:
                    columns = read_labels(path)
            xyz = np.zeros((len(columns["label"]), 3), np.float32)
            if not (is_bytes or is_label_file(partner)) and (scan := scan_beside(path)):
                xyz = reader.read_as_it_is(reader.only_source(str(scan))).xyz
                self.has_positions = True
            with located(name):
                self.first = PointCloud(dict(zip(AXIS_NAMES, xyz.T, strict=True)) | columns, name)
        with located(name):
            self.fields = labels.label_fields(self.first)
        self.spare_sums = Counter[str]()  # Of each of SPARE_FIELDS, in the records read so far.

    def field(self, stated: Sequence[str], kinds: Sequence[str]) -> LabelField:
        """The stated field, or else the first of these kinds that the file has."""
        found = [self.fields[kind] for kind in kinds if kind in self.fields]
        if found and not stated:
            return found[0]
        with located(self.name):
            named = labels.named_field(self.first, stated[0] if stated else LABEL_FIELDS[0])
        return next((field for field in self.fields.values() if field.name == named.name), named)

    def records(self, field: LabelField) -> Iterator[Array]:
        """Every part but the last has POINTS_AT_ONCE records, so two files keep in step."""
        blocks = (
            {"records": self._records(cloud.take(slice(start, start + POINTS_AT_ONCE)), field)}
            for cloud in chain([self.first], self._rest)
            for start in range(0, max(len(cloud), 1), POINTS_AT_ONCE)  # Some formats come whole.
        )
        parts = regrouped(lambda: blocks, POINTS_AT_ONCE, has_fixed_types=True)
        return (part["records"] for part in parts if len(part["records"]))

    def _records(self, part: PointCloud, field: LabelField) -> Array:
        records = np.empty(len(part), RECORD)
        for index, axis in enumerate(AXIS_NAMES):
            records["xyz"][:, index] = part[axis]
        with located(self.name):
            records["code"], records["origin"] = field.codes(part), field.origins(part)
            records["withheld"] = part["withheld"] if part.field_like("withheld") else 0
        for name in labels.SPARE_FIELDS:
            if (column := plain_column(part, name)) is not None:
                self.spare_sums[name] += int(np.nan_to_num(column).sum(dtype=np.int64))
        return records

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
    """A prediction and its truth, by their file names. `parts` can be read once."""

    def __init__(self, predicted: str, truth: str, rules: Rules) -> None:
        self._a = a = _LabelledFile(predicted, rules.reader, truth)
        self._b = b = _LabelledFile(truth, rules.reader, predicted)
        stated, record = rules.label_fields, a.first.details.labelling
        if record is not None and not record.field and not stated:
            raise self._only_copied("`run --channels` wrote it, so any classes in it are copies")
        shared = [*(k for k in LABEL_FIELDS if k in a.fields and k in b.fields), *LABEL_FIELDS]
        in_a, in_b = rules.classes.preferred(a.fields) or (shared, shared)
        self.predicted, self.true = a.field(stated[:1], in_a), b.field(stated[-1:], in_b)
        self.names, self._rules = (predicted, truth), rules
        # As for `run`, the codes have their ASPRS meaning in LAS and in what was converted from it.
        is_survey = a.first.details.las is not None or bool(a.first.field_like("withheld"))
        self.may_hold_copies = is_survey and self.predicted.kind == ASPRS and not self.predicted.run
        self.differing = 0  # The points, but for ignored ones, with two codes, whoever wrote them.
        self._allowed = rules.classes.of_truth(self.true)
        self._meant = rules.classes.of_prediction(self.predicted)

    def judge(self, true: int, predicted: int) -> tuple[int, int]:
        """The true and the predicted class that a point with these two codes counts as."""
        if true in self._rules.ignored or predicted in NOT_COUNTED:
            return NO_CLASS, NO_CLASS
        return judge(self._allowed(true), self._meant(predicted))

    def parts(
        self, terrains: Terrains | None = None
    ) -> Iterator[tuple[Array, Array, Array | None]]:
        """The points' true codes, their predicted codes, and their positions if a file has any.

        A predicted code is the model's, or NO_CLASS, WITHHELD or NOT_CLASSIFIED. `terrains`
        gets the ground of both files as it stands there, whoever classified it.
        """
        a, b, parts = self._a, self._b, self._in_step()
        if a.has_positions and b.has_positions:
            tolerance = np.maximum(a.rounding(), b.rounding())
            parts = pair_points(parts, tolerance, POINTS_AT_ONCE, " and ".join(self.names))
        for predicted, true in parts:
            codes, origin = predicted["code"].copy(), predicted["origin"]
            differs, dropped = codes != true["code"], origin == labels.DROPPED
            self.differing += int((~np.isin(true["code"][differs], [*self._rules.ignored])).sum())
            codes[dropped] = NO_CLASS
            codes[
                (origin == labels.KEPT)
                | ((origin == labels.KEPT_OR_CLASSIFIED) & ~differs)
                | (dropped & ~differs & (true["origin"] == labels.DROPPED))  # Two outputs of `run`.
            ] = NOT_CLASSIFIED
            codes[true["withheld"] != 0] = WITHHELD
            xyz = predicted["xyz"] if a.has_positions else true["xyz"] if b.has_positions else None
            if terrains and xyz is not None:
                is_wanted = ~np.isin(true["code"], [*self._rules.ignored])
                is_ground = ((side["code"] == GROUND) & is_wanted for side in (true, predicted))
                terrains.add(self._in_metres(xyz), *is_ground)
            yield true["code"], codes, xyz

    def _in_metres(self, xyz: Array) -> Array:
        """Positions in the units of the file that states them. Degrees become NaN."""
        cloud = self._b.first if self._b.first.units else self._a.first
        if cloud.units and cloud.units.metres is None:
            return np.full_like(xyz, np.nan)
        points = cloud.with_fields(dict(zip(AXIS_NAMES, xyz.T, strict=True)))
        return in_metres(points, levelling_of(cloud)).xyz

    def _in_step(self) -> Iterator[tuple[Array, Array]]:
        a, b, done = self._a.records(self.predicted), self._b.records(self.true), 0
        for predicted, true in zip_longest(a, b, fillvalue=np.empty(0, RECORD)):
            if len(predicted) != len(true):
                in_a = done + len(predicted) + sum(map(len, a))
                in_b = done + len(true) + sum(map(len, b))
                raise SpcliError(
                    f"{self._a.name} has {in_a:,} points, but {self._b.name} has {in_b:,}",
                    SAME_POINTS,
                )
            yield predicted, true
            done += len(true)

    def check_for_copy(self) -> None:
        """Once `parts` is read, doubt a prediction that has no mark of `run` and no error at all.

        It is refused if the real result seems to be in a field that was appended or rewritten.
        """
        if self.differing or self.predicted.run or self._rules.label_fields:
            return
        cloud, name = self._a.first, self.predicted.name
        last, is_large = list(cloud.fields)[-1], len(cloud) >= MANY_POINTS
        is_channel = re.fullmatch(".+_[0-9]+", last) and cloud.fields[last].dtype.kind == "f"
        is_result = is_channel or (is_large and labels.may_be_classes(cloud, last))
        equals = f"'{name}' equals the truth in every point"
        if is_result and last != name and not self._b.first.field_name(last):
            raise self._only_copied(f"{equals} and '{last}' was added, so '{name}' is a copy")
        for spare, total in self._a.spare_sums.items():
            if total not in (0, self._b.spare_sums[spare]):
                raise self._only_copied(f"{equals} and '{spare}' does not, so '{name}' is a copy")
        if is_large:
            fix = f"name the predicted field with {option('label_field')}"
            warn(f"{self._a.name}: {equals}. If it is a copy, {fix}")

    def _only_copied(self, cause: str) -> SpcliError:
        return SpcliError(
            f"{self._a.name}: {cause}",
            f"Name the field to score with {option('label_field', 'NAME')}, "
            "or run the model again without --channels.",
        )
