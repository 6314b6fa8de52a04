"""capture with MinkowskiEngine, where it is installed, and with a stand-in for TorchSparse."""

import itertools
import sys
import types

import numpy as np
import pytest
import torch
from support.capturing import DIFF, assert_draft_runs, drafted_ops
from support.networks import scattered
from torch import nn

import spcli


@pytest.mark.filterwarnings("ignore::UserWarning:MinkowskiEngine")
def test_minkowski_engine(cli):
    me = pytest.importorskip("MinkowskiEngine")

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = me.MinkowskiConvolution(3, 4, [3, 1, 5], dilation=[1, 1, 2], dimension=3)
            self.norm, self.relu = me.MinkowskiBatchNorm(4), me.MinkowskiReLU(inplace=True)
            self.down = me.MinkowskiConvolution(4, 5, [2, 3, 2], 2, bias=True, dimension=3)
            self.even = me.MinkowskiConvolution(5, 5, [4, 2, 3], dimension=3)
            self.up = me.MinkowskiConvolutionTranspose(5, 6, [2, 3, 2], 2, dimension=3)
            self.point = me.MinkowskiConvolution(10, 7, 1, dimension=3)
            self.pool = me.MinkowskiMaxPooling(2, 2, dimension=3)
            self.head = me.MinkowskiLinear(7, 2)

        def forward(self, x):
            skip = self.relu(self.norm(self.stem(x)))
            down = self.down(skip)
            inner = self.even(down)
            inner += down
            return self.head(self.pool(self.point(me.cat(self.up(inner), skip))))

    model, tensor = Network().eval(), scattered(0, 300, (13, 9, 7), 3, batch=2, low=-4)
    with torch.no_grad(), spcli.capture(model, "dump.npz"):
        model(me.SparseTensor(torch.tensor(tensor.features), torch.tensor(tensor.coords)))
    report = cli(*DIFF).json
    assert (report["verdict"], len(report["tensors"])) == ("rounding", 12)


def torchsparse_stand_in(version):
    """The conventions of TorchSparse's tensors and of its 2x2x2 strided convolution."""
    old = version < "2.1"

    class SparseTensor:
        __module__ = "torchsparse.tensor"

        def __init__(self, features, sites, stride):
            self.F, self.sites, self.s = features, sites, (stride,) * 3
            self.C = (sites * torch.tensor([1, *self.s])).roll(-1, 1) if old else sites

    class Conv3d(nn.Module):
        __module__ = "torchsparse.nn"
        kernel_size, stride, padding, transposed, bias = (2, 2, 2), (2, 2, 2), 0, False, None

        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.randn(8, 3, 3))

        def forward(self, x):
            sites, rows = (x.sites // torch.tensor([1, 2, 2, 2])).unique(dim=0, return_inverse=True)
            sums = torch.zeros(len(sites), 3)
            for weight, tap in zip(self.kernel, itertools.product((0, 1), repeat=3), strict=True):
                chosen = (x.sites[:, 1:] % 2 == torch.tensor(tap)).all(1)
                sums.index_add_(0, rows[chosen], x.F[chosen] @ weight)
            return SparseTensor(sums, sites, 2 * x.s[0])

    return types.SimpleNamespace(__version__=version, SparseTensor=SparseTensor, Conv3d=Conv3d)


@pytest.mark.parametrize("version", ["1.4.0", "2.1.0"])
def test_torchsparses_conventions(cli, monkeypatch, version):
    library, tensor = torchsparse_stand_in(version), scattered(0, 300, (13, 9, 7), 3, batch=2)
    monkeypatch.setitem(sys.modules, "torchsparse", library)
    model = nn.Sequential(library.Conv3d(), library.Conv3d())
    with torch.no_grad(), spcli.capture(model, "dump.npz"):
        model(library.SparseTensor(torch.tensor(tensor.features), torch.tensor(tensor.coords), 1))
    np.testing.assert_array_equal(np.load("dump.npz")["input/coords"], tensor.coords)
    assert cli(*DIFF).json["verdict"] == "rounding"


def generative_layer(library, size, gathers):
    """It makes the sites 2 * input + offset. TorchSparse 2.1 fills them by gathering."""
    offsets = torch.tensor(list(itertools.product(range(size), repeat=3))) - (size - 1) // 2
    offsets = nn.functional.pad(offsets.flip(1) if size % 2 else offsets, (1, 0))

    class Generative(library.Conv3d):
        kernel_size, transposed, generative = (size,) * 3, True, True

        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.randn(size**3, 3, 4))

        def forward(self, x):
            fine = x.sites * torch.tensor([1, 2, 2, 2])
            sites = (fine[:, None] + offsets).flatten(0, 1).unique(dim=0)
            sums = torch.zeros(len(sites), 4)
            for weight, offset in zip(self.kernel, offsets, strict=True):
                reached = fine - offset if gathers else fine + offset
                sums += (sites[:, None] == reached).all(2).float() @ x.F @ weight
            return library.SparseTensor(sums, sites, 1)

    return Generative()


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("gathers", [True, False])
def test_torchsparses_generative_layer(monkeypatch, size, gathers):
    library, tensor = torchsparse_stand_in("2.1.0"), scattered(0, 40, (9, 7, 5), 3, batch=2)
    monkeypatch.setitem(sys.modules, "torchsparse", library)
    model = nn.Sequential(library.Conv3d(), generative_layer(library, size, gathers))
    with torch.no_grad(), spcli.capture(model, "dump.npz"):
        model(library.SparseTensor(torch.tensor(tensor.features), torch.tensor(tensor.coords), 1))
    assert drafted_ops()[-1] == ("subm_conv" if gathers else "conv_transpose")
    assert_draft_runs(model)
