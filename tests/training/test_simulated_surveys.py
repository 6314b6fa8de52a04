"""The scripts in samples/ that make the training data of `airborne`."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).parents[2] / "samples"


def script(name, *arguments):
    command = [sys.executable, SAMPLES / name, *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def test_a_difficult_survey_is_made_again_from_its_seed():
    for folder in ("a", "b"):
        script("simulate.py", "difficult-survey", folder, "--count", 1, "--seed", 4)
    first, second = (np.load(f"{folder}/00000.npz") for folder in "ab")
    assert {2, 5} <= set(first["classification"])
    for name in ("x", "y", "z", "classification"):
        np.testing.assert_array_equal(first[name], second[name])


def test_draping_bends_the_ground_and_keeps_a_roof_flat_and_above_it(monkeypatch):
    monkeypatch.syspath_prepend(SAMPLES)
    draped, rng = importlib.import_module("survey_simulator").draped, np.random.default_rng(0)
    x, y = rng.uniform(0, [90, 70], (6000, 2)).T
    roof, returns = (abs(x - 30) < 12) & (abs(y - 40) < 7), np.ones(6000, np.uint8)
    flat = {"x": x, "y": y, "z": 8.0 * roof, "classification": np.where(roof, 6, 2)}
    for _ in range(3):
        piece = draped(flat | {"return_number": returns, "number_of_returns": returns}, rng)
        piece = {name: v[np.isin(piece["classification"], [2, 6])] for name, v in piece.items()}
        z, built = piece["z"], piece["classification"] == 6
        assert built.sum() == roof.sum()
        assert np.ptp(z[built]) == 0 < np.ptp(z[~built])
        away = np.hypot(*(piece[axis] - piece[axis][built].mean() for axis in "xy"))
        assert z[built][0] > np.median(z[~built & (away < 12)]) + 3
