"""Running a recipe on many files: whole or in tiles, here or on a cluster, and resumably."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from spcli.errors import located
from spcli.io.sources import MANIFEST_NAME, Sources
from spcli.jobs import whole
from spcli.jobs.facts import Report
from spcli.jobs.folders import locked, remove_dead_scratch, remove_partial_files
from spcli.jobs.ledger import Item, Ledger, Watcher, done_before, hashes
from spcli.jobs.manifest import Manifest
from spcli.jobs.overlap import Overlap
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling import tiled
from spcli.jobs.tiling.large import Tiler
from spcli.jobs.workers import Placement, ThisProcess, Workers, call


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
        with located(recipe.model.config.source):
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
            ledger.each(lambda item: _file(tiler, item), Overlap(recipe, ledger, items).run())
    return [ledger.reports[item.index] for item in items]


@contextmanager
def _keeping(folder: Path, targets: list[Path]) -> Iterator[Manifest]:
    with locked(folder):
        manifest = Manifest(folder)
        remove_partial_files([*targets, folder / MANIFEST_NAME])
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
