import json
import math
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from support.detectors import box
from support.jobs import terrain

import spcli
from spcli.io.boxes import parse_boxes
from spcli.view.scene import cloud_scene, tensor_scene, with_boxes

BOXES = [box("_car $x$", 0.9, (5, 1, 0), (4, 2, 1), math.pi / 2), box("bus", 0.2, (-4, 3, 0))]


@pytest.fixture(autouse=True)
def _files(_in_an_empty_folder):
    terrain(0, 300).tofile("scan.bin")
    Path("boxes.json").write_text(json.dumps({"boxes": BOXES}))


def test_outlines_point_along_the_heading_and_move_with_the_points(cli):
    shift = "1,0,0,10,0,1,0,0,0,0,1,0"
    cli("voxelize", "scan.bin", "--size", 1, "--transform", shift, "-o", "voxels.npz")
    cloud = spcli.adjust_cloud(spcli.read_cloud("scan.bin"), transform=json.loads(f"[{shift}]"))
    for scene in (cloud_scene(cloud, None), tensor_scene(Path("voxels.npz"), None, None)):
        (outlines,) = with_boxes(scene, parse_boxes(BOXES), min_score=0.5).outlines
        lengths = np.linalg.norm(np.diff(outlines.lines[:12], axis=1), axis=2).ravel()
        np.testing.assert_allclose(np.sort(lengths), [1] * 4 + [2] * 4 + [4] * 4)
        arrowhead = [[[14, -1, 0.5], [15, 3, 0.5]], [[16, -1, 0.5], [15, 3, 0.5]]]
        np.testing.assert_allclose(outlines.lines[12:], arrowhead)


@pytest.mark.slow
def test_the_picture_has_each_class_in_its_colour(cli):
    report = cli("view", "scan.bin", "--boxes", "boxes.json", "-o", "a.png", "--json").json
    top_view = imread("a.png")[:, :750, :3]
    car, bus = (
        np.argwhere(np.abs(top_view - to_rgb(entry["color"])).max(axis=2) < 0.1).mean(axis=0)
        for entry in report["boxes"].values()
    )
    assert car[0] > bus[0] and car[1] > bus[1]  # The car is below the bus, and to its right.
    Path("none.json").write_text('{"boxes": []}')
    assert "Boxes: 0" in cli("view", "scan.bin", "--boxes", "none.json", "-o", "a.png").out


def test_refusals(cli):
    cli.refuses("view", "scan.bin", "--boxes", "lost.json", "-o", "a.png", says=["lost.json"])
    Path("a.png").symlink_to("boxes.json")
    cli.refuses("view", "scan.bin", "--boxes", "boxes.json", "-o", "a.png", says=["an input"])
