"""The layer `height_above_floor`, and the rasters that it works on."""

from pathlib import Path

import numpy as np
import pytest
from support.jobs import terrain, unet
from support.networks import load, run_layer, scattered

import spcli
from spcli.data.raster import windows

LAYER = {"name": "floor", "op": "height_above_floor", "widths": [1, 5, 9], "fill": 3, "scale": 2}


def heights(profile, **settings):
    """Along one row of columns, each with the sites at these heights."""
    coords = [(0, x, 0, z) for x, column in enumerate(profile) for z in column]
    layer = {"op": "height_above_floor", "scale": 1, **settings}
    values = run_layer(layer, coords, np.ones((len(coords), 1))).features
    return np.round(values / (1 - np.abs(values))).T.tolist()


def test_a_roof_stands_above_the_floor_of_a_wider_square_and_a_wire_above_its_column():
    profile = [[0], [0, 30], [0], [7], [7], [7], [0], [], [0]]
    assert heights(profile, widths=[1, 3, 5]) == [
        [0, 0, 30, 0, 0, 0, 0, 0, 0],
        [0, 0, 30, 0, 0, 0, 0, 0, 0],
        [0, 0, 30, 0, 7, 7, 7, 0, 0],
    ]


def test_low_noise_lies_below_a_floor_whose_pits_are_filled():
    profile = [[4], [4], [-5, 4], [4], [4]]
    assert heights(profile, widths=[1]) == [[0, 0, 0, 9, 0, 0]]
    assert heights(profile, widths=[1], fill=3) == [[0, 0, -9, 0, 0, 0]]


@pytest.mark.slow
def test_it_equals_the_oracle_on_a_batch_with_distant_parts():
    near = scattered(0, 900, (31, 23, 40), 2, batch=2, low=-11)
    moved = near.coords + (near.coords[:, 1:2] > 8) * np.array([0, 100_000, -70_000, 5])
    tensor = spcli.SparseTensor(moved, near.features)
    layers = [{"name": "mix", "op": "linear", "out": 3}, LAYER, {"op": "concat"}]
    layers[-1]["from"] = ["mix", "floor"]
    assert load(layers).diff(tensor, "dense", grad=True).verdict in ("identical", "rounding")


def test_tiles_have_no_seams(cli):
    terrain(0, 1500).tofile("in.bin")
    run = "run", unet([LAYER], size=[0.5, 0.5, 0.05]), "in.bin"
    cli(*run, "-o", "whole.npz")
    cli(*run, "--tile", 6, "-o", "tiled.npz")
    assert Path("tiled.npz").read_bytes() == Path("whole.npz").read_bytes()


def test_an_even_width_is_refused():
    with pytest.raises(spcli.SpcliError, match="must be odd"):
        heights([[0]], widths=[4])


def test_windows_own_each_row_once_and_hold_its_margin():
    x, y = np.random.default_rng(0).integers(-900, 2000, (2, 3000))
    rows, owners = np.arange(len(x)), np.zeros(len(x), int)
    for window in windows(x, y, 40):
        owners[own := rows[window.owned_rows]] += 1
        near = np.maximum(abs(x - x[own, None]), abs(y - y[own, None])).min(axis=0) <= 40
        assert {*rows[near]} <= {*rows[window.rows]}
        assert np.prod(window.shape) < 200_000
    assert (owners == 1).all()


def test_a_survey_in_millimetres_is_refused_for_its_spread_until_its_units_are_stated(cli):
    np.save("mm.npy", np.random.default_rng(0).uniform(0, [2e5, 2e5, 500], (20_000, 3)))
    cli.refuses("run", "airborne", "mm.npy", says=["--units"])
    refusal = cli("run", "airborne", "mm.npy", "--trust-input", code=2).err
    assert "scattered over" in refusal and "the limit is 4,096" in refusal
    cli("run", "airborne", "mm.npy", "--units", "mm")
