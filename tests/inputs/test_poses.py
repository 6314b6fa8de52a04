"""Every sweep sees the same landmarks, so with the right poses their copies coincide."""

from pathlib import Path

import numpy as np
import pytest
from support.detectors import (
    LANDMARKS,
    MOUNTING,
    START,
    SWEEP_TIMES,
    Recorder,
    pose,
    record_drive,
    sweep_at,
    vehicle_at,
)
from support.jobs import manifest, unet

import spcli
from spcli.data import affine

ON_SENSOR = np.eye(4)
TO_CAMERA = np.array([[0, -1, 0, 0], [0, 0, -1, -0.08], [1, 0, 0, -0.27], [0, 0, 0, 1]])
DENSE_TIMES = np.arange(-2, 12) * 0.017
NO_STAMP = -START / 1e9


def write_sweeps(names=None, folder="sweeps", times=SWEEP_TIMES):
    Path(folder).mkdir(parents=True)
    for name, seconds in zip(names or ("a", "b", "c", "d"), times, strict=True):
        sweep_at(seconds, ON_SENSOR).tofile(f"{folder}/{name}.bin")


def write_rows(rows, header="", path="poses.txt", delimiter=" "):
    Path(path).write_text("\n".join([header, *(delimiter.join(map(str, row)) for row in rows)]))


def assert_mapped(cli, *arguments, times=SWEEP_TIMES, landmarks=LANDMARKS):
    assert cli("merge", *arguments, "-o", "map.npz").err == ""
    cloud = spcli.read_cloud("map.npz")
    np.testing.assert_allclose(cloud.xyz.reshape(4, 5, 3)[:, :4], [landmarks] * 4, atol=1e-4)
    if times is None:
        assert "time" not in cloud.fields
    else:
        np.testing.assert_allclose(cloud["time"][::5], times[-1] - np.array(times), atol=1e-6)


def nanoseconds(seconds):
    return START + round(seconds * 1e9)


def w_first(seconds):
    *position, x, y, z, w = vehicle_at(seconds)[1]
    return position, [w, x, y, z]


EUROC = "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],"
ROSTOPIC = "%time,field.header.stamp,field.header.frame_id," + ",".join(
    f"field.pose.{name}"
    for name in [*(f"position.{a}" for a in "xyz"), *(f"orientation.{a}" for a in "xyzw")]
)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("# ground truth w.r.t. the map\n# t tx ty tz qw qx qy qz", lambda t, p, q: [t, *p, *q]),
        ("# Format: each line is time x y z qw qx qy qz", lambda t, p, q: [t, *p, *q]),
        ("timestamp_ns,qw,qx,qy,qz,tx_m,ty_m,tz_m", lambda t, p, q: [nanoseconds(t), *q, *p]),
        (f"{EUROC}q_RS_z [],v_RS_R_x [m s^-1]", lambda t, p, q: [nanoseconds(t), *p, *q, 9]),
        (ROSTOPIC, lambda t, p, q: [5, nanoseconds(t), "map", *p, *q[1:], q[0]]),
        ("# t x y z rot_w rot_x rot_y rot_z", lambda t, p, q: [t, *p, *q]),
        ("# t x y z qr qi qj qk", lambda t, p, q: [t, *p, *q]),
        ("# t x y z w_q x_q y_q z_q", lambda t, p, q: [t, *p, *q]),
        ("# W frame, yaw-aligned to north", lambda t, p, q: [t, *p, *q[1:], q[0]]),
        ("# nanoseconds", lambda t, p, q: [f"{nanoseconds(t):.18e}", *p, *q[1:], q[0]]),
        ("# gps_seconds x y z qw qx qy qz", lambda t, p, q: [t, *p, *q]),
        ("# time, position, quaternion (x y z w)", lambda t, p, q: [t, *p, *q[1:], q[0]]),
        ("#sec,nsec,x,y,z,qw,qx,qy,qz", lambda t, p, q: [7, round(t * 1e9), *p, *q]),
        (
            "Time(ms),X(mm),Y(mm),Z(mm),QW,QX,QY,QZ",
            lambda t, p, q: [t * 1000, *np.multiply(p, 1000), *q],
        ),
    ],
)
def test_a_header_names_the_columns(cli, header, row):
    write_sweeps()
    rows = [row(t, *w_first(t)) for t in SWEEP_TIMES]
    write_rows(rows, header, delimiter="," if "," in header else " ")
    assert_mapped(cli, "sweeps", "--poses=poses.txt")


@pytest.mark.parametrize(
    "header",
    [
        "# t x y z w x y z",
        "# t x y z q0 q1 q2 q3",
        "# t x y z q1 q2 q3 q4",
        "# the scalar part first",
        "# quaternions are wxyz",
        "# id t x y z roll pitch yaw",
        "a b c d e f g h",
        "t x[ft] y[ft] z[ft] qw qx qy qz",
    ],
)
def test_a_header_that_cannot_be_followed_is_refused(cli, header):
    write_sweeps()
    write_rows([[t, *vehicle_at(t)[1]] for t in SWEEP_TIMES], header)
    cli.refuses("merge", "sweeps", "--poses=poses.txt", "-o", "a.ply", says=["poses.txt", "header"])


@pytest.mark.parametrize(
    "name",
    [
        lambda t: f"n015-2018__TOP__{nanoseconds(t) // 1000}",
        lambda t: f"{1.7e9 + t:.4f}",
        lambda t: f"{nanoseconds(t)}_lidar0",
        lambda t: f"1700000000_{round(t * 1e9):09}",
    ],
)
@pytest.mark.parametrize("times", [DENSE_TIMES, np.add(SWEEP_TIMES, 0.03)])
def test_poses_are_paired_by_the_stamps_in_names(cli, name, times):
    write_sweeps([name(t) for t in SWEEP_TIMES])
    write_rows([[f"{1.7e9 + t:.4f}", *vehicle_at(t)[1]] for t in times])
    assert_mapped(cli, "sweeps", "--poses=poses.txt")


def test_matrices_with_stamps_are_paired_by_a_file_of_dates(cli):
    write_sweeps(folder="points/data")
    write_rows([[f"{1.7e9 + t:.4f}", *vehicle_at(t)[0][:3].ravel()] for t in DENSE_TIMES])
    write_rows(
        [[f"2023-11-14 22:13:{20 + t:.9f}"] for t in SWEEP_TIMES], "", "points/timestamps.txt"
    )
    assert_mapped(cli, "points/data", "--poses=poses.txt")


@pytest.mark.parametrize("form", ["rows", "matrices", "quaternions", "floats"])
def test_poses_are_paired_by_frame_number(cli, form):
    numbers = [2, 3, 5, 6]
    write_sweeps([f"{n:06}" for n in numbers], times=np.divide(numbers, 10))
    row = {
        "rows": lambda n: vehicle_at(n / 10)[0][:3].ravel(),
        "matrices": lambda n: [n, *vehicle_at(n / 10)[0].ravel()],
        "quaternions": lambda n: [n, *vehicle_at(n / 10)[1]],
        "floats": lambda n: [float(n), *vehicle_at(n / 10)[1]],
    }[form]
    write_rows(map(row, range(form != "rows", 9)))
    merge = "sweeps", "--poses=poses.txt"
    assert_mapped(cli, *merge, times=None)
    assert_mapped(cli, *merge, "--sweep-period=0.1", times=np.divide(numbers, 10))
    np.savetxt("times.txt", np.arange(9) / 10)
    assert_mapped(cli, *merge, times=np.divide(numbers, 10))
    if form == "floats":
        return
    write_rows(map(row, range(6)))
    cli.refuses(
        "merge", *merge, "-o", "a.ply", says=["poses is 6" if form == "rows" else "frame 6"]
    )


@pytest.mark.parametrize("case", ["named", "beside", "lidar poses"])
def test_kittis_calibration_gives_a_map_with_z_up(cli, case):
    write_sweeps([f"{n:06}" for n in range(4)], "00/velodyne")
    calib = "elsewhere.txt" if case == "named" else "00/calib.txt"
    write_rows([["P0:", *range(12)], ["Tr:", *TO_CAMERA[:3].ravel()]], path=calib)
    np.savetxt("00/times.txt", SWEEP_TIMES)
    to_first = np.linalg.inv(vehicle_at(0)[0])
    camera = np.eye(4) if case == "lidar poses" else TO_CAMERA
    poses = [camera @ to_first @ vehicle_at(t)[0] @ np.linalg.inv(camera) for t in SWEEP_TIMES]
    write_rows([each[:3].ravel() for each in poses])
    flags = [f"--sensor-pose={calib}"] if case == "named" else []
    assert_mapped(cli, "00", "--poses=poses.txt", *flags, landmarks=sweep_at(0, ON_SENSOR)[:4, :3])


def test_a_quaternion_survives_its_matrix():
    for quaternion in [*np.eye(4), *np.random.default_rng(0).normal(size=(50, 4))]:
        found = affine.to_quaternions(affine.from_quaternion(np.zeros(3), quaternion)[None])[0]
        assert abs(found @ quaternion) == pytest.approx(np.linalg.norm(quaternion))


def add_drive(bag, namespace="", moving=vehicle_at, clouds=True):
    bag.transform(-1, "base_link", "lidar", MOUNTING[1], f"{namespace}/tf_static")
    for seconds in DENSE_TIMES + 0.001 * len(namespace):
        bag.transform(seconds, "odom", "base_link", moving(seconds)[1], f"{namespace}/tf")
    for seconds in SWEEP_TIMES if clouds else ():
        bag.cloud(seconds, sweep_at(seconds), topic=f"{namespace}/lidar/points")


@pytest.mark.parametrize("flags", [["--poses=/robot1/tf"], ["--world-frame=odom"]])
def test_another_robots_transforms_are_not_mixed_in(cli, flags):
    with Recorder("drive") as bag:
        add_drive(bag, "/robot1")
        add_drive(bag, "/r2", lambda seconds: pose(1, (45, seconds, 0)), clouds=False)
        bag.transform(-0.5, "base_link", "lidar", pose(3)[1], "/r2/tf_static")
    assert_mapped(cli, "drive", *flags)


def test_two_robots_and_no_way_to_choose_are_refused(cli):
    with Recorder("drive") as bag:
        add_drive(bag, "/a", clouds=False)
        add_drive(bag, "/b", clouds=False)
        bag.cloud(0, sweep_at(0))
    cli.refuses("merge", "drive", "--sweeps=2", "-o", "a.ply", says=["/a/tf, /b/tf", "--poses"])


def test_only_the_sweeps_that_need_a_gap_fail(cli):
    with Recorder("drive") as bag:
        for seconds in (0, 1, 20, 21):
            bag.transform(seconds, "odom", "lidar", vehicle_at(seconds)[1])
        for seconds in (0.1, 0.2, 10, 20.1, 20.2):
            bag.cloud(seconds, sweep_at(seconds, ON_SENSOR))
    run = "run", unet(), "drive", "--sweeps=2", "-o", "out"
    assert "gap of 19 s" in cli(*run, code=3).err
    assert sorted(path.stem[-1] for path in Path("out").glob("*.npz")) == ["0", "1", "4"]
    says = ["gap of 19 s", "limit is 1.5 s", "--max-pose-gap"]
    cli.refuses("merge", "drive", "--poses=/tf", "-o", "a.ply", says=says)
    cli(*run, "--max-pose-gap=20")
    assert len(manifest("out")) == 5


@pytest.mark.parametrize("frame", ["odom", "camera_init", "site"])
@pytest.mark.parametrize("poses", ["/tf", "/odom"])
def test_registered_clouds_are_not_moved(cli, frame, poses):
    rows = np.float32([[0.5, 0.5, 0, 0], [9, 9, 9, 1]])  # The first is not on the vehicle.
    with Recorder("drive") as bag:
        for seconds in SWEEP_TIMES:
            bag.transform(seconds, frame, "base_link", vehicle_at(seconds)[1])
            if frame != "site":
                bag.transform(seconds, "map", frame, pose(seconds)[1])
            bag.odometry(seconds, vehicle_at(seconds)[1], world=frame)
            bag.cloud(seconds, rows, frame)
    cli("merge", "drive", "--sweeps=3", f"--poses={poses}", "-o", "a.npz")
    np.testing.assert_array_equal(spcli.read_cloud("a.npz").xyz, np.tile(rows[:, :3], (3, 1)))
    write_rows([[t, *vehicle_at(t)[1]] for t in SWEEP_TIMES])
    if frame != "site":
        cli.refuses("merge", "drive", "--poses=poses.txt", "-o", "a.npz", says=["placed already"])


@pytest.mark.parametrize("delay", [0, 0.1])
def test_poses_that_share_a_stamp_take_their_times_of_recording(cli, delay):
    with Recorder("drive", delay) as bag:
        for seconds in DENSE_TIMES:
            bag.transform(NO_STAMP, "odom", "lidar", vehicle_at(seconds)[1], recorded=seconds)
        for seconds in SWEEP_TIMES:
            bag.cloud(seconds, sweep_at(seconds, ON_SENSOR))
    if delay:  # Then the recorder's clock is not the sensor's.
        cli.refuses("merge", "drive", "--sweeps=2", "-o", "a.ply", says=["share 1 stamps"])
    else:
        assert_mapped(cli, "drive", "--poses=/tf")


def test_a_second_parent_matters_only_on_the_way_to_the_world(cli):
    with Recorder("drive") as bag:
        bag.transform(-2, "base_link", "lidar", pose(3)[1], "/tf_static")  # It is replaced.
        add_drive(bag)
        for seconds in DENSE_TIMES:
            bag.transform(seconds, "gps", "base_link", pose(0, (seconds, 0, 0))[1])
            bag.transform(seconds, "earth", "gps", pose()[1])
            bag.odometry(seconds, vehicle_at(seconds)[1])
    for poses in ("/odom", "/tf"):
        assert_mapped(cli, "drive", f"--poses={poses}")
    flags = "--poses=/tf", "--world-frame=earth", "-o", "a.ply"
    cli.refuses("merge", "drive", *flags, says=["'base_link' hangs from"])


@pytest.mark.parametrize("turns", [False, True])
def test_odometry_is_preferred_to_transforms_that_miss_the_vehicles_motion(cli, turns):
    def mounting(seconds):
        return pose(2 * seconds * turns, (1, 0, 2))

    with Recorder("drive") as bag:
        for seconds in DENSE_TIMES:
            bag.odometry(seconds, vehicle_at(seconds)[1])
            bag.transform(seconds, "base_link", "lidar", mounting(seconds)[1])
            if not turns:
                bag.transform(seconds, "map", "base_link", pose()[1])
        for seconds in SWEEP_TIMES:
            bag.cloud(seconds, sweep_at(seconds, mounting(seconds)[0]))
    cli("merge", "drive", "--sweeps=4", "-o", "a.npz")
    xyz = spcli.read_cloud("a.npz").xyz
    np.testing.assert_allclose(xyz[5:].reshape(3, 4, 3), [xyz[:4]] * 3, atol=1e-4)


def test_a_bags_stamps_find_their_poses_in_a_longer_file(cli):
    write_rows([[f"{1.7e9 + t:.4f}", *vehicle_at(t)[1]] for t in DENSE_TIMES])
    *position, x, y, z, w = MOUNTING[1]
    write_rows([[*position, w, x, y, z]], "# x y z qw qx qy qz", "sensor.txt")
    merge = record_drive("drive.bag", poses=()), "--poses=poses.txt", "--sensor-pose=sensor.txt"
    assert_mapped(cli, *merge)
    write_rows([[f"{1.7e9 + t:.0f}", *vehicle_at(t)[1]] for t in DENSE_TIMES])
    cli.refuses("merge", *merge, "-o", "a.ply", says=["14 poses share 1 stamps"])


def test_odometry_that_ends_early_or_mixes_frames_is_refused(cli):
    for name, world, says in (("once", "odom", "known from"), ("mixed", "map", "mixes poses")):
        with Recorder(name) as bag:
            bag.odometry(0, vehicle_at(0)[1])
            bag.odometry(0.1, vehicle_at(0)[1], world=world)
            bag.cloud(5, sweep_at(5), "base_link")
        cli.refuses("merge", name, "--poses=/odom", "-o", "a.ply", says=[says])


def test_argoverses_stamps_lie_in_1980(cli):
    def stamp(seconds):
        return 315_966_265_259_836_000 + round(seconds * 1e9)

    write_sweeps(map(stamp, SWEEP_TIMES))
    write_rows([[stamp(t), *vehicle_at(t)[1]] for t in DENSE_TIMES])
    assert_mapped(cli, "sweeps", "--poses=poses.txt")


@pytest.mark.parametrize("frames", [range(9), [6, 2, 5, 3]])
def test_a_header_may_name_frames_beside_times(cli, frames):
    times = np.divide([2, 3, 5, 6], 10)
    write_sweeps("2356", times=times)
    rows = [[n, n / 10, *vehicle_at(n / 10)[1]] for n in frames]
    write_rows(rows, "frame time x y z qx qy qz qw")
    assert_mapped(cli, "sweeps", "--poses=poses.txt", times=times)


@pytest.mark.parametrize(
    ("frames", "says"), [([0, 1, 3, 4], "no line for frame 2"), ([0, 1, 1, 2, 3], "two different")]
)
def test_frame_numbers_that_do_not_fit_are_refused(cli, frames, says):
    write_sweeps("0123")
    write_rows([[frame, *vehicle_at(row)[1]] for row, frame in enumerate(frames)])
    cli.refuses("merge", "sweeps", "--poses=poses.txt", "-o", "a.ply", says=[says])


def test_a_glob_may_match_the_files_of_poses_and_times(cli):
    write_sweeps()
    write_rows([vehicle_at(t)[0].ravel() for t in SWEEP_TIMES], path="sweeps/poses.txt")
    np.savetxt("sweeps/times.txt", SWEEP_TIMES)
    assert_mapped(cli, "sweeps/*", "--poses=sweeps/poses.txt")


@pytest.mark.parametrize("every", [1, 3])
def test_two_publishers_of_one_link_are_refused(cli, every):
    with Recorder("drive") as bag:
        add_drive(bag)
        for seconds in DENSE_TIMES[::every] + 0.004:
            bag.transform(seconds, "odom", "base_link", pose(1, (45, seconds, 0))[1])
    cli.refuses("merge", "drive", "--poses=/tf", "-o", "a.ply", says=["two sources"])


def test_the_vehicle_is_in_the_namespace_of_the_clouds_frame(cli):
    with Recorder("drive") as bag:
        for seconds in SWEEP_TIMES:
            bag.transform(seconds, "a/odom", "a/base_link", vehicle_at(seconds)[1])
            bag.transform(seconds, "odom", "base_link", pose(seconds)[1])
            bag.cloud(seconds, sweep_at(seconds), "a/lidar")
    sensor = ",".join(map(str, MOUNTING[1]))
    assert_mapped(cli, "drive", "--poses=/tf", f"--sensor-pose={sensor}")
