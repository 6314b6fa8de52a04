"""Noise and withheld points. The oracle is the same cloud without them."""

import laspy
import numpy as np
import pytest
from support.jobs import UNET, terrain, write_las
from support.networks import write_config

import spcli

POINTS = 600
CLASSES = np.resize([2, 7, 6, 18, 9, 2, 2], POINTS)
WITHHELD = np.arange(POINTS) % 11 == 0
HELD = WITHHELD | (CLASSES == 7) | (CLASSES == 18)


@pytest.fixture(autouse=True)
def _a_classifier(_in_an_empty_folder):
    classes = {"names": ["a", "b", "c", "d"], "asprs": [3, 4, 5, 13]}
    write_config(UNET, voxelize={"size": 0.5, "features": ["z", "intensity"]}, classes=classes)


def write(name, rows=slice(None), point_format=7):
    points = terrain(0, POINTS, (8, 6))[rows]
    write_las(name, points, point_format, classification=CLASSES[rows], withheld=WITHHELD[rows])


@pytest.mark.parametrize("tiling", [[], ["--tile", 4]])
@pytest.mark.parametrize(("point_format", "further"), [(7, []), (1, [6, 9])])
def test_they_keep_their_class_and_change_no_other(cli, tiling, point_format, further):
    held = HELD | np.isin(CLASSES, further)
    write("in.las", point_format=point_format)
    write("clean.las", ~held, point_format)
    keep = ["--keep-classes", ",".join(map(str, further))] if further else []
    (file,) = cli("run", "net.yaml", "in.las", *keep, *tiling, "-o", "o.las", "--json").json[
        "files"
    ]
    cli("run", "net.yaml", "clean.las", "-o", "want.las")
    got, want = laspy.read("o.las"), laspy.read("want.las")
    np.testing.assert_array_equal(np.array(got.classification)[held], CLASSES[held])
    np.testing.assert_array_equal(got.withheld, WITHHELD)
    for name in ("classification", "confidence"):
        np.testing.assert_array_equal(np.array(got[name])[~held], want[name])
    assert (file["point_counts"]["held_back"], file["point_counts"]["cropped"]) == (held.sum(), 0)


def test_they_are_counted_apart_from_cropped_points(cli):
    write("in.las")
    inside = np.array(laspy.read("in.las").x) < 1.005
    run = "run", "net.yaml", "in.las", "--crop", "-9,-9,-9,1.005,9,9"
    counts = cli(*run, "--json").json["files"][0]["point_counts"]
    assert (counts["cropped"], counts["held_back"]) == ((~inside).sum(), (HELD & inside).sum())


def test_other_formats_and_python(cli):
    write("in.las")
    cli("convert", "in.las", "in.ply")
    for name in ("in.las", "in.ply"):
        cli("run", "net.yaml", name, "-o", "o.parquet")
        assert (spcli.read_cloud("o.parquet")["classification"][HELD] == CLASSES[HELD]).all()
        voxels = spcli.Model.load("net.yaml").voxelize(spcli.read_cloud(name))
        np.testing.assert_array_equal(voxels.point_voxel < 0, HELD)


def test_codes_of_another_scheme_are_no_noise():
    fields = dict(zip(["x", "y", "z", "intensity"], terrain(0, POINTS, (8, 6)).T, strict=True))
    cloud = spcli.PointCloud(fields | {"classification": CLASSES})
    assert spcli.Model.load("net.yaml").voxelize(cloud).counts.kept == POINTS


def test_none_labels_every_point(cli):
    write("in.las")
    cli("run", "net.yaml", "in.las", "--keep-classes", "none", "-o", "o.las")
    assert set(np.array(laspy.read("o.las").classification)) <= {3, 4, 5, 13}
    for codes in ("256", "7,", "noise"):
        cli.refuses("run", "net.yaml", "in.las", "--keep-classes", codes, says=["--keep-classes"])
