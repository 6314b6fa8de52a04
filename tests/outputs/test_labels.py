"""Which points and fields `run` changes. Held-back points are judged by a cloud without them."""

from pathlib import Path

import laspy
import numpy as np
import pytest
from support.jobs import UNET, terrain, write_las
from support.networks import write_config

import spcli
from spcli.data.cloud import Labelling

RUN = ("run", "net.yaml", "--seed", 0)
POINTS = 600
CLASSES = np.resize([2, 7, 6, 18, 9, 2, 2], POINTS)
WITHHELD = np.arange(POINTS) % 11 == 0
HELD = WITHHELD | (CLASSES == 7) | (CLASSES == 18)


@pytest.fixture(autouse=True)
def _a_classifier(_in_an_empty_folder):
    classes = {"names": ["a", "b", "c", "d"], "asprs": [2, 4, 5, 13]}
    write_config(UNET, voxelize={"size": 0.5, "features": ["z", "intensity"]}, classes=classes)


def write(name, rows=slice(None), point_format=7):
    points = terrain(0, POINTS, (8, 6))[rows]
    write_las(name, points, point_format, classification=CLASSES[rows], withheld=WITHHELD[rows])


@pytest.mark.parametrize("tiling", [[], ["--tile", 4]])
@pytest.mark.parametrize(("point_format", "further"), [(7, []), (1, [5, 6])])
def test_held_back_points_change_no_other_and_kept_ones_do(cli, tiling, point_format, further):
    held = HELD | np.isin(CLASSES, further)
    write("in.las", point_format=point_format)
    write("clean.las", ~HELD, point_format)
    keep = ["--relabel-all", "--keep-classes", ",".join(map(str, further))] if further else []
    (file,) = cli(*RUN, "in.las", *keep, *tiling, "-o", "o.las", "--json").json["files"]
    cli(*RUN, "clean.las", *keep[:1], "-o", "want.las")
    got, want = laspy.read("o.las"), laspy.read("want.las")
    np.testing.assert_array_equal(np.array(got.classification)[held], CLASSES[held])
    np.testing.assert_array_equal(got.withheld, WITHHELD)
    for name in ("classification", "confidence"):
        np.testing.assert_array_equal(np.array(got[name])[~held], want[name][~held[~HELD]])
    assert (file["point_counts"]["held_back"], file["point_counts"]["cropped"]) == (HELD.sum(), 0)


def test_held_back_points_are_counted_apart_from_cropped_points(cli):
    write("in.las")
    inside = np.array(laspy.read("in.las").x) < 1.005
    run = *RUN, "in.las", "--crop", "-9,-9,-9,1.005,9,9"
    counts = cli(*run, "--json").json["files"][0]["point_counts"]
    assert (counts["cropped"], counts["held_back"]) == ((~inside).sum(), (HELD & inside).sum())


def test_other_formats_and_python(cli):
    write("in.las")
    cli("convert", "in.las", "in.ply")
    for name in ("in.las", "in.ply"):
        cli(*RUN, name, "-o", "o.parquet")
        assert (spcli.read_cloud("o.parquet")["classification"][HELD] == CLASSES[HELD]).all()
        voxels = spcli.Model.load("net.yaml").voxelize(spcli.read_cloud(name))
        np.testing.assert_array_equal(voxels.point_voxel < 0, HELD)


def test_codes_of_another_scheme_are_no_noise():
    fields = dict(zip(["x", "y", "z", "intensity"], terrain(0, POINTS, (8, 6)).T, strict=True))
    cloud = spcli.PointCloud(fields | {"classification": CLASSES})
    assert spcli.Model.load("net.yaml").voxelize(cloud).counts.kept == POINTS


def test_none_labels_every_point(cli):
    write("in.las")
    cli(*RUN, "in.las", "--keep-classes", "none", "-o", "o.las")
    assert set(np.array(laspy.read("o.las").classification)) <= {2, 4, 5, 13}
    for codes in ("256", "7,", "noise"):
        cli.refuses(*RUN, "in.las", "--keep-classes", codes, says=["--keep-classes"])


@pytest.mark.parametrize("flags", [[], ["--extra-fields", "none"], ["--tile", 4]])
@pytest.mark.parametrize(("point_format", "name"), [(1, "o.las"), (7, "o.laz")])
def test_a_class_that_the_model_cannot_give_stays(cli, flags, point_format, name):
    before, points = np.resize([0, 1, 2, 9, 12, 6, 13], POINTS), terrain(0, POINTS, (8, 6))
    write_las("in.las", points, point_format, classification=before)
    write_las("blank.las", points, point_format)
    cli(*RUN, "blank.las", "-o", "want.las")
    cli(*RUN, "in.las", *flags, "-o", name)
    cli(*RUN, "in.las", *flags, "--relabel-all", "-o", "all.las")
    want, got, stays = laspy.read("want.las"), laspy.read(name), np.isin(before, [9, 12, 6])
    np.testing.assert_array_equal(got.classification, np.where(stays, before, want.classification))
    np.testing.assert_array_equal(laspy.read("all.las").classification, want.classification)
    if "none" not in flags:
        np.testing.assert_array_equal(got.confidence, np.where(stays, 0, want.confidence))


def test_another_field_takes_every_prediction(cli):
    write("in.las")
    cli(*RUN, "in.las", "--label-field", "pred", "-o", "o.las")
    got = laspy.read("o.las")
    np.testing.assert_array_equal(got.classification, CLASSES)
    assert set(got.pred[~HELD]) <= {2, 4, 5, 13}


@pytest.mark.parametrize("suffix", ["las", "ply", "csv"])
def test_running_on_an_output_keeps_one_original(cli, suffix):
    write("0.las")
    cli(*RUN, "0.las", "-o", f"1.{suffix}")
    cli(*RUN[:-1], 1, f"1.{suffix}", "-o", f"2.{suffix}")
    cli(*RUN[:-1], 1, "0.las", "-o", f"want.{suffix}")
    got, want = (spcli.read_cloud(f"{name}.{suffix}") for name in ("2", "want"))
    assert set(got.fields) == set(want.fields)
    np.testing.assert_array_equal(got["original_classification"], CLASSES)
    np.testing.assert_array_equal(got["classification"], want["classification"])


def test_another_programs_fields_are_kept_as_originals(cli):
    columns = dict(zip(["x", "y", "z", "intensity"], terrain(0, POINTS).T, strict=True))
    np.savez("in.npz", **columns, label=CLASSES, confidence=CLASSES / 20)
    cli(*RUN, "in.npz", "-o", "o.parquet")
    got = spcli.read_cloud("o.parquet")
    np.testing.assert_array_equal(got["original_label"], CLASSES)
    np.testing.assert_array_equal(got["original_confidence"], CLASSES / 20)


def test_classes_from_random_weights_need_a_seed(cli):
    write("in.las")
    cli.refuses("run", "net.yaml", "in.las", "-o", "o.las", says=["random", "--seed", "-w"])
    assert not Path("o.las").exists()
    cli("run", "net.yaml", "in.las", "--channels", "input:0", "-o", "values.las")
    cli("run", "net.yaml", "in.las", "-o", "unstated.npz")
    cli(*RUN, "in.las", "-o", "stated.npz")
    unstated, stated = (
        spcli.read_results(f"{name}.npz").tensors for name in ("unstated", "stated")
    )
    for name, tensor in stated.items():
        np.testing.assert_array_equal(unstated[name].features, tensor.features)


def test_an_output_says_what_the_model_wrote(cli):
    write("in.las")
    flags = ("--extra-fields", "none", "--keep-classes", 6, "--relabel-box", "0,0,1,1")
    cli(*RUN, "in.las", *flags, "-o", "o.las")
    record = Labelling("classification", (2, 4, 5, 13), (6,), (0, 0, 1, 1))
    assert spcli.read_cloud("o.las").details.labelling == record
    for name, expected in (("o.las", record), ("in.las", Labelling(""))):
        cli(*RUN, name, "--channels", "input:0", "-o", "values.las")
        assert spcli.read_cloud("values.las").details.labelling == expected


def test_results_of_a_cloud_without_classes_get_no_original(cli):
    terrain(0, POINTS).tofile("0.bin")
    cli(*RUN, "0.bin", "--fields", "x,y,z,intensity", "-o", "1.ply")
    cli(*RUN, "1.ply", "-o", "2.ply")
    assert Path("1.ply").read_bytes() == Path("2.ply").read_bytes()
