"""`-` for standard input and output.

Most formats need to seek, so a pipe passes through a temporary file, which takes no memory.
"""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path

from spcli.errors import SpcliError

PIPE = "-"


class _Pipes(ExitStack):
    output: Path | None = None

    @cached_property
    def folder(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="spcli-pipe-")))

    @cached_property
    def input(self) -> Path:
        if sys.stdin is None or sys.stdin.isatty():
            raise SpcliError("nothing is piped to standard input")
        path = self.folder / "standard input.bin"  # The one format that is known by name alone.
        with path.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        if not path.stat().st_size:
            raise SpcliError("standard input is empty", "Did the command before the pipe fail?")
        return path


_open: list[_Pipes] = []


@contextmanager
def piping() -> Iterator[None]:
    """Within it `-` is a pipe. A piped output is sent at the end, if it was written whole."""
    stdout = sys.stdout
    with _Pipes() as pipes:
        _open.append(pipes)
        pipes.callback(_open.pop)
        yield
        if pipes.output is not None and pipes.output.exists():
            with pipes.output.open("rb") as file:
                shutil.copyfileobj(file, stdout.buffer)
            stdout.flush()


def is_pipe(argument: object) -> bool:
    """To the Python API, `-` is the name of a file."""
    return bool(_open) and str(argument) == PIPE


def standard_input() -> Path:
    return _open[-1].input


def standard_output(suffix: str) -> Path:
    """The file to write in place of standard output. Reports then go to standard error."""
    pipes = _open[-1]
    if sys.stdout.isatty():
        raise SpcliError("standard output is a terminal", "Pipe or redirect it, or name a file.")
    pipes.output = pipes.folder / f"standard output{suffix}"
    pipes.enter_context(redirect_stdout(sys.stderr))
    return pipes.output


def without_temporary_folder(text: str) -> str:
    """A message that names a pipe's file says "standard output" and not where that is kept."""
    folder = vars(_open[-1]).get("folder") if _open else None
    return text.replace(f"{folder}/", "") if folder else text
