import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyproj
import pytest
from support.jobs import terrain, write_las

from spcli import PointCloud
from spcli.inputs import footprint
from spcli.view import views
from spcli.view.scene import Profile


@pytest.fixture
def _small_samples(monkeypatch):
    monkeypatch.setattr(views, "MOST_POINTS", 10_000)
    monkeypatch.setattr(views, "SAMPLED_POINTS", 2000)


def gathered(files, fields=(), profile=None):
    points = views.GatheredPoints(fields, profile)
    for parts in files:
        points.add_file(parts)
    return points.cloud("all")


def test_an_error_map_of_several_tiles(cli):
    true = np.repeat([2, 3, 6, 7], 100)
    for name, east in (("a", 0), ("b", 24)):
        rows, ours = terrain(east, 400), np.repeat([2, 5, 2 if east else 6, 2], 100)
        write_las(f"true/{name}.las", rows, corner=(east, 0, 0), classification=true)
        write_las(f"ours/{name}.las", rows[::-1], corner=(east, 0, 0), classification=ours[::-1])
    truth = ("--truth", "true", "--classes", "asprs", "--ignore", 7)
    report = cli("view", "ours", *truth, "--profile=0,0,30,5", "-o", "e.png", "--json").json
    legend = ["right (83.3%)", "building taken for ground (16.7%)", "not counted"]
    assert (report["points"], list(report["classes"])) == (800, legend)
    assert Path("e.png").stat().st_size
    report = cli("view", "true/a.las", "true/b.las", "-o", "t.png", "--json").json
    assert (report["points"], report["color"]) == (800, "classification")
    cli.refuses("view", "true", "--profile=0,90,9,90", "-o", "p.png", says=["no point lies along"])


def test_a_profile_holds_the_points_near_its_line():
    profile = Profile.along(np.array([1.0, 1, 4, 5]), 2)
    xyz = np.array([[4, 5, 9], [1.78, 3.54, 0], [1.62, 3.66, 0], [0.9, 0.9, 0]])
    assert profile.holds(xyz).tolist() == [True, True, False, False]
    assert np.allclose(profile.place(xyz[:2]), [[5, 2.5], [0, 0.9]])


@pytest.mark.usefixtures("_small_samples")
def test_many_points_are_thinned_evenly_but_not_in_the_profile():
    line = np.arange(5000.0)
    clouds = [PointCloud({"x": line, "y": 0 * line + y, "z": line}, str(y)) for y in range(4)]
    cloud = gathered(zip(clouds), profile=Profile.along(np.array([0.0, 0, 5000, 0]), 1))
    counts = np.bincount(cloud["y"].astype(int))
    assert counts[0] == 5000 and 2000 <= counts[1:].sum() <= 4000
    assert np.allclose(counts[1:], counts[1:].mean(), rtol=0.15)


@pytest.mark.usefixtures("_small_samples")
def test_the_shares_of_errors_are_those_of_evaluate_and_not_of_the_sample(cli):
    rng, rows = np.random.default_rng(0), terrain(0, 20_000)
    for name in ("ours", "true"):
        write_las(f"{name}.las", rows, classification=rng.choice([2, 6], len(rows)))
    report = cli("view", "ours.las", "--truth", "true.las", "-o", "e.png", "--json").json
    accuracy = cli("evaluate", "ours.las", "true.las", "--json").json["accuracy"]
    assert report["drawn_points"] < 5000 and f"right ({accuracy:.1%})" in report["classes"]


def test_each_file_keeps_its_colour_scale_over_all_its_parts():
    def part(name, red):
        return PointCloud(dict.fromkeys("xyzgb", np.zeros(1)) | {"r": np.uint16([red])}, name)

    cloud = gathered([[part("a", 51), part("a", 65535)], [part("b", 51)]], "rgb")
    np.testing.assert_allclose(cloud["r"], [51 / 65535, 1, 0.2], rtol=1e-6)


def test_each_of_many_small_files_is_handled_once(monkeypatch):
    calls, keep = [], footprint.PointSample._keep
    monkeypatch.setattr(footprint.PointSample, "_keep", lambda *given: calls.append(keep(*given)))
    clouds = [PointCloud({"x": [n], "y": [0], "z": [0]}, str(n)) for n in range(500)]
    assert gathered(zip(clouds))["x"].tolist() == list(range(500))
    assert len(calls) == 2 * 500  # Inside a profile, and outside it.


@pytest.mark.parametrize("suffix", ["png", "svg"])
def test_a_name_that_is_not_utf8_or_has_no_glyphs(cli, suffix):
    terrain(0, 50).tofile(name := os.fsdecode(b"B\xfcro \x1b") + "点云.bin")
    assert cli("view", name, "-o", f"a.{suffix}").err == ""


def test_a_table_of_labels_is_no_obstacle_and_absurd_points_are_refused(cli):
    np.savez("a.npz", points=np.eye(3), label=np.eye(3, 2))
    assert cli("view", "a.npz", "-o", "a.png", "--json").json["color"] == "z"
    np.save("b.npy", [[1e308, 0, 0], [-1e308, 1, 1]])
    cli.refuses("view", "b.npy", "-o", "b.png", says=["b.npy", "--crop"])
    assert cli("info", "b.npy").err == ""


def test_a_picture_through_pipes(cli):
    terrain(0, 50).tofile("a.bin")
    command = [sys.executable, "-m", "spcli", "view", "-", "-o", "-"]
    done = subprocess.run(command, input=Path("a.bin").read_bytes(), capture_output=True)
    assert done.stdout.startswith(b"\x89PNG") and done.stdout.endswith(b"IEND\xaeB`\x82")
    assert b"50 points" in done.stderr


def test_clouds_in_two_coordinate_systems_are_refused(cli):
    for code in (2154, 32632):
        terrain(0, 50).tofile(f"{code}.bin")
        Path(f"{code}.prj").write_text(pyproj.CRS(code).to_wkt())
    cli.refuses("view", "2154.bin", "32632.bin", "-o", "a.png", says=["2154.bin", "32632.bin"])
