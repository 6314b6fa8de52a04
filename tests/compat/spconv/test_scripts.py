"""Scripts that know nothing of spcli, under `spcli exec`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPTS = Path(__file__).with_name("scripts")
EXEC = sys.executable, "-m", "spcli", "exec"

pytestmark = pytest.mark.slow


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_five_failures_cannot_happen():
    names = ["full_grid", "batch_leak", "second_output", "strided_shortcut", "second_call"]
    assert run(*EXEC, SCRIPTS / "five_failures.py", *names).split() == names


def test_random_networks_give_spconvs_outputs_and_gradients(real):
    script, seeds = SCRIPTS / "random_networks.py", ("0", "40")
    run(sys.executable, script, "theirs.npz", *seeds)
    run(*EXEC, script, "ours.npz", *seeds)
    found, expected = dict(np.load("ours.npz")), dict(np.load("theirs.npz"))
    origins = [str(each.pop("origin")).partition(".")[0] for each in (found, expected)]
    assert origins == ["spcli", "spconv"]
    assert found.keys() == expected.keys()
    # A bias before a norm has a gradient of zero, so a network's gradients share one scale.
    groups = {}
    for name in expected:
        groups.setdefault(name.split("/")[0] if name.endswith(".grad") else name, []).append(name)
    for names in groups.values():
        largest = max(np.abs(expected[name]).max() for name in names)
        for name in names:
            np.testing.assert_allclose(found[name], expected[name], 0, 1e-4 * largest, err_msg=name)
