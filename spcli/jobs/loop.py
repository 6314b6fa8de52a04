"""The one loop over files. A command says what to do with one input, and the rest is shared:
progress, failures in a batch, the output folder's lock and manifest, and resuming.
"""

import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, cast

import numpy as np

from spcli import __version__
from spcli.errors import FatalError, SpcliError
from spcli.inputs.sources import Source, Sources
from spcli.io.files import StagedFile, file_hash, resolved, staging_writes
from spcli.jobs.folders import OutputFolder, output_folder
from spcli.jobs.hashes import InputSnapshot
from spcli.jobs.manifest import Entry
from spcli.jobs.targets import Targets
from spcli.progress import Advance, progress

# The keys of a report that the manifest keeps, and that a skipped file reports again.
_RECORDED = (
    *("status", "points", "point_counts", "voxels", "stamp", "frame_id"),
    *("classes", "mean_confidence", "losses"),
)
_ONLY_IN_MANIFEST = ("path", "frame", "tiles", "error", "input_sha256", "output_sha256")


class FileReport(TypedDict, total=False):
    """The keys that the loop fills in. Each command's report extends it with its own."""

    path: str
    frame: int  # Of a bag.
    status: Literal["ok", "empty", "failed"]
    error: str  # A file that failed has none of the command's own keys.
    skipped: bool  # An earlier run did it. Of the command's keys it has those in the manifest.
    output: str | None
    wall_seconds: float
    input_sha256: str
    output_sha256: str


T = TypeVar("T")
R = TypeVar("R", bound=FileReport)


@dataclass(frozen=True)
class FileTask:
    index: int
    source: Source
    target: Path | None
    settings_hash: str | None = None  # Only a job with a manifest has one.
    earlier: Entry | None = None  # The manifest's entry for the target.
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
    report: FileReport
    staged: StagedFile | None = None  # An output that waits for the job to rename and record it.
    sequence_part: Any = None  # This input's part of an output that holds all the inputs.


class Job:
    """The tasks of one command, and what has become of each. Make one with `open_job`."""

    def __init__(
        self,
        targets: Targets,
        tasks: Sequence[FileTask],
        folder: OutputFolder | None,
        advance: Advance,
        on_file: Callable[[Any], None],
    ) -> None:
        self.tasks = tasks
        self._targets, self._folder = targets, folder
        self._advance, self._on_file = advance, on_file
        self._reports: dict[int, FileReport] = {}
        self._started: dict[int, float] = {}  # Moved back by the time of the file's earlier steps.
        self._seconds = [0.0] * len(tasks)
        self._lock, self._is_closed = threading.Lock(), False

    @property
    def reports(self) -> list[FileReport]:
        return [self._reports[task.index] for task in self.tasks]

    def unfinished(self, tasks: Iterable[FileTask]) -> list[FileTask]:
        return [task for task in tasks if task.index not in self._reports]

    def for_each(
        self, tasks: Sequence[FileTask], step: Callable[[FileTask], T], at_once: int = 1
    ) -> dict[int, T]:
        """Do one step of each task, on `at_once` threads, and return the results by task index.

        In a batch, an error fails that file, which then has no result, and the rest go on.
        """
        results: dict[int, T] = {}

        def attempt(task: FileTask) -> None:
            with self.working_on(task):
                results[task.index] = step(task)

        if at_once == 1 or len(tasks) == 1:
            for task in tasks:
                attempt(task)
        else:
            from concurrent.futures import ThreadPoolExecutor, as_completed

            threads = ThreadPoolExecutor(at_once)
            try:
                for future in as_completed([threads.submit(attempt, task) for task in tasks]):
                    future.result()
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
        return dict(sorted(results.items()))

    @contextmanager
    def working_on(self, task: FileTask) -> Iterator[None]:
        """Time one step of a file. In a batch, an error becomes that file's result."""
        self._started[task.index] = time.perf_counter() - self._seconds[task.index]
        try:
            yield
        except Exception as error:
            ends_job = isinstance(error, FatalError | BrokenPipeError)
            if ends_job or not self._targets.sources.is_batch:
                raise
            if task.index not in self._reports:
                message = _failure_message(task.source.name, error)
                self.finish(task, FileResult({"status": "failed", "error": message}))
        finally:
            self._seconds[task.index] = time.perf_counter() - self._started[task.index]

    def finish(self, task: FileTask, result: FileResult) -> None:
        """Publish and report a file's result. Call it within that file's step."""
        with self._lock:
            if not self._is_closed:
                self._reports[task.index] = report = self._record(task, result)
                self._on_file(report)
                self._advance(f"{label(report)}: {status(report)}" if self._targets.output else "")

    def close(self) -> None:
        """Once a job is stopped, the threads that still wait for a cluster must change nothing."""
        with self._lock:
            self._is_closed = True

    def _record(self, task: FileTask, result: FileResult) -> FileReport:
        as_written = self.tasks[task.index]  # A cluster's tasks have absolute paths.
        source, target = as_written.source, as_written.target
        report: FileReport = {"path": source.name}
        if source.frame is not None:
            report["frame"] = source.frame
        report["status"] = "ok"
        report |= result.report
        report["wall_seconds"] = time.perf_counter() - self._started[task.index]
        failed = report["status"] == "failed"
        if self._folder is not None and target is not None:
            if failed:
                self._folder.record_failure(target, source, _entry(task, report))
            elif result.staged is not None:
                self._folder.publish(target, result.staged, source, _entry(task, report))
        if not failed:
            report["output"] = None if target is None else self._targets.name_of(target)
        return report


@contextmanager
def open_job(
    targets: Targets,
    on_file: Callable[[Any], None],
    settings: Callable[[], object] = lambda: None,
    force: bool = False,
) -> Iterator[Job]:
    """Lock the output folder, if there is one, and match each source to its earlier result.

    `on_file` gets each file's report as soon as that file is done. `settings` gives all that can
    change an output besides its input, as a JSON value. `force` redoes the files that are done.
    """
    sources, folder = targets.sources, None
    tasks = [FileTask(i, each, targets.path_for(each)) for i, each in enumerate(sources.items)]
    with ExitStack() as stack:
        if targets.folder is not None:
            outputs = [task.target for task in tasks if task.target]
            folder = stack.enter_context(output_folder(targets.folder, outputs))
            digest = _settings_hash(settings())
            tasks = [
                replace(t, settings_hash=digest, earlier=None if force else folder.entry_of(path))
                for t, path in zip(tasks, outputs, strict=True)
            ]
        advance = stack.enter_context(progress("files", len(tasks)))
        job = Job(targets, tasks, folder, advance, on_file)
        stack.callback(job.close)
        yield job


def run_files(
    files: Sources | Targets,
    work: Callable[[FileTask], R],
    on_file: Callable[[R], None],
    settings: Callable[[], object] = lambda: None,
    force: bool = False,
) -> list[R]:
    """Call `work` for each source that is not done already, and return a report for each.

    `work` reads `task.source`, and writes `task.target` if there is one. The other arguments are
    those of `open_job`.
    """

    def step(task: FileTask) -> None:
        if not task.is_recorded:
            result = FileResult(work(task))
        elif (earlier := earlier_result(task)) is not None:
            result = earlier
        else:
            result = write_output(task, lambda: work(task), InputSnapshot(task.source).digest)
        job.finish(task, result)

    targets = files if isinstance(files, Targets) else Targets(files)
    with open_job(targets, on_file, settings, force) as job:
        job.for_each(job.tasks, step)
    return cast(list[R], job.reports)


def write_output(
    task: FileTask, write: Callable[[], FileReport], input_hash: Callable[[], str]
) -> FileResult:
    """In a job with a manifest, what `write` writes is staged and hashed."""
    if not task.is_recorded:
        return FileResult(write())
    with staging_writes() as files:
        report = write()
        (staged,) = files
        report |= {"input_sha256": input_hash(), "output_sha256": file_hash(staged.partial)}
    return FileResult(report, staged)


def earlier_result(task: FileTask) -> FileResult | None:
    """The file's earlier result, if its output is whole and has the same input and settings."""
    earlier, target = task.earlier or {}, task.target
    is_done = (
        earlier.get("status") in ("ok", "empty")
        and target is not None
        and (target.is_file() or (target := resolved(target)).is_file())
        and earlier.get("settings_sha256") == task.settings_hash
        and earlier.get("frame") == task.source.frame
        and earlier.get("input_sha256") == InputSnapshot(task.source).digest()
        and earlier.get("output_sha256") == file_hash(target)
    )
    if not is_done:
        return None
    recorded = cast(FileReport, {key: earlier[key] for key in _RECORDED if key in earlier})
    return FileResult(recorded | {"skipped": True})


def label(report: FileReport) -> str:
    """The input's name, with its frame if it is a bag."""
    return f"{report['path']}#{report['frame']}" if "frame" in report else report["path"]


def status(report: FileReport) -> str:
    return "skipped" if report.get("skipped") else report["status"]


def _settings_hash(settings: object) -> str:
    text = json.dumps([__version__, settings], default=lambda array: np.asarray(array).tolist())
    return hashlib.sha256(text.encode()).hexdigest()


def _entry(task: FileTask, report: FileReport) -> Entry:
    kept = {key: value for key, value in report.items() if key in _RECORDED + _ONLY_IN_MANIFEST}
    return kept | {
        **({"extent": task.extent} if task.extent else {}),
        "seconds": round(report["wall_seconds"], 3),
        "settings_sha256": task.settings_hash,
        "spcli_version": __version__,
    }


def _failure_message(name: str, error: Exception) -> str:
    """Even a bug must not end a batch."""
    if isinstance(error, MemoryError):
        error = SpcliError(f"{name}: there is not enough memory")
    elif not isinstance(error, SpcliError):
        cause = f"{name}: spcli failed unexpectedly with {error!r}"
        error = SpcliError(cause, "Run it alone to see where.")
    return str(error)
