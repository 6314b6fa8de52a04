"""Scripts that know nothing of spcli, under `spcli exec`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.scripts import python, spcli_exec, write_script
from support.spconv_pair import assert_close, shuffled

SCRIPTS = Path(__file__).with_name("scripts")

pytestmark = pytest.mark.slow


def test_the_five_failures_cannot_happen():
    names = ["full_grid", "batch_leak", "second_output", "strided_shortcut", "second_call"]
    done = spcli_exec("--device", "cpu", SCRIPTS / "five_failures.py", *names)
    assert done.stdout.split() == names


def test_a_model_that_spconv_pickled_whole_loads(real):
    model = real.SparseSequential(real.SubMConv3d(3, 4, 3), real.SparseMaxPool3d(2), real.ToDense())
    tensor = shuffled(real)
    torch.save((model, tensor.features, tensor.indices), "whole.pt")
    script = """
        import torch, spconv.pytorch as spconv
        model, features, indices = torch.load("whole.pt", weights_only=False)
        model.load_state_dict(model.state_dict())
        torch.save(model(spconv.SparseConvTensor(features, indices, [9, 7, 6], 2)), "result.pt")
    """
    spcli_exec(write_script(script))
    assert_close(torch.load("result.pt"), model(tensor))


def test_random_networks_give_spconvs_outputs_and_gradients(real):
    script, seeds = SCRIPTS / "random_networks.py", ("0", "40")
    python(script, "theirs.npz", *seeds, check=True)
    spcli_exec(script, "ours.npz", *seeds)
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
