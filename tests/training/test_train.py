import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.jobs import write_las
from support.networks import write_config

import spcli
from spcli.training.folder import read_state

LAYERS = [
    {"name": "stem", "op": "subm_conv", "out": 8, "kernel": 3},
    {"name": "norm", "op": "batch_norm"},
    {"op": "relu"},
    {"name": "scores", "op": "linear", "out": 2, "bias": True},
]
CLASSES = {"names": ["floor", "$1e5"], "truth": [[2], [5, 6]], "asprs": [2, 6]}
TRAIN = ("train", "net.yaml", "data", "-o", "model", "--threads", 1)


def scene(seed):
    """A floor of code 2, a wall of code 6, and a few points of a code that no class lists."""
    rng = np.random.default_rng(seed)
    floor, wall = rng.uniform(0, [12, 9, 0.05], (1500, 3)), rng.uniform(0, [12, 0.05, 5], (500, 3))
    xyz = np.concatenate([floor, wall + np.array([0, 4, 1.2])])
    codes = np.where(rng.random(len(xyz)) < 0.05, 9, np.repeat([2, 6], [1500, 500]))
    return xyz, codes


def configure(layers=LAYERS, classes=CLASSES, path="net.yaml"):
    training = {"voxels": 400, "rate": 0.03, "steps": 30}
    grid = {"size": 0.5, "features": ["1", "1e0"]}
    return write_config(layers, path, voxelize=grid, classes=classes, training=training)


@pytest.fixture(autouse=True)
def _labelled(_in_an_empty_folder, monkeypatch):
    monkeypatch.setattr("spcli.training.loop._VALIDATIONS", 2)
    configure()
    Path("data").mkdir()
    for seed, path in enumerate(["data/a.laz", "held.laz"]):
        xyz, codes = scene(seed)
        write_las(path, np.c_[xyz, codes], corner=(500_000, 4_100_000, 30), classification=codes)
    xyz, codes = scene(5)
    np.savez("data/b.npz", **dict(zip("xyz", xyz.T, strict=True)), label=codes)


def test_it_learns_and_run_takes_the_model_as_it_is(cli):
    report = cli(*TRAIN, "--validate", "held.laz", "--json").json
    assert {path.name for path in Path("model").iterdir()} == {
        *("model.yaml", "model.safetensors", "state.safetensors", "curves.png")
    }
    codes = np.concatenate([scene(0)[1], scene(5)[1]])
    assert [each["points"] for each in report["classes"]] == [sum(codes == 2), sum(codes == 6)]
    cli("run", "model/model.yaml", "held.laz", "-o", "out.laz")
    found, true = spcli.read_cloud("out.laz")["classification"], scene(1)[1]
    ious = [
        ((found == c) & (true == c)).sum() / (((found == c) | (true == c)) & (true != 9)).sum()
        for c in (2, 6)
    ]
    assert min(ious) > 0.9
    assert [each["iou"] for each in report["classes"]] == pytest.approx(ious)


def test_the_best_weights_are_kept_and_not_the_last(cli):
    cli(*TRAIN)
    xyz, codes = scene(3)
    np.savez("swapped.npz", **dict(zip("xyz", xyz.T, strict=True)), label=8 - codes)
    again = ("model/model.yaml", "swapped.npz", "--validate", "held.laz", "-o", "worse")
    report = cli("train", *again, "--set", "training.rate=0.5", "--json").json
    assert report["best_step"] == 0 and report["validations"][-1]["mean_iou"] < 0.5
    assert (
        Path("worse/model.safetensors").read_bytes() == Path("model/model.safetensors").read_bytes()
    )


def test_it_starts_from_weights_for_other_classes(cli):
    cli(*TRAIN, "--steps", 2)
    three = {"names": ["a", "b", "c"], "truth": [[2], [6], [9]]}
    layers = [*LAYERS[:-1], LAYERS[-1] | {"out": 3}, {"op": "softmax"}]
    more = ("train", configure(layers, three, "three.yaml"), "data", "--steps", 2, "-o", "three")
    cli(*more, "-w", "model/model.safetensors")
    before, after = (load_file(f"{name}/model.safetensors") for name in ("model", "three"))
    assert after["scores.weight"].shape == (3, 8)
    assert 0 < np.abs(after["stem.weight"] - before["stem.weight"]).max() < 0.01
    np.testing.assert_array_equal(after["norm.running_var"], before["norm.running_var"])


def test_a_code_that_two_classes_list_teaches_neither_against_the_other(cli):
    layers = [*LAYERS[:-1], LAYERS[-1] | {"out": 3}]
    configure(layers, {"names": ["a", "b", "c"], "truth": [[2], [6], [6]]})
    assert "no point of b, c" in cli(*TRAIN).err
    cli("run", "model/model.yaml", "held.laz", "-o", "out.ply")
    found, true = spcli.read_cloud("out.ply")["label"], scene(1)[1]
    assert ((found > 0) == (true == 6))[true != 9].mean() > 0.95


def test_another_training_is_never_replaced_unasked(cli):
    cli(*TRAIN, "--steps", 2)
    weights = Path("model/model.safetensors").read_bytes()
    assert cli(*TRAIN, "--steps", 2, "--json").json["resumed_at"] == 2
    cli.refuses(*TRAIN, "--steps", 3, says=["other data, settings", "--force"])
    shutil.copy("held.laz", "data/a.laz")
    cli.refuses(*TRAIN, "--steps", 2, says=["other data, settings"])
    cli.refuses(*TRAIN, "-w", "model/model.safetensors", "--force", says=["overwrite an input"])
    Path("model/state.safetensors").unlink()
    cli.refuses(*TRAIN, "--steps", 2, says=["did not write"])
    assert Path("model/model.safetensors").read_bytes() == weights
    cli(*TRAIN, "--steps", 2, "--force")
    assert Path("model/model.safetensors").read_bytes() != weights


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (["--set", "classes=null"], ["no 'classes'"]),
        (["--set", "classes.truth=[[40],[41]]"], ["no point of the training data", "[40], [41]"]),
        (["--set", "classes.truth=[[2]]"], ["2 names, but 1"]),
        (["--label-field", "kind"], ["a.laz", "no field 'kind'"]),
        (["-w", "second"], ["no trained weights"]),
    ],
)
def test_bad_input_leaves_nothing_behind(cli, change, says):
    cli.refuses(*TRAIN, *change, says=says)


def test_a_file_that_is_read_in_parts_gives_the_same_scores(cli, monkeypatch):
    cli(*TRAIN, "--steps", 8)
    again = ("train", "model/model.yaml", "data", "--validate", "held.laz", "--steps", 1, "--json")
    whole = cli(*again, "-o", "whole").json
    monkeypatch.setattr("spcli.training.store._POINTS_AT_ONCE", 300)
    monkeypatch.setattr("spcli.training.validation._PIECE_VOXELS", 200)
    parts = cli(*again, "-o", "parts").json
    assert parts["validations"][0] == whole["validations"][0]


@pytest.mark.slow
def test_after_sigkill_it_ends_with_the_bits_of_an_undisturbed_run():
    def command(folder):
        given = ["train", "net.yaml", "data", "--validate", "held.laz", "--steps", "200", "--json"]
        return [sys.executable, "-m", "spcli", *given, "--threads", "1", "-o", folder]

    subprocess.run(command("whole"), check=True, capture_output=True)
    child = subprocess.Popen(command("killed"), stderr=subprocess.DEVNULL)
    while child.poll() is None and not ((saved := read_state(Path("killed"))) and saved[0].losses):
        time.sleep(0.01)
    child.kill()
    assert child.wait() == -signal.SIGKILL
    done = subprocess.run(command("killed"), check=True, capture_output=True)
    assert 0 < json.loads(done.stdout)["resumed_at"] < 200
    files = [
        {path.name: path.read_bytes() for path in Path(n).iterdir()} for n in ("whole", "killed")
    ]
    assert files[0] == files[1]


def test_a_stored_state_of_version_1_opens_whole():
    history, arrays = read_state(Path(__file__).parents[1] / "fixtures/training1")
    assert (len(history.losses), [each["step"] for each in history.validations]) == (
        4,
        [1, 2, 3, 4],
    )
    assert arrays["moments/0/exp_avg"].shape == arrays["best/stem.weight"].shape == (8, 2, 3, 3, 3)
