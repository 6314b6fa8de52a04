"""diff and check against sides that run: no false alarm, and no missed fault."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.diffing import DIFF, LAYERS, OtherEngine, first_of, save_dump, save_input
from support.networks import (
    DEVICES,
    load,
    random_network,
    scattered,
    seeds,
    weights_of,
    write_config,
)

import spcli
from spcli.backends import cpu
from spcli.backends.cpu import CpuBackend
from spcli.interop.configs import load_config
from spcli.reference.dense import Oracle
from spcli.reference.interpreter import Interpreter

pytestmark = pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")
AGREEING = ("identical", "rounding")


@pytest.mark.parametrize("seed", seeds(1, 60, first=200))
def test_no_false_alarm_on_a_random_network(cli, seed):
    layers, tensor = random_network(seed)
    model = load(layers)
    ours = model.run(tensor, ["all"])
    code = 0 if any(len(ours[layer["name"]]) for layer in layers) else 2
    weights = weights_of(model)
    save_input(tensor)
    for against in ("dense", DEVICES[-1], "fp16", "bf16"):
        cli(*DIFF, "--against", against, code=code)
    if code == 0:
        oracle = Interpreter(Oracle(load_config("net.yaml").layers), weights, tensor)
        dense = dict(oracle.stream(tensor, list(ours)))
        kept = [*np.random.default_rng(seed).choice(list(dense), 4), "n8"]
        dump = save_dump("dump.npz", {n: (dense[n].coords, dense[n].features) for n in kept})
        cli(*DIFF, "--against", dump, code=0 if any(len(dense[name]) for name in kept) else 2)
        cli("check", *DIFF[1:])


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["second", "centerpoint", "minkunet"])
def test_no_false_alarm_on_a_preset(cli, preset):
    given = (preset, "sample:street", "--crop", "5,-6,-3,9,-2,1", "--set", "params.width=0.25")
    report = cli("diff", *given, "--json").json
    assert (report["verdict"], report["against"]) == ("rounding", "dense")
    assert 0 < max(tensor["drift"] for tensor in report["tensors"]) < 1e-5
    assert cli("check", *given, "--json").json["verdict"] == "identical"
    cli("run", *given, "--tap", "all", "-o", "fp32.npz")
    for precision in ("fp16", "bf16"):
        cli("run", *given, "--tap", "all", "--precision", precision, "-o", "narrow.npz")
        assert cli("compare", "fp32.npz", "narrow.npz", "--json").json["verdict"] == "rounding"
        undeclared = cli(
            "compare", "fp32.npz", "narrow.npz", "--their-precision", "fp32", "--json", code=1
        )
        assert undeclared.json["verdict"] == "precision"


@pytest.mark.slow
@pytest.mark.parametrize("value", [1, 0.1, 1 / 3, 1e-30, 1e-42, 1e30])
def test_no_false_alarm_on_equal_values_on_a_full_grid(cli, value):
    coords = np.argwhere(np.ones((1, 5, 5, 4)))
    np.savez("in.npz", coords=coords, features=np.full((len(coords), 256), value, np.float32))
    np.savez("saved.npz", **{"conv.weight": np.full((8, 256, 3, 3, 3), 0.1, np.float32)})
    write_config([{"name": "conv", "op": "subm_conv", "out": 8, "kernel": 3}])
    assert cli(*DIFF, "--json").json["verdict"] in AGREEING


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda v: v * 1e-38,
        lambda v: v * 1e33,
        lambda v: v * 10.0 ** np.random.default_rng(0).integers(-20, 20, v.shape),
        lambda v: np.where(np.abs(v) > 2.5, [np.nan, np.inf, -np.inf], v),
        np.zeros_like,
    ],
)
def test_no_false_alarm_on_extreme_values(cli, change):
    tensor = scattered(0, 260, (11, 8, 6), 3)
    ends = [{"op": "sigmoid"}, {"op": "softmax", "from": "head"}, {"op": "max_pool", "kernel": 2}]
    write_config([*LAYERS, *ends])
    save_input(spcli.SparseTensor(tensor.coords, change(tensor.features.astype(np.float64))))
    assert cli(*DIFF[:3], "--json").json["verdict"] in AGREEING
    cli("check", *DIFF[1:3])


def test_no_false_alarm_on_sums_that_cancel(cli):
    values = np.random.default_rng(0).uniform(1e3, 1e4, (50, 1))
    np.savez("in.npz", coords=np.argwhere(np.ones((1, 10, 5))), features=values * [1, 1, 1])
    np.savez("saved.npz", **{"a.weight": np.float32([[0.1, 0.2, -0.3]])})
    write_config([{"name": "a", "op": "linear", "out": 1}])
    (tensor,) = cli(*DIFF, "--json").json["tensors"]
    assert (tensor["verdict"], tensor["relative_l2"] > 0.01) == ("rounding", True)


def test_empty_layers_in_the_middle_agree_but_all_empty_is_no_agreement(cli):
    down = {"name": "down", "op": "conv", "out": 2, "kernel": 1, "stride": 2}
    up = {"name": "up", "op": "inverse_conv", "undo": "down", "out": 2, "bias": True}
    write_config([down, {"op": "batch_norm"}, up])
    np.savez("in.npz", coords=[[0, 1, 1, 1]], features=[[1.0]])
    assert [t["sites_b"] for t in cli(*DIFF[:3], "--json").json["tensors"]] == [0, 0, 1]
    np.savez("in.npz", coords=np.zeros((0, 4)), features=np.zeros((0, 1)))
    cli("run", *DIFF[1:3], "-o", "out.npz")
    for command in (DIFF[:3], (*DIFF[:3], "--against", "out.npz"), ("check", *DIFF[1:3])):
        cli.refuses(*command, says=["every tensor is empty"])
    cli.refuses("compare", "out.npz", "out.npz", says=["every tensor is empty"])


def test_tf32_on_the_dense_side_is_the_classic_false_alarm(cli):
    write_config([{"name": "conv", "op": "subm_conv", "out": 32, "kernel": 3}])
    given = ("diff", "net.yaml", "random:shape=16x16,batch=2,channels=64,density=1")
    report = cli(*given, "--against", "dense:tf32", "--json", code=1).json
    assert first_of(report) == ("conv", "precision", {"tf32"})
    assert report["tensors"][0]["relative_l2"] == pytest.approx(3e-4, rel=0.2)
    cli(*given, "--against", "dense:tf32", "--their-precision", "tf32")
    assert "default where there is no GPU" in cli(*given).out


class Flipping(CpuBackend):
    def load_kernel(self, weight, *rest):
        if weight.shape in ((8, 8, 3, 3, 3), (4, 6, 3, 2, 2)):  # The layers that are named mid.
            weight = weight[:, :, ::-1, ::-1, ::-1].copy()
        return super().load_kernel(weight, *rest)


class WrongWhenFused(CpuBackend):
    def convolve(self, features, pairs, layer, epilogue):
        return super().convolve(features, pairs, layer, epilogue._replace(activation=None))


class DropsASite(CpuBackend):
    def output_sites(self, sites, geometry, shape):
        return self.load_sites(self.coords(super().output_sites(sites, geometry, shape))[1:])


class Leaking(CpuBackend):
    def kernel_map(self, source, target, geometry):
        self.batched = bool(self.coords(source)[:, 0].max() > 1)
        return super().kernel_map(source, target, geometry)

    def values(self, features):
        return features + 1 if self.batched else features


class ThreadDependent(CpuBackend):
    def values(self, features):
        return np.nextafter(features, 9) if self.threads == 3 else features


class TapDependent(CpuBackend):
    def convolve(self, features, pairs, layer, epilogue):
        return super().convolve(features * (1 + any(epilogue.keep)), pairs, layer, epilogue)


class Remembering(CpuBackend):
    runs = 0

    def load_sites(self, coords):
        self.runs += 1
        return super().load_sites(coords)

    def load_features(self, features):
        return super().load_features(features * (1 + (self.runs == 2)))


@pytest.fixture
def planted(monkeypatch):
    """Makes `cpu:portable` a faulty backend."""

    def plant(faulty):
        def backend(name, threads):
            return (faulty if name == "portable" else CpuBackend)(name, threads)

        # Not in the module itself, from which another may import the class meanwhile.
        module = SimpleNamespace(**vars(cpu) | {"CpuBackend": backend})
        monkeypatch.setattr("spcli.backends.devices.cpu", module)

    return plant


SIDES = [("--device", "cpu:portable"), ("--against", "cpu:portable")]


@pytest.mark.slow
@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(
    ("faulty", "layer", "causes"),
    [
        (Flipping, "mid", {"kernel_flip"}),
        (WrongWhenFused, "act", {"layer_skipped"}),
        (DropsASite, "down", {"missing_sites"}),
    ],
)
def test_a_faulty_backend_on_either_side(cli, planted, side, faulty, layer, causes):
    OtherEngine()
    planted(faulty)
    report = cli(*DIFF, *side, "--json", code=1).json
    assert first_of(report) == (layer, "mismatch", causes)
    assert [t["name"] for t in report["tensors"] if t["verdict"] not in AGREEING] == [layer]


@pytest.mark.parametrize(
    ("faulty", "failing"),
    [
        (Leaking, "batch"),
        (ThreadDependent, "threads-3"),
        (TapDependent, "taps"),
        (Remembering, "repeat"),
    ],
)
def test_check_finds_each_kind_of_dependence(cli, planted, faulty, failing):
    OtherEngine()
    planted(faulty)
    report = cli("check", *DIFF[1:], *SIDES[0], "--threads", 2, "--json", code=1).json
    assert [c["name"] for c in report["checks"] if c["verdict"] == "mismatch"] == [failing]
    assert first_of(report)[2] == ({"batch_leak"} if faulty is Leaking else set())


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [({}, "identical"), ({"reduce": "first"}, "skipped"), ({"max_points": 2}, "skipped")],
)
def test_check_shuffles_points_only_where_their_order_does_not_matter(cli, settings, verdict):
    config = write_config(LAYERS, voxelize={"size": 0.4, **settings})
    checks = cli("check", config, "sample:street", "--json").json["checks"]
    assert {c["name"]: c["verdict"] for c in checks}["shuffled-points"] == verdict


@pytest.mark.slow
def test_one_lost_update_in_100_000_rows(cli):
    tensor = scattered(0, 130_000, (80, 80, 40), 16)
    model = load([{"name": "conv", "op": "subm_conv", "out": 16, "kernel": 3}])
    result, weight = model.run(tensor)["conv"], weights_of(model)["conv.weight"]
    save_input(tensor)
    values = result.features.copy()
    values[54_321] -= weight[:, :, 1, 1, 1] @ tensor.features[54_321]
    save_dump("good.npz", {"conv": (result.coords, result.features)})
    save_dump("dump.npz", {"conv": (result.coords, values)})
    assert len(values) > 100_000
    for command in ((*DIFF, "--against"), ("compare", "good.npz")):
        for flags in ([], ["--their-precision", "fp16"], ["--their-precision", "bf16"]):
            (found,) = cli(*command, "dump.npz", *flags, "--json", code=1).json["tensors"]
            assert found["verdict"] == "mismatch"
            assert found["worst_sites"][0]["site"] == result.coords[54_321].tolist()


def reproduced(cli, monkeypatch, shrunk):
    monkeypatch.chdir(shrunk["folder"])
    assert shrunk["reproduces"]
    assert shrunk["command"] in Path("README.md").read_text()
    return first_of(cli(*shlex.split(shrunk["command"])[1:], "--json", code=1).json)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_shrinking_a_faulty_backend(cli, planted, monkeypatch, precision):
    OtherEngine()
    planted(Flipping)
    flags = (*SIDES[0], "--precision", precision, "--shrink", "bug", "--json")
    shrunk = cli(*DIFF, *flags, code=1).json["shrunk"]
    assert (shrunk["layers"], shrunk["sites"]) == (1 + (precision == "fp16"), 2)
    assert reproduced(cli, monkeypatch, shrunk) == ("mid", "mismatch", {"kernel_flip"})


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["flip", "site"])
def test_shrinking_a_dump(cli, monkeypatch, fault):
    engine = OtherEngine()
    flipped = {"down.weight": engine.weights["down.weight"][:, :, ::-1]}
    tensors = engine.run(flipped if fault == "flip" else {})
    if fault == "site":
        tensors["down"] = tuple(array[1:] for array in tensors["down"])
    flags = ("--against", save_dump("dump.npz", tensors), "--shrink", "bug", "--json")
    report = cli(*DIFF, *flags, code=1).json
    assert report["shrunk"]["layers"] == 1
    assert report["shrunk"]["sites"] <= 3 * 2 * 2
    assert reproduced(cli, monkeypatch, report["shrunk"]) == first_of(report)


@pytest.mark.slow
def test_shrinking_keeps_the_layer_that_is_undone(cli, planted, monkeypatch):
    up = {"name": "mid", "op": "inverse_conv", "undo": "down", "out": 4}
    write_config([LAYERS[0], {**LAYERS[4], "from": "stem"}, up])
    save_input(scattered(0, 260, (11, 8, 6), 3))
    planted(Flipping)
    shrunk = cli(*DIFF[:3], *SIDES[1], "--shrink", "bug", "--json", code=1).json["shrunk"]
    assert (shrunk["layers"], shrunk["sites"]) == (2, 1)
    assert reproduced(cli, monkeypatch, shrunk)[0] == "mid"
