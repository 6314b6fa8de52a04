"""Groups, kernels as lists of offsets, and four axes, as a user meets them."""

import numpy as np
import pytest
import torch
from support.diffing import save_dump, save_input
from support.networks import load, run_layer, scattered, weights_of, write_config

import spcli

CROSS = [[0, 0, 0, 0], [1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, -1]]
DOWN = {"kernel": [2, 3, 2, 1], "stride": [2, 2, 2, 1], "padding": [0, 1, 0, 0]}
LAYERS = [
    {"name": "stem", "op": "subm_conv", "out": 8, "kernel": "$cross"},
    {"name": "depthwise", "op": "subm_conv", "out": 8, "groups": 8, "kernel": [3, 1, 3, 3]},
    {"name": "down", "op": "conv", "out": 12, "groups": 2, **DOWN},
    {"name": "middle", "op": "subm_conv", "out": 5, "kernel": "$cross"},
    {"name": "up", "op": "inverse_conv", "undo": "down", "out": 3},
]
PARAMS = {"params": {"cross": CROSS}}
TENSORS = {"input": {"channels": 2, "axes": 4}, **PARAMS}
GRID = {"size": [0.5, 0.5, 0.5, 0.25], "fourth_axis": "intensity", "features": ["z", "intensity"]}


def test_offsets_and_groups_by_hand():
    layer = {"op": "subm_conv", "out": 2, "groups": 2, "kernel": [[0, 0, 0, 2], [-1, 0, 0, 0]]}
    coords, features = [[0, 4, 0, 0, 0], [0, 5, 0, 0, 0], [0, 5, 0, 0, 2]], [[1, 2], [3, 4], [5, 6]]
    found = run_layer(layer, coords, features, weight=[[[10, 100]], [[1000, -1]]])
    assert found.features.tolist() == [[0, 0], [5 * 10 + 1 * 100, 6 * 1000 - 2], [0, 0]]


def test_the_fourth_axis_comes_from_its_field():
    grid = {"size": [1, 1, 1, 0.5], "fourth_axis": "time", "features": ["x"]}
    columns = {"x": [0.5, 0.25, 0.75], "y": [1.5] * 3, "z": [-0.5] * 3, "time": [0.1, -0.1, 0.4]}
    cloud = spcli.PointCloud({name: np.array(values) for name, values in columns.items()})
    voxels = load([{"op": "relu"}], sections={"voxelize": grid}).voxelize(cloud)
    assert voxels.tensor.coords.tolist() == [[0, 0, 1, -1, -1], [0, 0, 1, -1, 0]]
    assert voxels.tensor.features.tolist() == [[0.25], [0.625]]


@pytest.mark.slow
def test_every_command_takes_them(cli):
    write_config(LAYERS, voxelize=GRID, classes={"names": ["a", "b", "c"]}, **PARAMS)
    given = "net.yaml", "sample:street", "--crop", "0,-8,-3,12,8,3", "--seed", 0
    described = cli("describe", "net.yaml").out
    assert "6 of 2x2x2x3" in described and "3x1x3x3, 8 groups" in described
    cli("run", *given, "-o", "out.npz")
    cli("run", *given, "-o", "out.laz")
    cli("view", "out.npz", "-o", "out.png")
    assert cli("check", *given, "--json").json["verdict"] == "identical"
    assert cli("diff", *given, "--against", "dense", "--json").json["verdict"] == "rounding"
    cli.refuses("diff", *given, "--against", "spconv", says=["'stem' has a list of offsets"])
    layers = cli("quantize", *given, "-o", "q.safetensors", "--json").json["layers"]
    assert [layer["reason"] for layer in layers[1:]] == ["has groups", "has groups", None, None]
    cli("diff", *given[:-2], "-w", "q.safetensors", "--precision", "int8", "--against", "dense")
    far = "--set", "voxelize.range=90,90,90,0,99,99,99,1"
    assert "all points were dropped" in cli("run", *given, *far, "-o", "none.npz", code=None).err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("layers.down.groups=3", "do not divide both the input's 8 channels"),
        ("layers.stem.kernel=[[0,0,0]]", "the offset [0, 0, 0], but the input has 4 axes"),
        ("layers.stem.kernel=[[0,0,0,1],3]", "the offset 3"),
        ("layers.stem.kernel=[[0,0,0,1],[0,0,0,1]]", "[0, 0, 0, 1] 2 times"),
        ("layers.stem.padding=1", "centres a list of offsets"),
        ("layers.up.kernel=[[0,0,0,0]]", "its kernel is that of 'down'"),
        ("voxelize.size=0.5", "four axes need both four sizes and 'fourth_axis'"),
        ("voxelize.fourth_axis=null", "four axes need both four sizes and 'fourth_axis'"),
        ("checkpoint.axes=xyt", "not an order"),
    ],
)
def test_a_mistake_is_named(cli, change, words):
    write_config(LAYERS, voxelize=GRID, **PARAMS)
    cli.refuses("describe", "net.yaml", "--set", change, says=[words])


def as_minkowski(weight):
    stacked = weight.T.reshape(-1, *weight.shape[1::-1])
    return stacked[:, 0] if weight.shape[1] == 1 else stacked  # Channelwise.


def as_spconv_with_time_first(weight):
    return np.moveaxis(np.moveaxis(weight, -1, 2), 1, -1)


@pytest.mark.parametrize(
    ("key", "stored", "settings"),
    [("kernel", as_minkowski, "xyz"), ("weight", as_spconv_with_time_first, "txyz")],
)
def test_a_checkpoint_loads(key, stored, settings):
    weights = weights_of(load(LAYERS, sections=TENSORS))
    state = {k.replace("weight", key): torch.tensor(stored(v).copy()) for k, v in weights.items()}
    torch.save(state, "model.pth")
    model = spcli.Model.load("net.yaml", "model.pth", overrides=[f"checkpoint.axes={settings}"])
    np.testing.assert_equal(weights_of(model), weights)


def test_torchs_transposed_convolution_with_groups_loads():
    module = torch.nn.ConvTranspose2d(4, 6, (2, 3), stride=2, groups=2)
    torch.save(module.state_dict(prefix="up."), "model.pth")
    up = {"op": "conv_transpose", "out": 6, "kernel": [2, 3], "stride": 2, "groups": 2}
    write_config([{"op": "densify"}, {"name": "up", "bias": True, **up}])
    tensor = scattered(0, 400, (3, 4), 4, bounded=True)
    found = spcli.Model.load("net.yaml", "model.pth").run(tensor)["up"]
    expected = module(torch.tensor(tensor.features.T.reshape(1, 4, 3, 4))).detach()
    np.testing.assert_allclose(found.features.T.reshape(expected.shape), expected, atol=1e-6)


def test_diff_names_mirrored_offsets_and_the_order_of_four_axes(cli):
    tensor = scattered(1, 900, (9, 7, 6, 4), 2)
    mirrored = [LAYERS[0] | {"kernel": (-np.array(CROSS)).tolist()}, *LAYERS[1:]]
    theirs = load(mirrored, sections=TENSORS).run(tensor, ["stem"])["stem"]
    model = load(LAYERS, sections=TENSORS)
    save_input(tensor)
    weights_of(model)
    save_dump("dump.npz", {"stem": (theirs.coords[:, [0, 4, 1, 2, 3]], theirs.features)})
    diff = "diff", "net.yaml", "in.npz", "-w", "saved.npz", "--against", "dump.npz"
    assert "--their-axes txyz" in cli(*diff, code=1).out
    (found,) = cli(*diff, "--their-axes", "txyz", "--json", code=1).json["tensors"]
    assert found["causes"] == ["layer_setting"]
    cli(*diff, "--their-axes", "txyz", "--set", *found["reproduce"])
