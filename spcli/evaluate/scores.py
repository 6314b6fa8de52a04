"""Scores of predicted classes against the truth, pooled over the points of all files."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, TypedDict

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing, option, warn
from spcli.evaluate.classes import ClassMap, judge, refuse_unmatched
from spcli.evaluate.confusion import Confusion, Tally, distinct_pairs, tally_of
from spcli.evaluate.labels import ASPRS, NO_CLASS
from spcli.evaluate.pairing import pair_files
from spcli.evaluate.reading import NOT_CLASSIFIED, WITHHELD, LabelledPair
from spcli.inputs.features import NOISE_CLASSES
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Source, Sources
from spcli.jobs.loop import FileReport, FileTask, run_files

__all__ = ["JUDGED_FIELDS", "NO_CLASS", "Evaluation", "compare_labels", "distinct_pairs"]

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

    pooled: Tally = field(default_factory=Tally, init=False)
    differing: int = field(default=0, init=False)  # Points with two codes, counted or not.
    _left_out: Tally = field(default_factory=Tally, init=False)  # By true code and cause.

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
        for file in files:
            del file["status"], file["output"], file["wall_seconds"]
        return self._report(files)

    def add(self, pair: LabelledPair) -> FileScores:
        """Score one pair of files, and add it to `pooled`."""
        codes, counted = Tally(), Tally()
        for part in pair.parts():
            codes.update(tally_of(part.true, part.predicted))
            self.differing += int((~np.isin(part.true[part.differs], list(self.ignored))).sum())
            _check_class_count(codes)
        if pair.predicted_is_las and pair.predicted.kind == ASPRS and pair.predicted.run is None:
            _mark_copied_noise(codes)
        judged = _Judge(self, pair)
        for (true_code, predicted_code), points in codes.items():
            if (classes := judged(true_code, predicted_code))[0] != NO_CLASS:
                counted[classes] += points
            else:
                cause = predicted_code if predicted_code in (WITHHELD, NOT_CLASSIFIED) else NO_CLASS
                self._left_out[true_code, cause] += points
        if (own_ids := self.classes.own_ids) is not None:
            for side, path in enumerate(reversed(pair.names)):
                foreign = {both[side] for both in codes if both[side] > NOT_CLASSIFIED}
                if ids := sorted(foreign.difference(own_ids, self.ignored)):
                    warn(f"{path}: these ids are not the data set's own: {listing(ids, 8)}")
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
        """The table of all the points so far. Scores of hardly any of them are refused."""
        true_codes = sorted({code for code, _ in self._left_out})
        if not self.pooled:
            unasked = self._left_out_for(NOT_CLASSIFIED)
            raise SpcliError(
                f"no point of the truth counts. Its codes are: {listing(true_codes)}",
                f"{unasked:,} points kept their class in the prediction, and no model gave it."
                if unasked
                else f"Check {option('classes')}, {option('label_field')} and {option('ignore')}.",
            )
        own_ids = self.classes.own_ids
        unmatched = {
            code: self._left_out[code, NO_CLASS]
            for code in true_codes
            if code not in self.ignored and code not in (own_ids or ())
        }
        most = _MOST_UNLISTED if own_ids is None else _MOST_FOREIGN
        fix = f"Check {option('classes')} and {option('label_field')}."
        refuse_unmatched("the truth", +Counter(unmatched), self.pooled.total(), most, fix)
        _check_class_count(self.pooled)
        return Confusion(self.pooled)

    def judged_clouds(self, predicted: str, truth: str) -> Iterator[PointCloud]:
        """The points of two arguments, in parts, with the classes that they count as.

        Their fields are JUDGED_FIELDS. A point whose true class is NO_CLASS does not count.
        """
        pairs = pair_files(predicted, truth)
        return (cloud for pair in pairs for cloud in self._judged_parts(*pair))

    def _judged_parts(self, predicted: str, truth: str) -> Iterator[PointCloud]:
        judged = _Judge(self, pair := self._open(predicted, truth))
        for part in pair.parts():
            if part.xyz is None:
                raise SpcliError(
                    f"neither {predicted} nor {truth} has positions", "Name the scan as the truth."
                )
            codes, index = distinct_pairs(part.true, part.predicted)
            classes: Array = np.array([judged(*both) for both in codes]).reshape(-1, 2)[index]
            columns = zip((*AXIS_NAMES, *JUDGED_FIELDS), (*part.xyz.T, *classes.T), strict=True)
            yield PointCloud(dict(columns), predicted)

    def open(self, predicted: str, truth: str) -> LabelledPair:
        pair = self._open(predicted, truth)
        vars(pair)["fields"] = _Judge(self, pair)
        return pair

    def classes_of(self, true: int, predicted: int, fields: "_Judge") -> tuple[int, int]:
        return fields(true, predicted)

    def _open(self, predicted: str, truth: str) -> LabelledPair:
        return LabelledPair(predicted, truth, self.label_fields, self.classes, self.reader)

    def _left_out_for(self, cause: int) -> int:
        return sum(points for (_, why), points in self._left_out.items() if why == cause)

    def _report(self, files: list[FileScores]) -> Scores:
        confusion, left_out = self.confusion(), Counter[int]()
        for (code, _), points in sorted(self._left_out.items()):
            left_out[code] += points
        columns = confusion.iou, confusion.precision, confusion.recall, confusion.points
        rows = zip(confusion.classes, *(column.tolist() for column in columns), strict=True)
        return {
            "mean_iou": confusion.mean_iou,
            "accuracy": confusion.accuracy,
            "points": self.pooled.total(),
            "classes": [
                ClassScores(
                    name=self.classes.name(key), iou=iou, precision=p, recall=r, points=points
                )
                for key, iou, p, r, points in rows
            ],
            "confusion": confusion.counts.tolist(),
            "left_out": [{"code": code, "points": points} for code, points in left_out.items()],
            "withheld": self._left_out_for(WITHHELD),
            "not_classified": self._left_out_for(NOT_CLASSIFIED),
            "files": files,
        }


class _Judge:
    """From a point's two codes to the true and the predicted class that it counts as."""

    def __init__(self, evaluation: Evaluation, pair: LabelledPair) -> None:
        self._ignored = set(evaluation.ignored)
        self._allowed = cache(evaluation.classes.of_truth(pair.true))
        self._predicted = cache(evaluation.classes.of_prediction(pair.predicted))

    def __call__(self, true: int, predicted: int) -> tuple[int, int]:
        if true in self._ignored or predicted in (WITHHELD, NOT_CLASSIFIED):
            return NO_CLASS, NO_CLASS
        return judge(self._allowed(true), self._predicted(predicted))


def _mark_copied_noise(codes: Tally) -> None:
    """Classifiers pass noise through. Where it is the truth's to the last point, it is a copy."""
    for noise in NOISE_CLASSES:
        if [both for both in codes if noise in both and WITHHELD not in both] == [(noise, noise)]:
            codes[noise, NOT_CLASSIFIED] = codes.pop((noise, noise))


def _check_class_count(tally: Tally) -> None:
    count = len({code for both in tally for code in both} - {NO_CLASS, WITHHELD, NOT_CLASSIFIED})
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
