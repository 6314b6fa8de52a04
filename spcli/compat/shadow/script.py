"""Running a script on the real libraries, and collecting the findings of its processes."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from spcli.compat.importing import python_command, shadow_environment
from spcli.compat.shadow.journal import read_journal
from spcli.diff.report import DiffReport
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


def shadow_script(
    words: Sequence[str], is_module: bool, device: str | None, report_file: Path | None
) -> ShadowRun:
    """Run the script on the real libraries, and collect a verdict on each sparse layer.

    `report_file` is only checked here: it must not be the script, or a file among its arguments.
    """
    command = python_command(words, is_module)
    note_inputs(map(Path, [words[0], *(word.rpartition("=")[2] for word in words)]))
    guard_writes([report_file])
    with tempfile.TemporaryDirectory(prefix="spcli-shadow-") as journal:
        start = time.perf_counter()
        exit_code = _run_forwarding_signals(command, shadow_environment(journal, device))
        return ShadowRun(*read_journal(Path(journal)), exit_code, time.perf_counter() - start)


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
