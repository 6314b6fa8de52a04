"""Layers on which users of other libraries reported wrong results, with the right ones."""

import numpy as np
import pytest
import torch
from support.networks import assert_same_bits, load, run_layer, scattered, weights_of, write_config

import spcli
from spcli.io.tensors.random_tensor import random_tensor

SUBM = {"op": "subm_conv", "out": 1, "kernel": 3}
DOWN = {"op": "conv", "out": 1, "kernel": 3, "stride": 2, "padding": 1}
ONES = np.ones((1, 1, 3, 3, 3))


@pytest.mark.slow
def test_a_full_grid_equals_dense():
    tensor = random_tensor("random:shape=64x64,batch=10,channels=64,density=1")
    model = load([{"name": "conv", "op": "subm_conv", "out": 128, "kernel": 3, "padding": 1}])
    found = model.run(tensor)["conv"].features.reshape(10, 64, 64, 128).transpose(0, 3, 1, 2)
    grid = torch.tensor(tensor.features).double().reshape(10, 64, 64, 64).movedim(3, 1)
    weight = torch.from_numpy(weights_of(model)["conv.weight"]).double()
    exact = torch.conv2d(grid, weight, padding=1).numpy()
    size = torch.conv2d(grid.abs(), weight.abs(), padding=1).numpy()
    assert (np.abs(found - exact) <= 9 * 64 * 2.0**-24 * size).all()
    assert np.linalg.norm(found - exact) < 1e-6 * np.linalg.norm(exact)  # TF32 gives 3e-4.


def test_samples_at_one_position_do_not_leak():
    found = run_layer(SUBM, [[0, 4, 4, 4], [1, 4, 4, 4]], [[1], [10]], weight=ONES)
    assert found.features.tolist() == [[1], [10]]


def test_a_tapped_strided_layer_keeps_its_coordinates():
    model = load([{"name": "down", **DOWN}, {"name": "next", **DOWN}])
    tensor = spcli.SparseTensor([[0, 45, 3, 3], [0, 60, 3, 3]], [[1], [2]], (64, 8, 8))
    tapped = model.run(tensor, ["down"])
    assert tapped.pop("down").coords[:, 1].min() == 22
    assert_same_bits(tapped, model.run(tensor))


def test_branches_on_different_sites_add_on_their_union(cli):
    np.savez("in.npz", coords=[[0, 1, 1, 1], [0, 4, 4, 4]], features=[[1], [2]], shape=[8, 8, 8])
    np.savez("w.npz", **{"main.weight": ONES, "skip.weight": [[[[[10]]]]]})
    skip = {"name": "skip", "op": "conv", "from": "input", "out": 1, "kernel": 1, "stride": 2}
    add = {"name": "sum", "op": "add", "from": ["main", "skip"]}
    config = write_config([{"name": "main", **DOWN}, skip, add])
    assert "9 and 1" in cli("run", config, "in.npz", "-w", "w.npz", "-o", "out.npz").out
    assert np.load("out.npz")["sum/features"].ravel().tolist() == [1] * 8 + [22]


def test_a_second_call_on_one_input():
    tensor, model = scattered(0, 50, (9, 9, 9), 2), load([DOWN])
    assert_same_bits(model.run(tensor), model.run(tensor))
    assert_same_bits({"input": tensor}, {"input": scattered(0, 50, (9, 9, 9), 2)})


def test_pointwise_weights_are_not_scrambled():
    weight = np.reshape([[1, 2], [3, 4], [5, 6]], (3, 2, 1, 1, 1))
    layer = {"op": "subm_conv", "out": 3, "kernel": 1}
    assert run_layer(layer, [[0] * 4], [[1, 0]], weight=weight).features.tolist() == [[1, 3, 5]]


def test_padding_moves_a_pointwise_convolution():
    layer = {"op": "conv", "out": 1, "kernel": 1, "padding": [1, 0, 1]}
    assert run_layer(layer, [[0, 0, 25, 2]], [[1]], (4, 30, 4)).coords.tolist() == [[0, 1, 25, 3]]


def test_a_malformed_tensor_is_refused():
    cells = np.array([[0, 0, 0], [0, 2, 0], [1, 1, 0], [2, 0, 0], [3, 3, 0]])
    with pytest.raises(spcli.SpcliError, match="5 rows, but features has 6"):
        spcli.SparseTensor(cells, np.ones((6, 1)))
    layer, weight = {**SUBM, "kernel": [3, 3, 1]}, np.ones((1, 1, 3, 3, 1))
    with pytest.raises(spcli.SpcliError, match="input has 2 axes"):
        run_layer(layer, cells, np.ones((5, 1)), weight=weight)
    found = run_layer(layer, np.pad(cells, ((0, 0), (1, 0))), np.ones((5, 1)), weight=weight)
    assert found.features.ravel().tolist() == [2, 2, 4, 2, 1]


def test_a_diagonal_gives_43_sites():
    tensor = spcli.SparseTensor([[0, i, i, i] for i in range(16)], np.ones((16, 1)), (16, 16, 16))
    assert len(load([SUBM, {**DOWN, "name": "down", "padding": 0}]).run(tensor)["down"]) == 43


def test_a_flat_cloud_does_not_vanish():
    layer, coords = {"op": "conv", "out": 1, "kernel": 2, "stride": 2}, [[0, 1, 0, 1], [0, 4, 0, 2]]
    for shape in (None, (6, 2, 6)):
        found = run_layer(layer, coords, [[1], [1]], shape)
        assert found.coords.tolist() == [[0, 0, 0, 0], [0, 2, 0, 1]]
    with pytest.raises(spcli.SpcliError, match="the y axis shrinks from 1 to nothing"):
        run_layer(layer, coords, [[1], [1]], (6, 1, 6))


def test_an_empty_input_gives_an_empty_output():
    found = run_layer({**SUBM, "out": 7}, np.zeros((0, 4)), np.zeros((0, 64)))
    assert (found.coords.shape, found.features.shape) == ((0, 4), (0, 7))


def test_a_layer_that_empties_a_tensor_is_named():
    with pytest.warns(spcli.SpcliWarning, match="layer 'layer' leaves no sites"):
        run_layer({"op": "conv", "out": 1, "kernel": 1, "stride": 2}, [[0, 1, 1, 1]], [[1]])


def test_depth_that_reaches_zero_is_a_config_error(cli):
    def depth(*changes):
        return cli("describe", "second", "--json", *changes).json["layers"][-2]["shape"][2]

    assert (depth(), depth("--set", "voxelize.shape=null")) == (2, 1)
    coarser = ("--set", "voxelize.shape=null", "--set", "voxelize.size=0.05,0.05,0.2")
    cli.refuses("describe", "second", *coarser, says=["line", "'conv_out.0'", "z axis"])


def test_max_pool_of_negatives():
    layer = {"op": "max_pool", "kernel": 2, "stride": 2}
    assert run_layer(layer, [[0, 0, 0, 0], [0, 1, 0, 0]], [[-3], [-1]]).features.tolist() == [[-1]]


def test_different_kernels_have_different_maps():
    layers = [
        {**SUBM, "name": "flat", "kernel": [3, 3, 1]},
        {**SUBM, "name": "cube", "from": "input"},
        {**SUBM, "name": "dilated", "from": "input", "dilation": 2},
    ]
    weights = {"flat.weight": ONES[..., :1], "cube.weight": ONES, "dilated.weight": ONES}
    tensor = spcli.SparseTensor(np.argwhere(np.ones((1, 3, 3, 3))), np.ones((27, 1)))
    found = load(layers, weights).run(tensor, ["flat", "cube"])
    assert [result.features[13, 0] for result in found.values()] == [9, 27, 1]


def test_a_bias_reaches_present_sites_only():
    coords = [[0, 1, 1, 1], [0, 5, 5, 5]]
    found = run_layer({**SUBM, "bias": True}, coords, [[1], [2]], weight=0 * ONES, bias=[0.5])
    assert (found.coords.tolist(), found.features.tolist()) == (coords, [[0.5], [0.5]])


def test_copying_weights_copy_exactly():
    layer = {"op": "conv", "out": 2, "kernel": [1, 1, 2], "stride": [1, 1, 2]}
    values = np.float32([[477.1842], [511.9999]])
    weight = np.eye(2).reshape(2, 1, 1, 1, 2)
    found = run_layer(layer, [[0, 0, 0, 0], [0, 0, 0, 1]], values, weight=weight)
    np.testing.assert_array_equal(found.features, values.T)


def test_duplicates_are_refused_as_sites_and_merged_as_points():
    points = np.random.default_rng(0).uniform(0, 10, (100_000, 3))
    with pytest.raises(spcli.SpcliError, match="duplicate sites"):
        spcli.SparseTensor(np.pad(points // 0.5, ((0, 0), (1, 0))), points)
    model = load([SUBM], sections={"voxelize": {"size": 0.5}})
    cloud = spcli.PointCloud(dict(zip("xyz", points.T, strict=True)))
    first, second = (model.voxelize(cloud).tensor for _ in range(2))
    assert len(first) == 8000
    assert_same_bits(model.run(first), model.run(second))
