"""Crops of the stored clouds: random, augmented ones to train on, and fixed ones to validate on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from numpy.random import Generator

from spcli.backends.protocol import Device
from spcli.config.schema import Training
from spcli.data import affine
from spcli.data.cloud import normal_names
from spcli.data.tensor import Array, trusted_tensor
from spcli.evaluate.confusion import Tally
from spcli.inputs.grid import Grid, make_grid
from spcli.inputs.store import CELL_VOXELS
from spcli.inputs.voxelize import Voxels, voxelize
from spcli.training.store import TARGET, Labels, StoredCloud

_FEWEST_POINTS_IN_A_CELL = 12  # A cloud that is sparse already is not thinned further.
_FEWEST_POINTS_IN_A_CROP = 500
_MOST_VALIDATION_VOXELS = 2_000_000  # Beyond this, evenly spaced pieces stand for all.
_PIECE_VOXELS = 250_000
_MARGIN_CELLS = 4  # Around a piece, for context. Their points are not scored.


@dataclass(frozen=True)
class Crop:
    """Voxelized points, with the index of each point's set of classes, or -1."""

    voxels: Voxels
    targets: Array
    labels: Sequence[Labels]  # Those of each sample's whole cloud.


def _voxelized(stored: StoredCloud, fields: dict[str, Array], grid: Grid, device: Device) -> Crop:
    targets = fields.pop(TARGET)
    cloud = stored.blank.with_fields(fields)
    return Crop(voxelize(cloud, grid, device), targets, [stored.labels])


def _fields_of(records: Array) -> dict[str, Array]:
    return {name: records[name] for name in records.dtype.names or ()}


class CropSampler:
    """Each group of clouds is drawn equally often, and within it larger clouds more often.

    Every batch gets one more crop from the clouds in `rehearsed`, if there are any.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[StoredCloud]],
        grid: Grid,
        settings: Training,
        device: Device,
        rehearsed: Sequence[StoredCloud],
    ) -> None:
        self._rehearsed = rehearsed
        if grid.settings.origin == "lowest":  # That would undo the crops' shifts in z.
            grid = make_grid(msgspec.structs.replace(grid.settings, origin="zero"))
        self._grid, self._settings, self._device = grid, settings, device
        self._clouds = [stored for group in groups for stored in group]
        sizes = [np.sqrt([s.voxels[s.labelled > 0].sum() for s in group]) for group in groups]
        self._shares = np.concatenate([size / size.sum() / len(groups) for size in sizes])

    def batch(self, rng: Generator) -> Crop:
        """One step's crops, as one tensor."""
        chosen = rng.choice(len(self._clouds), self._settings.batch, p=self._shares)
        crops = [self._crop(self._clouds[index], rng) for index in chosen]
        if self._rehearsed:
            index = int(rng.integers(len(self._rehearsed)))
            crops.append(self._crop(self._rehearsed[index], rng))
        return _as_batch(crops)

    def _crop(self, stored: StoredCloud, rng: Generator) -> Crop:
        settings = self._settings
        # Half of the crops keep every point, and the others as few as the settings allow.
        share = settings.thin ** max(0.0, rng.uniform(-1, 1))
        share = min(1, max(share, _FEWEST_POINTS_IN_A_CELL / stored.points.mean()))
        odds = stored.voxels * (stored.labelled > 0)
        centre = stored.cells[rng.choice(len(odds), p=odds / odds.sum())]
        nearest = np.argsort(np.abs(stored.cells - centre).max(axis=1), kind="stable")
        # The expected voxels of each cell after thinning.
        sizes = stored.voxels * -np.expm1(-share * stored.points / stored.voxels)
        sizes = stored.voxels if share == 1 else sizes
        taken = 1 + np.searchsorted(np.cumsum(sizes[nearest]), settings.voxels)
        records = stored.read(np.sort(nearest[:taken]))
        if share < 1:
            share = max(share, _FEWEST_POINTS_IN_A_CROP / len(records))
            records = records[rng.random(len(records)) < share]
        # A sweep turns about its sensor, so that features keep their meaning.
        low, high = stored.cells.min(axis=0), stored.cells.max(axis=0)
        around_origin = ((low < 0) & (high > 0)).all()
        pivot = [0, 0, 0] if around_origin else [*centre, records["z"].mean()]
        fields = _augmented(_fields_of(records), pivot, settings, self._grid, rng)
        return _voxelized(stored, fields, self._grid, self._device)


def _augmented(
    fields: dict[str, Array], pivot: Sequence[float], settings: Training, grid: Grid, rng: Generator
) -> dict[str, Array]:
    """Rotate, mirror, tilt and scale the points, and shift them against the voxel grid."""
    # Streets and walls often run along an axis, which makes voxels line up.
    yaw = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.08 if rng.random() < 0.3 else 1)
    turn = np.array([[np.cos(yaw), -np.sin(yaw), 0], [np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
    turn = turn * [1, rng.choice([-1, 1]), 1] if settings.turn else np.eye(3)
    pitch, roll = rng.normal(0, settings.tilt * (4 if rng.random() < 0.2 else 1), 2)
    rotation = np.array([[1, 0, -pitch], [0, 1, -roll], [pitch, roll, 1]]) @ turn
    scale = 1 + rng.uniform(-1, 1) * settings.scale
    shift = rng.uniform(-1, 1, 3) * settings.shift * min(grid.size[:3])
    centred = [fields[axis] - middle for axis, middle in zip("xyz", pivot, strict=True)]
    placed = affine.turned_columns(rotation * scale, centred) + (pivot + shift)[:, None]
    moved = fields | dict(zip("xyz", placed, strict=True))
    for names in normal_names(fields):
        normals = affine.turned_columns(rotation, [fields[name] for name in names])
        moved |= dict(zip(names, normals, strict=True))
    return moved


def _as_batch(crops: Sequence[Crop]) -> Crop:
    tensors, point_voxel, rows = [crop.voxels.tensor for crop in crops], [], 0
    for crop in crops:
        in_crop = crop.voxels.point_voxel
        point_voxel.append(np.where(in_crop < 0, -1, in_crop + rows))
        rows += len(crop.voxels.tensor)
    coords = np.concatenate([tensor.coords for tensor in tensors])
    coords[:, 0] = np.repeat(np.arange(len(crops)), [len(tensor) for tensor in tensors])
    features = np.concatenate([tensor.features for tensor in tensors])
    tensor = trusted_tensor(coords, features, tensors[0].shape)
    voxels = replace(crops[0].voxels, tensor=tensor, point_voxel=np.concatenate(point_voxel))
    labels = [each for crop in crops for each in crop.labels]
    return Crop(voxels, np.concatenate([crop.targets for crop in crops]), labels)


class ValidationPieces:
    """Fixed pieces of the validation clouds, each small enough to run at once."""

    def __init__(self, clouds: Sequence[StoredCloud], grid: Grid, device: Device) -> None:
        pieces = [(c, cells) for c in clouds for cells in _halved(c, np.arange(len(c.cells)))]
        step = -(-sum(int(cloud.voxels.sum()) for cloud in clouds) // _MOST_VALIDATION_VOXELS)
        self._pieces, self._grid, self._device = pieces[::step], grid, device
        # Points outside the voxels are misses, as in `evaluate`. They count in the pieces' share.
        scored = sum(cloud.labelled[cells].sum() for cloud, cells in self._pieces)
        share = scored / sum(cloud.labelled.sum() for cloud in clouds)
        dropped = sum((cloud.labels.dropped for cloud in clouds), Tally())
        self.dropped = Tally({both: round(share * points) for both, points in dropped.items()})

    def crops(self) -> Iterator[Crop]:
        """Each piece with its margin, whose points have no target."""
        margin = (_MARGIN_CELLS + 0.5) * CELL_VOXELS * np.array(self._grid.size[:2])
        for stored, piece in self._pieces:
            centres = stored.cells[piece]
            low, high = centres.min(axis=0) - margin, centres.max(axis=0) + margin
            cells = np.flatnonzero(((stored.cells > low) & (stored.cells < high)).all(axis=1))
            fields = _fields_of(stored.read(cells))
            scored = np.repeat(np.isin(cells, piece), stored.points[cells])
            fields[TARGET] = np.where(scored, fields[TARGET], -1)
            yield _voxelized(stored, fields, self._grid, self._device)


def _halved(stored: StoredCloud, cells: Array) -> Iterator[Array]:
    if not stored.labelled[cells].any():
        return
    if stored.voxels[cells].sum() <= _PIECE_VOXELS or len(cells) == 1:
        yield cells
        return
    longest = np.ptp(stored.cells[cells], axis=0).argmax()
    ordered = cells[np.argsort(stored.cells[cells, longest], kind="stable")]
    for half in np.array_split(ordered, 2):
        yield from _halved(stored, half)
