"""Gradients in the core, and `diff --grad`."""

import numpy as np
import pytest
import torch
from support.diffing import DIFF, OtherEngine, first_of, save_input
from support.networks import DEVICES, random_network, scattered, seeds, write_config

from spcli import nn
from spcli.backends.cpu import CpuBackend

pytestmark = pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")


def gradients_of(report):
    return {t["name"]: t for t in report["tensors"] if t["name"].endswith(".grad")}


def test_by_hand():
    features = torch.tensor([[2.0], [3.0], [5.0]], requires_grad=True)
    layer = nn.SubmConv(1, 1, (3, 1), bias=True)
    layer.weight.data = torch.tensor([1.0, 10.0, 100.0]).view(1, 1, 3, 1)
    result = layer(nn.SparseTensor([[0, 0, 0], [0, 1, 0], [0, 3, 0]], features))
    result.features.backward(torch.tensor([[7.0], [11.0], [13.0]]))
    assert features.grad.ravel().tolist() == [7 * 10 + 11 * 1, 7 * 100 + 11 * 10, 13 * 10]
    assert layer.weight.grad.ravel().tolist() == [11 * 2, 7 * 2 + 11 * 3 + 13 * 5, 7 * 3]
    assert layer.bias.grad.tolist() == [31]


def test_blocks_of_256_rows_are_float32_and_their_sum_float64():
    rows = np.arange(768)
    layer, gradient = nn.Linear(1, 1, bias=True), torch.zeros(768, 1)
    # The 1 beside 2^24 is lost within its block. Those in other blocks are not.
    gradient[[0, 255, 256, 512], 0] = torch.tensor([2.0**24, 1, 1, 1])
    tensor = nn.SparseTensor(np.column_stack([0 * rows, rows, rows]), torch.ones(768, 1))
    layer(tensor).features.backward(gradient)
    assert layer.weight.grad.item() == layer.bias.grad.item() == 2**24 + 2


@pytest.mark.parametrize("seed", seeds(1, 30, first=700))
def test_a_random_network_against_dense(cli, seed):
    layers, tensor = random_network(seed)
    save_input(tensor)
    arguments = "diff", write_config(layers), "in.npz", "--grad", "--json"
    if len(tensor) == 0:
        cli.refuses(*arguments, says=["nothing to compare"])
        return
    found = gradients_of(cli(*arguments).json)
    assert {name.split(".")[0] for name in found} == {layer["name"] for layer in layers}
    # A layer norm of one channel has the gradient 0, to which no error is relative.
    assert all(t["relative_l2"] < 2e-5 or t["max_abs"] < 1e-12 for t in found.values())


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_no_false_alarm_against_dense(cli, value):
    layers = [
        {"name": "a", "op": "subm_conv", "out": 2, "kernel": [3, 1, 5]},
        {"name": "down", "op": "conv", "out": 4, "kernel": [2, 3, 3], "stride": 2},
        {"name": "up", "op": "inverse_conv", "out": 3, "undo": "down"},
    ]
    tensor = scattered(2, 120, (13, 11, 9), 3, batch=2)
    features = tensor.features.copy()
    features[17, 1] = value
    np.savez("in.npz", coords=tensor.coords, features=features)
    report = cli("diff", write_config(layers), "in.npz", "--grad", "--json").json
    assert report["verdict"] == "rounding"
    assert {"a.weight.grad", "down.weight.grad", "up.weight.grad"} <= set(gradients_of(report))


@pytest.mark.parametrize("device", DEVICES)
def test_every_device_has_the_same_bits(cli, device):
    layers = [{"op": "subm_conv", "out": 53, "kernel": [3, 2, 1], "bias": True}, {"op": "relu"}]
    layers += [{"op": "conv", "out": 67, "kernel": 2, "stride": 2}, {"op": "batch_norm"}]
    save_input(scattered(1, 900, (13, 11, 9), 5, batch=2))
    sides = "--device", device, "--threads", 3, "--against", "cpu:portable"
    report = cli("diff", write_config(layers), "in.npz", "--grad", *sides, "--json").json
    assert report["verdict"] == "identical"
    assert len(gradients_of(report)) == 9


@pytest.mark.slow
def test_a_full_grid_equals_dense_both_ways(cli):
    config = write_config([{"name": "c", "op": "subm_conv", "out": 128, "kernel": 3, "bias": True}])
    arguments = "diff", config, "random:shape=64x64,batch=10,channels=64,density=1", "--grad"
    report = cli(*arguments, "--json").json
    names = ["c", "c.input.grad", "c.weight.grad", "c.bias.grad"]
    assert [(t["name"], t["verdict"]) for t in report["tensors"]] == [
        (n, "rounding") for n in names
    ]
    narrow = cli(*arguments, "--against", "dense:tf32", "--json", code=1).json["tensors"]
    assert [t["causes"] for t in narrow] == [["tf32"], ["tf32"], ["tf32"], []]
    assert {t["verdict"] for t in narrow[:3]} == {"precision"}


def plant(monkeypatch, function, change):
    """Changes the arguments of one of the core's functions, except where it is the judge's."""
    call = getattr(CpuBackend, function)

    def faulty(self, *arguments):
        hit = type(self).__name__ == "CpuBackend"
        return call(self, *(change(*arguments) if hit else arguments))

    monkeypatch.setattr(CpuBackend, function, faulty)


@pytest.mark.slow
def test_one_lost_row_among_100000_is_seen(cli, monkeypatch):
    config = write_config([{"name": "c", "op": "subm_conv", "out": 16, "kernel": 3}])
    arguments = "diff", config, "random:shape=400x250,channels=16,density=1", "--grad", "--json"
    assert cli(*arguments).json["verdict"] == "rounding"

    def lose_a_row(features, gradient, *rest):
        return features, gradient * np.float32(np.arange(100_000) != 54_321)[:, None], *rest

    plant(monkeypatch, "weight_gradient_like", lose_a_row)
    assert first_of(cli(*arguments, code=1).json) == ("c.weight.grad", "mismatch", set())


@pytest.mark.slow
def test_a_wrong_gradient_of_one_layer_is_named(cli, monkeypatch):
    OtherEngine()
    plant(monkeypatch, "activation_gradient", lambda x, dy, *rest: (x + 1, dy, *rest))
    report = cli(*DIFF, "--grad", "--json", code=1).json
    assert [t["name"] for t in report["tensors"] if t["verdict"] == "mismatch"] == [
        "act.input.grad"
    ]
    assert "act.input.grad" in cli(*DIFF, "--grad", "--plot", "p.png", code=1).out


@pytest.mark.slow
def test_against_spconv(cli):
    pytest.importorskip("spconv.pytorch")
    OtherEngine()
    report = cli(*DIFF, "--grad", "--against", "spconv:cpu", "--threads", 1, "--json").json
    assert report["verdict"] == "rounding"
    errors = [tensor["relative_l2"] for tensor in gradients_of(report).values()]
    assert 0 < max(errors) < 1e-6  # On some processors, a single gradient has the same bits.


def test_what_has_no_gradients_is_refused(cli):
    OtherEngine()
    cli("run", *DIFF[1:], "-o", "out.npz")
    cli.refuses(*DIFF, "--grad", "--against", "out.npz", says=["out.npz is a file"])
    cli.refuses(*DIFF, "--grad", "--against", "bf16", says=["fp32 only"])
    cli.refuses(*DIFF, "--grad", "--precision", "fp16", says=["fp32 only"])
