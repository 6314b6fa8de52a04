"""Every verdict can fail: a plainly broken result is a mismatch, in every precision."""

from pathlib import Path

import numpy as np
import pytest
from support.diffing import BROKEN, DIFF, LAYERS, OtherEngine, save_dump, save_input
from support.networks import load, scattered

import spcli
from spcli.backends.cpu import CpuBackend
from spcli.data.precision import Precision

PRECISIONS = ["fp32", "tf32", "fp16", "bf16", "int8"]
COORDS = np.argwhere(np.ones((1, 30, 10)))
NORMAL = np.float32(np.random.default_rng(1).standard_normal((len(COORDS), 4)))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fault", BROKEN)
@pytest.mark.parametrize(
    "values",
    [NORMAL, np.maximum(NORMAL, 0), NORMAL / 4 - 4.6],
    ids=["normal", "rectified", "logits with a prior"],
)
def test_compare(values, fault, precision):
    right, wrong = (COORDS, values), (COORDS, BROKEN[fault](values))
    for a, b in ((right, wrong), (wrong, right)):
        assert spcli.compare(a, b, their_precision=precision).verdict == "mismatch"


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fault", BROKEN)
def test_a_large_channel_hides_no_small_one(fault, precision):
    values = NORMAL * np.float32([10 if precision == "int8" else 500, 1, 1, 1])
    wrong = np.column_stack([values[:, :3], BROKEN[fault](values[:, 3:])])
    report = spcli.compare((COORDS, values), (COORDS, wrong), their_precision=precision)
    assert report.verdict == "mismatch"


@pytest.mark.parametrize("precision", PRECISIONS[:-1])
@pytest.mark.parametrize("fault", BROKEN)
def test_a_huge_row_hides_no_other(fault, precision):
    a, b = (np.vstack([np.full((1, 4), 1e6), v[1:]]) for v in (NORMAL, BROKEN[fault](NORMAL)))
    assert spcli.compare((COORDS, a), (COORDS, b), their_precision=precision).verdict == "mismatch"


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_what_rounding_erases_is_no_fault(precision):
    values = NORMAL * np.float32([1e-3, 1, 1, 1e-2]) + np.float32([30, 0, 0, 0])
    rounded = Precision(precision).round(values)
    assert spcli.compare((COORDS, values), (COORDS, rounded), their_precision=precision).agrees


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A sum of 13,824 terms, whose bound in a low precision is as large as its values."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("wide"))
        model = load([{"name": "conv", "op": "subm_conv", "out": 4, "kernel": 3}])
    tensor = scattered(0, 400, (5, 4, 4), 512)
    return model, tensor, model.run(tensor)["conv"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_diff_against_a_dump(wide, precision):
    model, tensor, right = wide
    noisy = {"noisy": lambda v: v + 0.35 * (BROKEN["noise"](v) - v.mean(0))}
    for name, fault in (BROKEN | noisy).items():
        wrong = right.coords, fault(right.features)
        assert model.diff(tensor, wrong, their_precision=precision).verdict == "mismatch", name


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_empty_side(wide, precision):
    model, tensor, right = wide
    empty = right.coords[:0], right.features[:0]
    assert model.diff(tensor, empty, their_precision=precision).verdict == "mismatch"
    assert spcli.compare(empty, right, their_precision=precision).verdict == "mismatch"


@pytest.fixture
def broken_device(monkeypatch):
    """Break the results of `cpu:portable`, where `when(device)` holds."""

    def plant(fault, when=lambda device: True):
        values = CpuBackend.values

        def faulty(self, features):
            right = values(self, features)
            is_broken = self.name == "cpu:portable" and len(right) and when(self)
            return BROKEN[fault](right) if is_broken else right

        monkeypatch.setattr(CpuBackend, "values", faulty)

    return plant


@pytest.mark.slow
@pytest.mark.parametrize("fault", BROKEN)
def test_diff_check_and_doctor_on_a_broken_device(cli, broken_device, fault):
    OtherEngine()
    cli("quantize", *DIFF[1:], "-o", "q.npz")
    given = "net.yaml", "in.npz", "-w", "q.npz", "--device", "cpu:portable", "--threads", 2
    broken_device(fault, when=lambda device: device.threads == 3)
    precisions = "fp32", "fp16", "bf16", "int8"
    for precision in precisions:
        cli("check", *given, "--precision", precision, code=1)
    broken_device(fault)
    for precision in precisions:
        flags = "--precision", precision, "--tap", "stem" if fault == "nan" else "head", "--allow"
        cli("diff", *given, *flags, code=1)
    devices = cli("doctor", "--json", code=1).json["devices"]
    assert {d["name"]: d["status"] for d in devices}["cpu:portable"] == "wrong"


def test_nan_on_both_sides_is_no_agreement(cli):
    tensor = OtherEngine().tensor
    save_input(spcli.SparseTensor(tensor.coords, tensor.features * np.nan))
    cli("run", *DIFF[1:], "-o", "out.npz")
    for command in (DIFF, ("check", *DIFF[1:]), ("compare", "out.npz", "out.npz")):
        cli.refuses(*command, says=["NaN", "nothing to compare"])
    both = {"early": (COORDS, NORMAL), "late": (COORDS, NORMAL * np.nan)}
    assert "every value of late is NaN" in spcli.compare(both, both).notes[0]


def test_missing_results_are_no_agreement(cli):
    pair = COORDS, NORMAL
    save_dump("all.npz", {"input": pair, "head": pair})
    save_dump("cut.npz", {"input": pair})
    cli.refuses("compare", "all.npz", "cut.npz", says=["nothing to compare", "--tap input"])
    cli("compare", "all.npz", "cut.npz", "--tap", "input")
    for path in map(Path, ("a/0.npz", "a/1.npz", "b/0.npz")):
        path.parent.mkdir(exist_ok=True)
        save_dump(path, {"head": pair})
    assert cli("compare", "a", "b", "--json", code=1).json["first_difference"] == "1/head"


def test_a_diff_against_the_same_device_says_so(cli):
    OtherEngine(LAYERS[:2])
    assert "same device" in cli(*DIFF, "--against", "cpu").out
    assert "same device" not in cli(*DIFF, "--against", "bf16").out


@pytest.mark.parametrize(
    "fault", [np.zeros_like, BROKEN["shuffled"], lambda codes: np.append(codes[:-1], 5)]
)
def test_compare_labels(cli, fault):
    codes = np.tile([2, 6], len(COORDS) // 2)
    for path, labels in (("a.csv", fault(codes)), ("b.csv", codes)):
        table = np.column_stack([COORDS, labels])
        np.savetxt(path, table, "%d", ",", header="x,y,z,classification", comments="")
    assert "Verdict: identical" in cli("compare", "b.csv", "b.csv", "--labels").out
    report = cli("compare", "a.csv", "b.csv", "--labels", "--json", code=1).json
    assert report["differing"] == (fault(codes) != codes).sum()
    assert "Verdict: mismatch" in cli("compare", "a.csv", "b.csv", "--labels", code=1).out
