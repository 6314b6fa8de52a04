"""Where a job's work runs. Each piece is a function whose first argument is the recipe."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from spcli.jobs.recipe import Recipe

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
