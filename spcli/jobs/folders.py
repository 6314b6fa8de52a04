"""Folders that one job has to itself. The system lets go of a lock when its process dies."""

import errno
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spcli.errors import SpcliError, warn
from spcli.io.files import PARTIAL_NAME, writing

_LOCK = ".spcli.lock"
_SCRATCH = re.compile(r"\.spcli-\w{8}\.tiles")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    path = folder / _LOCK
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        while (descriptor := _acquire(path)) is None:
            pass
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        os.close(descriptor)


def _acquire(path: Path) -> int | None:
    """None if the file was removed, by the job before, between opening and locking it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            os.close(descriptor)
            raise SpcliError(
                "another job is writing there", "Wait for it, or choose another folder."
            ) from None
        warn(f"{path.parent} cannot be locked ({error.strerror}), so start no second job there")
    with suppress(FileNotFoundError):
        if os.path.samestat(path.stat(), os.fstat(descriptor)):
            return descriptor
    os.close(descriptor)
    return None


def remove_partial_files(targets: Iterable[Path]) -> None:
    """Those that a killed process left of these targets."""
    names: dict[Path, set[str]] = {}
    for target in targets:
        names.setdefault(target.parent, set()).add(target.name[:50])
    for folder, own in names.items():
        for path in folder.glob(".*.partial"):
            if (found := PARTIAL_NAME.fullmatch(path.name)) and found[1] in own:
                path.unlink(missing_ok=True)


def remove_dead_scratch(home: Path) -> None:
    for path in home.glob(".spcli-*.tiles"):
        # One without a lock's file is being made, or being removed.
        if _SCRATCH.fullmatch(path.name) and (path / _LOCK).exists() and not path.is_symlink():
            with suppress(SpcliError, OSError), path.joinpath(_LOCK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)


@contextmanager
def scratch_folder(home: Path | None) -> Iterator[Path]:
    """Beside the results if there are any, since the temporary folder is often in memory."""
    home = home or Path(tempfile.gettempdir())
    with writing(home):
        home.mkdir(parents=True, exist_ok=True)
        remove_dead_scratch(home)
        folder = home.absolute() / f".spcli-{os.urandom(4).hex()}.tiles"
        folder.mkdir()
    try:
        with locked(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
