"""A file that is held in memory, as one tile."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from spcli.data.cloud import PointCloud
from spcli.data.tensor import SparseTensor
from spcli.engine.executor import Outcome, Program
from spcli.engine.halo import Stage
from spcli.engine.memory import network_bytes
from spcli.errors import SpcliError, located
from spcli.inputs.intake import check_features
from spcli.inputs.reader import Input, holds_points, read_input, voxelized
from spcli.io.files import resolved
from spcli.jobs import facts, memory
from spcli.jobs.hashes import InputSnapshot
from spcli.jobs.loop import FileResult, FileTask, write_output
from spcli.jobs.recipe import Recipe
from spcli.jobs.workers import Workers
from spcli.ops.layer import INPUT
from spcli.outputs.kind import RunResult, SequenceOutput

# A file that takes more memory than this to read is streamed into tiles, where that is possible.
_LARGEST_HELD_FILE = 400 << 20
_LARGE_CLOUD = 128 << 20  # In memory.


@dataclass(frozen=True)
class WholeFile:
    """A voxelized file that is also its own only tile, with one stage and no halo."""

    task: FileTask
    snapshot: InputSnapshot
    input: Input
    tensor: SparseTensor  # The input's, on the config's grid.
    program: Program
    layers: Mapping[str, str]  # The layer behind each tensor that the output needs.
    room: int  # For the network, in bytes.
    frees_network: bool  # Whether writing needs the memory that the network has used.

    box, is_small = None, False

    @property
    def stage(self) -> Stage:
        return Stage((INPUT,), tuple(self.layers.values()))

    @property
    def stages(self) -> list[Stage]:
        return [self.stage]

    def tiles(self, stage: Stage, results: Sequence[object]) -> list["WholeFile"]:
        return [self]

    def load(self, recipe: Recipe) -> tuple[Program, Mapping[str, SparseTensor]]:
        recipe.model.device.limit_memory(self.room)
        return self.program, {INPUT: self.tensor}

    def keep(self, recipe: Recipe, inputs: object, outcome: Outcome) -> Outcome:
        if self.frees_network:
            recipe.model.device.limit_memory(0)
        if recipe.output.needs_boxes:
            return outcome
        return replace(outcome, tensors={n: outcome.tensors[la] for n, la in self.layers.items()})

    def write(self, recipe: Recipe, results: Sequence[Sequence[Outcome]]) -> FileResult:
        ((outcome,),), task, read, output = results, self.task, self.input, recipe.output
        points = 0 if read.point_voxel is None else len(read.point_voxel)
        (tally,) = recipe.class_tallies(read.voxels, outcome.tensors, [points])
        result = RunResult(
            task.source,
            outcome,
            read.point_voxel,
            read.original,
            read.cloud,
            read.voxels,
            meta=lambda: recipe.meta(read, self.snapshot.own_digest(), self.program),
            tally=tally,
        )
        report = facts.input_report(read, recipe.model.config.grid)
        report |= recipe.run_report(list(self.layers), facts.layer_reports(outcome.steps))
        if output.needs_boxes:
            report |= facts.box_report(result, recipe.summarizes)
        if (target := task.target) is None:
            return FileResult(report | facts.result_report(result.tally))
        if isinstance(output, SequenceOutput) and not task.is_recorded:
            part = output.encode(target, result)
            return FileResult(report | facts.result_report(result.tally), sequence_part=part)
        return write_output(
            task,
            lambda: report | facts.result_report(result.tally, output.write(target, result)),
            self.snapshot.digest,
        )


def read_and_voxelize(recipe: Recipe, task: FileTask, workers: Workers) -> WholeFile:
    """Raises TooLargeError if the file does not fit in memory, or is better cut into tiles."""
    source, model, sharing = task.source, recipe.model, workers.files_in_memory
    with workers.turn_to_read(task):
        with located(source.name):
            size = memory.reading_bytes(source)
            memory.require("reading it", size, workers.reading_room)
            if is_better_streamed(recipe, task, size):
                raise memory.TooLargeError("it is large")
        snapshot = InputSnapshot(source)
        contents: PointCloud | Input
        if not recipe.runs_network or holds_points(source):
            contents = recipe.reader.read_as_it_is(source)
        else:
            contents = read_input(source, recipe.reader, model.voxelize)
    if task.is_recorded or (task.target is not None and not recipe.output.needs_points):
        snapshot.digest()  # Now, so that replacing the file from here on does no harm.
    with workers.device():
        read, held = _network_input(recipe, task, contents, sharing)
        layers = recipe.layers(has_points=read.point_voxel is not None)
        with located(source.name):
            tensor, program = model.prepare(read.tensor)
            room = recipe.memory // sharing - held
            needed = held + network_bytes(program, INPUT, tensor, set(layers.values()), room)
            memory.require("running it", sharing * needed, recipe.memory)
    frees = bool(recipe.limits.max_memory) or (sharing == 1 and held > _LARGE_CLOUD)
    return WholeFile(task, snapshot, read, tensor, program, layers, sharing * room, frees)


def is_better_streamed(recipe: Recipe, task: FileTask, size: int) -> bool:
    """Whether a file is large and can be tiled, with room on the disk. Reading it takes `size`."""
    source = task.source
    if size <= _LARGEST_HELD_FILE or source.path is None:
        return False
    if recipe.why_not_tileable(source) or not recipe.reader.splits(source):
        return False
    # Text has few points for the memory that parsing takes, and streaming parses it twice.
    if not memory.is_las(source) and 3 * source.path.stat().st_size < _LARGEST_HELD_FILE:
        return False
    home = resolved(task.target).parents if task.target else [Path(tempfile.gettempdir())]
    return shutil.disk_usage(next(folder for folder in home if folder.is_dir())).free > 2 * size


def _network_input(
    recipe: Recipe, task: FileTask, contents: PointCloud | Input, sharing: int
) -> tuple[Input, int]:
    """The input, and the bytes that its cloud holds while the network runs."""
    source, needs_points = task.source, recipe.output.needs_points
    if isinstance(contents, Input):
        if needs_points:
            raise SpcliError(
                f"{source.name}: it is a tensor, with no points to write to {task.target}"
            )
        if (grid := recipe.model.config.grid) and source.path is not None:
            check_features(source.name, grid, contents.tensor.features, recipe.model.strict)
        return contents, 0
    held = memory.cloud_bytes(contents, is_written=needs_points)
    with located(source.name):
        memory.require("voxelizing it", sharing * held, recipe.memory)
    read = voxelized(source, contents, recipe.reader, recipe.model.voxelize)
    assert read.voxels is not None
    recipe.limits.check_kept(source, read.voxels.counts)
    return read, held
