"""The order of a tiled job's tasks: for one large file, or for a mosaic of files."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spcli.data.cloud import PointCloud
from spcli.errors import SpcliError, warn
from spcli.jobs.facts import Report
from spcli.jobs.folders import scratch_folder
from spcli.jobs.ledger import Item, Ledger, done_before, hashes, input_hash
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling import survey, tiled
from spcli.jobs.tiling.joining import finish
from spcli.jobs.tiling.store import Store
from spcli.jobs.workers import Workers, call


@dataclass(frozen=True)
class Tiler:
    recipe: Recipe
    workers: Workers
    ledger: Ledger

    def alone(self, item: Item, reason: SpcliError | None) -> Report:
        """`reason` is why it cannot run in one piece."""
        recipe, workers, source, target = self.recipe, self.workers, item.source, item.target
        try:
            tiled.check_tileable(recipe, target, source)
        except SpcliError as error:
            before = f"{reason.message}, and" if reason else f"{source.name}:"
            raise SpcliError(f"{before} {error.message}", error.hint) from None
        with scratch_folder(target and target.parent) as folder:
            overall = survey.settle(recipe, [call(workers, survey.glance, source, folder)])
            surveyed = call(workers, survey.survey, source, item.index, overall, folder, target)
            store = Store.of(recipe.model.config.grid_for(source.name), surveyed.parts)
            return self._in_tiles(item, store, surveyed, folder)

    def _in_tiles(self, item: Item, store: Store, surveyed: survey.Surveyed, home: Path) -> Report:
        recipe, workers = self.recipe, self.workers
        halo = tiled.halo_of(recipe, item.target)
        recipe.limits.check_kept(item.source, surveyed.counts.kept, surveyed.counts.total)
        with scratch_folder(home) as folder:
            file, tiles = tiled.Large(item.source, item.index, item.target, folder), []
            boxes = call(workers, tiled.plan, file, store, surveyed)
            haloed = ((box, halo.around(box)) for box in boxes)
            tasks = ((file, store.near(around), box, around) for box, around in haloed)
            with self.ledger.watcher.tiles(item.source.name, len(boxes)) as advance:
                for tile in workers.map(tiled.compute, tasks):
                    tiles.append(tile)
                    advance()
            report = call(workers, finish, file, store.shift, surveyed, tiles)
        return report | call(workers, hashes, item)

    def mosaic(self, items: list[Item]) -> None:
        recipe, ledger, count = self.recipe, self.ledger, len(items)
        if items[0].settings is not None:  # Each output depends on its neighbours too.
            items, digests = self._for_all(items, input_hash, lambda item: (item,))
            text = f"mosaic {[item.settings for item in items]} {list(digests.values())}"
            items = [replace(i, settings=hashlib.sha256(text.encode()).hexdigest()) for i in items]
        if not ledger.each(lambda item: call(self.workers, done_before, item), items):
            return
        with scratch_folder(items[0].target and items[0].target.parent) as folder:
            items, glances = self._for_all(items, survey.glance, lambda i: (i.source, folder))
            overall = survey.settle(recipe, list(glances.values()))
            items, found = self._for_all(
                items, survey.survey, lambda i: (i.source, i.index, overall, folder, i.target)
            )
            if len(items) < count:
                warn("files of the mosaic failed, so their neighbours lack a halo on that side")
            _refuse_mixed_frames([surveyed.sample for surveyed in found.values()])
            parts = [part for surveyed in found.values() for part in surveyed.parts]
            store = Store.of(recipe.model.config.grid_for("--mosaic"), parts)
            waiting = [item for item in items if item.index not in ledger.reports]
            ledger.each(
                lambda item: self._in_tiles(item, store, found[item.index], folder), waiting
            )

    def _for_all(
        self,
        items: list[Item],
        task: Callable[..., Any],
        arguments: Callable[[Item], tuple[Any, ...]],
    ) -> tuple[list[Item], dict[int, Any]]:
        """The files for which it worked, and their results in order."""
        found: dict[int, Any] = {}
        self.ledger.each(
            lambda item: found.update({item.index: call(self.workers, task, *arguments(item))}),
            items,
        )
        return [item for item in items if item.index in found], dict(sorted(found.items()))


def _refuse_mixed_frames(samples: Sequence[PointCloud]) -> None:
    stated = {s.units.crs: s.source for s in samples if s.units and s.units.crs}
    if len(stated) > 1:
        (crs, source), (other_crs, other) = list(stated.items())[:2]
        raise SpcliError(
            f"--mosaic needs one CRS, but {source} is in {crs} and {other} in {other_crs}",
            "Reproject them, or run them apart.",
        )
