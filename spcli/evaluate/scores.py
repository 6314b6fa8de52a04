"""Scores of predicted classes against the truth, pooled over the points of all files."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypedDict

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES
from spcli.errors import SpcliError, listing, option, warn
from spcli.evaluate.classes import ClassMap, refuse_unmatched
from spcli.evaluate.confusion import Confusion, Tally, distinct_pairs, tally_of
from spcli.evaluate.labels import ASPRS, NO_CLASS
from spcli.evaluate.pairing import pair_files
from spcli.evaluate.reading import NOT_CLASSIFIED, NOT_COUNTED, WITHHELD, LabelledPair, Matched
from spcli.inputs.features import NOISE_CLASSES
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Source, Sources
from spcli.jobs.loop import FileReport, FileTask, run_files

JUDGED_FIELDS = ("true", "predicted")
MAX_CLASSES = 1000
_MOST_UNLISTED = 0.9  # A config may well score only a few of the truth's codes.
_MOST_FOREIGN = 0.5
_MANY_POINTS = 1000  # A real model is hardly ever right on all of them.


class FileScores(FileReport, total=False):
    """The scores of one pair of files. `fields` are the predicted and the true one."""

    truth: str
    fields: list[str]
    points: int
    mean_iou: float
    accuracy: float


class ClassScores(TypedDict):
    """One class's scores, where 0/0 is NaN, and its points in the truth."""

    name: str
    iou: float
    precision: float
    recall: float
    points: int


class LeftOut(TypedDict):
    """The points of one true code that do not count."""

    code: int
    points: int


class Scores(TypedDict):
    """The report of `evaluate`. docs/evaluating.md describes its keys."""

    mean_iou: float
    accuracy: float
    points: int
    classes: list[ClassScores]
    confusion: list[list[int]]
    left_out: list[LeftOut]
    withheld: int
    not_classified: int
    files: list[FileScores]


ComparedClass = TypedDict(
    "ComparedClass", {"class": int, "in_a": int, "in_b": int, "in_both": int, "iou": float}
)


class LabelComparison(TypedDict):
    """The report of `compare --labels`. `confusion` has a row for each class of A."""

    verdict: Literal["identical", "mismatch"]
    first_difference: str | None
    tensors: list[None]
    fields: list[str]
    differing: int
    points: int
    accuracy: float
    mean_iou: float
    classes: list[ComparedClass]
    confusion: list[list[int]]


@dataclass
class Evaluation:
    """Scores pairs of files, and pools their points."""

    classes: ClassMap
    label_fields: Sequence[str] = ()  # One for both sides, or the predicted and the true one.
    ignored: Collection[int] = ()  # Codes of the truth.
    reader: CloudReader = field(default_factory=CloudReader)

    def __post_init__(self) -> None:
        self.pooled = Tally()
        self.differing = 0  # Points with two different codes, whether they count or not.
        self._left_out = Counter[int]()  # By true code.
        self._unmatched = Counter[int]()  # The part of them whose code is unknown to `classes`.
        self._predicted = Counter[int]()  # All points, by predicted code.

    def open(self, predicted: str, truth: str) -> LabelledPair:
        """Open two files, and choose their fields."""
        return LabelledPair(
            predicted, truth, self.reader, self.label_fields, self.classes, self.ignored
        )

    def score(self, predicted: str, truth: str) -> Scores:
        """Score two arguments, each a file, a folder or a glob. One bad file ends the work."""
        pairs = pair_files(predicted, truth)

        def score_pair(task: FileTask) -> FileScores:
            pair, differing = self.open(*pairs[task.index]), self.differing
            scores = self.add(pair)
            may_be_copy = pair.predicted.run is None and not self.label_fields
            if may_be_copy and self.differing == differing and scores["points"] >= _MANY_POINTS:
                warn(
                    f"{task.source.name}: '{pair.predicted.name}' equals the truth in every point. "
                    f"If it is a copy, name the predicted field with {option('label_field')}"
                )
            return scores

        sources = Sources([Source(name, None, name) for name, _ in pairs], is_batch=False)
        files = run_files(sources, score_pair, lambda report: None)
        for file in files:  # The loop's own keys say nothing here, and one would vary.
            del file["status"], file["output"], file["wall_seconds"]
        confusion = self.confusion()
        columns = confusion.iou, confusion.precision, confusion.recall, confusion.points
        rows = zip(map(self.classes.name, confusion.classes), *columns, strict=True)
        return {
            "mean_iou": confusion.mean_iou,
            "accuracy": confusion.accuracy,
            "points": self.pooled.total(),
            "classes": [
                ClassScores(name=name, iou=iou, precision=precision, recall=recall, points=int(n))
                for name, iou, precision, recall, n in rows
            ],
            "confusion": confusion.counts.tolist(),
            "left_out": [{"code": code, "points": n} for code, n in sorted(self._left_out.items())],
            "withheld": self._predicted[WITHHELD],
            "not_classified": self._predicted[NOT_CLASSIFIED],
            "files": files,
        }

    def add(self, pair: LabelledPair) -> FileScores:
        """Score one pair of files, and add it to `pooled`."""
        codes, counted = Tally(), Tally()
        for part in pair.parts():
            codes.update(tally_of(part.true, part.predicted))
            self.differing += part.differing
            _check_class_count(codes)
        if pair.predicted_is_las and pair.predicted.kind == ASPRS and pair.predicted.run is None:
            _mark_copied_noise(codes)
        own_ids = self.classes.own_ids
        for (true, predicted), points in codes.items():
            self._predicted[predicted] += points
            if (classes := pair.judge(true, predicted))[0] != NO_CLASS:
                counted[classes] += points
                continue
            self._left_out[true] += points
            if true not in (*self.ignored, *own_ids) and predicted not in NOT_COUNTED:
                self._unmatched[true] += points
        for side, path in enumerate(reversed(pair.names)) if own_ids else ():
            ids = {both[side] for both in codes} - {*own_ids, *self.ignored, NO_CLASS, *NOT_COUNTED}
            if ids:
                warn(f"{path}: these ids are not the data set's own: {listing(sorted(ids), 8)}")
        self.pooled.update(counted)
        confusion = Confusion(counted)
        return {
            "truth": pair.names[1],
            "fields": [pair.predicted.name, pair.true.name],
            "points": counted.total(),
            "mean_iou": confusion.mean_iou,
            "accuracy": confusion.accuracy,
        }

    def confusion(self) -> Confusion:
        """The matrix of all the points so far. It is refused if hardly any of them count."""
        fix = f"Check {option('classes')} and {option('label_field')}."
        if not self.pooled:
            kept = self._predicted[NOT_CLASSIFIED]
            raise SpcliError(
                f"no point of the truth counts. Its codes are: {listing(sorted(self._left_out))}",
                f"{kept:,} points kept their class, and no model classified them." if kept else fix,
            )
        most = _MOST_FOREIGN if self.classes.own_ids else _MOST_UNLISTED
        refuse_unmatched("the truth", self._unmatched, self.pooled.total(), most, fix)
        _check_class_count(self.pooled)
        return Confusion(self.pooled)

    def judged_clouds(self, predicted: str, truth: str) -> Iterator[PointCloud]:
        """The points of two arguments, in parts, with the classes that they count as.

        Their fields are JUDGED_FIELDS. A point whose true class is NO_CLASS does not count.
        """
        pairs = (self.open(*names) for names in pair_files(predicted, truth))
        return (_judged(pair, part) for pair in pairs for part in pair.parts())


def _judged(pair: LabelledPair, part: Matched) -> PointCloud:
    if part.xyz is None:
        raise SpcliError(
            f"neither {' nor '.join(pair.names)} has positions", "Name the scan as the truth."
        )
    codes, index = distinct_pairs(part.true, part.predicted)
    classes = np.array([pair.judge(*both) for both in codes])[index]
    columns = zip((*AXIS_NAMES, *JUDGED_FIELDS), (*part.xyz.T, *classes.T), strict=True)
    return PointCloud(dict(columns), pair.names[0])


def _mark_copied_noise(codes: Tally) -> None:
    """Classifiers pass noise through. Where it is the truth's to the last point, it is a copy."""
    for noise in NOISE_CLASSES:
        if [both for both in codes if noise in both and WITHHELD not in both] == [(noise, noise)]:
            codes[noise, NOT_CLASSIFIED] = codes.pop((noise, noise))


def _check_class_count(tally: Tally) -> None:
    count = len({code for both in tally for code in both} - {NO_CLASS, *NOT_COUNTED})
    if count > MAX_CLASSES:
        raise SpcliError(
            f"there are {count:,} classes to compare, and the limit is {MAX_CLASSES:,}",
            f"Name the field with classes: {option('label_field', 'NAME')}.",
        )


def compare_labels(
    paths: Sequence[str], fields: Sequence[str], ignored: Collection[int]
) -> LabelComparison:
    """Score file A as a prediction, with B as its truth. Any point that differs is a mismatch.

    Args:
        paths: A and B.
        fields: The field with classes in both, or in each. If it is empty, they are looked for.
        ignored: Codes of B whose points are left out.
    """
    evaluation = Evaluation(ClassMap(), fields, ignored)
    scores = evaluation.add(evaluation.open(paths[0], paths[1]))
    confusion = Confusion(evaluation.pooled) if evaluation.differing else evaluation.confusion()
    columns = confusion.predicted, confusion.points, confusion.counts.diagonal(), confusion.iou
    rows = zip(confusion.classes, *(column.tolist() for column in columns), strict=True)
    return {
        "verdict": "mismatch" if evaluation.differing else "identical",
        "first_difference": scores["fields"][0] if evaluation.differing else None,
        "tensors": [],
        "fields": scores["fields"],
        "differing": evaluation.differing,
        "points": scores["points"],
        "accuracy": confusion.accuracy,
        "mean_iou": confusion.mean_iou,
        "classes": [
            {"class": code, "in_a": in_a, "in_b": in_b, "in_both": in_both, "iou": iou}
            for code, in_a, in_b, in_both, iou in rows
        ],
        "confusion": confusion.counts[:, :-1].T.tolist(),
    }
