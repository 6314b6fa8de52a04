"""What every kind of output declares: what it needs from a run, and how it is written."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from spcli.data.cloud import PointCloud
from spcli.data.tensor import Array, SparseTensor
from spcli.engine.executor import Outcome
from spcli.errors import located
from spcli.inputs.levelling import Levelling
from spcli.inputs.sources import Source
from spcli.inputs.voxelize import Voxels
from spcli.io.clouds.writers import write_cloud_parts


@dataclass
class ClassTally:
    """The points that the model put in each class, and the sum of its confidence in them."""

    points: Counter[str] = field(default_factory=Counter)
    millionths: int = 0  # An integer, so that the sum is the same however a file is cut.

    def update(self, other: "ClassTally") -> None:
        self.points.update(other.points)
        self.millionths += other.millionths


@dataclass(frozen=True)
class RunResult:
    """One input after the network has run. A tensor file has no cloud and no voxels."""

    source: Source
    outcome: Outcome
    point_voxel: Array | None
    original: PointCloud | None  # As it was read.
    cloud: PointCloud | None  # As it was voxelized, after adjusting.
    voxels: Voxels | None
    meta: Callable[[], dict[str, Any]]  # How the result was made. The call hashes the input.
    tally: ClassTally = field(default_factory=ClassTally)  # Filled as the output is written.


class PassInput(NamedTuple):
    """The points of a cloud, or of one of its tiles."""

    coords: Array  # Of the voxels.
    point_voxel: Array  # A point with -1 takes no part in a pass.
    inputs: Mapping[str, Array]  # From `point_inputs`.
    values: Mapping[str, Array]  # From `point_values` and the earlier passes.


class PointPass(Protocol):
    """A step after the network, in which a point's values depend on those of the points around it.

    A tile sees its neighbours through their summaries. The result must not depend on how the
    summaries' rows are ordered or split, nor on points beyond the reach.
    """

    @property
    def reach(self) -> int:
        """In voxels, along x and y."""

    def summary(self, points: PassInput) -> Array:
        """A table of what other points need to know of these."""

    def changes(self, points: PassInput, summary: Array) -> dict[str, Array]:
        """New values, from the joined summaries of these points and of all within the reach."""


class OutputKind(ABC):
    """One kind of output file. Only `Tensors` and a `PointOutput` can be merged from tiles."""

    needs_points: ClassVar[bool]  # Whether the input must be a cloud, and not a tensor file.

    @abstractmethod
    def tensors(self, has_points: bool = True) -> list[str]:
        """The names of the network's results that the output needs."""

    @abstractmethod
    def settings(self) -> object:
        """The choices that change the output, as a JSON value. Resuming compares them."""

    @abstractmethod
    def contents(self, report: Mapping[str, Any]) -> str:
        """What was written, to finish the sentence "Wrote ... to FILE"."""

    @property
    def needs_boxes(self) -> bool:
        """Whether the job decodes boxes, so that a result's `outcome` is a DetectorOutcome."""
        return False

    @property
    def holds_classes(self) -> bool:
        """Whether the output gives each point its class, and counts them as it is written."""
        return False

    @property
    def passes(self) -> Sequence[PointPass]:
        """What follows `point_values`, in order."""
        return ()

    @property
    def reach(self) -> int:
        """How many voxels around a point the network's results are needed."""
        return sum(each.reach for each in self.passes)

    @abstractmethod
    def write(self, target: Path, result: RunResult) -> Sequence[str] | None:
        """Write the file, and return what its format could not hold."""


class PointOutput(OutputKind):
    """The input's cloud, changed by values for each point. Tiles merge point by point."""

    needs_points = True

    @abstractmethod
    def point_values(
        self, voxels: Voxels, tensors: Mapping[str, SparseTensor], target: Path
    ) -> dict[str, Array]:
        """Decode the tensors into arrays with one value for each point."""

    @abstractmethod
    def apply(
        self, cloud: PointCloud, values: dict[str, Array], target: Path, tally: ClassTally
    ) -> PointCloud:
        """The points to write, from the whole cloud or a part of it and that part's values.

        An output of classes adds those that it gives to `tally`.
        """

    @abstractmethod
    def values_per_point(self, channels: int) -> int:
        """At most how many arrays `point_values` gives, from tensors with this many channels."""

    def point_inputs(self, cloud: PointCloud, levelling: Levelling | None) -> dict[str, Array]:
        """What the passes need of each point of an adjusted cloud, or of a part of one."""
        return {}

    def output_cloud(self, target: Path, result: RunResult) -> PointCloud:
        voxels = result.voxels
        assert result.original is not None and result.cloud is not None and voxels is not None
        with located(result.source.name):
            values = self.point_values(voxels, result.outcome.tensors, target)
            inputs = self.point_inputs(result.cloud, None)
            for each in self.passes:
                points = PassInput(voxels.tensor.coords, voxels.point_voxel, inputs, values)
                values |= each.changes(points, each.summary(points))
            return self.apply(result.original, values, target, result.tally)

    def write(self, target: Path, result: RunResult) -> Sequence[str]:
        return write_cloud_parts(target, [self.output_cloud(target, result)])


class SequenceOutput(OutputKind):
    """One file holds all the inputs of a job, in order."""

    @abstractmethod
    def encode(self, target: Path, result: RunResult) -> Any:
        """One input's part of the file, which a cluster's worker must be able to pickle."""

    @abstractmethod
    def open(
        self, target: Path, sources: Sequence[Source]
    ) -> AbstractContextManager[Callable[[Any], None]]:
        """Yields the function that appends one part. The file appears once the context ends."""

    def write(self, target: Path, result: RunResult) -> None:
        with self.open(target, [result.source]) as append:
            append(self.encode(target, result))
