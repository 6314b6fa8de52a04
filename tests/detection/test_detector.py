import csv
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.detectors import pose, small_detector
from support.jobs import terrain

import spcli
from spcli.backends.cpu import instruction_sets
from spcli.data.boxes import Boxes
from spcli.detection.overlap import Footprints


@pytest.fixture
def cloud():
    jitter = np.random.default_rng(0).random((600, 4), "f4") / 100  # Off the voxels' borders.
    rows = terrain(0, 600) + jitter
    rows.tofile("scan.bin")
    return spcli.read_cloud("scan.bin")


def written(path="boxes.json"):
    return json.loads(Path(path).read_text())["boxes"]


def assert_same(found, expected, tolerance=1e-9):
    assert [box["class"] for box in found] == [box["class"] for box in expected] != []
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        assert abs(math.remainder(ours["heading"] - theirs["heading"], math.tau)) <= tolerance
        for key in ours.keys() - {"class", "heading"}:
            np.testing.assert_allclose(ours[key], theirs[key], rtol=0, atol=tolerance)


def sigmoid(logit):
    return 1 / (1 + math.exp(-logit))


def center_candidates(maps, group, names):
    """A plain reading of the manual, cell by cell, from the whole maps."""
    for row, (_, i, j) in enumerate(maps[f"{group}.hm"].coords.tolist()):
        at = {name[2:]: t.features[row].tolist() for name, t in maps.items() if name[0] == group}
        x, y = (i + at["center"][0]) * 1 - 10, (j + at["center"][1]) * 0.75 - 5
        for name, logit in zip(names, at["hm"], strict=True):
            yield {
                "class": name,
                "score": sigmoid(logit),
                "center": [x, y, *at["center_z"]],
                "size": np.exp(at["dim"]).tolist(),
                "heading": math.atan2(at["rot"][1], at["rot"][0]),
                "velocity": at["vel"],
            }


def anchor_candidates(maps):
    anchors = [(2, 1, 1.5, -0.25, 0), (2, 1, 1.5, -0.25, 1.57), (3, 2, 1, 1, 0.3)]
    for row, (_, i, j) in enumerate(maps["cls"].coords.tolist()):
        for a, (length, width, height, z, angle) in enumerate(anchors):
            logits, t, bins = (maps[n].features[row].reshape(3, -1)[a].tolist() for n in maps)
            x, y = (i * 24 / 23, j * 12 / 15) if a < 2 else (i + 0.5, (j + 0.5) * 0.75)
            diagonal = math.hypot(length, width)
            yield {
                "class": ["car", "bus"][np.argmax(logits)],
                "score": sigmoid(max(logits)),
                "center": [x - 10 + t[0] * diagonal, y - 5 + t[1] * diagonal, z + t[2] * height],
                "size": (np.exp(t[3:6]) * [length, width, height]).tolist(),
                "heading": (angle + t[6] - 0.78539) % math.pi + 0.78539 + math.pi * np.argmax(bins),
            }


def selected(candidates, min_score=0.1, max_candidates=60, center_range=None, **later):
    best = sorted(candidates, key=lambda box: -box["score"])[:max_candidates]
    low, high = np.reshape(center_range or [-99] * 3 + [99] * 3, (2, 3))
    best = [
        b
        for b in best
        if b["score"] > min_score and all((low <= b["center"]) & (b["center"] <= high))
    ]
    best, kept = best[: later.get("nms_candidates")], []
    rows = np.arange(len(best))
    for row, overlaps in enumerate(Footprints(Boxes.from_records(best)).iou_table(rows, rows)):
        if not (overlaps[kept] > 0.2).any():
            kept.append(row)
    return [best[row] for row in kept[: later.get("max_boxes")]]


@pytest.mark.parametrize("head", ["centers", "anchors"])
@pytest.mark.parametrize(
    "limits",
    [
        {"max_candidates": 7},
        {"max_boxes": 4},
        {"min_score": "among the best"},
        {"center_range": [-6, -3, -5, 9, 4, 5], "nms_candidates": 12},
    ],
)
def test_boxes_are_those_decoded_from_the_whole_maps(cloud, head, limits):
    if "min_score" in limits:
        scores = sorted(
            b["score"] for b in spcli.Model.load(small_detector(head), seed=0).detect(cloud)
        )
        limits = {"min_score": (scores[-4] + scores[-5]) / 2}
    model = spcli.Model.load(small_detector(head, **limits), seed=0)
    maps = model.run(model.voxelize(cloud).tensor)
    assert {len(tensor) for tensor in maps.values()} == {24 * 16}
    groups = [anchor_candidates(maps)]
    if head == "centers":
        groups = [
            center_candidates(maps, "a", ["car"]),
            center_candidates(maps, "b", ["bus", "van"]),
        ]
    groups = [list(group) for group in groups]
    expected = [box for group in groups for box in selected(group, **limits)]
    assert_same(model.detect(cloud), expected)
    for key in limits.keys() - {"max_candidates"}:  # Each limit binds.
        others = {name: value for name, value in limits.items() if name != key}
        assert [box for group in groups for box in selected(group, **others)] != expected


def with_weights(config, change):
    spcli.Model.load(config, seed=0).save_weights("weights.npz")
    with np.load("weights.npz") as stored:
        weights = dict(stored)
    change(weights)
    np.savez("weights.npz", **weights)
    return spcli.Model.load(config, "weights.npz")


def zeroed(weights):
    for values in weights.values():
        if values.dtype == np.float32:
            values[...] = 0


def test_equal_scores_go_by_x_then_y_then_channel(cloud):
    boxes = with_weights(small_detector(max_candidates=34, nms_iou=1), zeroed).detect(cloud)
    cells = [(i - 10, j * 0.75 - 5) for i in range(3) for j in range(16)]
    expected = [("car", *cell) for cell in cells[:34]]
    expected += [(name, *cell) for cell in cells[:17] for name in ("bus", "van")]
    assert [(box["class"], *box["center"][:2]) for box in boxes] == expected


@pytest.mark.parametrize(("head", "gives_boxes"), [("anchors", True), ("centers", False)])
def test_only_anchors_take_a_score_that_equals_the_threshold(cloud, head, gives_boxes):
    model = with_weights(small_detector(head, min_score=0.5), zeroed)
    assert bool(model.detect(cloud)) == gives_boxes


@pytest.mark.parametrize(("branch", "says"), [("dim", "overflow"), ("hm", "scores of 'a.hm'")])
def test_values_that_are_not_numbers_are_refused(cloud, branch, says):
    def spoil(weights):
        weights[f"a.{branch}.2.bias"].fill(1e4)
        if branch == "hm":  # Infinite features, times weights of zero.
            weights["neck.bias"].fill(1e30)
            weights["a.hm.0.weight"].fill(1e30)
            weights["a.hm.2.weight"].fill(0)

    with pytest.raises(spcli.SpcliError, match=says):
        with_weights(small_detector(), spoil).detect(cloud)


@pytest.mark.parametrize("head", ["centers", "anchors"])
@pytest.mark.parametrize("rows", [np.zeros((0, 4)), np.full((3, 4), 500)])
def test_no_points_in_range_give_no_boxes(cli, head, rows):
    np.save("scan.npy", rows.astype("f4"))
    for name in ("boxes.json", "boxes.csv"):
        assert (
            "0 boxes"
            in cli(
                "run",
                small_detector(head),
                "--seed=0",
                "scan.npy",
                "--fields",
                "x,y,z,intensity",
                "-o",
                name,
            ).out
        )
    assert written() == []
    assert cli("compare", "boxes.json", "boxes.csv", "--json").json["verdict"] == "identical"


def test_python_json_csv_and_stored_voxels_give_the_same_bits(cli, cloud):
    config = small_detector()
    report = cli("run", config, "--seed=0", "scan.bin", "-o", "boxes.json", "--json").json
    assert report["files"][0]["boxes"] == len(written()) > 5
    for name in instruction_sets():
        for threads in (1, 3):
            model = spcli.Model.load(config, device=f"cpu:{name}", threads=threads, seed=0)
            assert model.detect(cloud) == written()
    cli("run", config, "--seed=0", "scan.bin", "-o", "boxes.csv")
    header, *rows = csv.reader(Path("boxes.csv").read_text().splitlines())
    assert ",".join(header) == "class,score,x,y,z,dx,dy,dz,heading,vx,vy"
    assert [[row[0], *map(float, row[1:])] for row in rows] == [
        [b["class"], b["score"], *b["center"], *b["size"], b["heading"], *b["velocity"]]
        for b in written()
    ]


def test_boxes_return_to_the_inputs_frame_and_units(cli, cloud):
    config, centre = small_detector(), np.median(cloud.xyz.astype("f8"), axis=0)
    fields = dict(zip("xyz", (cloud.xyz - centre).T, strict=True)) | {
        "intensity": cloud["intensity"]
    }
    plain = spcli.Model.load(config, seed=0).detect(spcli.PointCloud(fields))
    placing = pose(2.0, (7e5, -3e6, 40))[0]  # In millimetres.
    xyz = 1000 * cloud.xyz.astype("f8") @ placing[:3, :3].T + placing[:3, 3]
    np.savez("far.npz", points=xyz, intensity=cloud["intensity"])
    np.savetxt("back.txt", np.linalg.inv(placing))
    flags = "--transform", "back.txt", "--recenter", "--units", "mm"
    cli("run", config, "--seed=0", "far.npz", *flags, "-o", "boxes.json")
    expected = [
        box
        | {
            "center": (placing @ [*1000 * (box["center"] + centre), 1])[:3],
            "size": np.multiply(box["size"], 1000),
            "heading": box["heading"] + 2,
            "velocity": 1000 * placing[:2, :2] @ box["velocity"],
        }
        for box in plain
    ]
    assert_same(written(), expected, tolerance=1e-2)
    cli("voxelize", "far.npz", "-c", config, *flags, "-o", "voxels.npz")
    cli("run", config, "--seed=0", "voxels.npz", "-o", "again.json")
    assert written("again.json") == written()


def test_a_transform_that_tilts_or_flattens_is_refused(cli, cloud):
    run = "run", small_detector(), "--seed=0", "scan.bin", "-o", "boxes.json", "--transform"
    cli.refuses(*run, "1,0,0,0,0,1,0,0,0,0,0,0", says=["flattens"])
    cli.refuses(*run, "1,0,0,0,0,0.8,-0.6,0,0,0.6,0.8,0", says=["ten degrees", "spcli convert"])
    cli(*run, "1,0,0,0,0,0.9988,-0.05,0,0,0.05,0.9988,0")


def test_a_shift_is_added_to_the_points_and_taken_off_the_boxes(cloud):
    shift, config = np.float32([0.25, -0.5, 0.75]), small_detector()
    moved = dict(zip("xyz", (cloud.xyz + shift).T, strict=True), intensity=cloud["intensity"])
    plain = spcli.Model.load(config, seed=0).detect(spcli.PointCloud(moved))
    model = spcli.Model.load(config, seed=0, overrides=["dataset.shift=0.25,-0.5,0.75"])
    assert_same(model.detect(cloud), [box | {"center": box["center"] - shift} for box in plain])


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("-o out.laz", ["gives boxes", ".json", "--channels"]),
        ("-o out.json --tap neck", ["--tap is for an .npz"]),
        ("-o out.json --tile 5", ["cannot be tiled"]),
        ("-o out.json --set boxes=null", ["no 'boxes' section", "second_detector"]),
        ("-o out.json --set boxes.head=pillars", ["anchors, centers"]),
        ("-o out.json --set boxes.nms_iou=2", ["nms_iou", "from 0 to 1"]),
        ("-o out.json --set boxes.groups.0.classes=a,b", ["'a.hm' has 1 channels", "needs 2"]),
        ("-o out.json --set boxes.groups.0.from=c", ["no layer is named 'c.hm'"]),
        ("-o out.json --set voxelize.range=null", ["fixed grid"]),
        ("-o out.json --set boxes.center_range=1,0,0,0,1,1", ["minimum above"]),
    ],
)
def test_refusals(cli, cloud, flags, says):
    cli.refuses("run", small_detector(), "--seed=0", "scan.bin", *flags.split(), says=says)


@pytest.mark.slow
def test_a_detector_does_not_import_torch(cloud):
    script = "import sys; sys.modules['torch'] = None; from spcli.cli.main import main; main()"
    command = ["run", small_detector(), "--seed=0", "scan.bin", "-o", "boxes.json"]
    subprocess.run([sys.executable, "-c", script, *command], check=True)
    assert written()


def test_seeded_weights_leave_out_the_boxes_that_overflow(cloud):
    loud = spcli.adjust_cloud(cloud, fields={"intensity": "intensity*3000"})
    model = spcli.Model.load(small_detector(), seed=0)
    sizes = np.array([box["size"] for box in model.detect(loud)])
    assert len(sizes) and (sizes <= np.finfo("f4").max).all()
    model.save_weights("w.npz")
    with pytest.raises(spcli.SpcliError, match="overflow"):
        spcli.Model.load(small_detector(), "w.npz").detect(loud)
