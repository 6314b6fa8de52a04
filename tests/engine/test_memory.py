"""The memory estimate, against the peak that the process really reaches."""

import sys

import pytest
from support.jobs import run_with_peak, terrain
from support.networks import write_config

from spcli.backends.compiled import CompiledBackend

UPSAMPLE = {"op": "conv_transpose", "out": 16, "kernel": 3, "stride": 2}
DILATE = {"op": "conv", "out": 16, "kernel": 7, "padding": 3}
BOUNDED = {"size": 0.1, "range": [-10, -10, -2, 15, 15, 2]}
HOPELESS = {
    "upsampling": ([UPSAMPLE] * 8, {"size": 0.2}),
    "upsampling within bounds": ([UPSAMPLE] * 8, BOUNDED),
    "dilating": ([*[DILATE] * 9, {"op": "global_pool"}], {"size": 0.01}),
    "densify": ([{"op": "densify"}], {"size": 0.03, "range": BOUNDED["range"]}),
    "rearrange": (
        [{"op": "linear", "out": 512}, {"op": "rearrange", "order": [3, 1, 2, 0]}],
        BOUNDED,
    ),
}


def test_upsampling_is_refused_without_a_search(cli, monkeypatch):
    terrain(0).tofile("in.bin")
    monkeypatch.delattr(CompiledBackend, "output_sites")
    config = write_config([UPSAMPLE] * 11, voxelize={"size": 0.2})
    cli.refuses("run", config, "in.bin", "-o", "out.npz", says=["in.bin", "more memory than"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", HOPELESS)
def test_a_run_that_cannot_fit_is_refused_within_its_cap(name):
    layers, grid = HOPELESS[name]
    terrain(0, 20_000).tofile("in.bin")
    config = write_config(layers, voxelize=grid)
    code, errors, peak = run_with_peak("run", config, "in.bin", "--max-memory", "300M")
    assert (code, "memory" in errors, "Traceback" in errors) == (2, True, False)
    assert peak < 300


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_unions_count():
    branches = [
        {"name": f"b{axis}", "from": "input", "op": "conv", "out": 48, "kernel": kernel}
        | {"padding": [size // 2 for size in kernel]}
        for axis, kernel in enumerate([[5, 1, 1], [1, 5, 1], [1, 1, 5]])
    ]
    union = {"op": "add", "from": ["b0", "b1", "b2"]}
    terrain(0, 50_000, (90, 90)).tofile("in.bin")
    run = "run", write_config([*branches, union], voxelize={"size": 0.1}), "in.bin"
    code, _, peak = run_with_peak(*run, "--max-memory", "300M")
    assert code == 0
    assert peak < 300 < run_with_peak(*run)[2]
