"""Writing clouds in another format: each to a file of its own, or all merged into one."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypedDict

from spcli.data.cloud import LasLayout, PointCloud
from spcli.errors import SpcliError, option
from spcli.inputs.adjust import selected_parts
from spcli.inputs.poses import PosedSource
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Sources
from spcli.inputs.sweeps import TIME, placed, with_time
from spcli.io.clouds.formats import SUFFIXES
from spcli.io.clouds.parts import Parts
from spcli.io.clouds.writers import format_to_write, write_cloud_parts
from spcli.io.pipes import is_pipe
from spcli.io.poses import SECOND
from spcli.jobs.loop import FileReport, FileTask, run_files
from spcli.jobs.manifest import JobOutputs
from spcli.jobs.targets import Targets, plan_targets


class Written(FileReport, total=False):
    points: int
    losses: list[str]  # How the output differs from the input. Empty if it reads back the same.


class Merged(TypedDict):
    clouds: int
    points: int
    output: str
    losses: list[str]


def conversion_targets(
    reader: CloudReader, inputs: Sequence[str], target: Path, file_format: str | None
) -> Targets:
    """With a `file_format`, a target that is not named like a cloud is a folder."""
    is_file = is_pipe(target) or (target.suffix.lower() in SUFFIXES and not target.is_dir())
    if file_format and not is_file:
        sources = replace(
            reader.sources(inputs, JobOutputs(target, inputs).includes), is_batch=True
        )
    elif len(inputs) > 1 or target.is_dir() or not (is_file or target.suffix):
        raise SpcliError(
            f"{target} is not the name of one output for one input",
            f"To fill a folder, give the format of its files, such as {option('format', 'laz')}.",
        )
    else:
        sources = Sources([reader.only_source(inputs[0])], is_batch=False)
    return plan_targets(sources, target, file_format, SUFFIXES, "TARGET")


def convert_files(
    reader: CloudReader,
    targets: Targets,
    layout: LasLayout,
    on_file: Callable[[Written], None],
    force: bool,
) -> list[Written]:
    def work(task: FileTask) -> Written:
        assert task.target is not None
        return _write(task.target, reader.parts(task.source, uses_colors=False), layout)

    def settings() -> object:
        return {"convert": asdict(layout), "reader": asdict(reader)}

    return run_files(targets, work, on_file, settings, force)


def merge_target(posed: Sequence[PosedSource], target: Path, file_format: str | None) -> Targets:
    if not is_pipe(target):
        format_to_write(target)
    return plan_targets(Sources([posed[0].source], is_batch=False), target, file_format, SUFFIXES)


def merge_files(
    reader: CloudReader, posed: Sequence[PosedSource], targets: Targets, layout: LasLayout
) -> Merged:
    """Write the sources as one cloud, in the world frame of their poses."""
    assert targets.file is not None
    parts, losses = _placed_parts(reader, posed), []
    if reader.recenter or reader.remove_outliers or reader.normals or targets.suffix == ".npz":
        joined = Parts(list(_within_memory(parts)))
        parts, losses = iter([joined.whole()]), joined.losses
    written = _write(targets.file, map(reader.adjust, parts), layout, is_joined=True)
    return {
        "clouds": sum(1 + len(each.source.earlier or ()) for each in posed),
        "points": written["points"],
        "output": targets.name_of(targets.file),
        "losses": list(dict.fromkeys(losses + written["losses"])),
    }


def _placed_parts(reader: CloudReader, posed: Sequence[PosedSource]) -> Iterator[PointCloud]:
    """A cloud with a stamp and no `time` gets one: the seconds before the newest stamp."""
    newest = max((each.stamp for each in posed if each.stamp is not None), default=0)
    for each in posed:
        for part in reader.read_in_parts(each.source):
            cloud = placed(part, each.pose)
            if each.stamp is not None and cloud.field_name(TIME) is None:
                cloud = with_time(cloud, (newest - each.stamp) / SECOND)
            yield cloud


def _within_memory(parts: Iterable[PointCloud]) -> Iterator[PointCloud]:
    from spcli.jobs import memory  # It loads the engine.

    points, needed, room = 0, 0, memory.working_memory(None)
    for part in parts:
        points, needed = points + len(part), needed + memory.cloud_bytes(part, is_written=True)
        memory.require(f"merging the first {points:,} points in one piece", needed, room)
        yield part


def _write(
    target: Path, parts: Iterable[PointCloud], layout: LasLayout, is_joined: bool = False
) -> Written:
    """Write the points that cropping and removing outliers have left, and verify them."""
    counts = Counter[str]()

    def counted(clouds: Iterable[PointCloud], key: str) -> Iterator[PointCloud]:
        for part in clouds:
            counts[key] += len(part)
            part.details.las_layout = layout
            yield part

    selected = counted(selected_parts(counted(parts, "read")), "written")
    losses = write_cloud_parts(target, selected, verify=True, is_joined=is_joined)
    if counts["read"] and not counts["written"]:
        losses.insert(0, f"all {counts['read']:,} points are left out")
    return {"points": counts["written"], "losses": losses}
