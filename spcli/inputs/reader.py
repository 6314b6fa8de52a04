"""The one reader: from a source to adjusted points, whole or in parts, or to a network's input."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from spcli import __version__
from spcli.data.cloud import PointCloud
from spcli.data.crs import Crs
from spcli.data.tensor import AXIS_NAMES, Array, SparseTensor
from spcli.errors import SpcliError, located, option, warn
from spcli.inputs.adjust import adjust_cloud
from spcli.inputs.sources import Source, Sources, find_sources
from spcli.inputs.store import DiskArray, median, save_arrays
from spcli.inputs.sweeps import RecentSweeps
from spcli.inputs.voxelize import Voxels
from spcli.io.arrays import Archive
from spcli.io.clouds import readers
from spcli.io.clouds.formats import NPZ, detect_format
from spcli.io.clouds.numpy_files import holds_tensors
from spcli.io.tensors.dumps import UNNAMED, open_dump
from spcli.io.tensors.random_tensor import random_tensor
from spcli.io.tensors.results import read_tensor_input

POINTS_AT_ONCE = 500_000
_LARGEST_COLOR_SCALE = 65_535
# What a results file keeps of the voxelized file that it was run from.
_INHERITED = ("grid_origin", "voxel_size", "points", "adjustments", "units")


@dataclass(frozen=True)
class PartStatistics:
    """One part's share of the `CloudStatistics`."""

    sorted_axes: list[DiskArray]  # Only if the median point is wanted.
    color_scale: int


@dataclass(frozen=True)
class CloudStatistics:
    """What depends on all the points of a cloud, and so must be known before its first part."""

    centre: Sequence[float] | None = None
    color_scale: int | None = None  # Where it is inferred from the values.

    @classmethod
    def of(cls, parts: Sequence[PartStatistics]) -> "CloudStatistics":
        per_axis = zip(*(part.sorted_axes for part in parts), strict=True)
        scale = max((part.color_scale for part in parts), default=0)
        return cls([median(axis) for axis in per_axis] or None, scale or None)


@dataclass(frozen=True)
class CloudReader:
    """How to read a cloud and bring it into the model's frame."""

    names: str | None = None
    dtype: str | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    transform: Array | None = None
    recenter: bool = False
    crop: Array | None = None
    remove_outliers: bool = False
    normals: bool = False
    units: str | None = None
    crs: str | None = None  # Replaces the CRS in the file.
    decimal: str | None = None
    topic: str | None = None
    frame: int | None = None
    vehicle_reach: float = 1.0  # Earlier sweeps lose the points this near, as in nuScenes.
    kept_classes: tuple[int, ...] | None = ()  # As in CloudDetails.

    @property
    def adjusts(self) -> bool:
        moved = self.transform is not None or self.crop is not None or self.recenter
        stated = bool(self.fields or self.units or self.crs)
        return moved or self.remove_outliers or self.normals or stated

    def sources(
        self, arguments: Sequence[str], is_output: Callable[[Path], bool] = lambda path: False
    ) -> Sources:
        """`is_output` recognizes the job's earlier results, which are not inputs."""
        return find_sources(arguments, self.topic, self.frame, is_output)

    def only_source(self, argument: str) -> Source:
        first, *others = self.sources([argument]).items
        if others:
            kind = "files" if first.frame is None else "frames"
            hint = (
                "Name one."
                if first.frame is None
                else f"Choose one with {option('frame', 'N')}, from 0."
            )
            raise SpcliError(
                f"{argument} holds {1 + len(others):,} {kind}, and this takes one", hint
            )
        return first

    def read_as_it_is(self, source: Source) -> PointCloud:
        """The whole cloud before any adjustment, joined with its earlier sweeps if it has any."""
        return self._read(source) if source.earlier is None else self._recent.joined(source)

    @cached_property
    def _recent(self) -> RecentSweeps:
        return RecentSweeps(self._read, self.vehicle_reach)

    def __getstate__(self) -> dict[str, Any]:
        """A worker keeps its own recent sweeps."""
        return {name: value for name, value in vars(self).items() if name != "_recent"}

    def _read(self, source: Source) -> PointCloud:
        (cloud,) = self._read_file(source, None)
        return cloud

    def _read_file(
        self, source: Source, at_once: int | None, exactly: bool = False
    ) -> Iterator[PointCloud]:
        if source.path is None or source.partner is not None:
            raise SpcliError(f"{source.name} is a sparse tensor, not a cloud of points")
        for part in readers.read_cloud_parts(
            source.name,
            at_once,
            self.names,
            self.dtype,
            units=self.units,
            decimal=self.decimal,
            topic=self.topic,
            frame=source.frame,
            exactly=exactly,
        ):
            self._state_details(part)
            if self.kept_classes and part.field_like("classification") is None:
                keep = option("keep_classes")
                warn(f"{source.name}: it has no classification, so {keep} keeps nothing")
            yield part

    def parts(
        self, source: Source, exactly: int | None = None, uses_colors: bool = True
    ) -> Iterator[PointCloud]:
        """Consecutive parts of the adjusted cloud, which together equal `read(source)`.

        There is at least one part. A source that cannot be split is one part of any size.

        Args:
            source: A cloud in any format.
            exactly: The points in a part. The default is POINTS_AT_ONCE, or fewer if they are wide.
            uses_colors: Whether every part must have the whole cloud's `color_scale`. Inferring
                it can take a first pass over the file, as `recenter` does.
        """
        parts = self.read_in_parts(source, exactly, exactly is not None)
        ahead, statistics = deque(islice(parts, 2)), None
        if len(ahead) > 1:  # An only part is its own whole.
            statistics = self._statistics(source, ahead[0], uses_colors)
        while ahead:
            yield self.adjust(ahead.popleft(), statistics)
        for part in parts:
            yield self.adjust(part, statistics)

    def _statistics(self, source: Source, first: PointCloud, uses_colors: bool) -> CloudStatistics:
        scale = _inferred_color_scale(first)
        if not self.recenter and (not uses_colors or scale in (0, _LARGEST_COLOR_SCALE)):
            return CloudStatistics(None, scale if scale == _LARGEST_COLOR_SCALE else None)
        with tempfile.TemporaryDirectory(prefix="spcli-") as folder:
            return CloudStatistics.of(self.measure(self.read_in_parts(source), Path(folder)))

    def measure(self, parts: Iterable[PointCloud], scratch: Path) -> list[PartStatistics]:
        """The first pass over parts that are not yet adjusted. It writes files in `scratch`."""
        placing = replace(self, recenter=False, crop=None, remove_outliers=False, normals=False)
        measured = []
        for part in parts:
            axes = []
            if self.recenter:
                placed = placing.adjust(part)
                columns = (placed[axis][placed.finite].astype(np.float64) for axis in AXIS_NAMES)
                axes = save_arrays(scratch, *map(np.sort, columns))
            measured.append(PartStatistics(axes, _inferred_color_scale(part)))
        return measured

    def splits(self, source: Source) -> bool:
        """Whether the source is read in parts. Open3D's steps and joined sweeps need it whole."""
        if self.remove_outliers or self.normals or source.earlier is not None:
            return False
        if source.path is None or source.partner is not None:
            return False
        return readers.is_read_in_parts(source.name, self.names)

    def read_in_parts(
        self, source: Source, at_once: int | None = None, exactly: bool = False
    ) -> Iterator[PointCloud]:
        """As `read_cloud_parts`. The parts are not adjusted, and each infers its `color_scale`."""
        if self.splits(source):
            yield from self._read_file(source, at_once or POINTS_AT_ONCE, exactly)
        else:
            yield self.read_as_it_is(source)

    def _state_details(self, cloud: PointCloud) -> None:
        details = cloud.details
        details.kept_classes = self.kept_classes
        if self.crs is not None:
            in_file, stated = details.crs, Crs(cloud.source, self.crs)
            if in_file is not None and in_file.name and not in_file.same_as(stated):
                warn(
                    f"{cloud.source}: {stated.name} replaces its own CRS, {in_file.name}. "
                    "The coordinates are not reprojected"
                )
            details.crs, details.crs_is_stated = stated, True

    def adjust(self, cloud: PointCloud, statistics: CloudStatistics | None = None) -> PointCloud:
        """Apply the options. Where `cloud` is a part, `statistics` are those of the whole."""
        if statistics and statistics.color_scale and cloud.details.color_scale_inferred:
            cloud.color_scale = statistics.color_scale
        return adjust_cloud(
            cloud,
            fields=self.fields,
            transform=self.transform,
            recenter=(statistics and statistics.centre) or self.recenter,
            crop=self.crop,
            remove_outliers=self.remove_outliers,
            normals=self.normals,
        )

    def read(self, source: Source) -> PointCloud:
        """The whole cloud, adjusted."""
        return self.adjust(self.read_as_it_is(source))


def _inferred_color_scale(cloud: PointCloud) -> int:
    """Zero if the cloud has no colours, or if its file states their scale."""
    return (cloud.details.color_scale_inferred and cloud.color_scale) or 0


@dataclass(frozen=True)
class Input:
    """A network's input, and what it was made from. A tensor file has no cloud."""

    source: Source
    tensor: SparseTensor
    point_voxel: Array | None = None
    cloud: PointCloud | None = None
    voxels: Voxels | None = None
    original: PointCloud | None = None  # Before it was adjusted.
    inherited: Mapping[str, Any] = field(default_factory=dict)

    def meta(self, digest: str | None) -> dict[str, Any]:
        """What a results file says of the input, whose file has the hash `digest`."""
        meta: dict[str, Any] = {
            "spcli_version": __version__,
            "input": {
                "path": self.source.as_given or self.source.name,
                "sha256": digest,
                "frame": self.source.frame,
            },
        }
        if self.cloud is None or self.voxels is None:
            return meta | {key: self.inherited.get(key) for key in _INHERITED}
        meta["input"] |= frame_facts(self.cloud)
        return meta | {
            "grid_origin": self.voxels.origin,
            "voxel_size": self.voxels.size,
            "points": self.voxels.counts.as_json(),
            "adjustments": asdict(self.cloud.details.adjustments),
            "units": self.cloud.units and asdict(self.cloud.units),
        }


class FrameFacts(TypedDict, total=False):
    """What only a bag's frame has."""

    stamp: int  # In nanoseconds.
    frame_id: str


def frame_facts(cloud: PointCloud) -> FrameFacts:
    facts: FrameFacts = {}
    if cloud.details.stamp is not None:
        facts["stamp"] = cloud.details.stamp
    if cloud.details.frame_id is not None:
        facts["frame_id"] = cloud.details.frame_id
    return facts


def is_tensor_file(source: Source) -> bool:
    if source.path is None or source.partner is not None:
        return False
    with located(source.name):
        if detect_format(source.path, stated_raw=True) is not NPZ:
            return False
        with Archive(source.path) as archive:
            return holds_tensors(archive)


def holds_points(source: Source) -> bool:
    return bool(source.path) and not source.partner and not is_tensor_file(source)


def voxelized(
    source: Source,
    original: PointCloud,
    reader: CloudReader,
    voxelize: Callable[[PointCloud], Voxels],
) -> Input:
    voxels = voxelize(cloud := reader.adjust(original))
    return Input(source, voxels.tensor, voxels.point_voxel, cloud, voxels, original)


def read_input(
    source: Source, reader: CloudReader, voxelize: Callable[[PointCloud], Voxels]
) -> Input:
    """Read and voxelize a whole cloud, or read a tensor from a file or from `random:`."""
    if holds_points(source):
        return voxelized(source, reader.read_as_it_is(source), reader, voxelize)
    if reader.adjusts or source.earlier is not None:
        raise SpcliError(
            f"{source.name} is voxelized already",
            f"{option('transform')}, {option('crop')} and their like apply to clouds of points.",
        )
    if source.path is None:
        return Input(source, random_tensor(source.name))
    if source.partner is not None:
        pair = open_dump(source.name)[UNNAMED].read()
        with located(source.name):
            return Input(source, SparseTensor(pair.coords, pair.values))
    with located(source.name), Archive(source.path) as archive:
        tensor, point_voxel, meta = read_tensor_input(archive)
    return Input(source, tensor, point_voxel, inherited=meta)
