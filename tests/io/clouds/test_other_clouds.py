"""E57, bags, meshes, labels beside a scan, and units."""

import struct
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

import spcli


def test_e57_scans_are_placed_by_their_poses(cli):
    pye57 = pytest.importorskip("pye57")
    points = {"cartesianX": np.array([1.0, 2]), "cartesianY": np.zeros(2), "cartesianZ": np.ones(2)}
    with pye57.E57("a.e57", mode="w") as file:
        file.write_scan_raw(points | {"intensity": np.float32([0.25, 0.5])})
        turn, lost = np.sqrt([0.5, 0, 0, 0.5]), {"cartesianInvalidState": np.int8([0, 2])}
        file.write_scan_raw(points | lost, rotation=turn, translation=np.array([6e6, 20, 30]))
    cloud = spcli.read_cloud("a.e57")
    np.testing.assert_allclose(
        cloud.xyz, [[1, 0, 1], [2, 0, 1], [6e6, 21, 31], [np.nan] * 3], 0, 1e-9
    )
    np.testing.assert_array_equal(cloud["intensity"], [0.25, 0.5, np.nan, np.nan])
    assert cloud["scan"].tolist() == [0, 0, 1, 1]
    Path("a.e57").write_bytes(Path("a.e57").read_bytes()[:-1024])
    cli.refuses("info", "a.e57", says=["a.e57", "bytes, but the file holds"])


def test_an_e57_states_its_crs(cli):
    pye57 = pytest.importorskip("pye57")

    class WithCrs(pye57.E57):
        def write_default_header(self):
            image = self.image_file
            self.root.set("coordinateMetadata", pye57.libe57.StringNode(image, stated))
            self.root.set("data3D", pye57.libe57.VectorNode(image, True))

    utm, feet = (pyproj.CRS(code).to_wkt("WKT1_GDAL") for code in (32632, 2992))
    for stated, epsg in ((utm, 32632), ("EPSG:2154", 2154), ("Scanner", None), (feet, None)):
        with WithCrs("a.e57", mode="w") as file:
            file.write_scan_raw({f"cartesian{axis}": np.arange(2.0) for axis in "XYZ"})
        report = cli("info", "a.e57", "--json").json
        assert (report["files"][0]["epsg"], bool(report["warnings"])) == (epsg, stated == feet)


def write_bag(kind, topics=("/points",)):
    """Three frames of 2 x 2 points, with padding after each point and each row."""
    old = kind == "ros1"
    store = get_typestore(Stores.ROS1_NOETIC if old else Stores.LATEST)
    types, name = store.types, "sensor_msgs/msg/PointCloud2"
    stamp = types["builtin_interfaces/msg/Time"](0, 0)
    header = types["std_msgs/msg/Header"](*[0] * old, stamp, "lidar")
    layout = [("x", 0, 7), ("y", 4, 7), ("z", 8, 8), ("ring", 18, 4)]
    fields = [types["sensor_msgs/msg/PointField"](*field, 1) for field in layout]
    plugin = rosbag2.StoragePlugin.MCAP if kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
    path = Path("drive.bag" if old else "drive")
    with (
        rosbag1.Writer(path)
        if old
        else rosbag2.Writer(path, version=9, storage_plugin=plugin) as bag
    ):
        for topic in topics:
            connection = bag.add_connection(topic, name, typestore=store)
            for frame in range(3):
                points = [struct.pack("<2fd2xH4x", frame, i, 0.1, 300 + i) for i in range(4)]
                data = np.frombuffer(b"".join([*points[:2], bytes(8), *points[2:], bytes(8)]), "u1")
                message = types[name](header, 2, 2, fields, False, 24, 56, data, True)
                serialize = store.serialize_ros1 if old else store.serialize_cdr
                bag.write(connection, frame + 1, serialize(message, name))
    return path


@pytest.mark.parametrize("kind", ["ros1", "sqlite", "mcap"])
def test_a_bag_is_a_batch_of_frames(cli, kind):
    path = write_bag(kind)
    alone = path if path.is_file() else next(path.glob("drive*"))
    Path("lying.bin").write_bytes(alone.read_bytes())
    for bag in (path, alone, "lying.bin"):
        files = cli("info", bag, "--json").json["files"]
        assert [(f["frame"], f["max"]) for f in files] == [(n, [n, 3, 0.1]) for n in range(3)]
    assert spcli.read_cloud(path, frame=1)["ring"].tolist() == [300, 301, 302, 303]
    cli("voxelize", path, "--size", 1, "-o", "out")
    assert sorted(p.name for p in Path("out").iterdir()) == [
        *(f"drive_00000{n}.npz" for n in range(3)),
        "manifest.jsonl",
    ]
    cli("convert", path, "one.pcd", "--frame", 2)
    cli.refuses("convert", path, "all.pcd", says=["3 frames", "--frame"])
    cli.refuses("info", path, "--frame", 3, says=["no frame 3", "holds 3"])
    Path("cut.bag").write_bytes(alone.read_bytes()[: alone.stat().st_size // 2])
    cli.refuses("info", "cut.bag", says=["cut.bag"])


def test_a_bag_with_several_topics(cli):
    path = write_bag("ros1", ["/front", "/rear"])
    cli.refuses("info", path, says=["/front, /rear", "--topic"])
    cli.refuses("info", path, "--topic", "/raer", says=["Did you mean '/rear'"])
    assert len(cli("info", path, "--topic", "rear", "--json").json["files"]) == 3


CORNERS = [[0, 0, 0], [1, 0, 0.5], [0, 2, 0]]
LINES = ["0 0 0", "1 0 0.5", "0 2 0"]
MESHES = {
    "a.obj": "\n".join(
        ["# A triangle", *(f"v {line}" for line in LINES), "vn 0 0 1", "f 1 2 3"]
    ).encode(),
    "a.off": "\n".join(["OFF", "3 1 0", *LINES, "3 0 1 2"]).encode(),
    "a.stl": "\n".join(
        ["solid a", *(f" vertex {line}" for line in LINES * 2), "endsolid a"]
    ).encode(),
    "b.stl": b"solid".ljust(80) + struct.pack("<I3f9fH", 1, 0, 0, 1, *np.ravel(CORNERS), 0),
}


@pytest.mark.parametrize("name", MESHES)
def test_the_vertices_of_a_mesh(cli, name):
    for line_end in (b"\n", b"\r\n", b"\r"):
        Path(name).write_bytes(MESHES[name].replace(b"\n", line_end))
        assert spcli.read_cloud(name).xyz.tolist() == CORNERS
    Path(name).write_bytes(MESHES[name][:-19])
    cli.refuses("info", name, says=[name])


def test_an_stl_in_capitals_whose_name_is_a_keyword():
    Path("a.stl").write_bytes(
        b"\xef\xbb\xbf" + MESHES["a.stl"].replace(b"d a", b"d vertex a").upper()
    )
    assert spcli.read_cloud("a.stl").xyz.tolist() == CORNERS


@pytest.mark.parametrize("place", ["velodyne", "labels"])
def test_labels_beside_a_scan(cli, place):
    for folder in ("velodyne", "labels"):
        Path(folder).mkdir()
    np.zeros((2, 4), "f4").tofile("velodyne/0.bin")
    np.uint32([40, 7 << 16 | 10]).tofile(f"{place}/0.label")
    cloud = spcli.read_cloud("velodyne/0.bin")
    assert (cloud["label"].tolist(), cloud["instance"].tolist()) == ([40, 10], [0, 7])
    cli.refuses("run", "minkunet", "velodyne/0.bin", "-o", f"{place}/0.label", says=["overwrite"])
    np.uint32([40]).tofile(f"{place}/0.label")
    cli.refuses("info", "velodyne/0.bin", says=["0.label", "1 labels for 2 points"])


def write_survey(crs, version="1.4"):
    header = laspy.LasHeader(point_format=6 if version == "1.4" else 1, version=version)
    header.add_crs(pyproj.CRS(crs))
    data = laspy.LasData(header)
    data.x = data.y = data.z = np.array([0.0, 100])
    data.write("a.las")


@pytest.mark.parametrize(
    ("crs", "version", "units", "cell"),
    [
        ("EPSG:2992", "1.4", "foot", [30, 30, 30]),
        ("EPSG:2992", "1.2", "foot", [30, 30, 30]),
        ("EPSG:2991+6360", "1.4", "metre, with z in US survey foot", [100, 100, 30]),
    ],
)
def test_a_voxel_size_means_metres(cli, crs, version, units, cell):
    write_survey(crs, version)
    (file,) = cli("info", "a.las", "--json").json["files"]
    assert (file["units"], file["max"]) == (units, [100] * 3)
    for flags, expected in (([], cell), (["--units", "cm"], [1] * 3)):
        cli("voxelize", "a.las", "--size", 1, *flags, "-o", "a.npz")
        assert np.load("a.npz")["input/coords"][1, 1:].tolist() == expected
    assert units in cli("convert", "a.las", "a.ply").out
    assert spcli.read_cloud("a.ply").xyz.max() == 100


@pytest.mark.parametrize("version", ["1.2", "1.4"])
def test_degrees_are_not_voxelized(cli, version):
    write_survey("EPSG:4326", version)
    assert "degree" in cli("info", "a.las").out
    cli.refuses("voxelize", "a.las", "--size", 1, says=["a.las", "degrees", "Reproject"])
