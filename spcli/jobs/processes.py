"""A long job on a CPU, with a process for each core.

Threads would wait for each other: NumPy's small steps and all of LAZ compression hold Python's
global lock. The processes are forked, so they start with the job's weights and imports.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

from spcli.backends.devices import open_device
from spcli.errors import FatalError, collecting_warnings, option, warn
from spcli.io.files import remove_unfinished_writes
from spcli.jobs.compute import run_file
from spcli.jobs.loop import FileResult, FileTask
from spcli.jobs.recipe import Recipe
from spcli.jobs.workers import SharedMemory

_share: SharedMemory  # In a forked process.


class Processes:
    """Each process takes one whole file at a time. Use it as a context manager."""

    def __init__(self, recipe: Recipe, count: int) -> None:
        self.files_at_once = 2 * count  # A file waits for each process.
        threads = -(-recipe.model.device.threads // count)
        fork, arguments = multiprocessing.get_context("fork"), (recipe, count, threads)
        self._pool = ProcessPoolExecutor(count, fork, _start, arguments)
        self._children: Sequence[multiprocessing.process.BaseProcess] = ()

    def __enter__(self) -> "Processes":
        others = set(multiprocessing.active_children())
        self._pool.submit(int)  # The first task forks them all, here on the main thread.
        self._children = list(set(multiprocessing.active_children()) - others)
        return self

    def __exit__(self, *_: object) -> None:
        """The job then removes the partial files of any that were still at work."""
        for child in self._children:
            child.kill()
        self._pool.shutdown(cancel_futures=True)

    def run_file(self, task: FileTask) -> FileResult:
        try:
            result, messages = self._pool.submit(_run_file, task).result()
        except BrokenProcessPool:
            raise FatalError(
                f"a process of the job was killed, while {task.source.name} was not yet done",
                f"Run this again to resume. If memory ran out, add {option('max_memory')}.",
            ) from None
        for message in messages:
            warn(message)
        return result


def _start(recipe: Recipe, count: int, threads: int) -> None:
    global _share
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl-C to every process.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    recipe.model.move_to(open_device(recipe.model.device.name, threads))
    _share = SharedMemory(recipe, count)


def _end_with_parent() -> None:
    """A job that was killed must not leave processes that write on, or that hold its lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
    remove_unfinished_writes()
    os._exit(1)


def _run_file(task: FileTask) -> tuple[FileResult, list[str]]:
    with collecting_warnings() as messages:
        return run_file(_share.recipe, task, _share), messages
