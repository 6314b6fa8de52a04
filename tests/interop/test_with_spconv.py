"""Against the real spconv, on one thread: on more, its CPU build returns a few wrong rows."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.diffing import DIFF, first_of, save_input
from support.networks import load, random_network, scattered, weights_of, write_config
from torch import nn

import spcli

spconv = pytest.importorskip("spconv.pytorch")

AGAINST = ("--against", "spconv:cpu", "--threads", 1, "--json")


@pytest.fixture(autouse=True)
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("preset", ["second", "centerpoint", "voxelnext", "spunet", "smarttree"])
def test_every_spconv_preset_agrees(cli, preset):
    given = ("sample:street", "--crop", "4,-6,-3,9,-1,1", "--set", "params.width=0.5")
    assert cli("diff", preset, *given, *AGAINST).json["verdict"] == "rounding"


@pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")
@pytest.mark.parametrize("seed", range(300, 340))
def test_random_networks_agree(cli, seed):
    layers, tensor = random_network(seed)
    for layer in layers:  # Its pools differ from ours, as the next test shows.
        if layer["op"] in ("max_pool", "avg_pool"):
            layer |= {
                "op": "conv",
                "out": load(layers).run(tensor, ["all"])[layer["name"]].channels,
            }
    model = load(layers)
    found = model.run(tensor, ["all"])
    weights_of(model)
    save_input(tensor)
    cli(*DIFF, *AGAINST, code=0 if any(len(found[layer["name"]]) for layer in layers) else 2)


def test_spconvs_max_pool_of_negatives_is_found(cli):
    np.savez("in.npz", coords=[[0, 0, 0, 0], [0, 1, 0, 0]], features=[[-3], [-1]])
    write_config([{"name": "pool", "op": "max_pool", "kernel": 2, "stride": 2}])
    (tensor,) = cli(*DIFF[:3], *AGAINST, code=1).json["tensors"]
    assert (tensor["worst_sites"][0]["a"], tensor["worst_sites"][0]["b"]) == (-1, 0)


def norm(channels):
    module = nn.BatchNorm1d(channels, eps=1e-3)
    for values in (module.running_mean, module.running_var, module.weight.data, module.bias.data):
        values.uniform_(0.2, 1)
    return module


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


def captured(model, path="dump.npz", **options):
    tensor = scattered(0, 300, (13, 9, 7), 3, batch=2, bounded=True)
    rows = np.random.default_rng(0).permutation(len(tensor))
    features, indices = torch.tensor(tensor.features[rows]), torch.tensor(tensor.coords[rows])
    with torch.no_grad(), spcli.capture(model, path, **options):
        return model(spconv.SparseConvTensor(features, indices, [13, 9, 7], 2))


@pytest.mark.parametrize("axes", ["xyz", "zyx", "yzx"])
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
    with pytest.warns(spcli.SpcliWarning, match=r"model\.eval\(\)"):
        captured(UNet())


def test_a_capture_that_saw_nothing_writes_nothing():
    with (
        pytest.raises(spcli.SpcliError, match="no sparse layer ran"),
        spcli.capture(UNet(), "a.npz"),
    ):
        pass
    assert list(Path().iterdir()) == []


def test_a_state_dict_of_the_real_library_loads(cli):
    model = UNet().eval()
    captured(model)
    torch.save(model.state_dict(), "model.pth")
    cli("diff", "dump.yaml", "dump.npz", "-w", "model.pth", "--against", "dump.npz")
