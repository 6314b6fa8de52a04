"""The scans that the presets are timed on, and what several benchmarks do with them."""

from pathlib import Path
from typing import Any

import numpy as np
from scan_files import SCANS

import spcli

__all__ = ["COMPARED", "SCANS", "check_same", "read_scan"]

COMPARED = {"second": "conv_out", "centerpoint": "conv_out", "minkunet": "classifier"}


def read_scan(folder: Path, preset: str) -> spcli.PointCloud:
    name, layout = SCANS[preset]
    return spcli.read_cloud(folder / name, **layout)


def check_same(ours: spcli.SparseTensor, coords: Any, features: Any) -> None:
    """A ratio means nothing unless both sides did the same work."""
    theirs = spcli.SparseTensor(coords, features)
    np.testing.assert_array_equal(ours.coords, theirs.coords)
    tolerance = 1e-4 * np.abs(ours.features).max()
    np.testing.assert_allclose(ours.features, theirs.features, rtol=0, atol=tolerance)
