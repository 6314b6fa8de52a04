"""Voxelizing and whole commands, beside their peers. Exits with 1 if a target is missed.

pip install spconv==2.3.8 open3d
python benchmarks/start_to_finish.py SCANS
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import open3d
import torch
from measure import SPCLI, Targets, alternate, command_costs, print_markdown
from scans import SCANS, check_same, load_model, read_scan
from spconv.pytorch.utils import PointToVoxel

import spcli
from spcli.machine import processor_name
from spcli.model import CompiledModel

THREADS = 2
OPEN3D_VOXEL = 0.05


def _versus(ours: float, other: float) -> tuple[str, str, str]:
    digits = int(ours < 0.02)
    return f"{ours * 1e3:,.{digits}f} ms", f"{other * 1e3:,.{digits}f} ms", f"{other / ours:.1f}x"


def _spconv_means(generate: Any, points: torch.Tensor) -> tuple[Any, Any]:
    voxels, zyx, counts = generate(points)
    return zyx.numpy(), (voxels.sum(1) / counts[:, None]).numpy()


def beside_spconv(scans: Path, preset: str) -> tuple[CompiledModel, spcli.PointCloud, Any]:
    model, read = load_model(preset, threads=THREADS), read_scan(scans, preset)
    table = np.stack(list(read.fields.values()), axis=1).astype(np.float32)
    cloud = spcli.PointCloud(dict(zip(read.fields, table.T, strict=True)))
    grid = model.config.grid_for(preset).settings
    generate = PointToVoxel(grid.size, grid.range, table.shape[1], grid.max_voxels, grid.max_points)
    peer = partial(_spconv_means, generate, torch.from_numpy(table))
    zyx, means = peer()
    check_same(model.voxelize(cloud).tensor, np.pad(zyx[:, ::-1], ((0, 0), (1, 0))), means)
    return model, cloud, peer


def beside_open3d(scans: Path, scratch: Path) -> tuple[CompiledModel, spcli.PointCloud, Any]:
    (config := scratch / "thin.yaml").write_text(f"voxelize: {{size: {OPEN3D_VOXEL}}}")
    model, cloud = load_model(config, threads=THREADS), read_scan(scans, "second")
    theirs = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(cloud.xyz.astype(float)))
    peer = partial(theirs.voxel_down_sample, OPEN3D_VOXEL)
    # Its grid starts half a voxel before the cloud's corner.
    xyz = cloud.xyz.astype(float)
    moved = spcli.PointCloud(
        dict(zip("xyz", (xyz - (xyz.min(axis=0) - OPEN3D_VOXEL / 2)).T, strict=True))
    )
    np.testing.assert_equal(len(model.voxelize(moved).tensor), len(peer().points))
    return model, cloud, peer


def voxelizing(scans: Path, scratch: Path, rounds: int, targets: Targets) -> None:
    cases = [(f"`{p}`", "spconv", 2, beside_spconv(scans, p)) for p in ("second", "centerpoint")]
    cases.append(("5 cm, unbounded", "Open3D", 10, beside_open3d(scans, scratch)))
    rows = []
    for name, library, times, (model, cloud, peer) in cases:
        ours, other = alternate([partial(model.voxelize, cloud), peer], 5 * rounds)
        targets.require(other >= times * ours, f"voxelizing for {name} {times}x {library}'s")
        rows.append((name, f"{len(cloud):,}", library, *_versus(ours, other), f"{times}x"))
    print_markdown(
        ("Voxelizing", "Points", "Peer", "spcli", "Peer's time", "Ratio", "Target"), rows
    )


def commands(scans: Path, scratch: Path, rounds: int, targets: Targets) -> None:
    scan, script = scans / SCANS["second"][0], Path(__file__).with_name("spconv_script.py")
    run = [SPCLI, "run", "second", scan, "--threads", THREADS, "-o", scratch / "a.npz"]
    peer = [sys.executable, script, scan, scratch / "b.npz", THREADS]
    ours, other, helping = command_costs([run, peer, [SPCLI, "--help"]], rounds)
    targets.require(ours.seconds < other.seconds / 4, "the command in a quarter of the time")
    targets.require(ours.megabytes < 250, "the command under 250 MB")
    targets.require(helping.seconds < 0.2, "--help in 0.2 s")
    memory = (f"{ours.megabytes:.0f} MB", f"{other.megabytes:.0f} MB")
    rows = [
        ("`run second`, time", *_versus(ours.seconds, other.seconds)),
        ("`run second`, peak memory", *memory, f"{other.megabytes / ours.megabytes:.1f}x"),
        ("`--help`", f"{helping.seconds * 1e3:.0f} ms", "-", "-"),
    ]
    print_markdown(("Start to finish", "spcli", "spconv", "Ratio"), rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    given, targets = parser.parse_args(), Targets()
    torch.set_num_threads(THREADS)
    print(f"{processor_name()}, {THREADS} threads\n")
    with tempfile.TemporaryDirectory() as scratch:
        voxelizing(given.scans, Path(scratch), given.rounds, targets)
        commands(given.scans, Path(scratch), given.rounds, targets)
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
