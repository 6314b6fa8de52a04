"""Each cause is planted, and must be found at the right layer."""

import numpy as np
import pytest
from support import oracle
from support.diffing import DIFF, OtherEngine, each_row, first_of, narrow, save_dump
from support.networks import scattered


@pytest.fixture
def engine():
    return OtherEngine()


@pytest.fixture(params=["diff", "compare"])
def against(request, cli):
    """Either command's report on a dump."""

    def report(tensors, *flags, code=1):
        save_dump("dump.npz", tensors)
        if request.param == "diff":
            return cli(*DIFF, "--against", "dump.npz", "--json", *flags, code=code).json
        cli("run", *DIFF[1:], "--tap", "all", "-o", "ours.npz")
        return cli("compare", "ours.npz", "dump.npz", "--json", *flags, code=code).json

    return report


def diffed(cli, tensors, *flags, code=1):
    return cli(*DIFF, "--against", save_dump("dump.npz", tensors), "--json", *flags, code=code).json


def with_nan(values):
    values = values.copy()
    values[3, 1], values[9, 0] = np.nan, np.inf
    return values


EDITS = {
    "axis_order": lambda c, v: (c[:, [0, 3, 2, 1]], v),
    "batch_column": lambda c, v: (c[:, [1, 2, 3, 0]], v),
    "coordinate_offset": lambda c, v: (np.add(c, [0, 1, -7, 0]), v),
    "coordinate_scale": lambda c, v: (c * [1, 2, 2, 2], v),
    "duplicate_sites": lambda c, v: (np.vstack([c, c[5:9]]), np.vstack([v, v[5:9]])),
    "missing_sites": lambda c, v: (c[7:], v[7:]),
    "channel_order": lambda c, v: (c, v[:, [2, 0, 1, 3, 5, 4]]),
    "channel_offset": lambda c, v: (c, v + np.float32([0, 0.02, -3, 0, 0.5, 1])),
    "non_finite": lambda c, v: (c, with_nan(v)),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", EDITS)
def test_an_edited_tensor(engine, against, cause):
    tensors = engine.run()
    tensors["down"] = EDITS[cause](*tensors["down"])
    report = against(tensors)
    assert first_of(report) == ("down", "mismatch", {cause})
    assert [t["name"] for t in report["tensors"] if t["remarks"]] == []
    assert report["tensors"][-1]["verdict"] == "rounding"


@pytest.mark.slow
@pytest.mark.parametrize("layout", list(EDITS)[:4])
@pytest.mark.parametrize("fault", list(EDITS)[4:])
def test_a_layout_does_not_hide_a_second_fault(engine, against, layout, fault):
    edited = EDITS[layout](*EDITS[fault](*engine.run()["down"]))
    assert first_of(against({"down": edited})) == ("down", "mismatch", {layout, fault})


def test_rows_in_another_order_are_harmless(engine, against):
    report = against({name: (c[::-1], v[::-1]) for name, (c, v) in engine.run().items()}, code=0)
    assert (report["verdict"], report["first_difference"]) == ("rounding", None)
    assert {tuple(tensor["causes"]) for tensor in report["tensors"]} == {("row_order",)}


@pytest.mark.slow
def test_a_whole_foreign_layout_detected_and_declared(cli, engine, against):
    def foreign(tensors):
        scales = {"down": 2, "head": 2}
        return {
            f"x_{name}": (np.column_stack([c[:, :0:-1] * scales.get(name, 1), c[:, 0]]), v)
            for name, (c, v) in tensors.items()
        }

    names = [word for name in ["input", *engine.layers] for word in ("--map", f"x_{name}={name}")]
    flags = ["--their-axes", "zyx", "--their-batch", "last", "--their-scale", "stride", *names]
    tensors = engine.run()
    last = against(foreign(tensors), *names)["tensors"][-1]
    assert set(last["causes"]) == {"axis_order", "batch_column", "coordinate_scale"}
    assert against(foreign(tensors), *flags, code=0)["verdict"] == "rounding"
    tensors["head"][1][4, 2] += 0.1
    assert first_of(against(foreign(tensors), *flags)) == ("head", "mismatch", set())
    assert "Beyond that" in against(foreign(tensors), *names)["tensors"][-1]["remarks"][0]
    shown = cli(*DIFF, "--against", "dump.npz", *names, code=1).out
    assert "Apart from the layout, the first difference is at 'head'" in shown


def test_on_a_full_grid_only_the_values_show_the_axis_order(against):
    engine = OtherEngine(tensor=scattered(0, 3000, (5, 5, 5), 3))
    assert len(engine.tensor) == 125
    assert first_of(against({"stem": EDITS["axis_order"](*engine.run()["stem"])})) == (
        *("stem", "mismatch"),
        {"axis_order"},
    )


def test_sites_on_one_side_are_counted(engine, against):
    coords, values = engine.run()["head"]
    coords = np.vstack([coords[3:], [[1, 40, 40, 40]]])
    (tensor,) = against({"head": (coords, np.vstack([values[3:], values[:1]]))})["tensors"]
    assert (tensor["only_a"], tensor["only_b"], tensor["verdict"]) == (3, 1, "mismatch")


WEIGHT_FAULTS = [
    ("kernel_flip", "mid.weight", lambda w: w[:, :, ::-1, ::-1, ::-1]),
    ("kernel_flip", "down.weight", lambda w: w[:, :, :, ::-1]),
    ("kernel_axis_order", "mid.weight", lambda w: w.swapaxes(2, 4)),
    ("kernel_axis_order", "mid.weight", lambda w: w.transpose(0, 1, 3, 4, 2)),
    ("kernel_axis_order", "down.weight", lambda w: w.swapaxes(2, 4).reshape(w.shape)),
    ("weight_transposed", "mid.weight", lambda w: w.swapaxes(0, 1)),
    ("weight_transposed", "head.weight", lambda w: w.reshape(6, 5).T),
    ("channel_offset", "mid.bias", np.zeros_like),
]


@pytest.mark.slow
@pytest.mark.parametrize(("cause", "key", "change"), WEIGHT_FAULTS)
def test_misread_weights(cli, engine, cause, key, change):
    tensors, layer = engine.run({key: change(engine.weights[key])}), key.partition(".")[0]
    report = diffed(cli, tensors)
    assert first_of(report) == (layer, "mismatch", {cause})
    assert [t["name"] for t in report["tensors"] if t["verdict"] == "mismatch"] == [layer]
    assert report["tensors"][-1]["drift"] > 1e-3

    only_last = diffed(cli, {"head": tensors["head"]})
    assert first_of(only_last) == ("head", "mismatch", {cause})
    assert "between 'input' and 'head'" in cli(*DIFF, "--against", "dump.npz", code=1).out


def test_a_flip_behind_a_layout_and_a_relu(cli, engine):
    tensors = engine.run({"mid.weight": engine.weights["mid.weight"][:, :, ::-1, ::-1, ::-1]})
    report = diffed(cli, {name: EDITS["axis_order"](*tensors[name]) for name in ("stem", "act")})
    assert [set(t["causes"]) for t in report["tensors"]] == [
        {"axis_order"},
        {"axis_order", "kernel_flip"},
    ]
    assert report["tensors"][1]["bounded"]


@pytest.mark.slow
@pytest.mark.parametrize("merge", [sum, lambda rows: rows[0], lambda rows: rows[-1]])
def test_batch_leak(cli, engine, merge):
    def leak(tensor):
        rows = {}
        for site in tensor.rows:
            here = [tensor.rows[(b, *site[1:])] for b in (0, 1) if (b, *site[1:]) in tensor.rows]
            rows |= {(b, *site[1:]): merge(here) for b in (0, 1)}
        return oracle.Tensor(rows, None, 3)

    def own_sites(tensor):
        sites = map(tuple, engine.tensor.coords.tolist())
        return oracle.Tensor({site: tensor.rows[site] for site in sites}, None, 3)

    tensors = engine.run(before=leak, after=own_sites, at=["mid"])
    assert first_of(diffed(cli, tensors)) == ("mid", "mismatch", {"batch_leak"})


def rounded_operands(engine, precision, at, **more):
    keys = [key for key in engine.weights if key.partition(".")[0] in at]
    keys = [key for key in keys if precision != "tf32" or key.endswith("weight")]
    weights = {key: narrow(engine.weights[key], precision) for key in keys}
    return engine.run(weights, before=each_row(lambda row: narrow(row, precision)), at=at, **more)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize("kept", [["stem", "mid", "act"], ["stem", "act"]])
def test_a_low_precision(cli, engine, precision, kept):
    if precision == "tf32":
        tensors = rounded_operands(engine, precision, ["mid"])
    else:
        stored = each_row(lambda row: narrow(row, precision))
        tensors = rounded_operands(engine, precision, ["mid", "norm", "act"], after=stored)
    tensors = {name: tensors[name] for name in kept}
    assert first_of(diffed(cli, tensors)) == (kept[1], "precision", {precision})
    assert diffed(cli, tensors, "--allow", code=0)["verdict"] == "precision"
    assert diffed(cli, tensors, "--their-precision", precision, code=0)["verdict"] == "rounding"

    tensors[kept[1]][1][17] *= 0.5  # Rounding is no cover for a lost update.
    for flags in ([], ["--allow"], ["--their-precision", precision]):
        assert first_of(diffed(cli, tensors, *flags))[:2] == (kept[1], "mismatch")


@pytest.mark.slow
def test_tf32_is_found_inside_the_bound(cli):
    layer = {"name": "wide", "op": "subm_conv", "from": ["input"], "out": 16, "kernel": 3}
    engine = OtherEngine([layer], scattered(0, 200, (5, 4, 3), 256))
    report = diffed(cli, rounded_operands(engine, "tf32", ["wide"]))
    assert report["tensors"][-1]["error_over_bound"] < 1
    assert first_of(report) == ("wide", "precision", {"tf32"})


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_values_saved_in_a_low_precision(engine, against, precision):
    tensors = {name: (c, narrow(v, precision)) for name, (c, v) in engine.run().items()}
    report = against(tensors)
    assert first_of(report) == ("input", "precision", {precision})
    assert report["verdict"] == "precision"
    assert against(tensors, "--their-precision", precision, code=0)["verdict"] == "rounding"


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda v: v * 1.002 + 0.001,
        lambda v: v + 0.002 * (np.arange(5) == 2) * np.cos(v * 999),
        np.zeros_like,
    ],
)
def test_a_small_error_with_a_pattern_is_no_precision(engine, against, change):
    coords, values = engine.run()["head"]
    assert first_of(against({"head": (coords, change(values))})) == ("head", "mismatch", set())


def test_other_weights_have_no_known_cause(cli, engine):
    report = diffed(cli, engine.run({"mid.weight": np.roll(engine.weights["mid.weight"], 1)}))
    assert first_of(report) == ("mid", "mismatch", set())


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--their-axes zyx", "axis_order"),
        ("--their-axes yzx", "axis_order"),
        ("--their-batch last", "batch_column"),
        ("--their-batch none", "batch_column"),
        ("--their-scale 0.5", "coordinate_scale"),
    ],
)
def test_a_declared_layout_that_is_itself_the_cause(engine, against, flag, cause):
    report = against({name: engine.run()[name] for name in ("mid", "down")}, *flag.split())
    for tensor in report["tensors"]:
        assert (tensor["causes"], tensor["remarks"]) == ([cause], [])
        assert tensor["mends"][0].endswith(f"{flag} is wrong: remove it.")


def test_a_wrong_declaration_gets_the_one_that_works(engine, against):
    coords, values = engine.run()["down"]
    dump = {"down": (coords[:, [0, 2, 3, 1]] * [1, 2, 2, 2], values)}
    (tensor,) = against(dump, "--their-axes", "zyx", "--their-scale", "stride")["tensors"]
    assert tensor["mends"] == [
        "B's axes are y, z, x, so --their-axes zyx is wrong: make it --their-axes yzx."
    ]
    against(dump, "--their-axes", "yzx", "--their-scale", "stride", code=0)


def test_other_declarations_that_are_themselves_the_cause(cli, engine):
    cli("run", *DIFF[1:], "-o", "ours.npz")
    cli("run", *DIFF[1:], "--precision", "bf16", "-o", "bf16.npz")
    coords, values = engine.run()["head"]
    grid = np.zeros((2, 9, 8, 7, 5), np.float32)
    grid[tuple(coords.T)] = values
    np.save("dense.npy", grid)
    for command in ((*DIFF, "--against"), ("compare", "ours.npz")):
        for arguments, code in (
            (("bf16.npz", "--their-precision", "fp32"), 1),
            (("ours.npz", "--map", "*=x.*"), 2),
            (("ours.npz", "--their-scale", "7"), 2),
            (("dense.npy", "--their-channels", "first"), 1),
        ):
            done = cli(*command, *arguments, code=code)
            assert "remove it" in done.out + done.err, arguments
