"""The point-voxel functions, against Python's integers and torch's grid_sample."""

import torch
from torch.nn.functional import grid_sample


def fnv(row):
    value = 14695981039346656037
    for number in row:
        value = (value ^ number % 2**32) * 1099511628211 % 2**64
    return value


def test_hashes_are_torchsparses_own(ts):
    sphash, row = ts.nn.functional.sphash, [7, -3, 2**20, 1]
    coords, offsets = torch.tensor([row]).int(), torch.tensor([[1, 2, 3]]).int()
    if ts.__version__ < "2.1":
        expected = [fnv(r) >> 60 ^ fnv(r) % 2**60 for r in (row, [8, -1, 2**20 + 3, 1])]
    else:
        expected = [fnv(r) for r in (row, [7, -2, 2**20 + 2, 4])]
    assert [sphash(coords).item() % 2**64, sphash(coords, offsets).item() % 2**64] == expected


def test_kernel_offsets_run_along_x_if_odd_and_along_z_if_even(ts):
    offsets = ts.nn.utils.get_kernel_offsets
    assert offsets((3, 1, 3), 2)[:4].tolist() == [[-2, 0, -2], [0, 0, -2], [2, 0, -2], [-2, 0, 0]]
    assert offsets((2, 1, 4))[3:5].tolist() == [[0, 0, 2], [1, 0, -1]]


def test_points_are_averaged_into_their_voxels(ts):
    functional = ts.nn.functional
    voxels = functional.sphashquery(torch.tensor([9, 4, 5, 9]), torch.tensor([4, 9, 7, 9]))
    counts = functional.spcount(voxels.int(), 4)
    assert (voxels.tolist(), counts.tolist()) == ([1, 0, -1, 1], [1, 2, 0, 0])
    feats = torch.tensor([[1.0], [2], [4], [8]], requires_grad=True)
    means = functional.spvoxelize(feats, voxels, counts)
    assert means.flatten().tolist() == [2, 4.5, 0, 0]
    means.backward(torch.tensor([[10.0], [2], [3], [4]]))
    assert feats.grad.flatten().tolist() == [1, 10, 0, 1]


def interpolated(grid, points):
    places = (2 * points / (torch.tensor(grid.shape[1:]) - 1) - 1).flip(1)
    return grid_sample(grid[None], places[None, None, None], align_corners=True)[0, :, 0, 0].T


def test_voxels_are_interpolated_at_points(ts):
    torch.manual_seed(0)
    functional, is_old = ts.nn.functional, ts.__version__ < "2.1"
    present = torch.rand(4, 5, 6) < 0.7
    grid = torch.randn(2, 4, 5, 6, requires_grad=True)
    points = torch.rand(50, 3) * torch.tensor([3, 4, 5])
    # In 1.4 at a stride of 2, and in 2.1 with the hash table, as SPVCNN does in each.
    sites, corners = (torch.nn.functional.pad(c.int(), (0, 1)) for c in (present.nonzero(), points))
    if is_old:
        hashes = functional.sphash(2 * corners, ts.nn.utils.get_kernel_offsets(2, 2))
        found = functional.sphashquery(hashes, functional.sphash(2 * sites))
        found, weights = found.T, functional.calc_ti_weights(2 * points, found, scale=2).T
    else:
        table = ts.backend.GPUHashTable(torch.zeros(240).long(), torch.zeros(240).int())
        table.insert_coords(sites)
        found = table.lookup_coords(corners, torch.tensor([2] * 3), torch.tensor([1] * 3), 8) - 1
        assert found.shape == (128, 8)
        found, weights = found[:50], functional.calc_ti_weights(points, found[:50])
    ours = functional.spdevoxelize(grid[:, present].T, found, weights)
    expected = interpolated(grid * present, points) / interpolated(present[None].float(), points)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(y.square().sum(), grid) for y in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
