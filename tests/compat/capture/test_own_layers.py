"""capture on spcli.nn and on spcli's own spconv, and the way on from the draft."""

from pathlib import Path

import pytest
import torch
import yaml
from support.capturing import assert_draft_runs, drafted_ops, norm
from support.networks import scattered
from support.spconv_pair import ours as spconv
from support.spconv_pair import shuffled

import spcli
from spcli import nn
from spcli.compat.spconv import modules
from spcli.nn import functional

pytestmark = pytest.mark.filterwarnings("error::spcli.SpcliWarning")

LISTED = [(0, 0, 0), (1, 0, 0), (0, -2, 1)]


def draft(model, *inputs, **options):
    with torch.no_grad(), spcli.capture(model, "dump.npz", **options):
        model(*inputs)
    return drafted_ops()


def assert_drafts(model, *inputs, **options):
    """Returns the types of the draft's layers."""
    ops = draft(model.eval(), *inputs, **options)
    assert_draft_runs(model)
    return " ".join(ops)


def own_tensor(shape=(13, 9, 7), channels=3):
    return nn.SparseTensor.batch([scattered(0, 300, shape, channels, batch=2, bounded=True)])


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(nn.SubmConv(3, 4, (3, 1, 5)), norm(4, nn.BatchNorm))
        self.down = nn.Conv(4, 6, (3, 2, 3), 2, (1, 0, 1), groups=2, bias=True)
        self.other = nn.Conv(4, 6, (3, 2, 3), 2, (1, 0, 1), dilation=(1, 1, 1), sites="floor")
        self.listed, self.up = nn.SubmConv(6, 6, LISTED, groups=6), nn.InverseConv(6, 5, self.down)
        self.pool, self.head = nn.GlobalPool("max"), torch.nn.Linear(9, 2)

    def forward(self, x):
        skip = functional.leaky_relu(self.stem(x), slope=0.2)
        down = self.down(skip)
        down = functional.multiply(down + self.listed(down), self.pool(self.other(skip)))
        joined = functional.concat(self.up(down, skip), skip)
        return joined.with_features(self.head(joined.features).sigmoid())


@pytest.mark.parametrize("axes", ["xyz", "zxy"])
def test_modules_functions_and_torch_calls_between_them(axes):
    assert assert_drafts(UNet(), own_tensor(), axes=axes) == (
        "subm_conv batch_norm leaky_relu conv subm_conv add conv global_pool multiply "
        "inverse_conv concat linear sigmoid"
    )


def test_a_model_that_makes_its_tensor_and_ends_in_grouped_dense_layers():
    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(nn.SubmConv(3, 2, 3), nn.Rescale((1, 2, 1)), nn.Bev())
            dense = torch.nn.Conv2d(12, 6, 3, groups=3), torch.nn.ConvTranspose2d(6, 4, 2, groups=2)
            self.neck = torch.nn.Sequential(*dense)

        def forward(self, x):
            return self.neck(self.body(nn.SparseTensor(x[0], x[1], x[2])).dense())

    x = shuffled(spconv)
    found = assert_drafts(Detector(), (x.indices, x.features, x.spatial_shape))
    assert found == "subm_conv rescale bev densify conv conv_transpose"


@pytest.mark.parametrize("axes", ["xyz", "tzxy"])
def test_four_axes(axes):
    layers = (
        nn.Conv(3, 4, (2, 3, 1, 2), (2, 2, 1, 1)),
        nn.SubmConv(4, 2, [(0, 0, 0, 1), (1, 0, 0, 0)]),
    )
    model = torch.nn.Sequential(*layers)
    assert assert_drafts(model, own_tensor((7, 6, 5, 4)), axes=axes) == "conv subm_conv"


def test_a_network_from_a_config():
    layers = "[{name: a.b, op: subm_conv, out: 4, kernel: 3}, {name: a.c, op: relu}]"
    Path("net.yaml").write_text(f"input: {{channels: 3, axes: 3}}\nlayers: {layers}")
    assert assert_drafts(nn.Network("net.yaml"), own_tensor()) == "subm_conv relu"
    assert [e["name"] for e in yaml.safe_load(Path("dump.yaml").read_text())["layers"]] == [
        "a.b",
        "a.c",
    ]


def test_a_norm_that_is_training_is_not_traced():
    with pytest.warns(spcli.SpcliWarning, match=r"model\.eval\(\)"):
        assert draft(UNet(), own_tensor())[:3] == ["subm_conv", "untraced", "leaky_relu"]


@pytest.mark.parametrize("axes", ["xyz", "zyx"])
def test_spclis_spconv(axes):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            stem = spconv.SubMConv3d(3, 4, (3, 1, 3)), norm(4), torch.nn.ReLU()
            relu = modules()["cumm.tensorview.gemm"].Activation.ReLU
            self.stem = spconv.SparseSequential(
                *stem,
                spconv.pool.SparseAvgPool(3, (3, 1, 5), subm=True),
                spconv.SubMConv3d(4, 4, 1),
                spconv.SubMConv3d(4, 4, 1, groups=2),
                spconv.conv.SparseConvolution(3, 4, 4, LISTED, subm=True, act_type=relu),
            )
            self.down = spconv.SparseConv3d(4, 6, (2, 3, 2), 2, groups=2, indice_key="down")
            self.grow = spconv.SparseConv3d(4, 4, 3, 1, 1)
            self.up = spconv.SparseInverseConv3d(6, 4, (2, 3, 2), "down")
            self.pool = spconv.SparseGlobalAvgPool()

        def forward(self, x):
            x = self.stem(x)
            return self.pool(spconv.functional.sparse_add(self.up(self.down(x)), self.grow(x)))

    assert assert_drafts(Network(), shuffled(spconv), axes=axes) == (
        "subm_conv batch_norm relu avg_pool subm_conv subm_conv subm_conv relu conv inverse_conv "
        "conv add global_pool"
    )


def test_spclis_spconv_1_and_its_four_axes():
    old = modules()["spconv"]
    model = old.SparseSequential(old.SubMConv3d(3, 4, 1), old.SparseConv3d(4, 4, (3, 2, 1), 2))
    assert assert_drafts(model, shuffled(spconv)) == "subm_conv conv"
    model = spconv.SparseSequential(spconv.SparseConv4d(3, 4, (3, 2, 1, 2), 2))
    assert assert_drafts(model, shuffled(spconv, shape=[7, 6, 5, 4])) == "conv"
