"""The TorchSparse cases of docs/five-failures.md, as their reporters would write them."""

import pytest
import torch


def test_a_full_grid_equals_a_dense_layer(ts):
    from torchsparse import SparseTensor, nn
    from torchsparse.utils.collate import sparse_collate

    images = torch.randn(2, 3, 6, 5, requires_grad=True)
    cells = torch.ones(6, 5, 1).nonzero().int()
    x = sparse_collate([SparseTensor(image.flatten(1).T, cells) for image in images])
    sparse, dense = nn.Conv3d(3, 4, (3, 3, 1)), torch.nn.Conv2d(3, 4, 3, padding=1, bias=False)
    sparse.kernel.data = dense.weight.data.permute(3, 2, 1, 0).reshape(9, 3, 4)
    ours, expected = sparse(x).F, dense(images).movedim(1, 3).reshape(-1, 4)
    torch.testing.assert_close(ours, expected)
    gradients = (torch.autograd.grad(y.square().sum(), images) for y in (ours, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("pool", ["GlobalAvgPool", "GlobalMaxPool"])
def test_a_sample_pools_alike_alone_and_in_a_batch(ts, pool):
    from torchsparse import SparseTensor, nn
    from torchsparse.utils.collate import sparse_collate

    torch.manual_seed(1)
    model = torch.nn.Sequential(nn.Conv3d(4, 32, 3, 1), nn.ReLU(), getattr(nn, pool)())
    cells = [(torch.rand(6, 6, 6) < 0.4).nonzero().int() for _ in range(3)]
    samples = [SparseTensor(torch.randn(len(coords), 4), coords) for coords in cells]
    alone = torch.cat([model(sparse_collate([sample])) for sample in samples])
    assert torch.equal(model(sparse_collate(samples)), alone)


def test_looking_at_a_layer_changes_nothing(ts, tensor):
    model = torch.nn.Sequential(ts.nn.Conv3d(1, 2, 2, 2), ts.nn.Conv3d(2, 2, 2, 2))
    line = [[0, x, 3, 3] for x in range(44, 60)]
    plain, seen = model(tensor(line)), []
    model[0].register_forward_hook(lambda *call: seen.extend([call[2], call[2].C.clone()]))
    assert torch.equal(model(tensor(line)).F, plain.F)
    assert len(seen[1]) == 8
    assert torch.equal(seen[0].C, seen[1])


def test_a_strided_branch_adds_to_its_shortcut(ts, tensor):
    from torchsparse.backbones.modules import SparseResBlock

    torch.manual_seed(2)
    sites = (torch.rand(1, 10, 10, 10) < 0.1).nonzero()
    block, x = SparseResBlock(3, 4, kernel_size=3, stride=2).eval(), tensor(sites, sites[:, 1:])
    main, shortcut = block.main(x), block.shortcut(x)
    assert len(main.F) > len(shortcut.F) > 0
    expected = {}
    for branch in (main, shortcut):
        for site, row in zip(map(tuple, branch.C.tolist()), branch.F, strict=True):
            expected[site] = expected.get(site, 0) + row
    y = block(x)
    assert len(y.C) == len(expected)
    rows = [expected[tuple(site)] for site in y.C.tolist()]
    torch.testing.assert_close(y.F, torch.stack(rows).relu())


def test_a_second_call_repeats_the_first(ts, tensor):
    x = tensor(torch.ones(1, 4, 4, 4).nonzero())
    net, downsample = ts.nn.Conv3d(1, 2, 2, stride=2), ts.nn.Conv3d(1, 3, 2, stride=2)
    first, other, second = net(x), downsample(x), net(x)
    assert len(first.C) == len(other.C) == len(other.F) == 8
    assert torch.equal(first.C, second.C)
    assert torch.equal(first.F, second.F)
