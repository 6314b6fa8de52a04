"""A mosaic: files that share one store of points, so that each takes its halo from its neighbours.

An output depends only on the files that its halo touches, so one change redoes few outputs.
Adjacent files are computed together, as one cloud, since a halo can be far wider than a file.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from typing_extensions import Self

from spcli.data.geometry import Box, hull
from spcli.data.tensor import AXIS_NAMES
from spcli.engine.halo import overlap
from spcli.errors import FatalError, SpcliError, option
from spcli.inputs.adjust import transformed_columns
from spcli.inputs.levelling import Levelling, in_metres, levelling_of
from spcli.inputs.reader import CloudStatistics
from spcli.jobs import memory
from spcli.jobs.compute import earlier_result, run_stages
from spcli.jobs.loop import FileTask, Job
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling.frames import check_common_frame
from spcli.jobs.tiling.stored import (
    PointStore,
    StoredFile,
    hash_input,
    least,
    measure_file,
    moved,
    points_at_once,
    read_parts,
    scratch_folder,
    shift_of,
    store_file,
)
from spcli.jobs.tiling.tiles import TiledFile
from spcli.jobs.workers import Workers
from spcli.ops.layer import INPUT

T = TypeVar("T")

# Of the files that are computed together. It bounds their scratch, and what a stopped job loses.
_MOST_POINTS_TOGETHER = 100_000_000


class _Extent(msgspec.Struct, frozen=True):
    """Where a file's voxels lie. The manifest keeps it, so an unchanged file need not be read."""

    settings: str  # The hash of the settings under which that holds.
    box: tuple[tuple[int, int], tuple[int, int]] | None  # None if it has no voxels.
    corner: tuple[int, ...]
    crs: str  # A hash of how the file states its CRS.
    lowest: float | None = None  # Under `origin: lowest`.

    @classmethod
    def of(cls, file: StoredFile, settings: str) -> Self:
        stated = file.empty_cloud.details.crs
        crs = _digest(stated and (stated.wkt, stated.keys), file.empty_cloud.units)
        if not file.parts:
            return cls(settings, None, (), crs, file.lowest)
        along_x, along_y = reduce(hull, [part.block.box for part in file.parts])
        corner = tuple(map(min, zip(*(part.corner for part in file.parts), strict=True)))
        return cls(settings, (along_x, along_y), corner, crs, file.lowest)

    @classmethod
    def recorded(cls, task: FileTask, input_hash: str, settings: str) -> Self | None:
        earlier = task.earlier or {}
        try:
            extent = msgspec.convert(earlier.get("extent"), cls)
        except msgspec.ValidationError:
            return None
        was = extent.settings, earlier.get("input_sha256"), earlier.get("frame")
        return extent if was == (settings, input_hash, task.source.frame) else None


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


class _Neighbourhoods:
    """Which files each file's halo touches. Files are known by their tasks' indices."""

    def __init__(self, recipe: Recipe, extents: Mapping[int, _Extent]) -> None:
        self._halo, grid = recipe.halo(), recipe.model.config.grid_for(option("mosaic"))
        self._boxes: dict[int, Box] = {i: e.box for i, e in sorted(extents.items()) if e.box}
        self._indices = np.array(list(self._boxes))
        self._ends = np.array(list(self._boxes.values())).reshape(-1, 2, 2)
        self.shift = shift_of(grid, [extents[index].corner for index in self._boxes])
        self._reach, lowest = recipe.output.reach, least(e.lowest for e in extents.values())
        self.grid = grid.starting_at(lowest)
        self.origin = self.shift if lowest is None else (*self.shift, lowest)  # All files share it.

    def with_halo(self, index: int) -> Box | None:
        """A file's bounds and its halo, or None if it has no voxels."""
        return self._with_halo(self._boxes[index]) if index in self._boxes else None

    def _with_halo(self, box: Box) -> Box:
        box = self._halo.rounded(moved(box, self.shift, -1), self._reach)
        return moved(self._halo.around(box)[INPUT], self.shift, 1)

    def of(self, index: int) -> list[int]:
        """The file itself and those whose bounds its halo touches, in the order of the inputs."""
        if (box := self.with_halo(index)) is None:
            return [index]
        low, high = np.array(box).T
        touches = ((self._ends[..., 0] < high) & (low < self._ends[..., 1])).all(axis=1)
        return sorted({index, *self._indices[touches].tolist()})

    def _hull(self, tasks: Sequence[FileTask]) -> Box:
        """The files' bounds and their halo."""
        boxes = [self._boxes[task.index] for task in tasks if task.index in self._boxes]
        return self._with_halo(hull(*boxes)) if boxes else ((0, 0), (0, 0))

    def area(self, tasks: Sequence[FileTask]) -> int:
        return math.prod(high - low for low, high in self._hull(tasks))

    def halves(self, tasks: Sequence[FileTask]) -> list[list[FileTask]]:
        """The files on either side of their middle, along the longer axis. Each keeps its order."""
        box = self._hull(tasks)
        axis = int(np.argmax([high - low for low, high in box]))
        places = np.array([sum(self._boxes.get(task.index, box)[axis]) for task in tasks])
        before = min(max(int((places < sum(box[axis])).sum()), 1), len(tasks) - 1)
        halves = np.split(np.argsort(places, kind="stable"), [before])
        return [[tasks[at] for at in np.sort(half)] for half in halves]


def run_mosaic(workers: Workers, job: Job, tasks: Sequence[FileTask]) -> None:
    """Finish every task. Only the files to be redone, and their neighbours, are stored."""
    with scratch_folder(tasks[0].target and tasks[0].target.parent) as scratch:
        _Mosaic(workers, job, tasks, scratch).run()


class _Mosaic:
    def __init__(
        self, workers: Workers, job: Job, tasks: Sequence[FileTask], scratch: Path
    ) -> None:
        self._recipe, self._workers, self._job = workers.recipe, workers, job
        self._tasks, self._scratch = tasks, scratch
        self._hashes = self._for_each(tasks, lambda task: workers.call(hash_input, task))
        measured = self._for_each(
            job.unfinished(tasks), lambda task: workers.call(measure_file, task.source, scratch)
        )
        self._statistics = CloudStatistics.of([*itertools.chain(*measured.values())])
        self._levelling = workers.call(_first_levelling, job.unfinished(tasks), self._statistics)
        self._settings = _digest(tasks[0].settings_hash, self._statistics, self._levelling)
        self._stored: dict[int, StoredFile] = {}
        self._extents = {  # Of all the files that have not failed.
            task.index: extent
            for task in job.unfinished(tasks)
            if (extent := _Extent.recorded(task, self._hashes[task.index], self._settings))
        }

    def run(self) -> None:
        job = self._job
        changed = {task.index for task in job.unfinished(self._tasks)} - {*self._extents}
        one_for_each_crs = {extent.crs: index for index, extent in self._extents.items()}
        if changed or len(one_for_each_crs) > 1 or len(self._extents) < len(self._tasks):
            self._store(changed | {*one_for_each_crs.values()})
            check_common_frame([file.empty_cloud for _, file in sorted(self._stored.items())])
        around = self._fail_neighbours_of_failed_files()
        self._for_each(self._to_do(around), self._skip_if_done)
        self._store({i for task in job.unfinished(self._tasks) for i in around.of(task.index)})
        around = self._fail_neighbours_of_failed_files()
        if tasks := self._to_do(around):
            self._compute(self._groups(tasks, around), around)

    def _for_each(self, tasks: Sequence[FileTask], step: Callable[[FileTask], T]) -> dict[int, T]:
        return self._job.for_each(tasks, step, self._workers.files_at_once)

    def _store(self, indices: set[int]) -> None:
        def store(task: FileTask) -> StoredFile:
            settled = self._hashes[task.index], self._statistics, self._levelling
            return self._workers.call(store_file, task, *settled, self._scratch)

        tasks = [t for t in self._tasks if t.index in indices and t.index not in self._stored]
        self._stored |= self._for_each(tasks, store)
        for task in tasks:
            if task.index in self._stored:
                self._extents[task.index] = _Extent.of(self._stored[task.index], self._settings)
            else:
                self._extents.pop(task.index, None)

    def _fail_neighbours_of_failed_files(self) -> _Neighbourhoods:
        """Their results would lack a part of the halo, and so be wrong."""
        around = _Neighbourhoods(self._recipe, self._extents)
        failed = [task for task in self._tasks if task.index not in self._extents]
        like = next(iter(self._stored.values()), None)
        boxes = [_declared_box(self._recipe, task, like) if like else None for task in failed]

        def check(task: FileTask) -> None:
            needed = around.with_halo(task.index)
            for other, box in zip(failed, boxes, strict=True):
                if needed is not None and (box is None or overlap(needed, box)):
                    raise SpcliError(
                        f"{task.source.name}: its result {'depends' if box else 'may depend'} on "
                        f"the points of {other.source.name}, which failed",
                        "Repair that file or leave it out, and run this again.",
                    )

        self._for_each(self._job.unfinished(self._tasks) if failed else [], check)
        return around

    def _to_do(self, around: _Neighbourhoods) -> list[FileTask]:
        """The unfinished tasks, with their neighbours' hashes among their settings."""

        def as_part(task: FileTask) -> FileTask:
            inputs = [(self._hashes[i], self._tasks[i].source.frame) for i in around.of(task.index)]
            settings_hash = _digest(self._settings, around.origin, inputs)
            extent = msgspec.structs.asdict(self._extents[task.index])
            return replace(task, settings_hash=settings_hash, extent=extent)

        return [as_part(t) if t.is_recorded else t for t in self._job.unfinished(self._tasks)]

    def _skip_if_done(self, task: FileTask) -> None:
        if task.earlier and (earlier := self._workers.call(earlier_result, task)):
            self._job.finish(task, earlier)

    def _groups(self, tasks: list[FileTask], around: _Neighbourhoods) -> list[list[FileTask]]:
        """Halve the files until a group is small enough, and has no wide gap in it."""
        points = sum(self._stored[task.index].counts.total for task in tasks)
        halves = around.halves(tasks)
        has_gap = sum(map(around.area, halves)) < 0.8 * around.area(tasks)
        if len(tasks) == 1 or not (has_gap or points > _MOST_POINTS_TOGETHER):
            return [tasks]
        return [group for half in halves for group in self._groups(half, around)]

    def _compute(self, groups: list[list[FileTask]], around: _Neighbourhoods) -> None:
        """Finish each group. One that fails is halved, so that only the files near a fault fail."""
        by_first, halves = {group[0].index: group for group in groups}, []

        def attempt(first: FileTask) -> None:
            try:
                self._compute_together(group := by_first[first.index], around)
            except Exception as error:
                if len(group) == 1 or isinstance(error, FatalError | BrokenPipeError):
                    raise
                halves.extend(around.halves(group))

        self._for_each([group[0] for group in by_first.values()], attempt)
        if halves:
            self._compute(halves, around)

    def _compute_together(self, tasks: list[FileTask], around: _Neighbourhoods) -> None:
        near = sorted({index for task in tasks for index in around.of(task.index)})
        parts = [part for index in near for part in self._stored[index].parts]
        counts = (self._stored[task.index].counts.total for task in tasks)
        ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
        numbers = {task.index: range(*each) for task, each in zip(tasks, ends, strict=True)}
        store, workers = PointStore(around.grid, parts, around.shift, numbers), self._workers
        with scratch_folder(self._scratch) as scratch:
            file = TiledFile(tasks[0], workers, store, self._stored, scratch)
            write = file.writer(run_stages(tasks[0], file, workers))
            self._for_each(tasks, lambda task: self._job.finish(task, write(task)))


def _first_levelling(
    recipe: Recipe, tasks: Sequence[FileTask], statistics: CloudStatistics
) -> Levelling | None:
    """The first points decide it for all the files, as they would in one cloud."""
    for task in tasks:
        with suppress(SpcliError):  # The file fails later, when it is stored.
            first = next(read_parts(recipe, task.source, points_at_once(recipe)))
            if levelling := levelling_of(recipe.reader.adjust(first, statistics)):
                return levelling
    return None


def _declared_box(recipe: Recipe, task: FileTask, like: StoredFile) -> Box | None:
    """The voxels that a file's LAS header declares, in the units and CRS of `like`.

    None stands for all voxels: the header cannot be read, or the points could move the whole grid.
    """
    from spcli.io.clouds.las.header import read_header

    reader, grid, path = recipe.reader, recipe.model.config.grid_for("a mosaic"), task.source.path
    if reader.recenter or grid.settings.origin == "min" or {*AXIS_NAMES} & {*reader.fields}:
        return None
    try:
        if path is None or not memory.is_las(task.source):
            return None
        with path.open("rb") as file:
            header = read_header(file, path.stat().st_size).fixed
    except (SpcliError, OSError):
        return None
    corners = np.array(list(itertools.product(*zip(header.mins, header.maxs, strict=True))))
    if not (np.isfinite(corners).all() and (header.mins < header.maxs)[:2].all()):
        return None
    columns = dict(zip(AXIS_NAMES, corners.T, strict=True))
    if reader.transform is not None:
        columns = transformed_columns(columns, reader.transform)
    metres = in_metres(like.empty_cloud.with_fields(columns), like.intake.levelling)
    cells = (
        (metres[axis] - low) / size
        for axis, low, size in zip("xy", grid.low, grid.size, strict=False)
    )
    return tuple((int(along.min()) - 2, int(along.max()) + 2) for along in cells)
