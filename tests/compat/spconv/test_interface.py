"""What spconv's CPU build cannot judge: cases by hand, torch's dense layers, and misuse."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from support.spconv_pair import SHAPE, assert_close, ours, shuffled
from torch import nn
from torch.nn import functional as dense

from spcli import SpcliError, SpcliWarning
from spcli.compat.spconv import modules
from spcli.nn import packing

version1 = modules()["spconv"]


def block():
    layers = ours.SubMConv3d(3, 21, 3), nn.BatchNorm1d(21), nn.ReLU()
    layers += ours.SparseConv3d(21, 8, 2, 2), nn.BatchNorm1d(8), nn.LeakyReLU()
    module = ours.SparseSequential(*layers)
    for norm in (module[1], module[4]):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            values.data.uniform_(0.2, 2)
    return module


def rows_of(grid, tensor):
    return grid.movedim(1, -1)[tuple(tensor.indices.long().T)]


@torch.no_grad()
def test_hooks_see_every_module_and_fusing_does_not_change_an_inference():
    module, tensor, seen = block().eval(), shuffled(ours), []
    fused = module(tensor).features
    for child in module.children():
        handle = child.register_forward_hook(lambda called, *_: seen.append(called))
        found = module(tensor).features
        handle.remove()
        if torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # Its norm uses an FMA.
            assert torch.equal(found, fused)
        assert_close(found, fused)
    assert seen == list(module.children())


@torch.no_grad()
def test_weights_are_packed_again_only_when_they_change(monkeypatch):
    layer, tensor = ours.SubMConv3d(3, 4, 3, bias=False), shuffled(ours)
    packs, pack = [], packing.Packer
    monkeypatch.setattr(packing, "Packer", lambda *given: packs.append(1) or pack(*given))
    first = layer(tensor).features
    assert torch.equal(layer(tensor).features, first)
    assert len(packs) == 1
    layer.weight.data.mul_(2)  # Torch's version counter misses both of these.
    assert torch.equal(layer(tensor).features, 2 * first)
    layer.weight.numpy()[-1, -1, -1, -1, -1] += 1
    assert not torch.equal(last := layer(tensor).features, 2 * first)
    layer.bias = nn.Parameter(torch.zeros(4))
    assert torch.equal(layer(tensor).features, last)
    layer.bias.data += 1
    assert torch.equal(layer(tensor).features, last + 1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_indices_that_change_in_place_are_noticed(mode):
    layer = ours.SubMConv3d(3, 4, 3)
    with mode():
        tensor = shuffled(ours)
        tensor.spatial_shape = [2 * size for size in SHAPE]
        layer(tensor)
        tensor.indices.numpy()[:, 1:] *= 2
        alone = dense.linear(tensor.features, layer.weight[:, 1, 1, 1], layer.bias)
        assert_close(layer(tensor).features, alone)


def test_maps_go_with_the_tensors_and_not_with_their_indices():
    gc.disable()
    try:
        tensor = shuffled(ours)
        result = ours.SparseConv3d(3, 4, 2, 2, indice_key="key")(tensor)
        indices, sites = tensor.indices, weakref.ref(tensor.rows().sites)
        assert ours.SparseConvTensor(tensor.features, indices, SHAPE, 2).rows().sites is sites()
        del tensor, result
        assert sites() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_copies_of_modules_and_tensors_can_be_inverted(duplicate):
    down = ours.SparseConv3d(3, 4, 3, 2, indice_key="key")
    up = version1.SparseInverseConv3d(4, 2, 3, "key")
    coarse = down(shuffled(ours))
    found, expected = duplicate(up)(duplicate(coarse)), up(coarse)
    assert torch.equal(found.indices, expected.indices)
    assert torch.equal(found.features, expected.features)


def test_an_average_pool_counts_the_sites_that_are_present():
    tensor = shuffled(ours)
    result, grid = ours.SparseAvgPool3d(2)(tensor), tensor.dense()
    means = dense.avg_pool3d(grid, 2) / dense.avg_pool3d((grid != 0).float(), 2)
    assert_close(result.features, rows_of(means, result))


def test_a_submanifold_pool_keeps_its_rows():
    tensor = shuffled(ours)
    grid, window = tensor.dense(), ((3, 1, 5), 1, (1, 0, 2))
    means = dense.avg_pool3d(grid, *window) / dense.avg_pool3d((grid != 0).float(), *window)
    largest = dense.max_pool3d(grid, *window).clamp(min=0)
    for kind, expected in ((ours.pool.SparseMaxPool, largest), (ours.pool.SparseAvgPool, means)):
        result = kind(3, (3, 1, 5), stride=2, subm=True)(tensor)
        assert result.indices is tensor.indices
        assert_close(result.features, rows_of(expected, tensor))


def test_a_layer_that_empties_a_tensor_says_so():
    tensor = ours.SparseConvTensor(torch.ones(1, 1), torch.tensor([[0, 4]]).int(), [5], 1)
    for layer in (ours.SparseConv1d(1, 1, 2, 2), ours.SparseMaxPool1d(2)):
        with pytest.warns(SpcliWarning, match="leaves no sites of its input's 1"):
            assert len(layer(tensor).features) == 0


def test_global_pools_give_a_row_for_each_sample():
    indices = torch.tensor([[2, 0, 0], [0, 1, 1], [2, 1, 0]]).int()
    tensor = ours.SparseConvTensor(torch.tensor([[-1.0, 4], [5, 6], [-3, 8]]), indices, [2, 2], 3)
    assert ours.SparseGlobalAvgPool()(tensor).tolist() == [[5, 6], [0, 0], [-2, 6]]
    assert ours.SparseGlobalMaxPool()(tensor).tolist() == [[5, 6], [0, 0], [-1, 8]]


def test_the_same_sites_in_another_order_are_joined_by_coordinate():
    tensor = shuffled(ours)
    turned = tensor.select_by_index(torch.randperm(150))
    with pytest.warns(SpcliWarning, match="by coordinate"):
        total, joined = tensor + turned, ours.JoinTable()([tensor, turned])
    assert total.indices is tensor.indices
    assert torch.equal(total.features, 2 * tensor.features)
    assert torch.equal(joined.features, tensor.features.repeat(1, 2))


def test_dense_keeps_the_last_duplicate_and_drops_what_is_outside():
    indices = torch.tensor([[0, 1], [0, -1], [0, 1], [0, 0], [0, 3]]).int()
    tensor = ours.SparseConvTensor(torch.arange(1.0, 6)[:, None], indices, [3], 1)
    with pytest.warns(SpcliWarning) as caught:
        assert tensor.dense().tolist() == [[[4, 3, 0]]]
    assert len(caught) == 2


def test_a_site_past_the_shape_never_reaches_the_next_sample():
    indices = torch.tensor([[0, 3, 1], [1, 0, 0]]).int()
    layer = ours.SubMConv2d(1, 1, 3, bias=False)
    nn.init.ones_(layer.weight)
    with pytest.warns(SpcliWarning, match="1 of 2 sites"):
        result = layer(ours.SparseConvTensor(torch.tensor([[1.0], [10]]), indices, [3, 3], 2))
    assert result.features.tolist() == [[1], [10]]


def test_a_tensor_without_rows_passes_through():
    module = block()
    result = module(shuffled(ours, count=0))
    result.features.sum().backward()
    assert result.dense().shape == (2, 8, 4, 3, 3)
    assert not module[0].weight.grad.any()


def test_an_activation_of_the_layers_own():
    layer, tensor = ours.SubMConv3d(3, 4, 3), shuffled(ours)
    plain = layer(tensor).features
    layer.act_type = modules()["cumm.tensorview"].gemm.Activation.Sigmoid
    assert torch.equal(ours.SparseSequential(layer)(tensor).features, plain.sigmoid())


def test_a_1x1_kernel_ignores_its_activation_and_add_input_as_in_spconv(real):
    from cumm import tensorview

    theirs, layer = real.SubMConv3d(3, 3, 1).eval(), ours.SubMConv3d(3, 3, 1)
    layer.load_state_dict(theirs.state_dict())
    theirs.act_type = tensorview.gemm.Activation.ReLU
    layer.act_type = modules()["cumm.tensorview"].gemm.Activation.ReLU
    x = shuffled(ours)
    y = real.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size)
    with pytest.warns(SpcliWarning, match="ignores its act_type and add_input"):
        torch.testing.assert_close(layer(x, x).features, theirs(y, y).features)


def test_spconv_1s_max_pool_has_a_stride_of_one_by_default():
    indices = torch.tensor([[0, 1, 1]]).int()
    tensor = ours.SparseConvTensor(torch.ones(1, 1), indices, [4, 4], 1)
    assert version1.SparseMaxPool2d(2)(tensor).indices[:, 1:].tolist() == [
        [0, 0],
        [0, 1],
        [1, 0],
        [1, 1],
    ]
    assert ours.SparseMaxPool2d(2)(tensor).indices[:, 1:].tolist() == [[0, 0]]


def test_voxels_are_filled_with_their_means():
    voxelizer = ours.utils.PointToVoxel([1, 1], [0, 0, 2, 2], 2, 9, 3)
    voxels, indices, _ = voxelizer(torch.tensor([[1.5, 0], [0, 0.25], [1, 0.5]]), empty_mean=True)
    assert indices.tolist() == [[0, 1], [0, 0]]
    assert voxels.tolist() == [[[1.5, 0], [1, 0.5], [1.25, 0.25]], [[0, 0.25]] * 3]


@pytest.mark.parametrize("kernel", [(3, 1, 5), (1, 1, 1)])
def test_spconv_1_stores_the_kernel_first(kernel):
    layer, tensor = version1.SubMConv3d(3, 4, kernel), shuffled(ours)
    assert layer.weight.shape == (*kernel, 3, 4)
    grid = dense.conv3d(tensor.dense(), layer.weight.permute(4, 3, 0, 1, 2), layer.bias, 1, "same")
    assert_close(layer(tensor).features, rows_of(grid, tensor))


def test_a_key_shared_by_different_kernels():
    """spconv 1 gives the second layer the first one's neighbours, and its first nine taps."""
    tensor = shuffled(ours)
    for library in (version1, ours):
        first = library.SubMConv3d(3, 3, (1, 3, 3), indice_key="key")(tensor)
        second = library.SubMConv3d(3, 4, 3, bias=False, indice_key="key")
        with pytest.warns(SpcliWarning, match="indice_key 'key'"):
            found = second(first).features
        weight = second.weight.movedim(-1, 1)
        if library is version1:
            weight = second.weight[:1].permute(4, 3, 0, 1, 2)
        assert_close(found, rows_of(dense.conv3d(first.dense(), weight, padding="same"), tensor))


def test_private_attributes_can_be_copied_and_set():
    tensor = ours.SubMConv3d(3, 4, 3, indice_key="key")(shuffled(ours))
    arguments = tensor.grid, tensor.voxel_num, tensor.indice_dict
    made = ours.SparseConvTensor(tensor.features, tensor.indices, np.array(SHAPE), 2, *arguments)
    for name in "benchmark benchmark_record thrust_allocator _timer force_algo int8_scale".split():  # noqa: SIM905
        setattr(made, name, getattr(tensor, name))
    made._features = tensor.features.view(-1, 2, 2)
    assert made.features.shape == (150, 2, 2)
    assert made.indice_dict["key"].dilation == [1, 1, 1]


@pytest.mark.parametrize(
    ("attempt", "says"),
    [
        (lambda: ours.SubMConv2d(3, 4, [[0, 1], [0, 1]]), "an offset twice"),
        (lambda: ours.SubMConv3d(3, 4, [[0, 1], [1, 0]]), "needs 3 numbers"),
        (lambda: ours.SubMConv3d(4, 6, 3, groups=4), "groups=4 must divide"),
        (lambda: ours.SparseConv3d(3, 4, (-1, 3, 3)), "is not supported"),
        (lambda: ours.SparseConv3d(3, 4, (3, 3)), "3 axes"),
        (lambda: ours.SubMConv3d(3, 4, 2)(shuffled(ours)), "odd sizes"),
        (lambda: ours.SubMConv3d(2, 4, 3)(shuffled(ours)), "takes 2 channels"),
        (lambda: ours.SubMConv2d(3, 4, 3)(shuffled(ours)), "with 3 axes"),
        (lambda: ours.SubMConv3d(3, 4, 3)(torch.ones(2, 3)), "given a Tensor"),
        (lambda: ours.SubMConv3d(3, 4, 3).double()(shuffled(ours)), "must be float32"),
        (lambda: ours.SparseConv3d(3, 4, 7)(shuffled(ours)), "shrinks to nothing"),
        (lambda: ours.SparseInverseConv3d(3, 4, 3, "key")(shuffled(ours)), "no earlier conv"),
        (lambda: block()(shuffled(ours).replace_feature(torch.ones(7, 3))), "features 7"),
        (lambda: ours.JoinTable()([shuffled(ours), shuffled(ours, 1)]), "equal sites"),
        (lambda: version1.SubMConv3d(3, 4, 3, dilation=2)(shuffled(ours)), "off centre"),
        (lambda: ours.utils.PointToVoxel([1, 1], [0, 0, 2, 2], 3, 9, 3)(torch.ones(4, 2)), "N, 3"),
    ],
)
def test_misuse_is_named(attempt, says):
    with pytest.raises(SpcliError, match=says):
        attempt()
