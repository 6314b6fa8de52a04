"""`convert` and `merge`: folders, parts, and clouds that differ from each other."""

from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
from support.clouds import new_las
from support.jobs import outputs, redone

import spcli
from spcli.io.clouds.formats import SUFFIXES


def las(path, point_format=6, version="1.4", crs=None, is_standard_time=False, **fields):
    data = new_las(point_format, version)
    data.header.global_encoding.gps_time_type = is_standard_time
    if crs:
        data.header.add_crs(pyproj.CRS(crs))
    for name, values in fields.items():
        data[name] = values
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    data.write(path)
    return path


def npz(path, **fields):
    np.savez(path, points=np.zeros((2, 3)), **fields)
    return path


def test_a_folder_resumes_until_an_input_or_an_option_changes(cli):
    las("in/a.las"), las("in/b.las")
    command = ("convert", "in", "out", "--format", "laz")
    assert (redone(cli, *command), redone(cli, *command)) == (["a", "b"], [])
    las("in/b.las", intensity=np.arange(5))
    assert redone(cli, *command) == ["b"]
    for option in ("--force", "--scale=0.001", "--crop=0,-9,3,9", "--crs=2154"):
        assert redone(cli, *command, option) == ["a", "b"]


def test_an_input_in_the_output_folder_is_never_replaced(cli):
    las("survey/a.laz"), las("survey/2024/a.laz", intensity=np.arange(5))
    cli.refuses("convert", "survey", "survey/2024", "--format", "laz", says=["overwrite an input"])


def test_a_strangers_file_is_kept_under_another_name(cli):
    las("in/a.las"), las("out/a.laz", intensity=np.arange(5))
    theirs = Path("out/a.laz").read_bytes()
    cli("convert", "in", "out", "--format", "laz")
    assert outputs("out")["a.kept-1.laz"] == theirs


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("source", ["in.parquet", "in.laz"])
def test_parts_give_what_the_whole_gives(cli, monkeypatch, source, suffix):
    """Only the last points need a third decimal, 16-bit colours or an exact intensity."""
    last = np.arange(10) == 9
    fields = {"x": np.arange(10) + last / 8, "y": np.zeros(10), "z": np.arange(10.0)}
    fields |= dict.fromkeys("rgb", np.uint16(200 + 900 * last))
    np.savez("in.npz", **fields, intensity=1 - last / 2, label=np.arange(10))
    cli("convert", "in.npz", source)
    whole = cli("convert", source, f"whole{suffix}", "--json").json
    monkeypatch.setattr("spcli.inputs.reader.POINTS_AT_ONCE", 4)
    monkeypatch.setattr("spcli.io.clouds.writers._POINTS_AT_ONCE", 3)
    assert cli("convert", source, f"parts{suffix}", "--json").json["losses"] == whole["losses"]
    if suffix in (".parquet", ".feather"):  # Each part is a group of rows.
        a, b = (spcli.read_cloud(f"{name}{suffix}").fields for name in ("whole", "parts"))
        assert {n: v.tolist() for n, v in a.items()} == {n: v.tolist() for n, v in b.items()}
    else:
        assert Path(f"parts{suffix}").read_bytes() == Path(f"whole{suffix}").read_bytes()


def test_a_wrong_value_in_a_later_part_is_noticed(cli, monkeypatch):
    monkeypatch.setattr("spcli.inputs.reader.POINTS_AT_ONCE", 4)
    monkeypatch.setattr("spcli.io.clouds.las.fields.differs", lambda values, stored: False)
    np.savez("in.npz", points=np.zeros((9, 3)), user_data=[0] * 8 + [300])
    cli("convert", "in.npz", "in.parquet")
    losses = cli("convert", "in.parquet", "out.laz", "--json").json["losses"]
    assert losses == ["'user_data' changes by up to 45"]


@pytest.mark.parametrize("flags", [[], ["--las-version=1.2"], ["--crop=-9,-9,9,9"]])
def test_merge_takes_the_crs_of_a_later_file(cli, flags):
    inputs = las("a.las"), las("b.las", crs=26915), las("c.las", crs="EPSG:26915+5703")
    cli("merge", *inputs, "-o", "all.las", *flags)
    assert spcli.read_cloud("all.las").details.crs.epsg == [26915, 5703]


def test_merge_keeps_the_fields_of_point_formats_3_and_8(cli):
    old = las("a.las", 3, "1.2", scan_angle_rank=[-12] * 5, classification=[12] * 5, red=[700] * 5)
    new = las("b.las", 8, scan_angle=[1001] * 5, nir=[9] * 5, red=[800] * 5)
    assert cli("merge", old, new, "-o", "both.laz", "--json").json["losses"] == []
    both = laspy.read("both.laz")
    assert (both.point_format.id, list(both.point_format.extra_dimension_names)) == (8, [])
    found = [np.array(both[n])[::5].tolist() for n in ("scan_angle", "nir", "overlap", "red")]
    assert found == [[-2000, 1001], [0, 9], [1, 0], [700, 800]]


def test_merge_puts_other_grids_and_extra_fields_together(cli):
    a = new_las(extras=[laspy.ExtraBytesParams("height", "i2", scales=[0.5], offsets=[0])])
    b = new_las(extras=[laspy.ExtraBytesParams("ring", "u1")], offset=7e5)
    b.change_scaling(scales=[0.001] * 3)
    a.height, b.ring, b.x = np.full(5, 1.5), np.full(5, 7), b.x + 0.001
    a.write("a.las"), b.write("b.las")
    assert "have height, ring" in cli("merge", "a.las", "b.las", "-o", "both.las").out
    both = laspy.read("both.las")
    np.testing.assert_allclose(both.xyz, np.concatenate([a.xyz, b.xyz]), 0, 1e-9)
    np.testing.assert_array_equal([both.height[::5], both.ring[::5]], [[1.5, np.nan], [0, 7]])


@pytest.mark.parametrize("flags", [[], ["--recenter"]])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.int64([-1, 2**60 + 1]), np.uint64([2**62 + 1, 0])),
        (np.int64([1, 2**60 + 1]), np.uint64([2**63 + 1, 0])),
        (np.int64([1, 2**60 + 1]), np.float32([3, 4])),
        (np.int64([1, 2]), np.float32([0.5, 4])),
    ],
)
def test_merge_rounds_no_time(cli, first, second, flags):
    cli("merge", npz("a.npz", time=first), npz("b.npz", time=second), "-o", "c.parquet", *flags)
    assert spcli.read_cloud("c.parquet")["time"].tolist() == first.tolist() + second.tolist()


def test_merge_brings_colours_to_one_scale(cli):
    a = npz("a.npz", colors=np.full((2, 3), 255, "u1"))
    cli("merge", a, npz("b.npz", colors=np.full((2, 3), 257, "u2")), npz("c.npz"), "-o", "d.npz")
    assert spcli.read_cloud("d.npz")["r"][::2].tolist() == [65535, 257, 0]


def test_merge_refuses_what_one_file_cannot_state(cli):
    def refuses(*inputs, says):
        cli.refuses("merge", *inputs, "-o", "all.laz", says=says)

    heights = las("a.las", crs="EPSG:26915+5703"), las("b.las", crs="EPSG:26915+5773")
    refuses(las("flat.las", crs=26915), *heights, says=["a.las and b.las", "vertical datums"])
    week = las("week.las", gps_time=[5.0] * 5)
    standard = las("standard.las", is_standard_time=True, gps_time=[3e8] * 5)
    refuses(week, standard, says=["week.las has GPS week time", "--field"])
    signed, unsigned = np.int64([-1, 0]), np.uint64([2**63 + 1, 0])
    refuses(npz("a.npz", time=signed), npz("b.npz", time=unsigned), says=["no type", "'time'"])

    cli("convert", week, "dated.las", "--field", "gps_time=gps_time+2000*604800-1e9")
    misstated = las("misstated.las", gps_time=[2e8] * 5)
    cli("merge", las("untimed.las"), "dated.las", misstated, standard, "-o", "all.laz")
    merged = laspy.read("all.laz")
    assert merged.header.global_encoding.gps_time_type == laspy.header.GpsTimeType.STANDARD
    assert merged.gps_time[::5].tolist() == [0, 209_600_005, 2e8, 3e8]


def test_week_time_may_run_past_the_end_of_the_week(cli):
    saturday, sunday = las("a.las", gps_time=[604_700.0] * 5), las("b.las", gps_time=[6.1e5] * 5)
    cli("merge", saturday, sunday, "-o", "flight.laz")
    time_type = laspy.read("flight.laz").header.global_encoding.gps_time_type
    assert time_type == laspy.header.GpsTimeType.WEEK_TIME
