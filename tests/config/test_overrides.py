"""Overrides of one layer, wherever the config makes it."""

import pytest
from support.networks import load, scattered, weights_of

from spcli.errors import SpcliError
from spcli.interop.configs import load_config


def layers_of(*overrides):
    return {layer["name"]: layer for layer in load_config("second", overrides).resolved()["layers"]}


def test_one_layer_inside_a_block_changes_alone():
    before, after = layers_of(), layers_of("layers.conv2.1.0.dilation=2", "layers.conv1.0.1.eps=1")
    before["conv2.1.0"]["dilation"], before["conv1.0.1"]["eps"] = 2, 1
    assert after == before


def test_an_inner_layer_is_skipped_or_gets_another_op():
    changes = ("conv2.0.2.when=false", "conv2.1.1.op=relu", "conv2.1.1.eps=null")
    layers = layers_of(*(f"layers.{change}" for change in changes))
    assert "conv2.0.2" not in layers
    assert layers["conv2.1.0"]["from"] == ["conv2.0.1"]
    assert layers["conv2.1.1"] == {"op": "relu", "name": "conv2.1.1", "from": ["conv2.1.0"]}


def test_an_unknown_layer_is_refused():
    with pytest.raises(SpcliError, match=r"there is no layer 'conv2\.7\.0'"):
        layers_of("layers.conv2.7.0.dilation=2")


def test_a_stored_bias_can_be_left_out_on_purpose():
    layers, tensor = (
        [{"name": "c", "op": "linear", "out": 2, "bias": True}],
        scattered(0, 9, (4, 4), 2),
    )
    model = load(layers)
    with_bias, weights = model.run(tensor)["c"].features, weights_of(model)
    with pytest.warns(match="c.bias"):
        without = load(layers, weights, overrides=["layers.c.bias=false"]).run(tensor)["c"].features
    assert without + weights["c.bias"] == pytest.approx(with_bias, abs=1e-6)
