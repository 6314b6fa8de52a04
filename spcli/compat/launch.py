"""Running a script for `spcli exec`: on spcli's libraries, or with `--shadow` on the real ones.

The script runs in a new Python, so that it meets exactly what `python` would give it.
"""

import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from spcli.compat.importing import install_in_children, shadow_environment
from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.diff.report import DiffReport

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class ShadowRun:
    report: "DiffReport"
    libraries: list[str]  # With their versions.
    exit_code: int  # The script's.
    seconds: float

    @property
    def has_verdict(self) -> bool:
        return any(finding.sites_a or finding.sites_b for finding in self.report.tensors)


def become_script(words: Sequence[str], is_module: bool, torchsparse: str | None) -> NoReturn:
    """Replace this process with the script, in which both libraries are spcli's."""
    command = _python_command(words, is_module)
    install_in_children(torchsparse)
    os.execv(sys.executable, command)


def shadow_script(words: Sequence[str], is_module: bool, report_file: Path | None) -> ShadowRun:
    """Run the script on the real libraries, and collect a verdict on each sparse layer.

    `report_file` is only checked here: it must not be the script, or a file among its arguments.
    """
    import tempfile

    from spcli.compat.shadow.journal import read_journal
    from spcli.io.files import guard_writes, note_inputs

    command = _python_command(words, is_module)
    note_inputs(map(Path, [words[0], *(word.rpartition("=")[2] for word in words)]))
    guard_writes([report_file])
    with tempfile.TemporaryDirectory(prefix="spcli-shadow-") as journal:
        start = time.perf_counter()
        exit_code = _run_forwarding_signals(command, shadow_environment(journal))
        return ShadowRun(*read_journal(Path(journal)), exit_code, time.perf_counter() - start)


def _python_command(words: Sequence[str], is_module: bool) -> list[str]:
    if not is_module and words[0] != "-" and not Path(words[0]).exists():
        raise SpcliError(f"{words[0]}: there is no such script")
    return [sys.executable, "-m" if is_module else "--", *words]


def _run_forwarding_signals(command: Sequence[str], environment: dict[str, str]) -> int:
    import subprocess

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
