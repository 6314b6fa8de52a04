import json
import struct
from pathlib import Path

import laspy
import numpy as np
import pyarrow.feather
import pyarrow.parquet
import pytest

import spcli

POINTS = np.zeros(7, [("x", "f8"), ("y", "f8"), ("z", "f4"), ("ring", "u2"), ("intensity", "u1")])
POINTS["x"] = 6_277_500.125 + np.arange(7)
POINTS["y"], POINTS["z"] = -np.arange(7) / 4, np.arange(7) ** 2
POINTS["ring"], POINTS["intensity"] = 300 + np.arange(7), 200 - np.arange(7)
TABLE = pyarrow.table({name: POINTS[name].copy() for name in POINTS.dtype.names})
TEXT = "".join(" ".join(map(str, point)) + "\n" for point in POINTS.tolist()).encode()


def pcd(encoding, count=7):
    header = (
        "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z ring intensity\nSIZE 8 8 4 2 1\nTYPE F F F U U\n"
        f"COUNT 1 1 1 1 1\nWIDTH {count}\nHEIGHT 1\nPOINTS {count}\nDATA {encoding}\n"
    )
    columns = b"".join(POINTS[name].tobytes() for name in POINTS.dtype.names)
    runs = [columns[at : at + 32] for at in range(0, len(columns), 32)]
    literals = b"".join(bytes([len(run) - 1]) + run for run in runs)
    compressed = struct.pack("<II", len(literals), len(columns)) + literals
    bodies = {"ascii": TEXT, "binary": POINTS.tobytes(), "binary_compressed": compressed}
    return header.encode() + bodies[encoding]


def ply(encoding, count=7, newline="\n"):
    types = ("double", "double", "float", "ushort", "uchar")
    lines = ["ply", f"format {encoding} 1.0", "comment end_header", f"element vertex {count}"]
    lines += [f"property {t} {name}" for t, name in zip(types, POINTS.dtype.names, strict=True)]
    body = POINTS.astype(POINTS.dtype.newbyteorder(">" if "big" in encoding else "<")).tobytes()
    return newline.join([*lines, "end_header", ""]).encode() + (
        TEXT if encoding == "ascii" else body
    )


def las(suffix, count=7, point_format=6):
    header = laspy.LasHeader(point_format=point_format, version="1.4")
    header.scales, header.offsets = [0.125] * 3, [6e6, 0, 0]
    header.add_extra_dim(laspy.ExtraBytesParams("ring", "u4"))
    data = laspy.LasData(header)
    for name in POINTS.dtype.names:
        setattr(data, name, POINTS[name])
    data.write(f"made{suffix}")
    content = bytearray(Path(f"made{suffix}").read_bytes())
    struct.pack_into("<Q", content, 247, count)
    return bytes(content)


def saved(save, suffix, *arrays, **named):
    save(f"made{suffix}", *arrays, **named)
    return Path(f"made{suffix}").read_bytes()


COUNTED = {
    "ascii.pcd": lambda n=7: pcd("ascii", n),
    "binary.pcd": lambda n=7: pcd("binary", n),
    "compressed.pcd": lambda n=7: pcd("binary_compressed", n),
    "ascii.ply": lambda n=7: ply("ascii", n),
    "little.ply": lambda n=7: ply("binary_little_endian", n),
    "big.ply": lambda n=7: ply("binary_big_endian", n),
    "crlf.ply": lambda n=7: ply("binary_little_endian", n, "\r\n"),
    "ascii.pts": lambda n=7: f"x y z ring intensity\n{n}\n".encode() + TEXT,
    "a.las": lambda n=7: las(".las", n),
    "a.laz": lambda n=7: las(".laz", n),
    "format3.laz": lambda n=7: las(".laz", n, 3),
}
FILES = COUNTED | {
    "a.parquet": lambda: saved(lambda path: pyarrow.parquet.write_table(TABLE, path), ".parquet"),
    "a.feather": lambda: saved(lambda path: pyarrow.feather.write_feather(TABLE, path), ".feather"),
    "a.npy": lambda: saved(np.save, ".npy", POINTS),
    "a.npz": lambda: saved(np.savez, ".npz", **{n: POINTS[n] for n in POINTS.dtype.names}),
}


def read(name, content, **layout):
    Path(name).write_bytes(content)
    return spcli.read_cloud(name, **layout)


def assert_holds_the_points(cloud):
    for name in POINTS.dtype.names:
        np.testing.assert_array_equal(cloud[name], POINTS[name])


@pytest.mark.parametrize("name", FILES)
def test_every_field_is_read_whatever_the_file_is_called(name):
    for called in (name, "disguised.bin"):
        assert_holds_the_points(read(called, FILES[name]()))


@pytest.mark.filterwarnings("ignore:.*without a newline")
@pytest.mark.parametrize("name", ["ascii.pcd", "ascii.ply"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.replace(b" ", b"\t"),
        lambda text: text.replace(b"\n", b" \n"),
        lambda text: b"\xef\xbb\xbf" + text + b"\n\n",
        bytes.rstrip,
    ],
)
def test_text_as_editors_save_it(name, change):
    assert_holds_the_points(read(name, change(FILES[name]())))


@pytest.mark.parametrize("name", FILES)
def test_a_cut_file_is_refused(name):
    content = FILES[name]()
    # Text cut inside its last number cannot be told from text without a final newline.
    last = len(content) - (5 if "ascii" in name else 1)
    for size in {*range(1, last, 1 + len(content) // 150), *range(last - 30, last + 1)}:
        if name == "ascii.pts" and size < 23:
            continue  # A header alone is a cloud without points.
        with pytest.raises(spcli.SpcliError, match=name):
            read(name, content[:size])


@pytest.mark.parametrize("name", COUNTED)
@pytest.mark.parametrize("count", [0, 3, 9, 10**12])
def test_a_false_count_is_refused(name, count):
    with pytest.raises(spcli.SpcliError, match=name):
        read(name, COUNTED[name](count))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILES)
def test_damage_gives_a_cloud_or_a_plain_error(name):
    rng, content, refused = np.random.default_rng(0), FILES[name](), 0
    for _ in range(300):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(len(damaged), size=2)] = rng.choice([0, 10, 32, 48, 57, 127, 255], 2)
        try:
            points = len(read(name, damaged.tobytes()))
            assert points == 7 or name in ("ascii.pts", "a.parquet")
        except spcli.SpcliError:
            refused += 1
    assert refused


def test_a_las_file_with_too_few_points_gives_both_counts():
    with pytest.raises(spcli.SpcliError, match="declares 1,207,600 points, but the file holds 7"):
        read("a.las", las(".las", 1_207_600))


def test_las_records_longer_than_their_format_and_a_legacy_count_of_zero():
    content = bytearray(las(".las"))
    assert struct.unpack_from("<HI", content, 105) == (34, 0)
    struct.pack_into("<I", content, 100, 0)  # Without the VLR that describes the extra bytes.
    np.testing.assert_array_equal(read("a.las", content)["x"], POINTS["x"])


def test_pcd_padding_and_packed_colour():
    header = (
        "FIELDS x y z _ intensity _ _ rgb\nSIZE 4 4 4 1 4 1 1 4\nTYPE F F F U F U U F\n"
        "COUNT 1 1 1 4 1 0 3 1\nWIDTH 1\nHEIGHT 2\nPOINTS 2\nDATA binary\n"
    )
    body = b"".join(struct.pack("<3f4xf3xI", i, 2, 3, 40 + i, 0x102030) for i in range(2))
    cloud = read("a.pcd", header.encode() + body)
    assert {name: values[1] for name, values in cloud.fields.items()} == {
        "x": 1,
        "y": 2,
        "z": 3,
        "intensity": 41,
        "r": 0x10,
        "g": 0x20,
        "b": 0x30,
    }


def street(columns, points=17_238):
    cloud = spcli.read_cloud("sample:street")
    return np.stack([cloud[name][:points] for name in columns], axis=1).astype(np.float32)


def test_headerless_defaults():
    table = street(["x", "y", "z", "intensity", "ring"])
    np.testing.assert_array_equal(read("a.bin", table[:, :4].tobytes())["intensity"], table[:, 3])
    np.testing.assert_array_equal(read("a.pcd.bin", table.tobytes())["ring"], table[:, 4])
    np.testing.assert_array_equal(read("a.npy", saved(np.save, ".npy", table)).xyz, table[:, :3])


@pytest.mark.parametrize("points", [17_238, 17_240])  # The second divides by five as well.
def test_a_wrong_width_is_refused_with_the_one_that_fits(cli, points):
    street(["x", "y", "z", "intensity"], points).tofile("scan.bin")
    says = ["scan.bin", "4 fields would fit", "--fields x,y,z,intensity"]
    cli.refuses("info", "scan.bin", "--fields", "x,y,z,intensity,ring", says=says)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_wrong_type_is_refused_with_the_one_that_fits(cli, dtype):
    street(["x", "y", "z", "intensity"]).astype(dtype).tofile("scan.bin")
    cli.refuses("info", "scan.bin", says=["scan.bin", f"--dtype {dtype}"])
    assert cli("info", "scan.bin", "--dtype", dtype, "--json").json["files"][0]["points"] == 17_238


def test_pickles_are_never_loaded():
    with pytest.raises(spcli.SpcliError, match="pickled"):
        read("a.npy", saved(np.save, ".npy", np.array([{}, {}])))


@pytest.mark.slow
def test_real_files_have_the_published_counts_and_bounds(cli, outside):
    flags = {
        "nuscenes_multisweep_ff9eff43.bin": ["--dtype", "float16", "--fields", "x,y,z,i,time"],
        "scannet_scene0000_00.bin": ["--fields", "x,y,z,r,g,b"],
    }
    published = json.loads((outside / "data/expected.json").read_text())
    assert len(published) > 40
    for name in published:
        path = outside / "data" / name
        (found,) = cli("info", path, "--json", *flags.get(path.name, ())).json["files"]
        expected = published[name]
        assert (found["points"], found["finite"]) == (expected["points"], expected["finite"]), name
        for key in ("min", "max") if expected["finite"] else ():
            assert found[key] == pytest.approx(expected[key], rel=1e-7, abs=1e-9), name


@pytest.mark.parametrize("point_format", [0, 3, 6, 8, 10])
@pytest.mark.parametrize("count", [0, 1, 50_000, 50_003])
def test_a_sound_laz_passes_the_checks_on_its_chunks(point_format, count):
    data = laspy.LasData(laspy.LasHeader(point_format=point_format))
    data.x = data.y = data.z = np.arange(count) / 4
    data.write("a.laz")
    np.testing.assert_array_equal(spcli.read_cloud("a.laz")["z"], np.arange(count) / 4)


@pytest.mark.parametrize("name", ["ascii.pcd", "ascii.ply"])
@pytest.mark.parametrize("line_end", [b"\n", b" \r\n", b"\t\n"])
def test_a_long_text(name, line_end):
    copies = 6000
    content = COUNTED[name](7 * copies).removesuffix(TEXT) + TEXT.replace(b"\n", line_end) * copies
    cloud = read(name, content)
    for field in POINTS.dtype.names:
        np.testing.assert_array_equal(cloud[field], np.tile(POINTS[field], copies), strict=True)
    with pytest.raises(spcli.SpcliError, match="point 42,000 has 4 values"):
        read(name, content[: content.rindex(b" 194")])


@pytest.mark.parametrize("point_format", [1, 6])
def test_las_bit_fields(point_format):
    data = laspy.LasData(laspy.LasHeader(point_format=point_format))
    data.x = np.arange(99)
    raw = data.points.array.view(np.uint8)
    raw[:] = np.random.default_rng(0).integers(100, 127, len(raw)) * 2
    data.write("a.las")
    cloud = spcli.read_cloud("a.las")
    for name in data.point_format.dimension_names:
        np.testing.assert_array_equal(cloud[name.lower()], data[name.lower()], name)
