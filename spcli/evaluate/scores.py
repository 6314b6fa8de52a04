"""Scores of predicted classes against the truth, pooled over the points of all files."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from typing import Literal, TypedDict, cast

import numpy as np

from spcli.data.asprs import NOISE_CLASSES
from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES
from spcli.errors import SpcliError, listing, option, warn
from spcli.evaluate.classes import ClassMap, Ground, refuse_unmatched
from spcli.evaluate.confusion import Confusion, Tally, pair_keys, tally_of
from spcli.evaluate.labels import NO_CLASS
from spcli.evaluate.pairing import pair_files
from spcli.evaluate.reading import (
    MANY_POINTS,
    NOT_CLASSIFIED,
    NOT_COUNTED,
    WITHHELD,
    LabelledPair,
    Rules,
)
from spcli.evaluate.terrain import TerrainError, Terrains
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Source, Sources
from spcli.jobs.loop import FileReport, FileTask, run_files

JUDGED_FIELDS = ("true", "predicted")
_MOST_CLASSES = 1000
_MOST_UNLISTED = 0.9  # A config may well score only a few of the truth's codes.
_MOST_FOREIGN = 0.5
_TRUE, _PREDICTED = 0, 1  # The two places in a tally's keys.


class GroundScores(TypedDict, total=False):
    """What `--classes ground` adds to a report. docs/evaluating.md describes the keys."""

    kappa: float
    type_1: float
    type_2: float
    terrain_rmse: float
    terrain_coverage: float


class FileScores(FileReport, GroundScores, total=False):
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


class Scores(GroundScores):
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


class Evaluation:
    """Scores pairs of files by the rules, and pools their points."""

    def __init__(self, rules: Rules) -> None:
        self.rules, self.classes, self.pooled = rules, rules.classes, Tally()
        self._left_out = Tally()  # By true and predicted code.
        self._terrain_error = TerrainError()

    def score(self, predicted: str, truth: str) -> Scores:
        """Score two arguments, each a file, a folder or a glob. One bad file ends the work."""
        pairs = pair_files(predicted, truth)

        def score_pair(task: FileTask) -> FileScores:
            scores = self.add(pair := LabelledPair(*pairs[task.index], self.rules))
            pair.check_for_copy()
            return scores

        sources = Sources([Source(name, None, name) for name, _ in pairs], is_batch=False)
        files = run_files(sources, score_pair, lambda report: None)
        for file in files:  # The loop's own keys say nothing here, and one would vary.
            del file["status"], file["output"], file["wall_seconds"]
        confusion, reasons = self.confusion(), _totals(self._left_out, _PREDICTED)
        left_out = sorted(_totals(self._left_out, _TRUE).items())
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
            "left_out": [{"code": code, "points": n} for code, n in left_out],
            "withheld": reasons[WITHHELD],
            "not_classified": reasons[NOT_CLASSIFIED],
            "files": files,
            **self._ground_scores(self.pooled, self._terrain_error),
        }

    def add(self, pair: LabelledPair) -> FileScores:
        """Score one pair of files, and add it to `pooled`."""
        codes, counted = Tally(), Tally()
        with Terrains() if isinstance(self.classes, Ground) else nullcontext() as terrains:
            for true_codes, predicted_codes, _ in pair.parts(terrains):
                codes.update(tally_of(true_codes, predicted_codes))
                _check_class_count(codes)
            terrain_error = terrains.error() if terrains else TerrainError()
        self._terrain_error += terrain_error
        if pair.may_hold_copies:
            self._handle_copied_codes(pair, codes)
        for both, points in codes.items():
            if (classes := pair.judge(*both))[_TRUE] == NO_CLASS:
                self._left_out[both] += points
            else:
                counted[classes] += points
        if known_ids := self.classes.known_ids:
            expected = {*known_ids, *self.rules.ignored, NO_CLASS, *NOT_COUNTED}
            for side, path in zip((_PREDICTED, _TRUE), pair.names, strict=True):
                if ids := sorted(_totals(codes, side).keys() - expected):
                    warn(f"{path}: these ids are not the data set's own: {listing(ids, 8)}")
        self.pooled.update(counted)
        confusion = Confusion(counted)
        scores: FileScores = {
            "truth": pair.names[1],
            "fields": [pair.predicted.name, pair.true.name],
            "points": counted.total(),
            "mean_iou": confusion.mean_iou,
            "accuracy": confusion.accuracy,
        }
        return cast(FileScores, scores | self._ground_scores(counted, terrain_error))

    def _ground_scores(self, tally: Tally, terrain: TerrainError) -> GroundScores:
        if not isinstance(self.classes, Ground):
            return {}
        confusion = Confusion(tally, range(2))
        type_1, type_2 = (1 - confusion.recall).tolist()
        return {
            "kappa": confusion.kappa,
            "type_1": type_1,
            "type_2": type_2,
            "terrain_rmse": terrain.rmse,
            "terrain_coverage": terrain.coverage,
        }

    def _handle_copied_codes(self, pair: LabelledPair, codes: Tally) -> None:
        """A code that equals the truth's to the last point is probably a copy.

        Classifiers pass noise through, so such noise is marked in `codes`. Other codes are doubted.
        """
        wrong = {code for both in codes if both[0] != both[1] != WITHHELD for code in both}
        for code in sorted({true for true, predicted in codes if true == predicted} - wrong):
            counts = pair.judge(code, code)[_TRUE] != NO_CLASS
            if code in NOISE_CLASSES:
                codes[code, NOT_CLASSIFIED] = codes.pop((code, code))
            elif counts and pair.differing and codes[code, code] >= MANY_POINTS:
                warn(
                    f"{pair.names[0]}: code {code} equals the truth in every point. If it was "
                    f"copied, leave it out with {option('ignore', [code])}"
                )

    def confusion(self) -> Confusion:
        """The matrix of all the points so far. It is refused if hardly any of them count."""
        fix = f"Check {option('classes')} and {option('label_field')}."
        if not self.pooled:
            kept = _totals(self._left_out, _PREDICTED)[NOT_CLASSIFIED]
            codes = listing(sorted(_totals(self._left_out, _TRUE)))
            raise SpcliError(
                f"no point of the truth counts. Its codes are: {codes}",
                f"{kept:,} points kept their class, and no model classified them." if kept else fix,
            )
        known, unmatched = {*self.rules.ignored, *self.classes.known_ids}, Counter[int]()
        for (true, predicted), points in self._left_out.items():
            if true not in known and predicted not in NOT_COUNTED:
                unmatched[true] += points
        most = _MOST_FOREIGN if self.classes.known_ids else _MOST_UNLISTED
        refuse_unmatched("the truth", unmatched, self.pooled.total(), most, fix)
        _check_class_count(self.pooled)
        return Confusion(self.pooled)

    def judged_clouds(self, predicted: str, truth: str) -> Iterator[PointCloud]:
        """The points of two arguments, in parts, with the classes that they count as.

        Their fields are JUDGED_FIELDS. A point whose true class is NO_CLASS does not count.
        """
        pairs = (LabelledPair(*names, self.rules) for names in pair_files(predicted, truth))
        return (cloud for pair in pairs for cloud in _judged_parts(pair))


def _judged_parts(pair: LabelledPair) -> Iterator[PointCloud]:
    for true, predicted, xyz in pair.parts():
        if xyz is None:
            names = " nor ".join(pair.names)
            raise SpcliError(f"neither {names} has positions", "Name the scan as the truth.")
        keys = pair_keys(true, predicted)
        _, rows, place = np.unique(keys, return_index=True, return_inverse=True)
        judged = map(pair.judge, true[rows].tolist(), predicted[rows].tolist())
        classes = np.array(list(judged)).reshape(-1, 2)[place]
        columns = zip((*AXIS_NAMES, *JUDGED_FIELDS), (*xyz.T, *classes.T), strict=True)
        yield PointCloud(dict(columns), pair.names[0])
    pair.check_for_copy()


def _totals(tally: Tally, side: int) -> Counter[int]:
    totals = Counter[int]()
    for both, points in tally.items():
        totals[both[side]] += points
    return totals


def _check_class_count(tally: Tally) -> None:
    count = len({code for both in tally for code in both} - {NO_CLASS, *NOT_COUNTED})
    if count > _MOST_CLASSES:
        raise SpcliError(
            f"there are {count:,} classes to compare, and the limit is {_MOST_CLASSES:,}",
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
    evaluation = Evaluation(Rules(ClassMap(), fields, ignored, CloudReader()))
    scores = evaluation.add(pair := LabelledPair(paths[0], paths[1], evaluation.rules))
    confusion = Confusion(evaluation.pooled) if pair.differing else evaluation.confusion()
    columns = confusion.predicted, confusion.points, confusion.counts.diagonal(), confusion.iou
    rows = zip(confusion.classes, *(column.tolist() for column in columns), strict=True)
    return {
        "verdict": "mismatch" if pair.differing else "identical",
        "first_difference": scores["fields"][0] if pair.differing else None,
        "tensors": [],
        "fields": scores["fields"],
        "differing": pair.differing,
        "points": scores["points"],
        "accuracy": confusion.accuracy,
        "mean_iou": confusion.mean_iou,
        "classes": [
            {"class": code, "in_a": in_a, "in_b": in_b, "in_both": in_both, "iou": iou}
            for code, in_a, in_b, in_both, iou in rows
        ],
        "confusion": confusion.counts[:, :-1].T.tolist(),
    }
