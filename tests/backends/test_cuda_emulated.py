"""The CUDA core's kernels and launch code, compiled as C++ and run on the host under sanitizers.

This shows that the indexing, the barriers and the arithmetic are right. It says nothing of speed,
of CUB itself, or of the PTX in primitives.cuh, which test_ptx.py runs.
"""

import functools
import json
import shutil
import sys
from pathlib import Path

import pytest
from cuda_emulator.emulator import Emulator

pytestmark = [
    pytest.mark.skipif(
        sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC on Linux"
    ),
    pytest.mark.slow,
]

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(scope="module")
def examine(emulator):
    """Runs the doctor once for each order of threads."""
    doctor = "spcli", "doctor", "--full", "--require", "cuda", "--json"
    return functools.cache(lambda order: emulator.run(*doctor, order=order))


@pytest.mark.parametrize("order", ["forward", "reverse", "shuffled"])
def test_the_whole_table(emulator, examine, order):
    done = examine(order)
    assert done.returncode == 0, done.stdout + done.stderr
    gpu = json.loads(done.stdout)["devices"][-1]
    assert (gpu["name"], gpu["status"]) == ("cuda:0", "ok")
    for precision in ("fp32", "int8"):
        assert {c["verdict"] for c in gpu["cases"] if c["precision"] == precision} == {"identical"}
    assert {c["precision"] for c in gpu["cases"] if c["verdict"] == "rounding"} == {"fp16", "bf16"}
    assert [name for name in emulator.kernels_missed_by(done) if "convolve_" in name] == []


def test_what_a_real_gpu_is_tested_on_reaches_every_kernel(emulator, examine):
    names = "numerics", "row_layers", "stubs", "cuda", "cuda_hosted", "cuda_int8", "cuda_streams"
    files = [HERE / f"test_{name}.py" for name in names]
    files.append(HERE.parent / "compat/spconv/test_on_cuda.py")
    chosen = "cuda and not denormals and not full_size"  # Flushing them would reach the emulator.
    done = emulator.run("pytest", *files, "-k", chosen, "-p", "no:cacheprovider", order="shuffled")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
    # The one that is left only shows whether the build has code for the GPU.
    assert emulator.kernels_missed_by(done, examine("forward")) == ["nothing()"]


SMALL = ("random:shape=7x6x5,channels=21,density=0.7", "--against", "cuda")


@pytest.mark.parametrize(
    ("file", "before", "after", "symptom"),
    [
        ("kernels/convolve.cuh", "__syncthreads();  // The ready step", "//", "mismatch"),
        ("kernels/convolve.cuh", "wait_for_copies<1>", "wait_for_copies<2>", "mismatch"),
        ("kernels/epilogue.cuh", "return row >= first_row;", "return first_row == 0;", "ERROR"),
    ],
)
def test_a_broken_kernel_is_caught(emulator, file, before, after, symptom):
    Path("net.yaml").write_text("layers: [{op: subm_conv, out: 5, kernel: 3}]")
    assert emulator.run("spcli", "diff", "net.yaml", *SMALL).returncode == 0
    broken = emulator.run(
        "spcli", "diff", "net.yaml", *SMALL, module=emulator.mutated(file, before, after)
    )
    assert broken.returncode != 0
    assert symptom in broken.stdout + broken.stderr


@pytest.mark.parametrize(
    ("fault", "flags", "says"),
    [
        ("no driver", [], "no NVIDIA driver is installed"),
        ("old driver", [], "supports CUDA 12.2, and spcli was built with 13.0"),
        ("no gpu", [], "finds no GPU"),
        ("sm_61", [], "sm_61, and spcli needs sm_75"),
        ("sm_75", ["--precision", "bf16"], "no bf16 tensor cores"),
        ("no code", [], "not built for this GPU's architecture"),
        ("little memory", [], "no memory left"),
        ("kernel fails", [], "cudaStreamSynchronize failed"),
    ],
)
def test_a_fault_of_the_machine_is_named(emulator, fault, flags, says):
    run = ("run", "second", "sample:street", "--device", "cuda", "-o", "out.npz", *flags)
    done = emulator.run("spcli", *run, fault=fault)
    assert done.returncode == 2
    assert "cuda:0" in done.stderr
    assert says in done.stderr
    assert not Path("out.npz").exists()


def test_diff_passes_over_a_gpu_that_is_too_old(emulator):
    Path("net.yaml").write_text("layers: [{op: conv, out: 5, kernel: 3}]")
    done = emulator.run("spcli", "diff", "net.yaml", SMALL[0], "--json", fault="sm_61")
    assert json.loads(done.stdout)["against"] == "dense"


def test_the_second_gpu_makes_no_context_on_the_first(emulator):
    Path("net.yaml").write_text("layers: [{op: conv, out: 5, kernel: 3}]")
    run = "spcli", "run", "net.yaml", SMALL[0], "--device"
    done = emulator.run(*run, "cuda:1", fault="gpu 0 is full")
    assert done.returncode == 0, done.stderr
    assert "context was created" in emulator.run(*run, "cuda:0", fault="gpu 0 is full").stderr
