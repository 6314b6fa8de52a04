"""Whole networks in the real spconv."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.capturing import DIFF, assert_traced, captured, norm
from support.diffing import first_of
from torch import nn

import spcli

spconv = pytest.importorskip("spconv.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple|Sparse invariant")  # spconv's.


class Residual(spconv.SparseModule):
    def __init__(self, before, after):
        super().__init__()
        self.conv1, self.bn1 = spconv.SubMConv3d(before, after, (3, 1, 3), bias=False), norm(after)
        self.conv2 = spconv.SubMConv3d(after, after, 3, dilation=(1, 2, 1), bias=False)
        self.shortcut = spconv.SubMConv3d(before, after, 1, bias=True)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.conv1(x)
        out = self.conv2(out.replace_feature(self.relu(self.bn1(out.features))))
        features = out.features
        features += self.shortcut(x).features
        return out.replace_feature(self.relu(features))


def residual_network():
    down = spconv.SparseConv3d(6, 7, (3, 2, 3), (2, 2, 1), (1, 0, 1), bias=False)
    pool = spconv.SparseMaxPool3d(2, 2)
    grow = spconv.SparseConvTranspose3d(5, 2, (2, 3, 2), 2, bias=False)
    return spconv.SparseSequential(Residual(3, 6), down, nn.Sigmoid(), pool, Residual(7, 5), grow)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = spconv.SparseSequential(spconv.SubMConv3d(3, 4, 3, bias=False), norm(4))
        self.down = spconv.SparseConv3d(4, 8, (2, 3, 3), 2, 1, bias=False, indice_key="down")
        self.inner = Residual(8, 6)
        self.up = spconv.SparseInverseConv3d(6, 5, (2, 3, 3), "down", bias=False)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(9, 2))
        self.between = nn.functional.leaky_relu

    def forward(self, x):
        skip = self.stem(x)
        down = self.down(skip)
        up = self.up(self.inner(down.replace_feature(self.between(down.features))))
        return self.head(torch.cat([up.features, skip.features], dim=1)).softmax(1)


@pytest.mark.parametrize(
    "axes", ["zyx", *(pytest.param(a, marks=pytest.mark.slow) for a in ("xyz", "yzx"))]
)
@pytest.mark.parametrize(
    ("make", "altered"), [(residual_network, "4.conv2"), (UNet, "inner.conv2")]
)
def test_capture_agrees_and_then_finds_an_altered_layer(cli, make, altered, axes):
    model = make().eval()
    result = captured(model, axes=axes)
    diff = ("diff", "dump.yaml", "dump.npz", "--json", "--against")
    assert cli(*diff, "dump.npz").json["verdict"] == "rounding"
    (ours,) = (
        spcli.Model.load("dump.yaml").run(spcli.read_results("dump.npz").tensors["input"]).values()
    )
    theirs = getattr(result, "features", result).numpy()
    np.testing.assert_allclose(np.sort(ours.features, 0), np.sort(theirs, 0), rtol=0, atol=1e-5)
    assert ours.shape is not None
    assert not any(module._forward_hooks for module in model.modules())

    weight = model.get_submodule(altered).weight
    weight.data = weight.data.flip(1, 2, 3)
    captured(model, "altered.npz", axes=axes)
    assert first_of(cli(*diff, "altered.npz", code=1).json) == (
        altered,
        "mismatch",
        {"kernel_flip"},
    )


def test_capture_marks_what_it_cannot_trace(cli):
    model = UNet().eval()
    model.between = lambda features: torch.tanh(features) * 2
    with pytest.warns(spcli.SpcliWarning, match="tanh in the model, mul in the model"):
        captured(model)
    assert "# NOT TRACED: tanh" in Path("dump.yaml").read_text()
    report = cli("diff", "dump.yaml", "dump.npz", "--against", "dump.npz", "--json", code=1).json
    assert [t["name"] for t in report["tensors"] if t["verdict"] == "mismatch"] == ["untraced"]
    cli.refuses("run", "dump.yaml", "dump.npz", "-o", "out.npz", says=["NOT TRACED", "tanh in"])
    torch.save(model.state_dict(), "model.pth")
    assert cli(*DIFF, "-w", "model.pth", code=1).json["tensors"] == report["tensors"]
    with pytest.warns(spcli.SpcliWarning, match=r"model\.eval\(\)"):
        captured(UNet())


def test_a_capture_that_saw_nothing_writes_nothing():
    with (
        pytest.raises(spcli.SpcliError, match="no sparse layer ran"),
        spcli.capture(UNet(), "a.npz"),
    ):
        pass
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("axes", ["xyz", "zyx"])
def test_the_models_state_dict_loads_for_its_draft(axes):
    model = UNet().eval()
    model.inner.conv2 = model.inner.shortcut = spconv.SubMConv3d(6, 6, 3, bias=False)
    model.inner.forward = lambda x: model.inner.conv2(model.inner.conv2(model.inner.conv1(x)))
    assert_traced(model, "inverse_conv", axes=axes)


class Merged(nn.Module):
    """Three scales, stacked on one grid and summed over their first axis."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (spconv.SparseConv3d(3, 3, 3, 2, 1, bias=False) for _ in range(2))
        self.flat = spconv.SparseConv2d(3, 4, (3, 2), 1, 1, bias=False)

    def forward(self, x):
        half = self.a(x)
        quarter = self.b(half)
        half.indices[:, 1:] *= 2
        quarter.indices[:, 1:] *= 4
        stack = x.replace_feature(torch.cat([t.features for t in (x, half, quarter)]))
        stack.indices = torch.cat([t.indices for t in (x, half, quarter)])
        columns, rows = stack.indices[:, [0, 2, 3]].unique(dim=0, return_inverse=True)
        sums = stack.features.new_zeros(len(columns), 3).index_add_(0, rows, stack.features)
        flat = spconv.SparseConvTensor(sums, columns, x.spatial_shape[1:], x.batch_size)
        return {"stack": stack, "result": self.flat(flat)}


@pytest.mark.parametrize("axes", ["zyx", pytest.param("xyz", marks=pytest.mark.slow)])
def test_scales_that_merge_into_a_view_from_above(axes):
    assert_traced(Merged().eval(), "rescale", "add", "bev", axes=axes)


class Detector(nn.Module):
    def __init__(self, between=None):
        super().__init__()
        self.backbone = spconv.SparseConv3d(3, 2, 3, (4, 1, 1), (0, 0, 1), bias=False)
        self.block = nn.Sequential(
            nn.ZeroPad2d((1, 1, 2, 2)),
            nn.Conv2d(6, 5, 3, 2),
            norm(5, nn.BatchNorm2d),
            nn.ReLU(True),
        )
        self.up = between or nn.ConvTranspose2d(5, 5, (2, 3), 2, output_padding=(1, 0))
        self.squeeze = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(5, 5, 1), nn.Sigmoid())
        self.pool = nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(2))
        self.head = nn.Conv2d(10, 4, (1, 3), padding="same")

    def forward(self, x):
        x = self.up(self.block(self.backbone(x).dense().flatten(1, 2)))
        return self.head(self.pool(torch.cat([x, x * self.squeeze(x)], 1)))


@pytest.mark.parametrize("axes", ["zyx", pytest.param("xyz", marks=pytest.mark.slow)])
def test_a_network_that_goes_on_into_dense_layers(axes):
    ops = "bev", "densify", "conv_transpose", "global_pool", "multiply", "max_pool", "avg_pool"
    image = assert_traced(Detector().eval(), *ops, axes=axes)
    head = spcli.read_results("dump.npz").tensors["head"]
    cells = image.permute(0, 3, 2, 1) if axes == "zyx" else image.permute(0, 2, 3, 1)
    np.testing.assert_array_equal(head.features, cells.reshape(-1, 4))


def test_dense_layers_are_judged_after_an_untraced_one(cli):
    with pytest.warns(spcli.SpcliWarning, match="interpolate in up"):
        captured(Detector(nn.Upsample(scale_factor=2)).eval(), axes="zyx")
    verdicts = {t["name"]: t["verdict"] for t in cli(*DIFF, code=1).json["tensors"]}
    assert [name for name in verdicts if verdicts[name] == "mismatch"] == ["untraced"]
    assert verdicts["head"] in ("rounding", "identical")
