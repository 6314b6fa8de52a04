"""The CUDA core's kernels and launch code, compiled as C++ and run on the host under sanitizers.

This shows that the indexing, the barriers and the arithmetic are right. It says nothing of speed,
of CUB itself, or of the few lines of PTX in primitives.cuh.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC on Linux"
)

TESTS = Path(__file__).parent.parent
EMULATOR, SOURCES = TESTS / "cuda_emulator", TESTS.parent / "csrc"
SANITIZED = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
UNINSTRUMENTED = ["-O2", "-fcf-protection=none", "-U_FORTIFY_SOURCE"]


class Emulator:
    def __init__(self, folder):
        self.folder = folder
        jobs = [
            (path, ["-O0"])
            for path in (SOURCES / "bindings" / name for name in ("cuda.cpp", "shared.cpp"))
        ]
        jobs += [(path, SANITIZED) for path in SOURCES.glob("cuda/*.cu")]
        jobs += [(EMULATOR / name, UNINSTRUMENTED) for name in ("scheduler.cpp", "driver.cpp")]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self.objects = list(pool.map(lambda job: self.compile(*job, SOURCES, folder), jobs))
        self.module = self.link(self.objects, folder)

    def compile(self, path, flags, sources, folder):
        made = folder / f"{path.name}.o"
        includes = [
            EMULATOR / "include",
            sources,
            pybind11.get_include(),
            sysconfig.get_path("include"),
        ]
        common = [
            "-std=c++17",
            "-fPIC",
            "-fvisibility=hidden",
            "-ffp-contract=off",
            "-fno-strict-aliasing",
        ]
        command = ["g++", *common, *flags, *(f"-I{i}" for i in includes), "-xc++", "-c", path]
        subprocess.run([*command, "-o", made], check=True)
        return made

    def link(self, objects, folder):
        subprocess.run(
            ["g++", "-shared", *SANITIZED, *objects, "-o", folder / "_cuda.so"], check=True
        )
        return folder / "_cuda.so"

    def mutated(self, file, before, after):
        """The module with one change to a kernel's source."""
        sources = Path(shutil.copytree(SOURCES, Path.cwd() / "csrc"))
        text = (sources / "cuda" / file).read_text()
        assert text.count(before) == 1
        (sources / "cuda" / file).write_text(text.replace(before, after))
        changed = self.compile(sources / "cuda/convolution.cu", SANITIZED, sources, Path.cwd())
        return self.link(
            [changed, *(o for o in self.objects if o.name != changed.name)], Path.cwd()
        )

    def run(self, *arguments, module=None, **settings):
        libraries = (
            subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
            for name in ("libasan.so", "libstdc++.so")
        )
        environment = os.environ | {f"EMULATOR_{key.upper()}": v for key, v in settings.items()}
        environment["LD_PRELOAD"] = " ".join(libraries)
        environment["ASAN_OPTIONS"] = "detect_leaks=0:detect_stack_use_after_return=0"
        command = [sys.executable, EMULATOR / "emulated.py", module or self.module, *arguments]
        return subprocess.run(
            list(map(str, command)), env=environment, capture_output=True, text=True
        )


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.mark.parametrize("order", ["forward", "reverse", "shuffled"])
def test_the_whole_table(emulator, order):
    done = emulator.run("spcli", "doctor", "--full", "--require", "cuda", "--json", order=order)
    assert done.returncode == 0, done.stdout + done.stderr
    gpu = json.loads(done.stdout)["devices"][-1]
    assert (gpu["name"], gpu["status"]) == ("cuda:0", "ok")
    assert {case["verdict"] for case in gpu["cases"] if case["precision"] == "fp32"} == {
        "identical"
    }
    assert {c["precision"] for c in gpu["cases"] if c["verdict"] == "rounding"} == {"fp16", "bf16"}


def test_what_a_real_gpu_is_tested_on(emulator):
    files = [TESTS / "backends/test_numerics.py", TESTS / "backends/test_cuda.py"]
    chosen = "cuda and not denormals and not full_size"  # Flushing them would reach the emulator.
    done = emulator.run("pytest", *files, "-k", chosen, "-p", "no:cacheprovider", order="shuffled")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


SMALL = ("random:shape=7x6x5,channels=21,density=0.7", "--against", "cuda")


@pytest.mark.parametrize(
    ("file", "before", "after", "symptom"),
    [
        ("kernels/accumulate.cuh", "__syncthreads();  // This step's", "//", "mismatch"),
        ("kernels/accumulate.cuh", "__syncthreads();  // The last step's", "//", "mismatch"),
        ("kernels/accumulate.cuh", "if (target < 0) continue;", "", "heap-buffer-overflow"),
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
