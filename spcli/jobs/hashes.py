"""Hashes of input files, which describe the bytes that were read and no later ones."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from typing_extensions import Self

from spcli.errors import SpcliError, located
from spcli.inputs.sources import Source
from spcli.io.files import file_hash, files_among

FileVersion = tuple[int, ...]  # Changes whenever the file is written to or replaced.


class InputChangedError(SpcliError):
    @classmethod
    def of(cls, name: object) -> Self:
        return cls(f"{name}: it changed while it was being read", "Run this again.")


def _version(path: Path) -> FileVersion:
    with located(path):
        status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=256)  # A bag is hashed once for all its frames, and so is an earlier sweep.
def _hash_of_version(path: Path, version: FileVersion) -> str:
    digest = file_hash(path)
    if _version(path) != version:
        raise InputChangedError.of(path)
    return digest


class InputSnapshot:
    """The state of a source's files before they are read. Only `digest` takes time."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._versions = {path: _version(path) for path in files_among(source.files)}
        self._hashes: dict[Path, str] | None = None

    def require_unchanged(self) -> None:
        for path, version in self._versions.items():
            if _version(path) != version:
                raise InputChangedError.of(path)

    def digest(self) -> str:
        """The hash of all the files that the source's result depends on, for resuming."""
        source = self._source
        files = self._joined(self._versions) or source.name
        if source.earlier is None:
            return files
        placed = [(sweep.source.frame, sweep.matrix, sweep.lag) for sweep in source.earlier]
        return hashlib.sha256(f"{files} {placed} {source.stamp}".encode()).hexdigest()

    def own_digest(self) -> str | None:
        """The hash of the source without its sidecars or earlier sweeps, for a results file."""
        source = self._source
        own = (source.path, source.partner)
        return (
            self._joined(p for p in self._versions if p in own or p.parent == source.path) or None
        )

    def _joined(self, paths: Iterable[Path]) -> str:
        if self._hashes is None:
            self.require_unchanged()
            self._hashes = {path: _hash_of_version(path, v) for path, v in self._versions.items()}
        return ":".join(self._hashes[path] for path in paths)
