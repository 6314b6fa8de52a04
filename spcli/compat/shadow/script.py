"""Running a script on the real libraries, and collecting the findings of its processes.

Each process appends them to a file in a folder, the journal, so that they survive a kill.
"""

import os
import pickle
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from spcli.compat.importing import python_command, shadow_environment
from spcli.diff.report import DiffReport, Finding
from spcli.io.files import guard_writes, note_inputs

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class ShadowRun:
    report: DiffReport
    libraries: list[str]  # With their versions.
    exit_code: int  # The script's.
    seconds: float

    @property
    def has_verdict(self) -> bool:
        return any(finding.sites_a or finding.sites_b for finding in self.report.tensors)


def shadow_script(words: Sequence[str], is_module: bool, report_file: Path | None) -> ShadowRun:
    """Run the script on the real libraries, and collect a verdict on each sparse layer.

    `report_file` is only checked here: it must not be the script, or a file among its arguments.
    """
    command = python_command(words, is_module)
    note_inputs(map(Path, [words[0], *(word.rpartition("=")[2] for word in words)]))
    guard_writes([report_file])
    with tempfile.TemporaryDirectory(prefix="spcli-shadow-") as journal:
        start = time.perf_counter()
        exit_code = _run_forwarding_signals(command, shadow_environment(journal))
        return ShadowRun(*_read_journal(Path(journal)), exit_code, time.perf_counter() - start)


def _run_forwarding_signals(command: Sequence[str], environment: dict[str, str]) -> int:
    with subprocess.Popen(command, env=environment, close_fds=False) as script:

        def forward(number: int, _: object) -> None:
            if number != signal.SIGINT or not _is_in_foreground():
                script.send_signal(number)

        handlers = {number: signal.signal(number, forward) for number in _FORWARDED}
        code = script.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return code if code >= 0 else 128 - code


def _is_in_foreground() -> bool:
    """Whether the terminal sends Ctrl-C to the script too."""
    try:
        with Path("/dev/tty").open("rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@dataclass(frozen=True)
class Entry:
    library: str  # With its version.
    layer: str
    finding: Finding | None = None
    note: str | None = None


def write_entry(folder: Path, entry: Entry) -> None:
    if entry.finding is not None:
        entry = replace(entry, finding=replace(entry.finding, places=None))
    with (folder / str(os.getpid())).open("ab") as file:
        file.write(pickle.dumps(entry))


def _entries(folder: Path) -> Iterator[Entry]:
    for path in sorted(folder.iterdir(), key=lambda path: int(path.name)):
        with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(file)


def is_worse(new: Finding, old: Finding | None) -> bool:
    """Whether `new` replaces `old` as a layer's row: its first mismatch, or else its worst call."""
    if old is None or old.verdict == "mismatch":
        return old is None
    new_rank, old_rank = ((f.rank, f.error_over_bound or 0, f.sites_b or 0) for f in (new, old))
    return new_rank > old_rank


def _read_journal(folder: Path) -> tuple[DiffReport, list[str]]:
    """One finding for each layer, in the order of their first calls, and the libraries."""
    entries = list(_entries(folder))
    worst: dict[str, Finding] = {}
    for entry in entries:
        if entry.finding and is_worse(entry.finding, worst.get(entry.finding.name)):
            worst[entry.finding.name] = entry.finding
    notes = list(dict.fromkeys(entry.note for entry in entries if entry.note))
    unjudged = list(dict.fromkeys(entry.layer for entry in entries if entry.layer not in worst))
    report = DiffReport(list(worst.values()), notes=notes, not_compared=unjudged)
    return report, sorted({entry.library for entry in entries})
