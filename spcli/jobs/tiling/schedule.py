"""The order of a tiled job's steps, for one large file or for a mosaic of files.

A file is measured, stored on the disk, cut into tiles, computed tile by tile, and merged.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from spcli.errors import SpcliError, option, warn
from spcli.jobs.hashes import InputSnapshot
from spcli.jobs.loop import FileResult, FileTask, Job
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling.finish import TiledFile, finish_file
from spcli.jobs.tiling.frames import check_common_frame
from spcli.jobs.tiling.ingest import StoredFile, store_file
from spcli.jobs.tiling.mosaic import Extent, Neighbourhoods, digest
from spcli.jobs.tiling.reading import CloudStatistics, measure_file
from spcli.jobs.tiling.scratch import scratch_folder
from spcli.jobs.tiling.store import PointStore
from spcli.jobs.tiling.tile import check_tileable, compute_tile, halo_of, plan_tiles
from spcli.jobs.whole import earlier_result
from spcli.jobs.workers import Workers, call
from spcli.progress import progress

T = TypeVar("T")


def run_in_tiles(
    recipe: Recipe, workers: Workers, log: Job, task: FileTask, too_large: str | None
) -> FileResult:
    """`too_large` says why the file cannot run in one piece, if that was tried."""
    source = task.source
    try:
        check_tileable(recipe, source)
    except SpcliError as error:
        before = f"{too_large}, and" if too_large else f"{source.name}:"
        raise SpcliError(f"{before} {error.message}", error.hint) from None
    input_hash = call(workers, _hash_input, task)
    with scratch_folder(task.target and task.target.parent) as scratch:
        statistics = CloudStatistics.of(recipe, [call(workers, measure_file, source, scratch)])
        stored = call(workers, store_file, task, statistics, scratch)
        store = PointStore.of(recipe.model.config.grid_for(source.name), stored.parts)
        return _compute_and_merge(recipe, workers, log, task, input_hash, stored, store, scratch)


def run_mosaic(recipe: Recipe, workers: Workers, log: Job, tasks: Sequence[FileTask]) -> None:
    with scratch_folder(tasks[0].target and tasks[0].target.parent) as scratch:
        _Mosaic(recipe, workers, log, tasks, scratch).run()


class _Mosaic:
    """Its files share one store, so that each takes its halo from its neighbours.

    Only the files that have to be redone are stored, with their neighbours.
    """

    def __init__(
        self,
        recipe: Recipe,
        workers: Workers,
        log: Job,
        tasks: Sequence[FileTask],
        scratch: Path,
    ) -> None:
        self._recipe, self._workers, self._log, self._scratch = recipe, workers, log, scratch
        self._tasks, self._grid = tasks, recipe.model.config.grid_for(option("mosaic"))
        self._hashes = self._for_each(tasks, lambda task: call(workers, _hash_input, task))
        measured = self._for_each(
            log.unfinished(tasks), lambda task: call(workers, measure_file, task.source, scratch)
        )
        self._statistics = CloudStatistics.of(recipe, list(measured.values()))
        self._settings = digest(tasks[0].settings_hash, self._statistics)
        self._stored: dict[int, StoredFile] = {}
        self._extents = {
            task.index: extent
            for task in log.unfinished(tasks)
            if (extent := Extent.recorded(task, self._hashes[task.index], self._settings))
        }

    def run(self) -> None:
        log, unchanged = self._log, list(self._extents)
        if changed := {task.index for task in log.unfinished(self._tasks)} - {*unchanged}:
            self._store(changed | {*unchanged[:1]})  # One old file vouches for the CRS of all.
        around = self._neighbourhoods()
        self._for_each(self._to_do(around), self._skip_if_done)
        self._store({i for task in log.unfinished(self._tasks) for i in around.of(task.index)})
        if len(self._extents) < len(self._tasks):
            warn("files of the mosaic failed, so their neighbours lack a halo on that side")
        files = [file for _, file in sorted(self._stored.items())]
        check_common_frame([file.empty_cloud for file in files])
        around = self._neighbourhoods()  # Without the files that have failed since.
        store = PointStore(self._grid, [part for f in files for part in f.parts], around.shift)
        self._for_each(self._to_do(around), lambda task: self._compute(task, store))

    def _for_each(self, tasks: Sequence[FileTask], step: Callable[[FileTask], T]) -> dict[int, T]:
        return self._log.for_each(tasks, step, self._workers.files_at_once)

    def _neighbourhoods(self) -> Neighbourhoods:
        return Neighbourhoods(self._grid, halo_of(self._recipe), self._extents)

    def _store(self, indices: set[int]) -> None:
        tasks = [t for t in self._tasks if t.index in indices and t.index not in self._stored]
        arguments = self._statistics, self._scratch
        self._stored |= self._for_each(
            tasks, lambda task: call(self._workers, store_file, task, *arguments)
        )
        for task in tasks:
            if task.index in self._stored:
                self._extents[task.index] = Extent.of(self._stored[task.index], self._settings)
            else:
                self._extents.pop(task.index, None)

    def _to_do(self, around: Neighbourhoods) -> list[FileTask]:
        """An output depends on its neighbours too, so their hashes count among its settings."""

        def as_part(task: FileTask) -> FileTask:
            inputs = [(self._hashes[i], self._tasks[i].source.frame) for i in around.of(task.index)]
            settings_hash = digest(self._settings, around.shift, inputs)
            extent = self._extents[task.index].as_json()
            return replace(task, settings_hash=settings_hash, extent=extent)

        return [as_part(t) if t.is_recorded else t for t in self._log.unfinished(self._tasks)]

    def _skip_if_done(self, task: FileTask) -> None:
        if task.earlier and (earlier := call(self._workers, earlier_result, task)):
            self._log.finish(task, earlier)

    def _compute(self, task: FileTask, store: PointStore) -> None:
        job = self._recipe, self._workers, self._log
        own = self._hashes[task.index], self._stored[task.index]
        self._log.finish(task, _compute_and_merge(*job, task, *own, store, self._scratch))


def _hash_input(recipe: Recipe, task: FileTask) -> str:
    return InputSnapshot(task.source).digest()


def _compute_and_merge(
    recipe: Recipe,
    workers: Workers,
    log: Job,
    task: FileTask,
    input_hash: str,
    stored: StoredFile,
    store: PointStore,
    home: Path,
) -> FileResult:
    recipe.limits.check_kept(task.source, stored.counts.kept, stored.counts.total)
    halo, tiles = halo_of(recipe), []
    with scratch_folder(home) as scratch:
        boxes = call(workers, plan_tiles, task, store, stored)
        with_halos = ((box, halo.around(box)) for box in boxes)
        arguments = ((task, store.near(wide), box, wide, scratch) for box, wide in with_halos)
        with progress(f"tiles of {task.source.name}", len(boxes)) as advance:
            for tile in workers.map(compute_tile, arguments):
                tiles.append(tile)
                advance()
        file = TiledFile(task, input_hash, stored, store.shift, tiles, scratch)
        return call(workers, finish_file, file)
