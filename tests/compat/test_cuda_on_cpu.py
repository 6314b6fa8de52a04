"""`--device cpu` patches a whole process, so each case has its own."""

from pathlib import Path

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
