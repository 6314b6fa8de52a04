"""A thinned cloud: the first point of each voxel, with all its fields."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import Array, SparseTensor
from spcli.inputs.voxelize import Voxels
from spcli.io.tensors.results import INPUT
from spcli.outputs.kind import ClassTally, PointOutput


class ThinnedCloud(PointOutput):
    def tensors(self, has_points: bool = True) -> list[str]:
        return [INPUT]

    def settings(self) -> object:
        return None

    def contents(self, report: Mapping[str, Any]) -> str:
        return "the first point of each voxel"

    def point_values(
        self, voxels: Voxels, tensors: Mapping[str, SparseTensor], target: Path
    ) -> dict[str, Array]:
        rows, first = np.unique(voxels.point_voxel, return_index=True)
        kept = np.zeros(len(voxels.point_voxel), bool)
        kept[first[rows >= 0]] = True
        return {"kept": kept}

    def values_per_point(self, channels: int) -> int:
        return 1

    def apply(
        self, cloud: PointCloud, values: dict[str, Array], target: Path, tally: ClassTally
    ) -> PointCloud:
        return cloud.take(values["kept"])
