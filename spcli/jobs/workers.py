"""Where a job's steps run. Each step is a function whose first argument is the recipe."""

import collections
import contextvars
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from spcli.backends.compiled import CompiledBackend
from spcli.backends.devices import open_device
from spcli.backends.protocol import Device
from spcli.errors import FatalError
from spcli.jobs.loop import FileTask
from spcli.jobs.recipe import Recipe

S = TypeVar("S")
T = TypeVar("T")

_LARGEST_SHARED_FILE = 128 << 20  # In memory.
_LANE_MEMORY = 512 << 20
_FEWEST_FILES_PER_LANE = 3
_GPU_LANES = 2  # One file is uploaded while another is computed.


@dataclass(frozen=True)
class Placement:
    """Where the user wants a job to run. On a cluster, `device` and `threads` are its workers'."""

    cluster: str | None
    device: str
    threads: int | None
    spell_option: Callable[[str, object], str]  # For the messages that workers write.


def overlapped(
    recipe: Recipe, function: Callable[[S], T], items: Iterable[S], threads: int
) -> Iterator[T]:
    """As `map`, but on so many further threads, while the caller makes items and uses results.

    NumPy's steps use one core each, so they gain by running side by side.
    """
    device = recipe.model.device
    if threads == 0 or (device.threads == 1 and device.name.startswith("cpu")):
        yield from map(function, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor  # One small file needs no threads.

    pending: collections.deque[Future[T]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        try:
            for item in items:
                pending.append(pool.submit(contextvars.copy_context().run, function, item))
                if len(pending) > threads:
                    yield pending[0].result()
                    pending.popleft()
            while pending:
                yield pending[0].result()
                pending.popleft()
        except KeyboardInterrupt:
            pool.shutdown(wait=False, cancel_futures=True)
            _cancel_while(device, lambda: any(future.running() for future in pending))
            raise


def _cancel_while(device: Device, is_running: Callable[[], bool]) -> None:
    """Only the main thread hears a signal, so it has to end the other threads' native calls."""
    while is_running():
        if isinstance(device, CompiledBackend):
            device.cancel()
        time.sleep(0.05)


class Workers:
    """This process, on one file at a time. Subclasses use several threads, or a cluster."""

    files_at_once = 1  # How many files keep the workers busy.
    files_in_memory = 1  # How many voxelized files must fit together.

    def __init__(self, recipe: Recipe, makes_tiles: bool = True) -> None:
        self.recipe, self.makes_tiles = recipe, makes_tiles

    @property
    def reading_room(self) -> int:
        """The bytes that reading one file may take."""
        return self.recipe.memory

    def map(
        self, function: Callable[..., T], arguments: Iterable[tuple[Any, ...]], at_once: int = 1
    ) -> Iterator[T]:
        """Yield `function(recipe, *each)` in order. `at_once` calls fit in memory together."""
        recipe, threads = self.recipe, at_once if at_once > 1 else 0
        return overlapped(recipe, lambda each: function(recipe, *each), arguments, threads)

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        (result,) = self.map(function, [arguments])
        return result

    def turn_to_read(self, task: FileTask) -> AbstractContextManager[object]:
        """Held while a file is read. Files take their turns in order, as a bag's frames need."""
        return nullcontext()

    def device(self) -> AbstractContextManager[object]:
        """Held while the device voxelizes or computes."""
        return nullcontext()


class SharedMemory(Workers):
    """Several files are held at once, so each must be small. A large one raises TooLargeError."""

    def __init__(self, recipe: Recipe, files_in_memory: int) -> None:
        super().__init__(recipe, makes_tiles=False)
        self.files_in_memory = files_in_memory
        self.files_at_once = files_in_memory + 1  # One more is being read.

    @property
    def reading_room(self) -> int:
        return min(self.recipe.memory // (10 * self.files_at_once), _LARGEST_SHARED_FILE)


def files_side_by_side(recipe: Recipe, files: int) -> int:
    """How many to compute at once. On a CPU, a file for each core is faster than sharing each."""
    device = recipe.model.device
    wanted = device.threads if device.name.startswith("cpu") else _GPU_LANES
    return max(1, min(wanted, files // _FEWEST_FILES_PER_LANE, recipe.memory // _LANE_MEMORY))


class Lanes(SharedMemory):
    """Small files on several threads: while some are computed, others are read and written.

    A lane computes one file at a time. On a CPU there is one lane, or a single-threaded one for
    each core. Use it as a context manager.
    """

    def __init__(self, recipe: Recipe, tasks: Sequence[FileTask], lanes: int) -> None:
        self._device = recipe.model.device
        on_cpu = self._device.name.startswith("cpu")
        lanes = 1 if on_cpu and lanes < self._device.threads else lanes
        super().__init__(recipe, lanes + 1)  # One more is being written.
        self._is_single_threaded = on_cpu and lanes > 1
        self._free_lanes, self._is_stopped = threading.Semaphore(lanes), False
        self._has_read = {task.index: threading.Event() for task in tasks}
        self._previous = dict(zip(list(self._has_read)[1:], self._has_read.values(), strict=False))
        self._running: set[int] = set()

    def __enter__(self) -> "Lanes":
        if self._is_single_threaded:
            self.recipe.model.move_to(open_device(self._device.name, 1))
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._is_stopped = True
        if kind is not None:
            _cancel_while(self.recipe.model.device, lambda: bool(self._running))
        if self._is_single_threaded:
            self.recipe.model.move_to(self._device)

    @contextmanager
    def running(self, task: FileTask) -> Iterator[None]:
        """Held through all of a file's steps. A file that is not read still passes its turn on."""
        self._running.add(task.index)
        try:
            yield
        finally:
            with self.turn_to_read(task):
                self._running.discard(task.index)

    @contextmanager
    def turn_to_read(self, task: FileTask) -> Iterator[None]:
        if (previous := self._previous.get(task.index)) is not None:
            previous.wait()
        try:
            yield
        finally:
            self._has_read[task.index].set()

    @contextmanager
    def device(self) -> Iterator[None]:
        with self._free_lanes:
            if self._is_stopped:
                raise FatalError("the job was stopped")
            yield
