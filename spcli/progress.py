"""How long work reports its progress. It is shown only where the command line has asked for it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol


class Advance(Protocol):
    def __call__(self, message: str = "") -> None:
        """Count one step as done. A log gets a line for each step that has a message."""


Display = Callable[[str, int], AbstractContextManager[Advance]]

_displays: list[Display] = []


def progress(label: str, total: int) -> AbstractContextManager[Advance]:
    """`with progress("tiles", 12) as advance:`, and then call `advance()` after each step."""
    if not _displays or total <= 1:
        return nullcontext(lambda message="": None)
    return _displays[-1](label, total)


@contextmanager
def showing_progress(display: Display) -> Iterator[None]:
    """For the whole process, since a command's threads report progress too."""
    _displays.append(display)
    try:
        yield
    finally:
        _displays.pop()
