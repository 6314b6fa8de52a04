"""The CPU core at its two extremes: a layer on three sites, and a detector's dense neck.

python benchmarks/cpu_layers.py [--rounds N] [--grid 200 176] [--threads N]
"""

import argparse
import sys
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
from measure import Targets, alternate, print_markdown
from networks import peak_loop

from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.backends.protocol import Activation, Epilogue
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.machine import default_threads

NECKS = (128, 128), (256, 128), (256, 256), (512, 512)
RELU = Epilogue(activation=Activation("relu"))


def window(axes: int) -> Geometry:
    return Geometry((3,) * axes, (1,) * axes, (1,) * axes, (1,) * axes)


def print_tiny_calls(core: CpuBackend, rounds: int) -> None:
    coords, cube = np.array([[0, 1, 2, 3], [0, 1, 2, 4], [0, 40, 900, 700]], np.int32), window(3)
    features, weight = np.ones((3, 16), np.float32), np.ones((16, 16, 3, 3, 3), np.float32)
    sites, kernel = core.load_sites(coords), core.load_kernel(weight, None, Precision.FP32)
    pairs = core.kernel_map(sites, sites, cube)

    def sites_and_map() -> object:
        fresh = core.load_sites(coords)
        return core.kernel_map(fresh, fresh, cube).map

    calls: dict[str, Callable[[], object]] = {
        "Convolution": partial(core.convolve, features, pairs, kernel, RELU),
        "Activation": partial(core.apply, features, RELU),
        "Weights' gradient": partial(core.weight_gradient, features, features, pairs),
        "Packing the weights": partial(core.load_kernel, weight, None, Precision.FP32),
        "Loading the sites": partial(core.load_sites, coords),
        "That, and a kernel map": sites_and_map,
        "Output sites": partial(core.output_sites, sites, cube, None),
    }
    rows = [
        [name, f"{min(timeit.repeat(call, number=50, repeat=10 * rounds)) / 50 * 1e6:.1f}"]
        for name, call in calls.items()
    ]
    print_markdown(["On three sites, with 16 channels", "µs"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--grid", type=int, nargs=2, default=[200, 176])
    parser.add_argument("--threads", type=int, default=default_threads())
    given, instructions = parser.parse_args(), instruction_sets()[0]
    core, rng = CpuBackend(instructions, given.threads), np.random.default_rng(0)
    print_tiny_calls(core, given.rounds)

    sites = core.load_sites(np.argwhere(np.ones((1, *given.grid))).astype(np.int32, order="C"))
    pairs = core.kernel_map(sites, sites, window(2))
    spin, spun = peak_loop(instructions, given.threads)
    targets, rows = Targets(), []
    for ins, outs in NECKS:
        weight = rng.standard_normal((outs, ins, 3, 3), np.float32)
        kernel = core.load_kernel(weight, None, Precision.FP32)
        full = rng.standard_normal((len(sites), ins), np.float32)
        calls = [partial(core.convolve, x, pairs, kernel, RELU) for x in (full, full.clip(min=0))]
        spinning, *times = alternate([spin, *calls], given.rounds)
        giga = 2 * core.count_pairs(pairs) * ins * outs / 1e9
        shares = [giga / seconds / (spun / spinning) for seconds in times]
        rows.append([f"{ins} to {outs}", *(f"{share:.0%}" for share in shares)])
        targets.require(min(shares) > 0.8, f"{ins} to {outs} channels at 80% of the peak")
    print_markdown(["Dense 3x3, channels", "Of the peak", "With half the inputs zero"], rows)
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
