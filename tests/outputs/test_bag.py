import json
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from mcap.reader import make_reader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from support.detectors import (
    START,
    SWEEP_TIMES,
    Recorder,
    record_drive,
    small_detector,
    sweep_at,
    vehicle_at,
)
from support.jobs import manifest, terrain, unet

import spcli

STAMPS = [START + round(seconds * 1e9) for seconds in SWEEP_TIMES]


def read_back(path):
    """Each topic's times and messages, decoded by nothing but the file's own schemas."""
    topics, types = defaultdict(list), get_typestore(Stores.EMPTY)
    with Path(path).open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        assert reader.get_header().profile == "ros2"
        for schema in reader.get_summary().schemas.values():
            assert schema.encoding == "ros2msg"
            types.register(get_types_from_msg(schema.data.decode(), schema.name))
        for schema, channel, message in reader.iter_messages():
            assert channel.message_encoding == "cdr"
            decoded = types.deserialize_cdr(message.data, schema.name)
            topics[channel.topic].append((message.log_time, decoded))
    return topics


def stamp_of(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def column(message, name):
    (field,) = (field for field in message.fields if field.name == name)
    dtype = {2: "u1", 5: "i4", 6: "u4", 7: "f4", 8: "f8"}[field.datatype]
    count = message.width * message.height
    return np.ndarray(count, dtype, message.data.tobytes(), field.offset, message.point_step)


@pytest.mark.parametrize("bag", ["drive", "drive.bag"])
def test_labelled_clouds_keep_their_stamps_frames_and_transforms(cli, bag):
    run = "run", unet(size=2), "--seed=0", record_drive(bag), "--sweeps", 2
    cli(*run, "-o", "labelled.mcap")
    cli(*run, "--format", "ply", "-o", "out")
    topics = read_back("labelled.mcap")
    assert topics.keys() == {"/spcli/points", "/tf"}
    assert [(time, stamp_of(m), m.header.frame_id) for time, m in topics["/spcli/points"]] == [
        (stamp, stamp, "lidar") for stamp in STAMPS
    ]
    for frame, (_, message) in enumerate(topics["/spcli/points"]):
        expected = spcli.read_cloud(f"out/drive_{frame:06}.ply")
        for name in ("x", "z", "intensity", "label", "confidence"):
            np.testing.assert_array_equal(column(message, name), expected[name])
    links = [(t.header.frame_id, t.child_frame_id) for _, m in topics["/tf"] for t in m.transforms]
    assert (links.count(("odom", "base_link")), links.count(("base_link", "/lidar"))) == (3, 4)
    np.testing.assert_array_equal(
        spcli.read_cloud("labelled.mcap", frame=2).xyz, sweep_at(0.11)[:, :3]
    )


def test_markers_are_the_boxes_of_the_per_frame_files(cli):
    run = "run", small_detector(), "--seed=0", record_drive("drive")
    cli(*run, "-o", "boxes.mcap")
    cli(*run, "--format", "json", "-o", "out")
    topics = read_back("boxes.mcap")
    assert [[time for time, _ in topics[f"/spcli/{t}"]] for t in ("points", "boxes")] == [
        STAMPS
    ] * 2
    for frame, (stamp, message) in enumerate(topics["/spcli/boxes"]):
        name = f"drive_{frame:06}.json"
        stored, (clearing, *cubes) = json.loads(Path("out", name).read_text()), message.markers
        assert stored["stamp"] == manifest("out")[name]["stamp"] == stamp
        assert (stored["frame_id"], clearing.action) == ("lidar", 3)
        assert len({cube.id for cube in cubes}) == len(cubes) > 0
        for cube, box in zip(cubes, stored["boxes"], strict=True):
            place, turn, size = cube.pose.position, cube.pose.orientation, cube.scale
            assert (cube.type, cube.action, cube.ns) == (1, 0, box["class"])
            assert (stamp_of(cube), cube.header.frame_id) == (stamp, "lidar")
            assert [place.x, place.y, place.z, size.x, size.y, size.z] == box["center"] + box[
                "size"
            ]
            assert 2 * math.atan2(turn.z, turn.w) == pytest.approx(box["heading"])


@pytest.mark.parametrize("suffix", ["pcd", "ply", "laz", "parquet", "feather"])
def test_per_frame_clouds_keep_their_stamps_for_a_later_bag(cli, suffix):
    with Recorder("drive") as bag:
        bag.cloud(0.05, sweep_at(0), frame="roof/lidar ü\n")
    cli("run", unet(size=2), "--seed=0", "drive", "--format", suffix, "-o", "out")
    cli("run", unet(size=2), "--seed=0", "out", "-o", "again.mcap")
    ((time, message),) = read_back("again.mcap")["/spcli/points"]
    assert (time, message.header.frame_id) == (STAMPS[1], "roof/lidar ü\n")


def test_files_become_frames_in_types_that_viewers_read(cli):
    rows = terrain(0, 50)
    colors = np.tile(np.uint8([1, 2, 3]), (50, 1))
    for name, count in (("a", 50), ("b", 0)):
        fields = {"colors": colors, "intensity": np.arange(50), "points": rows[:, :3].astype("f8")}
        np.savez(name, **{key: values[:count] for key, values in fields.items()})
    cli("run", unet(size=2), "--seed=0", "a.npz", "b.npz", "-o", "out.mcap")
    (first, message), (second, empty) = read_back("out.mcap")["/spcli/points"]
    assert (first, second, message.header.frame_id, empty.width) == (10**8, 2 * 10**8, "lidar", 0)
    assert column(message, "x").dtype == np.float32
    assert column(message, "intensity").tolist() == list(range(50))
    assert set(column(message, "rgb").view("u4")) == {0x010203}
    cli.refuses(
        "run", unet(), "--seed=0", "out.mcap", "-o", "out.mcap", says=["overwrite an input"]
    )


def test_a_bag_of_format_version_1_opens():
    cloud = spcli.read_cloud(Path(__file__).parents[1] / "fixtures/boxes1/boxes.mcap", frame=3)
    np.testing.assert_allclose(cloud.xyz, sweep_at(SWEEP_TIMES[3])[:, :3], atol=1e-6)


def replay(cli, *inputs):
    cli("run", unet(size=2), "--seed=0", *inputs, "-o", "out.mcap")
    return read_back("out.mcap")


@pytest.mark.parametrize("wrong", [-START / 1e9, -1e9])
def test_a_transform_with_another_clock_does_not_stretch_the_bag(cli, wrong):
    with Recorder("drive") as bag:
        bag.transform(wrong, "odom", "base_link", vehicle_at(0)[1], recorded=0.5)
        bag.transform(-500, "odom", "base_link", vehicle_at(0)[1])
        bag.cloud(0, sweep_at(0))
    ((time, message),) = replay(cli, "drive")["/tf"]
    assert time == stamp_of(message.transforms[0]) == START + 500_000_000


def test_each_robot_keeps_its_topic_of_transforms(cli):
    with Recorder("drive") as bag:
        for robot in ("a", "b"):
            bag.transform(0, "odom", robot, vehicle_at(0)[1], f"/{robot}/tf")
            bag.transform(0, robot, "lidar", vehicle_at(0)[1], f"/{robot}/tf_static")
        bag.cloud(0, sweep_at(0))
    topics = replay(cli, "drive")
    assert [m.transforms[0].child_frame_id for _, m in topics["/b/tf"]] == ["b", "lidar"]


def test_frames_of_different_clocks_are_refused(cli):
    sweep_at(0).tofile("scan.bin")
    run = "run", unet(size=2), "--seed=0", "scan.bin", record_drive("drive"), "-o", "out.mcap"
    cli.refuses(*run, says=["over a day"])
    assert not list(Path().glob("*out.mcap*"))


def test_64_bit_times_keep_every_bit(cli):
    times = np.uint64([START + 1, START + 2])
    np.savez("a.npz", points=np.ones((2, 3)), intensity=[0, 1], t=times)
    ((_, message),) = replay(cli, "a.npz")["/spcli/points"]
    high, low = (column(message, f"t_{half}").astype("u8") for half in ("high", "low"))
    np.testing.assert_array_equal(high << 32 | low, times)
