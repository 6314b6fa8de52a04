"""`nn.Network`'s children, `nn.functional`, and what a tensor offers."""

import pytest
import torch
from support.networks import scattered, write_config

from spcli import SpcliError, nn
from spcli.nn import functional

SHAPE = (9, 7, 6)


def network():
    inner = [{"name": "conv", "op": "subm_conv", "out": 6, "kernel": 3}]
    inner += [{"name": "norm", "op": "batch_norm"}, {"op": "add", "from": ["norm", "input"]}]
    layers = [
        {"name": "down", "op": "conv", "out": 6, "kernel": 2, "stride": 2, "bias": True},
        {"name": "type", "layers": [*inner, {"name": "act", "op": "gelu"}]},
        {"name": "up", "op": "inverse_conv", "out": 4, "undo": "down"},
        {"name": "last", "op": "layer_norm"},
    ]
    return nn.Network(write_config(layers, input={"channels": 3, "axes": 3}))


def batch(seed=0):
    tensor = scattered(seed, 200, SHAPE, 3, batch=2)
    return nn.SparseTensor(tensor.coords, torch.tensor(tensor.features), SHAPE)


def bits_of_a_step(module):
    result = module(batch())["last"].features
    result.backward(result.detach().cos())
    found = result.detach(), *(p.grad for p in module.parameters()), *module.buffers()
    return [values.numpy().tobytes() for values in found]


def test_hooks_fire_on_every_child_and_change_no_bit():
    module, seen = network(), {}
    for name, child in list(module.named_modules())[1:]:
        child.register_forward_hook(lambda _, given, made, n=name: seen.update({n: (given, made)}))
    assert bits_of_a_step(module) == bits_of_a_step(network())
    assert list(seen) == [
        "down",
        "type.conv",
        "type.norm",
        "type.2",
        "type.act",
        "type",
        "up",
        "last",
    ]
    assert seen["type"] == ((seen["down"][1],), seen["type.act"][1])
    for name, tapped in network()(batch(), ["all"]).items():
        assert name == "input" or torch.equal(tapped.features, seen[name][1].features)


def test_hooks_can_replace_what_goes_in_and_out():
    module = network().eval()
    before = module(batch(), ["type", "up"])
    block = dict(module.named_children())["type"]
    handle = block.register_forward_hook(lambda _, given, made: made + made)
    assert torch.equal(module(batch(), ["up"])["up"].features, 2 * before["up"].features)
    handle.remove()
    block.register_forward_pre_hook(lambda _, given: given[0].with_features(given[0].features * 0))
    assert module(batch(), ["type"])["type"].features.std(dim=0).max() < 1e-7


def test_the_state_has_the_native_keys():
    statistics = "running_mean", "running_var", "num_batches_tracked"
    assert list(network().state_dict()) == [
        *("down.weight", "down.bias", "type.conv.weight"),
        *(f"type.norm.{key}" for key in ("weight", "bias", *statistics)),
        *("up.weight", "last.weight", "last.bias"),
    ]


def test_functions_give_what_modules_give():
    x, window = batch(), {"stride": 2, "padding": (1, 0, 1)}
    down, norm, subm = nn.Conv(3, 4, 3, **window, bias=True), nn.BatchNorm(4), nn.SubmConv(4, 4, 3)
    up, grow = nn.InverseConv(4, 3, down), nn.ConvTranspose(3, 2, 2, 2)
    expected = grow(nn.Add()(up(nn.SiLU()(subm(norm(down(x)))), x), x))
    y = functional.conv(x, down.weight, down.bias, **window)
    statistics = torch.zeros(4), torch.ones(4)
    y = functional.batch_norm(y, *statistics, norm.weight, norm.bias, training=True)
    y = functional.silu(functional.subm_conv(y, subm.weight))
    y = functional.inverse_conv(y, x, up.weight, **window) + x
    y = functional.conv_transpose(y, grow.weight, stride=2)
    assert torch.equal(y.dense(), expected.dense())
    assert torch.equal(statistics[1], norm.running_var)
    assert torch.equal(functional.max_pool(x, kernel=2).dense(), nn.MaxPool(2)(x).dense())
    with pytest.raises(SpcliError, match="Did you mean 'relu'"):
        functional.apply("rellu", x)


def test_a_sum_and_its_dense_form_by_hand():
    a = nn.SparseTensor([[1, 0, 1], [0, 1, 2]], torch.tensor([[1.0], [2]]), (2, 3))
    b = nn.SparseTensor([[0, 0, 0], [0, 1, 2]], torch.tensor([[10.0], [20]]), (2, 3))
    assert (a + b).dense().tolist() == [[[[10, 0, 0], [0, 0, 22]]], [[[0, 1, 0], [0, 0, 0]]]]
    assert b.dense(batch_size=3).shape == (3, 1, 2, 3)
    with pytest.raises(SpcliError, match="bounded"):
        nn.SparseTensor([[0, 0, 0]], torch.ones(1, 1)).dense()


def test_the_permutation_follows_the_sites():
    coords, features = torch.tensor([[0, 5, 0], [0, 1, 1], [0, 3, 0]]), torch.randn(3, 2)
    tensor, down = nn.SparseTensor(coords, features), nn.Conv(2, 2, 2, 2, axes=2)
    assert tensor.permutation.tolist() == [1, 2, 0]
    assert torch.equal(tensor.features, features[tensor.permutation])
    coarse = down(nn.ReLU()(tensor))
    assert coarse.permutation.tolist() == [0, 1, 2]
    back = nn.InverseConv(2, 2, down)(coarse, tensor)
    assert torch.equal(coords[back.permutation], back.coords.long())
