"""Many small files in this process: while some are computed, others are read and written."""

import collections
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

from spcli.backends.compiled import CompiledBackend
from spcli.backends.devices import open_device
from spcli.errors import located
from spcli.jobs import memory, whole
from spcli.jobs.loop import FileTask, Job
from spcli.jobs.recipe import Recipe

_LARGEST_FILE = 128 << 20  # In memory.
_MEMORY_OF_A_LANE = 512 << 20
_FILES_OF_A_LANE = 4
_LANES_OF_A_GPU = 2  # One file is uploaded while another is computed.


class Pipeline:
    """A lane computes one file. In a long job on a CPU each thread is a lane, and none waits."""

    def __init__(self, recipe: Recipe, log: Job, tasks: Sequence[FileTask]) -> None:
        self._recipe, self._log, self._tasks = recipe, log, tasks
        device = recipe.model.device
        self._on_cpu = device.name.startswith("cpu")
        wanted = device.threads if self._on_cpu else _LANES_OF_A_GPU
        most = min(len(tasks) // _FILES_OF_A_LANE, recipe.memory // _MEMORY_OF_A_LANE)
        self._lanes = wanted if wanted <= most else 1
        self._in_hand = self._lanes + 2  # One more is being read, and one written.
        self._free_lanes, self._stopped = threading.Semaphore(self._lanes), threading.Event()

    def run(self) -> None:
        """A file that is too large to share the memory is left unfinished."""
        pending: collections.deque[Future[None]] = collections.deque()
        with self._one_thread_for_each_lane(), ThreadPoolExecutor(self._in_hand) as pool:
            try:
                for task in self._tasks:  # In order, which a bag's frames need.
                    loaded = None
                    with self._log.working_on(task):
                        loaded = self._load(task)
                    if loaded is not None:
                        pending.append(pool.submit(self._compute_and_write, task, loaded))
                    if len(pending) == self._in_hand:
                        pending[0].result()
                        pending.popleft()
                for future in pending:
                    future.result()
            except BaseException:
                self._stop(pending)
                raise

    def _stop(self, pending: Sequence[Future[None]]) -> None:
        """Only the main thread hears a signal, so it ends the lanes' native calls."""
        self._stopped.set()
        device = self._recipe.model.device
        while wait(pending, timeout=0.05).not_done:
            if isinstance(device, CompiledBackend):
                device.cancel()

    @contextmanager
    def _one_thread_for_each_lane(self) -> Iterator[None]:
        model, device = self._recipe.model, self._recipe.model.device
        if self._on_cpu and self._lanes > 1:
            model.move_to(open_device(device.name, 1))
        yield
        if self._on_cpu and self._lanes > 1:
            model.move_to(device)

    def _load(self, task: FileTask) -> whole.LoadedFile | None:
        room = min(self._recipe.memory // (10 * self._in_hand), _LARGEST_FILE)
        with located(task.source.name):
            if memory.reading_bytes(task.source) > room:
                return None
        if (earlier := whole.earlier_result(self._recipe, task)) is not None:
            self._log.finish(task, earlier)
            return None
        return whole.load(self._recipe, task.source)

    def _compute_and_write(self, task: FileTask, loaded: whole.LoadedFile) -> None:
        recipe = self._recipe
        with self._log.working_on(task), suppress(memory.TooLargeError):
            loaded.hash_input(recipe, task)
            with self._free_lanes:
                if self._stopped.is_set():
                    return
                # A result that waits to be written takes room too.
                computed = whole.compute(recipe, task, loaded, self._lanes + 1)
            self._log.finish(task, whole.write(recipe, task, computed))
