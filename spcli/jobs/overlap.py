"""Many small files in this process: while some are computed, others are read and written."""

import collections
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from spcli.backends.devices import open_device
from spcli.data.cloud import PointCloud
from spcli.errors import located
from spcli.jobs import memory, whole
from spcli.jobs.facts import Report
from spcli.jobs.inputs import Input
from spcli.jobs.ledger import Item, Ledger, done_before, hashes
from spcli.jobs.recipe import Recipe

_LARGEST_FILE = 128 << 20  # In memory. Ctrl-C waits for the files that are in hand.
_MEMORY_OF_A_LANE = 512 << 20
_FILES_OF_A_LANE = 4


class Overlap:
    """In a long job on a CPU each thread takes its own file, so that none waits for another."""

    def __init__(self, recipe: Recipe, ledger: Ledger, items: Sequence[Item]) -> None:
        self._recipe, self._each, self._items = recipe, ledger.each, items
        threads = recipe.model.device.threads if recipe.model.device.name.startswith("cpu") else 1
        most = min(len(items) // _FILES_OF_A_LANE, recipe.memory // _MEMORY_OF_A_LANE)
        self._lanes = threads if threads <= most else 1
        self._computing, self._stopped = threading.Semaphore(self._lanes), threading.Event()
        self._loaded: dict[int, PointCloud | Input] = {}

    def run(self) -> list[Item]:
        """Returns the files that are too large for it."""
        large: list[Item] = []
        pending: collections.deque[Future[list[Item]]] = collections.deque()
        in_hand = self._lanes + 2
        with self._one_thread_each(), ThreadPoolExecutor(in_hand) as pool:
            try:
                for item in self._items:  # In order, which a bag's frames need.
                    if self._each(self._read, [item]):
                        pending.append(pool.submit(self._each, self._finish, [item]))
                    if len(pending) == in_hand:
                        large += pending.popleft().result()
                return large + [item for future in pending for item in future.result()]
            finally:
                self._stopped.set()

    @contextmanager
    def _one_thread_each(self) -> Iterator[None]:
        model, device = self._recipe.model, self._recipe.model.device
        if self._lanes > 1:
            model.move_to(open_device(device.name, 1))
        yield
        if self._lanes > 1:
            model.move_to(device)

    def _read(self, item: Item) -> Report | None:
        with located(item.source.name):
            room = self._recipe.memory // (10 * (self._lanes + 2))
            if memory.reading_bytes(item.source) > min(room, _LARGEST_FILE):
                return None
        if not (earlier := done_before(self._recipe, item)):
            self._loaded[item.index] = whole.read(self._recipe, item.source)
        return earlier

    def _finish(self, item: Item) -> Report | None:
        recipe, given = self._recipe, self._loaded.pop(item.index, None)
        with self._computing:
            if given is None or self._stopped.is_set():
                return None
            try:
                sharers = self._lanes + 1  # Results that wait to be written take room too.
                report, write = whole.compute(recipe, item.source, given, item.target, sharers)
            except whole.TooLarge:
                return None
        write()
        return report | hashes(recipe, item)
