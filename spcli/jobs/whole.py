"""A file in one piece: reading, computing and writing, as steps that can overlap with others'."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from spcli.data.cloud import PointCloud
from spcli.errors import SpcliError, located
from spcli.graph.memory import network_bytes
from spcli.io.clouds.writers import write_cloud
from spcli.io.sources import Source
from spcli.io.tensors.results import Results, write_results
from spcli.jobs import memory
from spcli.jobs.facts import Report, input_report, layer_reports
from spcli.jobs.inputs import Input, holds_points, read_input, voxelized
from spcli.jobs.recipe import Recipe, is_cloud
from spcli.outputs.labels import first_in_voxel


class TooLarge(SpcliError):
    """It does not fit in memory in one piece."""

    @classmethod
    def unless(cls, recipe: Recipe, what: str, needed: int) -> None:
        if needed > recipe.memory:
            sizes = memory.amount(needed), memory.amount(recipe.memory)
            raise cls(f"{what} needs about {sizes[0]} of memory, and there is room for {sizes[1]}")


def read(recipe: Recipe, source: Source) -> PointCloud | Input:
    with located(source.name):
        TooLarge.unless(recipe, "reading it", memory.reading_bytes(source))
    if recipe.labelling is None or holds_points(source):
        return recipe.reader.read_as_it_is(source)
    return read_input(source, recipe.reader, recipe.model.voxelize)


def compute(
    recipe: Recipe, source: Source, given: PointCloud | Input, target: Path | None, sharers: int = 1
) -> tuple[Report, Callable[[], object]]:
    """The report, and what writes the output. `sharers` such files must fit in memory at once."""
    model, held = recipe.model, 0
    if isinstance(given, PointCloud):
        held = cloud_bytes(given, target)
        with located(source.name):
            TooLarge.unless(recipe, "voxelizing it", sharers * held)
        given = voxelized(source, given, recipe.reader, model.voxelize)
        assert given.voxels is not None
        recipe.limits.check_kept(source, given.voxels.counts.kept, given.voxels.counts.total)
    names = recipe.tensors(target, given.point_voxel is not None)
    with located(source.name):
        if is_cloud(target) and given.original is None:
            raise SpcliError(f"it is a tensor, with no points to write to {target}")
        tensor, program = model.prepare(given.tensor)
        layers = {model.config.results[name] for name in model.config.select(names)}
        room = recipe.memory // sharers - held
        needed = held + network_bytes(program, tensor, layers, room)
        TooLarge.unless(recipe, "running it", sharers * needed)
        model.device.limit_memory(sharers * room)
        outcome = model.run(tensor, names, measured=True)
    tensors = {name: outcome.tensors[name] for name in names}
    report = input_report(given, model.config.grid)
    if recipe.labelling is not None:
        report |= {"layers": layer_reports(outcome.steps)} if recipe.reports_layers else {}
        report["tensors"] = names
        report["seconds"] = sum(step.seconds for step in outcome.steps)
    if recipe.limits.max_memory:
        model.device.limit_memory(0)
    if target is None:
        return report, lambda: None
    if not is_cloud(target):
        results = Results(tensors, given.point_voxel, {})
        return report, lambda: write_results(
            target, replace(results, meta=recipe.meta(given, program))
        )

    def write() -> None:
        original, voxels, labelling = given.original, given.voxels, recipe.labelling
        assert original is not None and voxels is not None
        with located(source.name):
            if labelling is None:
                cloud = original.take(first_in_voxel(voxels))
            else:
                cloud = labelling.attach(
                    original, labelling.values(voxels, tensors, target), target
                )
        write_cloud(target, cloud)

    return report, write


def cloud_bytes(cloud: PointCloud, target: Path | None) -> int:
    """Its fields, their copies as it is written, and the work on each point."""
    stored = sum(values.nbytes for values in cloud.fields.values())
    return stored * (4 if is_cloud(target) else 2) + len(cloud) * memory.WORKING_BYTES
