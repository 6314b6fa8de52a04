"""Layers, checkpoints and voxelizers, against spconv 2.3.8 itself."""

import inspect

import numpy as np
import pytest
import torch
from support.spconv_pair import SHAPE, assert_close, ours, shuffled
from torch import nn

from spcli import SpcliWarning
from spcli.compat.spconv import modules

STEPS = {"stride": (2, 1, 3), "padding": (1, 0, 1)}


def there_and_back(library, down, channels=5):
    up = library.SparseInverseConv3d(channels, 2, down.kernel_size, "key")
    return library.SparseSequential(down, up)


LAYERS = {
    "subm": lambda s: s.SubMConv3d(3, 5, (3, 1, 5), dilation=(2, 1, 1)),
    "subm ignores stride": lambda s: s.SubMConv3d(3, 5, 3, stride=2, padding=3),
    "1x1": lambda s: s.SubMConv3d(3, 5, 1),
    "regular 1x1": lambda s: s.SparseConv3d(3, 5, 1),
    "strided 1x1": lambda s: s.SparseConv3d(3, 5, 1, 2),
    "conv": lambda s: s.SparseConv3d(3, 5, (3, 2, 4), **STEPS, dilation=(1, 2, 1)),
    "growing": lambda s: s.SparseConv3d(3, 5, 3, 1, 1),
    "transpose": lambda s: s.SparseConvTranspose3d(3, 5, (3, 2, 4), **STEPS, dilation=(2, 1, 1)),
    "max": lambda s: s.SparseMaxPool3d((3, 2, 2), **STEPS),
    "max with ties": lambda s: s.SparseSequential(s.SparseMaxPool3d(3, 1, 1), s.SparseMaxPool3d(2)),
    "inverse": lambda s: there_and_back(s, s.SparseConv3d(3, 5, (3, 2, 2), 2, indice_key="key")),
    "inverse of a pool": lambda s: there_and_back(s, s.SparseMaxPool3d(2, indice_key="key"), 3),
    "inverse of a transpose": lambda s: there_and_back(
        s, s.SparseConvTranspose3d(3, 5, 3, 2, indice_key="key")
    ),
    "fused": lambda s: s.SparseSequential(
        *(s.SubMConv3d(3, 5, 3, bias=False), nn.BatchNorm1d(5), nn.LeakyReLU(0.2)),
        *(s.SubMConv3d(5, 4, 1), nn.ReLU()),
        *(s.SparseConv3d(4, 6, 2, 2, bias=False), nn.BatchNorm1d(6, momentum=None), nn.Tanh()),
    ),
}


def outcome(library, make, given):
    """Rows in the caller's order stay as they are. New ones are sorted, as ours come."""
    torch.manual_seed(1)
    module = make(library)
    result = module(given)
    rows = np.arange(len(result.indices))
    if library is not ours and not torch.equal(result.indices, given.indices):
        rows = np.lexsort(result.indices.numpy().T[::-1])
    features = result.features[rows]
    features.backward(torch.randn(features.shape))
    gradients = [given.features.grad, *(p.grad for p in module.parameters())]
    values = [features.detach(), *gradients, *module.state_dict().values()]
    return result.indices[rows], list(result.spatial_shape), values


def assert_same_outcome(real, make, tensor_for):
    found, expected = (outcome(s, make, tensor_for(s)) for s in (ours, real))
    assert torch.equal(found[0], expected[0])
    assert found[1] == expected[1]
    for a, b in zip(found[2], expected[2], strict=True):
        assert_close(a.double(), b.double())


@pytest.mark.parametrize("name", LAYERS)
def test_a_seeded_layer_has_spconvs_values_and_gradients(real, name):
    assert_same_outcome(real, LAYERS[name], shuffled)


@pytest.mark.parametrize("shape", [[40], [11, 8], [4, 5, 6, 7]])
@pytest.mark.parametrize("duplicates", [0, 2])
@pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")
def test_other_numbers_of_axes(real, shape, duplicates):
    def make(library):
        subm, conv, pool, inverse = (
            getattr(library, f"{name}{len(shape)}d")
            for name in ("SubMConv", "SparseConv", "SparseMaxPool", "SparseInverseConv")
        )
        down = conv(4, 5, 3, 2, indice_key="key")
        return library.SparseSequential(subm(3, 4, 3), down, inverse(5, 2, 3, "key"), pool(2))

    def tensor_for(library):
        tensor = shuffled(library, count=50, shape=shape)
        tensor.indices[:duplicates] = tensor.indices[-1]
        return tensor

    assert_same_outcome(real, make, tensor_for)


@pytest.mark.parametrize("kind", ["SubMConv3d", "SparseConv3d", "SparseConvTranspose3d"])
def test_pairs_are_counted_as_in_spconv(real, kind):
    found, expected = (
        getattr(library, kind)(3, 4, (3, 1, 5), **STEPS, indice_key="key")(shuffled(library))
        .indice_dict["key"]
        .indice_pair_num
        for library in (ours, real)
    )
    assert found.dtype == expected.dtype
    assert found.tolist() == expected.tolist()


IRREGULAR = ["subm", "conv", "max", "inverse", "fused"]


@pytest.mark.parametrize("name", IRREGULAR)
def test_duplicate_sites_give_spconvs_numbers_and_one_warning(real, name):
    def tensor_for(library):
        tensor = shuffled(library)
        tensor.indices[100:] = tensor.indices[torch.arange(50) % 30]
        return tensor

    with pytest.warns(SpcliWarning, match="50 rows repeat") as caught:
        assert_same_outcome(real, LAYERS[name], tensor_for)
    assert sum(each.category is SpcliWarning for each in caught) == 1


@pytest.mark.parametrize("name", ["subm ignores stride", "growing", "max", "inverse"])
def test_sites_outside_the_shape_give_spconvs_numbers_and_are_counted(real, name):
    def tensor_for(library):
        tensor = shuffled(library, count=300)
        tensor.indices[:, 3] -= 1
        tensor.spatial_shape = [SHAPE[0], SHAPE[1] - 1, SHAPE[2] - 2]
        # spconv would find these in the other sample.
        keep = (tensor.indices[:, 1] > 0) & (tensor.indices[:, 1] < SHAPE[0] - 1)
        features = tensor.features[keep].detach().requires_grad_()
        return library.SparseConvTensor(features, tensor.indices[keep], tensor.spatial_shape, 2)

    _, _, y, z = tensor_for(ours).indices.T
    outside = int(((y == 6) | (z == -1) | (z == 4)).sum())
    with pytest.warns(SpcliWarning, match=f"^{outside} of {len(y)} sites lie outside"):
        assert_same_outcome(real, LAYERS[name], tensor_for)


def test_checkpoints_load_strictly_both_ways(real):
    def make(library):
        down = library.SparseConv3d(6, 4, 2, 2, record_voxel_count=True)
        return library.SparseSequential(block=LAYERS["fused"](library), down=down)

    for saving, loading in ((ours, real), (real, ours)):
        saved, loaded = make(saving), make(loading)
        saved(shuffled(saving, 3))
        torch.save(saved.state_dict(), "checkpoint.pth")
        loaded.load_state_dict(torch.load("checkpoint.pth"), strict=True)
        assert loaded.down.get_max_num_voxels() > 0
        assert_close(loaded(shuffled(loading)).dense(), saved(shuffled(saving)).dense())


def test_sparse_add_and_dense_round_trips(real):
    results = []
    for library in (ours, real):
        total = library.functional.sparse_add(shuffled(library, 1), shuffled(library, 2))
        again = library.SparseConvTensor.from_dense(total.dense(channels_first=False))
        results.append(
            (total.indices, total.features, total.dense(), again.indices, again.features)
        )
    assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))


@pytest.mark.parametrize(
    "name", ["SparseConv3d", "SparseConvTranspose2d", "SparseInverseConv3d", "SparseMaxPool3d"]
)
def test_constructors_take_spconvs_arguments(real, name):
    found, expected = (
        [(p.name, p.default) for p in inspect.signature(getattr(library, name)).parameters.values()]
        for library in (ours, real)
    )
    assert found in (expected, [*expected, ("groups", 1)])


GRID = [0.3, 0.5, 0.8], [-1, -2, 0, 3.1, 2, 2]


def points(dtype=np.float32):
    cloud = np.random.default_rng(0).uniform(-2.5, 3.5, (6000, 4)).round(1).astype(dtype)
    cloud[:3, 1] = np.nan, np.inf, 1e30
    return cloud


@pytest.mark.parametrize("most_voxels", [40, 5000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_torch_voxelizer(real, most_voxels, dtype):
    from spconv.pytorch import utils

    results = []
    for module in (modules()["spconv.pytorch.utils"], utils):
        voxelizer = module.PointToVoxel(*GRID, 4, most_voxels, 3)
        *voxels, ids = voxelizer.generate_voxel_with_id(torch.from_numpy(points(dtype)))
        on_points = module.gather_features_by_pc_voxel_id(voxels[0][:, 0], ids, -7)
        results.append([*voxels, ids, on_points, torch.tensor(voxelizer.grid_size)])
    for found, expected in zip(*results, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_array_voxelizer(real):
    from cumm import tensorview
    from spconv import utils

    cloud = points()  # The real tensors own neither this nor their voxelizer's memory.
    voxelizers = [
        each.Point2VoxelCPU3d(*GRID, 4, 90, 2) for each in (modules()["spconv.utils"], utils)
    ]
    found = voxelizers[0].point_to_voxel(modules()["cumm.tensorview"].from_numpy(cloud))
    expected = voxelizers[1].point_to_voxel(tensorview.from_numpy(cloud))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a.numpy(), b.numpy(), strict=True)
