"""Progress on standard error: a bar on a terminal, and elsewhere a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spcli.cli.output import printable

_SECONDS_BETWEEN_LINES = 10

# Is told how many steps there are, and returns what to call after each.
Progress = Callable[[int], Callable[[], None]]


@contextmanager
def showing_progress(label: str) -> Iterator[Progress]:
    label = printable(label)
    if not sys.stderr.isatty():
        yield lambda total: _Lines(label, total).advance
        return
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(),
    )
    with rich.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:

        def start(total: int) -> Callable[[], None]:
            task = bar.add_task(label, total=total)
            return lambda: bar.advance(task)

        yield start


class _Lines:
    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._started = self._shown = time.monotonic()

    def advance(self) -> None:
        self._done += 1
        if (now := time.monotonic()) - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = now
            left = (now - self._started) / self._done * (self._total - self._done)
            print(
                f"{self._label}: {self._done:,} of {self._total:,}, {left:.0f} s left",
                file=sys.stderr,
            )
