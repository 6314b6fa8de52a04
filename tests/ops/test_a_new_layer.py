"""The layer that docs/architecture.md adds works everywhere, as one more file in `spcli/ops`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.networks import write_config

import spcli

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "spcli", *arguments, "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_one_file_gives_a_layer_its_gradients_bounds_and_tiles():
    shutil.copytree(spcli.__path__[0], "spcli")  # Python looks in the current folder first.
    (source,) = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    Path("spcli/ops/reglu.py").write_text(source)
    layers = [{"op": "subm_conv", "out": 6, "kernel": 3}, {"name": "gated", "op": "reglu"}]
    write_config(layers, voxelize={"size": 0.5, "features": ["z", "intensity"]})
    np.random.default_rng(0).uniform(0, [9, 7, 1, 1], (400, 4)).astype("f4").tofile("in.bin")

    judged = command("diff", "net.yaml", "in.bin", "--against", "dense", "--grad")["tensors"]
    assert {"gated", "gated.input.grad"} <= {tensor["name"] for tensor in judged}
    command("run", "net.yaml", "in.bin", "-o", "whole.npz")
    assert (
        command("run", "net.yaml", "in.bin", "--tile", "3", "-o", "tiled.npz")["files"][0]["tiles"]
        > 1
    )
    assert command("compare", "whole.npz", "tiled.npz")["verdict"] == "identical"
