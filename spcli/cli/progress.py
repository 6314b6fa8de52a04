"""Progress on standard error: rich's bars on a terminal, and elsewhere plain lines for a log."""

import itertools
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

from spcli.cli.output import printable
from spcli.progress import Advance, showing_progress

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def displaying_progress() -> Iterator[None]:
    with showing_progress(_bar if sys.stderr.isatty() else _log_lines):
        yield


@contextmanager
def _log_lines(label: str, total: int) -> Iterator[Advance]:
    done, shown = itertools.count(1), time.monotonic()

    def advance(message: str = "") -> None:
        nonlocal shown
        count = f"{label}: {next(done):,} of {total:,}"
        if message or time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            print(printable(f"{count}, {message}" if message else count), file=sys.stderr)

    yield advance


@contextmanager
def _bar(label: str, total: int) -> Iterator[Advance]:
    from rich.markup import escape

    bars = _bars()
    with ExitStack() as stack:
        if not bars.tasks:
            stack.enter_context(bars)
        task = bars.add_task(escape(printable(label)), total=total)
        stack.callback(bars.remove_task, task)
        yield lambda message="": bars.advance(task)


@cache
def _bars() -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True, emoji=False, highlight=False, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
    )
