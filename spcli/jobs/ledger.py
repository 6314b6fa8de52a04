"""What becomes of each file of a job: whether it is done already, and recording it once it is."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from spcli import __version__
from spcli.errors import FatalError, SpcliError, located
from spcli.io.files import file_hash
from spcli.io.sources import Source
from spcli.jobs.facts import Report
from spcli.jobs.manifest import Entry, Manifest
from spcli.jobs.recipe import Recipe

_COUNTS = ("points", "point_counts", "voxels")


@dataclass(frozen=True)
class Item:
    index: int
    source: Source
    target: Path | None
    settings: str | None = None  # Their hash, where a manifest is kept.
    earlier: Entry | None = None

    def anchored(self) -> "Item":
        """For a process that has another working folder."""
        return replace(
            self, source=self.source.anchored(), target=self.target and self.target.absolute()
        )


def input_hash(recipe: Recipe, item: Item) -> str | None:
    with located(item.source.name):
        files = item.source.files
    return recipe.digest(files) or item.source.name


def done_before(recipe: Recipe, item: Item) -> Report | None:
    """The earlier report, if its output is whole and was made from the same input and settings."""
    earlier, target = item.earlier or {}, item.target
    if earlier.get("status") not in ("ok", "empty") or target is None or not target.is_file():
        return None
    counts = earlier.get("point_counts")
    if counts is not None and not (
        isinstance(counts, dict)
        and all(type(n) is int for n in (counts.get("kept"), earlier.get("points")))
        and counts["kept"] >= recipe.limits.min_kept * max(earlier["points"], 1)
    ):
        return None
    same = (
        (earlier.get("settings_sha256"), earlier.get("frame")) == (item.settings, item.source.frame)
        and earlier.get("input_sha256") == input_hash(recipe, item)
        and earlier.get("output_sha256") == file_hash(target)
    )
    return (
        {key: earlier[key] for key in _COUNTS if key in earlier} | {"skipped": True}
        if same
        else None
    )


def hashes(recipe: Recipe, item: Item) -> Report:
    if item.settings is None or item.target is None:
        return {}
    return {"input_sha256": input_hash(recipe, item), "output_sha256": file_hash(item.target)}


class Watcher(Protocol):
    def file_done(self, report: Report) -> None: ...

    def tiles(self, name: str, count: int) -> AbstractContextManager[Callable[[], None]]:
        """Gives what to call after each tile."""


class Ledger:
    """In a batch, a bad file is recorded and the rest go on."""

    def __init__(
        self,
        items: list[Item],
        is_batch: bool,
        manifest: Manifest | None,
        watcher: Watcher,
        slots: int,
    ) -> None:
        self._items, self._is_batch, self._manifest, self._slots = items, is_batch, manifest, slots
        self._seconds, self._turn = [0.0] * len(items), threading.Lock()
        self.watcher = watcher
        self.reports: dict[int, Report] = {}

    def each(self, work: Callable[[Item], Report | None], items: Sequence[Item]) -> list[Item]:
        """A report or an error closes its file. Returns the files that are still open."""
        if self._slots == 1 or len(items) == 1:
            for item in items:
                self._attempt(work, item)
        else:
            drivers = ThreadPoolExecutor(self._slots)
            try:
                for done in as_completed([drivers.submit(self._attempt, work, i) for i in items]):
                    done.result()
            finally:
                drivers.shutdown(wait=False, cancel_futures=True)
        return [item for item in items if item.index not in self.reports]

    def _attempt(self, work: Callable[[Item], Report | None], item: Item) -> None:
        started = time.perf_counter()
        try:
            try:
                report = work(item)
            except MemoryError:
                raise SpcliError(f"{item.source.name}: there is not enough memory") from None
        except SpcliError as error:
            if not self._is_batch or isinstance(error, FatalError):
                raise
            report = {"error": str(error)}
        self._seconds[item.index] += time.perf_counter() - started
        if report is not None:
            self._close(replace(self._items[item.index], settings=item.settings), report)

    def _close(self, item: Item, report: Report) -> None:
        source, failed = item.source, "error" in report
        head: dict[str, Any] = {"path": source.name}
        head |= {} if source.frame is None else {"frame": source.frame}
        head["status"] = "failed" if failed else "ok" if report["voxels"] else "empty"
        report = head | report | {"wall_seconds": self._seconds[item.index]}
        if self._manifest is not None and item.target is not None and not report.get("skipped"):
            kept = (*_COUNTS, "tiles", "error", "input_sha256", "output_sha256")
            self._manifest.record(
                {
                    **head,
                    "output": self._manifest.name_of(item.target),
                    "seconds": round(report["wall_seconds"], 3),
                    **{key: report[key] for key in kept if key in report},
                    "settings_sha256": item.settings,
                    "spcli_version": __version__,
                }
            )
        report |= {} if failed else {"output": item.target and str(item.target)}
        with self._turn:
            self.reports[item.index] = report
            self.watcher.file_done(report)
