"""What `run` shows after one file, and one bag for all the inputs."""

import json
from pathlib import Path

import laspy
import numpy as np
import pytest
from support.jobs import terrain, unet, write_las, write_sweeps

from spcli.jobs import compute


def test_the_classes_are_counted_and_the_layers_wait_for_verbose(cli):
    run = "run", "street", "sample:street"
    (file,) = cli(*run, "-o", "out.laz", "--json").json["files"]
    written = laspy.read("out.laz")
    labels = np.asarray(written["label"])[np.asarray(written["confidence"]) > 0]
    counts = np.unique(labels, return_counts=True)[1].tolist()
    assert [each["points"] for each in file["classes"] if each["points"]] == counts
    shown = cli(*run).out
    assert f"{max(counts):,}" in shown
    assert "time, ms" not in shown
    assert "time, ms" in cli(*run, "--verbose").out
    assert "predicted" not in cli("run", "minkunet", run[2], "--set", "params.width=0.125").out


@pytest.mark.parametrize("options", ["--format laz", "--format label", "--format npz --tile 9"])
def test_a_job_records_classes_and_confidence_and_names_the_doubtful_files(cli, options):
    Path("in").mkdir()
    for seed in range(4):
        write_las(f"in/{seed}.laz", terrain(seed, 300 + 200 * seed))
    cli("run", "airborne", "in", "--format", "laz", "-o", "expected")
    expected = [laspy.read(f"expected/{seed}.laz") for seed in range(4)]
    means = [np.mean(each["confidence"], dtype=float) for each in expected]
    run = "run", "airborne", "in", "-o", "out", *options.split()
    shown = cli(*run).out.partition("review")[2]
    entries = map(json.loads, Path("out/manifest.jsonl").read_text().splitlines())
    for entry, cloud, mean in zip(entries, expected, means, strict=True):
        counts = np.bincount(cloud["label"], minlength=len(entry["classes"]))
        assert [each["points"] for each in entry["classes"]] == counts.tolist()
        assert entry["mean_confidence"] == pytest.approx(mean, abs=1e-4)
    doubtful = [f"out/{seed}.{options.split()[1]}" for seed in np.argsort(means)[:2]]
    assert [word for word in shown.split() if word.startswith("out/")] == doubtful
    assert cli(*run, "--json").json["review"] == doubtful  # From the manifest alone.


def test_a_detector_shows_its_boxes_without_an_output(cli):
    run = "run", "second_detector", "sample:street", "--crop", "0,-9,18,9", "--seed", 0
    run += "--set", "boxes.min_score=0"
    (file,) = cli(*run, "--json").json["files"]
    assert file["boxes"] == len(file["detections"]) > 0
    best = max(file["detections"], key=lambda box: box["score"])
    assert f"{best['center'][0]:.2f}" in cli(*run).out


@pytest.mark.parametrize("cause", ["corrupt", "replaced"])
def test_a_bag_is_written_whole_or_not_at_all(cli, monkeypatch, cause):
    run = "run", unet(), write_sweeps(3, points=200), "--seed", 0, "-o", "out.mcap"
    cli(*run)
    good, compute_tile = Path("out.mcap").read_bytes(), compute.compute_tile

    def replacing(*arguments):
        terrain(9, 100).tofile("in/drive0/000.bin")
        return compute_tile(*arguments)

    if cause == "corrupt":
        Path("in/drive0/002.bin").write_bytes(bytes(10))
    else:
        monkeypatch.setattr(compute, "compute_tile", replacing)
    cli.refuses(*run, says=["002.bin failed" if cause == "corrupt" else "000.bin: it changed"])
    assert Path("out.mcap").read_bytes() == good


@pytest.mark.parametrize("options", [[], ["--tile", 9], ["--extra-fields", "none"]])
def test_points_that_keep_their_class_are_not_counted_as_predicted(cli, options):
    write_las("a.laz", terrain(0, 900), classification=np.repeat([1, 9], [600, 300]))
    run = "run", "airborne", "a.laz", "-o", "out.laz", *options
    (file,) = cli(*run, "--json").json["files"]
    counts = {each["name"]: each["points"] for each in file["classes"]}
    assert sum(counts.values()) == 600
    assert counts["ground"] == (laspy.read("out.laz").classification == 2).sum()
    assert "no class to the other 300 points" in cli(*run).out


@pytest.mark.parametrize(
    "command", [["bench"], ["check"], ["diff", "--against=cpu"], ["quantize", "-o", "q.npz"]]
)
def test_an_input_that_must_be_held_whole_and_cannot_fit(cli, monkeypatch, command):
    monkeypatch.setattr("spcli.jobs.memory.available_memory", lambda: 0)  # That leaves 16 MB.
    done = cli(*command, "minkunet", "sample:street", "--seed=0", code=2)
    assert "voxels in one piece needs" in done.err and "convert --crop" in done.err
    np.zeros((400_000, 4), np.float32).tofile("large.bin")
    assert "reading it needs" in cli(*command, "minkunet", "large.bin", "--seed=0", code=2).err
