"""Inputs that trained weights were not made for."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.jobs import UNET, terrain, write_las
from support.networks import write_config

import spcli

FEATURES = ["z", {"field": "intensity", "expect": [0, 1]}]


def trained(**grid):
    write_config(UNET, voxelize={"size": 0.5, "features": FEATURES} | grid)
    spcli.Model.load("net.yaml").save_weights("w.npz")
    return "net.yaml", "in.las", "-w", "w.npz"


@pytest.mark.parametrize("tiling", [[], ["--tile", 10]])
def test_a_feature_far_outside_its_range_is_refused_and_the_advice_works(cli, tiling):
    write_las("in.las", terrain(0), intensity=np.arange(3000) * 20)
    run = ("run", *trained(), *tiling, "-o", "out.npz")
    error = cli.refuses(*run, says=["in.las", "'intensity'", "--trust-input"]).err
    assert not Path("out.npz").exists()
    assert cli(*run, "--field", re.search(r"intensity=intensity/\d+", error)[0]).err == ""
    assert "far outside" in cli(*run, "--trust-input").err


def test_what_judges_the_engine_and_random_weights_need_no_trust(cli):
    write_las("in.las", terrain(0, 300, (6, 5)))
    arguments = trained()
    cli("diff", *arguments)
    cli("check", *arguments)
    cli("run", "net.yaml", "in.las", "-o", "out.npz")


def test_voxelizing_first_does_not_hide_it(cli):
    write_las("in.las", terrain(0))
    trained()
    assert "far outside" in cli("voxelize", "in.las", "-c", "net.yaml", "-o", "in.npz").err
    cli.refuses("run", "net.yaml", "in.npz", "-w", "w.npz", says=["'intensity'", "--trust-input"])


def test_in_python():
    trained()
    with pytest.raises(spcli.SpcliError, match="trust_input=True"):
        spcli.Model.load("net.yaml", "w.npz").voxelize(terrain(0))
    with pytest.warns(spcli.SpcliWarning, match="far outside"):
        voxels = spcli.Model.load("net.yaml", "w.npz", trust_input=True).voxelize(terrain(0))
    assert voxels.counts.kept == 3000


@pytest.mark.parametrize(
    "grid",
    [{"range": [-20, -20, -5, 20, 20, 5]}, {"limits": {"min": [-20] * 3, "max": [20] * 3}}],
)
def test_a_cloud_that_lies_elsewhere_is_refused(cli, grid):
    write_las("in.las", terrain(0), corner=(5000, 0, 0))
    run = ("run", *trained(**grid), "--field", "intensity=0")
    cli.refuses(*run, says=["in.las", "--recenter", "--trust-input"])
    assert cli(*run, "--recenter").err == ""


def test_feet_with_heights_in_metres_get_a_warning_until_units_are_stated(cli):
    write_las("plain.las", terrain(0), corner=(6_000_000, 2_100_000, 0))
    write_config([], voxelize={"size": 0.5})
    for crs, is_doubtful in (("EPSG:2227+5703", True), ("EPSG:2227+6360", False)):
        cli("convert", "plain.las", "in.las", "--crs", crs)
        command = ("voxelize", "in.las", "-c", "net.yaml", "-o", "out.npz")
        assert ("--units us-ft" in cli(*command).err) == is_doubtful
        assert cli(*command, "--units", "us-ft,m").err == ""


def test_an_array_has_the_columns_that_the_features_name():
    points = (terrain(0, 400) / [1, 1, 2, 9]).astype(np.float32)
    cloud = spcli.PointCloud(dict(zip(["x", "y", "z", "intensity"], points.T, strict=True)))
    small = ["voxelize.range=0,-3.2,-3,6.4,3.2,1", "voxelize.shape=128,128,41"]
    with spcli.errors.collecting_warnings():
        with pytest.raises(spcli.SpcliError, match=r"boxes would be random\n.*seed=0"):
            spcli.Model.load("second_detector", overrides=small).detect(points)
        model = spcli.Model.load("second_detector", seed=0, overrides=small)
        assert model.detect(points) == model.detect(cloud) != []
        assert model.detect(spcli.PointCloud(points)) == model.detect(cloud)
    with pytest.raises(spcli.SpcliError, match="4 columns: x, y, z, intensity"):
        model.detect(points[:, :3])
    with pytest.raises(spcli.SpcliError, match="not a SparseTensor"):
        model.run(points)


def test_a_cloud_that_only_misses_the_range_is_empty_and_not_refused(cli):
    Path("clouds").mkdir()
    write_las("clouds/behind.las", terrain(0, 3, (5, 5)), corner=(-10, 0, 0))
    write_las("clouds/ahead.las", terrain(0, 300, (5, 5)), corner=(10, 0, 0))
    config, _, *weights = trained(range=[0, -20, -50, 40, 20, 50])
    report = cli("run", config, "clouds", *weights, "--field", "intensity=0", "-o", "out", "--json")
    assert [file["status"] for file in report.json["files"]] == ["ok", "empty"]
