"""Giving each source of a sequence its pose and its time, and the sweeps that are joined to it."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

import numpy as np

from spcli.data import affine
from spcli.data.tensor import Array
from spcli.errors import SpcliError, located, option, warn
from spcli.inputs.sources import EarlierSweep, Source
from spcli.io.poses import SECOND, Poses, read_poses, read_times

_KITTI_PERIOD = 0.1


@dataclass(frozen=True)
class PoseSettings:
    poses: str | None = None  # A file, or a bag's topic. Without either, a bag's own are used.
    sensor_pose: Array | None = None  # From the sensor's frame to the vehicle's.
    world_frame: str | None = None
    times: Path | None = None
    period: float | None = None  # Between sweeps, in seconds.


@dataclass(frozen=True)
class PosedSource:
    source: Source
    pose: Array  # From the sensor's frame to the world's.
    stamp: int | None  # In nanoseconds.


def posed_sequences(
    sources: Sequence[Source], settings: PoseSettings, topic: str | None
) -> Iterator[list[PosedSource]]:
    """A file of poses makes one sequence of all the sources. Otherwise each bag is one."""
    sources = in_time_order(sources)
    in_bags = all(source.frame is not None for source in sources)
    if settings.poses is not None and (not in_bags or Path(settings.poses).is_file()):
        if settings.world_frame is not None:
            raise SpcliError(f"{option('world_frame')} is for a bag's own poses, not for a file")
        yield _posed(sources, _from_file(sources, settings, topic, in_bags), settings)
        return
    if not in_bags:
        raise SpcliError(
            "only a bag carries its own poses", f"Give a file of them with {option('poses')}."
        )
    from spcli.io.ros.poses import read_bag_poses  # ROS's types take a while to import.

    of_vehicle = settings.sensor_pose is not None
    for path, group in itertools.groupby(sources, lambda source: source.path):
        assert path is not None
        with located(path):
            poses = read_bag_poses(path, topic, settings.poses, settings.world_frame, of_vehicle)
            _check_count(len(poses.matrices), "clouds", frames := list(group))
        yield _posed(frames, poses, settings)


def in_time_order(sources: Sequence[Source]) -> list[Source]:
    """Where names were sorted as text, as folders and globs are, 9.bin goes before 10.bin."""

    def by_number(source: Source) -> list[str | Decimal]:
        parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", source.name)
        return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)]

    names = [source.name for source in sources]
    is_sorted = names in (sorted(names), sorted(names, key=Path))
    return sorted(sources, key=by_number) if is_sorted else list(sources)


def _from_file(
    sources: Sequence[Source], settings: PoseSettings, topic: str | None, in_bags: bool
) -> Poses:
    poses = read_poses(path := Path(str(settings.poses)))
    with located(path):
        _check_count(len(poses.matrices), "poses", sources)
    if poses.stamps is not None or not in_bags:
        return poses
    from spcli.io.ros.poses import read_headers

    stamps = []
    for bag in dict.fromkeys(source.path for source in sources if source.path):
        with located(bag):
            stamps += [stamp for stamp, _ in read_headers(bag, topic)]
    return replace(poses, stamps=stamps)


def _check_count(count: int, what: str, sources: Sequence[Source]) -> None:
    if count != len(sources):
        raise SpcliError(
            f"the count of {what} is {count:,}, but the count of sweeps is {len(sources):,}",
            f"Each sweep needs one, in order. The first sweep is {sources[0].name}.",
        )


def _posed(sources: Sequence[Source], poses: Poses, settings: PoseSettings) -> list[PosedSource]:
    stamps: Sequence[int | None] = poses.stamps or [None] * len(sources)
    if settings.times is not None:
        stamps = read_times(settings.times)
        with located(settings.times):
            _check_count(len(stamps), "times", sources)
    elif settings.period is not None:
        stamps = [round(index * settings.period * SECOND) for index in range(len(sources))]
    mounting = np.eye(4) if settings.sensor_pose is None else settings.sensor_pose
    return [
        PosedSource(source, affine.compose(pose, mounting), stamp)
        for source, pose, stamp in zip(sources, poses.matrices, stamps, strict=True)
    ]


def with_earlier(sequence: Sequence[PosedSource], count: int) -> list[Source]:
    """Each sweep with up to `count` - 1 before it, the newest first."""
    stamps, joined = _increasing_stamps(sequence, count), []
    for index, own in enumerate(sequence):
        from_world = affine.invert(own.pose)
        earlier = tuple(
            EarlierSweep(
                sequence[before].source,
                tuple(affine.compose(from_world, sequence[before].pose).ravel().tolist()),
                (stamps[index] - stamps[before]) / SECOND,
            )
            for before in reversed(range(max(index - count + 1, 0), index))
        )
        joined.append(replace(own.source, earlier=earlier, stamp=own.stamp))
    return joined


def _increasing_stamps(sequence: Sequence[PosedSource], count: int) -> list[int]:
    stamps = [each.stamp for each in sequence if each.stamp is not None]
    if not stamps:
        if min(count, len(sequence)) > 1:
            warn(
                f"the poses have no times, so sweeps are taken to be {_KITTI_PERIOD} s apart, as "
                f"in KITTI. Say otherwise with {option('times')} or {option('sweep_period')}"
            )
        return [round(index * _KITTI_PERIOD * SECOND) for index in range(len(sequence))]
    for index in range(1, len(stamps) if count > 1 else 0):
        if stamps[index] <= stamps[index - 1]:
            raise SpcliError(
                f"{sequence[index].source.name}: sweep {index}, counted from 0, has the time "
                f"{stamps[index] / SECOND:.6f} s, which is not after the "
                f"{stamps[index - 1] / SECOND:.6f} s of the one before",
                f"Put the sweeps in order, or space them evenly with {option('sweep_period')}.",
            )
    return stamps
