"""The reports of docs/five-failures.md, as their authors wrote them: for spconv on a GPU."""

import sys

import spconv.pytorch as spconv
import torch
from torch import nn


def scattered(count, batch=0, size=16):
    cells = torch.stack(torch.unravel_index(torch.randperm(size**3)[:count], [size] * 3), dim=1)
    indices = nn.functional.pad(cells, (1, 0), value=batch).int()
    return spconv.SparseConvTensor(
        torch.randn(count, 4).cuda(), indices.cuda(), [size] * 3, batch + 1
    )


def full_grid():
    sparse, dense = spconv.SubMConv2d(8, 16, 3, padding=1), nn.Conv2d(8, 16, 3, padding=1).double()
    dense.load_state_dict({"weight": sparse.weight.permute(0, 3, 1, 2), "bias": sparse.bias})
    sparse, dense = sparse.cuda(), dense.cuda()
    image = torch.randn(3, 8, 24, 20, device="cuda", requires_grad=True)
    upstream = torch.randn(3, 16, 24, 20).cuda()
    found = sparse(spconv.SparseConvTensor.from_dense(image.permute(0, 2, 3, 1))).dense()
    expected = dense(image.double())
    ours = torch.autograd.grad(found, [image, sparse.weight, sparse.bias], upstream)
    theirs = torch.autograd.grad(expected, [image, dense.weight, dense.bias], upstream)
    ours = found, ours[0], ours[1].permute(0, 3, 1, 2), ours[2]
    for a, b in zip(ours, (expected, *theirs), strict=True):
        assert (a - b).abs().max() < 2e-6 * b.abs().max()


def batch_leak():
    layers = spconv.SubMConv3d(4, 8, 3), nn.ReLU(), spconv.SparseConv3d(8, 8, 2, 2)
    alone, other = scattered(500), scattered(700, batch=1)
    features, indices = (torch.cat([getattr(x, key) for x in (other, alone)]) for key in KEYS)
    batch = spconv.SparseConvTensor(features, indices, alone.spatial_shape, 2)
    for pool in (spconv.SparseGlobalAvgPool(), spconv.SparseGlobalMaxPool()):
        network = spconv.SparseSequential(*layers, pool).cuda()
        assert torch.equal(network(alone)[0], network(batch)[0])
        assert not torch.equal(network(alone)[0], network(batch)[1])


def second_output():
    down, after = (spconv.SparseConv3d(4, 4, 3, 2, 1).cuda() for _ in range(2))
    line = torch.tensor([[0, x, 2, 2] for x in range(45, 60)]).int().cuda()
    tensor = spconv.SparseConvTensor(torch.randn(15, 4).cuda(), line, [64, 8, 8], 1)
    plain = after(down(tensor))
    middle = down(tensor)
    last = after(middle)
    assert middle.indices.tolist() == [[0, x, 1, 1] for x in range(22, 31)]
    assert all(torch.equal(getattr(last, key), getattr(plain, key)) for key in KEYS)


def strided_shortcut():
    tensor = scattered(100)
    main, shortcut = (
        spconv.SparseConv3d(4, 8, 3, 2, 1).cuda()(tensor),
        spconv.SparseConv3d(4, 8, 1, 2).cuda()(tensor),
    )
    assert len(main.indices) > len(shortcut.indices) > 0
    for total in (main + shortcut, spconv.AddTable()([shortcut, main])):
        assert torch.equal(total.dense(), main.dense() + shortcut.dense())


def second_call():
    tensor, layer = scattered(100), spconv.SparseConv3d(4, 8, 2, 2, indice_key="down").cuda()
    before = tensor.dense()
    first, second = layer(tensor), layer(tensor)
    assert len(second.indices) == len(second.features) < 100
    assert all(torch.equal(getattr(first, key), getattr(second, key)) for key in KEYS)
    assert torch.equal(tensor.dense(), before)


KEYS = "features", "indices"

if __name__ == "__main__":
    torch.manual_seed(0)
    for name in sys.argv[1:]:
        globals()[name]()
        print(name)
