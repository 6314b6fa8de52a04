import numpy as np
import pytest
from support.diffing import DIFF, OtherEngine, each_row, first_of, save_dump, save_input
from support.networks import scattered, write_config

import spcli
from spcli.backends.int8 import Int8Operations

IN_INT8 = "diff", "net.yaml", "in.npz", "-w", "q.npz", "--precision", "int8", "--json"
PRODUCTS = "mid", "down", "head"


@pytest.fixture
def engine(cli):
    engine = OtherEngine()
    cli("quantize", *DIFF[1:], "-o", "q.npz")
    return engine


def verdicts(report):
    return {tensor["name"]: tensor["verdict"] for tensor in report["tensors"]}


@pytest.mark.parametrize("other", ["cpu:portable", "dense", "dense:int8", "int8"])
def test_another_int8_side_gives_the_same_products(cli, engine, other):
    found = verdicts(cli(*IN_INT8, "--against", other).json)
    assert [found[name] for name in PRODUCTS] == ["identical"] * 3


@pytest.mark.parametrize("other", ["fp32", "dense:fp32"])
def test_against_floats_it_is_rounding(cli, engine, other):
    report = cli(*IN_INT8, "--against", other).json
    errors = {tensor["name"]: tensor["relative_l2"] for tensor in report["tensors"]}
    assert report["verdict"] == "rounding"
    assert all(0.002 < errors[name] < 0.03 for name in PRODUCTS)


def test_one_wrong_code_is_found_and_shrunk(cli, engine, monkeypatch):
    load = Int8Operations.load_int8_kernel

    def faulty(self, weights, input_range, weight_range):
        weight = weights["weight"].copy()
        if len(weight) == 6:
            weight[2, 1, 1, 0, 1] -= np.sign(weight[2, 1, 1, 0, 1]) * weight_range[2] / 127
        return load(self, {**weights, "weight": weight}, input_range, weight_range)

    monkeypatch.setattr(Int8Operations, "load_int8_kernel", faulty)
    assert cli(*IN_INT8, "--shrink", "case", code=1).json["first_difference"] == "down"
    cli("diff", "case/config.yaml", "case/input.npz", "--precision", "int8", code=1)


def in_int8(engine, weights=None, **faults):
    """An engine with ranges of its own, which we are not told."""
    own = engine.weights | (weights or {})
    matrices = {f"{name}.weight": own[f"{name}.weight"] for name in PRODUCTS}
    steps = {key: np.abs(values).max() / 127 for key, values in matrices.items()}
    rounded = {key: np.rint(values / steps[key]) * steps[key] for key, values in matrices.items()}
    return engine.run(own | rounded, after=each_row(lambda row: np.rint(row * 24) / 24), **faults)


def test_a_declared_int8_dump_agrees_and_an_undeclared_one_does_not(cli, engine):
    against = "--against", save_dump("dump.npz", in_int8(engine)), "--json"
    assert cli(*DIFF, *against, code=1).json["verdict"] == "mismatch"
    assert cli(*DIFF, *against, "--their-precision", "int8").json["verdict"] == "rounding"
    save_dump("exact.npz", engine.run())
    cli("compare", "exact.npz", "dump.npz", "--their-precision", "int8")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda weight: weight[:, :, ::-1, ::-1, ::-1], "kernel_flip"),
        (lambda weight: weight * (np.arange(27) != 13).reshape(3, 3, 3), "missing_tap"),
    ],
)
def test_a_fault_is_found_behind_int8(cli, engine, fault, cause):
    save_dump("dump.npz", in_int8(engine, {"mid.weight": fault(engine.weights["mid.weight"])}))
    report = cli(*DIFF, "--against", "dump.npz", "--their-precision", "int8", "--json", code=1).json
    assert first_of(report) == ("mid", "mismatch", {cause})


def test_a_lost_row_is_found_behind_int8(cli, engine):
    tensors = in_int8(engine)
    tensors["head"][1][np.abs(tensors["head"][1]).sum(axis=1).argmax()] = 0
    against = "--against", save_dump("dump.npz", tensors), "--their-precision", "int8", "--json"
    assert first_of(cli(*DIFF, *against, code=1).json)[:2] == ("head", "mismatch")


def test_our_own_int8_results_state_their_precision(cli, engine):
    cli("run", *IN_INT8[1:], "--tap", "all", "-o", "int8.npz")
    assert cli(*IN_INT8, "--against", "int8.npz").json["verdict"] == "identical"
    assert cli(*DIFF, "--against", "int8.npz", "--json").json["verdict"] == "rounding"


@pytest.mark.parametrize("other", ["int8", "dense:int8"])
def test_an_int8_side_needs_ranges_and_has_no_gradients(cli, engine, other):
    cli.refuses(*DIFF, "--against", other, says=["spcli quantize"])
    cli.refuses(*IN_INT8[:5], "--against", other, "--grad", says=["fp32 only"])


@pytest.mark.parametrize(("factor", "verdict"), [(12, "rounding"), (0.55, "mismatch")])
def test_a_wide_range_only_rounds_and_a_narrow_one_clips(cli, engine, factor, verdict):
    """The inputs of a concat share a range, so the smaller input's is far above its values."""
    weights = dict(np.load("q.npz"))
    weights["mid.input_range"] *= factor
    np.savez("q.npz", **weights)
    report = cli(*IN_INT8, "--against", "fp32", code=int(verdict == "mismatch")).json
    (mid,) = (tensor for tensor in report["tensors"] if tensor["name"] == "mid")
    assert mid["verdict"] == verdict
    assert 0.1 < mid["relative_l2"] < 0.3


def on_grid(values, limit):
    return (np.clip(np.rint(values * 127 / limit), -127, 127) * (limit / 127)).astype(np.float32)


@pytest.mark.parametrize(
    ("layer", "result", "limit"),
    [
        ({"op": "leaky_relu", "slope": 0.005}, lambda x: np.maximum(x, 0.005 * x), 8),
        ({"op": "relu"}, lambda x: np.maximum(x, 0), 2.7),
    ],
    ids=["it rounds a slope away", "it clips"],
)
def test_no_edit_is_blamed_for_what_int8_does_to_a_result(cli, layer, result, limit):
    tensor = scattered(0, 900, (12, 12, 12), 16)
    values = tensor.features - 1.3 * (limit > 4)
    values[0, 0] = limit
    values = on_grid(values, limit if limit > 4 else 4)
    save_input(spcli.SparseTensor(tensor.coords, values))
    write_config([{"name": "a", **layer}])
    dump = save_dump("dump.npz", {"a": (tensor.coords, on_grid(result(values), limit))})
    report = cli("diff", "net.yaml", "in.npz", "--against", dump, "--their-precision", "int8")
    assert "Verdict: rounding" in report.out


@pytest.mark.parametrize(("factor", "verdict"), [(3, "rounding"), (0.3, "mismatch")])
def test_an_exact_dump_is_not_blamed_for_our_own_int8(cli, engine, factor, verdict):
    """Every edit that changes nothing gives such a dump's values."""
    weights = dict(np.load("q.npz"))
    weights["mid.input_range"] *= factor
    np.savez("q.npz", **weights)
    cli("run", *IN_INT8[1:5], "--tap", "all", "-o", "exact.npz")
    report = cli(*IN_INT8, "--against", "exact.npz", code=int(verdict == "mismatch")).json
    assert report["verdict"] == verdict
    assert {cause for tensor in report["tensors"] for cause in tensor["causes"]} <= {"unknown"}
