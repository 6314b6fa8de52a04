from pathlib import Path

import numpy as np
import pytest
from support.detectors import (
    LANDMARKS,
    MOUNTING,
    START,
    SWEEP_TIMES,
    record_drive,
    sweep_at,
    vehicle_at,
)
from support.jobs import manifest, unet

import spcli
from spcli.io.clouds import readers

SENSOR = "--sensor-pose=" + ",".join(map(str, MOUNTING[1]))


@pytest.fixture
def drive():
    """The names sort as 10, 11, 8, 9 if they are taken for text."""
    Path("sweeps").mkdir()
    for number, seconds in enumerate(SWEEP_TIMES, 8):
        sweep_at(seconds).tofile(f"sweeps/{number}.bin")
    np.savetxt("tum.txt", [[50 + t, *vehicle_at(t)[1]] for t in SWEEP_TIMES], header="t x y z q")
    np.savetxt("kitti.txt", [vehicle_at(t)[0][:3].ravel() for t in SWEEP_TIMES])
    np.savetxt("times.txt", SWEEP_TIMES)


def assert_joined(path, ages=(0.04, 0.1), frame=3):
    """Every sweep's landmarks fall on the newest's, which alone keeps its point on the vehicle."""
    cloud, own = spcli.read_cloud(path), sweep_at(SWEEP_TIMES[frame])
    np.testing.assert_array_equal(cloud.xyz[:5], own[:, :3])
    np.testing.assert_allclose(cloud.xyz[5:], np.tile(own[:4, :3], (len(ages), 1)), atol=1e-5)
    assert cloud["intensity"].tolist() == [0, 1, 2, 3, 4] + [0, 1, 2, 3] * len(ages)
    np.testing.assert_array_equal(cloud["time"], np.float32([0] * 5 + [*np.repeat(ages, 4)]))


@pytest.mark.parametrize(
    ("flags", "ages"),
    [
        ("--poses tum.txt", (0.04, 0.1)),
        ("--poses kitti.txt --times times.txt", (0.04, 0.1)),
        ("--poses kitti.txt --sweep-period 0.05", (0.05, 0.1)),
        ("--poses kitti.txt", (0.04, 0.1)),
    ],
)
def test_earlier_sweeps_land_on_the_newest(cli, drive, flags, ages):
    cli("merge", "sweeps", "--sweeps", 3, *flags.split(), SENSOR, "-o", "joined.ply")
    assert_joined("joined.ply", ages)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_poses_as_a_spreadsheet_saves_them_among_the_sweeps(cli, drive, encoding):
    text = Path("tum.txt").read_text().replace(" ", ",").replace("\n", "\r\n") + "\r\n"
    Path("sweeps/poses.csv").write_bytes(text.encode(encoding))
    cli("merge", "sweeps", "--sweeps", 3, "--poses", "sweeps/poses.csv", SENSOR, "-o", "a.ply")
    assert_joined("a.ply")


def test_poses_are_in_metres_whatever_the_clouds_count(cli, drive):
    for path in Path("sweeps").iterdir():
        (np.fromfile(path, "f4") * 100).tofile(path)
    cli("merge", "sweeps", "--sweeps=2", "--poses=tum.txt", SENSOR, "--units=cm", "-o", "a.ply")
    xyz = spcli.read_cloud("a.ply").xyz
    np.testing.assert_allclose(xyz[5:], xyz[:4], atol=1e-3)


def test_merge_keeps_every_point_in_the_world_frame(cli, drive):
    cli("merge", "sweeps", "--poses", "tum.txt", SENSOR, "-o", "map.ply")
    cloud = spcli.read_cloud("map.ply")
    np.testing.assert_allclose(cloud.xyz.reshape(4, 5, 3)[:, :4], [LANDMARKS] * 4, atol=1e-5)
    np.testing.assert_allclose(cloud["time"][::5], 0.15 - np.array(SWEEP_TIMES), atol=1e-7)


def test_joined_sweeps_have_only_the_fields_that_all_have(cli):
    np.savez("0.npz", points=np.full((1, 3), 5), colors=np.full((1, 3), 257, "u2"))
    np.savez("1.npz", points=np.ones((2, 3)), colors=np.full((2, 3), 255, "u1"), ring=[1, 2])
    np.savetxt("still.txt", [np.eye(4).ravel()] * 2)
    cli("merge", "0.npz", "1.npz", "--sweeps=2", "--poses=still.txt", "-o", "both.npz")
    cloud = spcli.read_cloud("both.npz")
    assert (list(cloud.fields), cloud["r"].tolist()) == ([*"xyzrgb"], [65535, 65535, 257])


@pytest.mark.parametrize(
    ("path", "recorded", "flags"),
    [
        ("drive", {}, []),
        ("drive.bag", {"poses": ["tf", "/odom"]}, ["--poses", "/tf"]),
        ("drive", {"poses": ["/odom"]}, []),
        ("drive.bag", {"poses": ["/odom", "/wheels"]}, ["--poses", "odom"]),
        ("drive", {"poses": ["/odom"], "mounted": False}, [SENSOR]),
        ("drive", {"mounted": False}, [SENSOR]),
        ("drive", {"poses": []}, ["--poses", "kitti.txt", SENSOR]),
    ],
)
def test_a_bag_supplies_stamps_and_poses(cli, drive, path, recorded, flags):
    cli("merge", record_drive(path, **recorded), "--sweeps", 3, *flags, "-o", "joined.ply")
    assert_joined("joined.ply")


def test_one_frame_of_a_bag_and_another_world_frame(cli):
    cli("merge", record_drive("drive"), "--sweeps", 9, "--frame", 1, "-o", "joined.ply")
    assert_joined("joined.ply", [0.05], frame=1)
    for frame, drifts in (("odom", False), ("map", True)):
        cli("merge", "drive", "--poses", "/tf", "--world-frame", frame, "-o", "map.ply")
        assert (np.ptp(spcli.read_cloud("map.ply")["x"][::5]) > 1e-4) == drifts


@pytest.mark.parametrize(
    ("recorded", "flags", "says"),
    [
        ({"poses": []}, [], ["no transform moves the frame 'lidar'"]),
        ({"poses": ["/a", "/b"]}, [], ["several topics hold odometry"]),
        ({"poses": ["/odom"], "mounted": False}, [], ["'base_link'", "--sensor-pose"]),
        ({"poses": ["/odom"]}, ["--poses", "/odmo"], ["Did you mean '/odom'"]),
        ({"pose_times": (5, 6)}, [], ["'base_link' in 'odom'", "known from"]),
        ({}, ["--frame", 4], ["no frame 4"]),
    ],
)
def test_refusals_for_a_bag(cli, recorded, flags, says):
    bag = record_drive("drive", **recorded)
    cli.refuses("merge", bag, "--sweeps", 2, *flags, "-o", "a.ply", says=says)


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (lambda lines: lines[:-1], ["poses is 3", "sweeps is 4"]),
        (lambda lines: [*lines, lines[-1]], ["poses is 5", "sweeps is 4"]),
        (lambda lines: lines[::-1], ["9.bin", "not after"]),
        (lambda lines: [*lines[:-1], "1 2 3"], ["line 5", "3 numbers"]),
        (lambda lines: [*lines[:-1], "51 0 0 0 0 0 0 0"], ["line 5", "quaternion"]),
        (lambda lines: [*lines[:-1], "51 nan 0 0 0 0 0 1"], ["line 5", "finite"]),
        (lambda lines: ["1.7e14 0 0 0 0 0 0 1"] * 4, ["line 1", "not a time in seconds"]),
        (lambda lines: ["1 0 0 0 1 0 0 0 1 5 6 7"] * 4, ["line 1", "not a rotation"]),
    ],
)
def test_refusals_for_a_file_of_poses(cli, drive, edit, says):
    Path("times.txt").unlink()
    Path("tum.txt").write_text("\n".join(edit(Path("tum.txt").read_text().splitlines())))
    cli.refuses("run", unet(), "sweeps", "--sweeps=2", "--poses=tum.txt", "-o", "out", says=says)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--sweeps 2", ["only a bag", "--poses"]),
        ("--poses tum.txt", ["--sweeps N"]),
        ("--sweeps 0 --poses tum.txt", ["from 1 to"]),
        ("--sweeps 2 --poses lost.txt", ["lost.txt", "No such file"]),
        ("--sweeps 2 --poses tum.txt --mosaic", ["cannot be tiled"]),
        ("--sweeps 2 --poses tum.txt --sensor-pose 1,2,3", ["--sensor-pose", "qx qy qz qw"]),
    ],
)
def test_refusals_of_options(cli, drive, flags, says):
    cli.refuses("run", unet(), "sweeps", *flags.split(), "-o", "out", says=says)


def test_run_sees_the_joined_cloud_and_labels_only_the_sweeps_own_points(cli, drive):
    config, flags = unet(size=2, features=["z", "time"]), ["--sweeps=3", "--poses=tum.txt", SENSOR]
    cli("run", config, "--seed=0", "sweeps", *flags, "--format", "ply", "-o", "out")
    cli("merge", "sweeps", *flags, "-o", "joined.ply")
    cli("run", config, "--seed=0", "joined.ply", "-o", "whole.ply")
    own, whole = spcli.read_cloud("out/11.ply"), spcli.read_cloud("whole.ply")
    assert "time" not in own.fields
    np.testing.assert_array_equal(own["confidence"], whole["confidence"][:5])


def test_resuming_redoes_what_a_changed_sweep_or_pose_reaches(cli, drive):
    def redone(*more):
        flags = "--sweeps=2", "--poses=tum.txt", *more, "-o", "out", "--json"
        files = cli("run", unet(), "sweeps", *flags).json["files"]
        return [int(Path(file["path"]).stem) for file in files if not file.get("skipped")]

    assert (redone(), redone()) == ([8, 9, 10, 11], [])
    sweep_at(1).tofile("sweeps/9.bin")
    assert redone() == [9, 10]
    poses = np.loadtxt("tum.txt")
    poses[2, 1] += 0.5
    np.savetxt("tum.txt", poses)
    assert redone() == [10, 11]
    assert redone("--vehicle-reach=0") == [8, 9, 10, 11]
    assert manifest("out")["9.npz"]["stamp"] == 50_050_000_000


def test_a_job_reads_each_frame_of_a_bag_once(cli, monkeypatch):
    frames, read_cloud = [], readers.read_cloud_parts

    def noted(*arguments, **options):
        frames.append(options["frame"])
        return read_cloud(*arguments, **options)

    monkeypatch.setattr(readers, "read_cloud_parts", noted)
    cli("run", unet(), record_drive("drive"), "--sweeps", 3, "-o", "out")
    assert frames == [0, 1, 2, 3]
    assert manifest("out")["drive_000002.npz"]["stamp"] == START + 110_000_000


@pytest.mark.parametrize(
    ("time", "says"),
    [
        (None, ["no field 'time'", "--sweeps 10", "--field time=0"]),
        (np.linspace(0, 0.1, 400), ["from point to point", "--field time=0", "--trust-input"]),
        (np.linspace(0, 0.1, 400).round(3), ["from point to point"]),
        (np.full(400, 0.3), ["never nearer to 0 than 0.3"]),
        (np.repeat([0, -0.05], 200), ["negative"]),
    ],
)
def test_a_time_that_is_no_sweeps_age_is_refused(cli, time, says):
    config = unet(size=2, features=["z", {"field": "time", "expect": [0, 0.5]}])
    spcli.Model.load(config).save_weights("w.npz")
    np.savez("spin.npz", points=np.ones((400, 3)), **({} if time is None else {"time": time}))
    run = "run", config, "spin.npz", "-w", "w.npz", "--set", "sweeps=10"
    cli.refuses(*run, says=says)
    assert "this is a single sweep" in cli(*run, "--field", "time=0").err
    assert cli(*run, "--sweeps=1").err == ""
    if time is not None:
        cli(*run, "--trust-input")


def test_poses_without_times_take_the_configs_period_or_are_refused(cli, drive):
    Path("times.txt").unlink()
    config, inputs = (
        unet(size=0.01, features=["time"]),
        ["sweeps", "--sweeps=3", "--poses=kitti.txt"],
    )
    cli.refuses("run", config, *inputs, "-o", "out", says=["no times", "--sweep-period"])
    cli("voxelize", "-c", config, *inputs, "--set=sweep_period=0.05", "-o", "out")
    ages = np.unique(np.load("out/11.npz")["input/features"])
    np.testing.assert_array_equal(ages, np.float32([0, 0.05, 0.1]))
    cli("merge", *inputs, "-o", "joined.ply")
    assert "time" not in spcli.read_cloud("joined.ply").fields
