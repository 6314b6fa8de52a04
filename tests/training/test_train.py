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
from spcli.training.trainer import Trainer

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
    monkeypatch.setattr("spcli.training.loop._REPORTS", 2)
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


def test_validating_on_a_file_of_the_training_folder_is_pointed_out(cli):
    assert "will flatter" in cli(*TRAIN, "--validate", "data/../data/a.laz", "--steps", 1).err


def test_the_best_weights_are_kept_and_not_the_last(cli):
    cli(*TRAIN)
    xyz, codes = scene(3)
    np.savez("swapped.npz", **dict(zip("xyz", xyz.T, strict=True)), label=8 - codes)
    again = ("model/model.yaml", "swapped.npz", "--validate", "held.laz", "-o", "worse")
    report = cli("train", *again, "--set", "training.rate=0.5", "--json").json
    assert report["best_step"] == 0 and report["validations"][-1]["mean_iou"] < 0.5
    assert report["start_mean_iou"] == report["mean_iou"] > 0.9
    assert "starting IoU" in cli("train", *again, "--set", "training.rate=0.5").out
    assert (
        Path("worse/model.safetensors").read_bytes() == Path("model/model.safetensors").read_bytes()
    )


def test_it_starts_from_weights_for_other_classes(cli):
    cli(*TRAIN, "--steps", 2)
    three = {"names": ["a", "b", "c"], "truth": [[2], [6], [9]]}
    layers = [*LAYERS[:-1], LAYERS[-1] | {"out": 3}, {"op": "softmax"}]
    more = ("train", configure(layers, three, "three.yaml"), "data", "--steps", 2, "-o", "three")
    cli(*more, "-w", shutil.copy("model/model.safetensors", "bare.safetensors"))
    before, after = (load_file(f"{name}/model.safetensors") for name in ("model", "three"))
    assert after["scores.weight"].shape == (3, 8)
    assert 0 < np.abs(after["stem.weight"] - before["stem.weight"]).max() < 0.01
    np.testing.assert_array_equal(after["norm.running_var"], before["norm.running_var"])


@pytest.mark.parametrize("start", ["model/model.safetensors", "model/model.yaml"])
def test_a_network_with_more_classes_features_and_channels_starts_with_the_same_scores(cli, start):
    cli(*TRAIN, "--steps", 2, "--set", "voxelize.features=[1, z % 1]")
    classes = {"names": ["water", "wall", "floor"], "asprs": [9, 6, 8]}
    layers = [LAYERS[0] | {"out": 11}, *LAYERS[1:-1], LAYERS[-1] | {"out": 3}]
    changes = "--set", "voxelize.features=[z % 1, x % 1, 1]", "--set", "training.rate=1e-12"
    more = configure(layers, classes, "more.yaml")
    cli("train", more, "data/a.laz", "--steps", 1, "-w", start, *changes, "-o", "more")
    cloud = spcli.read_cloud("held.laz")
    before, after = (
        model.run(model.voxelize(cloud).tensor)["scores"].features
        for model in map(spcli.Model.load, ("model/model.yaml", "more/model.yaml"))
    )
    np.testing.assert_allclose(after, np.c_[before.mean(axis=1), before[:, ::-1]], atol=1e-5)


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
        (["--set", "classes.truth=[[9],[41]]", "--ignore", 2], ["no class: 6", "--ignore 6"]),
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
    monkeypatch.setattr("spcli.training.crops._PIECE_VOXELS", 200)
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


def model_files(folder="model"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def stop_after(monkeypatch, share):
    """Make the step after this share of a training fail."""
    step = Trainer.step

    def failing(self, batch, progress):
        if progress > share:
            raise spcli.SpcliError("stopped")
        return step(self, batch, progress)

    monkeypatch.setattr(Trainer, "step", failing)


@pytest.mark.parametrize("share", [0, 0.8])
def test_a_forced_training_that_fails_leaves_the_earlier_model(cli, monkeypatch, share):
    cli(*TRAIN, "--steps", 2)
    before, again = model_files(), (*TRAIN, "--steps", 4, "--validate", "held.laz")
    with monkeypatch.context() as patch:
        stop_after(patch, share)
        cli.refuses(*again, "--force", says=["stopped"])
    changed = {name for name, data in model_files().items() if data != before[name]}
    assert changed == ({"state.safetensors"} if share else set())
    report = cli(*again, *([] if share else ["--force"]), "--json").json
    assert (report["resumed_at"], report["warnings"]) == (2 if share else 0, [])
    assert [name for name, data in model_files().items() if data == before[name]] == []


def test_an_untrained_model_is_never_written(cli, monkeypatch):
    monkeypatch.setattr("spcli.training.loop._SECONDS_BETWEEN_SAVES", 1000)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda *_: None)
        cli.refuses(*TRAIN, "--validate", "held.laz", says=["nothing was trained"])
    cli.refuses(*TRAIN, "--steps", 40, "--set", "training.rate=1e12", says=["no longer finite"])
    stop_after(monkeypatch, 0)
    cli.refuses(*TRAIN, "--validate", "held.laz", says=["stopped"])


def test_a_users_files_and_edits_are_kept(cli):
    Path("model/.points").mkdir(parents=True)
    for name in (".points/mine", "curves.png"):
        Path("model", name).write_text("mine")
    cli(*TRAIN, "--steps", 2)
    config = Path("model/model.yaml")
    config.write_text(edited := config.read_text() + "# Mine.\n")
    cli(*TRAIN, "--steps", 2)
    assert config.read_text() == edited
    Path("model/state.safetensors").write_text("mine")
    cli(*TRAIN, "--steps", 3, "--force")
    assert Path("model/model.kept-1.yaml").read_text() == edited != config.read_text()
    for name in (".points/mine", "curves.kept-1.png", "state.kept-1.safetensors"):
        assert Path("model", name).read_text() == "mine"


@pytest.mark.parametrize("rate", [1e-9, 0.03])
def test_validation_scores_as_evaluate_does(cli, rate):
    """Code 6 is shared, a part of the wall is out of range, and one model learns nothing."""
    classes = {"names": ["a", "b", "c"], "truth": [[2], [6, 9], [6]], "asprs": [2, 6, 6]}
    configure([*LAYERS[:-1], LAYERS[-1] | {"out": 3}], classes)
    changes = (f"training.rate={rate}", "voxelize.range=[499990,4099990,20,500020,4100020,35.5]")
    options = ("--validate", "held.laz", "--steps", 10, "--set", changes[0], "--set", changes[1])
    trained = cli("train", "net.yaml", "data/a.laz", "-o", "model", *options, "--json").json
    cli("run", "model/model.yaml", "held.laz", "-o", "out.laz")
    scored = cli("evaluate", "out.laz", "held.laz", "--classes", "net.yaml", "--json").json
    assert scored["points"] == 2000 and sum(row[-1] for row in scored["confusion"]) > 0
    assert trained["mean_iou"] == pytest.approx(scored["mean_iou"])
    assert {c["name"]: c["iou"] for c in trained["classes"] if c["iou"] is not None} == {
        c["name"]: c["iou"] for c in scored["classes"]
    }
    assert trained["classes"][0]["iou"] < (0.75 if rate < 1e-6 else 1)


def test_semantic_kittis_ids_train_the_classes_that_they_name(cli):
    xyz = scene(0)[0]
    np.c_[xyz, np.zeros(len(xyz))].astype("<f4").tofile("scan.bin")
    ids = {0: 100, 1: 50, 40: 700, 72: 300, 50: 400, 71: 200, 252: 150, 81: 60, 99: 40}
    np.repeat(list(ids), list(ids.values())).astype("<u4").tofile("scan.label")
    report = cli("train", "street", "scan.bin", "--steps", 1, "-o", "tuned", "--json").json
    assert [each["points"] for each in report["classes"]] == [1000, 400, 200, 150, 100]
    configure(classes={"names": ["mine", "yours"]})
    cli.refuses("train", "net.yaml", "scan.bin", "-o", "other", says=["92.5%", "classes.truth"])


def test_tuning_refuses_features_that_the_weights_never_saw(cli):
    expected = "voxelize.features=['1', {field: z, expect: [0, 50]}]"
    assert "far outside" not in cli(*TRAIN, "--steps", 1, "--set", expected).err
    far = "--field", "z=z+1000"
    tune = ("train", "model/model.yaml", "data", *far, "--steps", 1, "-o", "tuned")
    cli.refuses(*tune, says=["far outside", "--trust-input"])
    cli(*tune, "--trust-input")
    cli("run", "tuned/model.yaml", "data", *far, "-o", "out")  # It has seen them now.


def test_a_folder_of_the_first_format_runs_resumes_and_is_replaced(cli):
    """The release a68ff32 wrote it, and was stopped after two of four steps."""
    shutil.copytree(
        Path(__file__).parents[1] / "fixtures/training1_folder", ".", dirs_exist_ok=True
    )
    before = model_files()
    cli("run", "model/model.yaml", "data.laz", "-o", "out.laz")
    options = ("--validate", "data.laz", "-o", "model", "--threads", 1, "--json")
    report = cli("train", "net.yaml", "data.laz", *options).json
    assert (report["resumed_at"], report["warnings"]) == (2, [])
    assert model_files().keys() == before.keys()
    assert model_files()["model.yaml"] == before["model.yaml"]
    losses = read_state(Path("model"))[0].losses
    assert losses[2:] == pytest.approx([0.9557749, 0.9460621], rel=1e-5)  # As the release gave.
    cli("train", "net.yaml", "data.laz", *options, "--steps", 1, "--force")
    assert model_files().keys() == before.keys()


def test_a_model_accepts_the_feature_values_that_it_was_trained_on(cli):
    features = "[{field: z, expect: [0, 0.1]}, {field: z/1000, expect: [0, 1]}]"
    cli(*TRAIN, "--steps", 1, "--set", f"voxelize.features={features}")
    assert cli("run", "model/model.yaml", "held.laz", "-o", "out.laz").err == ""
    cli.refuses("run", "model/model.yaml", "held.laz", "--field", "z=z+5000", says=["z/1000"])


def test_a_stored_state_of_version_1_opens_whole():
    history, arrays = read_state(Path(__file__).parents[1] / "fixtures/training1")[:2]
    assert len(history.losses) == 4
    assert [each["step"] for each in history.validations] == [1, 2, 3, 4]
    assert arrays["moments/0/exp_avg"].shape == arrays["best/stem.weight"].shape == (8, 2, 3, 3, 3)
