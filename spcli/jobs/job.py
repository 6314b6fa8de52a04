"""Running a recipe on many files: whole or in tiles, here or on a cluster, and resumably.

Each way of running is imported where it is chosen, so that a job on one small file starts quickly.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from spcli.errors import SpcliError, located
from spcli.jobs import whole
from spcli.jobs.loop import FileResult, FileTask, Job, open_job
from spcli.jobs.memory import TooLargeError
from spcli.jobs.recipe import Recipe
from spcli.jobs.targets import Targets
from spcli.jobs.workers import Placement, ThisProcess, Workers, call
from spcli.outputs.kind import SequenceOutput


def run_job(
    recipe: Recipe,
    targets: Targets,
    placement: Placement,
    on_file: Callable[[Any], None],
    force: bool,
) -> list[Any]:
    """Returns a report for each source. `force` redoes the files that are done already."""
    sources, limits = targets.sources, recipe.limits
    if limits.tile or limits.mosaic:
        from spcli.jobs.tiling.tile import check_tileable

        with located(recipe.model.config.source):
            check_tileable(recipe, next((s for s in sources.items if s.earlier), None))
    with ExitStack() as stack:
        connection = stack.enter_context(ExitStack())
        workers = connection.enter_context(_workers(recipe, placement))
        settings = partial(recipe.settings, placement.device)
        log = stack.enter_context(open_job(targets, on_file, settings, force))
        stack.callback(connection.close)  # Workers must stop before the folder is cleaned up.
        stack.callback(log.close)
        tasks = log.tasks
        if targets.folder is not None:
            from spcli.jobs.tiling.scratch import remove_abandoned_scratch

            for parent in {task.target.parent for task in tasks if task.target}:
                remove_abandoned_scratch(parent)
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
            log.for_each(left, partial(_run_file, recipe, workers, log), workers.files_at_once)
    return log.reports


def _run_file(recipe: Recipe, workers: Workers, log: Job, task: FileTask) -> None:
    """Skip the file if it is done, else run it whole if it fits, and else in tiles."""
    result, too_large = call(workers, whole.earlier_result, task) if task.earlier else None, None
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
    output: SequenceOutput, target: Path, workers: Workers, log: Job, tasks: Sequence[FileTask]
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
