"""A file that is read in parts, or through a pipe, gives the cloud that its name gives whole."""

import io
import struct
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from support.clouds import CASES

import spcli
from spcli.io.clouds import arrow, scans, text_records
from spcli.io.clouds.readers import is_read_in_parts, read_cloud_parts
from spcli.io.clouds.writers import write_cloud, write_cloud_parts

COUNT = 50
TABLE = (np.random.default_rng(0).uniform(-9, 9, (COUNT, 4)) // 0.25 / 4).astype("f4")
XYZ = dict(zip("xyz", TABLE.T, strict=False))


@pytest.fixture(autouse=True)
def _short_blocks(monkeypatch):
    monkeypatch.setattr(text_records, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(arrow, "_GROUP_ROWS", 16)
    monkeypatch.setattr(text_records, "_BLOCK_LINES", 9)
    monkeypatch.setattr(scans, "_PTX_LINE_BYTES", 1)


def assert_parts_hold(name, expected, at_once=7):
    assert is_read_in_parts(name)
    parts = list(read_cloud_parts(name, at_once))
    assert [len(part) for part in parts] == [
        min(at_once, COUNT - n) for n in range(0, COUNT, at_once)
    ]
    whole = spcli.read_cloud(name)
    for part in parts:
        assert [(n, v.dtype) for n, v in part.fields.items()] == [
            (n, v.dtype) for n, v in whole.fields.items()
        ]
    for field, values in expected.items():
        np.testing.assert_array_equal(np.concatenate([p.fields[field] for p in parts]), values)


@pytest.mark.parametrize(
    "suffix", ["bin", "npy", "ply", "pcd", "parquet", "feather", "csv", "xyz", "laz"]
)
@pytest.mark.parametrize("at_once", [7, 25, 50, 51])
def test_parts_hold_the_points_in_order(suffix, at_once):
    write_cloud(Path(f"a.{suffix}"), spcli.PointCloud(XYZ | {"intensity": np.arange(COUNT)}))
    assert_parts_hold(f"a.{suffix}", XYZ, at_once)


@pytest.mark.parametrize("suffix", ["npy", "ply", "pcd", "parquet", "feather", "csv", "laz"])
def test_wide_points_come_in_shorter_parts(suffix):
    wide = {f"f{index}": np.arange(COUNT) + index / 4 + 0.125 for index in range(58)}
    write_cloud(Path(name := f"a.{suffix}"), spcli.PointCloud(XYZ | wide))
    parts = list(read_cloud_parts(name, 28))  # The room of 28 points of 128 bytes, for about 490.
    assert [len(part) for part in parts] == [7] * 7 + [1]
    last = [list(part.fields.values())[-1] for part in parts]
    np.testing.assert_array_equal(np.concatenate(last), wide["f57"])
    assert [len(part) for part in read_cloud_parts(name, 28, exactly=True)] == [28, 22]


def test_labels_keep_in_step_with_wide_points():
    np.tile(TABLE, 16).tofile("a.bin")
    np.arange(COUNT, dtype="u4").tofile("a.label")
    names = ["x", "y", "z", *(f"f{index}" for index in range(61))]
    parts = list(read_cloud_parts("a.bin", 40, names))
    assert [part["label"][0] for part in parts] == [0, 20, 40]


def test_labels_and_structured_arrays_are_split_too():
    TABLE.tofile("a.bin")
    np.arange(COUNT, dtype="u4").tofile("a.label")
    assert_parts_hold("a.bin", XYZ | {"label": np.arange(COUNT)})
    np.save("a.npy", TABLE.view([(name, "f4") for name in "xyzt"]).reshape(5, 10))
    assert_parts_hold("a.npy", XYZ | {"t": TABLE[:, 3]})


ROWS = [" ".join(map(str, row)) for row in TABLE[:, :3].tolist()]
FACES = [f"3 {n} {n + 1} {n + 2}" for n in range(20)]
PLY_VERTICES = f"element vertex {COUNT}\n" + "".join(f"property float {a}\n" for a in "xyz")
PLY_FACES = "element face 20\nproperty list uchar int vertex_indices\n"
MESHES = {
    "a.obj": [line for row in ROWS for line in (f"v {row} # a remark", "vn 0 0 1", "f 1 2 3")],
    "a.off": [f"OFF\n{COUNT} 20 0", *ROWS, "", *FACES],
    "a.ply": [f"ply\nformat ascii 1.0\n{PLY_VERTICES}{PLY_FACES}end_header", *ROWS, *FACES],
    "b.ply": [f"ply\nformat ascii 1.0\n{PLY_FACES}{PLY_VERTICES}end_header", *FACES, *ROWS],
}


@pytest.mark.parametrize("name", MESHES)
def test_the_vertices_of_a_mesh_are_split(name):
    Path(name).write_text("\r\n".join(MESHES[name]) + "\r\n")
    assert_parts_hold(name, XYZ)


@pytest.mark.parametrize("name", ["a.off", "a.ply", "b.ply"])
@pytest.mark.parametrize("change", [lambda lines: lines[:-1], lambda lines: [*lines, lines[-1]]])
def test_a_mesh_in_parts_must_have_the_lines_that_it_declares(name, change):
    Path(name).write_text("\n".join(change(MESHES[name])) + "\n")
    with pytest.raises(spcli.SpcliError, match="the header declares"):
        list(read_cloud_parts(name, 7))


@pytest.mark.parametrize("as_text", [False, True])
def test_an_stl_has_each_corner_once_across_its_blocks(monkeypatch, as_text):
    monkeypatch.setattr("spcli.io.clouds.meshes._TRIANGLES_AT_ONCE", 4)
    corners = np.vstack([TABLE[:, :3], np.array([[0, 1, 2], [-0.0, 1, 2]], "f4")])
    triangles = [corners[n : n + 3] for n in range(COUNT)]
    if as_text:
        facets = ("".join(f"vertex {x} {y} {z}\n" for x, y, z in t.tolist()) for t in triangles)
        body = "".join(f"facet normal 0 0 1\nouter loop\n{f}endloop\nendfacet\n" for f in facets)
        Path("a.stl").write_text(f"solid a\n{body}endsolid a\n")
    else:
        body = b"".join(bytes(12) + triangle.tobytes() + bytes(2) for triangle in triangles)
        Path("a.stl").write_bytes(bytes(80) + struct.pack("<I", COUNT) + body)
    np.testing.assert_array_equal(spcli.read_cloud("a.stl").xyz, corners[:-1])


def ptx_scan(rows, shift):
    axes = "0 0 0\n1 0 0\n0 1 0\n0 0 1\n"
    matrix = f"0 1 0 0\n-1 0 0 0\n0 0 1 0\n{shift} 0 0 1\n"  # A quarter turn to the left.
    lines = "".join(" ".join(map(str, row)) + "\n" for row in rows)
    return f"{len(rows)}\n1\n{axes}{matrix}{lines}"


def test_ptx_scans_are_split_and_a_late_scan_brings_its_fields():
    colored = [[*row, n, 0, 255] for n, row in enumerate(TABLE[31:].tolist())]
    Path("a.ptx").write_text(ptx_scan(TABLE[:31].tolist(), 0) + ptx_scan(colored, 100))
    later = np.arange(COUNT) >= 31
    expected = {"x": 100 * later - TABLE[:, 1], "y": TABLE[:, 0], "scan": later}
    assert_parts_hold("a.ptx", expected | {"r": [np.nan] * 31 + [*range(19)]})


def test_a_bad_point_in_a_later_block_of_ptx_has_its_number():
    Path("a.ptx").write_text(ptx_scan([*TABLE[:20].tolist(), [1, 2, "x", 4]], 0))
    with pytest.raises(spcli.SpcliError, match="scan 0: point 21 has 'x'"):
        list(read_cloud_parts("a.ptx", 7))


def test_e57_scans_are_split_on_one_scale_of_intensity(monkeypatch):
    pye57 = pytest.importorskip("pye57")
    monkeypatch.setattr("spcli.io.clouds.e57._BLOCK_POINTS", 9)
    shares = np.r_[np.arange(33) / 32, np.arange(17) / 16]
    with pye57.E57("a.e57", mode="w") as file:
        for rows, top in ((slice(33), 1), (slice(33, None), 2048)):
            fields = {f"cartesian{axis.upper()}": XYZ[axis][rows].astype("f8") for axis in "xyz"}
            fields["intensity"] = shares[rows] * top
            file.write_scan_raw(fields, translation=np.array([top, 0, 0]))
    later = np.arange(COUNT) >= 33
    expected = {"x": TABLE[:, 0] + np.where(later, 2048, 1), "scan": later}
    assert_parts_hold("a.e57", expected | {"intensity": shares * 2048})
    next(parts := read_cloud_parts("a.e57", 7))
    parts.close()  # In the middle of a scan, which libE57 must survive.
    assert len(spcli.read_cloud("a.e57")) == COUNT


@pytest.mark.parametrize("read_back", [3, 7, 20])
def test_an_organized_cloud_stays_one_in_parts(cli, monkeypatch, read_back):
    monkeypatch.setattr("spcli.inputs.reader.POINTS_AT_ONCE", 7)
    monkeypatch.setattr("spcli.io.clouds.writers._POINTS_AT_ONCE", read_back)
    cloud = spcli.PointCloud(XYZ)
    cloud.details.organized = 10, 5
    write_cloud(Path("a.pcd"), cloud)
    assert cli("convert", "a.pcd", "b.pcd", "--json").json["losses"] == []
    assert b"WIDTH 10\nHEIGHT 5\n" in Path("b.pcd").read_bytes()
    for name in ("b.ply", "b.las"):
        assert "the width and height" in cli("convert", "a.pcd", name).out
    cli("convert", "a.pcd", "cut.pcd", "--crop=-9,-9,0,9")
    assert b"HEIGHT 1\n" in Path("cut.pcd").read_bytes()


def test_a_file_that_cannot_be_split_is_one_part():
    np.save("a.npy", np.asfortranarray(TABLE))
    np.savetxt("a.txt", TABLE, encoding="utf-16")
    for name in ("a.npy", "a.txt"):
        (part,) = read_cloud_parts(name, 7)
        assert not is_read_in_parts(name) and np.array_equal(part.xyz, TABLE[:, :3])


def test_a_late_fraction_or_gap_makes_a_column_float_in_every_part():
    counts = [*range(COUNT - 1), None]
    pyarrow.parquet.write_table(pa.table(XYZ | {"n": counts}), "a.parquet", row_group_size=9)
    assert_parts_hold("a.parquet", {"n": [*counts[:-1], np.nan]})
    rows = [f"{x};{y};{z};{n}\r\n# é\r\n" for n, (x, y, z, _) in enumerate(TABLE.tolist())]
    Path("a.csv").write_bytes(f"x;y;z;n\r\n{''.join(rows[:-1])}1;2;3;0.5\r\n".encode("cp1252"))
    assert_parts_hold("a.csv", {"n": [*counts[:-1], 0.5]})


TEXT_HEADERS = {
    "a.ply": "ply\nformat ascii 1.0\nelement vertex 50\nproperty float x\nproperty float y\n"
    "property float z\nproperty uchar n\nend_header\n",
    "a.pcd": "FIELDS x y z n\nSIZE 4 4 4 1\nTYPE F F F U\nPOINTS 50\nDATA ascii\n",
}


@pytest.mark.parametrize("name", TEXT_HEADERS)
@pytest.mark.parametrize("bytes_for_pyarrow", [0, 1000])
def test_text_keeps_its_declared_types_unless_a_late_value_needs_more(
    monkeypatch, name, bytes_for_pyarrow
):
    monkeypatch.setattr(text_records, "_BYTES_WORTH_PYARROW", bytes_for_pyarrow)
    rows = "0.1 0.1 2 3\n" * (COUNT - 1) + "500000.01 0.1 2 300\n"
    Path(name).write_text(TEXT_HEADERS[name] + rows)
    x, n = [0.1] * (COUNT - 1) + [500000.01], [3] * (COUNT - 1) + [300]
    assert_parts_hold(name, {"x": x, "y": np.full(COUNT, 0.1, "f4"), "n": n})


@pytest.mark.parametrize("name", TEXT_HEADERS)
@pytest.mark.parametrize(
    ("end", "says"),
    [
        ("1 2 3 4\n" * 9 + "1 2 x3 4\n", "point 50 has 'x3'"),
        ("1 2 3 4\n1 2", "declares 50 points, but the file holds 42"),
        ("1 2 3 4\n" * 30, "declares 50 points, but the file holds 70"),
    ],
)
def test_a_late_fault_in_text_with_a_header_is_refused_before_any_part(name, end, says):
    Path(name).write_text(TEXT_HEADERS[name] + "1 2 3 4\n" * 40 + end)
    with pytest.raises(spcli.SpcliError, match=says):
        next(read_cloud_parts(name, 7))


def test_a_null_list_is_nan_in_every_part():
    pairs = pa.array([[1, 2]] * (COUNT - 1) + [None], pa.list_(pa.int8(), 2))
    pyarrow.feather.write_feather(pa.table(XYZ | {"pair": pairs}), "a.feather")
    expected = [[1, 2]] * (COUNT - 1) + [[np.nan, np.nan]]
    np.testing.assert_array_equal(spcli.read_cloud("a.feather").fields["pair"], expected)
    pyarrow.parquet.write_table(pa.table(XYZ | {"pair": pairs}), "a.parquet")
    try:
        pyarrow.parquet.read_table("a.parquet")
    except pa.ArrowInvalid:
        pytest.skip("this pyarrow cannot read its own null list of a fixed size")
    assert_parts_hold("a.parquet", {"pair": expected})


def test_exact_values_replace_a_field_in_all_parts_or_in_none():
    colors = dict.fromkeys("rgb", np.arange(COUNT, dtype="u2") * 1000)
    write_cloud(Path("a.ply"), spcli.PointCloud(XYZ | colors))
    assert_parts_hold("a.ply", colors)
    Path("a.ply").write_bytes(Path("a.ply").read_bytes()[:-2] + b"\0\0")
    assert_parts_hold("a.ply", {"r": colors["r"], "b": np.rint(colors["b"] / 257)})


@pytest.mark.parametrize(
    ("content", "says"),
    [("1 2 3\n" * 40 + "1 2 x3\n", "line 41 has 'x3'"), ("41\n" + "1 2 3\n" * 40, "holds 40")],
)
def test_a_fault_in_a_late_part_is_refused(content, says):
    Path("a.txt").write_text(content)
    with pytest.raises(spcli.SpcliError, match=says):
        list(read_cloud_parts("a.txt", 7))


@pytest.mark.parametrize(
    "suffix", ["bin", "label", "npy", "npz", "ply", "pcd", "csv", "parquet", "feather"]
)
def test_writing_in_parts_gives_the_file_of_the_whole(suffix):
    late = np.arange(COUNT) == COUNT - 1  # Only the last point needs the wider types.
    extras = {"time": late * 2**40, "intensity": late * 0.1, "label": late * 7, "nx": late / 3}
    cloud = spcli.PointCloud(XYZ | extras | dict.fromkeys("rgb", late.astype("u2") * 1000))
    whole, path = Path(f"whole.{suffix}"), Path(f"parts.{suffix}")
    losses = write_cloud(whole, cloud)
    parts = (cloud.take(slice(first, first + 7)) for first in range(0, COUNT, 7))
    assert write_cloud_parts(path, parts) == losses
    assert path.read_bytes() == whole.read_bytes()
    if suffix not in ("bin", "label", "npy"):
        read = spcli.read_cloud(path)
        for name, values in cloud.fields.items():
            np.testing.assert_array_equal(read[name if name in read.fields else "normal_x"], values)


def test_a_bin_refuses_coordinates_that_float32_would_move(cli):
    np.save("a.npy", TABLE[:, :3] + np.array([770_500.01, 6_277_520.01, 0]))
    cli.refuses("convert", "a.npy", "a.bin", says=["a.bin", "--recenter"])
    cli("convert", "a.npy", "a.bin", "--recenter")


PIPED = {
    "a.obj": b"# A mesh\nv 0 0 0\nv 1 0 0.5\nv 0 2 0\nvn 0 0 1\nf 1 2 3\n",
    "a.stl": b"solid a\nfacet normal 0 0 1\nvertex 0 0 0\nvertex 1 0 0\nvertex 0 2 0\nendsolid\n",
    "b.stl": bytes(80) + struct.pack("<I", 6) + struct.pack("<12fH", *range(12), 0) * 6,
    "a.ptx": (CASES / "scan.ptx").read_bytes(),
    "a.pts": b"2\n1.5 2 3 -40 9 8 7\n4.5 5 6 -50 6 5 4\n",
    "a.bin": TABLE.tobytes(),
}


@pytest.mark.parametrize("name", PIPED)
def test_a_pipe_has_no_extension_and_gives_the_same_cloud(cli, monkeypatch, name):
    Path(name).write_bytes(PIPED[name])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PIPED[name])))
    piped, named = (cli("info", each, "--json").json["files"][0] for each in ("-", name))
    assert piped["field_details"] == named["field_details"]


def test_piped_labels_and_five_field_sweeps_are_not_taken_for_kitti(cli, monkeypatch):
    street = spcli.read_cloud("sample:street")
    sweep = np.stack([street[name] for name in ("x", "y", "z", "intensity", "ring")], 1)
    for values in (sweep[:4000].astype("f4"), street["label"][:4000].astype("u4") + 40):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(values.tobytes())))
        cli.refuses("info", "-", says=[])
