"""Counting how often each code of one labelling meets each code of another."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from spcli.data.confusion import Confusion
from spcli.errors import SpcliError, option
from spcli.evaluate.reading import LabelledPair

MAX_CLASSES = 1000

Tally = Counter[tuple[int, int]]  # Points for each (true, predicted).


def count_codes(pair: LabelledPair) -> Tally:
    tally = Tally()
    for part in pair.parts():
        codes, index = np.unique(np.concatenate([part.true, part.predicted]), return_inverse=True)
        cells = index[: len(part.true)] * len(codes) + index[len(part.true) :]
        _check_count(len(codes))
        counts = np.bincount(cells, minlength=len(codes) ** 2).reshape(len(codes), len(codes))
        for row, column in zip(*counts.nonzero(), strict=True):
            tally[int(codes[row]), int(codes[column])] += int(counts[row, column])
        _check_count(len({code for both in tally for code in both}))
    return tally


def as_confusion(tally: Tally, none: int | None = None) -> tuple[list[int], Confusion]:
    """The classes that occur on either side, and their table. `none` stands for no class."""
    classes = sorted({each for both in tally for each in both if each != none})
    _check_count(len(classes))
    place, confusion = {each: i for i, each in enumerate(classes)}, Confusion(len(classes))
    for (true, predicted), points in tally.items():
        confusion.counts[place[true], place.get(predicted, -1)] = points
    return classes, confusion


def _check_count(classes: int) -> None:
    if classes > MAX_CLASSES:
        raise SpcliError(
            f"there are {classes:,} classes to compare, and the limit is {MAX_CLASSES:,}",
            f"Name the field with classes: {option('label_field', 'NAME')}.",
        )


def compare_labels(
    paths: Sequence[str], fields: Sequence[str], ignored: Collection[int]
) -> dict[str, Any]:
    """A takes the prediction's place and B the truth's. The ignored codes are B's."""
    pair = LabelledPair(paths[0], paths[1], fields)
    tally = Tally({both: n for both, n in count_codes(pair).items() if both[0] not in ignored})
    if not tally:
        raise SpcliError(f"{paths[1]} has no points to compare")
    codes, confusion = as_confusion(tally)
    columns = {
        "class": np.array(codes),
        "in_a": confusion.predicted,
        "in_b": confusion.points,
        "in_both": confusion.counts.diagonal(),
        "iou": confusion.iou,
    }
    agrees = confusion.counts.trace() == tally.total()
    return {
        "verdict": "identical" if agrees else "mismatch",
        "first_difference": None if agrees else pair.fields[0],
        "tensors": [],
        "fields": list(pair.fields),
        "points": tally.total(),
        "accuracy": confusion.accuracy,
        "mean_iou": float(confusion.iou.mean()),
        "classes": [{key: v[i].item() for key, v in columns.items()} for i in range(len(codes))],
        "confusion": confusion.counts[:, :-1].T.tolist(),
    }
