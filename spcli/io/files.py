"""Opening files so that bad ones are refused plainly, and writing them whole or not at all."""

import errno
import fcntl
import functools
import hashlib
import io
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from spcli.errors import FatalError, SpcliError, located
from spcli.io.text import as_utf8

PathLike = str | os.PathLike[str]
_PARTIAL_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial", re.DOTALL)


def file_size(path: Path) -> int:
    """The size of a file that is about to be read. Every reader starts here, and so the guard on
    writes learns of each input.
    """
    size = ordinary_size(path)
    note_inputs([path])
    return size


def ordinary_size(path: Path) -> int:
    """Pipes and devices are refused, since reading may never end."""
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise SpcliError("this is a folder, not a file")
    if not stat.S_ISREG(status.st_mode):
        raise SpcliError("this is not an ordinary file", "On the command line, - names a pipe.")
    return status.st_size


def read_head(path: Path, size: int = 512) -> bytes:
    file_size(path)
    with path.open("rb") as file:
        return file.read(size)


def read_small_text(path: Path, limit: int) -> str:
    if (size := file_size(path)) > limit:
        raise SpcliError(f"the file has {size:,} bytes, and the limit is {limit:,}")
    return as_utf8(path.read_bytes()).decode()


def file_hash(path: Path) -> str:
    with located(path), path.open("rb") as file:
        digest = hashlib.sha256()
        while block := file.read(1 << 20):
            digest.update(block)
        return digest.hexdigest()


def resolved(path: Path) -> Path:
    """The file that writing to `path` replaces, even if folders on the way do not exist yet."""
    return Path(os.path.realpath(path))


def resolved_each(paths: Iterable[Path]) -> Iterator[Path]:
    """As `resolved`, but each folder is looked up only once."""
    resolved_folder = functools.cache(resolved)
    for path in paths:
        final = resolved_folder(path.parent) / path.name
        needs_more = path.name == ".." or os.path.islink(final)  # noqa: PTH114 (It never raises.)
        yield resolved(final) if needs_more else final


@dataclass
class _Guard:
    inputs: dict[tuple[int, int], Path]  # By device and inode, so that links are seen through.
    replaceable: set[Path]


_guards: list[_Guard] = []


@contextmanager
def guarding_inputs() -> Iterator[None]:
    """In this context no thread can write over a file that was read, or that is about to be."""
    _guards.append(_Guard({}, set()))
    try:
        yield
    finally:
        _guards.pop()


def note_inputs(paths: Iterable[Path]) -> None:
    """For files that are found now and read later."""
    for guard in _guards[-1:]:
        for path in paths:
            if (identity := _identity(path)) is not None:
                guard.inputs[identity] = path


def allow_replacing(paths: Iterable[Path]) -> None:
    """For a job's own earlier files, such as a training's state, which it reads and rewrites."""
    for guard in _guards[-1:]:
        guard.replaceable.update(resolved_each(paths))


def guard_writes(targets: Iterable[Path | None]) -> None:
    """Refuse to write an input, one file twice, or a path that cannot be a file.

    `atomic_write` refuses too, but a command should call this before it does any work.
    """
    planned: dict[Path, Path] = {}
    written = list(filter(None, targets))
    for target, final in zip(written, resolved_each(written), strict=True):
        with located(f"cannot write {target}"):
            if final in planned:
                raise SpcliError(f"it is the same file as the output {planned[final]}")
            planned[final] = target
            _check_replaceable(final)


def _check_replaceable(final: Path) -> None:
    try:
        ordinary_size(final)
    except FileNotFoundError:
        return
    if not _guards or final in _guards[-1].replaceable or (identity := _identity(final)) is None:
        return
    # The inode of a file that has been removed since it was read may be another file's now.
    if (read := _guards[-1].inputs.get(identity)) and _identity(read) == identity:
        raise SpcliError(f"that would overwrite an input, {read}", "Choose another name.")


def files_among(paths: Iterable[Path | None]) -> Iterator[Path]:
    """The paths, with each folder replaced by the files in it."""
    for path in filter(None, paths):
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long.)
            with located(path):
                yield from sorted(filter(Path.is_file, path.iterdir()))
        else:
            yield path


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


@contextmanager
def writing(target: Path) -> Iterator[None]:
    with located(f"cannot write {target}"):
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise FatalError(str(error.strerror), "Make room, and run this again.") from None
            raise


class _Output(io.FileIO):
    """A file that remembers why a write failed, since lazrs and pyarrow hide the cause."""

    failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            raise

    def fileno(self) -> int:
        raise io.UnsupportedOperation  # Else NumPy would write past this class.


@dataclass(frozen=True)
class StagedFile:
    """A whole file that is on the disk under a temporary name."""

    partial: Path
    final: Path

    def commit(self) -> None:
        self.partial.replace(self.final)


_staged: ContextVar[list[StagedFile] | None] = ContextVar("staged", default=None)
_being_written: set[Path] = set()


@contextmanager
def atomic_write(target: Path) -> Iterator[BinaryIO]:
    """Write under a temporary name, and rename once the file is whole and on the disk."""
    with writing(target):
        final = resolved(target)
        _check_replaceable(final)
        final.parent.mkdir(parents=True, exist_ok=True)
        if _staged.get() is None:  # A job clears its folder once, and not for each output.
            remove_partial_files([final], unless_locked=True)
        partial = final.with_name(f".{final.name[:50]}.{os.urandom(4).hex()}.partial")
        raw = None
        try:
            _being_written.add(partial)
            with io.BufferedWriter(raw := _Output(partial, "x")) as file:
                with suppress(OSError):  # Not every file system has locks and permissions.
                    fcntl.flock(io.FileIO.fileno(raw), fcntl.LOCK_EX)
                    partial.chmod(stat.S_IMODE(final.stat().st_mode))
                yield file
                file.flush()
                os.fsync(io.FileIO.fileno(raw))
            if raw.failure is not None:
                raise raw.failure
            if (staged := _staged.get()) is None:
                partial.replace(final)
            else:
                staged.append(StagedFile(partial, final))
        except BaseException:
            partial.unlink(missing_ok=True)
            if raw is not None and raw.failure is not None:
                raise raw.failure from None
            raise
        finally:
            _being_written.discard(partial)


@contextmanager
def staging_writes() -> Iterator[list[StagedFile]]:
    """In this context, this thread's `atomic_write` leaves the rename to the caller."""
    staged: list[StagedFile] = []
    token = _staged.set(staged)
    try:
        yield staged
    except BaseException:
        for file in staged:
            file.partial.unlink(missing_ok=True)
        raise
    finally:
        _staged.reset(token)


def remove_partial_files(targets: Iterable[Path], unless_locked: bool = False) -> None:
    """Remove what a killed process left of these targets. A living writer holds a lock."""
    names: dict[Path, set[str]] = {}
    for target in targets:
        names.setdefault(target.parent, set()).add(target.name[:50])
    for folder, wanted in names.items():
        for path in folder.glob(".*.partial"):
            if (found := _PARTIAL_NAME.fullmatch(path.name)) and found[1] in wanted:
                with suppress(OSError):
                    if not (unless_locked and _is_locked(path)):
                        path.unlink()


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def remove_unfinished_writes() -> None:
    """For a process that must end at once, without unwinding."""
    for partial in list(_being_written):
        partial.unlink(missing_ok=True)
