from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.diffing import LAYERS, OtherEngine, save_input
from support.jobs import terrain, unet
from support.networks import scattered, write_config

import spcli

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
            "-o",
            f"{name}.safetensors",
        )
    assert Path("a.safetensors").read_bytes() == Path("b.safetensors").read_bytes()
    both, one = (load_file(f"{name}.safetensors")["mid.input_range"] for name in "ac")
    assert both > 4 * one


def test_tiles_leave_no_seams(cli):
    terrain(0).tofile("in.bin")
    cli("quantize", unet(), "in.bin", "-o", "q.npz")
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
    arguments = write_config(LAYERS), "3.npz", "4.npz", "-o", "q.npz"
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
