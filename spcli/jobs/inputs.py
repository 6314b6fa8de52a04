"""Reading one source as a network's input, and recording how it was made."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from spcli import __version__
from spcli.adjust import adjust_cloud
from spcli.cloud import PointCloud
from spcli.errors import SpcliError, located
from spcli.formats import clouds
from spcli.formats.arrays import Archive
from spcli.formats.dumps import UNNAMED, open_dump
from spcli.formats.files import file_hash
from spcli.formats.numpy_clouds import holds_tensors
from spcli.formats.random_tensor import random_tensor
from spcli.formats.results import read_tensor_input
from spcli.jobs.sources import Source
from spcli.tensor import Array, SparseTensor
from spcli.voxelize import Voxels

# What a results file keeps of the voxelized file that it was run from.
_INHERITED = ("grid_origin", "voxel_size", "points", "adjustments")


@dataclass(frozen=True)
class CloudReader:
    """How to read a cloud and bring it into the model's frame."""

    names: str | None = None
    dtype: str | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    transform: Array | None = None
    recenter: bool = False
    crop: Array | None = None

    @property
    def adjusts(self) -> bool:
        moved = self.transform is not None or self.crop is not None
        return moved or self.recenter or bool(self.fields)

    def read(self, source: Source) -> PointCloud:
        if source.path is None or source.partner is not None:
            raise SpcliError(f"{source.name} is a sparse tensor, not a cloud of points")
        cloud = clouds.read_cloud(source.name, self.names, self.dtype)
        return adjust_cloud(
            cloud,
            fields=self.fields,
            transform=self.transform,
            recenter=self.recenter,
            crop=self.crop,
        )


@dataclass(frozen=True)
class Input:
    source: Source
    tensor: SparseTensor
    point_voxel: Array | None = None
    cloud: PointCloud | None = None
    voxels: Voxels | None = None
    inherited: Mapping[str, Any] = field(default_factory=dict)

    def meta(self) -> dict[str, Any]:
        files = filter(None, [self.source.path, self.source.partner])
        meta: dict[str, Any] = {
            "spcli_version": __version__,
            "input": {"path": self.source.name, "sha256": ":".join(map(file_hash, files)) or None},
        }
        if self.cloud is None or self.voxels is None:
            return meta | {key: self.inherited.get(key) for key in _INHERITED}
        return meta | {
            "grid_origin": self.voxels.origin,
            "voxel_size": self.voxels.size,
            "points": asdict(self.voxels.counts),
            "adjustments": asdict(self.cloud._adjustments),
        }


def is_tensor_file(source: Source) -> bool:
    if source.path is None or source.partner is not None:
        return False
    with located(source.name):
        if clouds.detect_format(source.path, stated_raw=True) is not clouds.NPZ:
            return False
        with Archive(source.path) as archive:
            return holds_tensors(archive)


def read_input(
    source: Source, reader: CloudReader, voxelize: Callable[[PointCloud], Voxels]
) -> Input:
    if source.path and not source.partner and not is_tensor_file(source):
        cloud = reader.read(source)
        voxels = voxelize(cloud)
        return Input(source, voxels.tensor, voxels.point_voxel, cloud, voxels)
    if reader.adjusts:
        raise SpcliError(
            f"{source.name} is voxelized already",
            "--field, --transform, --recenter and --crop apply to clouds of points.",
        )
    if source.path is None:
        return Input(source, random_tensor(source.name))
    if source.partner is not None:
        pair = open_dump(source.name)[UNNAMED].read()
        with located(source.name):
            return Input(source, SparseTensor(pair.coords, pair.values))  # type: ignore[arg-type]
    with located(source.name), Archive(source.path) as archive:
        tensor, point_voxel, meta = read_tensor_input(archive)
    return Input(source, tensor, point_voxel, inherited=meta)
