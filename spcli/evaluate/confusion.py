"""The confusion matrix, and the scores that follow from it."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from spcli.data.tensor import Array
from spcli.evaluate.labels import NO_CLASS

Tally = Counter[tuple[int, int]]  # The points for each pair of a true and a predicted value.


def distinct_pairs(a: Array, b: Array) -> tuple[list[tuple[int, int]], Array]:
    """The pairs that occur in two columns of int32 values, and each row's index among them."""
    keys, index = np.unique(_packed(a, b), return_inverse=True)
    return _unpacked(keys), index


def tally_of(true: Array, predicted: Array) -> Tally:
    """Count the pairs in two columns of int32 values."""
    keys, counts = np.unique(_packed(true, predicted), return_counts=True)
    return Tally(dict(zip(_unpacked(keys), counts.tolist(), strict=True)))


def _packed(a: Array, b: Array) -> Array:
    return (a.astype(np.int64) << 32) + (b.astype(np.int64) + 2**31)


def _unpacked(keys: Array) -> list[tuple[int, int]]:
    return list(zip((keys >> 32).tolist(), (keys % 2**32 - 2**31).tolist(), strict=True))


class Confusion:
    """`counts` has a row for each true class and a column for each predicted one.

    Its last column is for points that were given no class.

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

    @property
    def points(self) -> Array:
        """Each class's points in the truth."""
        return np.asarray(self.counts.sum(axis=1))

    @property
    def predicted(self) -> Array:
        """Each class's points in the prediction."""
        return np.asarray(self.counts.sum(axis=0)[:-1])

    @property
    def iou(self) -> Array:
        """Each class's intersection over union, or NaN if it occurs on neither side."""
        return self._right_over(self.points + self.predicted - self.counts.diagonal())

    @property
    def precision(self) -> Array:
        """The share of each class's predicted points that are right."""
        return self._right_over(self.predicted)

    @property
    def recall(self) -> Array:
        """The share of each class's true points that were found."""
        return self._right_over(self.points)

    @property
    def mean_iou(self) -> float:
        """The mean over the classes that occur in the truth."""
        return float(self.iou[self.points > 0].mean()) if self.counts.any() else float("nan")

    @property
    def accuracy(self) -> float:
        """The share of all points that are right."""
        return float(self.counts.trace() / self.counts.sum()) if self.counts.any() else float("nan")

    def _right_over(self, totals: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(self.counts.diagonal() / totals)
