"""What becomes of each file of a job. It goes to the report, the manifest and the progress bar."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from spcli import __version__
from spcli.errors import FatalError
from spcli.jobs.facts import Report, failure_message
from spcli.jobs.folders import OutputFolder
from spcli.jobs.manifest import Entry
from spcli.jobs.tasks import RECORDED, FileResult, FileTask

_ALSO_IN_MANIFEST = ("tiles", "error", "input_sha256", "output_sha256")


class Progress(Protocol):
    def file_done(self, report: Report) -> None: ...

    def tiles(self, name: str, count: int) -> AbstractContextManager[Callable[[], None]]:
        """Gives the function to call after each tile."""


class JobLog:
    def __init__(
        self,
        tasks: Sequence[FileTask],
        is_batch: bool,
        folder: OutputFolder | None,
        progress: Progress,
    ) -> None:
        self.progress = progress
        self._tasks, self._is_batch, self._folder = tasks, is_batch, folder
        self._reports: dict[int, Report] = {}
        self._started: dict[int, float] = {}  # Moved back by the time of the file's earlier steps.
        self._seconds = [0.0] * len(tasks)
        self._lock, self._is_closed = threading.Lock(), False

    def close(self) -> None:
        """Once a job is stopped, the threads that still wait for a cluster must change nothing."""
        with self._lock:
            self._is_closed = True

    @property
    def reports(self) -> list[Report]:
        return [self._reports[task.index] for task in self._tasks]

    def unfinished(self, tasks: Iterable[FileTask]) -> list[FileTask]:
        return [task for task in tasks if task.index not in self._reports]

    @contextmanager
    def working_on(self, task: FileTask) -> Iterator[None]:
        """Time one step of a file. In a batch, an error fails that file and the rest go on."""
        self._started[task.index] = time.perf_counter() - self._seconds[task.index]
        try:
            yield
        except Exception as error:
            if not self._is_batch or isinstance(error, FatalError | BrokenPipeError):
                raise
            if task.index not in self._reports:
                self.finish(task, FileResult({"error": failure_message(task.source.name, error)}))
        finally:
            self._seconds[task.index] = time.perf_counter() - self._started[task.index]

    def finish(self, task: FileTask, result: FileResult) -> None:
        """Call it within `working_on`."""
        with self._lock:
            if not self._is_closed:
                self._reports[task.index] = report = self._record(task, result)
                self.progress.file_done(report)

    def _record(self, task: FileTask, result: FileResult) -> Report:
        given = self._tasks[task.index]  # With the paths as the user wrote them.
        source, target, failed = given.source, given.target, "error" in result.report
        report: Report = {"path": source.name}
        if source.frame is not None:
            report["frame"] = source.frame
        report["status"] = "failed" if failed else "ok" if result.report["voxels"] else "empty"
        report |= result.report
        report["wall_seconds"] = time.perf_counter() - self._started[task.index]
        if self._folder is not None and target is not None:
            if failed:
                self._folder.record_failure(target, _entry(task, report))
            elif result.staged is not None:
                self._folder.publish(target, result.staged, _entry(task, report))
        if not failed:
            report["output"] = target and str(target)
        return report


def _entry(task: FileTask, report: Report) -> Entry:
    keys = ("path", "frame", "status", *RECORDED, *_ALSO_IN_MANIFEST)
    return {key: report[key] for key in keys if key in report} | {
        **({"extent": task.extent} if task.extent else {}),
        "seconds": round(report["wall_seconds"], 3),
        "settings_sha256": task.settings_hash,
        "spcli_version": __version__,
    }
