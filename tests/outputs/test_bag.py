import json
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from mcap.reader import make_reader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from support.detectors import START, SWEEP_TIMES, Recorder, record_drive, small_detector, sweep_at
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
    dtype = {2: "u1", 5: "i4", 7: "f4", 8: "f8"}[field.datatype]
    count = message.width * message.height
    return np.ndarray(count, dtype, message.data.tobytes(), field.offset, message.point_step)


@pytest.mark.parametrize("bag", ["drive", "drive.bag"])
def test_labelled_clouds_keep_their_stamps_frames_and_transforms(cli, bag):
    run = "run", unet(size=2), record_drive(bag), "--sweeps", 2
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
    run = "run", small_detector(), record_drive("drive")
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
    cli("run", unet(size=2), "drive", "--format", suffix, "-o", "out")
    cli("run", unet(size=2), "out", "-o", "again.mcap")
    ((time, message),) = read_back("again.mcap")["/spcli/points"]
    assert (time, message.header.frame_id) == (STAMPS[1], "roof/lidar ü\n")


def test_files_become_frames_in_types_that_viewers_read(cli):
    rows = terrain(0, 50)
    colors = np.tile(np.uint8([1, 2, 3]), (50, 1))
    for name, count in (("a", 50), ("b", 0)):
        fields = {"colors": colors, "intensity": np.arange(50), "points": rows[:, :3].astype("f8")}
        np.savez(name, **{key: values[:count] for key, values in fields.items()})
    cli("run", unet(size=2), "a.npz", "b.npz", "-o", "out.mcap")
    (first, message), (second, empty) = read_back("out.mcap")["/spcli/points"]
    assert (first, second, message.header.frame_id, empty.width) == (10**8, 2 * 10**8, "lidar", 0)
    assert column(message, "x").dtype == np.float32
    assert column(message, "intensity").tolist() == list(range(50))
    assert set(column(message, "rgb").view("u4")) == {0x010203}
    cli.refuses("run", unet(), "out.mcap", "-o", "out.mcap", says=["overwrite an input"])


def test_a_bag_of_format_version_1_opens():
    cloud = spcli.read_cloud(Path(__file__).parents[1] / "fixtures/boxes1/boxes.mcap", frame=3)
    np.testing.assert_allclose(cloud.xyz, sweep_at(SWEEP_TIMES[3])[:, :3], atol=1e-6)
