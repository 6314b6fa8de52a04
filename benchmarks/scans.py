"""The scans that the presets are timed on, and what several benchmarks do with them."""

from pathlib import Path
from typing import Any

import numpy as np
from scan_files import SCANS

import spcli
from spcli.backends.devices import open_device
from spcli.data.precision import Precision
from spcli.model import CompiledModel, Network

__all__ = ["COMPARED", "SCANS", "check_same", "load_model", "read_scan", "turned", "write_sweeps"]

COMPARED = {"second": "conv_out", "centerpoint": "conv_out", "minkunet": "classifier"}


def load_model(
    config: str | Path,
    device: str = "cpu",
    threads: int | None = None,
    precision: Precision = Precision.FP32,
) -> CompiledModel:
    return CompiledModel(Network.load(config), open_device(device, threads), precision)


def read_scan(folder: Path, preset: str) -> spcli.PointCloud:
    name, layout = SCANS[preset]
    return spcli.read_cloud(folder / name, **layout)


def turned(points: np.ndarray, angle: float) -> np.ndarray:
    moved, (x, y) = points.copy(), points.T[:2]
    moved[:, 0] = np.cos(angle) * x - np.sin(angle) * y
    moved[:, 1] = np.sin(angle) * x + np.cos(angle) * y
    return moved


def write_sweeps(folder: Path, scan: Path, count: int) -> None:
    """Copies of a KITTI sweep, each turned by a hair, so that all take the same work."""
    points = np.fromfile(scan, np.float32).reshape(-1, 4)
    folder.mkdir()
    for index in range(count):
        turned(points, index * 1e-5).tofile(folder / f"{index:06}.bin")


def check_same(ours: spcli.SparseTensor, coords: Any, features: Any) -> None:
    """A ratio means nothing unless both sides did the same work."""
    theirs = spcli.SparseTensor(coords, features)
    np.testing.assert_array_equal(ours.coords, theirs.coords)
    tolerance = 1e-4 * np.abs(ours.features).max()
    np.testing.assert_allclose(ours.features, theirs.features, rtol=0, atol=tolerance)
