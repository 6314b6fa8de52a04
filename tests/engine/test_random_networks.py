import numpy as np
import pytest
import torch
from support import oracle
from support.networks import (
    DEVICES,
    assert_same_bits,
    load,
    random_network,
    run_layer,
    scattered,
    seeds,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")


def assert_matches_oracle(layers, tensor, device="cpu"):
    model = load(layers, device=device)
    found, weights = model.run(tensor, ["all"]), weights_of(model)
    tensors = {"input": oracle.Tensor.of(tensor)}
    by_name = {layer["name"]: layer for layer in layers}
    for name, layer in by_name.items():
        exact = oracle.evaluate(layer, tensors, weights, by_name)
        bound = oracle.error_bound(layer, tensors, weights, by_name, exact)
        tensors[name] = oracle.Tensor.of(found[name], exact.pooled, exact.dense)
        assert list(tensors[name].rows) == sorted(exact.rows), layer
        assert found[name].shape == exact.shape, layer
        for site, row in exact.rows.items():
            assert (np.abs(tensors[name].rows[site] - row) <= bound[site]).all(), (layer, site)
    return found


@pytest.mark.parametrize("seed", seeds(30, 160))
def test_random_network(seed):
    layers, tensor = random_network(seed)
    expected = assert_matches_oracle(layers, tensor)
    for threads, device in enumerate(DEVICES, 2):
        model = load(layers, device=device, threads=threads)
        assert_same_bits(model.run(tensor, ["all"]), expected)
        assert_same_bits(model.run(tensor), {"n8": expected["n8"]})


def test_random_networks_reach_every_op():
    from spcli.ops import LAYERS

    assert {layer["op"] for seed in range(60) for layer in random_network(seed)[0]} == set(
        LAYERS
    ) - {"untraced", "height_above_floor"}  # The second has tests of its own.


@pytest.mark.parametrize("device", DEVICES)
def test_several_tiles_and_a_large_kernel(device):
    layers = [
        {"name": "wide", "op": "subm_conv", "from": ["input"], "out": 9, "kernel": 5},
        {"name": "down", "op": "conv", "from": ["wide"], "out": 5, "kernel": 3, "stride": 2},
        {"name": "up", "op": "inverse_conv", "from": ["down"], "out": 2, "undo": "down"},
    ]
    assert_matches_oracle(layers, scattered(1, 1300, (19, 23, 7), 3, 2, low=-9), device)


@pytest.mark.parametrize("low", [-(2**31) + 2, 2**31 - 12])
def test_coordinates_near_the_ends_of_int32(low):
    layers = [
        {"name": "near", "op": "subm_conv", "from": ["input"], "out": 2, "kernel": 3},
        {"name": "down", "op": "conv", "from": ["near"], "out": 2, "kernel": 3, "stride": 2},
    ]
    assert_matches_oracle(layers, scattered(2, 200, (8, 8, 8), 2, 2, low=low))


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_torch_agrees_on_shapes_and_the_order_of_taps(op):
    tensor = scattered(3, 150, (7, 9, 6), 3, 2, bounded=True)
    weight = np.random.default_rng(0).standard_normal((5, 3, 3, 2, 4)).astype(np.float32)
    steps = {"stride": [2, 1, 3], "padding": [1, 0, 2], "dilation": [1, 3, 2]}
    layer = {"op": op, "out": 5, "kernel": [3, 2, 4], **steps}
    found = run_layer(layer, tensor.coords, tensor.features, tensor.shape, weight=weight)

    def dense(sparse):
        grid = np.zeros((2, *sparse.shape, sparse.channels))
        grid[tuple(sparse.coords.T)] = sparse.features
        return torch.from_numpy(grid).movedim(-1, 1)

    kernel = torch.from_numpy(weight).double()
    if op == "conv":
        expected = torch.nn.functional.conv3d(dense(tensor), kernel, **steps)
    else:
        expected = torch.conv_transpose3d(dense(tensor), kernel.transpose(0, 1), **steps)
    np.testing.assert_allclose(dense(found), expected, rtol=0, atol=2e-5)
