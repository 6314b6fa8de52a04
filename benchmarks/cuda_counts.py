"""What can be counted of the CUDA core without a GPU. It runs on the tests' emulator.

python benchmarks/cuda_counts.py SCANS
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from measure import Targets, print_markdown
from scans import read_scan

import spcli
from spcli.backends.compiled import Kernel
from spcli.backends.cuda import CudaBackend
from spcli.backends.protocol import Epilogue, Features, Stages
from spcli.backends.sites import Pairs
from spcli.data.precision import DEVICE_PRECISIONS, Precision
from spcli.data.tensor import Array
from spcli.model import CompiledModel, Network

ROOT = Path(__file__).resolve().parent.parent
FEW_SITES = 20  # The calls do not depend on their number, and the emulator is slow.
INSTRUCTION_BYTES = 16


class CountingBackend(CudaBackend):
    """Builds the real maps, and counts each convolution's work in place of doing it."""

    def __init__(self) -> None:
        super().__init__(0, 1)
        self.useful = self.executed = 0
        self._channels: dict[int, tuple[int, ...]] = {}

    def load_kernel(
        self, weight: Array, bias: Array | None, precision: Precision, groups: int = 1
    ) -> Kernel:
        kernel = super().load_kernel(weight, bias, precision, groups)
        self._channels[id(kernel)] = weight.shape[:2]
        return kernel

    def convolve(self, _: Features, pairs: Pairs, kernel: Kernel, epilogue: Epilogue) -> Stages:
        outs, ins = self._channels[id(kernel)]
        self.useful += self.count_pairs(pairs) * ins * outs
        self.executed += self.count_executed(pairs, kernel)
        rows = len(pairs.link.fine if pairs.upwards else pairs.link.coarse)
        return [self.load_features(np.zeros((rows, 1), np.float32))] * 4  # Nothing reads them.


def driver_calls(model: spcli.Model, tensor: spcli.SparseTensor) -> Counter[str]:
    rows = slice(None, None, 1 + len(tensor) // FEW_SITES)
    few = spcli.SparseTensor(tensor.coords[rows], tensor.features[rows], tensor.shape)
    model.run(few)  # It loads the weights.
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ["EMULATOR_LOG"] = log.name
        model.run(few)
        del os.environ["EMULATOR_LOG"]
        return Counter(line.split()[0] for line in log)


def executed_share(preset: str, tensor: spcli.SparseTensor, precision: Precision) -> float:
    backend = CountingBackend()
    CompiledModel(Network.load(preset), backend, precision).run(tensor)
    return backend.executed / backend.useful


def disassemble() -> list[str]:
    """Each convolution kernel, for sm_80."""
    flags = "-std=c++17 -O3 --fmad=false --extended-lambda --expt-relaxed-constexpr -arch=sm_80"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as made:
        source = ROOT / "csrc/cuda/convolution.cu"
        command = ["nvcc", *flags.split(), f"-I{ROOT}/csrc", "-cubin", str(source), "-o", made.name]
        subprocess.run(command, check=True)
        listing = subprocess.check_output(["cuobjdump", "-sass", made.name], text=True)
    return listing.split("Function :")


def count_instructions(kernels: list[str], precision: Precision) -> tuple[int, int]:
    """Of the 64-column kernel: those of its longest loop, and those after its last barrier."""
    name = f"PrecisionE{DEVICE_PRECISIONS.index(precision)}ELi64E"
    (kernel,) = (text for text in kernels if name in text)
    body = kernel[: kernel.rindex("EXIT")]  # Then come routines for rare divisions and roots.
    branches = re.findall(r"/\*(\w{4})\*/.*?BRA.* 0x(\w+) ;", body)
    loop = max(int(at, 16) - int(target, 16) for at, target in branches) // INSTRUCTION_BYTES + 1
    return loop, len(re.findall(r"/\*\w{4}\*/", body[body.rindex("BAR.SYNC") :]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    scans = parser.parse_args().scans
    if "EMULATOR_ORDER" not in os.environ:
        return subprocess.call(
            [sys.executable, ROOT / "tests/cuda_emulator/emulator.py", *sys.argv]
        )
    targets, rows = Targets(), []
    if shutil.which("nvcc") and shutil.which("cuobjdump"):
        kernels = disassemble()
        for precision in (Precision.FP16, Precision.INT8):
            loop, epilogue = count_instructions(kernels, precision)
            print(
                f"{precision}: {loop} instructions in the main loop, {epilogue} in the epilogue.\n"
            )
    for preset in ("second", "centerpoint", "minkunet"):
        tensor = spcli.Model.load(preset).voxelize(read_scan(scans, preset)).tensor
        for precision in (Precision.FP32, Precision.FP16):
            calls = driver_calls(
                spcli.Model.load(preset, device="cuda", precision=precision), tensor
            )
            work = sum(calls[name] for name in ("launch", "memset", "upload", "download"))
            share = executed_share(preset, tensor, precision)
            rows.append([f"`{preset}`", precision, work, calls["synchronize"], f"{share:.2f}"])
            targets.require(share < 1.4, f"{preset} executes under 1.4 times its useful work")
    headers = "Preset", "Precision", "Launches, memsets, copies", "Waits", "Executed / useful"
    print_markdown(headers, rows)
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
