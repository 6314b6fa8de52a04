"""The trained preset `airborne`, on the simulated sample, which it never trained on."""

from pathlib import Path

import numpy as np
import pytest

import spcli

ROOT = Path(__file__).parents[2]


def scores(cli, *flags, truth="sample:survey"):
    assert cli("run", "airborne", truth, *flags, "-o", "out.laz").err == ""
    report = cli("evaluate", "out.laz", truth, "--classes", "asprs", "--json").json
    return {each["name"]: each["iou"] for each in report["classes"]}


def test_it_classifies_the_sample(cli):
    iou = scores(cli)
    assert min(iou["ground"], iou["building"], iou["vegetation"]) > 0.8
    assert set(spcli.read_cloud("out.laz")["classification"]) == {1, 2, 3, 4, 5, 6}
    assert (ROOT / "configs/airborne.safetensors").stat().st_size < 4_000_000


def test_it_takes_a_sparse_survey_on_a_slope_in_feet(cli):
    cloud = spcli.read_cloud("sample:survey")
    (x, y, z), codes = cloud.xyz[::12].T, cloud["classification"][::12]
    feet = np.round(np.stack([x + 9000, y + 4000, z + 0.3 * x + 800]) / 0.3048, 2)
    np.savez("feet.npz", **dict(zip("xyz", feet, strict=True)), classification=codes)
    assert scores(cli, "--units", "ft", "--crs", "EPSG:2994", truth="feet.npz")["ground"] > 0.8


@pytest.mark.slow
def test_its_tiles_have_no_seams(cli):
    cli("run", "airborne", "sample:survey", "-o", "whole.laz")
    tiled = cli("run", "airborne", "sample:survey", "--tile", 64, "-o", "tiled.laz", "--json").json
    assert tiled["files"][0]["tiles"] > 1
    assert Path("whole.laz").read_bytes() == Path("tiled.laz").read_bytes()
