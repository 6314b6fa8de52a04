"""Running a recipe on many files, here or on a cluster.

Tiles, mosaics and clusters are imported where they are chosen, so that a small job starts quickly.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import cast

from spcli.errors import SpcliError, located
from spcli.jobs.compute import run_file
from spcli.jobs.facts import RunReport
from spcli.jobs.hashes import InputSnapshot
from spcli.jobs.loop import FileResult, FileTask, Job, open_job
from spcli.jobs.memory import TooLargeError
from spcli.jobs.recipe import Recipe
from spcli.jobs.targets import Targets
from spcli.jobs.workers import Lanes, Placement, Workers, files_side_by_side
from spcli.outputs.kind import SequenceOutput


def run_job(
    recipe: Recipe,
    targets: Targets,
    placement: Placement,
    on_file: Callable[[RunReport], None],
    force: bool,
) -> list[RunReport]:
    """Run the recipe on each source, and return a report for each.

    Args:
        recipe: What to do with each source.
        targets: The sources and their outputs.
        placement: Where to run.
        on_file: Called with each file's report as soon as that file is done.
        force: Whether to redo the files that an earlier job did.
    """
    limits = recipe.limits
    if limits.tile or limits.mosaic:
        joined = next((source for source in targets.sources.items if source.earlier), None)
        if error := recipe.why_not_tileable(joined):
            with located(recipe.model.config.source):
                raise error
    with ExitStack() as stack:
        connection, workers = stack.enter_context(ExitStack()), Workers(recipe)
        if placement.cluster:
            from spcli.jobs.cluster import connect

            workers = connection.enter_context(connect(recipe, placement))
        else:
            recipe.model.device.limit_memory(recipe.memory)
        settings = partial(recipe.settings, placement.device)
        job = stack.enter_context(open_job(targets, on_file, settings, force))
        stack.callback(connection.close)  # Workers must stop before the folder is cleaned up.
        stack.callback(job.close)
        tasks = [task.anchored() for task in job.tasks] if placement.cluster else job.tasks
        if targets.folder is not None:
            from spcli.jobs.tiling.stored import remove_abandoned_scratch

            for parent in {task.target.parent for task in tasks if task.target}:
                remove_abandoned_scratch(parent)

        if limits.mosaic:
            from spcli.jobs.tiling.mosaic import run_mosaic

            run_mosaic(workers, job, tasks)
        elif isinstance(recipe.output, SequenceOutput) and targets.file is not None:
            _run_sequence(recipe.output, targets.file, workers, job, tasks)
        elif placement.cluster:
            job.for_each(tasks, partial(_on_cluster, workers, job), workers.files_at_once)
        else:
            if len(tasks) > 1 and not (limits.tile or limits.max_memory):
                _run_small_files(recipe, job, tasks)
            alone = job.unfinished(tasks)
            job.for_each(alone, lambda task: job.finish(task, run_file(recipe, task, workers)))
    return cast(list[RunReport], job.reports)


def _run_small_files(recipe: Recipe, job: Job, tasks: Sequence[FileTask]) -> None:
    """Side by side. A file that is too large to share the memory is left unfinished."""

    def attempt(run: Callable[[FileTask], FileResult], task: FileTask) -> None:
        with suppress(TooLargeError):
            job.finish(task, run(task))

    def in_a_lane(task: FileTask) -> FileResult:
        with lanes.running(task):
            return run_file(recipe, task, lanes)

    count = files_side_by_side(recipe, len(tasks))
    # The frames of a bag, and joined sweeps, are read in order by one reader.
    is_ordered = any(task.source.frame is not None or task.source.earlier for task in tasks)
    if count == 1 or is_ordered or not recipe.model.device.name.startswith("cpu"):
        with Lanes(recipe, tasks, count) as lanes:
            job.for_each(tasks, partial(attempt, in_a_lane), lanes.files_at_once)
        return
    from spcli.jobs.processes import Processes

    # The first file loads the weights and the imports, once for all the processes.
    job.for_each(tasks[:1], partial(attempt, partial(run_file, recipe)))
    with Processes(recipe, count) as processes:
        job.for_each(tasks[1:], partial(attempt, processes.run_file), processes.files_at_once)


def _on_cluster(cluster: Workers, job: Job, task: FileTask) -> None:
    """A file that is one tile goes to one worker. The tiles of a larger file go to all."""
    result, too_large = None, None
    if not cluster.recipe.limits.tile:
        try:
            result = cluster.call(run_file, task)
        except TooLargeError as error:
            too_large = error.message
    job.finish(task, result or run_file(cluster.recipe, task, cluster, too_large=too_large))


def _run_sequence(
    output: SequenceOutput, target: Path, workers: Workers, job: Job, tasks: Sequence[FileTask]
) -> None:
    """One file takes all the inputs. It is written only if none of them fails or changes."""
    files = {task.source.path: task.source for task in tasks}
    snapshots = [InputSnapshot(source) for source in files.values()]
    with output.open(target, [task.source for task in tasks]) as append:
        for task in tasks:
            result = None
            with job.working_on(task):
                result = workers.call(run_file, task)
                job.finish(task, result)
            if result is None:
                raise SpcliError(f"it was not written, since {task.source.name} failed")
            append(result.sequence_part)
        for snapshot in snapshots:
            snapshot.require_unchanged()
