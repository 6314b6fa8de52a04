"""How often each true class was given each predicted one, and the scores that follow."""

import numpy as np

from spcli.data.tensor import Array


class Confusion:
    """Counts pool over any number of files. Rows are true classes, and columns predicted ones.

    The last column is for points that were given none of the classes.
    """

    def __init__(self, classes: int) -> None:
        self.counts = np.zeros((classes, classes + 1), np.int64)

    def add(self, true: Array, predicted: Array) -> None:
        """Both hold class indices. A point whose true class is -1 does not count."""
        columns, counted = self.counts.shape[1], true >= 0
        cells = (
            true[counted].astype(np.int64) * columns + predicted[counted].astype(np.int64) % columns
        )
        self.counts += np.bincount(cells, minlength=self.counts.size).reshape(self.counts.shape)

    @property
    def points(self) -> Array:
        return np.asarray(self.counts.sum(axis=1))

    @property
    def predicted(self) -> Array:
        return np.asarray(self.counts.sum(axis=0)[:-1])

    @property
    def iou(self) -> Array:
        """NaN for a class that occurs on neither side."""
        return self._right_over(self.points + self.predicted - self.counts.diagonal())

    @property
    def precision(self) -> Array:
        return self._right_over(self.predicted)

    @property
    def recall(self) -> Array:
        return self._right_over(self.points)

    @property
    def mean_iou(self) -> float:
        """Over the classes that occur in the truth."""
        return float(self.iou[self.points > 0].mean()) if self.counts.any() else float("nan")

    @property
    def accuracy(self) -> float:
        return float(self.counts.trace() / self.counts.sum()) if self.counts.any() else float("nan")

    def _right_over(self, totals: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(self.counts.diagonal() / totals)
