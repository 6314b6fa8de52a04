"""Progress on standard error: bars on a terminal, and elsewhere plain lines."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from spcli.cli.output import printable

_SECONDS_BETWEEN_LINES = 10

# Is told how many steps there are, and returns what to call after each.
Progress = Callable[[int], Callable[[], None]]


class Counter:
    def __init__(self, label: str, total: int, bars: Any) -> None:
        self._label, self._total, self._bars = printable(label), total, bars
        self._done = self._worked = 0
        self._started = self._shown = time.monotonic()
        self._bar = bars and bars.add_task(self._label, total=total, pace="")

    def advance(self, news: str = "", took_time: bool = True) -> None:
        """A step with news always gets a line."""
        now, pace = time.monotonic(), ""
        self._done, self._worked = self._done + 1, self._worked + took_time
        if self._worked:
            rate = self._worked / max(now - self._started, 1e-9)
            minutes, seconds = divmod(round((self._total - self._done) / rate), 60)
            pace = f"{rate:.3g}/s, {minutes // 60}:{minutes % 60:02}:{seconds:02} left"
        if self._bars is not None:
            self._bars.update(self._bar, completed=self._done, pace=pace)
        elif news or now - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown, count = now, f"{self._label}: {self._done:,} of {self._total:,}"
            print(", ".join(filter(None, [count, pace, printable(news)])), file=sys.stderr)

    def close(self) -> None:
        if self._bars is not None:
            self._bars.remove_task(self._bar)


class Display:
    def __init__(self) -> None:
        self.bars: Any = None

    def add(self, label: str, total: int) -> Counter:
        if self.bars is None and sys.stderr.isatty():
            from rich import progress as rich
            from rich.console import Console

            columns = (
                rich.TextColumn("{task.description}", markup=False),
                rich.BarColumn(),
                rich.MofNCompleteColumn(),
                rich.TextColumn("{task.fields[pace]}"),
            )
            self.bars = rich.Progress(
                *columns,
                console=Console(stderr=True, markup=False, highlight=False, emoji=False),
                transient=True,
                redirect_stdout=False,
                refresh_per_second=4,
            )
            self.bars.start()
        return Counter(label, total, self.bars)


@contextmanager
def displaying() -> Iterator[Display]:
    display = Display()
    try:
        yield display
    finally:
        if display.bars is not None:
            display.bars.stop()


@contextmanager
def showing_progress(label: str) -> Iterator[Progress]:
    with displaying() as display:
        yield lambda total: display.add(label, total).advance
