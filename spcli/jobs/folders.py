"""An output folder, which one job has to itself, and in which it destroys only its own files."""

import errno
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from spcli.errors import SpcliError, warn
from spcli.inputs.sources import MANIFEST_NAME, Source
from spcli.io.files import (
    StagedFile,
    file_hash,
    remove_partial_files,
    resolved,
    resolved_each,
    writing,
)
from spcli.jobs.manifest import Entry, Manifest, kept_name

LOCK_NAME = ".spcli.lock"


class FolderBusyError(SpcliError):
    """A living job holds the folder's lock."""


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Hold the folder's lock, which ends with the process. Yields whether locks work there."""
    import filelock  # filelock is slow to import, and a run on one file needs no lock.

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

    def publish(self, target: Path, staged: StagedFile, source: Source, entry: Entry) -> None:
        """Give a finished output its name, and record it.

        A file of that name is replaced only if an earlier job wrote it from the same input.
        """
        entry = self._completed(target, source, entry)
        replaceable = entry["output_sha256"], self._earlier_output_hash(target, entry)
        with self.manifest.recording(entry), writing(target):
            if staged.final.is_file() and file_hash(staged.final) not in replaceable:
                move_aside(target)
            staged.commit()

    def record_failure(self, target: Path, source: Source, entry: Entry) -> None:
        """An earlier output stays in place, and is still known by its hash as the job's own."""
        entry = self._completed(target, source, entry)
        digest = self._earlier_output_hash(target, entry)
        self.manifest.record(entry | ({"output_sha256": digest} if digest else {}))

    def _completed(self, target: Path, source: Source, entry: Entry) -> Entry:
        manifest = self.manifest
        return entry | {"output": manifest.name_of(target), "input": manifest.route_to(source)}

    def _earlier_output_hash(self, target: Path, entry: Entry) -> str | None:
        earlier = self.entry_of(target) or {}
        keys = "input" if "input" in earlier else "path", "input_sha256"
        is_same_input = any(key in entry and earlier.get(key) == entry[key] for key in keys)
        return earlier.get("output_sha256") if is_same_input else None


def move_aside(target: Path) -> None:
    """Keep a file that is in an output's way, as NAME.kept-1.EXT."""
    final = resolved(target)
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
