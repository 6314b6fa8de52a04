from pathlib import Path

import numpy as np
import pytest
from support.jobs import terrain, write_las

from spcli.inputs import reader
from spcli.jobs import info


def described(cli, *arguments):
    return cli("info", *arguments, "--json").json["files"][0]


@pytest.fixture
def survey():
    """Two flight lines over one square, which interleave to a grid of 0.5 m."""
    xy = np.argwhere(np.ones((400, 400)))
    xy = xy[np.argsort(xy.sum(axis=1) % 2, kind="stable")] * 0.5
    points = np.zeros(len(xy), [(name, "f8") for name in "xyzt"] + [("label", "i4")])
    points["x"], points["y"], points["t"] = *xy.T, np.arange(len(xy))
    points["z"][7], points["t"][-1], points["label"][-3:] = np.nan, np.inf, 9
    np.save("a.npy", points)
    return "a.npy"


def test_parts_change_nothing(cli, monkeypatch, survey):
    whole = described(cli, survey)
    monkeypatch.setattr(reader, "POINTS_AT_ONCE", 7001)
    parts = described(cli, survey)
    assert parts | {"wall_seconds": 0} == whole | {"wall_seconds": 0}
    assert not whole["sampled"] and whole["field_details"][3]["percentiles"]["50"] == 79_999


def test_a_large_cloud_has_exact_counts_and_close_estimates(cli, monkeypatch, survey):
    monkeypatch.setattr(reader, "POINTS_AT_ONCE", 7001)
    monkeypatch.setattr(info, "MOST_EXACT_POINTS", 50_000)
    monkeypatch.setattr(info, "_SAMPLED_POINTS", 20_000)
    file = described(cli, survey)
    assert (file["points"], file["finite"], file["max"]) == (160_000, 159_999, [199.5, 199.5, 0])
    assert [(each["code"], each["points"]) for each in file["classes"]] == [(0, 159_997), (9, 3)]
    time = file["field_details"][3]
    assert (time["min"], time["max"], time["non_finite"]) == (0, 159_998, 1)
    assert time["percentiles"]["50"] == pytest.approx(80_000, rel=0.02)
    assert (file["sampled"], file["spacing"]) == (True, 0.5)  # One flight line alone has 0.71.
    assert file["density"] == pytest.approx(4, rel=0.05)


def test_a_crop_that_misses_some_parts_is_no_cause_for_a_warning(cli, monkeypatch, survey):
    monkeypatch.setattr(reader, "POINTS_AT_ONCE", 7001)
    report = cli("info", survey, "--crop", "99.9,99.9,-1,100.9,100.9,1", "--json").json
    assert (report["files"][0]["points"], report["warnings"]) == (4, [])


def test_a_folder_gets_totals(cli):
    for east, codes in ((0, [2, 6]), (100, [2, 2])):
        rows = terrain(east, 10)
        write_las(f"in/{east}.las", rows, corner=(east, 0, 0), classification=np.repeat(codes, 5))
    Path("in/broken.las").write_bytes(b"LASF")
    report = cli("info", "in", "--json", code=3).json
    west, east, _ = report["files"]
    totals = report["totals"]
    assert (totals["files"], totals["points"]) == (2, 20)
    assert (totals["min"][0], totals["max"][0]) == (west["min"][0], east["max"][0])
    assert [(c["name"], c["points"]) for c in totals["classes"]] == [
        ("ground", 15),
        ("building", 5),
    ]
    assert "Total of 2 clouds: 20 points" in cli("info", "in", code=3).out
    Path("feet.csv").write_text("x (ft),y (ft),z (ft)\n1,2,3\n")
    assert cli("info", "in/0.las", "feet.csv", "--json").json["totals"]["min"] is None
