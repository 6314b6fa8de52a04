"""One file of a job, what comes of it, and whether an earlier run has done it already."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spcli.inputs.sources import Source
from spcli.io.files import StagedFile, file_hash, resolved, staging_writes
from spcli.jobs.facts import Report
from spcli.jobs.hashes import InputSnapshot
from spcli.jobs.manifest import Entry
from spcli.jobs.recipe import Recipe

# The keys of a report that the manifest keeps, and that a skipped file reports again.
RECORDED = ("points", "point_counts", "voxels", "stamp", "frame_id")


@dataclass(frozen=True)
class FileTask:
    index: int
    source: Source
    target: Path | None
    settings_hash: str | None = None  # Only a job with a manifest has one.
    earlier: Entry | None = None  # What the manifest says of the target.
    extent: Entry | None = None  # Of a mosaic's file: where it lies, for the manifest.

    @property
    def is_recorded(self) -> bool:
        return self.settings_hash is not None

    def anchored(self) -> "FileTask":
        """The same task, for a process that has another working folder."""
        return replace(
            self, source=self.source.anchored(), target=self.target and self.target.absolute()
        )


@dataclass(frozen=True)
class FileResult:
    report: Report
    staged: StagedFile | None = None  # An output that waits for the job to rename and record it.
    sequence_part: Any = None  # Its part of an output that holds all the inputs.


def write_output(
    task: FileTask, report: Report, input_hash: Callable[[], str], write: Callable[[], None]
) -> FileResult:
    """In a job with a manifest, the output is staged and hashed."""
    if not task.is_recorded:
        write()
        return FileResult(report)
    with staging_writes() as files:
        write()
        (staged,) = files
        hashes = {"input_sha256": input_hash(), "output_sha256": file_hash(staged.partial)}
    return FileResult(report | hashes, staged)


def earlier_result(recipe: Recipe, task: FileTask) -> FileResult | None:
    """The file's earlier result, if its output is whole and has the same input and settings."""
    earlier, target = task.earlier or {}, task.target
    is_done = (
        earlier.get("status") in ("ok", "empty")
        and target is not None
        and (target.is_file() or (target := resolved(target)).is_file())
        and _keeps_enough(earlier, recipe.limits.min_kept)
        and earlier.get("settings_sha256") == task.settings_hash
        and earlier.get("frame") == task.source.frame
        and earlier.get("input_sha256") == InputSnapshot(task.source).digest()
        and earlier.get("output_sha256") == file_hash(target)
    )
    if not is_done:
        return None
    return FileResult({key: earlier[key] for key in RECORDED if key in earlier} | {"skipped": True})


def _keeps_enough(entry: Entry, min_kept: float) -> bool:
    """A manifest may have been edited, so the types are checked too."""
    counts, points = entry.get("point_counts"), entry.get("points")
    if type(entry.get("voxels")) is not int:
        return False
    if counts is None:
        return True
    kept = counts.get("kept") if isinstance(counts, dict) else None
    return type(kept) is int and type(points) is int and kept >= min_kept * max(points, 1)
