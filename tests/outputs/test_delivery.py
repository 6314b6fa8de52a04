from pathlib import Path

import laspy
import numpy as np
import pytest
from support.jobs import UNET, outputs, redone, terrain, write_las
from support.networks import write_config

CORNER = (770_000, 6_277_000, 0)


@pytest.fixture
def config():
    classes = {"names": list("abcd"), "asprs": [2, 3, 6, 64], "asprs_fallback": 1}
    return write_config(UNET, voxelize={"size": 0.5, "features": ["intensity"]}, classes=classes)


def survey(path, point_format=3, **fields):
    rows = terrain(0, 900)
    fields = {"classification": np.full(len(rows), 6), "gps_time": np.arange(900.0)} | fields
    return write_las(path, rows, point_format, CORNER, **fields)


@pytest.mark.parametrize(("version", "before", "after"), [("1.4", 3, 7), ("1.2", 6, 1)])
def test_a_delivery_is_as_demanded_whole_and_in_parts(
    cli, config, monkeypatch, version, before, after
):
    given = laspy.read(survey("in.laz", before))
    demands = ("--extra-fields", "none", "--las-version", version, "--scale", "0.001")
    demands += ("--crs", "EPSG:2154", "--relabel-box", "770000,6277000,770008,6277005")
    cli("run", config, "--seed=0", "--seed=0", "in.laz", "--las-version", version, "-o", "all.laz")
    cli("run", config, "--seed=0", "--seed=0", "in.laz", *demands, "-o", "whole.laz")
    monkeypatch.setattr("spcli.jobs.tiling.stored.POINTS_AT_ONCE", 400)
    cli("run", config, "--seed=0", "--seed=0", "in.laz", *demands, "--tile", 15, "-o", "tiled.laz")
    assert Path("whole.laz").read_bytes() == Path("tiled.laz").read_bytes()
    las = laspy.read("whole.laz")
    assert (str(las.header.version), las.point_format.id) == (version, after)
    assert las.point_format.num_extra_bytes == 0
    assert las.header.scales.tolist() == [0.001] * 3
    assert las.header.parse_crs().to_epsg() == 2154
    assert np.array_equal(las.X, given.X * 10) and np.array_equal(las.gps_time, given.gps_time)
    inside = (given.X >= 0) & (given.X < 800) & (given.Y >= 0) & (given.Y < 500)
    assert 0 < inside.sum() < len(inside)
    expected = np.where(inside, laspy.read("all.laz").classification, 6)
    assert np.array_equal(las.classification, expected)


def test_each_demand_counts_in_resuming(cli, config):
    survey("in/a.laz")
    command = ("run", config, "--seed=0", "--seed=0", "in", "--format", "laz", "-o", "out")
    demands = ["--extra-fields=input", "--scale=0.1", "--crs=2154", "--las-version=1.4"]
    for demand in (*demands, "--relabel-box=0,0,1,1", "--relabel-all"):
        command += (demand,)
        assert redone(cli, *command) == ["a"]
    assert redone(cli, *command) == []


def test_convert_fills_a_folder_and_info_describes_it(cli):
    survey("in/a.las", scan_angle_rank=np.full(900, -12))
    survey("in/deep/b.las")
    command = ("convert", "in", "in/out", "--format", "laz", "--las-version", "1.4")
    for _ in range(2):
        files = cli(*command, "--crs", "EPSG:2154+5720", "--json").json["files"]
        assert [file["losses"] for file in files] == [[], []]
    assert set(outputs("in/out")) == {"a.laz", "deep/b.laz"}
    assert set(laspy.read("in/out/a.laz").scan_angle) == {-2000}
    (file,) = cli("info", "in/out/a.laz", "--json").json["files"]
    facts = [file[key] for key in ("las_version", "point_format", "epsg", "vertical_epsg")]
    assert facts == ["1.4", 7, 2154, 5720]
    assert file["density"] == pytest.approx(900 / 24 / 17, rel=0.05)
    assert file["classes"] == [
        {"field": "classification", "code": 6, "name": "building", "points": 900}
    ]
    cli("convert", "in/out/a.laz", "back.las", "--las-version", "1.2", "--crop=0,0,770000,9e6")
    back = laspy.read("back.las")
    assert len(back) == (laspy.read("in/a.las").X < 0).sum()
    assert (back.header.parse_crs().to_epsg(), set(back.scan_angle_rank)) == (2154, {-12})


def test_demands_that_cannot_be_met(cli, config):
    survey("in.laz", 6, classification=np.full(900, 64))
    cli.refuses("convert", "in.laz", "o.laz", "--las-version", "1.2", says=["0 to 31", "64"])
    cli.refuses("convert", "in.laz", "o.laz", "--scale", "1e-9", says=["32 bits"])
    cli.refuses("convert", "in.laz", "o.ply", "--scale", "0.1", says=[".laz"])
    cli.refuses("convert", "in.laz", "o.laz", "--crs", "EPSG:1", says=["known CRS"])
    run = ("run", config, "--seed=0", "--seed=0", "in.laz", "--extra-fields", "none", "-o", "o.laz")
    cli.refuses(*run, "--label-field", "mine", says=["leave out the results"])
