"""Faults that are on no list: found among neighbouring configs, or by fitting the weights."""

import shlex

import numpy as np
import pytest
from support.diffing import DIFF, LAYERS, OtherEngine, save_dump
from support.faults import FAULTS, outcome, planted
from support.networks import load, scattered, weights_of

import spcli

pytestmark = pytest.mark.filterwarnings("ignore:.*the config does not use")
QUICK = ("dilation", "residual", "centre")


@pytest.mark.parametrize(
    "fault", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FAULTS]
)
def test_a_fault_in_a_random_network(fault):
    result, first = outcome(planted([1, list(FAULTS).index(fault)], fault))
    assert result == "found", first


def test_the_printed_command_confirms_two_faults(cli):
    engine = OtherEngine()
    engine.layers["stem"] = engine.layers["stem"] | {"dilation": 2}
    engine.layers["act"] = engine.layers["act"] | {"op": "leaky_relu", "slope": 0.15}
    tensors = engine.run()
    dump = save_dump("dump.npz", {name: tensors[name] for name in ("mid", "head")})
    report = load(LAYERS, engine.weights).diff(engine.tensor, dump)
    assert (report["mid"].layers, report["head"].layers) == (["stem"], ["act"])
    assert report["mid"].reproduce == ["layers.stem.dilation=2"]
    assert report["head"].reproduce[1:] == ["layers.act.op=leaky_relu", "layers.act.slope=0.15"]
    shown = cli(*DIFF, "--against", dump, code=1).out
    command = shown.partition("To confirm, run: ")[2].splitlines()[0]
    assert "Verdict: rounding" in cli(*shlex.split(command)[1:]).out


@pytest.mark.slow
def test_a_fault_inside_a_block_is_found_on_a_patch_of_a_real_scan():
    ours = spcli.Model.load("second", seed=0)
    tensor = ours.voxelize(spcli.read_cloud("sample:street")).tensor
    change = ["layers.conv2.1.2.when=false"]
    theirs = spcli.Model.load("second", seed=0, overrides=change).run(tensor)["conv_out"]
    assert ours.diff(tensor, {"conv_out": theirs})["conv_out"].reproduce == change


@pytest.mark.parametrize(
    ("cause", "says", "change"),
    [
        (
            "weight_order",
            "channels 0, 1, 2, 3, 4, 5, 6, 7 and 12 more from 19, 0,",
            lambda w: np.roll(w, 1, axis=1),
        ),
        (
            "other_weights",
            "for 3 of the 240 weights in 'c', first at [1, 4, 0, 0, 0]",
            lambda w: w + (np.arange(240) // 3 == 24).reshape(w.shape),
        ),
    ],
)
def test_weights_are_solved_for_through_a_norm_and_a_relu(cause, says, change):
    conv = {"name": "c", "op": "subm_conv", "out": 4, "kernel": [3, 1, 1]}
    layers, tensor = [conv, {"op": "batch_norm"}, {"op": "relu"}], scattered(0, 900, (12, 9, 9), 20)
    ours = load(layers, sections={"input": {"channels": 20, "axes": 3}})
    weights = weights_of(ours)
    theirs = load(layers, weights | {"c.weight": change(weights["c.weight"])})
    (finding,) = ours.diff(tensor, theirs.run(tensor)).tensors
    assert (finding.causes, finding.layers, finding.reproduce) == ([cause], ["c"], [])
    assert says in finding.mends[0]


def test_a_malformed_tensor_is_a_finding_and_the_rest_is_judged():
    engine = OtherEngine()
    right = engine.run()
    saved = right | {"down": (right["act"][0], right["down"][1][::-1])}
    saved["head"] = right["head"][0], 2 * right["head"][1]
    reports = (
        (load(LAYERS).diff(engine.tensor, saved), "B", "act"),
        (spcli.compare(right, saved), "B", "input"),
        (spcli.compare(saved, right), "A", "input"),
    )
    for report, side, owner in reports:
        assert {t.name: t.causes for t in report.tensors if t.differs} == {
            "down": ["row_count"],
            "head": ["scale"],
        }
        counts = f"{len(right['act'][0])} coordinates, but {len(right['down'][0])} rows"
        assert report["down"].mends[0].startswith(f"{side} has {counts}")
        assert f"those of '{owner}'. The features have the right values" in report["down"].mends[0]
