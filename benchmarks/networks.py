"""This machine's FMA peak, spconv and spcli in one run. Exits with 1 if a target is missed.

    python benchmarks/networks.py SCANS [--docs docs]

With --docs it rewrites the table in performance.md, and speed.png.
"""

import argparse
import ctypes
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import spconv.pytorch
import torch
from matplotlib.figure import Figure
from measure import Targets, alternate, markdown
from scans import COMPARED, check_same, load_model, read_scan
from spconv_network import SpconvNetwork

from spcli.backends.compiled import Kernel
from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.backends.protocol import Epilogue, Stages
from spcli.backends.sites import Pairs
from spcli.data.precision import Precision
from spcli.data.tensor import Array
from spcli.machine import processor_name
from spcli.model import CompiledModel

FLAGS = {"avx512": ["-mavx512f", "-mfma"], "avx2": ["-mavx2", "-mfma"], "neon": []}
ROUNDS_OF_A_SPIN = 5_000_000
SHARE_OF_THE_PEAK = 0.8


@dataclass(frozen=True)
class Row:
    preset: str
    instructions: str
    giga: float
    skipped: float  # The GFLOP among those that are left out, because their input is zero.
    peak: float
    ours: float
    one_thread: float
    spconv: float
    bf16: float | None

    @property
    def share(self) -> float:
        return self.giga / self.ours / self.peak

    @property
    def executed_share(self) -> float:
        return (self.giga - self.skipped) / self.ours / self.peak


class SkipCounter(CpuBackend):
    skipped_flops = 0

    def convolve(self, features: Array, pairs: Pairs, kernel: Kernel, epilogue: Epilogue) -> Stages:
        self.skipped_flops += 2 * self.count_skipped_products(features, pairs, kernel)
        return super().convolve(features, pairs, kernel, epilogue)


def peak_loop(instructions: str, threads: int) -> tuple[Callable[[], object], float]:
    """A call that keeps every thread's FMA units full, and its GFLOP."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("fma_peak.cpp"), Path(folder, "peak.so")
        flags = "-O2", "-ffp-contract=fast", "-shared", "-fPIC", *FLAGS[instructions]
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        spin = ctypes.CDLL(str(library)).spin
    spin.argtypes, spin.restype, pool = (
        [ctypes.c_long],
        ctypes.c_double,
        ThreadPoolExecutor(threads),
    )
    work = [ROUNDS_OF_A_SPIN] * threads
    return lambda: list(pool.map(spin, work)), threads * spin(ROUNDS_OF_A_SPIN) / 1e9


def measure(preset: str, instructions: str, scans: Path, threads: int, rounds: int) -> Row:
    load = partial(load_model, preset, device=f"cpu:{instructions}")
    model = load(threads=threads)
    tensor, last = model.voxelize(read_scan(scans, preset)).tensor, COMPARED[preset]
    peer = SpconvNetwork(spconv.pytorch, model, tensor, last)
    torch.set_num_threads(1)  # On more, spconv returns a few wrong rows.
    outcome = model.run(tensor, measured=True)
    check_same(outcome.tensors[last], *peer())
    torch.set_num_threads(threads)
    models = [model, load(threads=1)]
    if CpuBackend(instructions, 1).bf16_unit:
        models.append(load(threads=threads, precision=Precision.BF16))
    spin, spun = peak_loop(instructions, threads)
    calls: list[Callable[[], object]] = [
        peer,
        spin,
        *(partial(each.run, tensor) for each in models),
    ]
    theirs, spinning, ours, alone, *narrow = alternate(calls, rounds)
    giga = sum(step.flops for step in outcome.steps) / 1e9
    counter = SkipCounter(instructions, threads)
    CompiledModel(model.network, counter).run(tensor)
    skipped, bf16 = counter.skipped_flops / 1e9, next(iter(narrow), None)
    return Row(preset, instructions, giga, skipped, spun / spinning, ours, alone, theirs, bf16)


def table(rows: list[Row]) -> str:
    headers = ["Network", "Kernels", "GFLOP", "spcli", "spconv", "Ratio", "GFLOP/s", "Peak"]
    headers += ["Of the peak", "Without skipped zeros", "Over one thread", "bf16 over fp32"]
    return markdown(
        headers,
        [
            (
                f"`{row.preset}`",
                row.instructions,
                f"{row.giga:.1f}",
                *(f"{seconds * 1e3:,.0f} ms" for seconds in (row.ours, row.spconv)),
                f"{row.spconv / row.ours:.1f}x",
                *(f"{rate:.0f}" for rate in (row.giga / row.ours, row.peak)),
                f"{row.share:.0%}",
                f"{row.executed_share:.0%}",
                f"{row.one_thread / row.ours:.2f}x",
                f"{row.ours / row.bf16:.1f}x" if row.bf16 else "no such unit",
            )
            for row in rows
        ],
    )


def plot(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 1.3 + 0.7 * len(rows)), dpi=100, layout="constrained")
    axes = figure.subplots()
    for name, shift, color in (("ours", -0.2, "#0072b2"), ("spconv", 0.2, "#999999")):
        times = [getattr(row, name) for row in rows]
        shares = [100 * row.share * row.ours / time for row, time in zip(rows, times, strict=True)]
        places, label = [i + shift for i in range(len(rows))], name.replace("ours", "spcli")
        bars = axes.barh(places, shares, 0.38, color=color, label=label)
        axes.bar_label(bars, [f"{time * 1e3:,.0f} ms" for time in times], padding=3)
    axes.set_yticks(range(len(rows)), [f"{row.preset}\n{row.instructions}" for row in rows])
    axes.set(xlim=(0, 110), xlabel="% of the float32 FMA peak", title=title)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--docs", type=Path)
    given = parser.parse_args()
    wide = [name for name in instruction_sets() if name in FLAGS]
    rows = [
        measure(p, name, given.scans, given.threads, given.rounds)
        for name in wide
        for p in COMPARED
    ]
    title = f"{processor_name()}, {given.threads} threads"
    peers = f"spconv {version('spconv')}, torch {version('torch')}"
    text = f"{title}; {peers}; medians of {given.rounds}.\n\n{table(rows)}\n"
    print(text)
    if given.docs:
        page = given.docs / "performance.md"
        between = r"(?s)(?<=<!-- networks.py -->\n).*?(?=<!-- end -->)"
        page.write_text(re.sub(between, lambda _: text + "\n", page.read_text()))
        plot(rows, title, given.docs / "speed.png")
    targets = Targets()
    for row in rows:
        name = f"{row.preset} with {row.instructions}"
        targets.require(
            row.share >= SHARE_OF_THE_PEAK, f"{name} at {SHARE_OF_THE_PEAK:.0%} of the peak"
        )
        targets.require(row.spconv >= 3 * row.ours, f"{name} three times as fast as spconv")
        targets.require(row.one_thread >= 0.9 * given.threads * row.ours, f"{name} over one thread")
        targets.require(not row.bf16 or row.ours >= 1.5 * row.bf16, f"{name} 1.5x in bf16")
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
