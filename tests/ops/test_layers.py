"""Cases that are worked by hand. The random networks test every layer against an oracle."""

import numpy as np
import pytest
from support.networks import DEVICES, load, run_layer, write_config

import spcli
from spcli.ops import layer_types
from spcli.ops.layer import SiteWise

SITES = [[0, 0, 1], [0, 2, 0], [2, 1, 1]]
ROWS = [[1, -2, 3, 6], [0, 4, -1, 1], [5, 5, 5, 5]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"op": "clamp", "min": 0.5}, [[1, 0.5, 3, 6], [0.5, 4, 0.5, 1], [5, 5, 5, 5]]),
        ({"op": "clamp", "min": -1, "max": 4}, [[1, -1, 3, 4], [0, 4, -1, 1], [4, 4, 4, 4]]),
        ({"op": "slice_channels", "start": 1, "stop": 3}, [[-2, 3], [4, -1], [5, 5]]),
        ({"op": "slice_channels", "start": -1}, [[6], [1], [5]]),
        ({"op": "sum_channels", "group": 2}, [[-1, 9], [4, 0], [10, 10]]),
    ],
)
def test_a_function_of_each_row(layer, expected, device):
    assert run_layer(layer, SITES, ROWS, device=device).features.tolist() == expected


def test_layer_norm_takes_each_sites_own_mean_and_deviation():
    rows, layer = [[1, 7], [4, 4], [9, 1]], {"op": "layer_norm", "eps": 16}
    found = run_layer(layer, SITES, rows, weight=[10, 5], bias=[1, -1]).features
    root = 4 / 32**0.5
    np.testing.assert_allclose(found, [[-5, 2], [1, -1], [1 + 10 * root, -1 - 5 * root]], 1e-6)


@pytest.mark.parametrize("order", [1, -1])
def test_multiply_broadcasts_a_channel_and_a_samples_row(order):
    layers = [
        {"name": "one", "op": "slice_channels", "stop": 1},
        {"name": "by_site", "op": "multiply", "from": ["input", "one"][::order]},
        {"name": "top", "op": "global_pool", "reduce": "max", "from": "input"},
        {"name": "gate", "op": "clamp", "max": 5},
        {"name": "by_sample", "op": "multiply", "from": ["input", "gate"][::order]},
    ]
    found = load(layers).run(spcli.SparseTensor(SITES, ROWS, (3, 2)), ["by_site"])
    assert found["by_site"].features.tolist() == [[1, -2, 3, 6], [0] * 4, [25] * 4]
    assert found["by_sample"].features.tolist() == [[1, -8, 9, 30], [0, 16, -3, 5], [25] * 4]
    assert (found["by_sample"].coords.tolist(), found["by_sample"].shape) == (SITES, (3, 2))


def test_multiply_refuses_rows_that_lie_on_other_sites():
    wide = {"name": "wide", "op": "max_pool", "kernel": 3, "padding": 1}
    model = load([wide, {"name": "gate", "op": "multiply", "from": ["input", "wide"]}])
    with pytest.raises(spcli.SpcliError, match="layer 'gate': multiply needs equal sites"):
        model.run(spcli.SparseTensor(SITES, ROWS))


def test_densify_fills_the_grid_of_each_sample_that_has_a_site():
    found = run_layer({"op": "densify"}, SITES, [[1], [2], [3]], (3, 2))
    assert found.coords[:, 0].tolist() == [0] * 6 + [2] * 6
    assert found.features.reshape(2, 3, 2).tolist() == [
        [[0, 1], [0, 0], [2, 0]],
        [[0, 0], [0, 3], [0, 0]],
    ]


@pytest.mark.parametrize(
    ("layer", "says"),
    [
        ({"op": "clamp"}, "no limit"),
        ({"op": "clamp", "min": 2, "max": 1}, "above the 'max'"),
        ({"op": "slice_channels", "start": 2, "stop": 2}, "not a range"),
        ({"op": "slice_channels", "stop": 5}, "not a range of the input's 4"),
        ({"op": "sum_channels", "group": 3}, "groups of 3"),
        ({"op": "densify"}, "bounded grid"),
        ({"op": "multiply", "from": ["input", "pair"]}, "one channel on one side"),
        ({"op": "multiply", "from": ["input"] * 3}, "takes 2 inputs"),
        ({"op": "multiply"}, "needs two"),
    ],
)
def test_bad_settings_are_refused(cli, layer, says):
    pair = {"name": "pair", "op": "linear", "out": 2}
    write_config([pair, {"name": "it", "from": "input", **layer}], input={"channels": 4, "axes": 2})
    cli.refuses("describe", "net.yaml", says=["net.yaml", "layer 'it'", says])


def test_a_layer_that_lacks_a_piece_is_an_error():
    class Family(SiteWise):
        pass

    class Half(Family, tag="half"):
        def bind(self, inputs, earlier):
            raise NotImplementedError

    with pytest.raises(TypeError, match="half lacks error_bound, reference, run"):
        layer_types(Family)
