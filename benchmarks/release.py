"""This spcli beside an earlier release, in turns. Exits with 1 if a target is missed.

git worktree add ../release 8bbd2ae && pip install --no-deps --target RELEASE ../release
python benchmarks/release.py SCANS RELEASE [--smarttree CHECKPOINT] [--only second|folder|networks]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from measure import SPCLI, Targets, alternate, print_markdown
from scans import SCANS, write_sweeps

import spcli
from spcli.machine import processor_name

THREADS = 2
INDOOR_SCAN = "pcl_office1_rgb.pcd"  # Dense enough for smarttree's voxels of 1 cm.

# It prints a hash of the results, and then voxelizes and runs once for each line that it reads.
_NETWORK = """
import hashlib, sys, spcli
preset, weights, scan, threads = sys.argv[1:]
model = spcli.Model.load(preset, weights, threads=int(threads))
cloud = spcli.read_cloud(scan)
results = model.run(model.voxelize(cloud).tensor).values()
print(hashlib.sha256(b"".join(tensor.features.tobytes() for tensor in results)).hexdigest())
for _ in sys.stdin:
    model.run(model.voxelize(cloud).tensor)
    print()
"""

Environment = dict[str, str]


@dataclass(frozen=True)
class Row:
    work: str
    ours: float  # In seconds.
    release: float
    target: float  # For the release's time over ours.


def environments(release: Path) -> list[Environment]:
    """Ours and the release's. Both keep their bytecode, as an installed package does."""
    ours = dict(os.environ)
    ours.pop("PYTHONDONTWRITEBYTECODE", None)
    return [ours, ours | {"PYTHONPATH": str(release)}]


def run(side: Environment, *arguments: object) -> float:
    command = [str(word) for word in (SPCLI, "run", *arguments, "--threads", THREADS)]
    started = time.perf_counter()
    done = subprocess.run(command, env=side, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started


def one_sweep(sides: Sequence[Environment], sweep: Path, scratch: Path, rounds: int) -> Row:
    calls = [partial(run, side, "second", sweep, "-o", scratch / "out.npz") for side in sides]
    ours, release = alternate(calls, 3 * rounds)
    return Row("`spcli run second SWEEP -o out.npz`", ours, release, 1 / 0.6)


def folder(
    sides: Sequence[Environment], sweep: Path, scratch: Path, count: int, rounds: int
) -> Iterator[Row]:
    def job(side: Environment, inputs: str, extension: str) -> float:
        seconds = run(
            side, "street", scratch / inputs, "--format", extension, "-o", scratch / "out"
        )
        shutil.rmtree(scratch / "out")
        return seconds

    write_sweeps(scratch / "one", sweep, 1)
    write_sweeps(scratch / "all", sweep, count)
    for extension in ("laz", "label"):
        for side in sides:
            job(side, "one", extension)  # This compiles the bytecode.
        turns = [[job(side, "all", extension) for side in sides] for _ in range(rounds)]
        ours, release = map(median, zip(*turns, strict=True))
        yield Row(f"`spcli run street` on {count} sweeps, to `.{extension}`", ours, release, 1.5)


def network(
    sides: Sequence[Environment], preset: str, weights: Path, scan: Path, rounds: int
) -> Row:
    def answer(process: subprocess.Popen[str]) -> str:
        assert process.stdout is not None
        return process.stdout.readline() or sys.exit(f"{preset} did not run")

    def run_once(process: subprocess.Popen[str]) -> None:
        print(file=process.stdin, flush=True)
        answer(process)

    command = [sys.executable, "-Pu", "-c", _NETWORK, preset, weights, scan, str(THREADS)]
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with start(command, env=sides[0]) as mine, start(command, env=sides[1]) as theirs:
        if answer(mine) != answer(theirs):
            sys.exit(f"{preset} gives other bits than in the release")
        ours, release = alternate([partial(run_once, mine), partial(run_once, theirs)], 5 * rounds)
    return Row(f"`{preset}`, with voxelizing", ours, release, 1.4)


def measure(given: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    sides, rounds = environments(given.release), given.rounds
    sweep = given.scans / SCANS["second"][0]
    if given.only in (None, "second"):
        yield one_sweep(sides, sweep, scratch, rounds)
    if given.only in (None, "folder"):
        yield from folder(sides, sweep, scratch, given.sweeps, rounds)
    if given.only in (None, "networks"):
        cases = ("street", None, sweep), ("smarttree", given.smarttree, given.scans / INDOOR_SCAN)
        for preset, checkpoint, scan in cases:
            weights = scratch / f"{preset}.safetensors"  # So that both sides hold the same values.
            spcli.Model.load(preset, checkpoint).save_weights(weights)
            yield network(sides, preset, weights, scan, rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("release", type=Path, help="the folder that holds its package `spcli`")
    parser.add_argument(
        "--smarttree", type=Path, help="its trained checkpoint, or else weights are seeded"
    )
    parser.add_argument("--only", choices=["second", "folder", "networks"])
    parser.add_argument("--sweeps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    given, targets = parser.parse_args(), Targets()
    if not (given.release / "spcli" / "__init__.py").is_file():
        parser.error(f"{given.release} holds no package spcli")
    print(f"{processor_name()}, {THREADS} threads\n")
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in measure(given, Path(scratch)):
            speed = row.release / row.ours
            targets.require(speed >= row.target, f"{row.work} {row.target:.3g}x the release")
            times = (f"{seconds * 1e3:,.0f} ms" for seconds in (row.ours, row.release))
            lines.append((row.work, *times, f"{speed:.2f}x", f"{row.target:.3g}x"))
    print_markdown(("Work", "spcli", "The release", "Ratio", "Target"), lines)
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
