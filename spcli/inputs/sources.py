"""From the INPUT arguments to a list of sources."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from spcli.errors import SpcliError, listing, located, warn
from spcli.io.clouds.formats import (
    BAG,
    EXTENSIONS,
    INCIDENTAL_EXTENSIONS,
    detect_format,
    files_read,
    is_cloud_folder,
)
from spcli.io.clouds.readers import SAMPLE_PREFIX, locate
from spcli.io.files import note_inputs, resolved
from spcli.io.kitti import camera_files
from spcli.io.pipes import is_pipe, standard_input
from spcli.io.tensors import libspconv, random_tensor
from spcli.io.tensors.dumps import split_pair

MANIFEST_NAME = "manifest.jsonl"  # A job's record, which is never one of its inputs.
_SIDECARS = (".label", ".prj")  # They are read with the cloud that they lie beside.
# What data sets and deliveries hold beside their clouds, and what is plainly no cloud itself.
_COMPANIONS = re.compile(
    r"(readme|licen[cs]e|notice|calib|pose|time).*\.txt|readme|licen[cs]e|.*\.(label|prj|lax|lasx"
    r"|md|pdf|html?|xml|json|geojson|ya?ml|log|md5|sha256|png|jpe?g|tiff?|shp|shx|dbf|cpg|gpkg)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class EarlierSweep:
    """A sweep that is joined to a later one."""

    source: "Source"
    matrix: tuple[float, ...]  # 4x4, row by row: from its own frame to the later sweep's.
    lag: float | None  # In seconds, or None where the sweeps have no times.
    is_registered: bool = False  # Its points are in the world frame, not around the vehicle.


@dataclass(frozen=True)
class Source:
    """One input of a job: a file, a frame of a bag, a pair of arrays or a random tensor."""

    name: str  # For messages: the argument, or a file's path.
    path: Path | None
    stem: str  # The output's name without a suffix, with the subfolders to mirror.
    partner: Path | None = None  # The second file of a tensor that is stored as two arrays.
    frame: int | None = None  # A bag's frame, counted from 0.
    as_given: str | None = None  # The original `name`, after `anchored`.
    earlier: tuple[EarlierSweep, ...] | None = None  # The sweeps that are joined to it.
    stamp: int | None = None  # In nanoseconds, where a file of poses or of times gives one.
    own_output: Path | None = None  # A sidecar that the job itself writes, such as its `.label`.
    pose_error: SpcliError | None = None  # Why its earlier sweeps cannot be joined to it.

    def anchored(self) -> "Source":
        """The same source, for a process that has another working folder."""
        if self.path is None or self.name.startswith(SAMPLE_PREFIX):
            return self
        path, partner = self.path.absolute(), self.partner and self.partner.absolute()
        name = f"{path}:{partner}" if partner else str(path)
        earlier = self.earlier and tuple(
            replace(sweep, source=sweep.source.anchored()) for sweep in self.earlier
        )
        return replace(
            self, name=name, path=path, partner=partner, as_given=self.name, earlier=earlier
        )

    def require_pose(self) -> None:
        if error := self.pose_error:
            frame = "" if self.frame is None else f"#{self.frame}"
            raise SpcliError(f"{self.name}{frame}: {error.message}", error.hint)

    @cached_property
    def files(self) -> list[Path]:
        """Every file that reading the source may open, with its sidecars and earlier sweeps."""
        with located(self.name):
            paths = filter(None, (self.path, self.partner))
            files = [file for path in paths for file in (*files_read(path), *camera_files(path))]
        if self.own_output is not None:
            files = [path for path in files if resolved(path) != self.own_output]
        return files + [path for sweep in self.earlier or () for path in sweep.source.files]


@dataclass(frozen=True)
class Sources:
    """The inputs that a command's arguments name."""

    items: list[Source]
    is_batch: bool  # Then -o names a folder, and one bad file does not stop the rest.


def find_sources(
    arguments: Sequence[str],
    topic: str | None,
    frame: int | None,
    is_job_output: Callable[[Path], bool] = lambda path: False,
) -> Sources:
    """One source for each file, or frame of a bag, that the arguments name.

    The outputs of an earlier run of the job are left out, unless there is nothing else.
    """
    # A shell's glob names the job's earlier outputs too, and they must not be opened as inputs.
    others = [each for each in arguments if not is_job_output(Path(each))] or arguments
    paired, items = list(_with_pairs_joined(others)), list[Source]()
    is_batch = len(others) < len(arguments) or len(paired) > 1
    for argument in paired:
        with located(argument):
            path = Path(argument)
            if argument.startswith(random_tensor.PREFIX):
                items.append(Source(argument, None, "random"))
            elif is_pipe(argument):
                items.append(Source(argument, standard_input(), "stdin"))
            elif pair := split_pair(argument):
                items.append(Source(argument, pair[0], pair[0].stem, pair[1]))
            elif path.is_dir() and not is_cloud_folder(path):
                items += _in_folder(path, is_job_output)
                is_batch = True
            elif not path.exists() and any(mark in argument for mark in "*?["):
                items += _matching(argument)
                is_batch = True
            else:
                file = locate(argument) if argument.startswith(SAMPLE_PREFIX) else path
                items.append(Source(argument, file, file.stem))
    if is_batch:
        items = [item for item in items if not (item.path and is_job_output(item.path))] or items
    if not items:
        raise SpcliError(f"{listing(paired)}: there are only this job's own outputs")
    for item in items:
        with suppress(SpcliError):  # Reading it will say what is wrong.
            note_inputs(item.files)
    if frame is not None:
        return Sources([replace(item, frame=frame) for item in items], is_batch)
    items = [each for item in items for each in _frames(item, topic, is_batch)]
    return Sources(items, is_batch or items[0].frame is not None)


def _frames(source: Source, topic: str | None, is_batch: bool) -> list[Source]:
    """A source for each frame of a bag. In a batch, a damaged bag fails only when it is read."""
    try:
        if source.path is None or detect_format(source.path, stated_raw=True) is not BAG:
            return [source]
    except (SpcliError, OSError):
        return [source]  # Reading it will say what is wrong.
    from spcli.io.ros.bags import count_frames

    try:
        with located(source.name):
            if (count := count_frames(source.path, topic)) == 0:
                raise SpcliError("the topic has no messages")
    except SpcliError:
        if is_batch:
            return [source]
        raise
    return [replace(source, stem=f"{source.stem}_{n:06d}", frame=n) for n in range(count)]


def _with_pairs_joined(arguments: Sequence[str]) -> Iterator[str]:
    def is_half(argument: str) -> bool:
        return libspconv.is_tensor_file(Path(argument)) and not split_pair(argument)

    remaining = iter(arguments)
    for argument in remaining:
        if is_half(argument) and not is_half(partner := next(remaining, "")):
            raise SpcliError(
                f"{argument} is half of a tensor", "Give its features and its indices together."
            )
        yield f"{argument}:{partner}" if is_half(argument) else argument


def walk(folder: Path) -> Iterator[Path]:
    """The files below a folder that are not hidden. A bag's or a scene's folder counts as a file.

    Links to folders are followed, unless they lead to a folder that is walked already.
    """
    roots = {resolved(folder)}

    def is_new(path: Path) -> bool:
        final = resolved(path)
        if not path.is_symlink():
            return final not in roots
        if {final, *final.parents} & roots or final in resolved(folder).parents:
            return False
        roots.add(final)
        return True

    def refuse(error: OSError) -> None:
        raise SpcliError(f"cannot list {error.filename}: {error.strerror}")

    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [n for n in sorted(folders) if n[0] != "." and is_new(Path(root, n))]
        clouds = {name for name in folders if is_cloud_folder(Path(root, name))}
        folders[:] = [name for name in folders if name not in clouds]
        yield from (Path(root, name) for name in (*files, *clouds) if name[0] != ".")


def _in_folder(folder: Path, is_job_output: Callable[[Path], bool]) -> list[Source]:
    found = sorted(path for path in walk(folder) if path.name != MANIFEST_NAME)
    files = [path for path in found if not is_job_output(path)] or found
    readable = [path for path in files if path.suffix.lower() in EXTENSIONS or path.is_dir()]
    if not readable and found and all(map(is_job_output, found)):
        return []
    if not readable:
        raise SpcliError(
            "the folder holds no clouds or tensors", f"spcli reads {listing(EXTENSIONS)}."
        )
    readable = without_incidental(folder, readable, files)
    return [Source(str(p), p, str(p.relative_to(folder).with_suffix(""))) for p in readable]


def without_incidental(where: object, readable: list[Path], found: list[Path]) -> list[Path]:
    """Beside other scans, a `.txt` or `.pth` is no input. Warns of what else of `found` is none."""
    kept = [p for p in readable if p.suffix.lower() not in INCIDENTAL_EXTENSIONS] or readable
    if others := [p.name for p in sorted({*found} - {*kept}) if not _COMPANIONS.fullmatch(p.name)]:
        warn(f"{where}: left out {len(others):,} files of other kinds: {listing(others, 3)}")
    return kept


def _matching(pattern: str) -> list[Source]:
    paths = {name: Path(name) for name in sorted(glob.glob(pattern, recursive=True))}  # noqa: PTH207
    folders = set(filter(is_cloud_folder, paths.values()))
    found = [
        Source(name, path, path.stem)
        for name, path in paths.items()
        if path in folders
        or (path.is_file() and path.name != MANIFEST_NAME and path.parent not in folders)
    ]
    if not found:
        raise SpcliError("no file matches")
    return [item for item in found if Path(item.name).suffix.lower() not in _SIDECARS] or found
