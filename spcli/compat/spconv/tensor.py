"""spconv's tensor, and what its layers record in it under their `indice_key`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from spcli.compat.rows import RowIndex, add_by_site
from spcli.compat.stand_ins import refuse_attribute, warn_once
from spcli.data.geometry import Geometry
from spcli.data.tensor import Array, group_rows
from spcli.errors import SpcliError, sizes
from spcli.nn.torch_integration import FxConstructible, eager


def expand_nd(ndim: int, val: Any) -> list[int]:
    values = [int(each) for each in val] if np.ndim(val) else [int(val)] * ndim
    if len(values) != ndim:
        raise SpcliError(f"{values} has {len(values)} numbers, but the layer has {ndim} axes")
    return values


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of this shape, with `updates` at the positions that the rows of `indices` give."""
    result, positions = updates.new_zeros(shape), tuple(indices.long().movedim(-1, 0))
    return result.index_put_(positions, updates.view(result[positions].shape))


@dataclass(eq=False)
class IndiceData:
    """What a layer records under its `indice_key`. `rows` keeps its kernel map alive."""

    indices: Tensor
    out_indices: Tensor
    spatial_shape: list[int]
    out_spatial_shape: list[int]
    is_subm: bool
    geometry: Geometry
    rows: tuple[RowIndex | None, RowIndex | None]

    @property
    def ksize(self) -> list[int]:
        return list(self.geometry.kernel)

    @property
    def indice_pair_num(self) -> Tensor:
        """The pairs at each kernel offset. As in spconv, a submanifold box counts only half."""
        source, target = (RowIndex.of(each) for each in (self.indices, self.out_indices))
        counts = self.indices.new_tensor(source.count_pairs(target, self.geometry)).int()
        if self.is_subm and not self.geometry.offsets:
            counts[len(counts) // 2 :] = 0
        return counts

    def __getattr__(self, name: str) -> Any:
        if name in ("stride", "padding", "dilation"):
            return list(getattr(self.geometry, name))
        return refuse_attribute("IndiceData", name)


class SparseConvTensor(FxConstructible):
    """Rows are in the caller's order. As in spconv 1, `features` can be assigned."""

    # Code copies these from one tensor to another, and nothing here reads them.
    thrust_allocator = int8_scale = _timer = None
    is_quantized = False

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[Any],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: object = None,
    ) -> None:
        self.spatial_shape = [int(size) for size in spatial_shape]
        if features.ndim != 2 or indices.shape[1:] != (1 + len(self.spatial_shape),):
            raise SpcliError(
                f"features is {list(features.shape)}, indices is {list(indices.shape)} and "
                f"spatial_shape is {self.spatial_shape}",
                "They must be [N, channels], [N, 1 + axes] and one size for each axis.",
            )
        self._features, self.indices, self.batch_size = features, indices, batch_size
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num = _NO_GRID if grid is None else grid, voxel_num
        self.benchmark, self.force_algo = benchmark, force_algo
        self.benchmark_record: dict[str, Any] = {}
        self.held_rows: RowIndex | None = None  # Keeps the kernel maps of these sites alive.

    @classmethod
    def from_dense(cls, x: Tensor) -> Self:
        """From [batch, *shape, channels]. A site is wherever any channel is not zero."""
        if x.is_sparse:  # Then the sites are those that it stores.
            x = x.coalesce()
            return cls(x.values(), x.indices().T.int().contiguous(), x.shape[1:-1], x.shape[0])
        present = x.ne(0).any(dim=-1)
        return cls(x[present], present.nonzero().int().contiguous(), x.shape[1:-1], x.shape[0])

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, values: Tensor) -> None:
        self._features = values

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @property
    def sparity(self) -> float:
        return len(self.indices) / self.spatial_size / self.batch_size

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self._features)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        result = object.__new__(SparseConvTensor)
        result.__dict__.update(self.__dict__)
        result.features, result.spatial_shape = feature, list(self.spatial_shape)
        return result

    def on_rows(self, features: Tensor, rows: RowIndex, shape: Iterable[int]) -> "SparseConvTensor":
        """A tensor of the same batch on other sites."""
        result = self.replace_feature(features)
        result.indices, result.held_rows, result.spatial_shape = rows.coords, rows, list(shape)
        return result

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        result = self.replace_feature(self.features[valid_indices])
        result.indices, result.indice_dict = self.indices[valid_indices], {}
        return result

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self.features)

    def find_indice_pair(self, key: object) -> IndiceData | None:
        return self.indice_dict.get(key)

    def rows(self) -> RowIndex:
        """The index of `indices` as they are now, on the device of the features."""
        indices, features = self.indices, self._features
        if indices.shape[0] != features.shape[0]:
            raise SpcliError(f"indices has {len(indices):,} rows, but features {len(features):,}")
        if indices.get_device() != features.get_device():
            indices = indices.to(features.device)
        self.held_rows = rows = RowIndex.of(indices)
        return rows

    def count_outside(self, rows: RowIndex) -> int:
        """How many rows lie outside the declared batch and shape. If any do, this warns."""
        limits = self.batch_size, *self.spatial_shape
        if rows.is_within(limits):
            return 0
        count = len(rows.coords) - int(self._inside(rows.host_coords).sum())
        lowest, highest = map(list, rows.limits)
        warn_once(
            "outside",
            f"{count:,} of {len(rows.coords):,} sites lie outside the spatial_shape "
            f"{sizes(self.spatial_shape)} with batch_size {self.batch_size}: the indices run from "
            f"{lowest} to {highest}, and a size must be above every index",
        )
        return count

    def _inside(self, coords: Array) -> Array:
        limits = [int(size) for size in (self.batch_size, *self.spatial_shape)]
        return np.asarray(((coords >= 0) & (coords < limits)).all(axis=1))

    @eager
    def dense(self, channels_first: bool = True) -> Tensor:
        """The dense grid. The last duplicate row wins, and rows outside the shape are dropped."""
        indices, features = self.indices.to(self.features.device), self.features
        if len(self.spatial_shape) <= 4 and (
            self.count_outside(rows := self.rows()) or rows.duplicates
        ):
            inside = np.flatnonzero(self._inside(rows.host_coords))[::-1]
            last = group_rows(rows.host_coords[inside])[0]
            indices, features = indices[inside[last]], features[inside[last]]
        shape = [self.batch_size, *self.spatial_shape]
        shape.insert(1 if channels_first else len(shape), features.shape[1])
        grid = features.new_zeros(shape)
        (grid.movedim(1, -1) if channels_first else grid)[tuple(indices.long().T)] = features
        return grid

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        """The sum by coordinate. Where the sites differ, it lies on their union."""
        if isinstance(other, Tensor):
            return self.replace_feature(self.features + other)
        if not isinstance(other, SparseConvTensor):
            return NotImplemented
        if other.indices is self.indices:  # The usual case, which torch.compile can trace.
            return self.replace_feature(self.features + other.features)
        return self._add_by_coordinate(other)

    @eager
    def _add_by_coordinate(self, other: "SparseConvTensor") -> "SparseConvTensor":
        if (aligned := self.features_of(other)) is not None:
            return self.replace_feature(self.features + aligned)
        if len(self.indices) == len(other.indices):
            warn_once("by row", _BY_COORDINATE)
        return add_on_union(self, other)

    __radd__ = __add__

    def features_of(self, other: "SparseConvTensor") -> Tensor | None:
        """The other's features in the order of these rows, or None if its sites differ."""
        if other.indices is self.indices or torch.equal(self.indices.long(), other.indices.long()):
            return other.features
        mine, theirs = self.rows(), other.rows()
        if mine.duplicates or theirs.duplicates or not mine.has_sites_of(theirs):
            return None
        warn_once("by row", _BY_COORDINATE)
        return mine.unsort(theirs.sort(other.features))

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"


_NO_GRID = torch.empty(0)
_BY_COORDINATE = (
    "two tensors with different indices were joined by coordinate, where spconv would go by row"
)


@eager
def add_on_union(*tensors: SparseConvTensor) -> SparseConvTensor:
    """The sum on the sorted union of the sites. Inverse convolutions still work on the result."""
    shapes = [list(tensor.spatial_shape) for tensor in tensors]
    widths = {tensor.features.shape[1] for tensor in tensors}
    if len(widths) > 1 or len({len(shape) for shape in shapes}) > 1:
        found = ", ".join(f"{t.features.shape[1]} on {sizes(t.spatial_shape)}" for t in tensors)
        raise SpcliError(f"tensors are added whose channels or axes differ: {found}")
    if any(shape != shapes[0] for shape in shapes):
        warn_once("shapes", f"tensors of different shapes were added by coordinate: {shapes}")
    rows, features = add_by_site([(tensor.rows(), tensor.features) for tensor in tensors])
    result = tensors[0].on_rows(features, rows, map(max, zip(*shapes, strict=True)))
    result.batch_size = max(tensor.batch_size for tensor in tensors)
    result.indice_dict = {key: data for t in tensors[::-1] for key, data in t.indice_dict.items()}
    return result
