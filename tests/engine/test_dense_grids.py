"""Layers after a densify, and the two shortcuts that make them cheap without changing a bit."""

import numpy as np
import pytest
import torch
from support.networks import assert_same_bits, load, scattered, weights_of, write_config
from torch.nn import functional

import spcli
from spcli.backends.devices import open_device
from spcli.model import CompiledModel, Network


def conv(name, op="conv", **settings):
    return {"name": name, "op": op, "out": 5, "bias": True, **settings}


NECK = [
    {"name": "grid", "op": "densify"},
    conv("a", "subm_conv", kernel=3),
    {"name": "a_norm", "op": "batch_norm"},
    {"name": "a_act", "op": "relu"},
    conv("b", kernel=[3, 5], padding=[1, 4], dilation=[1, 2]),
    {"name": "sum", "op": "add", "from": ["b", "a_act"]},
    conv("down", kernel=3, stride=2, padding=1),
    {"name": "pool", "op": "max_pool", "kernel": 3, "padding": 1},
    conv("up", "conv_transpose", kernel=[2, 1], stride=2, output_padding=[0, 1]),
    {"name": "both", "op": "concat", "from": ["sum", "up"]},
    conv("head", "linear"),
]


def compiled(layers, **sections):
    return CompiledModel(Network.load(write_config(layers, **sections)), open_device())


def as_image(tensor):
    grid = np.zeros((tensor.coords[-1, 0] + 1, *tensor.shape, tensor.channels))
    grid[tuple(tensor.coords.T)] = tensor.features
    return torch.from_numpy(grid).movedim(-1, 1)


@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("conv", {"kernel": [3, 2], "stride": [2, 1], "padding": [1, 0]}),
        ("conv", {"kernel": 1, "padding": [2, 1]}),
        ("conv_transpose", {"kernel": [1, 3], "stride": [3, 2], "output_padding": [2, 1]}),
    ],
)
def test_a_convolution_equals_torchs_in_every_cell(op, settings):
    tensor = scattered(0, 9, (13, 8), 3, batch=2, bounded=True)
    model = load([{"op": "densify"}, conv("layer", op, **settings)])
    found = model.run(tensor)["layer"]
    weight, bias = (
        torch.tensor(weights_of(model)[f"layer.{k}"]).double() for k in ("weight", "bias")
    )
    steps = {key: value for key, value in settings.items() if key != "kernel"}
    if op == "conv":
        expected = functional.conv2d(as_image(tensor), weight, bias, **steps)
    else:
        expected = functional.conv_transpose2d(
            as_image(tensor), weight.transpose(0, 1), bias, **steps
        )
    assert len(found) == expected[:, 0].numel()
    np.testing.assert_allclose(as_image(found), expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("seed", range(6))
def test_far_cells_are_computed_once_and_keep_their_bits(seed):
    tensor = scattered(seed, 1 + seed, (60, 44), 3, batch=1 + seed % 3, bounded=True)
    model = compiled(NECK)
    short = model.run(tensor, ["all"], measured=True)
    grid = short.tensors["grid"]
    whole = model.run(spcli.SparseTensor(grid.coords, grid.features, grid.shape), ["all"], True)
    assert_same_bits(short.tensors | {"input": grid}, whole.tensors)
    assert_same_bits(model.run(tensor).tensors, {"head": whole.tensors["head"]})
    assert sum(step.flops for step in short.steps) < 0.3 * sum(step.flops for step in whole.steps)


@pytest.mark.parametrize("first", [{"op": "densify"}, {"op": "relu"}])
def test_a_deferred_tensor_has_the_whole_runs_rows(first):
    layers = [
        first,
        conv("shared", "subm_conv", kernel=3),
        conv("score", "linear"),
        conv("down", kernel=[3, 2], stride=[2, 1], padding=1, **{"from": "shared"}),
        {"op": "relu"},
        conv("mixed", "subm_conv", kernel=1),
        conv("size", "subm_conv", kernel=[3, 5]),
        {"name": "odds", "op": "softmax"},
    ]
    tensor = scattered(1, 150, (21, 17), 3, batch=2, bounded=True)
    model = compiled(layers, outputs=["score", "size", "odds"])
    whole = model.run(tensor).tensors
    rows = np.random.default_rng(0).integers(len(whole["size"]), size=12)
    for deferred in (["size", "odds"], ["odds"]):
        outcome, later = model.run_deferring(tensor, [], deferred)
        assert_same_bits(outcome.tensors, {n: whole[n] for n in whole.keys() - set(deferred)})
        for name, found in later.rows_at(deferred, whole["size"].coords[rows]).items():
            np.testing.assert_array_equal(found, whole[name].features[rows])

    model = compiled(layers, outputs=["score", "size"])
    outcome, later = model.run_deferring(tensor, [], ["size"], measured=True)
    assert outcome.steps[-1].nodes[-1].name == "score"
    found = later.rows_at(["size"], whole["size"].coords[rows])["size"]
    np.testing.assert_array_equal(found, whole["size"].features[rows])
    assert later.rows_at(["size"], np.zeros((0, 3)))["size"].shape == (0, 5)


def test_a_layer_that_no_wanted_tensor_needs_does_not_run():
    model = compiled(NECK, outputs=["a_norm"])
    steps = model.run(scattered(0, 9, (14, 8), 3, bounded=True), measured=True).steps
    assert [node.name for step in steps for node in step.nodes] == ["grid", "a", "a_norm"]
