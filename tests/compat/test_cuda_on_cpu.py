"""`--device cpu` patches a whole process, so each case has its own."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from support.scripts import python, spcli_exec, write_script

pytestmark = pytest.mark.slow

CALLS = Path(__file__).with_name("scripts") / "cuda_calls.py"
AREAS = (
    "moves constructors random_numbers mixed_precision streams_and_counters threads_and_processes "
    "parallel_models compilers sparse_layers checkpoints"
)


def test_whatever_a_script_puts_on_cuda_stays_on_the_cpu():
    assert spcli_exec("--device", "cpu", CALLS, *AREAS.split()).stdout.split() == AREAS.split()


def test_install_redirects_a_torch_that_is_imported_already():
    code = "import torch, spcli.compat; spcli.compat.install(device='cpu'); spcli.compat.install()"
    assert python("-c", f"{code}; print(torch.ones(1).cuda().device)").stdout == "cpu\n"


def test_torch_is_not_imported_for_a_script_that_only_looks_for_it():
    script = """
        import importlib.util, sys
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        import torch
        torch.ones(1).cuda()
    """
    spcli_exec("--device", "cpu", write_script(script))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    ("line", "is_told"),
    [("torch.ones(1).cuda()", True), ("assert torch.cuda.is_available()", True), ("1 / 0", False)],
)
def test_without_the_option_a_script_that_needs_a_gpu_is_told_of_it(line, is_told):
    done = spcli_exec(write_script(f"import torch\n{line}"), code=1)
    assert ("--device cpu" in done.stderr.splitlines()[-1]) == is_told


def test_another_device_is_refused():
    done = spcli_exec("--device", "cuda", write_script(""), code=2)
    assert "--device cuda is not supported" in done.stderr


def test_the_recipe_for_point_transformer_v3():
    """It runs where a clone of that project is on the path."""
    if not all(map(importlib.util.find_spec, ("PointTransformerV3", "addict"))):
        pytest.skip("needs PointTransformerV3 and addict")
    page = (Path(__file__).parents[2] / "docs/ptv3.md").read_text()
    np.random.default_rng(0).random((900, 4), np.float32).tofile("scan.bin")
    spcli_exec("--device", "cpu", write_script(page.split("```")[3][len("python") :]), "scan.bin")
    features = np.load("features.npy")
    assert features.shape == (900, 64) and features.std(axis=0).min() > 0
