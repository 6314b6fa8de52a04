"""spconv's voxelizers. They work on the host, and give the results of its CPU build."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcli.compat.spconv import cumm
from spcli.compat.spconv.windows import for_each_ndim
from spcli.data.tensor import INT32_MAX, Array, repeated_rows, site_order
from spcli.errors import SpcliError
from spcli.nn.torch_integration import eager


class _Voxelizer:
    """As in spconv, the per-axis attributes and the coordinates are in the order z, y, x."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        size = np.asarray(vsize_xyz, np.float32)[::-1]
        limits = np.asarray(coors_range_xyz, np.float32)
        self.ndim: int = getattr(self, "ndim", len(size))
        if (size.shape, limits.shape) != ((self.ndim,), (2 * self.ndim,)) or not (size > 0).all():
            raise SpcliError(
                f"vsize_xyz is {list(vsize_xyz)} and coors_range_xyz is {list(coors_range_xyz)}",
                f"Give {self.ndim} positive sizes, and {self.ndim} lower and then upper limits.",
            )
        low, high = limits.reshape(2, -1)[:, ::-1]
        cells = np.floor(((high - low) / size).astype(np.float64) + 0.5)
        if not ((cells >= 1) & (cells <= INT32_MAX)).all():
            raise SpcliError(f"the range holds {cells[::-1].tolist()} voxels along its axes")
        self.vsize, self.coors_range = size.tolist(), [*low.tolist(), *high.tolist()]
        self.grid_size: list[int] = cells.astype(int).tolist()
        self.num_point_features, self.device = num_point_features, torch.device(device)
        self.max_num_voxels = max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel

    def _cells(self, points: Array) -> tuple[Array, Array]:
        """The points inside the grid, and the cell of each."""
        if points.shape[1:] != (self.num_point_features,) or points.dtype.char not in "fd":
            raise SpcliError(
                f"the points are {list(points.shape)} of {points.dtype}",
                f"They must be [N, {self.num_point_features}] of float32 or float64.",
            )
        position = np.ascontiguousarray(points[:, self.ndim - 1 :: -1].T)
        low, size = np.array([self.coors_range[: self.ndim], self.vsize], np.float32)[..., None]
        with np.errstate(over="ignore", invalid="ignore"):
            cells = np.floor((position - low) / size)
        inside = ((cells >= 0) & (cells < np.array(self.grid_size)[:, None])).all(axis=0)
        return np.flatnonzero(inside), cells.compress(inside, axis=1).astype(np.int32).T

    def _voxelize(self, points: Array, empty_mean: bool) -> tuple[Array, Array, Array, Array]:
        """Voxels are ordered by their first point. A full voxel drops its later points."""
        inside, cells = self._cells(points)
        order = site_order(cells)
        is_first = ~repeated_rows(cells[order])
        starts, group = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        kept = np.argsort(order[starts])[: self.max_num_voxels]
        voxel_of_group = np.full(len(starts), -1)
        voxel_of_group[kept] = np.arange(len(kept))
        voxel, slot = voxel_of_group[group], np.arange(len(order)) - starts[group]
        point_voxel = np.full(len(points), -1, np.int64)
        point_voxel[inside[order]] = voxel

        slots = self.max_num_points_per_voxel
        stored = (voxel >= 0) & (slot < slots)
        voxels = np.zeros((len(kept), slots, points.shape[1]), np.float32)
        voxels[voxel[stored], slot[stored]] = points.take(inside[order[stored]], axis=0)
        counts = np.bincount(voxel[stored], minlength=len(kept)).astype(np.int32)
        if empty_mean:
            means = voxels.sum(axis=1, keepdims=True) / counts[:, None, None].astype(np.float32)
            voxels = np.where((np.arange(slots) < counts[:, None])[..., None], voxels, means)
        return voxels, np.ascontiguousarray(cells[order[starts[kept]]]), counts, point_voxel


class PointToVoxel(_Voxelizer):
    """The voxelizer for torch tensors. Each call starts empty, whatever `clear_voxels` says."""

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """The voxels' points, their coordinates and their counts of points."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    @eager
    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """As calling the voxelizer, plus each point's voxel, or -1."""
        arrays = self._voxelize(pc.numpy(force=True), empty_mean)
        return tuple(torch.from_numpy(array).to(self.device) for array in arrays)


class _ForArrays(_Voxelizer):
    def point_to_voxel(self, points: cumm.Tensor, clear_voxels: bool = True) -> tuple[Any, ...]:
        return tuple(map(cumm.Tensor, self._voxelize(points.numpy_view(), False)[:3]))

    def point_to_voxel_empty_mean(
        self, points: cumm.Tensor, clear_voxels: bool = True
    ) -> tuple[Any, ...]:
        return tuple(map(cumm.Tensor, self._voxelize(points.numpy_view(), True)[:3]))


CLASSES = for_each_ndim(__name__, "Point2VoxelCPU", _ForArrays)


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    filler = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, filler])[pc_voxel_id.to(seg_res_features.device)]
