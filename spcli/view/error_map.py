"""The error map: where predicted classes differ from the truth."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.colors import to_rgb

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError
from spcli.evaluate.classes import NO_CLASS, ClassMap
from spcli.evaluate.scores import Evaluation
from spcli.view.colors import Coloring, box_color

JUDGED_FIELDS = ("true", "predicted")
_MOST_KINDS = 8
_RIGHT, _NOT_COUNTED, _OTHER_ERRORS = map(to_rgb, ("#c4c4c4", "#f0ead6", "#000000"))


def judged_clouds(evaluation: Evaluation, pairs: Sequence[tuple[str, str]]) -> Iterator[PointCloud]:
    """The points of each pair of files, with their true and their predicted class."""
    for predicted, truth in pairs:
        pair = evaluation.open(predicted, truth)
        for part in pair.parts():
            if part.xyz is None:
                raise SpcliError(
                    f"neither {predicted} nor {truth} has positions", "Name the scan as the truth."
                )
            codes, index = _distinct_pairs(part.true, part.predicted)
            classes = np.array([evaluation.classes_of(*both, pair.fields) for both in codes])
            columns = (*part.xyz.T, *classes.reshape(-1, 2)[index].T)
            fields = dict(zip((*AXIS_NAMES, *JUDGED_FIELDS), columns, strict=True))
            yield PointCloud(fields, predicted)


def _distinct_pairs(a: Array, b: Array) -> tuple[list[tuple[int, int]], Array]:
    values, place = np.unique(np.concatenate([a, b]), return_inverse=True)
    pairs, index = np.unique(place[: len(a)] * len(values) + place[len(a) :], return_inverse=True)
    firsts, seconds = (values[side].tolist() for side in np.divmod(pairs, max(len(values), 1)))
    return list(zip(firsts, seconds, strict=True)), index


def by_error(cloud: PointCloud, classes: ClassMap) -> Coloring:
    """The commonest kinds of error get a colour each, and are drawn in front of the rest."""
    true, predicted = (cloud[name] for name in JUDGED_FIELDS)
    counted = true != NO_CLASS
    wrong = counted & (true != predicted)
    colors = np.where(counted[:, None], _RIGHT, _NOT_COUNTED)
    kinds, index = _distinct_pairs(true[wrong], predicted[wrong])
    counts, points = np.bincount(index), max(counted.sum(), 1)
    legend = {f"right ({(counted & ~wrong).sum() / points:.1%})": _RIGHT}
    color_of_kind = np.tile(_OTHER_ERRORS, (len(kinds), 1))
    for position, kind in enumerate(np.argsort(-counts, kind="stable")[:_MOST_KINDS]):
        was, given = ("no class" if key == NO_CLASS else classes.name(key) for key in kinds[kind])
        color_of_kind[kind] = color = box_color(position)
        legend[f"{was} taken for {given} ({counts[kind] / points:.1%})"] = color
    colors[wrong] = color_of_kind[index]
    if len(kinds) > _MOST_KINDS:
        legend["other errors"] = _OTHER_ERRORS
    if not counted.all():
        legend["not counted"] = _NOT_COUNTED
    return Coloring("errors against the truth", colors, legend, in_front=wrong)
