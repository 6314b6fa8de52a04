"""What other commands do with true boxes: `run` as KITTI's labels, `view` and `quantize`."""

import math
from pathlib import Path

import numpy as np
import pytest
from support.detectors import small_detector

from spcli.data.boxes import Boxes
from spcli.io.box_labels import write_kitti_labels
from spcli.io.kitti import find_camera

pytestmark = pytest.mark.filterwarnings("ignore::spcli.errors.SpcliWarning")


@pytest.fixture
def scans():
    """Two scans in KITTI's layout, whose camera is 0.3 m ahead of the lidar and 0.1 m below it."""
    Path("velodyne").mkdir()
    for seed in range(2):
        points = np.random.default_rng(seed).uniform([-10, -5, -2, 0], [14, 7, 2, 32], (3000, 4))
        points.astype("<f4").tofile(f"velodyne/{seed}.bin")
    Path("calib.txt").write_text(
        "P2: 700 0 620 0 0 700 180 0 0 0 1 0\nTr: 0 -1 0 0 0 0 -1 -0.1 1 0 0 -0.3\n"
    )
    return small_detector(), "velodyne", "--fields", "x,y,z,intensity"


def test_a_box_as_a_line_of_kitti(scans):
    centers, sizes = np.array([[22.3, -3, -0.85], [-9, 0, 0]]), np.array([[4, 2, 1.5]] * 2)
    boxes = Boxes(
        np.array(["Car", "a b"], object), np.array([0.9, 0.5]), centers, sizes, np.zeros(2)
    )
    write_kitti_labels(Path("a.txt"), find_camera(Path("velodyne/0.bin")), boxes)
    seen, behind = (line.split() for line in Path("a.txt").read_text().splitlines())
    rectangle = [620 + 700 * 2 / 24, 180, 620 + 700 * 4 / 20, 180 + 700 * 1.5 / 20]
    alpha = -math.pi / 2 - math.atan2(3, 22)
    expected = [-1, -1, alpha, *rectangle, 1.5, 2, 4, 3, 1.5, 22, -math.pi / 2, 0.9]
    np.testing.assert_allclose([*map(float, seen[1:])], expected, atol=1e-6)
    assert (seen[0], behind[0], *map(float, behind[4:8])) == ("Car", "a_b", 0, 0, 0, 0)


def test_run_writes_kitti_labels_that_evaluate_and_view_read(cli, scans):
    for suffix in ("json", "txt"):
        cli("run", *scans, "--seed", 0, "--format", suffix, "-o", suffix)
    for sides in (("txt", "json"), ("json", "txt")):
        assert cli("evaluate", *sides, "--iou", 0.99, "--json").json["mean_ap"] == 1
    scan, boxes = ("velodyne/0.bin", *scans[2:]), ("--boxes", "json/0.json", "--truth", "txt/0.txt")
    drawn = cli("view", *scan, *boxes, "-o", "a.png", "--json").json["boxes"]
    assert drawn["true car"] == {"count": drawn["car"]["count"], "color": "#000000"}
    Path("calib.txt").unlink()
    cli.refuses("run", scans[0], *scan, "--seed", 0, "-o", "a.txt", says=["calib/0.txt"])


def test_quantize_reports_the_ap_that_evaluate_gives_its_weights(cli, scans):
    command = "quantize", *scans, "--seed", 0, "-o", "q.safetensors"
    assert "int8's have this AP" in cli(*command).out
    reported = cli(*command, "--json").json["boxes"]
    for precision in ("fp32", "int8"):
        options = "--precision", precision, "--format", "json", "-o", precision
        cli("run", *scans, "-w", "q.safetensors", *options)
    assert reported | {"warnings": []} == cli("evaluate", "int8", "fp32", "--json").json
    assert 0.5 < reported["mean_ap"] < 1
