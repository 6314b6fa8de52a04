"""`evaluate --classes ground`, against hand-computed cases and one whole triangulation."""

import runpy
from pathlib import Path

import laspy
import numpy as np
import pytest
from scipy.interpolate import LinearNDInterpolator


def save(path, xyz, codes):
    Path(path).parent.mkdir(exist_ok=True)
    np.savez(path, **dict(zip("xyz", xyz.T, strict=True)), classification=np.uint8(codes))


def ground_scores(cli, predicted="found.npz", truth="true.npz", *options):
    return cli("evaluate", predicted, truth, "--classes", "ground", *options, "--json").json


def two_floors(side, rise):
    """A square of points 1 m apart, and the same square higher up."""
    floor = np.array([(x, y, 0.0) for x in range(side) for y in range(side)])
    return np.concatenate([floor, floor + np.array([0, 0, rise])])


def test_the_errors_of_a_filter(cli):
    xyz = np.random.default_rng(0).uniform(0, 9, (100, 3))
    save("true.npz", xyz, np.repeat([2, 2, 0, 6, 5], [30, 10, 5, 25, 30]))
    save("found.npz", xyz, np.repeat([2, 3, 2, 1, 6], [30, 10, 5, 25, 30]))
    report, chance = ground_scores(cli), 0.4 * 0.35 + 0.6 * 0.65
    assert {c["name"]: c["iou"] for c in report["classes"]} == {"ground": 30 / 45, "other": 55 / 70}
    assert [report["type_1"], report["type_2"]] == pytest.approx([10 / 40, 5 / 60])
    assert report["kappa"] == pytest.approx((0.85 - chance) / (1 - chance))
    assert "0.681" in cli("evaluate", "found.npz", "true.npz", "--classes", "ground").out


def test_files_are_pooled_by_area_and_one_without_ground_lowers_the_coverage(cli):
    for name, side, rise, code in (("a", 3, 2, 2), ("b", 5, 0.5, 2), ("c", 6, 1, 1)):
        save(f"true/{name}.npz", two_floors(side, rise), np.repeat([2, 6], side**2))
        save(f"found/{name}.npz", two_floors(side, rise), np.repeat([1, code], side**2))
    report = ground_scores(cli, "found", "true")
    assert [file["terrain_rmse"] for file in report["files"]] == [2, 0.5, None]
    assert report["terrain_rmse"] == pytest.approx(np.sqrt((4 * 2**2 + 16 * 0.5**2) / 20))
    assert report["terrain_coverage"] == pytest.approx(20 / 45)
    worst = cli("evaluate", "found", "true", "--classes", "ground").out.split("worst files")[1]
    assert worst.index("c.npz") < worst.index("a.npz") < worst.index("b.npz")
    assert ground_scores(cli, "found", "true", "--ignore", 6)["terrain_rmse"] is None


@pytest.mark.parametrize(("crs", "rmse"), [("EPSG:2994", 3.048), ("EPSG:4326", None)])
def test_the_error_is_in_metres(cli, crs, rmse):
    for name, codes in (("true", [2, 6]), ("found", [1, 2])):
        save(f"{name}.npz", two_floors(20, 10), np.repeat(codes, 400))
        cli("convert", f"{name}.npz", f"{name}.laz", "--crs", crs)
    assert ground_scores(cli, "found.laz", "true.laz")["terrain_rmse"] == pytest.approx(rmse)


@pytest.mark.parametrize("seed", range(3))
def test_strips_give_the_heights_of_one_whole_triangulation(cli, monkeypatch, seed):
    """The ground has a wide gap and a ragged outline, and each point has a cell to itself."""
    monkeypatch.setattr("spcli.evaluate.terrain.POINTS_AT_ONCE", 512)
    monkeypatch.setattr("spcli.evaluate.terrain._MOST_PLACES", 500)
    rng = np.random.default_rng(seed)
    cells = np.argwhere(rng.random((90, 50)) < 0.7)
    xyz = np.c_[cells, np.zeros(len(cells))] + rng.uniform(0, [1, 1, 9], (len(cells), 3))
    xyz[0] = 0
    is_open = np.hypot(*(cells - [40, 30]).T) > 25
    sides = [is_open & (rng.random(len(xyz)) < 0.8), rng.random(len(xyz)) < 0.05]
    places = np.unique(xyz[:, :2] // 1, axis=0)[:: len(xyz) // 500 + 1] + 0.5
    true, found = (LinearNDInterpolator(xyz[s, :2], xyz[s, 2])(places) for s in sides)
    order = rng.permutation(len(xyz))
    save("true.npz", xyz, 1 + sides[0])
    save("found.npz", xyz[order], 1 + sides[1][order])
    expected = np.sqrt(np.nanmean((found - true) ** 2))
    assert ground_scores(cli)["terrain_rmse"] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_ground_in_the_very_middles_of_its_cells(cli, monkeypatch, seed):
    """Places then lie on the triangles' edges. Any triangulation of a plane gives that plane."""
    monkeypatch.setattr("spcli.evaluate.terrain._MOST_PLACES", 100)
    rng = np.random.default_rng(seed)
    cells = np.argwhere(rng.random((150, 150)) < 0.1)
    xy = cells + np.where(rng.random(cells.shape) < 0.6, 0.5, rng.random(cells.shape))
    xy[0] = 0
    floor = np.c_[xy, xy @ [0.25, 0.5]]
    xyz, is_low = np.r_[floor, floor + np.array([0, 0, 3])], np.arange(2 * len(xy)) < len(xy)
    save("true.npz", xyz, 1 + is_low)
    save("found.npz", xyz, 2 - is_low)
    assert ground_scores(cli)["terrain_rmse"] == pytest.approx(3)


@pytest.mark.slow
def test_a_real_survey_gives_the_references_error(cli, outside):
    truth = outside / "data/airborne/terrain/mountain_lake.laz"
    survey = laspy.read(truth)
    codes = np.array(survey.classification)
    survey.classification = np.where(np.arange(len(codes)) % 97 == 0, 2, codes)
    survey.write("found.las")
    expected = runpy.run_path(outside / "reference/terrain.py")["terrain_error"]("found.las", truth)
    assert ground_scores(cli, "found.las", truth)["terrain_rmse"] == pytest.approx(expected, 1e-6)
