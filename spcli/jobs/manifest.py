"""A job's record in its folder: one line of JSON for each output, written once that is whole."""

import json
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from spcli.errors import SpcliError, located, require_version
from spcli.inputs.sources import MANIFEST_NAME, Source
from spcli.io.clouds.readers import SAMPLE_PREFIX
from spcli.io.files import atomic_write, file_hash, ordinary_size, resolved, resolved_each, writing

FORMAT_VERSION = 1
# Each entry goes here before its output is renamed, so that a killed job knows its own files.
PENDING_NAME = ".spcli.pending"

_START = b'{"format_version"'
_LONGEST_LINE = 1 << 20
_KEPT_MARK = re.compile(r"\.kept-[0-9]+(?=\.\w+$)")
_GLOB_TAIL = re.compile(r"[^/]*[*?[].*")

Entry = dict[str, Any]


class Manifest:
    """Of several lines for one output, the last counts."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._path, self._pending = _files_in(folder)
        self.entries = read_entries(folder)
        self.compact()

    def name_of(self, output: Path) -> str:
        return str(output.relative_to(self._folder))

    def route_to(self, source: Source) -> str:
        """The input's path from the folder, which is the same from any working directory."""
        if source.path is None or source.name.startswith(SAMPLE_PREFIX):
            return source.name
        return os.path.relpath(resolved(source.path), resolved(self._folder))

    def record(self, entry: Mapping[str, Any]) -> None:
        with self._lock:
            self.entries[entry["output"]] = self._append(self._path, entry)

    @contextmanager
    def recording(self, entry: Mapping[str, Any]) -> Iterator[None]:
        """Record the output that the body puts in place."""
        with self._lock:
            self._append(self._pending, entry)
        yield
        self.record(entry)

    def _append(self, path: Path, entry: Mapping[str, Any]) -> Entry:
        versioned = {"format_version": FORMAT_VERSION, **entry}
        with writing(self._path), path.open("ab") as file:
            file.write(_line(versioned))
        return versioned

    def compact(self) -> None:
        """Leave one line for each output, in the order of their names."""
        with self._lock:
            if self.entries:
                with atomic_write(self._path) as file:
                    file.writelines(_line(entry) for _, entry in sorted(self.entries.items()))
            self._pending.unlink(missing_ok=True)

    def close_early(self) -> None:
        """After an error or a signal, when there may be no room left to compact."""
        with self._lock:
            if read_entries(self._folder) == _read(self._path):
                self._pending.unlink(missing_ok=True)


class JobOutputs:
    """The files that earlier runs of a job left in its folder, which are not its inputs.

    With `arguments`, only those that were made from these inputs: another job's outputs in the
    same folder may well be this job's inputs.
    """

    def __init__(self, folder: Path | None, arguments: Sequence[str] = ()) -> None:
        self._paths: list[Path] = []
        if folder is not None and os.path.isdir(resolved(folder)):  # noqa: PTH112 (Never raises.)
            typed = {Path(text) for each in arguments for text in (each, _GLOB_TAIL.sub("", each))}
            home, roots = resolved(folder), typed | set(map(resolved, typed))

            def is_from_these(entry: Entry) -> bool:
                if not roots or "input" not in entry:
                    return True
                paths = (
                    Path(os.path.normpath(home / str(entry["input"]))),
                    Path(str(entry.get("path"))),
                )
                return any(roots & {path, *path.parents} for path in paths)

            entries = read_entries(folder).items()
            names = [name for name, e in entries if "output_sha256" in e and is_from_these(e)]
            self._paths = [folder / name for name in (*names, MANIFEST_NAME)]
        self._names = {path.name for path in self._paths}

    @cached_property
    def _resolved(self) -> set[Path]:
        return set(resolved_each(self._paths))

    def includes(self, path: Path) -> bool:
        name = _KEPT_MARK.sub("", path.name)
        return name in self._names and resolved(path.parent / name) in self._resolved


def kept_name(output: Path, number: int) -> Path:
    """Where a job moves a file that is in the way of this output."""
    return output.with_name(f"{output.stem}.kept-{number}{output.suffix}")


def read_entries(folder: Path) -> dict[str, Entry]:
    """By the output's name. A pending entry counts if its output did arrive."""
    entries, pending = map(_read, _files_in(folder))
    for name, entry in pending.items():
        digest, output = entry.get("output_sha256"), resolved(folder / name)
        is_recorded = entries.get(name, {}).get("output_sha256") == digest
        if not is_recorded and output.is_file() and file_hash(output) == digest:
            entries[name] = entry
    return entries


def _files_in(folder: Path) -> tuple[Path, Path]:
    reachable = folder if folder.is_dir() else resolved(folder)
    return reachable / MANIFEST_NAME, reachable / PENDING_NAME


def _read(path: Path) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    with located(path):
        if not path.exists() or not ordinary_size(path):
            return entries
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b"")):
                if (entry := _parse(line)) is not None:
                    entries[str(entry["output"])] = entry
                elif number == 0 and not _START.startswith(line.strip(b"\0\r\n")[: len(_START)]):
                    raise SpcliError(
                        "spcli did not write it, and would overwrite it",
                        "Move it, or write to another folder.",
                    )
    return entries


def _parse(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None  # It was cut short when a job was killed, so its file is done again.
    if not isinstance(entry, dict) or "format_version" not in entry:
        return None
    require_version(entry["format_version"], FORMAT_VERSION)
    return entry if "output" in entry and "\0" not in str(entry["output"]) else None


def _line(entry: Entry) -> bytes:
    return json.dumps(entry).encode() + b"\n"
