"""The order of a tiled job's steps, for one large file or for a mosaic of files.

A file is measured, stored on the disk, cut into tiles, computed tile by tile, and merged.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spcli.errors import SpcliError, option, warn
from spcli.jobs.hashes import InputSnapshot
from spcli.jobs.log import JobLog
from spcli.jobs.recipe import Recipe
from spcli.jobs.tasks import FileResult, FileTask, earlier_result
from spcli.jobs.tiling.finish import TiledFile, finish_file
from spcli.jobs.tiling.frames import check_common_frame
from spcli.jobs.tiling.ingest import StoredFile, store_file
from spcli.jobs.tiling.reading import CloudStatistics, measure_file
from spcli.jobs.tiling.scratch import scratch_folder
from spcli.jobs.tiling.store import PointStore
from spcli.jobs.tiling.tile import check_tileable, compute_tile, halo_of, plan_tiles
from spcli.jobs.workers import Workers, call, for_each_file


def run_in_tiles(
    recipe: Recipe, workers: Workers, log: JobLog, task: FileTask, too_large: str | None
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


def run_mosaic(recipe: Recipe, workers: Workers, log: JobLog, tasks: Sequence[FileTask]) -> None:
    """All the files share one store, so that each takes its halo from its neighbours."""
    count = len(tasks)
    hashes = for_each_file(workers, log, tasks, lambda task: call(workers, _hash_input, task))
    all_inputs = hashlib.sha256(" ".join(hashes.values()).encode()).hexdigest()
    tasks = [_as_part_of_mosaic(task, all_inputs) for task in log.unfinished(tasks)]

    def skip_if_done(task: FileTask) -> None:
        if task.earlier and (earlier := call(workers, earlier_result, task)):
            log.finish(task, earlier)

    for_each_file(workers, log, tasks, skip_if_done)
    if not log.unfinished(tasks):
        return
    with scratch_folder(tasks[0].target and tasks[0].target.parent) as scratch:
        measured = for_each_file(
            workers, log, tasks, lambda task: call(workers, measure_file, task.source, scratch)
        )
        statistics = CloudStatistics.of(recipe, list(measured.values()))
        tasks = [task for task in tasks if task.index in measured]
        stored = for_each_file(
            workers, log, tasks, lambda task: call(workers, store_file, task, statistics, scratch)
        )
        if len(stored) < count:
            warn("files of the mosaic failed, so their neighbours lack a halo on that side")
        check_common_frame([file.empty_cloud for file in stored.values()])
        parts = [part for file in stored.values() for part in file.parts]
        store = PointStore.of(recipe.model.config.grid_for(option("mosaic")), parts)

        def run(task: FileTask) -> None:
            own = hashes[task.index], stored[task.index]
            log.finish(task, _compute_and_merge(recipe, workers, log, task, *own, store, scratch))

        for_each_file(workers, log, log.unfinished(tasks), run)


def _hash_input(recipe: Recipe, task: FileTask) -> str:
    return InputSnapshot(task.source).digest()


def _as_part_of_mosaic(task: FileTask, all_inputs: str) -> FileTask:
    """Its output depends on its neighbours too, so their hashes count among its settings."""
    if not task.is_recorded:
        return task
    text = f"mosaic {task.settings_hash} {all_inputs}"
    return replace(task, settings_hash=hashlib.sha256(text.encode()).hexdigest())


def _compute_and_merge(
    recipe: Recipe,
    workers: Workers,
    log: JobLog,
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
        with log.progress.tiles(task.source.name, len(boxes)) as advance:
            for tile in workers.map(compute_tile, arguments):
                tiles.append(tile)
                advance()
        file = TiledFile(task, input_hash, stored, store.shift, tiles, scratch)
        return call(workers, finish_file, file)
