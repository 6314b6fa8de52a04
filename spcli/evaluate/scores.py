"""Scores of predictions against the truth, pooled over the points of all files."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from spcli.errors import SpcliError, listing, option, warn
from spcli.evaluate.classes import NO_CLASS, ClassMap
from spcli.evaluate.codes import Tally, as_confusion, count_codes
from spcli.evaluate.reading import LabelledPair


@dataclass
class Evaluation:
    classes: ClassMap
    label_fields: Sequence[str] = ()
    ignored: Collection[int] = ()  # Codes of the truth.
    columns: str | None = None  # Of files without a header.
    _pooled: Tally = field(default_factory=Tally)
    _left_out: Counter[int] = field(default_factory=Counter)
    _files: list[dict[str, Any]] = field(default_factory=list)

    def open(self, predicted: str, truth: str) -> LabelledPair:
        return LabelledPair(predicted, truth, self.label_fields, self.classes, self.columns)

    def classes_of(self, true: int, predicted: int, fields: Sequence[str]) -> tuple[int, int]:
        if true in self.ignored:
            return NO_CLASS, NO_CLASS
        return self.classes.classes_of(true, predicted, fields)

    def add(self, predicted: str, truth: str) -> None:
        pair, own = self.open(predicted, truth), Tally()
        codes = count_codes(pair)
        for (true_code, predicted_code), points in codes.items():
            both = self.classes_of(true_code, predicted_code, pair.fields)
            if both[0] == NO_CLASS:
                self._left_out[true_code] += points
            else:
                own[both] += points
        for side, path in enumerate((truth, predicted)):
            if foreign := sorted(filter(self.classes.is_foreign, {both[side] for both in codes})):
                warn(f"{path}: these ids are not the data set's own: {listing(foreign, 8)}")
        self._pooled += own
        confusion = as_confusion(own, NO_CLASS)[1]
        self._files.append(
            {
                "path": predicted,
                "truth": truth,
                "fields": list(pair.fields),
                "points": own.total(),
                "mean_iou": confusion.mean_iou,
                "accuracy": confusion.accuracy,
            }
        )

    def report(self) -> dict[str, Any]:
        if not self._pooled:
            raise SpcliError(
                f"no point of the truth counts. Its codes are: {listing(sorted(self._left_out))}",
                f"Check {option('classes')}, {option('label_field')} and {option('ignore')}.",
            )
        keys, confusion = as_confusion(self._pooled, NO_CLASS)
        columns = {
            "iou": confusion.iou,
            "precision": confusion.precision,
            "recall": confusion.recall,
            "points": confusion.points,
        }
        classes = [
            {"name": self.classes.name(key)} | {name: v[i].item() for name, v in columns.items()}
            for i, key in enumerate(keys)
        ]
        return {
            "mean_iou": confusion.mean_iou,
            "accuracy": confusion.accuracy,
            "points": self._pooled.total(),
            "classes": classes,
            "confusion": confusion.counts.tolist(),
            "left_out": [{"code": c, "points": n} for c, n in sorted(self._left_out.items())],
            "files": self._files,
        }
