from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.diffing import BROKEN, LAYERS, OtherEngine, save_input
from support.jobs import terrain, unet
from support.networks import assert_same_bits, scattered, write_config

import spcli
from spcli.diff.replay import with_values
from spcli.engine.executor import Program

QUANTIZE = "quantize", "net.yaml", "in.npz", "-w", "saved.npz"
RUN = "run", "net.yaml", "in.npz", "-w", "q.safetensors"


@pytest.fixture
def engine():
    return OtherEngine()


def relative_error(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(a)


def test_the_report_has_the_errors_of_a_run(cli, engine):
    report = cli(*QUANTIZE, "-o", "q.safetensors", "--json").json
    layers = {layer["name"]: layer for layer in report["layers"]}
    assert [layer["precision"] for layer in layers.values()] == ["fp32", "int8", "int8", "int8"]
    cli(*RUN, "--precision", "int8", "--tap", "all", "-o", "out.npz")
    found, exact = np.load("out.npz"), engine.run()
    for name in ("mid", "down", "head"):
        error = relative_error(exact[name][1], found[f"{name}/features"])
        assert 0.002 < error < 0.03
        assert layers[name]["accumulated_error"] == pytest.approx(error, rel=1e-3)
    assert layers["mid"]["error"] == layers["mid"]["accumulated_error"]
    assert 0 < layers["head"]["error"] < layers["head"]["accumulated_error"]
    assert report["outputs"] == {"head": layers["head"]["accumulated_error"]}
    stored = load_file("q.safetensors")
    largest = np.abs(engine.weights["down.weight"]).max(axis=(1, 2, 3, 4))
    np.testing.assert_array_equal(stored["down.weight_range"], largest)
    assert 0.7 < stored["down.input_range"][0] / exact["act"][1].max() < 1.02


def test_the_file_still_runs_in_fp32_with_the_same_bits(cli, engine):
    assert "reads raw features" in cli(*QUANTIZE, "-o", "q.safetensors").out
    done = cli(*RUN, "-o", "a.npz")
    assert "--precision int8" in done.err and "warning" not in done.err
    cli("run", *QUANTIZE[1:], "-o", "b.npz")
    assert cli("compare", "a.npz", "b.npz", "--json").json["verdict"] == "identical"


def test_kept_layers_have_no_range_even_if_they_had_one(cli, engine):
    cli(*QUANTIZE, "-o", "q.safetensors")
    cli("quantize", *RUN[1:], "--keep", "head", "--keep", "m*", "-o", "kept.safetensors")
    ranges = {key for key in load_file("kept.safetensors") if key.endswith("range")}
    assert ranges == {"down.input_range", "down.weight_range"}


def test_every_input_counts_in_any_order(cli, engine):
    larger = scattered(1, 200, (9, 9, 9), 3)
    save_input(spcli.SparseTensor(larger.coords, larger.features * 9), "larger.npz")
    for name, inputs in ("a", "in larger"), ("b", "larger in"), ("c", "in"):
        cli(
            "quantize",
            "net.yaml",
            *(f"{n}.npz" for n in inputs.split()),
            "--seed=0",
            "-o",
            f"{name}.safetensors",
        )
    assert Path("a.safetensors").read_bytes() == Path("b.safetensors").read_bytes()
    both, one = (load_file(f"{name}.safetensors")["mid.input_range"] for name in "ac")
    assert both > 4 * one


def test_a_large_cloud_is_calibrated_tile_by_tile(cli, monkeypatch):
    terrain(0, 20_000, (300, 60)).tofile("in.bin")
    quantize = "quantize", unet(), "in.bin", "--seed=0", "--json", "-o"
    whole = cli(*quantize, "whole.safetensors").json
    monkeypatch.setattr("spcli.jobs.whole._LARGEST_HELD_FILE", 0)
    monkeypatch.setattr("spcli.jobs.tiling.cutting._TILE_ROWS", 6000)
    sizes, stream = [], Program.stream

    def recorded(program, tensor, names):
        sizes.append(len(tensor))
        return stream(program, tensor, names)

    monkeypatch.setattr(Program, "stream", recorded)
    tiled = cli(*quantize, "tiled.safetensors").json
    assert tiled["voxels"] == whole["voxels"] and max(sizes) < whole["voxels"] / 3
    ours, theirs = ([layer["input_range"] or 0 for layer in r["layers"]] for r in (tiled, whole))
    assert ours == pytest.approx(theirs, rel=0.1) and max(ours) > 0


def test_tiles_leave_no_seams(cli):
    terrain(0).tofile("in.bin")
    cli("quantize", unet(), "in.bin", "--seed=0", "-o", "q.npz")
    run = "run", "net.yaml", "in.bin", "-w", "q.npz", "--precision", "int8"
    cli(*run, "-o", "whole.npz")
    assert cli(*run, "--tile", 6, "-o", "tiled.npz", "--json").json["files"][0]["tiles"]
    assert Path("tiled.npz").read_bytes() == Path("whole.npz").read_bytes()


def test_the_street_preset_keeps_its_labels(cli):
    report = cli("quantize", "street", "sample:street", "-o", "q.safetensors", "--json").json
    models = spcli.Model.load("street"), spcli.Model.load("street", "q.safetensors", "cpu", "int8")
    tensor = models[0].voxelize(spcli.read_cloud("sample:street")).tensor
    a, b = (model.run(tensor)["scores"].features.argmax(axis=1) for model in models)
    assert report["relabelled"] == pytest.approx((a != b).mean())
    assert report["relabelled"] < 0.01


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["-o", "q.pth"], ["q.pth", ".safetensors"]),
        (["-o", "saved.npz"], ["overwrite an input"]),
        (["--keep", "hed", "-o", "q.npz"], ["hed", "head"]),
        (["--keep", "*", "-o", "q.npz"], ["no layer can run in int8"]),
        (["huge.npz", "-o", "q.npz"], ["huge.npz", "not finite"]),
        (["missing.npz", "-o", "q.npz"], ["missing.npz"]),
    ],
)
def test_a_bad_request_is_refused(cli, engine, arguments, says):
    huge = np.full_like(engine.tensor.features, np.inf)
    np.savez("huge.npz", coords=engine.tensor.coords, features=huge)
    cli.refuses(*QUANTIZE, *arguments, says=says)


def test_inputs_of_other_widths_are_refused(cli):
    for channels in (3, 4):
        save_input(scattered(0, 50, (5, 5, 5), channels), f"{channels}.npz")
    arguments = write_config(LAYERS), "3.npz", "4.npz", "--seed=0", "-o", "q.npz"
    cli.refuses("quantize", *arguments, says=["4.npz", "other channels"])


@pytest.mark.parametrize(
    ("key", "values", "says"),
    [
        ("mid.input_range", [0], "is zero"),
        ("mid.input_range", [np.nan], "must hold"),
        ("mid.input_range", [-1], "must hold"),
        ("mid.weight_range", [1], "has shape [1], not [8]"),
        ("mid.weight_range", None, "is missing"),
    ],
)
def test_a_bad_range_is_refused(cli, engine, key, values, says):
    cli(*QUANTIZE, "-o", "q.safetensors")
    stored = {name: array for name, array in load_file("q.safetensors").items() if name != key}
    stored |= {} if values is None else {key: np.float32(values)}
    save_file(stored, "q.safetensors")
    cli.refuses(*RUN, "--precision", "int8", says=["q.safetensors", key, says])


def test_random_weights_need_a_seed(cli, engine):
    cli.refuses("quantize", "net.yaml", "in.npz", "-o", "q.npz", says=["random", "--seed"])
    assert not Path("q.npz").exists()


def few(tensor, rows, factor=1):
    return spcli.SparseTensor(tensor.coords[:rows], tensor.features[:rows] * factor)


@pytest.mark.parametrize(
    ("rows", "factor", "copies"), [(0, 1, 1), (1, 1, 1), (199, 1, 1), (50, 1, 9), (230, 0, 1)]
)
def test_too_little_data_is_refused(cli, engine, rows, factor, copies):
    names = [f"few{copy}.npz" for copy in range(copies)]
    for name in names:
        save_input(few(engine.tensor, rows, factor), name)
    arguments = "net.yaml", *names, "-w", "saved.npz", "-o", "q.npz"
    cli.refuses("quantize", *arguments, says=["few0.npz", "too little data"])
    assert not Path("q.npz").exists()


def test_many_points_in_one_voxel_are_too_little_and_small_inputs_add_up(cli, engine):
    np.tile(np.float32([5, 1, -1, 0.3]), (5000, 1)).tofile("one.bin")
    cli.refuses("quantize", "street", "one.bin", "-o", "q.npz", says=["one.bin", "too little data"])
    for factor in (1, 2):
        save_input(few(engine.tensor, 100, factor), f"{factor}.npz")
    report = cli("quantize", "net.yaml", "1.npz", "2.npz", "--seed=0", "-o", "q.npz", "--json").json
    assert report["voxels"] == 200


@pytest.mark.parametrize("fault", ["zeros", "nan", "noise", "shuffled", "sign"])
def test_a_broken_int8_result_is_not_written(cli, engine, monkeypatch, fault):
    stream = Program.stream

    def faulty(self, *arguments):
        for name, tensor in stream(self, *arguments):
            is_broken = self.precision == "int8"
            yield name, with_values(tensor, BROKEN[fault](tensor.features)) if is_broken else tensor

    monkeypatch.setattr(Program, "stream", faulty)
    write_config(LAYERS, classes={"names": list("abcde")})
    cli.refuses(*QUANTIZE, "-o", "q.npz", says=["not finite" if fault == "nan" else "--keep"])
    assert not Path("q.npz").exists()


def test_a_network_that_int8_ruins_is_refused_and_its_layer_named(cli):
    """The output depends on a channel that is a thousand times smaller than the other."""
    layers = [{"name": name, "op": "linear", "out": 2} for name in ("first", "fine", "small")]
    weights = {"first": np.eye(2), "fine": np.eye(2), "small": np.diag([0.0, 1])}
    np.savez("saved.npz", **{f"{name}.weight": matrix for name, matrix in weights.items()})
    tensor = scattered(0, 400, (20, 20, 20), 2)
    save_input(spcli.SparseTensor(tensor.coords, tensor.features * [1000, 1]))
    write_config(layers)
    cli.refuses(*QUANTIZE, "-o", "q.npz", says=["'small' is off by 100%", "--keep small"])


def test_released_weights_for_a_config_that_extends_a_preset_keep_their_bits(cli):
    stored = Path(__file__).parents[1] / "fixtures/quantized2"
    config, results = stored / "net.yaml", stored / "results.npz"
    in_int8 = "-w", stored / "weights.safetensors", "--precision", "int8", "--tap", "input"
    assert "warning" not in cli("run", config, results, *in_int8, "-o", "again.npz").err
    assert_same_bits(*(spcli.read_results(path).tensors for path in ("again.npz", results)))
