"""Which compiler the build takes and for which GPUs, with stand-ins for nvcc and nvidia-smi."""

import shutil
import subprocess
from pathlib import Path

import pytest

CMAKE = shutil.which("cmake")
SCRIPTS = Path(__file__).parents[2] / "csrc/cuda"

pytestmark = pytest.mark.skipif(not CMAKE, reason="needs cmake")


def program(name, says):
    Path(name).write_text(f"#!/bin/sh\nprintf '%s\\n' {says}\n")
    Path(name).chmod(0o755)


def run_cmake(script, commands):
    Path("choose.cmake").write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{SCRIPTS / script}")\n{commands}\n'
    )
    done = subprocess.run(
        [CMAKE, "-P", "choose.cmake"], env={"PATH": str(Path.cwd())}, capture_output=True, text=True
    )
    return done.stderr.strip()


@pytest.mark.parametrize(
    ("requested", "gpus", "chosen"),
    [
        ("", None, "80"),
        ("", "No devices were found", "80"),
        ("", "6.1", "80"),
        ("", "8.6", "86"),
        ("native", "12.0 7.5 12.0", "75-real;120"),
        ("", "13.0", "120"),
        ("all", "8.6", "75-real;80-real;86-real;87-real;90-real;100-real;120"),
        ("all-major", None, "75-real;80-real;87-real;90-real;100-real;120"),
        ("86;90-real", "7.5", "86;90-real"),
    ],
)
def test_the_architectures(requested, gpus, chosen):
    program("nvcc", "sm_52 sm_70 sm_75 sm_80 sm_86 sm_87 sm_90 sm_120 sm_100")
    if gpus:
        program("nvidia-smi", gpus)
    commands = f'set(CMAKE_CUDA_COMPILER nvcc)\nchoose_cuda_architectures("{requested}" found)'
    assert run_cmake("architectures.cmake", commands + '\nmessage("${found}")') == chosen


@pytest.mark.parametrize(
    ("own", "driver", "says"),
    [
        ("12.8", "CUDA Version: 12.4", "/nvcc:"),
        ("13.2", None, "/nvcc:"),
        ("11.8", "CUDA Version: 13.0", "from_pypi:"),
        ("14.0", "CUDA UMD Version: 13.3", "from_pypi:"),
        (None, None, "from_pypi:"),
        (None, "CUDA Version: 12.4", "cuda-nvcc cuda-version=12.4"),
        ("12.0", "CUDA Version: 11.8", "the driver is older than CUDA 12.0"),
    ],
)
def test_the_compiler_is_one_that_the_driver_can_run(own, driver, says):
    program("from_pypi", "'release 13.0'")
    Path("python").write_text("#!/bin/sh\nprintf from_pypi\n")
    Path("python").chmod(0o755)
    if own:
        program("nvcc", f"'release {own}'")
    if driver:
        program("nvidia-smi", f"'Driver Version: 550.1 {driver}'")
    commands = "set(Python_EXECUTABLE python)\nchoose_cuda_compiler(found reason)"
    assert says in run_cmake("compiler.cmake", commands + '\nmessage("${found}: ${reason}")')
