"""What every kind of output declares: what it needs from a run, and how it is made and written."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from spcli.data.cloud import PointCloud
from spcli.data.tensor import Array, SparseTensor
from spcli.engine.executor import Outcome
from spcli.errors import located
from spcli.inputs.sources import Source
from spcli.inputs.voxelize import Voxels
from spcli.io.arrays import Streamed
from spcli.io.clouds.writers import STREAMED, write_cloud, write_cloud_parts
from spcli.io.tensors.results import TensorArrays
from spcli.model import CompiledModel


@dataclass(frozen=True)
class RunResult:
    """One input after the network has run. A tensor file has no cloud and no voxels."""

    source: Source
    outcome: Outcome  # What the kind's `run` returned.
    point_voxel: Array | None
    original: PointCloud | None  # As it was read.
    cloud: PointCloud | None  # As it was voxelized, after adjusting.
    voxels: Voxels | None
    meta: Callable[[], dict[str, Any]]  # How it was made. The call hashes the input.


class OutputKind(ABC):
    """Only a `SiteOutput` or a `PointOutput` can be tiled, since they say how tiles merge."""

    needs_points: ClassVar[bool]  # Whether the input must be a cloud, and not a tensor file.

    @abstractmethod
    def tensors(self, has_points: bool = True) -> list[str]:
        """The names of the network's results that it needs."""

    @abstractmethod
    def settings(self) -> object:
        """The choices that change its bytes, as a JSON value. Resuming compares them."""

    @abstractmethod
    def contents(self, report: Mapping[str, Any]) -> str:
        """What was written, to finish the sentence "Wrote ... to FILE"."""

    @abstractmethod
    def write(self, target: Path, result: RunResult) -> None: ...

    def run(
        self, model: CompiledModel, tensor: SparseTensor, names: Sequence[str], measured: bool
    ) -> Outcome:
        """A kind that decodes as it runs returns a subclass of Outcome."""
        return model.run(tensor, names, measured)

    def report(self, result: RunResult) -> dict[str, Any]:
        """What it adds to the file's report."""
        return {}


class SiteOutput(OutputKind):
    """It stores tensors. Tiles merge by sorting their sites."""

    needs_points = False

    @abstractmethod
    def write_merged(
        self,
        target: Path,
        tensors: Mapping[str, TensorArrays],
        point_voxel: Streamed,
        meta: Mapping[str, Any],
    ) -> None:
        """As `write`, from arrays that arrive in slices."""


class PointOutput(OutputKind):
    """It is the input's cloud, changed by values for each point. Tiles merge point by point."""

    needs_points = True

    @abstractmethod
    def point_values(
        self, voxels: Voxels, tensors: Mapping[str, SparseTensor], target: Path
    ) -> dict[str, Array]:
        """Decode the tensors into arrays with one value for each point."""

    @abstractmethod
    def apply(self, cloud: PointCloud, values: dict[str, Array], target: Path) -> PointCloud:
        """The points to write, from the whole cloud or a part of it and that part's values."""

    @abstractmethod
    def values_per_point(self, channels: int) -> int:
        """At most how many arrays `point_values` gives, from tensors with this many channels."""

    def output_cloud(self, target: Path, result: RunResult) -> PointCloud:
        assert result.original is not None and result.voxels is not None
        with located(result.source.name):
            values = self.point_values(result.voxels, result.outcome.tensors, target)
            return self.apply(result.original, values, target)

    def write(self, target: Path, result: RunResult) -> None:
        write_cloud(target, self.output_cloud(target, result))

    def takes_parts(self, target: Path) -> bool:
        """Whether `write_merged` may be given more than one part."""
        return target.suffix.lower() in STREAMED

    def write_merged(
        self, target: Path, parts: Iterator[tuple[PointCloud, dict[str, Array]]]
    ) -> None:
        """As `write`, from consecutive parts of the cloud with their values."""
        write_cloud_parts(target, (self.apply(cloud, values, target) for cloud, values in parts))


class SequenceOutput(OutputKind):
    """One file holds all the inputs of a job, in order."""

    @abstractmethod
    def encode(self, target: Path, result: RunResult) -> Any:
        """One input's part of the file. It is pickled if a cluster's worker makes it."""

    @abstractmethod
    def open(
        self, target: Path, sources: Sequence[Source]
    ) -> AbstractContextManager[Callable[[Any], None]]:
        """Gives the function that appends one part. The file appears once the context ends."""

    def write(self, target: Path, result: RunResult) -> None:
        with self.open(target, [result.source]) as append:
            append(self.encode(target, result))
