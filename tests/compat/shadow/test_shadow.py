"""`exec --shadow` on the real spconv. Its own race comes and goes, so faults are planted."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.scripts import python, spcli_exec, write_script

pytestmark = pytest.mark.slow
needs_spconv = pytest.mark.skipif(not find_spec("spconv"), reason="spconv is not installed")

PRELUDE = """
    import sys, torch
    import spconv.pytorch as sp

    torch.set_num_threads(1)
    torch.manual_seed(0)
    sites = (torch.rand(2, 9, 10, 11) < 0.2).nonzero().int()
    sites = sites[torch.randperm(len(sites))]
    x = sp.SparseConvTensor(torch.randn(len(sites), 3), sites, [9, 10, 11], 2)
"""


def shadow(source, code):
    done = spcli_exec("--shadow", "--report", "r.json", write_script(source), code=code)
    report = json.loads(Path("r.json").read_text())
    return done.stdout, report, {tensor["name"]: tensor for tensor in report["tensors"]}


@needs_spconv
def test_spconv_agrees_on_one_thread_and_the_script_notices_nothing(cli):
    source = """
    class Dense(sp.SubMConv3d):
        def forward(self, x):
            return x.replace_feature(x.features @ self.weight.view(4, 4).T)

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = sp.SparseSequential(
                sp.SubMConv3d(3, 4, (3, 1, 5), dilation=(2, 1, 1), indice_key="a"),
                torch.nn.BatchNorm1d(4), torch.nn.Dropout(), Dense(4, 4, 1),
            )
            self.down = sp.SparseConv3d(4, 5, 3, 2, (0, 1, 1), indice_key="b")
            self.mix = sp.SubMConv3d(5, 6, 1)
            self.up = sp.SparseInverseConv3d(6, 2, 3, indice_key="b")
            self.pool = sp.SparseMaxPool3d(2, 2)
            self.grow = sp.SparseConvTranspose3d(2, 3, 3, 2, 1)

        def predict(self, x):
            x = self.down(self.stem(x))
            x = self.up(self.mix(x.replace_feature(x.features.cumsum(1).sin())))
            return self.grow(self.pool(x))

    net = Net()
    for _ in range(2):
        print(net.predict(x).features.detach().numpy().tobytes().hex()[-200:], torch.rand(1))
    flat = sp.SparseConvTensor.from_dense(torch.randn(1, 5, 6, 3))
    sp.SparseConv2d(3, 2, (2, 3))(input=flat)
    sys.exit(5)
    """
    printed, report, layers = shadow(PRELUDE + source, code=5)
    assert printed.startswith(python("script.py").stdout + "\nA: spcli")
    assert list(layers) == ["stem.0", "down", "mix", "up", "pool", "grow", "SparseConv2d"]
    assert (report["verdict"], report["not_compared"]) == ("rounding", ["stem.3"])
    assert all(layer["bounded"] and not layer["causes"] for layer in layers.values())
    assert "'stem.3' was not judged: Dense replaces the library's forward" in printed

    Path("net.yaml").write_text("layers: [{name: conv, op: subm_conv, out: 2, kernel: 3}]")
    diff = cli("diff", "net.yaml", "random:shape=4x4", "--against", "cpu", "--json").json
    assert report.keys() >= diff.keys()
    assert report["tensors"][0].keys() == diff["tensors"][0].keys()


@needs_spconv
def test_a_misread_setting_and_other_weights_are_explained_as_in_diff():
    source = """
    class Faulty(sp.SubMConv3d):
        def forward(self, x):
            inner = sp.SubMConv3d(3, 3, 3, dilation=1 if self.name == "dilated" else 2)
            inner.load_state_dict(self.state_dict())
            if self.name == "centre":
                inner.weight.data[:, 1, 1, 1] *= 2
            return super(Faulty, self).forward(x) and inner.forward(x)

    names = "dilated", "centre"
    net = torch.nn.ModuleDict({n: Faulty(3, 3, 3, dilation=2, name=n) for n in names})
    for layer in net.values():
        layer(x)
    """
    _, _, layers = shadow(PRELUDE + source, code=1)
    assert layers["dilated"]["mends"] == [
        "B uses dilation 1, where the config has dilation 2, in 'dilated'."
    ]
    assert "offset [1, 1, 1] 2 times as large in 'centre'" in layers["centre"]["mends"][0]


@needs_spconv
def test_each_planted_fault_is_named_at_its_own_layer():
    source = """
    class Faulty(sp.SubMConv3d):
        calls = 0

        def forward(self, x):
            self.calls += 1
            y = super().forward(x)
            features = y.features.clone()
            if self.name == "late" and self.calls == 6 or self.name == "second" and self.calls == 2:
                features[7] += 0.5
            if self.name == "batch" and x.batch_size > 1:
                features[x.indices[:, 0] == 1] *= 1.01
            if self.name == "shuffled":
                features = features.roll(1, 0)
            return y.replace_feature(features[1:] if self.name == "short" else features)

    names = "sound late second batch shuffled short".split()
    net = torch.nn.ModuleDict({name: Faulty(3, 3, 3, name=name) for name in names})
    for name, layer in net.items():
        for _ in range(8 if name == "late" else 1):
            net["sound"](layer(x)) if name == "batch" else layer(x)
    print("calls", [layer.calls for layer in net.values()])

    names = "twice outside strided".split()
    inputs = torch.nn.ModuleDict({name: sp.SubMConv3d(3, 3, 3) for name in names})
    inputs["twice"](sp.SparseConvTensor(x.features[:4], sites[[0, 1, 2, 0]], [9, 10, 11], 2))
    inputs["outside"](sp.SparseConvTensor(x.features, sites, [8, 9, 10], 2))
    inputs["strided"](sp.SparseConvTensor(x.features, sites.T.contiguous().T, [9, 10, 11], 2))
    """
    printed, report, layers = shadow(PRELUDE + source, code=1)
    assert "calls [2, 8, 1, 1, 1, 1]" in printed
    assert "The first difference is at 'late'" in printed
    assert report["first_difference"] == "late"
    assert [name for name, layer in layers.items() if layer["verdict"] != "mismatch"] == ["sound"]
    assert {name: layer["causes"] for name, layer in layers.items() if layer["causes"]} == {
        "late": ["not_repeatable"],
        "second": ["not_repeatable"],
        "batch": ["batch_leak"],
        "shuffled": ["rows_misaligned"],
        "short": ["row_count"],
        "twice": ["duplicate_sites"],
        "outside": ["outside_shape"],
        "strided": ["not_contiguous"],
    }


@needs_spconv
def test_a_plainly_broken_layer_is_a_mismatch():
    source = """
    FAULTS = {
        "zeros": torch.zeros_like,
        "negated": torch.neg,
        "random": torch.randn_like,
        "nan": lambda f: f * torch.nan,
        "infinite": lambda f: f + torch.inf,
        "narrow": lambda f: f[:, :1],
        "flat": lambda f: f[:, 0],
        "half": lambda f: -f.half(),
    }

    def broken(base, fault, *settings):
        class Broken(base):
            def forward(self, x):
                y = super().forward(x)
                if fault == "empty":
                    y.indices = y.indices[:0]
                y._features = FAULTS.get(fault, lambda f: f[:0])(y.features)
                return y

        return Broken(*settings)

    net = torch.nn.ModuleDict()
    for fault in (*FAULTS, "empty"):
        net[f"conv_{fault}"] = broken(sp.SparseConv3d, fault, 3, 4, 3, 2)
        net[f"pool_{fault}"] = broken(sp.SparseMaxPool3d, fault, 2)
    for layer in net.values():
        layer(x)
    """
    _, report, layers = shadow(PRELUDE + source, code=1)
    assert (len(layers), report["not_compared"]) == (18, [])
    assert [name for name, layer in layers.items() if layer["verdict"] != "mismatch"] == []


@needs_spconv
def test_the_findings_of_a_child_that_is_killed_are_kept():
    source = """
    import multiprocessing, os

    def work():
        models = [sp.SparseSequential(sp.SubMConv3d(3, 2, 3)) for _ in range(2)]
        for model in models:
            model(x)
        os.kill(os.getpid(), 9)

    if __name__ == "__main__":
        multiprocessing.get_context("spawn").Process(target=work).start()
    """
    assert list(shadow(PRELUDE + source, code=0)[2]) == ["0", "0 (2)"]


def test_a_stale_kernel_map_in_torchsparse_is_found():
    """With a stand-in for 1.4, which keeps its map and then forgets to change the coordinates."""
    write_script('__version__ = "1.4.0"', "torchsparse/__init__.py")
    library = """
    import torch

    class SparseTensor:
        def __init__(self, feats, coords, stride=1):
            self.F, self.C, self.s, self.kmaps = feats, coords, (stride,) * 3, {}

        feats = property(lambda self: self.F)

    class Conv3d(torch.nn.Module):
        kernel_size = stride = (2, 2, 2)
        in_channels, out_channels, transposed, bias = 2, 3, False, None
        kernel = torch.randn(8, 2, 3)

        def forward(self, x):
            units = torch.tensor([2, 2, 2, 1])
            coarse, rows = (x.C // units * units).unique(dim=0, return_inverse=True)
            taps = (x.C[:, :3] % 2 * torch.tensor([4, 2, 1])).sum(1)
            products = torch.einsum("ni,nio->no", x.F, self.kernel[taps])
            feats = torch.zeros(len(coarse), 3).index_add(0, rows, products)
            coords, x.kmaps["seen"] = x.C if x.kmaps else coarse, True
            return SparseTensor(feats, coords, 2)
    """
    write_script(library, "torchsparse/nn.py")
    source = """
    import torch
    from torchsparse.nn import Conv3d, SparseTensor

    x = SparseTensor(torch.randn(54, 2), torch.ones(3, 3, 3, 2).nonzero())
    model = torch.nn.ModuleDict({"net": Conv3d(), "downsample": Conv3d()})
    model["net"](x), model["downsample"](x)
    """
    _, report, layers = shadow(source, code=1)
    assert (report["against"], report["first_difference"]) == ("torchsparse 1.4.0", "downsample")
    assert "row_count" in layers["downsample"]["causes"]


@pytest.mark.parametrize(("source", "code"), [("print(1)", 2), ("raise SystemExit(9)", 9)])
def test_a_script_without_a_sparse_layer_does_not_pass(source, code):
    done = spcli_exec("--shadow", "--report", "r.json", write_script(source), code=code)
    assert "no sparse layer was judged" in done.stderr
    assert not Path("r.json").exists()


@needs_spconv
def test_the_example_of_the_docs():
    page = (Path(__file__).parents[3] / "docs/shadow.md").read_text()
    script, session = re.findall(r"^```\w+\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    command, shown = session.split("\n", 1)
    write_script(script, "infer.py")
    printed = spcli_exec(*command.removeprefix("$ spcli exec").split()).stdout
    # The errors depend on the processor.
    assert re.findall(r"[a-z]{2,}", printed) == re.findall(r"[a-z]{2,}", shown)
