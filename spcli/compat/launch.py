"""Starting a script for `spcli exec`, and passing spcli's libraries on to child processes.

The script runs in a new Python, so that it meets exactly what `python` would give it. The
environment leads that Python, and each one that it starts, to `startup/sitecustomize.py`.
"""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_STARTUP = str(Path(__file__).absolute().with_name("startup"))
_PREFIX = "SPCLI_EXEC_PREFIX"
_TORCHSPARSE = "SPCLI_EXEC_TORCHSPARSE"
_JOURNAL = "SPCLI_EXEC_JOURNAL"
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _startup_variables() -> dict[str, str]:
    inherited = os.environ.get("PYTHONPATH", "")
    others = [entry for entry in inherited.split(os.pathsep) if inherited and entry != _STARTUP]
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *others]), _PREFIX: sys.prefix}


def install_in_children(torchsparse: str) -> None:
    """Each Python that this process starts from now on calls `install` first."""
    os.environ.update(_startup_variables() | {_TORCHSPARSE: torchsparse})


def become_script(arguments: Sequence[str], torchsparse: str) -> NoReturn:
    """Replace this process with `python ARGUMENTS`, in which both libraries are spcli's."""
    install_in_children(torchsparse)
    os.execv(sys.executable, [sys.executable, *arguments])


def run_shadowed(arguments: Sequence[str], journal: Path) -> int:
    """Run `python ARGUMENTS` on the real libraries. Its processes write findings to `journal`."""
    import subprocess

    environment = os.environ | _startup_variables() | {_JOURNAL: str(journal)}
    environment.pop(_TORCHSPARSE, None)
    with subprocess.Popen([sys.executable, *arguments], env=environment, close_fds=False) as script:

        def pass_on(number: int, _: object) -> None:
            if number != signal.SIGINT or not _is_in_foreground():
                script.send_signal(number)

        handlers = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
        code = script.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return code if code >= 0 else 128 - code


def _is_in_foreground() -> bool:
    """A terminal then sends Ctrl-C to the script too."""
    try:
        with Path("/dev/tty").open("rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


class _WatchOnImport:
    """A finder that finds nothing. It starts the watcher when a library is about to need torch."""

    def __init__(self, journal: Path) -> None:
        self._journal: Path | None = journal

    def find_spec(self, name: str, *_: object) -> None:
        if self._journal is not None and name in ("spconv.pytorch", "torchsparse.nn"):
            journal, self._journal = self._journal, None
            from spcli.compat.shadow.watch import Watcher

            Watcher(journal).start()


def prepare_process() -> None:
    """This imports neither torch nor NumPy, since a script may set their variables first."""
    if _TORCHSPARSE in os.environ:
        from spcli.compat import install

        install(torchsparse=os.environ[_TORCHSPARSE])
    else:
        sys.meta_path.insert(0, _WatchOnImport(Path(os.environ[_JOURNAL])))
