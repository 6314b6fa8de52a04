"""A cause is named where correcting for it removes the difference, and nowhere else."""

import numpy as np
import pytest
from support.diffing import DIFF, LAYERS, OtherEngine, each_row, narrow, save_dump
from support.networks import load, scattered, seeds, weights_of

import spcli


def first(report):
    """The first difference's name and causes, with `unknown` as the table shows it."""
    tensor = report[report.first_difference]
    assert tensor.verdict == "mismatch"
    causes = {*tensor.causes, "unknown"} if tensor.remarks else set(tensor.causes)
    return tensor.name, causes


def fix(report):
    return report[report.first_difference].mends[-1]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("engine"))
        made = OtherEngine()
        made.model, made.right = load(LAYERS), made.run()
    return made


def to_int8(values, axis=None):
    step = np.abs(values).max(axis=axis) / 127
    return np.rint(values / step) * step


def to_uint8(values):
    low, step = values.min(), np.ptp(values) / 255
    return np.rint((values - low) / step) * step + low


def shuffled(values):
    return np.random.default_rng(1).permutation(values)


def padded(coords, values, rows, filler):
    ends = ((0, rows), (0, 0))
    return np.pad(coords, ends, constant_values=filler), np.pad(values, ends)


def zeroed(values, rows):
    values = values.copy()
    values[rows] = 0
    return values


EDITS = [
    ("int8", lambda c, v: (c, to_int8(v))),
    ("int8", lambda c, v: (c, to_int8(v, axis=0))),
    ("int8", lambda c, v: (c, to_uint8(v))),
    ("int8", lambda c, v: (c, narrow(to_int8(v), "fp16"))),
    ("int8", lambda c, v: (c, np.clip(np.rint(v * 128), -128, 127) / 128)),
    ("int8", lambda c, v: (c, np.trunc(v * 20) / 20)),
    ("rows_misaligned", lambda c, v: (shuffled(c), v)),
    ("rows_misaligned", lambda c, v: (c, np.roll(v, 1, axis=0))),
    ("rows_misaligned", lambda c, v: (c, v[[5, 1, 2, 3, 4, 0, *range(6, len(v))]])),
    ("padded_rows", lambda c, v: padded(c, v, 5000, 0)),
    ("padded_rows", lambda c, v: padded(c, v, 1, 0)),
    ("padded_rows", lambda c, v: padded(c, v, 9, -1)),
    ("padded_rows", lambda c, v: (np.vstack([c, c[:7] + 50]), padded(c, v, 7, 0)[1])),
    ("clipped", lambda c, v: (c, np.minimum(v, np.quantile(v, 0.97)))),
    ("clipped", lambda c, v: (c, np.clip(v, -0.5, 1))),
    ("zero_rows", lambda c, v: (c, zeroed(v, slice(-20, None)))),
    ("zero_rows", lambda c, v: (c, zeroed(v, [v.sum(axis=1).argmax()]))),
    ("scale", lambda c, v: (c, v * 1.002)),
    ("scale", lambda c, v: (c, v / -255)),
]


@pytest.mark.parametrize(("cause", "edit"), EDITS)
def test_a_fault_that_the_values_show(engine, cause, edit):
    for layer in ("mid", "act"):
        right, wrong = {layer: engine.right[layer]}, {layer: edit(*engine.right[layer])}
        reports = [spcli.compare(right, wrong), spcli.compare(wrong, right)]
        for saved in (engine.right, {"stem": engine.right["stem"]}, {}):
            reports.append(engine.model.diff(engine.tensor, saved | wrong))
        assert [first(report) for report in reports] == [(layer, {cause})] * 5
        if cause not in ("scale", "rows_misaligned"):
            assert [fix(report)[0] for report in reports[:3]] == ["B", "A", "B"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "edit"), [EDITS[i] for i in (0, 6, 9, 14, 15)] + [("scale", lambda c, v: (c, v * 3))]
)
def test_the_same_in_half_precision_declared_or_not(engine, cause, edit):
    coords, values = engine.right["mid"]
    coords, values = edit(coords, narrow(values, "fp16"))
    saved = {"stem": engine.right["stem"], "mid": (coords, narrow(values, "fp16"))}
    for precision in ("fp16", None):
        for report in (
            spcli.compare(engine.right, saved, their_precision=precision),
            engine.model.diff(engine.tensor, saved, their_precision=precision),
        ):
            assert first(report)[1] - {"fp16"} == {cause}


def test_allow_does_not_accept_int8(cli):
    tensors = OtherEngine().run()
    tensors["mid"] = tensors["mid"][0], to_int8(tensors["mid"][1])
    shown = cli(*DIFF, "--against", save_dump("dump.npz", tensors), "--allow", code=1).out
    assert "Cause: int8" in shown
    assert "Verdict: mismatch" in shown


def test_a_fault_made_in_saving_is_named_at_every_layer(engine):
    saved = {name: (coords, shuffled(values)) for name, (coords, values) in engine.right.items()}
    report = engine.model.diff(engine.tensor, saved)
    # A layer on single rows gives the same misaligned result from the misaligned input.
    differing = {t.name: t.causes for t in report.tensors if t.verdict == "mismatch"}
    assert differing == {name: ["rows_misaligned"] for name in ("input", "stem", "mid", "down")}


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "declared"), [("fp16", None), ("bf16", "bf16")])
def test_misaligned_rows_among_many_that_are_nearly_equal(stored, declared):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((40, 16))[rng.integers(40, size=20_000)]
    values += 0.01 * rng.standard_normal(values.shape)
    coords = np.argwhere(np.ones((1, 200, 100)))
    theirs = coords, narrow(shuffled(values), stored)
    report = spcli.compare((coords, values), theirs, their_precision=declared)
    assert first(report)[1] - {stored} == {"rows_misaligned"}


def test_misaligned_rows_are_not_called_harmless(engine):
    coords, values = engine.right["mid"]
    report = spcli.compare((coords, values), (shuffled(coords), values * np.cos(values)))
    assert first(report) == ("tensor", {"unknown"})


def test_padding_behind_a_layout(engine):
    coords, values = engine.right["mid"]
    report = spcli.compare((coords, values), padded(coords[:, [0, 3, 2, 1]], values, 3000, 0))
    assert first(report)[1] == {"axis_order", "padded_rows"}


def test_real_rows_of_zeros_are_no_padding():
    coords, values = [[0, 3, 1], [0, 1, 2], [0, 2, 2], [0, 0, 0]], [[1.0], [2], [0], [0]]
    assert spcli.compare(spcli.SparseTensor(coords, values), (coords, values)).agrees


def with_setting(engine, layer, **settings):
    before = engine.layers[layer]
    engine.layers[layer] = before | settings
    try:
        return engine.run()
    finally:
        engine.layers[layer] = before


def in_training(engine):
    given = np.float64(engine.right["mid"][1])
    return engine.run({"norm.running_mean": given.mean(0), "norm.running_var": given.var(0)})


def with_weight(engine, change):
    return engine.run({"mid.weight": change(engine.weights["mid.weight"].copy())})


def without_tap(weight, tap):
    weight[(..., *tap)] = 0
    return weight


def int8_products(engine):
    weight = engine.weights["mid.weight"]
    step = np.abs(engine.right["stem"][1]).max() / 127
    quantized = to_int8(weight.reshape(8, -1).T, axis=0).T.reshape(weight.shape)
    rounding = each_row(lambda row: np.rint(row / step) * step)
    return engine.run({"mid.weight": quantized}, before=rounding, at=["mid"])


LAYER_FAULTS = [
    ("norm_eps", "norm", "eps 0.001,", lambda e: with_setting(e, "norm", eps=1e-3)),
    ("norm_eps", "norm", "eps 0.025,", lambda e: with_setting(e, "norm", eps=0.025)),
    ("norm_training", "norm", "eval()", in_training),
    (
        "missing_tap",
        "mid",
        "[0, 2, 1]",
        lambda e: with_weight(e, lambda w: without_tap(w, (0, 2, 1))),
    ),
    ("scale", "mid", "0.25 times", lambda e: with_weight(e, lambda w: w / 4)),
    ("int8", "mid", "int8", int8_products),
    (
        "clipped",
        "act",
        "at 0.7",
        lambda e: e.run(after=each_row(lambda r: r.clip(0, 0.7)), at=["act"]),
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("cause", "layer", "says", "make"), LAYER_FAULTS)
def test_a_fault_in_a_layer_whatever_the_dump_holds(engine, cause, layer, says, make):
    tensors = make(engine)
    for kept, named in ((tensors, layer), (["stem", "act"], "act"), (["head"], "head")):
        report = engine.model.diff(engine.tensor, {name: tensors[name] for name in kept})
        assert first(report) == (named, {cause})
        assert says in fix(report)
        assert [t.name for t in report.tensors if t.verdict == "mismatch"] == [named]


@pytest.mark.slow
@pytest.mark.parametrize("op", ["batch_norm", "layer_norm"])
@pytest.mark.parametrize(("ours", "theirs"), [(1e-5, 1e-3), (1e-3, 1e-5), (0, 1.05e-3), (1e-3, 0)])
def test_another_eps_is_found_even_inside_a_long_sums_bound(op, ours, theirs):
    def model(eps):
        conv = {"op": "subm_conv", "out": 8, "kernel": 3}
        return load([conv, {"op": op, "eps": eps}, {"name": "act", "op": "relu"}])

    tensor = scattered(0, 200, (5, 4, 3), 128)
    report = model(ours).diff(tensor, model(theirs).run(tensor))
    assert first(report) == ("act", {"norm_eps"})
    assert f"eps {theirs:g}," in fix(report)


def test_a_missing_tap_of_a_large_kernel():
    layers, tensor = (
        [{"name": "c", "op": "subm_conv", "out": 3, "kernel": [7, 5, 4]}],
        scattered(0, 300, (9, 8, 7), 2),
    )
    ours = load(layers, sections={"input": {"channels": 2, "axes": 3}})
    theirs = load(layers, {"c.weight": without_tap(weights_of(ours)["c.weight"], (1, 3, 2))})
    report = ours.diff(tensor, theirs.run(tensor))
    assert first(report) == ("c", {"missing_tap"})
    assert "[1, 3, 2]" in fix(report)


def test_tensors_that_vary_little_are_not_alike_for_that():
    rng, coords = np.random.default_rng(0), np.argwhere(np.ones((1, 40, 30)))
    a, b = (rng.normal(rng.normal(mean, 0.2, 16), 0.02, (1200, 16)) for mean in (1.5, 0))
    for precision in (None, "fp16", "bf16"):
        report = spcli.compare((coords, a), (coords, b), their_precision=precision)
        assert first(report) == ("tensor", {"unknown"})


def noise(rng, values, size):
    return values + size * values.std() * rng.standard_normal(values.shape)


UNRELATED = [
    lambda rng, v: noise(rng, v, 0.1),
    lambda rng, v: noise(rng, np.zeros_like(v) + v.mean(), 1) + noise(rng, v, 1) - v,
    lambda rng, v: np.tanh(v),
    lambda rng, v: v * np.abs(v),
    lambda rng, v: v * rng.uniform(0.5, 2, (len(v), 1)),
    lambda rng, v: rng.permuted(v, axis=0),
    lambda rng, v: v * (rng.random(v.shape) > 0.1),
    lambda rng, v: np.rint(v / np.abs(v).max() * 7) * np.abs(v).max() / 7,  # Four bits.
    lambda rng, v: np.where(v == v.max(), 0.9 * v, v),
    # Near misses: a known fault, and then one more.
    lambda rng, v: noise(rng, v * 3, 0.01),
    lambda rng, v: noise(rng, v + 5, 0.01),
    lambda rng, v: noise(rng, np.roll(v, 1, axis=1), 0.01),
    lambda rng, v: noise(rng, rng.permutation(v), 0.01),
    lambda rng, v: zeroed(np.tanh(v), slice(-9, None)),
    lambda rng, v: np.minimum(noise(rng, v, 0.1), 1),
    lambda rng, v: to_int8(np.tanh(v)),
    lambda rng, v: v[rng.integers(len(v), size=len(v))],
]


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_unrelated_faults_get_unknown(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([3, 8, 20]))
    conv = {"op": "subm_conv", "out": width, "kernel": [3, 1, 2], "bias": True}
    layers = [conv, {"op": "batch_norm"}, {"op": "leaky_relu"}, {**conv, "name": "last"}]
    model = load(layers[rng.choice([0, 3]) :], seed=seed)
    tensor = scattered(seed, int(rng.choice([30, 200, 600])), (14, 12, 9), width, batch=2)
    right = model.run(tensor)["last"]
    for index, fault in enumerate(UNRELATED):
        wrong = right.coords, np.float32(fault(rng, np.float64(right.features)))
        reports = (
            spcli.compare(right, wrong),
            spcli.compare(wrong, right),
            model.diff(tensor, wrong),
        )
        assert [first(report)[1] for report in reports] == [{"unknown"}] * 3, index


def test_noise_beyond_bf16_in_one_layer_is_no_precision(engine):
    coords, values = engine.right["mid"]
    noisy = {"mid": (coords, noise(np.random.default_rng(0), values, 0.02))}
    assert first(engine.model.diff(engine.tensor, engine.right | noisy)) == ("mid", {"unknown"})
