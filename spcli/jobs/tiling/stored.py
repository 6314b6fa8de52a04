"""A file's points in the store on disk: moving them there in parts, and voxelizing any box."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from spcli.backends.protocol import Device
from spcli.data.cloud import COLORS, PointCloud, canonical_name
from spcli.data.geometry import Box, hull
from spcli.data.tensor import INT32_MAX, Array, SparseTensor, trusted_tensor
from spcli.engine.halo import inside, overlap
from spcli.errors import SpcliError, located, option
from spcli.inputs.features import clamped, feature_columns, feature_fields, lowest_z
from spcli.inputs.grid import Grid, VoxelSettings, make_grid
from spcli.inputs.intake import Intake
from spcli.inputs.levelling import Levelling
from spcli.inputs.reader import POINTS_AT_ONCE, CloudStatistics, PartStatistics
from spcli.inputs.sources import Source
from spcli.inputs.store import Block, DiskArray, save_arrays, store_rows
from spcli.inputs.voxelize import PointCounts, Voxels
from spcli.io.files import resolved, writing
from spcli.jobs import memory
from spcli.jobs.folders import LOCK_NAME, locked
from spcli.jobs.hashes import InputSnapshot
from spcli.jobs.loop import FileTask
from spcli.jobs.recipe import Recipe
from spcli.jobs.workers import overlapped
from spcli.outputs.kind import PointOutput

_SCRATCH_NAME = re.compile(r"\.spcli-\w{8}\.tiles")
_BYTES_PER_POINT_IN_A_PART = 1000
# The stored columns: a point's index in its part, its voxel, and under `origin: lowest` its z.
_POINT, _VOXEL, _HEIGHT = "point", "voxel", "height"
_FIELD, _FOR_OUTPUT = "field ", "output "  # The starts of the other columns' names.


@contextmanager
def scratch_folder(home: Path | None) -> Iterator[Path]:
    """A new folder in `home`, which is beside the output, since /tmp is often in memory."""
    home = home or Path(tempfile.gettempdir())
    with writing(home):
        resolved(home).mkdir(parents=True, exist_ok=True)
        remove_abandoned_scratch(home)
        folder = resolved(home) / f".spcli-{os.urandom(4).hex()}.tiles"
        folder.mkdir()
    try:
        with locked(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned_scratch(home: Path) -> None:
    """Remove the scratch folders of jobs that were killed."""
    for path in home.glob(".spcli-*.tiles"):
        # A folder without a lock file is just being made, or being removed.
        is_scratch = _SCRATCH_NAME.fullmatch(path.name) and not path.is_symlink()
        if is_scratch and (path / LOCK_NAME).exists():
            with suppress(SpcliError, OSError), locked(path) as has_lock:
                if has_lock:
                    shutil.rmtree(path)


@dataclass(frozen=True)
class Part:
    """The kept points among some consecutive points of a file, with their voxels and fields."""

    file: int  # Its task's index.
    first: int  # The index in the file of the part's first point.
    corner: tuple[int, ...]  # The voxel from which the stored voxel coordinates count.
    block: Block
    constants: Mapping[str, float]  # The columns that are the same for all points.


@dataclass(frozen=True)
class StoredFile:
    input_hash: str  # From before the file was first read.
    parts: list[Part]
    at_once: int  # The points in each part but the last, dropped ones included.
    counts: PointCounts  # Before any cap.
    empty_cloud: PointCloud  # With the file's fields, CRS and adjustments.
    color_scale: int | None  # Of this file alone, also in a mosaic.
    records: list[DiskArray]  # Of a LAZ, so that it is decompressed only once.
    template: PointCloud | None  # No points, and the header that decodes `records`.
    intake: Intake
    lowest: float | None  # The z from which `origin: lowest` counts, for this file alone.


def hash_input(recipe: Recipe, task: FileTask) -> str:
    return InputSnapshot(task.source).digest()


def points_at_once(recipe: Recipe) -> int:
    return min(POINTS_AT_ONCE, recipe.memory // _BYTES_PER_POINT_IN_A_PART)


def read_parts(recipe: Recipe, source: Source, at_once: int) -> Iterator[PointCloud]:
    """The parts before any adjustment. A file that cannot be split must fit in memory."""
    if not recipe.reader.splits(source):
        whole_only = f"{option('normals')} or {option('remove_outliers')}"
        hint = f"LAZ, E57, Parquet and PLY are read in parts, but not with {whole_only}."
        with located(source.name):
            memory.require("reading it", memory.reading_bytes(source), recipe.memory, hint)
    return recipe.reader.read_in_parts(source, at_once)


def measure_file(recipe: Recipe, source: Source, scratch: Path) -> list[PartStatistics]:
    """A first pass over the points, which only recentring and colours need."""
    grid = recipe.model.config.grid_for(source.name)
    used = {canonical_name(name) for expression in grid.expressions for name in expression.names}
    if not recipe.reader.recenter and used.isdisjoint(COLORS):
        return []
    return recipe.reader.measure(read_parts(recipe, source, points_at_once(recipe)), scratch)


def store_file(
    recipe: Recipe,
    task: FileTask,
    input_hash: str,
    statistics: CloudStatistics,
    levelling: Levelling | None,
    scratch: Path,
) -> StoredFile:
    """Read a file in parts, and store each kept point's voxel and the fields that are in use.

    A mosaic's files share their `statistics` and `levelling`.
    """
    model, at_once = recipe.model, points_at_once(recipe)
    intake = model.intake(task.source.name)
    intake.levelling, grid = levelling, intake.grid
    # A voxel may have points in several parts, so caps, means and features wait for the tiles.
    uncapped = make_grid(replace(grid.settings, origin="min", max_points=None, reduce="first"))
    is_written = task.target is not None and recipe.output.needs_points
    counts, color_scale, empty = np.zeros(len(fields(PointCounts)), np.int64), 0, None

    heights: list[float | None] = []
    template, longest = None, 1

    def columns_of(part: PointCloud, in_metres: PointCloud) -> dict[str, Array]:
        seen = clamped(in_metres, grid)
        heights.append(lowest_z(seen, grid))
        columns = {_FIELD + name: values for name, values in feature_fields(seen, grid).items()}
        if grid.settings.origin == "lowest":
            columns[_HEIGHT] = columns.pop(_FIELD + "z", seen["z"])
        if is_written and isinstance(output := recipe.output, PointOutput):
            inputs = output.point_inputs(part, intake.levelling)
            columns |= {_FOR_OUTPUT + name: values for name, values in inputs.items()}
        return columns

    def voxelized() -> Iterator[_VoxelizedPart]:
        nonlocal counts, color_scale, empty, template, longest
        for read in read_parts(recipe, task.source, at_once):
            color_scale = max(color_scale, read.color_scale or 0)
            las, cloud = read.details.las, recipe.reader.adjust(read, statistics)
            is_spooled = is_written and las and las.header.fixed.are_points_compressed
            records = las.records if las and is_spooled and len(cloud) <= at_once else None
            if records is not None and counts.any():  # One part is quickly read again.
                template = read.take(np.zeros(0, np.intp))
            for begin in range(0, max(len(cloud), 1), at_once):
                part = cloud if len(cloud) <= at_once else cloud.take(slice(begin, begin + at_once))
                longest = max(longest, len(part))
                voxels, raw, metric = intake.add(part, model.device, uncapped)
                columns = columns_of(part, metric)
                yield _VoxelizedPart(int(counts.sum()), voxels, (*raw.shift,), columns, records)
                counts += astuple(voxels.counts)
            empty = cloud.take(np.zeros(0, np.intp))

    model.device.limit_memory(recipe.memory // 8)
    saved = list(overlapped(recipe, lambda part: part.save(task.index, scratch), voxelized(), 1))
    parts, records = [p for p, _ in saved if p], [r for _, spooled in saved for r in spooled]
    assert empty is not None
    totals, empty = PointCounts(*counts.tolist()), empty.with_fields(dict(empty.fields))
    empty.details.las = None
    intake.check_points(totals)
    lowest = least(heights)
    return StoredFile(
        input_hash,
        parts,
        longest,
        totals,
        empty,
        color_scale or None,
        records,
        template,
        intake,
        lowest,
    )


def least(heights: Iterable[float | None]) -> float | None:
    return min((height for height in heights if height is not None), default=None)


@dataclass(frozen=True)
class _VoxelizedPart:
    first: int
    voxels: Voxels
    corner: tuple[int, ...]
    columns: Mapping[str, Array]
    records: Array | None

    def save(self, file: int, scratch: Path) -> tuple[Part | None, list[DiskArray]]:
        """The stored part, unless none of its points is kept, and its spooled records."""
        spooled = [] if self.records is None else save_arrays(scratch, self.records)
        coords, rows = self.voxels.tensor.coords, self.voxels.point_voxel.astype(np.intp)
        if len(coords) == 0:
            return None, spooled
        constants = {name: float(v[0]) for name, v in self.columns.items() if v.strides == (0,)}
        columns = {name: values for name, values in self.columns.items() if name not in constants}
        from_corner = coords[:, 1:].astype(np.min_scalar_type(coords.max()))
        columns[_VOXEL] = from_corner.take(rows, axis=0)
        columns[_POINT] = np.arange(len(rows), dtype=np.int32)
        block = store_rows(scratch, coords, rows, columns, self.corner)
        return Part(file, self.first, self.corner, block, constants), spooled


def parts_to_write(recipe: Recipe, source: Source, stored: StoredFile) -> Iterator[PointCloud]:
    """The file's points again, as they were read."""
    if (template := stored.template) is not None:
        from spcli.io.clouds.las.reader import with_records

        parts: Iterator[PointCloud] = (with_records(template, r.open()) for r in stored.records)
    else:
        parts = recipe.reader.read_in_parts(source, stored.at_once, exactly=True)
    for part in parts:
        part.color_scale = stored.color_scale
        yield part


def shift_of(grid: Grid, corners: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """What is subtracted from every voxel of a cloud whose parts have these corners."""
    if grid.settings.origin == "min" and corners:
        return tuple(map(min, zip(*corners, strict=True)))
    return (0,) * grid.axes


def moved(box: Box, shift: Sequence[int], sign: int) -> Box:
    per_axis = zip(box, shift, strict=False)
    return tuple((low + sign * by, high + sign * by) for (low, high), by in per_axis)


@dataclass(frozen=True)
class BoxOfVoxels:
    tensor: SparseTensor  # With the halo.
    point_voxel: Array  # For the points in the box itself, of any file.
    points: Array  # The number of each, or -1 if its file only gives context.
    for_output: Mapping[str, Array]  # Their `point_inputs`.
    isolated_share: float


@dataclass(frozen=True)
class PointStore:
    """The parts of one file or of a mosaic. Boxes are in the network's coordinates."""

    grid: Grid
    parts: Sequence[Part]
    shift: tuple[int, ...]  # What `origin: min` subtracts to give those coordinates.
    # The files that are wanted, in order, each with the numbers of its points. These run on from
    # file to file. The other files only give context.
    numbers: Mapping[int, range]

    def bounds(self) -> dict[int, Box]:
        """Of each wanted file that has voxels."""
        boxes: dict[int, Box] = {}
        for part in (part for part in self.parts if part.file in self.numbers):
            boxes[part.file] = hull(part.block.box, boxes.get(part.file, part.block.box))
        return {file: moved(box, self.shift, -1) for file, box in boxes.items()}

    def _cells(self, box: Box) -> list[tuple[Part, Array]]:
        box = moved(box, self.shift, 1)
        near = (part for part in self.parts if overlap(part.block.box, box))
        return [(part, part.block.cells_in(box)) for part in near]

    def count(self, box: Box, only_wanted: bool = False) -> int:
        """The points in the cells that a box overlaps."""
        return sum(
            part.block.count(cells)
            for part, cells in self._cells(box)
            if part.file in self.numbers or not only_wanted
        )

    def voxelize(self, box: Box, with_halo: Box, device: Device) -> BoxOfVoxels:
        """Each voxel's points come in the order of the files, so it has an untiled run's bits."""
        grid, (position, columns, points) = self.grid, self._read(with_halo)
        stored = _starting_with(_FIELD, columns)
        if grid.settings.origin == "lowest":
            stored["z"] = columns[_HEIGHT]
            position[2] = (columns[_HEIGHT] - grid.low[2]) / grid.size[2]
        features = feature_columns(stored, len(points), grid)
        kept = {key: getattr(grid.settings, key) for key in ("reduce", "max_points", "fourth_axis")}
        in_cells = make_grid(VoxelSettings(size=(1.0,) * grid.axes, **kept))
        try:
            raw = device.voxelize(position, features, None, in_cells)
        except SpcliError as error:
            error.hint = f"Use {option('recenter')}, or larger voxels."
            raise
        needed = np.flatnonzero(inside(raw.coords, with_halo))  # Whole cells were read.
        new_row = np.full(len(raw.coords) + 1, -1, np.int32)
        new_row[needed] = np.arange(len(needed))
        ((left, right), (near, far)), (x, y) = box, position[:2]
        in_box = (x >= left) & (x < right) & (y >= near) & (y < far)
        coords, values = (array.take(needed, axis=0) for array in (raw.coords, raw.features))
        tensor, rows = trusted_tensor(coords, values, grid.shape), raw.point_voxel[in_box]
        wanted = {name: v[in_box] for name, v in _starting_with(_FOR_OUTPUT, columns).items()}
        return BoxOfVoxels(tensor, new_row.take(rows), points[in_box], wanted, raw.isolated_share)

    def _read(self, box: Box) -> tuple[list[Array], dict[str, Array], Array]:
        """The voxel coordinates, the columns and the numbers of the points in a box's cells."""
        total, end = self.count(box), 0
        is_long = any(numbers.stop > INT32_MAX for numbers in self.numbers.values())
        points = np.empty(total, np.int64 if is_long else np.int32)
        voxels = np.empty((total, self.grid.axes), np.int32)
        position = [np.empty(total) for _ in range(self.grid.axes)]
        names = (*self.parts[0].block.columns, *self.parts[0].constants)
        columns: dict[str, Array] = {name: np.empty(total) for name in names}
        columns |= {_VOXEL: voxels, _POINT: points}
        for part, cells in self._cells(box):
            rows = slice(end, end := end + part.block.count(cells))
            for name, views in part.block.slices(cells).items():
                np.concatenate(views, out=columns[name][rows])
            for name, value in part.constants.items():
                columns[name][rows] = value
            for axis, (corner, by) in enumerate(zip(part.corner, self.shift, strict=True)):
                np.add(voxels[rows, axis], np.float64(corner - by), out=position[axis][rows])
            numbers = self.numbers.get(part.file)
            points[rows] = -1 if numbers is None else points[rows] + numbers.start + part.first
        return position, columns, points


def _starting_with(start: str, columns: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(start): v for name, v in columns.items() if name.startswith(start)}
