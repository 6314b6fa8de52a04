"""The findings of a script's processes. Each appends to a file, which survives a kill."""

import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from spcli.diff.report import DiffReport, Finding


@dataclass(frozen=True)
class Entry:
    library: str  # With its version.
    layer: str
    finding: Finding | None = None
    note: str | None = None


def write_entry(folder: Path, entry: Entry) -> None:
    if entry.finding is not None:
        entry = replace(entry, finding=replace(entry.finding, places=None))
    with (folder / str(os.getpid())).open("ab") as file:
        file.write(pickle.dumps(entry))


def _entries(folder: Path) -> Iterator[Entry]:
    for path in sorted(folder.iterdir(), key=lambda path: int(path.name)):
        with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(file)


def is_worse(new: Finding, old: Finding | None) -> bool:
    """Whether `new` replaces `old` as a layer's row: its first mismatch, or else its worst call."""
    if old is None or old.verdict == "mismatch":
        return old is None
    new_rank, old_rank = ((f.rank, f.error_over_bound or 0, f.sites_b or 0) for f in (new, old))
    return new_rank > old_rank


def read_journal(folder: Path) -> tuple[DiffReport, list[str]]:
    """One finding for each layer, in the order of their first calls, and the libraries."""
    entries = list(_entries(folder))
    worst: dict[str, Finding] = {}
    for entry in entries:
        if entry.finding and is_worse(entry.finding, worst.get(entry.finding.name)):
            worst[entry.finding.name] = entry.finding
    notes = list(dict.fromkeys(entry.note for entry in entries if entry.note))
    unjudged = list(dict.fromkeys(entry.layer for entry in entries if entry.layer not in worst))
    report = DiffReport(list(worst.values()), notes=notes, not_compared=unjudged)
    return report, sorted({entry.library for entry in entries})
