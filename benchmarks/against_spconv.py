"""Measure spcli beside spconv in one run, and print the tables of docs/performance.md.

    pip install spconv==2.3.8
    python benchmarks/against_spconv.py SCANS

SCANS is a folder with the three scans named below. Exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import spconv.pytorch
import torch
from measure import alternate, command_costs, print_markdown
from spconv.pytorch.utils import PointToVoxel
from spconv_network import SpconvNetwork

import spcli
from spcli.machine import processor_name

SCANS: dict[str, tuple[str, dict[str, Any]]] = {
    "second": ("kitti_seq_000000.bin", {}),
    "centerpoint": (
        "nuscenes_multisweep_ff9eff43.bin",
        {"fields": "x,y,z,intensity,time", "dtype": "float16"},
    ),
    "minkunet": ("semantickitti_spvnas_000000.bin", {}),
}
COMPARED = {"second": "conv_out", "centerpoint": "conv_out", "minkunet": "classifier"}


class Benchmark:
    def __init__(self, scans: Path, threads: int, rounds: int, scratch: Path) -> None:
        self.scans, self.threads, self.rounds, self.scratch = scans, threads, rounds, scratch
        self.missed: list[str] = []

    def require(self, holds: bool, target: str) -> None:
        if not holds:
            self.missed.append(target)

    def load(self, preset: str) -> tuple[spcli.Model, spcli.PointCloud]:
        name, layout = SCANS[preset]
        model = spcli.Model.load(preset, threads=self.threads)
        return model, spcli.read_cloud(self.scans / name, **layout)

    def networks(self) -> None:
        rows = []
        for preset, last in COMPARED.items():
            model, cloud = self.load(preset)
            tensor = model.voxelize(cloud).tensor
            peer = SpconvNetwork(spconv.pytorch, model, tensor, last)
            torch.set_num_threads(1)  # On more, spconv returns a few wrong rows.
            theirs, outcome = peer(), model._execute(tensor)
            _check_same(outcome.tensors[last], *theirs)
            torch.set_num_threads(self.threads)
            ours, other = alternate([partial(model.run, tensor), peer], self.rounds)
            self.require(other >= 3 * ours, f"{preset} three times as fast")
            giga = sum(step.flops for step in outcome.steps) / 1e9
            sizes = (f"`{preset}`", f"{len(tensor):,}", f"{giga:.1f}")
            rows.append((*sizes, *_versus(ours, other), f"{giga / ours:.0f}"))
        headers = ("Network", "Voxels", "GFLOP", "spcli", "spconv", "Ratio", "spcli's GFLOP/s")
        print_markdown(headers, rows)

    def voxelizing(self) -> None:
        rows = []
        for preset in ("second", "centerpoint"):  # PointToVoxel needs a range.
            model, read = self.load(preset)
            table = np.stack(list(read.fields.values()), axis=1).astype(np.float32)
            cloud = spcli.PointCloud(dict(zip(read.fields, table.T, strict=True)))
            assert model._config.grid is not None
            grid = model._config.grid.settings
            generate = PointToVoxel(
                grid.size, grid.range, table.shape[1], grid.max_voxels, grid.max_points
            )
            peer = partial(_spconv_means, generate, torch.from_numpy(table))
            zyx, means = peer()
            _check_same(model.voxelize(cloud).tensor, np.pad(zyx[:, ::-1], ((0, 0), (1, 0))), means)
            ours, other = alternate([partial(model.voxelize, cloud), peer], 5 * self.rounds)
            self.require(other >= ours, f"voxelizing for {preset} as fast")
            rows.append((f"`{preset}`", f"{len(cloud):,}", *_versus(ours, other)))
        print_markdown(("Voxelizing for", "Points", "spcli", "spconv", "Ratio"), rows)

    def command(self, preset: str, scan: Path) -> list[object]:
        program = Path(sys.executable).with_name("spcli")
        return [
            program,
            "run",
            preset,
            scan,
            "--threads",
            self.threads,
            "-o",
            self.scratch / "a.npz",
        ]

    def whole_command(self) -> None:
        scan, script = self.scans / SCANS["second"][0], Path(__file__).with_name("spconv_script.py")
        peer = [sys.executable, script, scan, self.scratch / "b.npz", self.threads]
        ours, other = command_costs([self.command("second", scan), peer], self.rounds)
        self.require(ours.seconds < other.seconds / 4, "the command in a quarter of the time")
        self.require(ours.megabytes < 250, "the command under 250 MB")
        memory = (f"{ours.megabytes:.0f} MB", f"{other.megabytes:.0f} MB")
        rows = [
            ("Time", *_versus(ours.seconds, other.seconds)),
            ("Peak memory", *memory, f"{other.megabytes / ours.megabytes:.1f}x"),
        ]
        print_markdown(("`run second`, start to finish", "spcli", "spconv", "Ratio"), rows)

    def scaling(self) -> None:
        """With minkunet, which has neither a range nor a cap to hide the extra points."""
        model, cloud = self.load("minkunet")
        scan, larger = self.scans / SCANS["minkunet"][0], self.scratch / "tenfold.bin"
        points = np.fromfile(scan, np.float32).reshape(-1, 4)
        shifts = [[170 * (i % 5), 170 * (i // 5), 0, 0] for i in range(10)]
        (points + np.array(shifts, np.float32)[:, None]).tofile(larger)
        clouds = (cloud, spcli.read_cloud(larger))

        def work(given: spcli.PointCloud) -> None:
            model.run(model.voxelize(given).tensor)

        # The copies lie beyond the range that the preset expects.
        with warnings.catch_warnings(action="ignore", category=spcli.SpcliWarning):
            small, large = alternate([partial(work, given) for given in clouds], 3)
        one, ten = command_costs([self.command("minkunet", path) for path in (scan, larger)], 3)
        rows = []
        for what, unit, before, after in (
            ("Voxelizing and network", "ms", small * 1e3, large * 1e3),
            ("Whole command", "ms", one.seconds * 1e3, ten.seconds * 1e3),
            ("Peak memory", "MB", one.megabytes, ten.megabytes),
        ):
            self.require(after <= 12 * before, f"scaling: {what}")
            rows.append(
                (what, f"{before:,.0f} {unit}", f"{after:,.0f} {unit}", f"{after / before:.1f}x")
            )
        print_markdown(("`minkunet`", *(f"{len(c):,} points" for c in clouds), "Growth"), rows)


def _spconv_means(generate: Any, points: torch.Tensor) -> tuple[Any, Any]:
    voxels, zyx, counts = generate(points)
    return zyx.numpy(), (voxels.sum(1) / counts[:, None]).numpy()


def _check_same(ours: spcli.SparseTensor, coords: Any, features: Any) -> None:
    """A ratio means nothing unless both sides did the same work."""
    theirs = spcli.SparseTensor(coords, features)
    np.testing.assert_array_equal(ours.coords, theirs.coords)
    tolerance = 1e-4 * np.abs(ours.features).max()
    np.testing.assert_allclose(ours.features, theirs.features, rtol=0, atol=tolerance)


def _versus(ours: float, other: float) -> tuple[str, str, str]:
    digits = int(ours < 0.02)
    return f"{ours * 1e3:,.{digits}f} ms", f"{other * 1e3:,.{digits}f} ms", f"{other / ours:.1f}x"


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure spcli beside spconv.")
    parser.add_argument("scans", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(
        f"{processor_name()}, {spcli.Model.load('second').device}, {arguments.threads} threads; "
        f"spconv {version('spconv')}, torch {version('torch')}\n"
    )
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(arguments.scans, arguments.threads, arguments.rounds, Path(scratch))
        benchmark.networks()
        benchmark.voxelizing()
        benchmark.whole_command()
        benchmark.scaling()
    for target in benchmark.missed:
        print(f"Missed: {target}")
    return int(bool(benchmark.missed))


if __name__ == "__main__":
    sys.exit(main())
