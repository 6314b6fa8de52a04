"""The widths, strides and names of weights are those in TorchSparse's source."""

import pickle

import torch


def cloud(tensor):
    torch.manual_seed(0)
    coords = (torch.rand(1, 70, 70, 70) < 0.002).nonzero()
    return tensor(coords, torch.randn(len(coords), 3))


def test_the_resnet(ts, tensor):
    model = ts.backbones.SparseResNet21D(in_channels=3, width_multiplier=0.25).eval()
    results = pickle.loads(pickle.dumps(model))(cloud(tensor))
    assert [each.F.shape[1] for each in results] == [4, 8, 16, 32, 32]
    assert [each.s for each in results] == [(n, n, n) for n in (1, 2, 4, 8)] + [(8, 16, 8)]
    assert model.state_dict()["4.0.0.kernel"].shape == (3, 32, 32)
    assert model.state_dict()["1.2.main.3.kernel"].shape == (27, 8, 8)


def test_the_unet(ts, tensor):
    model, x = ts.backbones.SparseResUNet42(in_channels=3, width_multiplier=0.25), cloud(tensor)
    results = model.eval()(x)
    assert [each.F.shape[1] for each in results] == [8, 8, 16, 32, 64, 64, 32, 24, 24]
    assert [each.s[0] for each in results] == [1, 2, 4, 8, 16, 8, 4, 2, 1]
    assert torch.equal(results[-1].C, x.C)
    assert model.state_dict()["stem.3.kernel"].shape == (27, 8, 8)
    assert model.state_dict()["decoders.1.fuse.0.shortcut.0.kernel"].shape == (48, 32)
