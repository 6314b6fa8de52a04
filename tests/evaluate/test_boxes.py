import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from support.detectors import box

from spcli.evaluate import protocols
from spcli.io.box_labels import read_labels

pytestmark = pytest.mark.filterwarnings("ignore::spcli.errors.SpcliWarning")

# A camera 0.3 m ahead of the lidar and 0.1 m below it.
CALIB = """P2: 700 0 620 0 0 700 180 0 0 0 1 0
R0_rect: 1 0 0 0 1 0 0 0 1
Tr_velo_to_cam: 0 -1 0 0 0 0 -1 -0.1 1 0 0 -0.3
"""
CAR = box("Car", center=(20.3, 2, -0.85), size=(4, 2, 1.5), heading=0.5)
KITTI_CAR = f"Car 0 0 0 490 180 610 240 1.5 2 4 -2 1.5 20 {-0.5 - math.pi / 2}"
DONT_CARE = "DontCare -1 -1 -10 500 170 590 190 -1 -1 -1 -1000 -1000 -1000 -10"


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def score(cli, found, truth, *options):
    files = write("found.json", found), write("true.json", truth)
    return cli("evaluate", *files, *options, "--json").json


def aps(report):
    return {each["name"]: each["ap"] for each in report["classes"]}


def row(count, **more):
    return [box(center=(10 * n, 0, 0), **more) for n in range(count)]


def made_up_kitti(frames=70):
    """Crowded frames, with every kind of box that the benchmark treats apart, and tied scores."""
    draw = random.Random(1).uniform
    sizes = {"Car": (1.5, 1.6, 4), "Pedestrian": (1.8, 0.6, 0.8), "Cyclist": (1.7, 0.6, 1.8)}
    kinds = [(n, n) for n in sizes] * 3 + [("Van", "Car"), ("Person_sitting", "Pedestrian")]
    kinds += [("Truck", "Car"), ("Cyclist", "Pedestrian")]

    def line(name, height, *values):
        numbers = " ".join(f"{value:.2f}" for value in values)
        truncation, occlusion = max(draw(-1.5, 0.6), 0), int(max(draw(-4, 4), 0))
        return f"{name} {truncation:.2f} {occlusion} 0 100 100 150 {100 + int(height)} {numbers}\n"

    for frame in range(frames):
        truth, found = [DONT_CARE + "\n"], []
        for _ in range(int(draw(0, 16))):
            true_name, name = kinds[int(draw(0, len(kinds)))]
            place = [*sizes[name], draw(-8, 8), draw(1, 2), draw(5, 20), draw(-3, 3)]
            for _ in range(1 + (draw(0, 1) < 0.2)):  # A twin competes for the same boxes.
                height, place = draw(20, 90), [v + draw(-0.1, 0.1) for v in place]
                truth.append(line(true_name, height, *place))
                for _ in range(int(draw(0.7, 2.6))):
                    error = draw(0, 0.3)
                    near = (v + draw(-error, error) for v in place)
                    found.append(line(name, height + draw(-8, 8), *near, draw(0.3, 1) - error))
        write(f"label_2/{frame:06}.txt", "".join(truth))
        write(f"found/{frame:06}.txt", "".join(found))


def made_up_nuscenes(frames=25):
    """No trailer is true, no bus is found, some boxes are out of range, and scores tie."""
    draw, names = random.Random(2).uniform, list(protocols.NuScenes.classes)
    for frame in range(frames):
        truth, found = [], []
        for _ in range(int(draw(0, 40))):
            name, x, y = names[int(draw(0, 10))], draw(-45, 45), draw(-30, 30)
            for _ in range(int(draw(1, 3))):
                truth.append(box(name, center=(x + draw(-1, 1), y + draw(-1, 1), 0)))
            for _ in range(int(draw(0.7, 4))):
                error = draw(0, 3)
                center = x + draw(-error, error), y + draw(-error, error), draw(-2, 2)
                found.append(box(name, round(draw(0.4, 1) - error / 8, 2), center))
        write(f"true/{frame:06}.json", [each for each in truth if each["class"] != "trailer"])
        write(f"found/{frame:06}.json", [each for each in found if each["class"] != "bus"])


def test_kitti_equals_the_benchmark(cli):
    """The values are from KITTI's C++ evaluation on these files, as the mean at 40 recalls."""
    made_up_kitti()
    report = cli("evaluate", "found", "label_2", "--protocol", "kitti", "--json").json
    expected = [
        [0.0991646, 0.2235087, 0.2741716],
        [0.2023653, 0.2557777, 0.2813179],
        [0.4218336, 0.444276, 0.4510751],
    ]
    found = [[curve["ap"] for curve in each["curves"]] for each in report["classes"]]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert report["mean_ap"] == pytest.approx(np.mean(expected, axis=0)[1], abs=1e-6)
    assert report["other_classes"] == ["Person_sitting", "Truck", "Van"]
    assert "moderate" in cli("evaluate", "found", ".", "--protocol", "kitti", "--plot", "a.png").out
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_nuscenes_equals_the_devkit(cli):
    """The values are from nuscenes-devkit 1.2.0 on these files, with detection_cvpr_2019."""
    made_up_nuscenes()
    report = cli("evaluate", "found", "true", "--protocol", "nuscenes", "--json").json
    expected = [
        0.328453,
        0.3427416,
        0.0,
        0.0,
        0.4156497,
        0.2711028,
        0.289887,
        0.2914918,
        0.3047223,
        0.302529,
    ]
    np.testing.assert_allclose(list(aps(report).values()), expected, atol=1e-6)
    assert report["mean_ap"] == report["benchmark_ap"] == pytest.approx(np.mean(expected), abs=1e-6)


def test_ap_is_the_mean_interpolated_precision_at_40_recalls(cli):
    """A hit, a second box on it, and two hits: precision is 1 to recall 1/4, and 3/4 to 3/4."""
    found = [box(score=1 - n / 10, center=(x, 0, 0)) for n, x in enumerate((0, 0.1, 10, 20))]
    report = score(cli, found, row(4))
    assert report["mean_ap"] == pytest.approx((10 * 1 + 20 * 0.75) / 40)
    assert [report["classes"][0][key] for key in ("name", "boxes", "found")] == ["car", 4, 4]


@pytest.mark.parametrize(
    ("changed", "iou"),
    [
        ({"center": (1, 0, 0)}, 3 / 5),
        ({"center": (0, 0, 0.5)}, 1 / 2),
        ({"heading": math.pi / 2}, 1 / 3),
        ({"size": (2, 1, 0.75)}, 1 / 8),
    ],
)
def test_a_hit_needs_at_least_the_iou_in_3d(cli, changed, iou):
    assert score(cli, [box(**changed)], [box()], "--iou", iou)["mean_ap"] == 1
    assert score(cli, [box(**changed)], [box()], "--iou", iou + 1e-6)["mean_ap"] == 0


def test_the_order_of_equal_scores_does_not_matter(cli):
    found = [box(), box(center=(9, 9, 0))]
    assert [score(cli, found[::step], [box()])["mean_ap"] for step in (1, -1)] == [0.5, 0.5]


@pytest.mark.parametrize("protocol", [(), ("--protocol", "kitti"), ("--protocol", "nuscenes")])
def test_a_useless_detector_scores_zero(cli, protocol):
    for found in ([], [box(center=(5, 9, 0))], row(3, name="pedestrian")):
        assert score(cli, found, row(3), *protocol)["mean_ap"] == 0


def test_classes_and_frames_that_one_side_lacks_do_not_flatter(cli):
    report = score(cli, [box("CAR"), box("van")], [box("car"), box("bus")])
    assert (aps(report), report["mean_ap"]) == ({"bus": 0, "car": 1, "van": None}, 0.5)
    for name, found, truth in (("a", [box()], [box()]), ("b", [], [box()]), ("c", [box()], [])):
        write(f"found/{name}.json", found)
        write(f"true/{name}.json", truth)
    assert cli("evaluate", "found", "true", "--json").json["mean_ap"] == 0.25
    Path("found/b.json").unlink()
    cli.refuses("evaluate", "found", "true", says=["b.json", "--frames"])
    assert (
        cli("evaluate", "found", "true", "--frames", write("a.lst", "a\nc\n"), "--json").json[
            "mean_ap"
        ]
        == 0.5
    )
    cli.refuses(
        "evaluate",
        "found",
        "true",
        "--frames",
        write("b.lst", "a\nb\n"),
        says=["found has no file", " b"],
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", [{key: value for key, value in CAR.items() if key != "score"}]),
        ("a.csv", "class,x,y,z,dx,dy,dz,heading,vx,vy\nCar,20.3,2,-0.85,4,2,1.5,0.5,nan,nan\n"),
        ("a.txt", "20.3 2 -0.85 4 2 1.5 0.5 Car\r\n"),
        ("a.txt", f"{DONT_CARE}\n{KITTI_CAR}\n"),
    ],
)
def test_each_format_of_the_truth_gives_the_same_box(cli, name, content):
    write("found/a.json", [CAR])
    write("set/calib/a.txt", CALIB)
    write(f"set/labels/{name}", content)
    assert cli("evaluate", "found", "set", "--iou", 0.9999, "--json").json["mean_ap"] == 1


def test_a_lidar_that_is_turned_against_the_camera_turns_the_headings():
    write("calib/a.txt", CALIB.replace("0 -1 0 0 0 0 -1 -0.1 1 0 0", "1 0 0 0 0 0 -1 -0.1 0 1 0"))
    path = Path(write("label_2/a.txt", KITTI_CAR))
    boxes = read_labels(path, as_truth=True).in_lidar_frame(path)
    np.testing.assert_allclose(
        [*boxes.centers[0], *boxes.headings], [-2, 20.3, -0.85, 0.5 + math.pi / 2]
    )


def test_kitti_skips_found_boxes_that_the_camera_cannot_see_or_sees_too_small(cli):
    unseen = [box("Car", 1, center) for center in ((-20, 0, -1), (5, 30, -1), (70, 0, -1))]
    write("calib.txt", CALIB)
    for frame in range(41):
        write(f"found/{frame}.json", [CAR, *unseen])
        write(f"label_2/{frame}.txt", KITTI_CAR)
    write("found/empty.json", unseen)
    write("label_2/empty.txt", "")
    report = cli("evaluate", "found", "label_2", "--protocol", "kitti", "--json").json
    assert (report["mean_ap"], report["benchmark_ap"]) == (1, 1 / 3)
    assert report["classes"][0]["found"] == 41


def test_suspicions_are_warned_of(cli):
    for found, options, words in (
        (row(3), ("--protocol", "kitti"), "cannot reach 1"),
        (row(3, name="Vehicle"), (), "share no class"),
    ):
        files = write("found.json", found), write("true.json", row(3))
        assert words in cli("evaluate", *files, *options).err


@pytest.mark.parametrize(
    ("truth", "options", "says"),
    [
        ("", (), "no true box counts"),
        ("99 0 0 4 2 1 0 car", ("--protocol", "nuscenes"), "50 m"),
        ("0 0 0 4 2 1 0 tree", ("--protocol", "kitti"), "cyclist"),
        (KITTI_CAR, (), "calib/a.txt"),
        ("0 0 0 4 2 1 0 car\n0 0 0", (), "line 2 has 3 values"),
        ("0 0 0 4 2 x 0 car", (), "line 1"),
        ("0 0 nan 4 2 1 0 car", (), "not finite"),
        ("0 0 0 4 2 1 0 car\n" * 5001, (), "limit of 5,000"),
        ("", ("--iou", 0), "--iou"),
        ("", ("--iou", 0.5, "--protocol", "kitti"), "own thresholds"),
        ("", ("--protocol", "waymo"), "kitti, nuscenes"),
        ("", ("--min-iou", 0.5), "not for boxes"),
        ("", ("--plot", "a.txt"), "a picture"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_scored_is_refused(cli, truth, options, says):
    files = write("a.json", [box()]), write("true/a.txt", truth)
    cli.refuses("evaluate", *files, *options, says=[says])


def test_swapped_arguments_are_refused(cli):
    files = write("true.txt", "0 0 0 4 2 1 0 car\n"), write("found.json", [box()])
    cli.refuses("evaluate", *files, says=["true.txt", "no score"])
