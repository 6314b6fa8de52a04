"""Tuning on labels that leave classes open keeps what the model knew."""

from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file

import spcli
from spcli.backends.devices import open_device
from spcli.config.schema import Classes
from spcli.inputs.grid import VoxelSettings, make_grid
from spcli.inputs.voxelize import voxelize
from spcli.training.crops import Crop
from spcli.training.start import load_start
from spcli.training.store import Labels
from spcli.training.teacher import Teacher

GROUND, LOW, HIGH, BUILDING, OTHER, WATER = range(6)
KNOWN = (GROUND, LOW, HIGH, BUILDING, OTHER)
CLASSES = Classes(source="", names=tuple("glhbow"), asprs=(2, 3, 5, 6, 1, 9))
TEACHER = Teacher(CLASSES, KNOWN, [(index,) for index in range(6)])


def crop_of(labels, heights=0.0):
    """Points in a row, 1 m apart."""
    x = np.arange(len(labels), dtype=float)
    cloud = spcli.PointCloud({"x": x, "y": x * 0, "z": x * 0 + heights})
    voxels = voxelize(cloud, make_grid(VoxelSettings(size=0.125)), open_device())
    counts = Counter(label for label in labels if label >= 0)
    return Crop(voxels, np.array(labels), [Labels([], True, counts)])


def allowed(labels, answers, heights=0.0):
    sets, targets = TEACHER.targets(crop_of(labels, heights), np.array(answers))
    return [set(sets[target]) if target >= 0 else None for target in targets]


def test_code_1_may_be_any_known_class_that_its_cloud_lacks():
    assert allowed([GROUND, OTHER], [LOW, HIGH]) == [{GROUND}, {LOW, HIGH, BUILDING, OTHER}]
    assert allowed([GROUND, BUILDING, WATER, OTHER], [HIGH] * 4)[1:] == [
        *({BUILDING}, {WATER}, {LOW, HIGH, OTHER})
    ]
    assert allowed([*KNOWN], [BUILDING] * 5) == [{index} for index in KNOWN]


def test_one_code_of_vegetation_may_be_any_height():
    assert allowed([GROUND, HIGH], [GROUND, BUILDING]) == [{GROUND}, {LOW, HIGH}]


def test_unlabelled_points_hold_only_the_lacking_classes():
    assert allowed([GROUND, -1, -1], [GROUND, GROUND, BUILDING]) == [{GROUND}, None, {*KNOWN}]


def test_an_answer_that_the_config_dropped_leaves_the_label_as_it_is():
    dropped = WATER + 1
    assert allowed([GROUND, OTHER, -1], [dropped] * 3) == [{GROUND}, {OTHER}, None]


def test_the_starting_model_still_scores_the_dropped_classes():
    classes = "classes={names: [building, water, ground], asprs: [6, 9, 2]}"
    network, start = load_start("airborne@1", None, 0, ["params.classes=3", classes], None)
    config, weights = start.with_dropped_classes(network)
    trained = load_file(network.config.weights)["scores.weight"]
    assert start.known_classes == (0, 2) and config.layers[-1].out == 7
    np.testing.assert_array_equal(
        np.delete(weights["scores.weight"], 1, 0), trained[[4, 0, 1, 2, 3, 5]]
    )


def test_a_class_in_the_place_of_another_is_not_held():
    names = "classes.names=[ground, building, vegetation, water, other]"
    start = load_start("street", None, 0, [names, "classes.asprs=[2, 6, 5, 9, 1]"], None)[1]
    assert start.is_whole and start.known_classes == (0, 1, 2, 4)


def test_thin_ground_excuses_the_rest_of_the_ground_but_no_roof():
    thin = allowed([GROUND, OTHER, OTHER, OTHER, GROUND], [GROUND] * 5, [0, 0.5, 0.7, 4, 1])
    assert [GROUND in each for each in thin] == [True, True, True, False, True]
    assert GROUND not in allowed([GROUND] * 4 + [OTHER], [GROUND] * 5)[-1]


def test_validation_counts_an_open_class_as_the_labels_own():
    crop = crop_of([GROUND, OTHER, OTHER, OTHER], [0, 0, 5, 5])
    sets, widened = TEACHER.targets(crop, np.array([GROUND, GROUND, HIGH, HIGH]))
    predicted = np.array([HIGH, GROUND, BUILDING, GROUND])
    targets, predicted = TEACHER.as_labelled(crop.targets, predicted, sets, widened)
    assert targets.tolist() == [GROUND, -1, OTHER, OTHER]
    assert predicted[[0, 2, 3]].tolist() == [HIGH, OTHER, GROUND]


def ious(cli, model):
    cli("run", model, "other.npz", "-o", "found.ply")
    report = cli("evaluate", "found.ply", "other.npz", "--classes", "airborne@1", "--json").json
    return np.array([each["iou"] for each in report["classes"] if each["name"] != "other"])


@pytest.mark.slow
def test_thin_ground_and_code_1_cost_no_class_its_score_elsewhere(cli):
    survey = spcli.read_cloud("sample:survey")
    is_west, codes = survey["x"] < 0, survey["classification"]
    np.savez("other.npz", **survey.take(~is_west).fields)
    thin = np.where((codes == 2) & (np.arange(len(codes)) % 10 == 0), 2, 1)
    np.savez(
        "tile.npz", **{k: v[is_west] for k, v in (survey.fields | {"classification": thin}).items()}
    )
    tune = ("train", "airborne@1", "tile.npz", "--set=training.voxels=4000")
    tune += ("--steps", 20, "--set=training.rate=0.02", "--threads", 1)
    assert "The data lacks low vegetation" in cli(*tune, "-o", "held").out
    cli(*tune, "--trust-labels", "-o", "trusting")
    before = ious(cli, "airborne@1")
    assert (before - ious(cli, "held/model.yaml")).max() < 0.05
    assert (before - ious(cli, "trusting/model.yaml")).max() > 0.2
