"""`spcli.nn`, against torch's own layers and autograd on whole dense grids."""

import copy
import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from support.diffing import LAYERS
from support.networks import assert_same_bits, scattered, write_config
from torch.nn import functional as dense

import spcli
from spcli import nn
from spcli.data.geometry import Geometry
from spcli.nn.autograd import backend_on
from spcli.nn.bridge import bridge_to
from spcli.nn.tensor import sites_of

SHAPE = (9, 7, 6)


def given(seed=0, channels=3):
    tensor = scattered(seed, 200, SHAPE, channels, batch=2)
    features = torch.tensor(tensor.features, requires_grad=True)
    return nn.SparseTensor(tensor.coords, features, SHAPE)


def grid_of(tensor, features, absent=0.0):
    grid = features.new_full((2, *tensor.shape, features.shape[1]), absent)
    return grid.index_put(tuple(tensor.coords.long().T), features).movedim(-1, 1)


def rows_of(grid, tensor):
    return grid.movedim(1, -1)[tuple(tensor.coords.long().T)]


def assert_same_gradients(module, tensor, result, oracle):
    """`oracle` takes float64 copies of the features and the parameters."""
    leaves = [tensor.features, *module.parameters()]
    copies = [leaf.detach().double().requires_grad_() for leaf in leaves]
    expected, upstream = oracle(*copies), torch.randn(result.features.shape)
    found = [result.features, *torch.autograd.grad(result.features, leaves, upstream)]
    for a, b in zip(
        found, [expected, *torch.autograd.grad(expected, copies, upstream)], strict=True
    ):
        torch.testing.assert_close(a.double(), b, rtol=0, atol=3e-6 * b.abs().max().item())


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


STEPS = {"stride": (2, 1, 3), "padding": (1, 0, 1)}
WINDOWED = {
    "subm": (
        lambda: nn.SubmConv(3, 5, (3, 1, 3), dilation=(2, 1, 1), bias=True),
        lambda x, w, b: dense.conv3d(x, w, b, padding=(2, 0, 1), dilation=(2, 1, 1)),
    ),
    "even": (
        lambda: nn.SubmConv(3, 2, (2, 4, 1)),
        lambda x, w: dense.conv3d(dense.pad(x, (0, 0, 1, 2, 0, 1)), w),
    ),
    "conv": (
        lambda: nn.Conv(3, 19, (3, 2, 4), **STEPS, bias=True),
        lambda x, w, b: dense.conv3d(x, w, b, **STEPS),
    ),
    "transpose": (
        lambda: nn.ConvTranspose(3, 4, (3, 2, 4), **STEPS),
        lambda x, w: dense.conv_transpose3d(x, w.transpose(0, 1), **STEPS),
    ),
    "max": (
        lambda: nn.MaxPool((3, 2, 2), **STEPS),
        lambda x: dense.max_pool3d(x.where(x != 0, -np.inf), (3, 2, 2), **STEPS),
    ),
    "mean": (
        lambda: nn.AvgPool((3, 2, 2), **STEPS),
        lambda x: (
            dense.avg_pool3d(x, (3, 2, 2), **STEPS)
            / dense.avg_pool3d((x != 0).double(), (3, 2, 2), **STEPS).clamp(min=1e-9)
        ),
    ),
    "stack": (nn.Bev, lambda x: x.movedim(-1, 2).flatten(1, 2)),
    "columns": (lambda: nn.Bev("max"), lambda x: x.where(x != 0, -np.inf).amax(-1)),
    "samples": (
        nn.GlobalPool,
        lambda x: x.sum((2, 3, 4), keepdim=True) / (x != 0).sum((2, 3, 4), keepdim=True),
    ),
    "densify": (nn.Densify, lambda x: x),
    "rearrange": (lambda: nn.Rearrange((3, 0, 2, 1)), lambda x: x.permute(0, 4, 1, 3, 2)),
}


@pytest.mark.parametrize("name", WINDOWED)
def test_a_layer_that_moves_values(name):
    (make, on_grid), tensor = WINDOWED[name], given()
    result = (module := make())(tensor)
    oracle = lambda x, *weights: rows_of(on_grid(grid_of(tensor, x), *weights), result)  # noqa: E731
    assert_same_gradients(module, tensor, result, oracle)


POINTWISE = {
    "linear": (lambda: nn.Linear(3, 11, bias=True), dense.linear),
    "relu": (nn.ReLU, dense.relu),
    "leaky": (lambda: nn.LeakyReLU(-0.3), lambda x: dense.leaky_relu(x * 1, -0.3)),
    "sigmoid": (nn.Sigmoid, torch.sigmoid),
    "softmax": (nn.Softmax, lambda x: x.softmax(1)),
    "gelu": (nn.GELU, dense.gelu),
    "silu": (nn.SiLU, dense.silu),
    "clamp": (lambda: nn.Clamp(-0.4, 0.7), lambda x: x.clamp(-0.4, 0.7)),
    "slice": (lambda: nn.SliceChannels(1, 3), lambda x: x[:, 1:3]),
    "sum": (lambda: nn.SumChannels(3), lambda x: x.sum(1, keepdim=True)),
    "layer_norm": (lambda: nn.LayerNorm(3, 0.01), lambda x, *w: dense.layer_norm(x, [3], *w, 0.01)),
    "rescale": (lambda: nn.Rescale(2), lambda x: x),
    "norm": (lambda: nn.BatchNorm(3), lambda x, w, b: dense.batch_norm(x, None, None, w, b, True)),
}


@pytest.mark.parametrize("name", POINTWISE)
def test_a_layer_that_keeps_rows(name):
    (make, oracle), tensor = POINTWISE[name], given()
    for parameter in (module := make()).parameters():
        parameter.data.normal_()
    assert_same_gradients(module, tensor, module(tensor), oracle)


@pytest.mark.parametrize("gate", ["full", "one channel", "pooled"])
@pytest.mark.parametrize("turned", [False, True])
def test_a_product_with_a_gate(gate, turned):
    tensor, linear = given(), nn.Linear(3, 1 if gate == "one channel" else 3)
    factors = [tensor, linear(nn.GlobalPool()(tensor) if gate == "pooled" else tensor)]

    def oracle(x, weight):
        sample = tensor.coords[:, 0].long()
        means = torch.stack([x[sample == index].mean(0) for index in range(2)])
        return x * ((means[sample] if gate == "pooled" else x) @ weight.T)

    assert_same_gradients(linear, tensor, nn.Multiply()(*factors[:: -1 if turned else 1]), oracle)


def test_down_and_up_joined_by_coordinate():
    down, tensor = nn.Conv(3, 4, 3, 2, 1), given()
    up, moved = nn.InverseConv(4, 3, down), nn.Conv(3, 6, 1, padding=(1, 0, 0))
    coarse = down(tensor)
    joined = nn.Concat()(up(coarse, tensor), tensor)
    result = nn.Add()(joined, shifted := moved(tensor))
    assert len(result) > len(tensor)

    def oracle(x, first, second, third):
        fine = grid_of(tensor, x)
        middle = dense.conv3d(fine, first, stride=2, padding=1)
        back = dense.conv_transpose3d(middle, second.transpose(0, 1), None, 2, 1, (0, 0, 1))
        both = grid_of(tensor, torch.cat([rows_of(back, tensor), x], dim=1))
        other = grid_of(shifted, x @ third.flatten(1).T)
        return rows_of(dense.pad(both, (0, 0, 0, 0, 0, 2)) + other, result)

    assert_same_gradients(torch.nn.ModuleList([down, up, moved]), tensor, result, oracle)


@pytest.mark.parametrize("momentum", [0.3, None])
def test_a_norm_keeps_torchs_statistics_even_far_from_zero(momentum):
    ours, theirs = nn.BatchNorm(3, 1e-3, momentum), torch.nn.BatchNorm1d(3, 1e-3, momentum).double()
    for seed in range(3):
        tensor = given(seed)
        tensor = tensor.with_features(tensor.features + 1000)
        ours(tensor), theirs(tensor.features.double())
    for key, expected in theirs.state_dict().items():
        torch.testing.assert_close(ours.state_dict()[key].to(expected), expected, rtol=1e-6, atol=0)


def network():
    block = [{"op": "subm_conv", "out": 8, "kernel": 3}, {"name": "n", "op": "batch_norm"}]
    block += [{"op": "add", "from": ["n", "input"]}, {"op": "relu"}]
    layers = [*LAYERS[:4], {"name": "train", "layers": block}, {**LAYERS[-1], "from": ["train"]}]
    return nn.Network(write_config(layers, input={"channels": 3, "axes": 3}), seed=4)


def test_a_network_has_the_same_gradients_at_any_thread_count_and_tapped():
    found = []
    for threads, taps in ((1, []), (2, []), (5, ["all"])):
        torch.set_num_threads(threads)
        module, tensor = network(), scattered(0, 9000, (30, 30, 20), 3)
        scores = module(nn.SparseTensor.batch([tensor]), taps)["head"].features
        scores.backward(scores.detach())
        found.append([p.grad.numpy().tobytes() for p in module.parameters()])
    assert found[0] == found[1] == found[2]


def test_fused_layers_have_the_gradients_of_dense_ones():
    module, tensor = network(), given()
    module.stem.bias.requires_grad_(False), module.mid.bias.requires_grad_(False)

    def oracle(x, *parameters):
        stem, mid, scale, shift, inner, inner_scale, inner_shift, head = parameters

        def conv(rows, weight):
            return rows_of(dense.conv3d(grid_of(tensor, rows), weight, padding=1), tensor)

        x = conv(conv(x, stem) + module.stem.bias, mid)
        x = dense.batch_norm(x, None, None, scale, shift, True).relu()
        y = dense.batch_norm(conv(x, inner), None, None, inner_scale, inner_shift, True)
        return (x + y).relu() @ head.T

    learnt = torch.nn.ParameterList(p for p in module.parameters() if p.requires_grad)
    assert_same_gradients(learnt, tensor, module(tensor)["head"], oracle)


def test_trained_weights_give_the_same_bits_in_a_model():
    module, tensor = network(), scattered(0, 300, SHAPE, 3)
    batch, losses = nn.SparseTensor.batch([tensor]), []
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(30):
        loss = dense.cross_entropy(module(batch)["head"].features, batch.coords[:, 1].long() % 5)
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4
    module = copy.deepcopy(module).eval()
    module.save_weights("w.safetensors")
    expected = spcli.Model.load("net.yaml", "w.safetensors").run(tensor)
    assert_same_bits({"head": module(batch)["head"].numpy()}, expected)


def test_memory_is_shared_and_rows_are_sorted():
    features = torch.tensor([[1.0], [2.0]], requires_grad=True)
    assert nn.SparseTensor([[0, 0, 0], [0, 0, 1]], features).features is features
    turned = nn.SparseTensor(torch.tensor([[0, 0, 1], [0, 0, 0]]), features)
    nn.ReLU()(turned).features.backward(torch.tensor([[5.0], [7.0]]))
    assert features.grad.tolist() == [[7], [5]]
    entered = bridge_to(features.device).enter(features)
    assert entered.ctypes.data == features.data_ptr()


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (5, 3, 9), (37, 70, 3), (16, 16, 1), (150, 41, 5), (2, 90, 7)]
)
def test_a_weights_layout_changes_no_bit(shape):
    tensor, weight = given(channels=shape[1]), torch.randn(*shape, 1, 1)

    def outcome(order):
        stored = weight.permute(order).contiguous().movedim(tuple(range(5)), order).requires_grad_()
        features = tensor.features.detach().requires_grad_()
        result = nn.functional.subm_conv(tensor.with_features(features), stored).features
        return result, *torch.autograd.grad(result, (features, stored), result.detach())

    expected = outcome((0, 1, 2, 3, 4))
    dense_result = dense.conv3d(tensor.dense(), weight, padding="same").movedim(1, -1)
    torch.testing.assert_close(
        expected[0], dense_result[tuple(tensor.coords.long().T)], rtol=0, atol=1e-4
    )
    for order in itertools.permutations(range(3)):
        assert all(map(torch.equal, outcome((*order, 3, 4)), expected)), order


@pytest.mark.parametrize("at", [0, 70_000, -1])
def test_a_change_to_one_of_many_weights_is_used(at):
    tensor, layer = given(channels=64), nn.SubmConv(64, 64, 3)
    layer(tensor)
    layer.weight.data.view(-1)[at] += 1
    expected = nn.functional.subm_conv(tensor, layer.weight.clone())
    assert torch.equal(layer(tensor).features, expected.features)


def test_maps_go_with_their_tensor():
    gc.disable()
    try:
        tensor = given()
        nn.SubmConv(4, 2, 3)(nn.Conv(3, 4, 2, 2)(nn.SubmConv(3, 3, 3)(tensor)))
        window, backend = Geometry((3,) * 3, *[(1,) * 3] * 3), backend_on(tensor.features.device)
        link = weakref.ref(backend.kernel_map(sites_of(tensor), sites_of(tensor), window).link)
        assert link() is not None
        del tensor
        assert link() is None
    finally:
        gc.enable()


def test_an_empty_tensor_has_gradients_of_zero():
    module = network()
    module(nn.SparseTensor(np.zeros((0, 4)), torch.zeros(0, 3)))["head"].features.sum().backward()
    assert not any(parameter.grad.any() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("attempt", "says"),
    [
        (lambda: nn.SubmConv(4, 2, 3)(given()), r"this input needs \[2, 3, 3, 3, 3\]"),
        (lambda: nn.Linear(3, 2).double()(given()), "must be float32"),
        (lambda: nn.Conv(3, 2, 0), "kernel"),
        (lambda: nn.SparseTensor([[0, 0, 0]], torch.ones(1, 1).double()), "float32"),
        (lambda: nn.SparseTensor([[0, 0, 0]] * 2, torch.ones(2, 1)), "duplicate"),
        (lambda: nn.Concat()(given(0), given(1)), "equal sites"),
        (lambda: nn.BatchNorm(1)(nn.SparseTensor([[0, 0, 0]], torch.ones(1, 1))), "one site"),
        (lambda: network()(given(channels=2)), "2 channels"),
    ],
)
def test_misuse_is_named(attempt, says):
    with pytest.raises(spcli.SpcliError, match=says):
        attempt()
