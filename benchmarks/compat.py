"""One spconv script on spconv and on spcli, in one run. Exits with 1 if a target is missed.

python benchmarks/compat.py SCANS
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import Targets, alternate, print_markdown
from scans import SCANS, check_same, read_scan

import spcli
import spcli.compat
from spcli.machine import processor_name

INFERENCE_RATIO, TRAINING_RATIO, SMALL_LAYER_SECONDS = 2.5, 2.2, 50e-6

_script: Any = None  # In each of the two processes.


def _start(*arguments: Any) -> None:
    from spconv_models import Script

    global _script
    _script = Script(*arguments)


def _call(threads: int, method: str, *arguments: object, reply: bool = True) -> Any:
    torch.set_num_threads(threads)
    result = getattr(_script, method)(*arguments)
    return result if reply else None


class Library:
    """A process in which `import spconv` gives spcli's, or the real one."""

    def __init__(self, ours: bool) -> None:
        install = spcli.compat.install if ours else None
        self._process = ProcessPoolExecutor(1, get_context("spawn"), install)

    def __call__(self, function: Any, *arguments: object, **keywords: object) -> Any:
        return self._process.submit(function, *arguments, **keywords).result()


def voxels_of(scans: Path, name: str) -> tuple[Any, Any, list[int]]:
    """As spconv's voxelizer gives them: z, y, x, in the order of their first points."""
    voxels = spcli.Model.load(name).voxelize(read_scan(scans, name))
    tensor, seen = voxels.tensor, voxels.point_voxel[voxels.point_voxel >= 0]
    order = np.argsort(np.unique(seen, return_index=True)[1])
    shape = tensor.shape or (tensor.coords[:, 1:].max(axis=0) // 32 + 1) * 32
    indices = np.ascontiguousarray(tensor.coords[order][:, [0, 3, 2, 1]])
    return tensor.features[order], indices, list(shape[::-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    libraries, targets, rows = (Library(ours=True), Library(ours=False)), Targets(), []

    def results(*arguments: object) -> list[Any]:
        """On one thread, since on more spconv returns a few wrong rows."""
        return [library(_call, 1, *arguments) for library in libraries]

    def compare(what: str, method: str, target: float) -> None:
        calls = [partial(each, _call, given.threads, method, reply=False) for each in libraries]
        mine, other = alternate(calls, given.rounds)
        times = (f"{seconds * 1e3:,.0f} ms" for seconds in (mine, other))
        rows.append((what, *times, f"{other / mine:.1f}x"))
        targets.require(other >= target * mine, f"{what}, {target}x as fast as on spconv")

    for name in SCANS:
        voxels = voxels_of(given.scans, name)
        for library in libraries:
            library(_start, name, *voxels)
        found, expected = results("infer")
        check_same(spcli.SparseTensor(*found), *expected)
        compare(f"`{name}`", "infer", INFERENCE_RATIO)
    found, expected = results("train")
    # Values that round to the other side of a ReLU change the gradient a little.
    if not (apart := np.linalg.norm(found - expected) / np.linalg.norm(expected)) < 0.02:
        sys.exit(f"The gradients of the first weight differ by {apart:.2g}.")
    compare(f"A training step of `{name}`", "train", TRAINING_RATIO)

    for what, fresh in (("A layer on three sites", False), ("The same on a new tensor", True)):
        mine, other = (
            each(_call, given.threads, "small_layer_seconds", fresh) for each in libraries
        )
        rows.append((what, f"{mine * 1e6:.0f} µs", f"{other * 1e6:.0f} µs", f"{other / mine:.1f}x"))
        targets.require(fresh or mine < SMALL_LAYER_SECONDS, f"{what} in under 50 µs")
    print(f"{processor_name()}, {given.threads} threads; medians of {given.rounds}.\n")
    print_markdown(("Script", "On spcli", "On spconv", "Ratio"), rows)
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
