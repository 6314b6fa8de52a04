"""Where a job's work runs. Each piece is a function whose first argument is the recipe."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from spcli.jobs.log import JobLog
from spcli.jobs.recipe import Recipe
from spcli.jobs.tasks import FileTask

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    cluster: str | None
    device: str  # On a cluster, these two are for its workers.
    threads: int | None
    spell_option: Callable[[str, object], str]  # For the messages that workers write.


class Workers(Protocol):
    @property
    def files_at_once(self) -> int:
        """How many files keep all the workers busy."""

    def map(self, function: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """The results, in order."""


class ThisProcess:
    files_at_once = 1

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        recipe.model.device.limit_memory(recipe.memory)

    def map(self, function: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        return (function(self._recipe, *each) for each in arguments)


def call(workers: Workers, function: Callable[..., T], *arguments: object) -> T:
    (result,) = workers.map(function, [arguments])
    return result


def for_each_file(
    workers: Workers, log: JobLog, tasks: Sequence[FileTask], step: Callable[[FileTask], T]
) -> dict[int, T]:
    """The step's results by the task's index, in order. A file that fails has none."""
    results: dict[int, T] = {}

    def attempt(task: FileTask) -> None:
        with log.working_on(task):
            results[task.index] = step(task)

    if workers.files_at_once == 1 or len(tasks) == 1:
        for task in tasks:
            attempt(task)
    else:
        from concurrent.futures import ThreadPoolExecutor, as_completed

        threads = ThreadPoolExecutor(workers.files_at_once)
        try:
            for future in as_completed([threads.submit(attempt, task) for task in tasks]):
                future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    return dict(sorted(results.items()))
