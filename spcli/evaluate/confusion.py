"""The confusion matrix, and the scores that follow from it."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from spcli.data.tensor import Array
from spcli.evaluate.labels import NO_CLASS

Tally = Counter[tuple[int, int]]  # The points for each pair of a true and a predicted value.


def judge(allowed: Sequence[int], predicted: Sequence[int]) -> tuple[int, int]:
    """The true and the predicted class that a point counts as. Either may be NO_CLASS.

    A code that several classes share is right for any of them, and else counts as the first.
    """
    if right := [key for key in predicted if key in allowed]:
        return right[0], right[0]
    return next(iter(allowed), NO_CLASS), next(iter(predicted), NO_CLASS)


def pair_keys(true: Array, predicted: Array) -> Array:
    """Pack two columns of int32 values into one, which sorts as the pairs do."""
    return (true.astype(np.int64) << 32) + (predicted.astype(np.int64) + 2**31)


def tally_of(true: Array, predicted: Array) -> Tally:
    """Count the pairs in two columns of int32 values."""
    keys, counts = np.unique(pair_keys(true, predicted), return_counts=True)
    pairs = zip((keys >> 32).tolist(), (keys % 2**32 - 2**31).tolist(), strict=True)
    return Tally(dict(zip(pairs, counts.tolist(), strict=True)))


class Confusion:
    """The scores of a tally. Arrays have an entry for each of `classes`, and 0/0 is NaN.

    `counts` has a row for each true class and a column for each predicted one, and a last column
    for the points that got no class. `mean_iou` is over the classes that occur in the truth.

    Args:
        tally: The points of each true and predicted class. A true NO_CLASS does not count.
        classes: The classes to list, beside those that occur in the tally.
    """

    def __init__(self, tally: Tally, classes: Iterable[int] = ()) -> None:
        counted = {both: points for both, points in tally.items() if both[0] != NO_CLASS}
        self.classes = sorted({*classes, *(key for both in counted for key in both)} - {NO_CLASS})
        self.counts = np.zeros((len(self.classes), len(self.classes) + 1), np.int64)
        place = {key: index for index, key in enumerate(self.classes)}
        for (true, predicted), points in counted.items():
            self.counts[place[true], place.get(predicted, -1)] = points
        self.points, self.predicted = self.counts.sum(axis=1), self.counts.sum(axis=0)[:-1]
        right, occurs = self.counts.diagonal(), self.points > 0
        with np.errstate(invalid="ignore"):
            self.iou = right / (self.points + self.predicted - right)
            self.precision, self.recall = right / self.predicted, right / self.points
            self.mean_iou = float(self.iou[occurs].sum() / occurs.sum())
            self.accuracy = float(right.sum() / self.points.sum())
            chance = (self.points / self.points.sum()) @ (self.predicted / self.points.sum())
            self.kappa = float((self.accuracy - chance) / (1 - chance))  # Cohen's.
