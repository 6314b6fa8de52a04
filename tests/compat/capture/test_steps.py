"""Each thing that a model may do between two sparse layers is traced, or marked."""

import shutil
from pathlib import Path

import pytest
import torch
from support.capturing import DIFF, assert_traced, captured, drafted_ops, norm
from torch import nn
from torch.nn import functional

import spcli

spconv = pytest.importorskip("spconv.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple|Sparse invariant")  # spconv's.


class Around(nn.Module):
    """`step(model, x, features)` gives features or a sparse tensor, of `out` channels."""

    def __init__(self, step, out=6, axes=3):
        super().__init__()
        self.first, self.step = spconv.SubMConv3d(3, 6, 3, bias=False), step
        self.grow = spconv.SparseConv3d(6, 6, (3, 1, 1), 1, (1, 0, 0), bias=False)
        self.norm, self.linear = norm(6, nn.LayerNorm), nn.Linear(6, 6)
        self.shift = nn.Parameter(torch.zeros(6))
        last = spconv.SubMConv3d if axes == 3 else spconv.SubMConv2d
        self.last = out and last(out, 2, 3, bias=False)
        self.eval()

    def forward(self, x):
        x = self.first(x)
        made = self.step(self, x, x.features)
        if not self.last:
            return made
        return self.last(x.replace_feature(made) if torch.is_tensor(made) else made)


def excited(model, x, features):
    samples = x.indices[:, 0].long()
    means = torch.stack([features[samples == b].mean(0) for b in range(x.batch_size)])
    return features * model.linear(means).sigmoid()[samples]


def from_above(reduce):
    def step(_, x, features):
        columns, rows = x.indices[:, :3].unique(dim=0, return_inverse=True)
        start, index = features.new_zeros(len(columns), 6), rows[:, None].expand_as(features)
        reduced = start.scatter_reduce(0, index, features, reduce, include_self=False)
        return spconv.SparseConvTensor(reduced, columns, x.spatial_shape[:2], x.batch_size)

    return step


def after_union(add):
    def step(model, x, _):
        union = add(x, model.grow(x))
        return union.replace_feature(union.features.relu())

    return step


def add_in_any_order(a, b):
    """As spconv's sparse_add_hash_based, which needs a GPU."""
    sites, rows = torch.cat([a.indices, b.indices]).unique(dim=0, return_inverse=True)
    order = torch.randperm(len(sites))
    sums = torch.zeros(len(sites), 6)
    for part, own in zip(
        (a, b), order.argsort()[rows].split([len(a.indices), len(b.indices)]), strict=True
    ):
        sums[own] += part.features
    return spconv.SparseConvTensor(sums, sites[order], a.spatial_shape, a.batch_size)


def through_a_view(_, __, features):
    features.detach().mul_(2)
    return features


def pruned(threshold):
    def step(_, x, features):
        kept = features[:, 0] > threshold
        return spconv.SparseConvTensor(features[kept], x.indices[kept], x.spatial_shape, 2)

    return step


TRACED = {
    "gelu": (lambda m, x, f: nn.GELU()(f), 6),
    "silu": (lambda m, x, f: functional.silu(f, inplace=True), 6),
    "clamp": (lambda m, x, f: f.clamp(min=-0.1).clip_(max=0.2), 6),
    "clamp, as relu6": (lambda m, x, f: nn.ReLU6()(f), 6),
    "layer_norm": (lambda m, x, f: m.norm(f), 6),
    "multiply": (lambda m, x, f: (f.sigmoid() + m.linear(f).sigmoid()) * f, 6),
    "multiply, by one channel": (lambda m, x, f: f[:, -1:].sigmoid() * f, 6),
    "global_pool": (excited, 6),
    "slice_channels": (lambda m, x, f: torch.mul(*f.chunk(2, dim=1)), 3),
    "sum_channels": (lambda m, x, f: f.view(len(f), 2, -1).sum(dim=2), 2),
    "add, of a list": (lambda m, x, f: sum([f, f.relu()]).double().float(), 6),
    "add, on a union": (after_union(spconv.functional.sparse_add), 6),
    "add, in a hash table's order": (after_union(add_in_any_order), 6),
    "add, as add_input": (lambda m, x, f: m.first(x.replace_feature(f[:, 3:].relu()), x), 6),
}


@pytest.mark.parametrize("case", TRACED)
def test_a_step_is_traced(case):
    assert_traced(Around(*TRACED[case]), case.partition(",")[0])


@pytest.mark.parametrize(("theirs", "ours"), [("sum", "sum"), ("mean", "mean"), ("amax", "max")])
def test_dropping_an_axis(theirs, ours):
    assert_traced(Around(from_above(theirs), axes=2), "bev")
    assert f"reduce: {ours}" in Path("dump.yaml").read_text()


def test_a_gate_from_a_single_sample():
    model = Around(lambda m, x, f: m.linear(f.amax(0)).sigmoid() * f)
    assert_traced(model, "global_pool", "multiply", batch=1)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize(("name", "op"), [("ReLU", "relu"), ("LeakyReLU", "leaky_relu")])
def test_spconvs_own_activation(monkeypatch, kernel, name, op):
    """Only its GPU build applies one, and its pointwise layers never do."""
    from cumm import tensorview

    plain = spconv.functional.indice_subm_conv

    def as_on_a_gpu(*arguments):
        *convolution, slope, _, _ = arguments
        return functional.leaky_relu(plain(*convolution), slope)

    monkeypatch.setattr(spconv.functional, "indice_subm_conv", as_on_a_gpu)
    model = spconv.SparseSequential(spconv.SubMConv3d(3, 4, kernel, bias=False)).eval()
    model[0].act_type = getattr(tensorview.gemm.Activation, name)
    model[0].act_alpha = 0.3 if name == "LeakyReLU" else 0
    assert_traced(model)
    assert drafted_ops() == (["subm_conv", op] if kernel == 3 else ["subm_conv"])


MARKED = {
    "gelu in": (lambda m, x, f: functional.gelu(f, approximate="tanh"), 6),
    "getitem in": (lambda m, x, f: f[:, ::2].contiguous(), 3),
    "sum in": (lambda m, x, f: f.view(len(f), -1, 2).sum(dim=1), 2),
    "mul in": (lambda m, x, f: [f[:, :2].mul_(2), f][1], 6),
    "add in": (lambda m, x, f: f + m.shift, 6),  # It is zero only until it is trained.
    "through a view": (through_a_view, 6),
    "gt in": (pruned(0), 6),
    "gt in the": (pruned(-100), 6),  # It keeps every site, but only of this input.
    "scatter_reduce in": (from_above("amin"), 6, 2),
    "an unseen step": (lambda m, x, f: torch.tensor(f.numpy() ** 2), 6),
    "tanh in": (lambda m, x, f: f.tanh(), None),
    "argmax in": (lambda m, x, f: f.argmax(1), None),
    "linear in linear": (lambda m, x, f: m.linear(f[torch.arange(50) % 7]), None),
    "unseen step in linear": (lambda m, x, f: m.linear(torch.tensor(f.numpy())), None),
    "flatten in": (lambda m, x, f: x.dense().flatten(1), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("words", MARKED)
def test_a_step_is_marked(cli, words):
    with pytest.warns(spcli.SpcliWarning, match=words):
        captured(Around(*MARKED[words]))
    cli.refuses("run", "dump.yaml", "dump.npz", "-o", "out.npz", says=["NOT TRACED", words])
    differing = [t for t in cli(*DIFF, code=1).json["tensors"] if t["verdict"] == "mismatch"]
    assert [(t["name"], list(t["causes"])) for t in differing] == [("untraced", ["untraced"])]


@pytest.mark.parametrize(
    "step", [lambda m, x, f: f[torch.arange(50) % 7], lambda m, x, f: x.dense()]
)
def test_a_result_that_is_only_spread_out_is_the_last_layers(step):
    assert_traced(Around(step, None))
    assert drafted_ops() == ["subm_conv"]


def test_other_entries_of_a_batch_dict_are_no_outputs():
    class Compression(nn.Module):
        def forward(self, batch):
            x = batch["sparse"]
            grid = x.features.new_zeros(2, 6, *x.spatial_shape)
            grid.movedim(1, -1)[tuple(x.indices.long().T)] = x.features
            return batch | {"image": grid.flatten(1, 2), "centres": x.indices.float()}

    model = Around(lambda m, x, f: m.compression({"sparse": x, "points": torch.ones(5, 3)}), None)
    model.compression = Compression()
    assert_traced(model, "bev", axes="zyx")


def test_joining_rows_of_other_sites_gets_a_warning():
    def step(model, x, features):
        return (
            features + spconv.functional.sparse_add(x, x.replace_feature(features.relu())).features
        )

    with pytest.warns(spcli.SpcliWarning, match="joins rows that are at different sites"):
        captured(Around(step))


def test_a_draft_of_the_first_release(cli):
    shutil.copytree(Path(__file__).parents[2] / "cases/released_draft", ".", dirs_exist_ok=True)
    cli.refuses("run", "dump.yaml", "dump.npz", "-o", "out.npz", says=["'untraced' (tanh in 1)"])
    done = cli(*DIFF, code=1)
    assert [t["name"] for t in done.json["tensors"] if t["verdict"] == "mismatch"] == ["untraced"]
    assert done.err == ""
    cli("describe", "dump.yaml")

    draft = Path("dump.yaml").read_text().replace("op: linear, out: 3", "op: sigmoid")
    Path("dump.yaml").write_text(draft)
    cli("run", "dump.yaml", "dump.npz", "-o", "out.npz")
