"""An output folder, which one job has to itself, and in which it destroys only its own files."""

import errno
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from spcli.errors import SpcliError, warn
from spcli.inputs.sources import MANIFEST_NAME
from spcli.io.files import PARTIAL_NAME, StagedFile, file_hash, resolved, resolved_each, writing
from spcli.jobs.manifest import Entry, Manifest, kept_name

LOCK_NAME = ".spcli.lock"


class FolderBusyError(SpcliError):
    """A living job holds the folder's lock."""


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Gives whether the file system has locks. The system releases one when its process dies."""
    import filelock  # It takes a while to import, and a run on one file needs no lock.

    path = resolved(folder) / LOCK_NAME
    lock = filelock.UnixFileLock(path)
    with writing(folder):
        resolved(folder).mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
            while not path.exists():  # The job before removed it just as this one locked it.
                lock.release()
                lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FolderBusyError(
                "another job is writing there", "Wait for it, or choose another folder."
            ) from None
        except NotImplementedError:
            pass
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
                raise
    try:
        yield lock.is_locked
    finally:
        path.unlink(missing_ok=True)
        lock.release()


class OutputFolder:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def entry_of(self, target: Path) -> Entry | None:
        return self.manifest.entries.get(self.manifest.name_of(target))

    def publish(self, target: Path, staged: StagedFile, entry: Entry) -> None:
        """Give a finished output its name, and record it."""
        own = (entry["output_sha256"], (self.entry_of(target) or {}).get("output_sha256"))
        entry = {**entry, "output": self.manifest.name_of(target)}
        with self.manifest.recording(entry), writing(target):
            if staged.final.is_file() and file_hash(staged.final) not in own:
                _move_aside(target, staged.final)
            staged.commit()

    def record_failure(self, target: Path, entry: Entry) -> None:
        """An earlier output stays in place, and is still known by its hash as the job's own."""
        earlier = self.entry_of(target) or {}
        still_there = {key: earlier[key] for key in earlier.keys() & {"output_sha256"}}
        self.manifest.record({**entry, "output": self.manifest.name_of(target), **still_there})


def _move_aside(target: Path, final: Path) -> None:
    names = (kept_name(final, number) for number in itertools.count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    final.rename(kept)
    shown = target.with_name(kept.name) if resolved(target.parent) == kept.parent else kept
    warn(f"{target}: this job did not write it, or it was changed since. It is kept as {shown}")


@contextmanager
def output_folder(folder: Path, targets: Sequence[Path]) -> Iterator[OutputFolder]:
    with locked(folder) as has_lock:
        if not has_lock:
            warn(f"{folder} cannot be locked, so start no second job there")
        manifest = Manifest(folder)
        written = list(resolved_each([*targets, folder / MANIFEST_NAME]))
        remove_partial_files(written)
        try:
            yield OutputFolder(manifest)
            manifest.compact()
        except BaseException:
            with suppress(SpcliError, OSError):
                manifest.close_early()
            raise
        finally:
            remove_partial_files(written)


def remove_partial_files(targets: Iterable[Path]) -> None:
    """Remove what a stopped job, or a worker that died, left of these targets."""
    names: dict[Path, set[str]] = {}
    for target in targets:
        names.setdefault(target.parent, set()).add(target.name[:50])
    for folder, own in names.items():
        for path in folder.glob(".*.partial"):
            if (found := PARTIAL_NAME.fullmatch(path.name)) and found[1] in own:
                path.unlink(missing_ok=True)
