"""Compiles the CUDA core as C++ for the host, and runs programs on it.

python emulator.py spcli|pytest|SCRIPT.py ARGUMENTS...
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parent.parent / "csrc"
SANITIZED = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
PLAIN = ["-O2", "-fcf-protection=none", "-U_FORTIFY_SOURCE"]
COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing"]
KERNELS = ["convolution.cu", "small_kernels.cu", "sort.cu", "memory.cpp", "pinned.cpp"]


class Emulator:
    def __init__(self, folder, sanitized=True):
        self._sanitized, self._flags = sanitized, SANITIZED if sanitized else PLAIN
        jobs = [(SOURCES / "bindings/cuda.cpp", ["-O0"])]
        jobs += [(SOURCES / "cuda" / name, self._flags) for name in KERNELS]
        jobs += [(HERE / name, PLAIN) for name in ("scheduler.cpp", "driver.cpp")]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._objects = list(pool.map(lambda job: _compile(*job, SOURCES, folder), jobs))
        self.module = self._link(self._objects, folder)

    def _link(self, objects, folder):
        made = folder / "_cuda.so"
        subprocess.run(["g++", "-shared", *self._flags, *objects, "-o", made], check=True)
        return made

    def mutated(self, file, before, after):
        """The module with one change to a convolution kernel's source."""
        sources = Path(shutil.copytree(SOURCES, Path.cwd() / "csrc"))
        text = (sources / "cuda" / file).read_text()
        assert text.count(before) == 1
        (sources / "cuda" / file).write_text(text.replace(before, after))
        flags = [*self._flags, "-O0"]
        changed = _compile(sources / "cuda/convolution.cu", flags, sources, Path.cwd())
        others = (made for made in self._objects if made.name != changed.name)
        return self._link([changed, *others], Path.cwd())

    def run(self, *arguments, module=None, capture=True, **settings):
        environment = os.environ | {"EMULATOR_ORDER": "forward"}
        environment |= {f"EMULATOR_{key.upper()}": value for key, value in settings.items()}
        if self._sanitized:
            environment["LD_PRELOAD"] = " ".join(
                subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
                for name in ("libasan.so", "libstdc++.so")
            )
            environment["ASAN_OPTIONS"] = "detect_leaks=0:detect_stack_use_after_return=0"
        command = [sys.executable, HERE / "emulated.py", module or self.module, *arguments]
        with tempfile.NamedTemporaryFile("r") as launched:
            environment["EMULATOR_KERNELS"] = launched.name
            done = subprocess.run(
                list(map(str, command)), env=environment, capture_output=capture, text=True
            )
            done.kernels = {int(address, 16) for address in launched}
        return done

    def kernels_missed_by(self, *runs):
        """The compiled kernels, with each instance of a template, that no run launched."""
        sources = "".join(path.read_text() for path in (SOURCES / "cuda").rglob("*.cu*"))
        names = re.findall(r"__global__ void(?: __launch_bounds__\(.*?\))?\s+(\w+)", sources)
        mangled = "|".join(f"{len(name)}{name}" for name in names)
        symbols = subprocess.check_output(["nm", self.module], text=True)
        pattern = rf"^(\w+) \w (_ZN5spcli4cuda(?:12_GLOBAL__N_1)?(?:{mangled})\w+)$"
        launched = set().union(*(run.kernels for run in runs))
        missed = [n for at, n in re.findall(pattern, symbols, re.M) if int(at, 16) not in launched]
        readable = subprocess.check_output(["c++filt"], input="\n".join(missed), text=True)
        return re.sub(r"spcli::(cuda::)?(\(anonymous namespace\)::)?", "", readable).splitlines()


def _compile(path, flags, sources, folder):
    made = folder / f"{path.name}.o"
    includes = [HERE / "include", sources, pybind11.get_include(), sysconfig.get_path("include")]
    command = ["g++", *COMMON, *flags, *(f"-I{each}" for each in includes), "-xc++", "-c", path]
    cache = ["ccache"] if shutil.which("ccache") else []
    subprocess.run([*cache, *command, "-o", made], check=True)
    return made


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        emulator = Emulator(Path(scratch), sanitized=False)
        sys.exit(emulator.run(*sys.argv[1:], capture=False).returncode)
