"""Each layer's bound is wide enough for honest arithmetic, and tight enough for a small fault."""

import numpy as np
import pytest
import torch
from support.networks import load, scattered

from spcli.diff import gradients
from spcli.diff.replay import with_values

CONV = {"name": "conv", "op": "subm_conv", "out": 12, "kernel": [3, 1, 2], "bias": True}
GATE = {"op": "multiply", "from": ["conv", "gate"]}
ENDINGS = {
    "multiply": [{"name": "gate", "op": "linear", "out": 1}, GATE],
    "multiply by a pool": [{"name": "gate", "op": "global_pool"}, GATE],
    "layer_norm": [{"op": "layer_norm"}],
    "gelu": [{"op": "gelu"}],
    "silu": [{"op": "silu"}],
    "clamp": [{"op": "clamp", "min": -1, "max": 1.5}],
    "slice_channels": [{"op": "slice_channels", "start": 2, "stop": 9}],
    "sum_channels": [{"op": "sum_channels", "group": 3}],
    "densify": [{"op": "densify"}],
}
TENSOR = scattered(0, 120, (7, 6, 5), 5, batch=2, bounded=True)


def model_with(ending, **options):
    *before, last = ENDINGS[ending]
    first = {"op": "linear", "out": 5}  # A network's first layer stays in fp32.
    return load([first, CONV, *before, {"name": "last", **last}], **options)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_no_false_alarm_against_dense(ending):
    assert model_with(ending).diff(TENSOR, "dense", grad=True).agrees
    for precision in ("fp16", "bf16"):
        assert model_with(ending, precision=precision).diff(TENSOR, "dense").agrees


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("precision", "fault"), [("fp32", 1e-4), ("fp16", 0.05), ("bf16", 0.5)])
def test_one_wrong_value_passes_no_bound(ending, precision, fault):
    model = model_with(ending)
    dtype = {"fp32": torch.float32, "fp16": torch.half, "bf16": torch.bfloat16}[precision]
    saved = {
        name: (tensor.coords, torch.tensor(tensor.features).to(dtype).float().numpy())
        for name, tensor in model_with(ending, precision=precision).run(TENSOR, "all").items()
    }
    assert model.diff(TENSOR, saved, their_precision=precision).agrees
    fused = {"0": saved["0"], "last": saved["last"]}
    assert model.diff(TENSOR, fused, their_precision=precision).agrees
    values = saved["last"][1]
    values.flat[np.abs(values).argmax()] *= 1 + fault
    report = model.diff(TENSOR, saved, their_precision=precision)
    assert (report.first_difference, report.verdict) == ("last", "mismatch")


def test_the_tanh_form_of_gelu_is_a_mismatch():
    model = model_with("gelu")
    given = model.run(TENSOR, "conv")["conv"]
    for form, verdict in (("none", "rounding"), ("tanh", "mismatch")):
        result = torch.nn.functional.gelu(torch.tensor(given.features), approximate=form)
        report = model.diff(TENSOR, {"conv": given, "last": (given.coords, result)})
        assert report.verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_one_wrong_gradient_passes_no_bound(monkeypatch, ending):
    layer_gradients = gradients.layer_gradients

    def faulty(side, *arguments):
        found = layer_gradients(side, *arguments)
        for key, tensor in found.items() if hasattr(side, "oracle") else ():
            values = tensor.features.copy()
            values.flat[np.abs(values).argmax()] *= 1.005
            found[key] = with_values(tensor, values)
        return found

    monkeypatch.setattr(gradients, "layer_gradients", faulty)
    _, *rows = model_with(ending).diff(TENSOR, "dense", taps="last", grad=True).tensors
    assert {row.verdict for row in rows} == {"mismatch"}
