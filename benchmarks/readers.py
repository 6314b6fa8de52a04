"""Time reading a million points beside Open3D, laspy and pyarrow. Exits with 1 on a missed target.

python benchmarks/readers.py
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import laspy
import numpy as np
import open3d
import pyarrow.csv
from measure import alternate, print_markdown

import spcli
from spcli.io.clouds.writers import write_cloud
from spcli.machine import processor_name


def make_files(folder: Path, points: int) -> None:
    street = spcli.read_cloud("sample:street").xyz.astype(np.float64)
    xyz = np.concatenate([street + 7 * copy for copy in range(1 + points // len(street))])
    xyz = xyz[:points].round(3)
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(xyz))
    cloud.colors = open3d.utility.Vector3dVector(xyz % 1)
    for name in ("binary.pcd", "compressed.pcd", "ascii.pcd", "binary.ply", "ascii.ply"):
        options = {"write_ascii": "ascii" in name, "compressed": "compressed" in name}
        open3d.io.write_point_cloud(str(folder / name), cloud, **options)
    for name in ("points.laz", "points.csv"):
        write_cloud(folder / name, spcli.PointCloud(dict(zip("xyz", xyz.T, strict=True))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1_000_000)
    points = parser.parse_args().points
    parallel = partial(laspy.read, laz_backend=laspy.LazBackend.LazrsParallel)
    peers: dict[str, tuple[str, Callable[[str], object], float]] = {
        ".pcd": ("Open3D", open3d.io.read_point_cloud, 1.0),
        ".ply": ("Open3D", open3d.io.read_point_cloud, 1.0),
        ".laz": ("laspy, parallel", parallel, 1.1),
        ".csv": ("pyarrow", pyarrow.csv.read_csv, 1.5),
    }
    rows, missed = [], False
    with tempfile.TemporaryDirectory() as scratch:
        make_files(Path(scratch), points)
        for path in sorted(Path(scratch).iterdir(), key=lambda path: (path.suffix, path.name)):
            name, read, allowed = peers[path.suffix]
            ours, theirs = alternate([partial(f, str(path)) for f in (spcli.read_cloud, read)], 11)
            times = (f"{seconds * 1e3:,.0f} ms" for seconds in (ours, theirs))
            rows.append((f"`{path.name}`", name, *times, f"{ours / theirs:.2f}", allowed))
            missed |= ours > allowed * theirs
    print(f"{processor_name()}, Open3D {open3d.__version__}\n")
    print_markdown(("File", "Peer", "spcli", "Peer's time", "Ratio", "Target"), rows)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
