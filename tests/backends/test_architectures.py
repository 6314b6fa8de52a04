"""Which GPUs the build compiles for, with stand-ins for nvcc and nvidia-smi."""

import shutil
import subprocess
from pathlib import Path

import pytest

CMAKE = shutil.which("cmake")
CHOOSER = Path(__file__).parents[2] / "csrc/cuda/architectures.cmake"


def program(name, says):
    Path(name).write_text(f"#!/bin/sh\nprintf '%s\\n' {says}\n")
    Path(name).chmod(0o755)


@pytest.mark.skipif(not CMAKE, reason="needs cmake")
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
def test_the_choice(requested, gpus, chosen):
    program("nvcc", "sm_52 sm_70 sm_75 sm_80 sm_86 sm_87 sm_90 sm_120 sm_100")
    if gpus:
        program("nvidia-smi", gpus)
    Path("choose.cmake").write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{CHOOSER}")\n'
        f'set(CMAKE_CUDA_COMPILER nvcc)\nchoose_cuda_architectures("{requested}" found)\n'
        'message("${found}")\n'
    )
    done = subprocess.run(
        [CMAKE, "-P", "choose.cmake"], env={"PATH": str(Path.cwd())}, capture_output=True, text=True
    )
    assert done.stderr.strip() == chosen
