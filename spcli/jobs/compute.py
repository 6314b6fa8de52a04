"""The one path from a file to the engine, and on to the output. A whole file is one tile."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from spcli.data.tensor import SparseTensor
from spcli.engine.executor import Outcome
from spcli.errors import located
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Source
from spcli.jobs import loop, memory, whole
from spcli.jobs.loop import FileResult, FileTask
from spcli.jobs.memory import TooLargeError
from spcli.jobs.recipe import Recipe
from spcli.jobs.workers import Workers
from spcli.model import CompiledModel, Network
from spcli.ops.layer import INPUT
from spcli.outputs.tensors import Tensors
from spcli.progress import progress

if TYPE_CHECKING:
    from spcli.jobs.tiling.tiles import StoredTile, TiledFile


def run_file(
    recipe: Recipe,
    task: FileTask,
    workers: Workers | None = None,
    too_large: str | None = None,
) -> FileResult:
    """Read a file, voxelize it, run the network on each tile, and write the output.

    Args:
        recipe: What to do with the file.
        task: The file and its output.
        workers: Where the steps run. By default they run here, and a file that would need several
            tiles raises TooLargeError.
        too_large: Why the file cannot be one tile, where that was tried already.
    """
    workers = workers or Workers(recipe, makes_tiles=False)
    if task.earlier and (done := workers.call(earlier_result, task)):
        return done
    with ExitStack() as scratch:
        file: whole.WholeFile | TiledFile | None = None
        if too_large is None and not recipe.limits.tile:
            try:
                file = whole.read_and_voxelize(recipe, task, workers)
            except TooLargeError as error:
                if not workers.makes_tiles:
                    raise
                too_large = error.message  # Not the error itself, whose traceback holds the cloud.
        if file is None:
            from spcli.jobs.tiling.tiles import tiled_file  # A small file starts faster without.

            file = scratch.enter_context(tiled_file(recipe, task, workers, too_large))
        return file.write(recipe, run_stages(task, file, workers))


def run_stages(
    task: FileTask, file: "whole.WholeFile | TiledFile", workers: Workers
) -> list[list[Any]]:
    """For each stage of the network, what each of its tiles has kept."""
    results: list[list[Any]] = []
    for stage in file.stages:
        tiles = file.tiles(stage, results)
        at_once = 2 if len(tiles) > 1 and all(tile.is_small for tile in tiles) else 1
        results.append([])
        with workers.device(), progress(f"tiles of {task.source.name}", len(tiles)) as advance:
            for result in workers.map(compute_tile, [(task, tile) for tile in tiles], at_once):
                results[-1].append(result)
                advance()
    return results


def compute_tile(recipe: Recipe, task: FileTask, tile: "whole.WholeFile | StoredTile") -> Any:
    """Run the network, and return what the next stage or the output needs of the results."""
    with located(task.source.name):
        program, inputs = tile.load(recipe)
        outcome: Outcome
        measured = recipe.times_layers or (recipe.summarizes and tile.box is None)
        if recipe.output.needs_boxes:
            from spcli.detection.detector import detect

            outcome = detect(recipe.model, inputs[INPUT], measured)
        else:
            outcome = program.run(inputs, tile.stage.results, measured, tile.box)
        return tile.keep(recipe, inputs, outcome)


def voxels_in_pieces(
    model: CompiledModel, reader: CloudReader, source: Source
) -> Iterator[SparseTensor]:
    """An input's voxels: whole, or as tiles without halos where `run` would stream the file."""
    recipe, task = Recipe(model, reader, Tensors(model.config)), FileTask(0, source, None)
    with located(source.name):
        is_large = whole.is_better_streamed(recipe, task, memory.reading_bytes(source))
    if not is_large:
        yield memory.read_whole(source, reader, model).tensor
        return
    from spcli.jobs.tiling.tiles import tiled_file

    bare = CompiledModel(Network(model.config.without_layers()), model.device)
    bare.strict = model.strict
    recipe = Recipe(bare, reader, Tensors(bare.config), runs_network=False)
    with tiled_file(recipe, task, Workers(recipe), None) as file:
        yield from file.inputs()


def earlier_result(recipe: Recipe, task: FileTask) -> FileResult | None:
    """The result of an earlier job, if that still holds and keeps enough points."""
    entry = task.earlier or {}  # A manifest may have been edited, so the types are checked too.
    counts, points = entry.get("point_counts"), entry.get("points")
    if type(entry.get("voxels")) is not int:
        return None
    if counts is not None:
        kept = counts.get("kept") if isinstance(counts, dict) else None
        if not (type(kept) is type(points) is int and recipe.limits.keeps_enough(kept, points)):
            return None
    return loop.earlier_result(task)
