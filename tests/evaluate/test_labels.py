"""A model is scored on what it answered, and never on what `run` copied from the input.

The model calls every point ground. Six of the twelve points that it is asked about are ground, and
the others are buildings. So it has the IoUs 1/2 and 0, wherever its classes were written.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.jobs import write_las
from support.networks import write_config

from spcli.cli.truth_options import TruthOptions
from spcli.evaluate.scores import NO_CLASS

FIXTURES = Path(__file__).parents[1] / "fixtures/labelled1"
CODES = [2, 6] * 6 + [7, 7, 9, 9, 2]  # The last point is withheld.
RUN = ("run", "net.yaml", "true.las")
ONLY_STANDARD = ("--extra-fields", "none")


def configure(**classes):
    layers = [{"name": "s", "op": "linear", "out": 2, "bias": True}]
    classes = {"names": ["ground", "building"], **classes}
    grid = {"size": 1, "features": ["1"]}
    write_config(layers, "net.yaml", voxelize=grid, classes=classes, weights="w.safetensors")


@pytest.fixture(autouse=True)
def _useless_model(_in_an_empty_folder):
    weights = {"s.weight": np.zeros((2, 1), np.float32), "s.bias": np.float32([1, 0])}
    save_file(weights, "w.safetensors")
    configure(asprs=[2, 6])
    rows = np.zeros((len(CODES), 4)) + np.arange(len(CODES))[:, None] * [1, 0, 0, 0] + 0.5
    withheld = np.arange(len(CODES)) == len(CODES) - 1
    write_las("true.las", rows, classification=np.array(CODES), withheld=withheld)


def ious(cli, predicted, *options):
    report = cli("evaluate", predicted, "true.las", *options, "--json").json
    return {each["name"]: each["iou"] for each in report["classes"]}


@pytest.mark.parametrize(
    ("target", "options"),
    [
        *((f"out.{suffix}", ()) for suffix in ("laz", "ply", "pcd", "parquet", "csv")),
        ("out.laz", ONLY_STANDARD),
        ("out.ply", ("--extra-fields", "input")),
    ],
)
def test_noise_water_and_withheld_points_do_not_count(cli, target, options):
    cli(*RUN, "-o", target, *options)
    assert ious(cli, target) == {"2": 1 / 2, "6": 0}
    assert ious(cli, target, "--classes", "net.yaml") == {"ground": 1 / 2, "building": 0}
    assert (
        cli("compare", target, "true.las", "--labels", "--json", code=1).json["mean_iou"] == 1 / 4
    )
    (cloud,) = TruthOptions().evaluation(None).judged_clouds(target, "true.las")
    assert cloud["true"].tolist() == [*CODES[:12], *[NO_CLASS] * 5]


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("out.laz", ("--label-field", "pred")),
        ("out.csv", ("--label-field", "pred")),
        ("out.laz", ("--label-field", "pred", "--extra-fields", "input")),
        ("out.laz", ("--label-field", "user_data", *ONLY_STANDARD)),
    ],
)
def test_the_field_that_run_wrote_is_scored(cli, target, options):
    cli(*RUN, "-o", target, *options)
    assert ious(cli, target, "--ignore", 9) == {"2": 1 / 2, "6": 0}
    assert ious(cli, target, "--classes", "net.yaml") == {"ground": 1 / 2, "building": 0}


@pytest.mark.parametrize("target", ["out.laz", "out.csv"])
@pytest.mark.parametrize("options", [(), ("--label-field", "pred")])
def test_a_config_without_asprs_is_scored_on_its_labels(cli, target, options):
    configure(truth=[2, 6])
    cli(*RUN, "-o", target, *options)
    assert ious(cli, target, "--classes", "net.yaml") == {"ground": 1 / 2, "building": 0}
    assert max(ious(cli, target).values()) == 0


@pytest.mark.parametrize("fields", [(), ONLY_STANDARD])
def test_points_outside_the_box_and_of_kept_classes_do_not_count(cli, fields):
    cli(*RUN, "-o", "box.laz", "--relabel-box", "0,-1,3,1", *fields)
    assert ious(cli, "box.laz") == {"2": 2 / 3, "6": 0}
    cli(*RUN, "-o", "kept.laz", "--keep-classes", 6, *fields)
    assert ious(cli, "kept.laz") == {"2": 1}


@pytest.mark.parametrize("target", ["out.laz", "out.ply", "out.parquet", "out.csv"])
def test_an_output_of_channels_has_no_classes_to_score(cli, target):
    cli(*RUN, "-o", target, "--channels", "s")
    cli.refuses("evaluate", target, "true.las", says=["--channels", "--label-field"])
    cli.refuses("view", target, "--truth", "true.las", "-o", "map.png", says=["--channels"])
    assert set(ious(cli, target, "--label-field", "classification").values()) == {1}
    cli(*RUN, "-o", "classes.laz")  # As the truth, its copy is as good as the original.
    assert cli("evaluate", "classes.laz", target, "--json").json["mean_iou"] == 1 / 4


def test_channels_are_refused_against_any_truth_and_keep_an_earlier_runs_classes(cli):
    cli(*RUN, "-o", "classes.laz")
    cli(*RUN, "-o", "channels.laz", "--channels", "s")
    cli.refuses("compare", "channels.laz", "classes.laz", "--labels", says=["--channels"])
    cli("run", "net.yaml", "classes.laz", "-o", "both.laz", "--channels", "s")
    assert ious(cli, "both.laz") == {"2": 1 / 2, "6": 0}


def test_points_outside_the_models_range_are_misses(cli):
    cli(*RUN, "-o", "out.laz", "--set", "voxelize.range=[0,0,0,1,1,1]")
    assert ious(cli, "out.laz") == {"2": 1 / 6, "6": 0}


@pytest.mark.filterwarnings("ignore::spcli.errors.SpcliWarning")
def test_a_named_field_is_found_in_a_las_file_that_lost_its_record(cli):
    configure(truth=[2, 6])
    cli(*RUN, "-o", "out.las", "--label-field", "pred")
    Path("out.las").write_bytes(Path("out.las").read_bytes().replace(b"labelling=", b"_" * 10))
    assert ious(cli, "out.las", "--classes", "net.yaml") == {"ground": 1 / 2, "building": 0}


def test_two_runs_are_compared_by_what_they_wrote(cli):
    cli(*RUN, "-o", "a.laz", "--label-field", "pred")
    cli(*RUN, "-o", "b.laz", "--label-field", "pred", "--set", "classes.asprs=[6,2]")
    assert cli("compare", "a.laz", "b.laz", "--labels", "--json", code=1).json["accuracy"] == 0


@pytest.mark.parametrize("name", ["plain", "pred", "no_asprs", "standard_fields"])
def test_files_without_a_record_of_the_run_are_scored_alike(cli, name):
    """The release a68ff32 wrote them with this model. It took water for ground."""
    shutil.copy(FIXTURES / f"{name}.laz", "out.laz")
    configure(**({"truth": [2, 6]} if name == "no_asprs" else {"asprs": [2, 6]}))
    assert ious(cli, "out.laz", "--classes", "net.yaml") == {"ground": 1 / 2, "building": 0}
    if name != "no_asprs":
        assert ious(cli, "out.laz") == {"2": 6 / 14, "6": 0, "9": 0}


@pytest.mark.parametrize("field", ["user_data", "point_source_id"])
def test_copied_classes_are_refused_where_a_standard_field_holds_the_result(cli, field):
    cli(*RUN, "-o", "out.las", "--label-field", field, *ONLY_STANDARD)
    Path("out.las").write_bytes(Path("out.las").read_bytes().replace(b"labelling=", b"_" * 10))
    cli.refuses("evaluate", "out.las", "true.las", says=[f"'{field}'", "a copy", "--label-field"])
    fields = "--label-field", field, "--label-field", "classification"
    assert ious(cli, "out.las", *fields, "--classes", "net.yaml")["ground"] == 1 / 2
