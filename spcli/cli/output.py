"""Printing. Reports go to standard output and all else to standard error. Text is never markup."""

import json
import math
import re
import shlex
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from spcli.errors import SpcliError, SpcliWarning
from spcli.io.pipes import without_temporary_folder

_MOST_ALIKE = 3
_warnings: dict[str, None] = {}  # An ordered set.
_reports: list[Mapping[str, Any]] = []
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FLAGS = {"weights": "-w", "output": "-o", "overrides": "--set", "taps": "--tap"}


def printable(text: str) -> str:
    """Spell out what a terminal would obey or the stream could not encode."""
    text = without_temporary_folder(text)
    shown = _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def say(*lines: str) -> None:
    """Print each on a line. A line break within one came from a user's text, and is spelt out."""
    print("\n".join(map(printable, lines)))


def print_labelled(label: str, text: str) -> None:
    sys.stdout.flush()
    indented = ("\n" + " " * (len(label) + 2)).join(map(printable, text.split("\n")))
    print(f"{label}: {indented}", file=sys.stderr)


def print_error(error: SpcliError) -> None:
    print_labelled("error", str(error))


def file_printer(show: Callable[[Any], None] | None = None) -> Callable[[Any], None]:
    """What a job calls with each file's report. It prints a failure, and shows any other."""

    def on_file(report: Any) -> None:
        if report["status"] == "failed":
            print_labelled("error", report["error"])
        elif show is not None:
            show(report)

    return on_file


@contextmanager
def reporting_warnings() -> Iterator[None]:
    """Print each distinct warning once, and keep it for the JSON report.

    A warning that comes for file after file is counted instead, lest it bury the others.
    """
    alike: Counter[str] = Counter()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if (text := str(message)) not in _warnings:
            _warnings[text] = None
            alike[cause := text.split(": ", 1)[-1]] += 1
            if alike[cause] <= _MOST_ALIKE:
                print_labelled("warning", printable(text))

    _warnings.clear()
    _reports.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("always", SpcliWarning)
        warnings.showwarning = show
        try:
            yield
        finally:
            for cause, count in alike.items():
                if count > _MOST_ALIKE:
                    more = f"{count - _MOST_ALIKE:,} more, which --json names"
                    print_labelled("warning", f"and {more}: {printable(cause)}")


def print_json(report: Mapping[str, Any]) -> None:
    """It is printed as the command ends, so that a later warning or error joins the same object."""
    _reports.append(report)


def flush_json(error: str | None) -> None:
    if error is not None:
        _reports.append({**(_reports.pop() if _reports else {}), "error": error})
    while _reports:
        print(json.dumps(_without_nan({**_reports.pop(0), "warnings": list(_warnings)}), indent=2))


def _without_nan(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_with_losses(what: str, losses: Sequence[str]) -> None:
    """Say what was written, and what its format could not hold."""
    verdict = "" if losses else ", losing nothing"
    say(f"{what}{verdict}.", *(f"  {loss[0].upper()}{loss[1:]}." for loss in losses))


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    total: Sequence[object] = (),
    styles: Mapping[str, str] | None = None,
) -> None:
    """A header that ends in > aligns its column to the right. `styles` colours whole words."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def cell(value: object) -> Text:
        text = f"{value:,}" if type(value) is int else "-" if value is None else str(value)
        return Text(printable(text), style=(styles or {}).get(text, ""))

    table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, show_footer=bool(total))
    table.padding = (0, 1, 0, 0)
    for index, header in enumerate(headers):
        table.add_column(
            Text(printable(header.removesuffix(">"))),
            cell(total[index] if total else ""),
            justify="right" if header.endswith(">") else "left",
            overflow="fold",
            no_wrap=header.endswith(">"),
        )
    for row in rows:
        table.add_row(*map(cell, row))
    # A pipe has no width, and a name cut in two could not be searched for.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def number(value: float | None) -> str | None:
    """Four significant digits, but survey coordinates to the centimetre."""
    if value is None or isinstance(value, int):
        return None if value is None else f"{value:d}"
    return f"{value:.2f}" if 100 <= abs(value) < 1e12 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f}"


def as_flag(name: str, value: object) -> str:
    """The flag for one of the Python API's arguments."""
    flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
    if value is None or value is True:
        return flag
    if isinstance(value, dict):  # adjust_cloud's `fields`.
        flag, value = flag.removesuffix("s"), [f"{key}={text}" for key, text in value.items()]
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(each))}" for each in values)
