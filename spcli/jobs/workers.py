"""Where a job's tasks run. A task is a function whose first argument is the recipe."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from spcli.jobs.recipe import Recipe

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    folder: Path | None = None  # Of a batch's outputs.
    force: bool = False
    cluster: str | None = None
    device: str = "cpu"  # On a cluster, what its workers use.
    threads: int | None = None


class Workers(Protocol):
    @property
    def slots(self) -> int:
        """How many files are worth having in hand at once."""

    def map(self, task: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """The results, in order."""


class ThisProcess:
    slots = 1

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        recipe.model.device.limit_memory(recipe.memory)

    def map(self, task: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        return (task(self._recipe, *each) for each in arguments)


def call(workers: Workers, task: Callable[..., T], *arguments: object) -> T:
    (result,) = workers.map(task, [arguments])
    return result
