from pathlib import Path

import numpy as np
from support.jobs import terrain, write_las

from spcli import PointCloud
from spcli.view import gathering
from spcli.view.profile import Profile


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


def test_many_points_are_thinned_evenly_but_not_in_the_profile(monkeypatch):
    monkeypatch.setattr(gathering, "MOST_POINTS", 2000)
    line = np.arange(5000.0)
    clouds = [PointCloud({"x": line, "y": 0 * line + y, "z": line}, str(y)) for y in range(4)]
    profile = Profile.along(np.array([0.0, 0, 5000, 0]), 1)
    counts = np.bincount(gathering.gathered(clouds, "all", (), profile)["y"].astype(int))
    assert counts[0] == 5000 and np.allclose(counts[1:], 500, rtol=0.2)
