"""`scenarios.py` under `spcli exec`, against MinkowskiEngine 0.5.4's CPU build.

`recorded.npz` holds that build's results, from `python scenarios.py recorded.npz 24`.
"""

from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import pytest
from support.scripts import python, spcli_exec

SCRIPT = str(Path(__file__).with_name("scenarios.py"))
RECORDED = Path(__file__).with_name("recorded.npz")

pytestmark = pytest.mark.slow


def assert_same_results(path, networks):
    spcli_exec(SCRIPT, "ours.npz", networks)
    with np.load("ours.npz") as ours, np.load(path) as theirs:
        assert ours.files == theirs.files
        for name, expected in theirs.items():
            found = ours[name]
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
            if expected.dtype.kind == "f":
                tolerance = 1e-4 * np.abs(expected).max(initial=0)
                np.testing.assert_allclose(found, expected, 0, tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(found, expected, err_msg=name)


def test_its_recorded_results():
    assert_same_results(RECORDED, "24")


@pytest.mark.skipif(not PathFinder.find_spec("MinkowskiEngine"), reason="it is not installed")
def test_the_installed_library():
    done = python(SCRIPT, "theirs.npz", "200")
    assert done.returncode == 0, done.stderr
    assert_same_results("theirs.npz", "200")
