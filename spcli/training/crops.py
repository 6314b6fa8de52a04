"""Drawing a step's crops from the stored clouds, augmented, and voxelizing them as one batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spcli.backends.protocol import Device
from spcli.config.schema import Training
from spcli.data.tensor import Array, trusted_tensor
from spcli.inputs.features import feature_columns
from spcli.inputs.grid import Grid
from spcli.inputs.voxelize import Voxels, voxels_of
from spcli.training.store import TARGET, StoredCloud

Random = np.random.Generator
_FEWEST_POINTS_IN_A_CELL = 12  # A cloud that is sparse already is not thinned further.
_NORMALS = ("nx", "ny", "nz")


@dataclass(frozen=True)
class Crop:
    voxels: Voxels
    targets: Array  # For each point, its set of classes, or -1.


def voxelized(stored: StoredCloud, fields: dict[str, Array], grid: Grid, device: Device) -> Crop:
    targets = fields.pop(TARGET)
    cloud = stored.cloud(fields)
    return Crop(voxels_of(cloud, grid, device, feature_columns(cloud, grid))[0], targets)


def fields_of(records: Array) -> dict[str, Array]:
    return {name: records[name] for name in records.dtype.names or ()}


class CropSampler:
    """Each group of clouds is drawn equally often, and within it larger clouds more often."""

    def __init__(
        self,
        groups: Sequence[Sequence[StoredCloud]],
        grid: Grid,
        settings: Training,
        device: Device,
    ) -> None:
        self._grid, self._settings, self._device = grid, settings, device
        self._clouds = [stored for group in groups for stored in group]
        sizes = [np.sqrt([s.voxels[s.labelled > 0].sum() for s in group]) for group in groups]
        self._shares = np.concatenate([size / size.sum() / len(groups) for size in sizes])

    def batch(self, rng: Random) -> Crop:
        chosen = rng.choice(len(self._clouds), self._settings.batch, p=self._shares)
        return as_batch([self._crop(self._clouds[index], rng) for index in chosen])

    def _crop(self, stored: StoredCloud, rng: Random) -> Crop:
        settings = self._settings
        # Half of the crops keep every point, and the others as few as the settings allow.
        share = settings.thin ** max(0.0, rng.uniform(-1, 1))
        share = min(1, max(share, _FEWEST_POINTS_IN_A_CELL / stored.points.mean()))
        odds = stored.voxels * (stored.labelled > 0)
        centre = stored.cells[rng.choice(len(odds), p=odds / odds.sum())]
        nearest = np.argsort(np.abs(stored.cells - centre).max(axis=1), kind="stable")
        sizes = stored.voxels * -np.expm1(-share * stored.points / stored.voxels)
        sizes = stored.voxels if share == 1 else sizes
        taken = 1 + np.searchsorted(np.cumsum(sizes[nearest]), settings.voxels)
        records = stored.read(np.sort(nearest[:taken]))
        if share < 1:
            records = records[rng.random(len(records)) < max(share, 500 / len(records))]
        # A sweep turns about its sensor, so that features keep their meaning.
        around_origin = (stored.cells.min(axis=0) < 0).all() and (
            stored.cells.max(axis=0) > 0
        ).all()
        pivot = [0, 0, 0] if around_origin else [*centre, records["z"].mean()]
        fields = _moved(fields_of(records), pivot, settings, self._grid, rng)
        return voxelized(stored, fields, self._grid, self._device)


def _moved(
    fields: dict[str, Array], pivot: Sequence[float], settings: Training, grid: Grid, rng: Random
) -> dict[str, Array]:
    """Turned, mirrored, tilted, scaled, and shifted against the voxels and the strides."""
    # Streets and walls often run along an axis, which makes voxels line up.
    yaw = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.08 if rng.random() < 0.3 else 1)
    turn = np.array([[np.cos(yaw), -np.sin(yaw), 0], [np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
    turn = turn * [1, rng.choice([-1, 1]), 1] if settings.turn else np.eye(3)
    pitch, roll = rng.normal(0, settings.tilt * (4 if rng.random() < 0.2 else 1), 2)
    rotation = np.array([[1, 0, -pitch], [0, 1, -roll], [pitch, roll, 1]]) @ turn
    scale = 1 + rng.uniform(-1, 1) * settings.scale
    shift = rng.uniform(-1, 1, 3) * settings.shift * min(grid.size)
    centred = [fields[axis] - middle for axis, middle in zip("xyz", pivot, strict=True)]
    moved = dict(fields)
    for axis, row, place in zip("xyz", rotation * scale, pivot + shift, strict=True):
        moved[axis] = _dot(row, centred) + place
    if set(_NORMALS) <= fields.keys():
        normals = [fields[name] for name in _NORMALS]
        moved |= {name: _dot(row, normals) for name, row in zip(_NORMALS, rotation, strict=True)}
    return moved


def _dot(row: Array, columns: Sequence[Array]) -> Array:
    """Not BLAS, whose order of summing may change with its threads."""
    return np.asarray(row[0] * columns[0] + row[1] * columns[1] + row[2] * columns[2])


def as_batch(crops: Sequence[Crop]) -> Crop:
    tensors, point_voxel, rows = [crop.voxels.tensor for crop in crops], [], 0
    for crop in crops:
        own = crop.voxels.point_voxel
        point_voxel.append(np.where(own < 0, -1, own + rows))
        rows += len(crop.voxels.tensor)
    coords = np.concatenate([tensor.coords for tensor in tensors])
    coords[:, 0] = np.repeat(np.arange(len(crops)), [len(tensor) for tensor in tensors])
    features = np.concatenate([tensor.features for tensor in tensors])
    tensor = trusted_tensor(coords, features, tensors[0].shape)
    voxels = replace(crops[0].voxels, tensor=tensor, point_voxel=np.concatenate(point_voxel))
    return Crop(voxels, np.concatenate([crop.targets for crop in crops]))
