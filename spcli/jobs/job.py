"""Running a recipe on many files: whole or in tiles, here or on a cluster, and resumably.

Each way of running is imported where it is chosen, so that a job on one small file starts quickly.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from spcli.errors import SpcliError, located
from spcli.jobs import whole
from spcli.jobs.facts import Report
from spcli.jobs.folders import OutputFolder, output_folder
from spcli.jobs.log import JobLog, Progress
from spcli.jobs.memory import TooLargeError
from spcli.jobs.recipe import Recipe
from spcli.jobs.targets import Targets
from spcli.jobs.tasks import FileResult, FileTask, earlier_result
from spcli.jobs.workers import Placement, ThisProcess, Workers, call, for_each_file
from spcli.outputs.kind import SequenceOutput


def run_job(
    recipe: Recipe, targets: Targets, placement: Placement, progress: Progress, force: bool
) -> list[Report]:
    """Returns a report for each source. `force` redoes the files that are done already."""
    sources, limits = targets.sources, recipe.limits
    tasks = [
        FileTask(i, source, targets.path_for(source)) for i, source in enumerate(sources.items)
    ]
    if limits.tile or limits.mosaic:
        from spcli.jobs.tiling.tile import check_tileable

        with located(recipe.model.config.source):
            check_tileable(recipe, next((s for s in sources.items if s.earlier), None))
    with ExitStack() as stack:
        connection = stack.enter_context(ExitStack())
        workers = connection.enter_context(_workers(recipe, placement))
        folder = None
        if targets.folder is not None:
            folder = stack.enter_context(_prepared_folder(targets.folder, tasks))
            tasks = _resumable(tasks, folder, recipe.settings_hash(placement.device), force)
        log = JobLog(tasks, sources.is_batch, folder, progress)
        stack.callback(connection.close)  # Workers must stop before the folder is cleaned up.
        stack.callback(log.close)
        if placement.cluster:
            tasks = [task.anchored() for task in tasks]

        if limits.mosaic:
            from spcli.jobs.tiling.schedule import run_mosaic

            run_mosaic(recipe, workers, log, tasks)
        elif isinstance(recipe.output, SequenceOutput) and targets.file is not None:
            _run_sequence(recipe.output, targets.file, workers, log, tasks)
        else:
            if len(tasks) > 1 and not (placement.cluster or limits.tile or limits.max_memory):
                from spcli.jobs.pipeline import Pipeline

                Pipeline(recipe, log, tasks).run()
            left = log.unfinished(tasks)
            for_each_file(workers, log, left, lambda task: _run_file(recipe, workers, log, task))
    return log.reports


def _run_file(recipe: Recipe, workers: Workers, log: JobLog, task: FileTask) -> None:
    """Skip the file if it is done, else run it whole if it fits, and else in tiles."""
    result, too_large = call(workers, earlier_result, task) if task.earlier else None, None
    if result is None and not recipe.limits.tile:
        try:
            result = call(workers, whole.run_file, task)
        except TooLargeError as error:
            too_large = error.message  # Not the error itself, whose traceback holds the cloud.
    if result is None:
        from spcli.jobs.tiling.schedule import run_in_tiles

        result = run_in_tiles(recipe, workers, log, task, too_large)
    log.finish(task, result)


def _run_sequence(
    output: SequenceOutput, target: Path, workers: Workers, log: JobLog, tasks: Sequence[FileTask]
) -> None:
    with output.open(target, [task.source for task in tasks]) as append:
        appended = 0
        for task in tasks:
            result: FileResult | None = None
            with log.working_on(task):
                result = call(workers, whole.run_file, task)
                log.finish(task, result)
            if result is not None:
                append(result.sequence_part)  # An error here spoils the file, and so ends the job.
                appended += 1
        if not appended:
            raise SpcliError("it was not written, since every input failed")


@contextmanager
def _workers(recipe: Recipe, placement: Placement) -> Iterator[Workers]:
    if placement.cluster is None:
        yield ThisProcess(recipe)
    else:
        from spcli.jobs.cluster import connect

        with connect(recipe, placement) as cluster:
            yield cluster


@contextmanager
def _prepared_folder(path: Path, tasks: Sequence[FileTask]) -> Iterator[OutputFolder]:
    from spcli.jobs.tiling.scratch import remove_abandoned_scratch

    outputs = [task.target for task in tasks if task.target]
    with output_folder(path, outputs) as folder:
        for parent in {output.parent for output in outputs}:
            remove_abandoned_scratch(parent)
        yield folder


def _resumable(
    tasks: Sequence[FileTask], folder: OutputFolder, settings_hash: str, force: bool
) -> list[FileTask]:
    return [
        replace(
            task,
            settings_hash=settings_hash,
            earlier=folder.earlier_entry(task.target) if task.target and not force else None,
        )
        for task in tasks
    ]
