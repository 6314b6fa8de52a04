"""What a label leaves open when a model is tuned. There the starting model's answers stand in.

Surveys label unevenly. Code 1 may hold all that is not ground, and ground may be a thin subset.
Taken as they stand, such labels would teach a model to forget the rest.
"""

import math
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from spcli.config.config import Config
from spcli.config.schema import Classes
from spcli.data.asprs import GROUND, UNCLASSIFIED, VEGETATION
from spcli.data.tensor import Array
from spcli.errors import SpcliError, collecting_warnings
from spcli.evaluate.confusion import tally_of
from spcli.inputs.reader import CloudReader
from spcli.resources import bundled
from spcli.training.crops import Crop
from spcli.training.store import Labels, Store, StoredCloud

ClassSet = tuple[int, ...]

_LEAST_SHARE = 0.001  # A cloud lacks a class that has less of its labelled points.
_MOST_UNLABELLED_GROUND = 0.25  # A crop with a larger share has thinly labelled ground.
_GROUND_NEIGHBOURS, _GROUND_REACH, _GROUND_BAND = 4, 10.0, 0.3  # The last two in metres.
_SIMULATORS = {"survey": "survey", "sweep": "street"}
_STEPS_PER_SCAN, _MOST_SCANS = 10, 60
_CODES_BY_NAME = {"ground": GROUND, "other": UNCLASSIFIED, "unclassified": UNCLASSIFIED}


def rehearsal(config: Config, folder: Path) -> list[StoredCloud]:
    """Simulated scans of the kind that the config expects, stored in `folder` without labels.

    They keep showing the model what the user's clouds do not contain at all, such as buildings.
    """
    if config.expects is None or config.grid is None:
        return []
    count = min(math.ceil(config.training.steps / _STEPS_PER_SCAN), _MOST_SCANS)
    script, scans = bundled("samples", ".py")["simulate"], folder / "simulated"
    kind = _SIMULATORS[config.expects]
    command = [sys.executable, str(script), kind, str(scans), f"--count={count}"]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise SpcliError(f"{scans}: simulating scans failed: {done.stderr.strip()[-200:]}")
    clouds = []
    for source in CloudReader().sources([str(scans)]).items:
        absent = {*config.grid.field_names} - {*CloudReader().read_as_it_is(source).fields}
        reader = CloudReader(fields=dict.fromkeys(sorted(absent), "0"))
        with collecting_warnings():  # They are not about the user's data.
            clouds.append(Store(folder, config, reader, None, range(256), strict=False).add(source))
    return [replace(cloud, labelled=cloud.points) for cloud in clouds if cloud.blocks]


class Teacher:
    """Widens the labels of crops to the sets of classes that they may stand for.

    Args:
        classes: The config's.
        known: The classes that the starting model can give.
        sets: The sets of classes that the crops' targets index.
    """

    def __init__(self, classes: Classes, known: ClassSet, sets: Sequence[ClassSet]) -> None:
        self.known, self._sets = known, sets
        self._codes = classes.asprs or [_CODES_BY_NAME.get(name) for name in classes.names]

    def lacking(self, labels: Labels) -> ClassSet:
        """The known classes that a cloud's labels lack."""
        least = _LEAST_SHARE * labels.points.total()
        common = (target for target, points in labels.points.items() if points >= least)
        present = {index for target in common for index in self._sets[target]}
        return tuple(index for index in self.known if index not in present)

    def targets(self, crop: Crop, answers: Array) -> tuple[list[ClassSet], Array]:
        """The crop's sets of classes, each with its label's own class first, and its targets.

        `answers` has the starting model's class for each point. The last set is for the points
        whose label says nothing, and whose answer should stay. Where the answer is a class that
        the config dropped or replaced, the label stands as it is.
        """
        sets, targets = list(self._sets), crop.targets.copy()
        samples = np.append(crop.voxels.tensor.coords[:, 0], -1)[crop.voxels.point_voxel]
        is_held, is_known = np.zeros(len(targets), bool), np.isin(answers, self.known)
        for sample, labels in enumerate(crop.labels):
            inside, lacking = samples == sample, self.lacking(labels)
            for target in labels.points:
                if (wider := self._widened(self._sets[target], lacking)) not in sets:
                    sets.append(wider)
                targets[inside & is_known & (crop.targets == target)] = sets.index(wider)
            is_held |= inside & (crop.targets < 0) & np.isin(answers, lacking)
            is_held[self._unlabelled_ground(crop, inside, answers)] = True
        targets[is_held] = len(sets)
        return [*sets, self.known], targets

    def as_labelled(
        self, targets: Array, predicted: Array, sets: Sequence[ClassSet], widened: Array
    ) -> tuple[Array, Array]:
        """Targets and predictions to score, given what the method `targets` made of the crop.

        Held points are left out, and a class that a label leaves open becomes the label's own.
        """
        targets, predicted = np.where(widened == len(sets) - 1, -1, targets), predicted.copy()
        for target, index in tally_of(targets, widened):
            if target >= 0:
                is_open = np.isin(predicted, sets[index][len(self._sets[target]) :])
                predicted[is_open & (targets == target) & (widened == index)] = sets[index][0]
        return targets, predicted

    def _widened(self, members: ClassSet, lacking: ClassSet) -> ClassSet:
        """Code 1 may hold any class that is lacking, and one code all heights of vegetation."""
        codes = {self._codes[index] for index in members}
        added = [index for index in lacking if index not in members]
        if UNCLASSIFIED not in codes:
            plants = VEGETATION if codes & {*VEGETATION} else ()
            added = [index for index in added if self._codes[index] in plants]
        return (*members, *added)

    def _unlabelled_ground(self, crop: Crop, inside: Array, answers: Array) -> Array:
        """The points of one sample that are ground in all but their label, if there are many.

        The starting model calls them ground, and they lie as high as the nearest labelled ground.
        """
        from scipy.spatial import KDTree  # It takes a while to import.

        ground = [index for index, code in enumerate(self._codes) if code == GROUND]
        low = {i for i, code in enumerate(self._codes) if code in (UNCLASSIFIED, VEGETATION[0])}
        labelled = np.flatnonzero(inside & np.isin(crop.targets, ground))
        doubtful = [target for target, members in enumerate(self._sets) if low & {*members}]
        found = np.flatnonzero(inside & np.isin(crop.targets, doubtful) & np.isin(answers, ground))
        fewest = len(labelled) * _MOST_UNLABELLED_GROUND / (1 - _MOST_UNLABELLED_GROUND)
        if not len(labelled) or len(found) <= fewest or crop.voxels.tensor.axes < 3:
            return found[:0]
        places = crop.voxels.tensor.coords[:, 1:4] * np.array(crop.voxels.size[:3])
        anchors, points = (places[crop.voxels.point_voxel[rows]] for rows in (labelled, found))
        _, nearest = KDTree(anchors[:, :2]).query(
            points[:, :2], _GROUND_NEIGHBOURS, distance_upper_bound=_GROUND_REACH
        )
        rises = points[:, 2:] - np.append(anchors[:, 2], np.nan)[nearest]
        is_level = (rises <= _GROUND_BAND).any(axis=1) & (rises >= -_GROUND_BAND).any(axis=1)
        return found.compress(is_level) if is_level.sum() > fewest else found[:0]
