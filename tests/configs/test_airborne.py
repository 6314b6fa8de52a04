"""The trained preset `airborne`, on the simulated sample, which it never trained on."""

import json
import re
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
from support.jobs import write_las
from support.las import run_program

import spcli

ROOT = Path(__file__).parents[2]


def scores(cli, *flags, truth="sample:survey"):
    assert cli("run", "airborne", truth, *flags, "-o", "out.laz").err == ""
    report = cli("evaluate", "out.laz", truth, "--classes", "asprs", "--json").json
    return {each["name"]: each["iou"] for each in report["classes"]}


def test_it_classifies_the_sample(cli):
    iou = scores(cli)
    assert min(iou["ground"], iou["building"], iou["vegetation"]) > 0.8
    assert set(spcli.read_cloud("out.laz")["classification"]) >= {1, 2, 3, 4, 5, 6}
    assert (ROOT / "configs/airborne.safetensors").stat().st_size < 4_000_000


def test_it_takes_a_sparse_survey_on_a_slope_in_feet(cli):
    cloud = spcli.read_cloud("sample:survey")
    (x, y, z), codes = cloud.xyz[::12].T, cloud["classification"][::12]
    feet = np.round(np.stack([x + 9000, y + 4000, z + 0.3 * x + 800]) / 0.3048, 2)
    np.savez("feet.npz", **dict(zip("xyz", feet, strict=True)), classification=codes)
    assert scores(cli, "--units", "ft", "--crs", "EPSG:2994", truth="feet.npz")["ground"] > 0.8


def sample_with_clutter(across=(-4, 0, 4)):
    """Rows for `write_las`, with the true class last. Wires and noise are added to the sample."""
    cloud = spcli.read_cloud("sample:survey")
    rows = np.column_stack([cloud.xyz, cloud["classification"]])
    rng, ground = np.random.default_rng(0), rows[rows[:, 3] == 2]
    low, high = rows.min(axis=0), rows.max(axis=0)
    x = rng.uniform(low[0], high[0], 600)
    y = rows[:, 1].mean() + rng.choice(across, 600)
    wires = np.column_stack([x, y, high[2] + 8 + ((x - x.mean()) / 30) ** 2, np.full(600, 14)])
    echoes, birds = rng.choice(ground, 10) + np.array([[[0, 0, -9, 5]], [[0, 0, 300, 16]]])
    return np.vstack([rows, wires, echoes, birds]).round(2)


def classified_clutter(cli, across, lift=0):
    """The true and the found classes, with wires at these distances from the middle."""
    rows = sample_with_clutter(across)
    rows = rows[(rows[:, 3] > 6) | (np.arange(len(rows)) % 3 == 0)]
    cli("run", "airborne", write_las("in.las", rows, corner=(0, 0, lift)), "-o", "out.las")
    return rows[:, 3], np.array(laspy.read("out.las").classification)


def test_it_finds_noise_and_takes_no_wire_for_ground_at_any_elevation(cli):
    (true, found), (_, lifted) = (classified_clutter(cli, [-4, 0, 4], z) for z in (0, 1234.56))
    for code in (7, 18):
        assert (found[true == code] == code).mean() >= 0.8
    assert 2 not in found[true == 14]
    assert (found != lifted).mean() < 1e-3


@pytest.mark.parametrize("across", [[0], [-4, 0, 4]])
def test_it_finds_wires(cli, across):
    true, found = classified_clutter(cli, across)
    assert (found[true == 14] == 14).mean() >= 0.8


@pytest.mark.slow
def test_the_delivery_in_the_docs(monkeypatch):
    run_program("pdal", "--version")
    rows = sample_with_clutter()
    write_las("survey/a.laz", rows, point_format=1, corner=(500_000, 4_900_000, 0))
    (recipe,) = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/surveys.md").read_text(), re.DOTALL)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    run_program("bash", "-ec", f"{{ {recipe} }} 2>&1")
    copc = laspy.read("delivery/a.copc.laz")
    assert (copc.header.version, copc.point_format.id, len(copc)) == ("1.4", 6, len(rows))
    assert [each.to_epsg() for each in copc.header.parse_crs().sub_crs_list] == [6339, 5703]
    codes = np.array(copc.classification)
    assert {2, 6, 7, 14, 18} <= set(codes) and 0 not in codes
    np.testing.assert_array_equal(copc.withheld, np.isin(codes, [7, 18]))
    cells = json.loads(run_program("pdal", "info", "delivery/a.tif", "--readers.gdal.header=Z"))
    (top,) = (each["maximum"] for each in cells["stats"]["statistic"] if each["name"] == "Z")
    assert top == pytest.approx(rows[rows[:, 3] == 2, 2].max(), abs=0.5)


@pytest.mark.slow
def test_its_tiles_have_no_seams(cli):
    cli("run", "airborne", "sample:survey", "-o", "whole.laz")
    tiled = cli("run", "airborne", "sample:survey", "--tile", 64, "-o", "tiled.laz", "--json").json
    assert tiled["files"][0]["tiles"] > 1
    assert Path("whole.laz").read_bytes() == Path("tiled.laz").read_bytes()


@pytest.mark.parametrize("tiling", [[], ["--tile", "40"]])
def test_return_numbers_without_a_last_return_are_refused(cli, tiling):
    cloud = spcli.read_cloud("sample:survey").take(slice(None, None, 4))
    ones = np.ones(len(cloud), np.uint8)
    np.savez("plain.npz", **cloud.fields)
    np.savez("in.npz", **cloud.fields, return_number=ones, number_of_returns=2 * ones)
    fix = "--field", "number_of_returns=0"
    cli.refuses("run", "airborne", "in.npz", "-o", "a.ply", *tiling, says=["last return", *fix])
    cli("run", "airborne", "in.npz", "-o", "a.ply", *tiling, *fix)
    cli("run", "airborne", "plain.npz", "-o", "b.ply")
    np.testing.assert_array_equal(*(spcli.read_cloud(f"{n}.ply")["label"] for n in "ab"))
