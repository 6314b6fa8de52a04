"""Labelled points on the disk, in square cells, from which any crop can be read."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from spcli.backends.devices import open_device
from spcli.config.config import Config
from spcli.config.truth import label_field_of, truth_codes
from spcli.data.cloud import Adjustments, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array, unique_rows, whole_numbers
from spcli.errors import located
from spcli.inputs.features import feature_columns, in_metres
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Source
from spcli.inputs.voxelize import voxels_of
from spcli.io.files import writing
from spcli.jobs.memory import is_las

CELL_VOXELS = 16  # Along a cell's edge.
TARGET = "target class"  # No field of a cloud can be named so in an expression.
_POINTS_AT_ONCE = 2_000_000


class Targets:
    """Each code stands for a set of classes: one that several classes list means any of them."""

    def __init__(self, config: Config) -> None:
        assert config.classes is not None
        self._classes, self.classes = config.classes, len(config.classes.names)
        self.sets: list[tuple[int, ...]] = [(index,) for index in range(self.classes)]

    def of_codes(self, codes: Array, field: str) -> Array:
        """For each code, its set's index, or -1 if no class lists it."""
        listed, found = truth_codes(self._classes, field), []
        distinct, place = np.unique(codes, return_inverse=True)
        for code in distinct.tolist():
            members = tuple(index for index, own in enumerate(listed) if code in own)
            if members and members not in self.sets:
                self.sets.append(members)
            found.append(self.sets.index(members) if members else -1)
        return np.array(found, np.int32)[place]


@dataclass(frozen=True)
class StoredCloud:
    """One input. A large one is stored in parts, so a cell may have several runs of records."""

    name: str
    path: Path
    record: np.dtype
    cells: Array  # [runs, 2]: where each run lies.
    starts: Array  # [runs + 1], in records.
    voxels: Array  # In each run.
    labelled: Array  # Points in each run.
    color_scale: int | None
    adjustments: Adjustments

    @property
    def points(self) -> Array:
        return np.diff(self.starts)

    def read(self, runs: Array) -> Array:
        """The records of these runs, which are in rising order."""
        groups = np.split(runs, np.flatnonzero(np.diff(runs) != 1) + 1)  # Neighbours in the file.
        with self.path.open("rb") as file:
            chunks = []
            for group in groups:
                first, end = self.starts[group[0]], self.starts[group[-1] + 1]
                file.seek(first * self.record.itemsize)
                chunks.append(file.read((end - first) * self.record.itemsize))
        return np.frombuffer(b"".join(chunks), self.record)

    def cloud(self, fields: dict[str, Array]) -> PointCloud:
        cloud = PointCloud(fields, self.name)
        cloud.color_scale, cloud.details.adjustments = self.color_scale, self.adjustments
        cloud.details.kept_classes = None  # What is held back was never stored.
        return cloud


class Store:
    def __init__(
        self, folder: Path, config: Config, reader: CloudReader, label_field: str | None
    ) -> None:
        self.targets, self.digest = Targets(config), hashlib.sha256()
        self._folder, self._reader, self._label_field = folder, reader, label_field
        self._grid, self._files = config.grid_for("the training data"), 0
        used = (name for expression in self._grid.expressions for name in expression.names)
        self._fields = list(dict.fromkeys([*AXIS_NAMES, *used]))
        kinds = [(name, "f8" if name in tuple(AXIS_NAMES) else "f4") for name in self._fields]
        self._record = np.dtype([*kinds, (TARGET, "i4")])

    def add(self, source: Source) -> tuple[StoredCloud, Array]:
        """Also returns how many points each class has."""
        self._files += 1
        path, counts = self._folder / f"{self._files}.points", np.zeros(self.targets.classes, int)
        parts, runs, color_scale = self._parts(source), [], None
        first = next(parts)
        with located(source.name):
            field = label_field_of(first, self._label_field)
        with path.open("wb") as file:
            for part in chain([first], parts):
                records, *own = self._in_cells(part, field)
                with writing(path):
                    file.write(records.data)
                self.digest.update(records.data)
                runs.append(own)
                counts += np.bincount(records[TARGET] + 1, minlength=len(counts) + 1)[
                    1 : len(counts) + 1
                ]
                color_scale = part.color_scale and max(part.color_scale, color_scale or 0)
        cells, points, voxels, labelled = map(np.concatenate, zip(*runs, strict=True))
        starts, adjusted = np.concatenate([[0], np.cumsum(points)]), first.details.adjustments
        stored = StoredCloud(
            source.name, path, self._record, cells, starts, voxels, labelled, color_scale, adjusted
        )
        return stored, counts

    def _parts(self, source: Source) -> Iterator[PointCloud]:
        reader = self._reader
        needs_all = reader.recenter or reader.normals or reader.remove_outliers
        if needs_all or not is_las(source):
            return iter([reader.read(source)])
        return map(reader.adjust, reader.read_in_parts(source, _POINTS_AT_ONCE))

    def _in_cells(self, cloud: PointCloud, field: str) -> Sequence[Array]:
        """The records by cell; and each cell's place, points, voxels and labelled points."""
        grid = self._grid
        voxels = voxels_of(cloud, grid, open_device(), feature_columns(cloud, grid))[0]
        cells, cell_of_voxel = unique_rows(voxels.tensor.coords[:, 1:3] // CELL_VOXELS)
        kept = np.flatnonzero(voxels.point_voxel >= 0)
        cell = cell_of_voxel[voxels.point_voxel[kept]]
        kept = kept[np.argsort(cell, kind="stable")]
        records = np.empty(len(kept), self._record)
        with located(cloud.source):
            metres = in_metres(cloud)
            for name in self._fields:
                records[name] = metres[name][kept]
            codes = whole_numbers(cloud[field][kept], f"'{field}'")
        records[TARGET] = self.targets.of_codes(codes, field)
        edge = CELL_VOXELS * np.array(grid.size[:2])
        centres = np.array(voxels.origin[:2]) + (cells + 0.5) * edge
        points = np.bincount(cell, minlength=len(cells))
        labelled = np.bincount(np.sort(cell), records[TARGET] >= 0, len(cells))
        return records, centres, points, np.bincount(cell_of_voxel, minlength=len(cells)), labelled
