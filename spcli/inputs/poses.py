"""Pairing sweeps with their poses and times, and each sweep with the earlier ones to join."""

import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from spcli.data import affine
from spcli.data.tensor import Array
from spcli.errors import SpcliError, located, option
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import EarlierSweep, Source, Sources
from spcli.inputs.sweeps import MAX_SWEEPS, TIME, reads_time
from spcli.io.files import resolved
from spcli.io.kitti import lidar_to_camera
from spcli.io.poses import (
    MAX_FRAME,
    SECOND,
    MissingPoseError,
    PoseFile,
    Trajectory,
    parse_stamp,
    read_poses,
    read_sensor_pose,
    read_times,
    rigid_pose,
    unit_of_epoch,
)

if TYPE_CHECKING:
    from spcli.config.config import Config

_LONGEST_PERIOD = 3600
_MAX_POSE_GAP = 1.5  # In seconds. Poses at 1 Hz pass, with their jitter.
_SAME_STAMP = SECOND // 200  # Files round their times.
_NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
_SECONDS = re.compile(r"\d{1,9}\.\d{3,}")
_SPLIT_STAMP = re.compile(r"(?<!\d)(\d{10})[_-](\d{9})(?!\d)")  # Seconds and nanoseconds.
_TIME_FILES, _CALIBRATION_FILE = ("times.txt", "timestamps.txt"), "calib.txt"

_Row = TypeVar("_Row")
_PoseOf = Callable[[], Array]  # It may raise MissingPoseError.


@dataclass(frozen=True)
class SweepSettings:
    """The command line's options for sweeps, under the same names. Times are in seconds."""

    sweeps: int | None = None
    poses: str | None = None
    sensor_pose: str | None = None
    world_frame: str | None = None
    times: Path | None = None
    sweep_period: float | None = None
    max_pose_gap: float | None = None
    vehicle_reach: float | None = None

    def __post_init__(self) -> None:
        if self.sweeps is not None and not 1 <= self.sweeps <= MAX_SWEEPS:
            raise SpcliError(f"{option('sweeps', self.sweeps)} is not from 1 to {MAX_SWEEPS}")
        reach, period = self.vehicle_reach, self.sweep_period
        if reach is not None and (self.sweeps is None or not 0 <= reach < math.inf):
            raise SpcliError(
                f"{option('vehicle_reach')} is a length of 0 or more, and needs {option('sweeps')}"
            )
        if self.times is not None and period is not None:
            raise SpcliError(f"give either {option('times')} or {option('sweep_period')}")
        if period is not None and not 1e-6 <= period <= _LONGEST_PERIOD:
            raise SpcliError(f"{option('sweep_period', period)} is not a time between sweeps")
        if self.max_pose_gap is not None and not self.max_pose_gap > 0:
            raise SpcliError(f"{option('max_pose_gap', self.max_pose_gap)} is not a time above 0")


@dataclass(frozen=True)
class PosedSource:
    """A sweep in the world. If its pose is unknown, `source.pose_error` says why."""

    source: Source
    pose: Array  # From the sensor's frame to the world's.
    stamp: int | None  # In nanoseconds.
    is_registered: bool = False  # Its points were in a world frame already.


def sweep_sources(
    reader: CloudReader,
    inputs: Sequence[str],
    is_output: Callable[[Path], bool],
    settings: SweepSettings,
    config: "Config | None" = None,
) -> Sources:
    """As `reader.sources`, but each source comes with the earlier sweeps to join to it.

    `config` is that of the model that will run, which may need the sweeps' times.
    """
    if settings.sweeps is None:
        if settings != SweepSettings():
            raise SpcliError(f"poses and times are for joining sweeps: add {option('sweeps', 'N')}")
        return reader.sources(inputs, is_output)
    if settings == SweepSettings(sweeps=1):  # There is nothing to move.
        found = reader.sources(inputs, is_output)
        return replace(found, items=[replace(item, earlier=()) for item in found.items])
    every, items = replace(reader, frame=None).sources(inputs, is_output), list[Source]()
    for sequence in _sequences(every.items, settings, reader.topic):
        stamps = _sweep_stamps(sequence, settings.sweeps, config, TIME in reader.fields)
        items += _with_earlier(sequence, stamps, settings.sweeps)
    if reader.frame is not None:
        items = [item for item in items if item.frame == reader.frame]
        if not items:
            raise SpcliError(f"there is no frame {reader.frame}: a bag's frames count from 0")
    if all(item.pose_error for item in items):
        items[0].require_pose()
    return Sources(items, every.is_batch if reader.frame is None else len(items) > 1)


def posed_sources(
    sources: Sequence[Source], settings: SweepSettings, topic: str | None, frame: int | None
) -> list[PosedSource]:
    """Every source with its pose in the world. Without `settings.poses`, nothing is moved."""
    if settings == SweepSettings():
        return [PosedSource(source, np.eye(4), None) for source in sources]
    if settings.poses is None and settings.world_frame is None:
        raise SpcliError("times and frames are for clouds with poses", f"Add {option('poses')}.")
    if frame is not None:
        raise SpcliError(f"{option('frame')} with {option('poses')} needs {option('sweeps', 'N')}")
    posed = [each for sequence in _sequences(sources, settings, topic) for each in sequence]
    for each in posed:
        each.source.require_pose()
    return posed


def _sequences(
    sources: Sequence[Source], settings: SweepSettings, topic: str | None
) -> Iterator[list[PosedSource]]:
    """A file of poses makes one sequence of all the sources. Otherwise each bag is one."""
    named = (settings.poses, settings.sensor_pose, settings.times)
    option_files = {resolved(Path(name)) for name in named if name}

    def is_sweep(source: Source) -> bool:
        """The files that place the sweeps may lie among them."""
        if Path(source.name).name in (*_TIME_FILES, _CALIBRATION_FILE):
            return False
        return source.path is None or resolved(source.path) not in option_files

    sweeps = _in_time_order(list(filter(is_sweep, sources)) or sources)
    in_bags = all(source.frame is not None for source in sweeps)
    if settings.poses is not None and (not in_bags or os.path.isfile(settings.poses)):  # noqa: PTH113
        yield _from_file(sweeps, Path(settings.poses), settings, topic, in_bags)
    elif in_bags:
        for path, frames in itertools.groupby(sweeps, lambda source: source.path):
            yield _from_bag(list(frames), Path(str(path)), settings, topic)
    else:
        raise SpcliError(f"only a bag carries its poses: name a file with {option('poses')}")


def _in_time_order(sources: Sequence[Source]) -> list[Source]:
    """Where names were sorted as text, as folders and globs are, 9.bin goes before 10.bin."""

    def by_number(source: Source) -> list[str | Decimal]:
        parts = _NUMBER.split(source.name)
        return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)]

    names = [source.name for source in sources]
    is_sorted = names in (sorted(names), sorted(names, key=Path))
    return sorted(sources, key=by_number) if is_sorted else list(sources)


def _from_bag(
    frames: Sequence[Source], path: Path, settings: SweepSettings, topic: str | None
) -> list[PosedSource]:
    from spcli.io.ros.bags import open_bag  # ROS's types take a while to import.
    from spcli.io.ros.poses import BagPoses, read_headers

    mounting, _ = read_sensor_pose(settings.sensor_pose)
    with located(path), open_bag(path) as bag:
        headers = _paired_by_row(read_headers(path, topic), "clouds", frames, None)
        of_vehicle, max_gap = mounting is not None, settings.max_pose_gap or _MAX_POSE_GAP
        poses = BagPoses(
            bag, headers, topic, settings.poses, settings.world_frame, of_vehicle, max_gap
        )
        routes = {frame: poses.route(frame) for frame in dict.fromkeys(h.frame for h in headers)}
    stamps = _stated_stamps(frames, settings, None) or [header.stamp for header in headers]
    posed = []
    for source, header, stamp in zip(frames, headers, stamps, strict=True):
        route = routes[header.frame]
        with located(path):
            pose_of = partial(route.pose_at, header.stamp)
            sweep = _posed(source, pose_of, None if route.is_registered else mounting, stamp)
        posed.append(replace(sweep, is_registered=route.is_registered))
    return posed


def _from_file(
    sweeps: Sequence[Source], path: Path, settings: SweepSettings, topic: str | None, in_bags: bool
) -> list[PosedSource]:
    if settings.world_frame is not None:
        raise SpcliError(f"{option('world_frame')} is for a bag's own poses, not for a file")
    file, numbers = read_poses(path), _frame_numbers(sweeps)
    is_one_each = len(file.poses) == len(sweeps)
    stamps = _stated_stamps(sweeps, settings, None if is_one_each else numbers)
    if stamps is not None and is_one_each and file.stamps:  # The options replace its times.
        file = PoseFile(file.poses, None, None)
    if in_bags:
        stamps = stamps or _bag_stamps(sweeps, settings, topic)
    stamps = stamps or _stamps_in_names(sweeps)
    if stamps is None and not (file.stamps and is_one_each):
        stamps = _stamps_from(_beside(sweeps, path, *_TIME_FILES), sweeps)
    with located(path):
        poses, stamps = _paired(file, sweeps, stamps, settings.max_pose_gap or _MAX_POSE_GAP)
    mounting, to_upright = _file_mounting(sweeps, path, file, settings)
    posed = [
        _posed(source, pose_of, mounting, stamps[index] if stamps else None)
        for index, (source, pose_of) in enumerate(zip(sweeps, poses, strict=True))
    ]
    if to_upright is None:
        return posed
    return [replace(each, pose=affine.compose(to_upright, each.pose)) for each in posed]


def _paired(
    file: PoseFile, sweeps: Sequence[Source], stamps: list[int] | None, max_gap: float
) -> tuple[list[_PoseOf], list[int] | None]:
    """Each sweep's pose, by frame number, by time or by row. Also the sweeps' stamps, if known."""
    numbers, is_one_each = _frame_numbers(sweeps), len(file.poses) == len(sweeps)
    in_bags = sweeps[0].frame is not None
    if file.frames and numbers and _pairs_by_frame(file, numbers, in_bags, bool(stamps)):
        rows = {frame: row for row, frame in enumerate(file.frames)}
        for frame, pose in zip(file.frames, file.poses, strict=True):
            if (pose != file.poses[rows[frame]]).any():
                raise SpcliError(f"frame {frame} has two different poses")
        if file.stamps and not stamps and not file.has_one_key:
            stamps = [file.stamps[rows[number]] for number in numbers]
        return [partial(_pose_of_frame, file, rows, number) for number in numbers], stamps
    if file.stamps and stamps and not (is_one_each and _are_in_step(file.stamps, stamps)):
        matrices = np.array(file.poses)
        table = np.hstack([matrices[:, :3, 3], affine.to_quaternions(matrices)])
        trajectory = Trajectory(file.stamps, table, max_gap)
        return [partial(trajectory.at, stamp) for stamp in stamps], stamps
    lines = None if file.stamps or file.frames or in_bags else numbers
    poses = _paired_by_row(file.poses, "poses", sweeps, lines)
    return [pose.copy for pose in poses], file.stamps or stamps


def _pairs_by_frame(file: PoseFile, numbers: list[int], in_bags: bool, has_stamps: bool) -> bool:
    """Whether the poses' frame numbers, and not their times or their order, pair them."""
    frames = file.frames or []
    if file.stamps:
        prefers_time = in_bags or (len(frames) == len(numbers) if file.has_one_key else has_stamps)
        return not prefers_time and {*numbers} <= {*frames}
    if len(frames) != len(numbers) or {*frames} == {*numbers}:
        return True
    counts_rows = frames[0] <= 1 and frames == list(range(frames[0], frames[0] + len(frames)))
    return not counts_rows and not {*frames}.isdisjoint(numbers)


def _posed(
    source: Source, pose_of: _PoseOf, mounting: Array | None, stamp: int | None
) -> PosedSource:
    try:
        pose = pose_of()
    except MissingPoseError as error:
        return PosedSource(replace(source, pose_error=error.with_traceback(None)), np.eye(4), stamp)
    return PosedSource(source, pose if mounting is None else affine.compose(pose, mounting), stamp)


def _pose_of_frame(file: PoseFile, rows: dict[int, int], number: int) -> Array:
    if number not in rows:
        raise MissingPoseError(f"the file of poses has no line for frame {number}")
    return file.poses[rows[number]]


def _paired_by_row(
    rows: list[_Row], what: str, sweeps: Sequence[Source], numbers: Sequence[int] | None
) -> list[_Row]:
    """One row for each sweep: in order, or in another count by the sweeps' frame numbers."""
    if len(rows) == len(sweeps):
        return rows
    if numbers and max(numbers) < len(rows):
        return [rows[number] for number in numbers]
    raise SpcliError(
        f"the count of {what} is {len(rows):,}, but the count of sweeps is {len(sweeps):,}",
        "Each sweep needs one, in order, or a stamp or a frame number to find it by. "
        f"The first sweep is {sweeps[0].name}.",
    )


def _are_in_step(poses: Sequence[int], sweeps: Sequence[int]) -> bool:
    """Whether equally many stamps pair off in order: they are the same, or of different clocks."""
    if max(poses) < min(sweeps) or max(sweeps) < min(poses):
        return True
    return all(abs(a - b) <= _SAME_STAMP for a, b in zip(poses, sweeps, strict=True))


def _numbers_in_names(sweeps: Sequence[Source]) -> list[tuple[str, ...]]:
    """The last number of each file's name, then the one before it, and so on."""
    stems = (_SPLIT_STAMP.sub(r"\1.\2", Path(each.name).stem) for each in sweeps)
    return list(zip(*(_NUMBER.findall(stem)[::-1] for stem in stems), strict=False))


def _frame_numbers(sweeps: Sequence[Source]) -> list[int] | None:
    """A bag's frames, or the last number in each file's name. None if any two are the same."""
    numbers = [source.frame for source in sweeps if source.frame is not None]
    if len(numbers) < len(sweeps):
        words = next(iter(_numbers_in_names(sweeps)), ())
        numbers = [int(word) for word in words if word.isdecimal() and int(word) < MAX_FRAME]
    return numbers if len(set(numbers)) == len(sweeps) else None


def _stamps_in_names(sweeps: Sequence[Source]) -> list[int] | None:
    """From names such as 1532402927647951.pcd.bin, 1532402927_647951000.pcd or 12.345678.pcd."""
    for words in _numbers_in_names(sweeps):
        are_stamps = all(unit_of_epoch(float(word)) or _SECONDS.fullmatch(word) for word in words)
        if are_stamps and len(set(words)) == len(words):
            return list(map(parse_stamp, words))
    return None


def _bag_stamps(sweeps: Sequence[Source], settings: SweepSettings, topic: str | None) -> list[int]:
    from spcli.io.ros.poses import is_world, read_headers, unknown_world

    stamps = []
    for bag in dict.fromkeys(source.path for source in sweeps if source.path):
        with located(bag):
            for header in read_headers(bag, topic):
                if is_world(header.frame) and settings.sensor_pose is None:
                    raise unknown_world(header.frame, str(settings.poses))
                stamps.append(header.stamp)
    return stamps


def _stated_stamps(
    sweeps: Sequence[Source], settings: SweepSettings, numbers: Sequence[int] | None
) -> list[int] | None:
    if settings.sweep_period is not None:
        return [round(n * settings.sweep_period * SECOND) for n in numbers or range(len(sweeps))]
    return _stamps_from(settings.times, sweeps)


def _stamps_from(path: Path | None, sweeps: Sequence[Source]) -> list[int] | None:
    if path is None:
        return None
    times = read_times(path)
    with located(path):
        return _paired_by_row(times, "times", sweeps, _frame_numbers(sweeps))


def _beside(sweeps: Sequence[Source], poses: Path, *names: str) -> Path | None:
    """A file in the sweeps' folder, in the one above as in KITTI, or beside the poses."""
    folder = Path(os.path.abspath(sweeps[0].name)).parent  # noqa: PTH100 (Links stay unresolved.)
    places = (each / name for each in (folder, folder.parent, poses.parent) for name in names)
    return next(filter(Path.is_file, places), None)


def _file_mounting(
    sweeps: Sequence[Source], path: Path, file: PoseFile, settings: SweepSettings
) -> tuple[Array | None, Array | None]:
    """The sensor's pose on the vehicle, and what turns a KITTI camera's world so that z is up."""
    mounting, is_calibration = read_sensor_pose(settings.sensor_pose)
    if mounting is not None and not is_calibration:
        return mounting, None
    if mounting is None and (calib := _beside(sweeps, path, _CALIBRATION_FILE)):
        matrix = lidar_to_camera(calib)
        if matrix is not None and not _are_lidar_poses(file.poses, matrix):
            with located(calib):
                mounting = rigid_pose(matrix)
    is_camera = mounting is not None and abs(mounting[2, 2]) < 0.5
    return mounting, affine.invert(mounting) if mounting is not None and is_camera else None


def _are_lidar_poses(poses: Sequence[Array], to_camera: Array) -> bool:
    """Lidar odometry may lie beside calib.txt too. It drives in x and y, and a camera along z."""
    steps = [affine.turned(a.T, (b - a)[None, :3, 3])[0] for a, b in itertools.pairwise(poses)]
    travel = np.reshape(steps, (-1, 3))
    ahead = (travel * to_camera[:3, 0]).sum(axis=1)
    return bool(np.abs(ahead).sum() < 0.2 * np.abs(travel[:, :2]).sum())


def _sweep_stamps(
    sequence: Sequence[PosedSource], count: int, config: "Config | None", states_time: bool
) -> list[int] | None:
    """The stamps that give each sweep's age. None if there are none, and the model needs none."""
    stamps = [each.stamp for each in sequence if each.stamp is not None]
    if stamps:
        for index in range(1, len(stamps) if count > 1 else 0):
            if stamps[index] <= stamps[index - 1]:
                raise SpcliError(
                    f"{sequence[index].source.name}: sweep {index}, counted from 0, has the stamp "
                    f"{stamps[index] / SECOND:.6f} s, which is not after the "
                    f"{stamps[index - 1] / SECOND:.6f} s of the one before",
                    f"Put the sweeps in order, or space them evenly with {option('sweep_period')}.",
                )
        return stamps
    if config is None or min(count, len(sequence)) == 1:
        return None
    if config.sweep_period is not None:
        numbers = _frame_numbers([each.source for each in sequence])
        steps = numbers if numbers and numbers == sorted(numbers) else range(len(sequence))
        return [round(step * config.sweep_period * SECOND) for step in steps]
    if config.grid is not None and reads_time(config.grid) and not states_time:
        raise SpcliError(
            f"the poses have no times, and {config.source} needs each sweep's age",
            f"Give them with {option('times')} or {option('sweep_period')}, or put KITTI's "
            "times.txt beside the sweeps.",
        )
    return None


def _with_earlier(
    sequence: Sequence[PosedSource], stamps: Sequence[int] | None, count: int
) -> Iterator[Source]:
    """Each sweep with up to `count` - 1 before it, the newest first."""
    for index, newest in enumerate(sequence):
        rows = range(index - 1, max(index - count, -1), -1)
        errors = (sequence[row].source.pose_error for row in (index, *rows))
        if error := next(filter(None, errors), None):
            yield replace(newest.source, earlier=(), stamp=newest.stamp, pose_error=error)
            continue
        from_world = affine.invert(newest.pose)
        earlier = tuple(
            EarlierSweep(
                sequence[row].source,
                tuple(affine.compose(from_world, sequence[row].pose).ravel().tolist()),
                None if stamps is None else (stamps[index] - stamps[row]) / SECOND,
                sequence[row].is_registered,
            )
            for row in rows
        )
        yield replace(newest.source, earlier=earlier, stamp=newest.stamp)
