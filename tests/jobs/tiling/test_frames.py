"""A mosaic's coordinate systems."""

from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
from support.jobs import terrain, unet, write_las

JOB = ("voxelize", "in", "--size", 1, "--mosaic", "--json")
FEET = pyproj.CRS.from_epsg(2263)


def write_tile(name, wkt=None, east=0):
    path = write_las(f"in/{name}.las", terrain(0, 300), corner=(east, 0, 0))
    if wkt is not None:
        data = laspy.read(path)
        data.header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(wkt))
        data.header.global_encoding.wkt = True
        data.write(path)


@pytest.fixture(autouse=True)
def _a_tile_in_feet(_in_an_empty_folder):
    write_tile("a", FEET.to_wkt("WKT1_GDAL"))


def test_one_crs_under_other_names_and_in_a_prj(cli):
    write_tile("b", FEET.to_wkt().replace(FEET.name, "Our survey"))
    write_tile("c")
    Path("in/c.prj").write_text(FEET.to_wkt("WKT1_ESRI"))
    report = cli(*JOB).json
    assert report["warnings"] == []
    assert len({file["voxels"] for file in report["files"]}) == 1


def test_another_crs_under_the_same_name(cli):
    other = pyproj.CRS.from_epsg(2260)
    write_tile("b", other.to_wkt("WKT1_GDAL").replace(other.name, FEET.name))
    cli.refuses(*JOB, says=["one CRS", "a.las", "b.las"])


def test_a_tile_without_a_crs(cli):
    write_tile("b")
    cli.refuses(*JOB, says=["with and without a CRS", "in/b.las", "--units"])
    assert cli(*JOB, "--units", "us-ft").json["warnings"] == []
    write_tile("a", pyproj.CRS.from_epsg(26918).to_wkt("WKT1_GDAL"))  # In metres.
    (warning,) = cli(*JOB).json["warnings"]
    assert "with and without a CRS" in warning


def test_a_resumed_mosaic_refuses_what_a_fresh_one_does(cli):
    write_tile("0")  # The first file has no CRS to compare with.
    write_tile("a", pyproj.CRS.from_epsg(26918).to_wkt("WKT1_GDAL"), east=500)
    cli(*JOB, "-o", "out")
    write_tile("far", pyproj.CRS.from_epsg(26917).to_wkt("WKT1_GDAL"), east=9000)
    Path("fresh").mkdir()
    for folder in ("fresh", "out", "out"):
        cli.refuses(*JOB, "-o", folder, says=["one CRS", "a.las", "far.las"])


def test_a_mosaic_across_two_utm_zones_is_levelled_as_one_cloud(cli):
    """Web Mercator at 60 degrees north, where 6 degrees east is x = 667,917."""
    rows = terrain(1, 2000)
    west = rows[:, 0] < 2
    for name, part in {
        "in/a": rows[west],
        "in/b": rows[~west],
        "all": rows[np.argsort(~west, kind="stable")],
    }.items():
        data = laspy.read(write_las(f"{name}.las", part, corner=(667_915, 8_400_000, 0)))
        data.header.add_crs(pyproj.CRS.from_epsg(3857))
        data.write(f"{name}.las")
    run = "run", unet(), "--channels", "scores"
    cli(*run, "all.las", "-o", "whole.las")
    cli(*run, "in", "--mosaic", "--format", "las", "-o", "out")
    parts = [laspy.read(f"out/{name}.las").points.array for name in "ab"]
    assert np.concatenate(parts).tobytes() == laspy.read("whole.las").points.array.tobytes()
