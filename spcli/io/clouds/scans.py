"""Joining the scans of a terrestrial scanner, each taken from its own pose, into one cloud."""

import numpy as np

from spcli.data.tensor import AXIS_NAMES, Array
from spcli.io.clouds.contents import Columns

_NORMALS = ("nx", "ny", "nz")


def product(matrix: Array, vectors: Array) -> Array:
    # Not matmul: BLAS picks its own order of operations on each machine.
    return np.stack(
        [row[0] * vectors[0] + row[1] * vectors[1] + row[2] * vectors[2] for row in matrix]
    )


def turned(scan: Columns, rotation: Array, translation: Array) -> Columns:
    """The scan in the file's frame."""
    xyz = product(rotation, np.stack([scan[axis] for axis in AXIS_NAMES])) + translation[:, None]
    placed = scan | dict(zip(AXIS_NAMES, xyz, strict=True))
    if set(_NORMALS) <= scan.keys():
        normals = product(rotation, np.stack([scan[name] for name in _NORMALS]))
        placed |= dict(zip(_NORMALS, normals, strict=True))
    return placed


def joined(scans: list[Columns]) -> Columns:
    """The field `scan` numbers them. A field that a scan lacks is NaN there."""
    if not scans:
        return {axis: np.zeros(0) for axis in AXIS_NAMES}
    scans = [s | {"scan": np.full(len(s["x"]), i, np.int32)} for i, s in enumerate(scans)]
    names = dict.fromkeys(name for scan in scans for name in scan)
    return {
        name: np.concatenate([scan.get(name, np.full(len(scan["x"]), np.nan)) for scan in scans])
        for name in names
    }
