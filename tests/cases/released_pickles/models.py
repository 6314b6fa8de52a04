"""The models in this folder, which release a68ff32 saved by `python models.py API...`."""

import sys
from pathlib import Path

import torch

import spcli.compat
from spcli import nn

CONFIG = """
voxelize: {size: 1, range: [0, 0, 0, 6, 6, 6], features: [x, y]}
layers:
  - {name: stem.conv, op: subm_conv, out: 2, kernel: 3}
  - {name: stem.norm, op: batch_norm}
  - {op: relu}
  - {op: rescale, factor: 2}
  - {name: last, op: linear, out: 2}
"""


def build(api):
    if api == "modules":
        down = nn.Conv(2, 2, 2, 2, bias=True)
        return torch.nn.Sequential(
            *(nn.SubmConv(2, 2, 1), nn.BatchNorm(2), nn.LeakyReLU(0.2), down, nn.MaxPool(1)),
            *(nn.Rescale(2), nn.Densify(), nn.Rearrange(), nn.SumChannels(1), nn.LayerNorm(2)),
        )
    if api == "network":
        Path("net.yaml").write_text(CONFIG)
        return nn.Network("net.yaml")
    if api == "spconv":
        import spconv
        import spconv.pytorch as sp

        branches = sp.ConcatTable().add(sp.SubMConv3d(2, 2, 3)).add(spconv.SubMConv3d(2, 2, 1))
        down = sp.conv.SparseConvolution(3, 2, 2, 2, 2, indice_key="a")
        rest = sp.SparseReLU(), sp.SparseInverseConv3d(2, 2, 2, "a"), spconv.SparseMaxPool3d(2)
        return sp.SparseSequential(branches, sp.AddTable(), down, torch.nn.BatchNorm1d(2), *rest)
    from torchsparse import nn as spnn
    from torchsparse.backbones.modules import SparseConvBlock, SparseResBlock

    layers = SparseConvBlock(2, 2, 2, 2), SparseResBlock(2, 2, 1), spnn.GroupNorm(1, 2)
    return torch.nn.Sequential(*layers)


def run(api, model):
    coords = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2], [0, 2, 3, 3], [0, 5, 5, 5]]).int()
    features = torch.arange(8.0).reshape(4, 2).sin()
    if api == "spconv":
        import spconv.pytorch as sp

        return model(sp.SparseConvTensor(features, coords, [6, 6, 6], 1)).features
    if api == "torchsparse":
        import torchsparse

        return model(torchsparse.SparseTensor(features, coords)).feats
    result = model(nn.SparseTensor(coords, features, [6, 6, 6]))
    return (result["last"] if api == "network" else result).features


if __name__ == "__main__":
    spcli.compat.install()
    torch.manual_seed(3)
    for api in sys.argv[1:]:
        model = build(api).eval()
        torch.save((model, run(api, model).detach()), f"{api}.pt")
