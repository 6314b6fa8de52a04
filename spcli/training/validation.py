"""Fixed pieces of the validation clouds, each small enough to run at once."""

from collections.abc import Iterator, Sequence

import numpy as np

from spcli.backends.protocol import Device
from spcli.data.tensor import Array
from spcli.inputs.grid import Grid
from spcli.training.crops import Crop, fields_of, voxelized
from spcli.training.store import CELL_VOXELS, TARGET, StoredCloud

MOST_VOXELS = 2_000_000  # Beyond this, evenly spaced pieces stand for all.
_PIECE_VOXELS = 250_000
_MARGIN_CELLS = 4  # Around a piece, for context. Their points are not scored.


def validation_crops(clouds: Sequence[StoredCloud], grid: Grid, device: Device) -> Iterator[Crop]:
    pieces = [(c, runs) for c in clouds for runs in _halved(c, np.arange(len(c.cells)))]
    total = sum(int(stored.voxels.sum()) for stored in clouds)
    for stored, own in pieces[:: -(-total // MOST_VOXELS)]:
        margin = (_MARGIN_CELLS + 0.5) * CELL_VOXELS * np.array(grid.size[:2])
        low, high = stored.cells[own].min(axis=0) - margin, stored.cells[own].max(axis=0) + margin
        runs = np.flatnonzero(((stored.cells > low) & (stored.cells < high)).all(axis=1))
        fields = fields_of(stored.read(runs))
        scored = np.repeat(np.isin(runs, own), stored.points[runs])
        fields[TARGET] = np.where(scored, fields[TARGET], -1)
        yield voxelized(stored, fields, grid, device)


def _halved(stored: StoredCloud, runs: Array) -> Iterator[Array]:
    if not stored.labelled[runs].any():
        return
    if stored.voxels[runs].sum() <= _PIECE_VOXELS or len(runs) == 1:
        yield runs
        return
    longest = np.ptp(stored.cells[runs], axis=0).argmax()
    ordered = runs[np.argsort(stored.cells[runs, longest], kind="stable")]
    for half in np.array_split(ordered, 2):
        yield from _halved(stored, half)
