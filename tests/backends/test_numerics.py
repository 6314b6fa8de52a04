"""The exact bits of float32 results."""

import ctypes
import ctypes.util
import itertools

import numpy as np
import pytest
import torch
from support.networks import DEVICES, assert_same_bits, load, run_layer, scattered, weights_of

import spcli

_fmaf = ctypes.CDLL(ctypes.util.find_library("m")).fmaf
_fmaf.restype, _fmaf.argtypes = ctypes.c_float, [ctypes.c_float] * 3
fma = np.vectorize(_fmaf, [np.float32])

RESIDUAL = [
    {"name": "skip", "op": "linear", "out": 51},
    {
        "name": "conv",
        "op": "subm_conv",
        "from": "input",
        "out": 51,
        "kernel": [3, 1, 2],
        "bias": True,
    },
    {"name": "norm", "op": "batch_norm", "eps": 1e-3},
    {"name": "sum", "op": "add", "from": ["norm", "skip"]},
    {"name": "act", "op": "relu"},
]
ORIGIN = [[0, 0, 0, 0]]


def row_of(values):
    """A tensor with one site for each value."""
    return [[0, i, 0] for i in range(len(values))], np.float32(values)[:, None]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("zeros", [False, True])
def test_every_value_is_the_one_chain(device, zeros):
    tensor = scattered(0, 12, (4, 1, 3), 70)
    if zeros:
        tensor = spcli.SparseTensor(tensor.coords, np.maximum(tensor.features, 0))
    model = load(RESIDUAL, device=device)
    found, weights = model.run(tensor, ["skip"]), weights_of(model)
    rows = dict(zip(map(tuple, tensor.coords.tolist()), tensor.features, strict=True))
    norm = {key[5:]: v.astype(np.float64) for key, v in weights.items() if key[:4] == "norm"}
    scale = norm["weight"] / np.sqrt(norm["running_var"] + 1e-3)
    shift = norm["bias"] - norm["running_mean"] * scale
    for index, (_, x, y, z) in enumerate(rows):
        value = np.zeros(51, np.float32)
        for i, k in itertools.product(range(3), range(2)):
            for channel, feature in enumerate(rows.get((0, x + i - 1, y, z + k), ())):
                value = fma(feature, weights["conv.weight"][:, channel, i, 0, k], value)
        value = fma(value + weights["conv.bias"], np.float32(scale), np.float32(shift))
        value = np.maximum(value + found["skip"].features[index], 0)
        np.testing.assert_array_equal(found["act"].features[index], value)


@pytest.mark.parametrize("out", [*range(1, 34, 4), 48, 56, 64, 71, 80, 88, 96, 97, 128, 200])
def test_every_panel_width_gives_the_same_bits(out):
    layers = [{"op": "relu"}, {"name": "conv", "op": "subm_conv", "out": out, "kernel": 3}]
    tensor = scattered(out, 90, (6, 7, 5), 30 + out)
    expected = load(layers, device="cpu:portable", threads=1).run(tensor)
    for device in DEVICES[:-1]:
        assert_same_bits(load(layers, device=device).run(tensor), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_fused_and_unfused_steps_give_the_same_bits(device):
    tensor = scattered(1, 700, (12, 9, 10), 5)
    readers = [{"op": "relu", "from": name} for name in ("skip", "conv", "norm", "sum")]
    apart = load([*RESIDUAL, *readers], sections={"outputs": ["act"]}, device=device)
    assert all(len(step.nodes) == 1 for step in apart._compiled.run(tensor, measured=True).steps)
    assert_same_bits(apart.run(tensor), load(RESIDUAL, device=device).run(tensor))


@pytest.mark.parametrize("device", DEVICES)
def test_denormals_are_kept_even_where_the_caller_flushes_them(device):
    coords, features = row_of([2.0**-140] * 3000)
    expected = np.float32(2.0**-141).view(np.uint32)
    model = load([{"name": "a", "op": "linear", "out": 1}], {"a.weight": [[0.5]]}, device=device)
    tensor = spcli.SparseTensor(coords, features)
    torch.set_flush_denormal(True)
    try:
        found = model.run(tensor)["a"].features
    finally:
        torch.set_flush_denormal(False)
    assert (found.view(np.uint32) == expected).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "layer", [{"op": "relu"}, {"op": "leaky_relu", "slope": 0}, {"op": "max_pool", "kernel": 1}]
)
def test_one_zero_and_one_nan(device, layer):
    odd = np.array([0x80000000, 0xFFC00001, 0x7FD23456], np.uint32).view(np.float32)
    found = run_layer(layer, *row_of(odd), device=device).features
    assert found.view(np.uint32).ravel().tolist() == [0, 0x7FC00000, 0x7FC00000]


@pytest.mark.parametrize("device", DEVICES)
def test_nan_and_infinity_are_not_skipped_as_zeros(device):
    features = np.zeros((3, 67), np.float32)
    features[0, 5], features[1, 66], features[2, 63] = np.nan, np.nan, np.inf
    coords = [[0, i, 0] for i in range(3)]
    layer = {"op": "linear", "out": 64}
    found = run_layer(layer, coords, features, device=device, weight=np.ones((64, 67))).features
    np.testing.assert_array_equal(found, np.repeat([[np.nan], [np.nan], [np.inf]], 64, axis=1))


@pytest.mark.parametrize("first", [np.nan, 5.0])
def test_nan_passes_through_max(first):
    values = [first, 1.0, np.nan, 2.0]
    for layer in ({"op": "global_pool", "reduce": "max"}, {"op": "max_pool", "kernel": [4, 1]}):
        assert np.isnan(run_layer(layer, *row_of(values), shape=(4, 1)).features).all()


@pytest.mark.parametrize("layer", [{"op": "global_pool"}, {"op": "avg_pool", "kernel": [3, 1]}])
def test_means_are_summed_in_float64(layer):
    assert run_layer(layer, *row_of([1e8, 3, -1e8]), shape=(3, 1)).features.tolist() == [[1.0]]


@pytest.mark.parametrize("device", DEVICES)
def test_sigmoid_over_its_whole_range(device):
    inputs = np.float32([*np.linspace(-110, 30, 4001), -np.inf, np.inf, -1e30, 1e30])
    found = run_layer({"op": "sigmoid"}, *row_of(inputs), device=device).features[:, 0]
    exact = torch.sigmoid(torch.from_numpy(inputs).double())
    np.testing.assert_allclose(found, exact, rtol=4 * 2.0**-24, atol=2.0**-149)


def test_softmax_of_large_values():
    found = run_layer({"op": "softmax"}, ORIGIN, [[1e30, 1e30, -np.inf, 0]])
    assert found.features.tolist() == [[0.5, 0.5, 0, 0]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_narrow_precisions_round_operands_after_the_first_layer(device, precision, dtype):
    rng = np.random.default_rng(0)
    values = np.float32([*(rng.standard_normal(999) * 10.0 ** rng.integers(-9, 6, 999)), 65520])
    layers = [{"name": name, "op": "linear", "out": 1} for name in "ab"]
    model = load(
        layers, {"a.weight": [[1]], "b.weight": [[1.001]]}, device=device, precision=precision
    )
    found = model.run(spcli.SparseTensor(*row_of(values)), ["a"])
    np.testing.assert_array_equal(found["a"].features[:, 0], values)
    expected = torch.from_numpy(values).to(dtype).float() * torch.tensor(1.001).to(dtype).float()
    np.testing.assert_array_equal(found["b"].features[:, 0], expected)
