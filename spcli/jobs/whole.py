"""A file in one piece: read it, run the network, and write the output."""

from dataclasses import dataclass
from typing import Any

from spcli.data.cloud import PointCloud
from spcli.engine.memory import network_bytes
from spcli.errors import SpcliError, located
from spcli.inputs.reader import Input, holds_points, read_input, voxelized
from spcli.inputs.sources import Source
from spcli.jobs import loop, memory
from spcli.jobs.facts import Report, input_report, layer_reports
from spcli.jobs.hashes import InputSnapshot
from spcli.jobs.loop import FileResult, FileTask, write_output
from spcli.jobs.manifest import Entry
from spcli.jobs.recipe import Recipe
from spcli.outputs.kind import RunResult, SequenceOutput

_LARGE_CLOUD = 128 << 20  # In memory.


@dataclass(frozen=True)
class LoadedFile:
    contents: PointCloud | Input  # A cloud is voxelized later, and a tensor is ready.
    snapshot: InputSnapshot

    def hash_input(self, recipe: Recipe, task: FileTask) -> None:
        """Call it soon after reading, so that replacing the file from then on does no harm."""
        if task.is_recorded or (task.target is not None and not recipe.output.needs_points):
            self.snapshot.digest()


@dataclass(frozen=True)
class ComputedFile:
    result: RunResult
    report: Report
    snapshot: InputSnapshot


def run_file(recipe: Recipe, task: FileTask) -> FileResult:
    """Raises TooLargeError if the file does not fit in memory."""
    loaded = load(recipe, task.source)
    loaded.hash_input(recipe, task)
    return write(recipe, task, compute(recipe, task, loaded))


def load(recipe: Recipe, source: Source) -> LoadedFile:
    with located(source.name):
        memory.require("reading it", memory.reading_bytes(source), recipe.memory)
    snapshot = InputSnapshot(source)
    if not recipe.runs_network or holds_points(source):
        return LoadedFile(recipe.reader.read_as_it_is(source), snapshot)
    return LoadedFile(read_input(source, recipe.reader, recipe.model.voxelize), snapshot)


def compute(recipe: Recipe, task: FileTask, loaded: LoadedFile, at_once: int = 1) -> ComputedFile:
    """`at_once` such files must fit in memory together."""
    model, output, source, snapshot = recipe.model, recipe.output, task.source, loaded.snapshot
    given, held = _network_input(recipe, task, loaded.contents, at_once)
    names = output.tensors(has_points=given.point_voxel is not None)
    with located(source.name):
        tensor, program = model.prepare(given.tensor)
        layers = {model.config.results[name] for name in model.config.select(names)}
        room = recipe.memory // at_once - held
        needed = held + network_bytes(program, tensor, layers, room)
        memory.require("running it", at_once * needed, recipe.memory)
        model.device.limit_memory(at_once * room)
        # Timing each layer makes a GPU wait after it, so that is done only where it is shown.
        outcome = output.run(model, tensor, names, measured=recipe.reports_layers)
    if recipe.limits.max_memory or (at_once == 1 and held > _LARGE_CLOUD):
        model.device.limit_memory(0)  # Writing can then use what the network has freed.
    result = RunResult(
        source,
        outcome,
        given.point_voxel,
        given.original,
        given.cloud,
        given.voxels,
        meta=lambda: recipe.meta(given, snapshot.own_digest(), program),
    )
    report = input_report(given, model.config.grid)
    report["status"] = "ok" if report["voxels"] else "empty"
    if recipe.runs_network:
        if recipe.reports_layers:
            report["layers"] = layer_reports(outcome.steps)
            report["seconds"] = sum(step.seconds for step in outcome.steps)
        report["tensors"] = names
    return ComputedFile(result, report | output.report(result), snapshot)


def _network_input(
    recipe: Recipe, task: FileTask, contents: PointCloud | Input, at_once: int
) -> tuple[Input, int]:
    """The input, and the bytes that its cloud holds while the network runs."""
    source, needs_points = task.source, recipe.output.needs_points
    if isinstance(contents, Input):
        if needs_points:
            raise SpcliError(
                f"{source.name}: it is a tensor, with no points to write to {task.target}"
            )
        return contents, 0
    held = memory.cloud_bytes(contents, is_written=needs_points)
    with located(source.name):
        memory.require("voxelizing it", at_once * held, recipe.memory)
    given = voxelized(source, contents, recipe.reader, recipe.model.voxelize)
    assert given.voxels is not None
    recipe.limits.check_kept(source, given.voxels.counts.kept, given.voxels.counts.total)
    return given, held


def write(recipe: Recipe, task: FileTask, computed: ComputedFile) -> FileResult:
    output, target, result = recipe.output, task.target, computed.result
    report: Any = computed.report
    if target is None:
        return FileResult(report)
    if isinstance(output, SequenceOutput) and not task.is_recorded:
        return FileResult(report, sequence_part=output.encode(target, result))

    def write_file() -> Any:
        output.write(target, result)
        return report

    return write_output(task, write_file, computed.snapshot.digest)


def earlier_result(recipe: Recipe, task: FileTask) -> FileResult | None:
    is_enough = _keeps_enough(task.earlier or {}, recipe.limits.min_kept)
    return loop.earlier_result(task) if is_enough else None


def _keeps_enough(entry: Entry, min_kept: float) -> bool:
    """A manifest may have been edited, so the types are checked too."""
    counts, points = entry.get("point_counts"), entry.get("points")
    if type(entry.get("voxels")) is not int:
        return False
    if counts is None:
        return True
    kept = counts.get("kept") if isinstance(counts, dict) else None
    return type(kept) is int and type(points) is int and kept >= min_kept * max(points, 1)
