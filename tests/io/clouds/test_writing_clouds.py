import csv
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
from support.networks import write_config

import spcli

FIELDS = {
    "x": 6_277_500.125 + np.arange(4),
    "y": np.array([-1.5, 0, 2.25, 3]),
    "z": np.float32([0, 1, 2, 3.5]),
    "intensity": np.uint16([0, 9, 300, 65535]),
    **{name: np.uint8([1, 2, 3, 255 - i]) for i, name in enumerate("rgb")},
    "[red]": np.float32([0.1, np.nan, -1, 2]),
    "=cmd()": np.int32([-5, 0, 5, 2**30]),
}


@pytest.mark.parametrize(
    "suffix", ["pcd", "ply", "las", "laz", "parquet", "feather", "csv", "xyz", "npz"]
)
def test_a_round_trip_keeps_every_value(cli, suffix):
    np.savez("in.npz", **FIELDS)
    assert cli("convert", "in.npz", f"out.{suffix}", "--json").json["losses"] == []
    cloud = spcli.read_cloud(f"out.{suffix}")
    for name, values in FIELDS.items():
        np.testing.assert_array_equal(cloud[name], values, name)
    if suffix in ("las", "laz"):
        data = laspy.read(f"out.{suffix}")
        np.testing.assert_array_equal([data.x, data.blue], [FIELDS["x"], FIELDS["b"] * 257.0])
    if suffix == "csv":
        assert next(csv.reader(Path("out.csv").read_text().splitlines()))[-2:] == [
            "[red]",
            "'=cmd()",
        ]


@pytest.mark.parametrize(
    ("target", "change", "says"),
    [
        ("a.bin", {"x": np.arange(4) / 3}, ["no room for r, g, b", "'x' is rounded to float32"]),
        ("a.npy", {}, ["--fields x,y,z,intensity,r,g,b"]),
        ("a.ply", {"time": np.arange(4) + 2**60}, ["'time' is rounded to float64"]),
        ("a.pcd", {"two words": np.arange(4)}, ["named 'two_words'"]),
        ("a.laz", {"y": np.array([np.nan, 0, 1, np.pi])}, ["1 points", "'y' changes by up to"]),
        ("a.laz", {"intensity": np.linspace(-1, 9, 4)}, ["into 0 to 65535", "exact_intensity"]),
    ],
)
def test_what_a_format_cannot_hold_is_said(cli, target, change, says):
    np.savez("in.npz", **FIELDS | change)
    finished = cli("convert", "in.npz", target)
    assert [words for words in says if words not in finished.out] == []
    assert spcli.read_cloud(target).xyz[-1, 2] == 3.5


def test_a_name_that_pdal_refuses_is_kept_with_a_warning(cli):
    np.savez("in.npz", x=[1], y=[2], z=[3], **{"las:source": [4]})
    assert "PDAL will not open it" in cli("convert", "in.npz", "out.ply").err
    assert spcli.read_cloud("out.ply")["las:source"].tolist() == [4]


@pytest.mark.slow
def test_real_las_files_keep_their_records_and_vlrs(cli, outside):
    paths = [path for path in (outside / "data").glob("*/*.la[sz]") if "1.2r0" not in path.name]
    assert len(paths) > 12
    for path in paths:
        cli("convert", path, "copy.laz")
        before, after = laspy.read(path), laspy.read("copy.laz")
        assert after.points.array.tobytes() == before.points.array.tobytes(), path.name
        assert after.header.parse_crs() == before.header.parse_crs()
        kept = [
            [
                (v.user_id, v.record_id)
                for v in (*d.vlrs, *(d.evlrs or ()))
                if v.user_id not in ("copc", "laszip encoded")
            ]
            for d in (before, after)
        ]
        assert kept[0] == kept[1], path.name


@pytest.fixture
def survey():
    """In feet. The model calls a point high above one metre, and the last is out of its range."""
    header = laspy.LasHeader(point_format=1, version="1.2")
    header.add_crs(pyproj.CRS("EPSG:2992"))
    header.vlrs.append(laspy.VLR("ours", 7, record_data=b"kept"))
    data = laspy.LasData(header)
    data.x, data.y, data.z = np.array([[9.01, 0, 0.01, 999], [0, 0, 0, 0], [10, 0, 0, 0]])
    data.classification, data.gps_time = [9, 8, 5, 6], [0.5, 1.5, 2.5, 3.5]
    data.write("in.las")
    np.savez("w.npz", **{"head.weight": [[0.0], [1]], "head.bias": [1.0, 0]})

    def command(**classes):
        voxels = {"size": 1, "range": [0, 0, 0, 9, 9, 9], "features": ["z"]}
        named = {"classes": {"names": ["low", "high"], **classes}} if classes else {}
        head = {"name": "head", "op": "linear", "out": 2, "bias": True}
        return "run", write_config([head], voxelize=voxels, **named), "in.las", "-w", "w.npz"

    return command


def test_classes_go_onto_the_original_points(cli, survey):
    cli(*survey(asprs=[2, 6]), "-o", "out.laz", "--relabel-all")
    before, after = laspy.read("in.las"), laspy.read("out.laz")
    assert list(after.classification) == [6, 2, 2, 1]
    assert (list(after.original_classification), list(after.label)) == ([9, 8, 5, 6], [1, 0, 0, -1])
    np.testing.assert_allclose(
        after.confidence, [*1 / (1 + np.exp([-2.048, -1, -1])), 0], rtol=1e-6
    )
    for name in ("X", "Y", "Z", "gps_time"):
        np.testing.assert_array_equal(after[name], before[name])
    assert after.header.parse_crs().to_epsg() == 2992
    assert after.vlrs.get_by_id("ours")[0].record_data == b"kept"

    cli(*survey(asprs=[2, 64]), "-o", "out.laz", "--label-field", "predicted")
    after = laspy.read("out.laz")
    assert (list(after.classification), list(after.predicted)) == ([9, 8, 5, 6], [64, 2, 2, 1])
    cli.refuses(
        *survey(asprs=[2, 64]),
        "-o",
        "new.laz",
        "--relabel-all",
        says=["0 to 31", "64", "--label-field"],
    )
    cli.refuses(*survey(), "-o", "in.las", says=["overwrite an input"])


@pytest.mark.parametrize("suffix", ["ply", "pcd", "parquet", "las"])
def test_labels_and_channels_in_other_formats(cli, survey, suffix):
    moved = ("--transform", "1,0,0,1,0,1,0,0,0,0,1,0", "-o", f"out.{suffix}")
    cli(*survey(), *moved)
    cloud = spcli.read_cloud(f"out.{suffix}")
    x = np.array([9.01, 0, 0.01, 999], np.float32 if suffix == "pcd" else np.float64)
    assert (cloud["label"].tolist(), cloud["x"].tolist()) == ([1, 0, 0, -1], x.tolist())
    cli(*survey(), *moved, "--channels", "head:1")
    np.testing.assert_allclose(
        spcli.read_cloud(f"out.{suffix}")["head_1"], [3.048, 0, 0, np.nan], 1e-6
    )


def test_a_label_file_and_its_comparison(cli, survey):
    cli(*survey(ids=[40, 50]), "-o", "out.label")
    assert np.fromfile("out.label", "<u4").tolist() == [50, 40, 40, 0]
    np.uint32([50, 40, 50, 3]).tofile("truth.label")
    compare = ("compare", "out.label", "truth.label", "--labels", "--ignore", 3)
    report = cli(*compare, "--json", code=1).json
    assert [(c["class"], c["iou"]) for c in report["classes"]] == [(40, 0.5), (50, 0.5)]
    assert report["confusion"] == [[1, 1], [0, 1]]
    assert "66.67% of 3 points" in cli(*compare, code=1).out
    cli("compare", "in.las", "in.las", "--labels")
    cli("convert", "in.las", "moved.ply", "--recenter")
    cli.refuses("compare", "in.las", "moved.ply", "--labels", says=["same points"])


def test_a_strided_layers_values_reach_the_points_in_its_cell(cli):
    np.save("in.npy", [[0.5, 0, 0], [1.5, 0, 0], [2.5, 0, 0], [-0.5, 0, 0]])
    pool = {"name": "p", "op": "max_pool", "kernel": 2, "stride": 2}
    run = ("run", write_config([pool], voxelize={"size": 1}), "in.npy", "-o", "out.ply")
    cli.refuses(*run, says=["--channels"])
    cli(*run, "--channels", "p:0")
    assert spcli.read_cloud("out.ply")["p_0"].tolist() == [1.5, 1.5, 2.5, -0.5]


def test_thinning_keeps_one_real_point_of_each_voxel(cli, survey):
    cli("voxelize", "in.las", "--size", 1, "-o", "thin.laz")
    assert list(laspy.read("thin.laz").gps_time) == [0.5, 1.5, 3.5]
