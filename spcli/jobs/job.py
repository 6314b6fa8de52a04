"""Running a recipe on many files: whole or in tiles, here or on a cluster, and resumably."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from spcli.cloud import PointCloud
from spcli.errors import located
from spcli.jobs import memory, tiled, whole
from spcli.jobs.facts import Report
from spcli.jobs.folders import locked, remove_dead_scratch, remove_partial_files
from spcli.jobs.inputs import Input
from spcli.jobs.large import Tiler
from spcli.jobs.ledger import Item, Ledger, Watcher, done_before, hashes
from spcli.jobs.manifest import NAME, Manifest
from spcli.jobs.recipe import Recipe
from spcli.jobs.sources import Sources
from spcli.jobs.workers import Placement, ThisProcess, Workers, call

# The share of the memory that a file may take while it waits its turn.
_OVERLAPPED_SHARE = 1 / 40


def run_job(
    recipe: Recipe,
    sources: Sources,
    targets: Sequence[Path | None],
    placement: Placement,
    watcher: Watcher,
) -> list[Report]:
    items = [Item(i, *pair) for i, pair in enumerate(zip(sources.items, targets, strict=True))]
    limits = recipe.limits
    if limits.tile or limits.mosaic:
        with located(recipe.model._config.source):
            tiled.check_tileable(recipe, targets[0])
    with ExitStack() as stack:
        workers: Workers
        if placement.cluster is None:
            workers = ThisProcess(recipe)
        else:
            from spcli.jobs.cluster import connect

            workers = stack.enter_context(connect(recipe, placement))
        manifest = None
        if placement.folder is not None:
            outputs = list(filter(None, targets))
            manifest = stack.enter_context(_keeping(placement.folder, outputs))
            settings = recipe.settings_hash(placement.device)
            earlier = {} if placement.force else manifest.entries
            items = [
                replace(item, settings=settings, earlier=earlier.get(manifest.name_of(target)))
                for item, target in zip(items, outputs, strict=True)
            ]
        ledger = Ledger(items, sources.is_batch, manifest, watcher, workers.slots)
        tiler = Tiler(recipe, workers, ledger)
        items = [item.anchored() for item in items] if placement.cluster else items
        if limits.mosaic:
            tiler.mosaic(items)
        elif placement.cluster or limits.tile or limits.max_memory or len(items) == 1:
            ledger.each(lambda item: _file(tiler, item), items)
        else:
            _Overlapped(tiler).run(items)
    return [ledger.reports[item.index] for item in items]


@contextmanager
def _keeping(folder: Path, targets: list[Path]) -> Iterator[Manifest]:
    with locked(folder):
        manifest = Manifest(folder)
        remove_partial_files([*targets, folder / NAME])
        for home in {target.parent for target in targets}:
            remove_dead_scratch(home)
        yield manifest
        remove_partial_files(targets)  # Of a cluster's workers that died.
        manifest.compact()


def _in_one_piece(recipe: Recipe, item: Item) -> Report | whole.TooLarge | None:
    """A task. Anything but a report asks for tiles."""
    if (earlier := done_before(recipe, item)) or recipe.limits.tile:
        return earlier
    try:
        given = whole.read(recipe, item.source)
        report, write = whole.compute(recipe, item.source, given, item.target)
    except whole.TooLarge as error:
        return whole.TooLarge(error.message)  # Without the traceback, which holds the cloud.
    write()
    return report | hashes(recipe, item)


def _file(tiler: Tiler, item: Item) -> Report:
    outcome = call(tiler.workers, _in_one_piece, item)
    return outcome if isinstance(outcome, dict) else tiler.alone(item, outcome)


class _Overlapped:
    """While one file is computed, the next is read and the one before is written."""

    def __init__(self, tiler: Tiler) -> None:
        self._tiler, self._recipe, self._each = tiler, tiler.recipe, tiler.ledger.each
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._loaded: dict[int, PointCloud | Input] = {}
        self._written: Future[Any] = Future()
        self._written.set_result(None)

    def run(self, items: list[Item]) -> None:
        with self._reader, self._writer:
            ahead = self._reader.submit(self._each, self._read, items[:1])
            for following in range(1, len(items) + 1):
                current, rest = ahead.result(), items[following : following + 1]
                ahead = self._reader.submit(self._each, self._read, rest)
                self._each(self._compute, current)
            self._written.result()

    def _read(self, item: Item) -> Report | None:
        with located(item.source.name):
            if memory.reading_bytes(item.source) > _OVERLAPPED_SHARE * self._recipe.memory:
                return None
        if not (earlier := done_before(self._recipe, item)):
            self._loaded[item.index] = whole.read(self._recipe, item.source)
        return earlier

    def _compute(self, item: Item) -> Report | None:
        recipe = self._recipe
        if item.index in self._loaded:
            with suppress(whole.TooLarge):
                given = self._loaded.pop(item.index)
                report, write = whole.compute(recipe, item.source, given, item.target)

                def finish(item: Item) -> Report:
                    write()
                    return report | hashes(recipe, item)

                self._written.result()
                self._written = self._writer.submit(self._each, finish, [item])
                return None
        self._written.result()
        recipe.model._device.limit_memory(0)
        return _file(self._tiler, item)
