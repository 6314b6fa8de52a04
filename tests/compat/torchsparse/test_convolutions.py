"""Values are held against torch's dense layers, and sites against cases worked out by hand."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import conv3d, conv_transpose3d, pad

from spcli import SpcliError, SpcliWarning
from spcli.nn import packing

GRID = (7, 8, 9)


def scattered_sites():
    """Two samples in no order. Both reach each side of the grid."""
    torch.manual_seed(0)
    present = torch.rand(2, *GRID) < 0.3
    present[:, 0, 0, 0] = present[:, -1, -1, -1] = True
    sites = present.nonzero()
    return sites[torch.randperm(len(sites))]


def dense_weight(layer):
    """[out, in, x, y, z], filled tap by tap."""
    kx, ky, kz = size = layer.kernel_size
    taps = layer.kernel.reshape(-1, layer.in_channels, layer.out_channels)
    weight = torch.zeros(layer.out_channels, layer.in_channels, *size)
    for x, y, z in itertools.product(*map(range, size)):
        tap = x + kx * (y + ky * z) if math.prod(size) % 2 else z + kz * (y + ky * x)
        weight[:, :, x, y, z] = taps[tap].T
    return weight


def to_grid(sites, feats):
    grid = torch.zeros(2, *GRID, feats.shape[1]).index_put(tuple(sites.T), feats)
    return grid.movedim(-1, 1)


def at(grid, sites):
    return grid.movedim(1, -1)[tuple(sites.long().T)]


def grid_sites(ts, x):
    if ts.__version__ < "2.1":
        return x.C.roll(1, 1) // torch.tensor([1, *x.s])
    return x.C


def assert_same_with_gradients(ours, expected, leaves):
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-5)
    direction = torch.randn_like(ours)
    found, wanted = (torch.autograd.grad(y, leaves, direction) for y in (ours, expected))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


# The version, the layer's settings, 2.1's kmap_mode, and how far the window starts before a site.
WINDOWS = [
    ("1.4", {"kernel_size": 3}, None, (1, 1, 1)),
    ("1.4", {"kernel_size": 1}, None, (0, 0, 0)),
    ("1.4", {"kernel_size": (2, 3, 4)}, None, (0, 1, 1)),
    ("1.4", {"kernel_size": 2, "stride": 2}, None, (0, 0, 0)),
    ("1.4", {"kernel_size": 3, "stride": 3}, None, (1, 1, 1)),
    ("1.4", {"kernel_size": (3, 1, 5), "stride": (2, 1, 2)}, None, (1, 0, 2)),
    ("1.4", {"kernel_size": 1, "stride": 2}, None, (0, 0, 0)),
    ("2.1", {"kernel_size": (3, 5, 1)}, None, (1, 2, 0)),
    ("2.1", {"kernel_size": (2, 3, 4)}, None, (0, 0, 0)),
    ("2.1", {"kernel_size": 3, "stride": 2}, None, (0, 0, 0)),
    ("2.1", {"kernel_size": 3, "stride": (2, 1, 2), "padding": (1, 0, 0)}, None, (1, 1, 0)),
    ("2.1", {"kernel_size": 1, "stride": 2}, None, (0, 0, 0)),
    ("2.1", {"kernel_size": (2, 3, 4)}, "hashmap", (0, 1, 1)),
    ("2.1", {"kernel_size": 3, "stride": 2}, "hashmap", (1, 1, 1)),
]


@pytest.mark.parametrize(("version", "settings", "mode", "before"), WINDOWS)
def test_a_layer_and_its_transpose_equal_dense_ones(
    import_torchsparse, tensor, version, settings, mode, before
):
    ts, sites = import_torchsparse(version), scattered_sites()
    if mode:
        ts.nn.functional.conv_config.get_default_conv_config().kmap_mode = mode
    down = ts.nn.Conv3d(3, 4, bias=True, **settings)
    up = ts.nn.Conv3d(4, 2, bias=True, transposed=True, **settings)
    feats = torch.randn(len(sites), 3, requires_grad=True)
    x = tensor(sites, feats)
    coarse = down(x)
    fine = up(coarse)

    padded = pad(to_grid(sites, feats), (before[2], 6, before[1], 6, before[0], 6))
    dense = conv3d(padded, dense_weight(down), down.bias, down.stride)
    coarse_sites = grid_sites(ts, coarse).long()
    assert coarse.s == down.stride
    torch.testing.assert_close(coarse.F, at(dense, coarse_sites))
    mask = torch.zeros(2, *dense.shape[2:]).index_put(tuple(coarse_sites.T), torch.tensor(1.0))
    weight = dense_weight(up).transpose(0, 1)
    dense = conv_transpose3d(dense * mask[:, None], weight, up.bias, up.stride)
    assert torch.equal(fine.C, x.C)
    assert fine.s == (1, 1, 1)
    expected = at(dense, sites + torch.tensor([0, *before]))
    assert_same_with_gradients(fine.F, expected, [feats, *down.parameters(), *up.parameters()])


def along_x(positions):
    return [[0, x, 0, 0] for x in positions]


@pytest.mark.parametrize(
    ("kernel", "stride", "given", "expected"),
    [
        (2, 1, [5, -3, 4], [-4, 4]),
        (2, 2, [10, -6, 8], [-8, 8]),  # Sites stay in the units of the input.
        (3, 1, [7, 3], [4, 6, 8]),  # Nothing lies below the least input, and no top is set.
        (4, 1, [3, 9], [4, 8, 10]),
        (1, 1, [3, 4], [4]),
    ],
)
def test_the_sites_of_a_stride_in_1_4(ts14, tensor, kernel, stride, given, expected):
    layer = ts14.nn.Conv3d(1, 1, (kernel, 1, 1), (2, 1, 1))
    x = tensor(along_x(given), stride=(stride, 1, 1))
    assert layer(x).C[:, 0].tolist() == expected
    functional = ts14.nn.functional.spdownsample(x.C, (2, 1, 1), (kernel, 1, 1), (stride, 1, 1))
    assert functional[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("kernel", "padding", "config", "size", "expected"),
    [
        (2, 0, {}, None, [0, 1]),  # The top slab is lost, since the largest coordinate is even.
        (2, 0, {}, 8, [0, 1, 3]),
        (2, 0, {"kmap_mode": "hashmap"}, None, [0, 1, 3]),
        (3, 0, {}, None, [0, 1, 2]),
        (3, 1, {}, None, [0, 1, 2, 3]),
        (3, 0, {"kmap_mode": "hashmap", "downsample_mode": "minkowski"}, None, [0, 1, 3]),
    ],
)
def test_the_sites_of_a_stride_in_2_1(ts21, tensor, kernel, padding, config, size, expected):
    layer = ts21.nn.Conv3d(1, 1, (kernel, 1, 1), (2, 1, 1), (padding, 0, 0), config=config)
    y = layer(tensor(along_x([6, 0, 3]), spatial_range=size and (1, size, 1, 1)))
    assert y.C[:, 1].tolist() == expected
    assert y.spatial_range == (size and (1, 4, 1, 1))


def test_negative_sites_are_dropped_with_a_warning_unless_allowed(ts21, tensor):
    layer = ts21.nn.Conv3d(1, 1, (3, 1, 1), (2, 1, 1), padding=(1, 0, 0))
    with pytest.warns(SpcliWarning, match="1 of 2 sites have a negative coordinate"):
        assert layer(tensor(along_x([-4, 2]))).C[:, 1].tolist() == [1]
    ts21.tensor.set_allow_negative_coordinates(True)
    assert layer(tensor(along_x([-4, 2]))).C[:, 1].tolist() == [-2, 1]


def test_bounds_that_depend_on_the_batch_get_a_warning(ts14, tensor):
    layer = ts14.nn.Conv3d(1, 1, (3, 1, 1), (2, 1, 1))
    with pytest.warns(SpcliWarning, match="bounds from the whole batch"):
        y = layer(tensor([[0, 0, 0, 0], [1, 3, 0, 0]]))
    assert y.C[:, 0].tolist() == [0, 2, 4]


def test_a_generative_layer_gathers_as_torchsparse_does(ts21, tensor):
    settings = {"transposed": True, "generative": True, "config": {"kmap_mode": "hashmap"}}
    layer = ts21.nn.Conv3d(1, 1, (2, 1, 1), (2, 1, 1), **settings)
    layer.kernel.data = torch.tensor([1.0, 100]).reshape(2, 1, 1)
    x = tensor(along_x([1, 2]), [[2], [3]], stride=(2, 1, 1), spatial_range=(1, 20, 1, 1))
    y = layer(x)
    assert y.C[:, 1].tolist() == [2, 3, 4, 5]
    assert y.F.flatten().tolist() == [2, 300, 3, 0]
    assert y.s == (1, 1, 1)


def test_dilation_is_ignored_with_a_warning(ts, tensor):
    with pytest.warns(SpcliWarning, match="ignores its dilation"):
        y = ts.nn.functional.conv3d(tensor(along_x([0, 1])), torch.ones(27, 1, 1), 3, dilation=2)
    assert y.F.flatten().tolist() == [2, 2]


def test_the_first_of_duplicate_sites_counts(ts, tensor):
    x = tensor(along_x([1, 0, 1]), [[1], [10], [100]])
    with pytest.warns(SpcliWarning, match="duplicate sites"):
        y = ts.nn.functional.conv3d(x, torch.ones(27, 1, 1), 3)
    assert y.F.flatten().tolist() == [11, 11, 11]


def test_coordinates_that_change_in_place_are_noticed(ts, tensor):
    x = tensor(along_x([0, 1]))
    assert ts.nn.functional.conv3d(x, torch.ones(27, 1, 1), 3).F.sum() == 4
    x.C[1, 2] += 5
    assert ts.nn.functional.conv3d(x, torch.ones(27, 1, 1), 3).F.sum() == 2


def test_a_tensor_without_sites_passes_through(ts, tensor):
    conv = ts.nn.Conv3d
    layers = conv(1, 2), conv(2, 2, 3, 2), conv(2, 2, 1), conv(2, 3, 3, 2, transposed=True)
    assert torch.nn.Sequential(*layers)(tensor([])).F.shape == (0, 3)


def test_a_state_dict_has_torchsparses_keys_and_shapes(ts):
    block = ts.backbones.modules.SparseResBlock(2, 5, (3, 1, 3), stride=2)
    shapes = {key: tuple(v.shape) for key, v in block.state_dict().items() if "kernel" in key}
    shortcut = (2, 5) if ts.__version__ < "2.1" else (1, 2, 5)
    main = {"main.0.kernel": (9, 2, 5), "main.3.kernel": (9, 5, 5)}
    assert shapes == {**main, "shortcut.0.kernel": shortcut}
    plain = ts.nn.Conv3d(2, 5, 1, bias=True).state_dict()
    assert {key: tuple(v.shape) for key, v in plain.items()} == {"kernel": (2, 5), "bias": (5,)}


def test_what_cannot_be_computed_is_refused(ts, tensor):
    with pytest.raises(SpcliError, match="none with kernel_size"):
        ts.nn.Conv3d(1, 1, 2, 2, transposed=True)(tensor(along_x([0]), stride=2))
    with pytest.raises(SpcliError, match="a row for each row of feats"):
        ts.nn.Conv3d(1, 1)(tensor(along_x([0, 1]), [[1]]))
    with pytest.raises(SpcliError, match="channels"):
        ts.nn.Conv3d(2, 1)(tensor(along_x([0])))
    with pytest.raises(SpcliError, match="ToBEVReduction is not supported"):
        ts.nn.ToBEVReduction()


def test_1_4_refuses_coordinates_between_its_strides(ts14, tensor):
    with pytest.raises(SpcliError, match="not multiples"):
        ts14.nn.Conv3d(1, 1)(tensor(along_x([3]), stride=2))


@torch.no_grad()
def test_repeated_inference_packs_the_weights_once(ts, tensor, monkeypatch):
    packed, pack = [], packing.Packer
    monkeypatch.setattr(packing, "Packer", lambda *given: packed.append(given) or pack(*given))
    layer = ts.nn.Conv3d(1, 2, 3)
    for _ in range(3):
        layer(tensor([[0, 1, 2, 3], [0, 1, 2, 4]]))
    assert len(packed) == 1
