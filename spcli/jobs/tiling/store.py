"""A cloud's points on the disk, with their voxels, from which any tile's can be gathered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from spcli.backends.protocol import Device
from spcli.data.cloud import PointCloud
from spcli.data.geometry import Box, hull
from spcli.data.tensor import INT32_MAX, Array, trusted_tensor
from spcli.errors import SpcliError, option
from spcli.inputs.features import feature_columns
from spcli.inputs.grid import Grid, VoxelSettings, make_grid
from spcli.inputs.store import DiskArray, save_arrays
from spcli.inputs.voxelize import PointCounts, Voxels, voxels_of
from spcli.jobs.tiling.halo import overlap


@dataclass(frozen=True)
class Part:
    """The kept points among some consecutive ones of a file, sorted by voxel."""

    source: int
    first: int  # The index of the file's point that `order` counts from.
    corner: tuple[int, ...]  # The voxel that `cells` count from.
    box: Box
    order: DiskArray
    cells: tuple[DiskArray, ...]
    features: tuple[DiskArray, ...]

    def rows_in(self, box: Box) -> Array:
        (left, right), (near, far) = (
            np.clip([low - corner, high - corner], 0, INT32_MAX).astype(np.int32)
            for (low, high), corner in zip(box, self.corner, strict=False)
        )
        begin, end = self.cells[0].open().searchsorted([left, right])
        y = self.cells[1].open()[begin:end]
        rows: Array = begin + np.flatnonzero((y >= near) & (y < far))
        return rows


def store_part(
    cloud: PointCloud, source: int, first: int, grid: Grid, device: Device, folder: Path
) -> tuple[Part | None, Voxels]:
    """The voxels are without caps, and count from the part's own corner."""
    uncapped = make_grid(replace(grid.settings, origin="min", max_points=None, reduce="first"))
    columns = feature_columns(cloud, uncapped)
    voxels, raw = voxels_of(cloud, uncapped, device, columns)
    order = np.argsort(voxels.point_voxel, kind="stable")[len(cloud) - voxels.counts.kept :]
    if len(order) == 0:
        return None, voxels
    cells = voxels.tensor.coords[voxels.point_voxel[order], 1:].T
    corner = tuple(raw.shift)
    box = tuple((c, c + int(along.max()) + 1) for c, along in zip(corner, cells[:2], strict=False))
    stored = save_arrays(
        folder, order.astype(np.int32), *cells, *(column[order] for column in columns)
    )
    placed = tuple(stored[1 : 1 + grid.axes]), tuple(stored[1 + grid.axes :])
    return Part(source, first, corner, box, stored[0], *placed), voxels


def shift_of(grid: Grid, corners: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """What is subtracted from every voxel of a cloud whose parts have these corners."""
    if grid.settings.origin == "min" and corners:
        return tuple(map(min, zip(*corners, strict=True)))
    return (0,) * grid.axes


def moved(box: Box, shift: Sequence[int], sign: int) -> Box:
    per_axis = zip(box, shift, strict=False)
    return tuple((low + sign * by, high + sign * by) for (low, high), by in per_axis)


@dataclass(frozen=True)
class TileInput:
    voxels: Voxels
    points: Array  # For each, its index in the file that was asked for, or -1 if from another.
    x: Array  # Of each point's voxel.
    y: Array
    isolated_share: float


@dataclass(frozen=True)
class PointStore:
    """Boxes are in the network's coordinates, from which `shift` has been subtracted."""

    grid: Grid
    parts: Sequence[Part]
    shift: tuple[int, ...]

    @classmethod
    def of(cls, grid: Grid, parts: Sequence[Part]) -> "PointStore":
        return cls(grid, parts, shift_of(grid, [part.corner for part in parts]))

    def bounds(self, source: int) -> Box | None:
        boxes = [part.box for part in self.parts if part.source == source]
        return moved(reduce(hull, boxes), self.shift, -1) if boxes else None

    def _rows(self, box: Box, source: int | None = None) -> Iterator[tuple[Part, Array]]:
        box = moved(box, self.shift, 1)
        for part in self.parts:
            if source in (None, part.source) and overlap(part.box, box):
                yield part, part.rows_in(box)

    def count(self, box: Box, source: int | None = None) -> int:
        return sum(len(rows) for _, rows in self._rows(box, source))

    def near(self, box: Box) -> "PointStore":
        """All that a task for this box has to be sent."""
        box = moved(box, self.shift, 1)
        return PointStore(self.grid, [p for p in self.parts if overlap(p.box, box)], self.shift)

    def gather(self, box: Box, source: int, device: Device) -> TileInput:
        """Each voxel's points come in the order of the files, as they do without tiles."""
        found, grid = list(self._rows(box)), self.grid

        def joined(arrays: list[Array]) -> Array:
            return np.concatenate(arrays) if arrays else np.zeros(0)

        cells = [
            joined([p.cells[a].open()[rows] + np.float64(p.corner[a] - by) for p, rows in found])
            for a, by in enumerate(self.shift)
        ]
        features = [
            joined([part.features[index].open()[rows] for part, rows in found])
            for index in range(len(grid.features))
        ]
        points = [
            part.order.open()[rows] + np.int64(part.first)
            if part.source == source
            else np.full(len(rows), -1)
            for part, rows in found
        ]
        kept = {key: getattr(grid.settings, key) for key in ("reduce", "max_points")}
        in_cells = make_grid(VoxelSettings(size=(1.0,) * grid.axes, **kept))
        try:
            raw = device.voxelize(cells, features, None, in_cells)
        except SpcliError as error:
            error.hint = f"Use {option('recenter')}, or larger voxels."
            raise
        tensor = trusted_tensor(raw.coords, raw.features, grid.shape)
        voxels = Voxels(tensor, raw.point_voxel, PointCounts(**raw.counts), (), grid.size)
        return TileInput(
            voxels, joined(points).astype(np.int64), cells[0], cells[1], raw.isolated_share
        )
