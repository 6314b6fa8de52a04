"""`SparseTensor` and `TensorField`: features on a coordinate map of sites, or of points."""

import operator
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from spcli.compat.minkowski.manager import CoordinateManager, CoordinateMapKey
from spcli.compat.minkowski.maps import CoordinateMap, cell_corners, reduce_rows, take_rows
from spcli.compat.minkowski.settings import SparseTensorOperationMode
from spcli.compat.minkowski.settings import SparseTensorQuantizationMode as Quantization
from spcli.errors import SpcliError
from spcli.nn.torch_integration import FxConstructible, eager

_REDUCTIONS = {"UNWEIGHTED_AVERAGE": "mean", "UNWEIGHTED_SUM": "sum", "MAX_POOL": "max"}


class _Sharing:
    """Whether tensors that are given no manager share one, and that manager."""

    mode: Any = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
    manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: Any) -> None:
    _Sharing.mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> Any:
    return _Sharing.mode


def set_global_coordinate_manager(coordinate_manager: CoordinateManager) -> None:
    _Sharing.manager = coordinate_manager


def global_coordinate_manager() -> CoordinateManager | None:
    return _Sharing.manager


def clear_global_coordinate_manager() -> None:
    _Sharing.manager = None


def _default_manager(axes: int) -> CoordinateManager:
    if _Sharing.mode != SparseTensorOperationMode.SHARE_COORDINATE_MANAGER:
        return CoordinateManager(axes)
    _Sharing.manager = _Sharing.manager or CoordinateManager(axes)
    return _Sharing.manager


def _read_only(path: str) -> Any:
    return property(attrgetter(path))


def _operator(function: Callable[[Tensor, Any], Tensor]) -> Callable[..., Any]:
    def method(self: "BaseTensor", other: Any) -> Any:
        if not isinstance(other, BaseTensor):
            return self.with_features(function(self.F, other))
        if isinstance(self, SparseTensor) and self.coordinate_key != other.coordinate_key:
            return combine_on_union([self, other], function)
        return self.with_features(function(self.F, self.features_of(other)))

    return method


def _operator_in_place(function: Callable[[Tensor, Any], Tensor]) -> Callable[..., Any]:
    def method(self: "BaseTensor", other: Any) -> Any:
        function(self.F, self.features_of(other) if isinstance(other, BaseTensor) else other)
        return self

    return method


class BaseTensor(FxConstructible):
    """Scripts also read and assign `_F`, `_C` and `_manager`, and read other private names."""

    default_quantization: ClassVar[Any]

    F: Tensor = _read_only("_F")
    features: Tensor = _read_only("_F")
    coordinates: Tensor = _read_only("C")
    D: int = _read_only("_manager.D")
    _D: int = _read_only("_manager.D")
    dimension: int = _read_only("_manager.D")
    coordinate_manager: CoordinateManager = _read_only("_manager")
    coordinate_key: CoordinateMapKey
    sites: CoordinateMap  # The map that the key names. MinkowskiEngine has no such attribute.
    shape, dtype, device = map(_read_only, ("_F.shape", "_F.dtype", "_F.device"))
    size, get_device, requires_grad = map(
        _read_only, ("_F.size", "_F.get_device", "_F.requires_grad")
    )
    decomposition_permutations: list[Tensor] = _read_only("_batchwise_row_indices")

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Any = None,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise SpcliError("features must be a torch tensor of shape [N, channels]")
        self._F = features if device is None else features.to(device)
        self._C: Tensor | None = None
        is_default = quantization_mode is None
        self.quantization_mode = self.default_quantization if is_default else quantization_mode
        if coordinates is None and coordinate_map_key and coordinate_manager:
            self._manager, self.coordinate_key = coordinate_manager, coordinate_map_key
        elif isinstance(coordinates, Tensor) and coordinate_map_key is None:
            coordinates = coordinates if device is None else coordinates.to(device)
            if coordinates.shape[:-1] != features.shape[:1] or coordinates.device != self.device:
                raise SpcliError(
                    f"coordinates of shape {list(coordinates.shape)} on {coordinates.device} do "
                    f"not fit features of shape {list(features.shape)} on {self.device}"
                )
            self._manager = coordinate_manager or _default_manager(coordinates.shape[1] - 1)
            self._insert(coordinates, tensor_stride)
        else:
            raise SpcliError("pass coordinates as a torch tensor, or else a key and its manager")
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    def _insert(self, coordinates: Tensor, tensor_stride: Any) -> None:
        raise NotImplementedError

    def with_features(self, features: Tensor) -> Any:
        """A tensor of this kind on the same map."""
        raise NotImplementedError

    def features_of(self, other: "BaseTensor") -> Tensor:
        """The features of a tensor that is to be combined with this one row by row."""
        _shared_manager([self, other])
        if other.coordinate_key != self.coordinate_key:
            keys = f"{self.coordinate_key} and {other.coordinate_key}"
            raise SpcliError(f"the tensors must have the same coordinate map key, and have {keys}")
        return other.F

    @property
    def C(self) -> Tensor:
        """The tensor's own copy, so changing it in place changes no layer's result."""
        if self._C is None:
            self._C = self.sites.coords.clone()
        return self._C

    @property
    def tensor_stride(self) -> list[int]:
        return self.coordinate_key.get_tensor_stride()

    @property
    def _batchwise_row_indices(self) -> list[Tensor]:
        return list(self.sites.rows_by_batch)

    def coordinates_at(self, batch_index: int) -> Tensor:
        return self.C[self.sites.rows_by_batch[batch_index], 1:]

    def features_at(self, batch_index: int) -> Tensor:
        return self._F[self.sites.rows_by_batch[batch_index]]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        return [self.C[rows, 1:] for rows in self.sites.rows_by_batch]

    @property
    def decomposed_features(self) -> list[Tensor]:
        return [self._F[rows] for rows in self.sites.rows_by_batch]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def requires_grad_(self, requires_grad: bool = True) -> None:
        self._F.requires_grad_(requires_grad)

    def float(self) -> Self:
        self._F = self._F.float()
        return self

    def double(self) -> Self:
        self._F = self._F.double()
        return self

    def detach(self) -> Self:
        self._F = self._F.detach()
        return self

    def __len__(self) -> int:
        return len(self._F)

    __add__, __iadd__ = _operator(operator.add), _operator_in_place(operator.iadd)
    __sub__, __isub__ = _operator(operator.sub), _operator_in_place(operator.isub)
    __mul__, __imul__ = _operator(operator.mul), _operator_in_place(operator.imul)
    __truediv__, __pow__ = _operator(operator.truediv), _operator(operator.pow)

    def __repr__(self) -> str:
        parts = f"coordinates={self.C}\n  features={self.F}\n  {self.coordinate_key}"
        return f"{type(self).__name__}(\n  {parts})"


def _shared_manager(tensors: Sequence[BaseTensor]) -> CoordinateManager:
    if len({isinstance(each, SparseTensor) for each in tensors}) > 1:
        raise SpcliError("a SparseTensor cannot be combined with a TensorField")
    if len({each.coordinate_manager for each in tensors}) > 1:
        raise SpcliError(
            "the tensors have different coordinate managers",
            "Pass the first one's coordinate_manager when you make the others.",
        )
    return tensors[0].coordinate_manager


@eager
def combine_on_union(
    tensors: Sequence[BaseTensor], function: Callable[[Tensor, Tensor], Tensor]
) -> "SparseTensor":
    """Start from the first tensor, and apply each other at its own sites only."""
    manager, key = _shared_manager(tensors), CoordinateMapKey(1 + tensors[0].D)
    _, *places = manager.union_map([each.coordinate_key for each in tensors], key)
    first = tensors[0].F  # The union starts with its rows.
    result = torch.nn.functional.pad(first, (0, 0, 0, manager.size(key) - len(first)))
    for (_, rows), other in zip(places, tensors[1:], strict=True):
        result = result.index_copy(0, rows, function(result.index_select(0, rows), other.F))
    return SparseTensor(result, coordinate_map_key=key, coordinate_manager=manager)


def _quantize(features: Tensor, first_rows: Tensor, site_of_row: Tensor, mode: Any) -> Tensor:
    """One row for each site. RANDOM_SUBSAMPLE takes the first, as MinkowskiEngine does on a CPU."""
    if len(first_rows) == len(site_of_row):
        is_shared = mode == Quantization.NO_QUANTIZATION
        return features if is_shared else features.clone(memory_format=torch.contiguous_format)
    if mode.name in _REDUCTIONS:
        return reduce_rows(features, site_of_row, len(first_rows), _REDUCTIONS[mode.name])
    if mode != Quantization.RANDOM_SUBSAMPLE:
        raise SpcliError(f"the coordinates have duplicate sites, which {mode.name} does not merge")
    return features.index_select(0, first_rows)


def spmm(
    rows: Tensor,
    cols: Tensor,
    vals: Tensor,
    size: Sequence[int],
    mat: Tensor,
    *_: object,
    **__: object,
) -> Tensor:
    """A sparse matrix times `mat`. Further arguments choose a CUDA algorithm."""
    return reduce_rows(mat, rows.long(), size[0], "sum", cols, vals)


class SparseTensor(BaseTensor):
    """Features at distinct integer sites, which keep the order in which they are first given."""

    default_quantization = Quantization.RANDOM_SUBSAMPLE
    coordinate_map_key: CoordinateMapKey = _read_only("coordinate_key")

    @eager
    def _insert(self, coordinates: Tensor, tensor_stride: Any) -> None:
        self.coordinate_key, rows = self._manager.insert_and_map(coordinates, tensor_stride)
        self.unique_index, self.inverse_mapping = rows
        self._F = _quantize(self._F, *rows, self.quantization_mode)

    @property
    def sites(self) -> CoordinateMap:  # type: ignore[override]
        return self._manager.sites(self.coordinate_key)

    def with_features(
        self, features: Tensor, key: CoordinateMapKey | None = None
    ) -> "SparseTensor":
        """With `key`, the result is on another map of the same manager."""
        return SparseTensor(features, None, 1, key or self.coordinate_key, self._manager)

    def _cells(self, lowest: Tensor, contract: bool) -> Tensor:
        """The sites as indices from `lowest`, with the batch first."""
        coords = self.C.long()
        stride = coords.new_tensor(self.tensor_stride).clamp(min=1)
        lowest = lowest.to(coords.device)
        coords[:, 1:] -= lowest
        if (lowest % stride).any() or (coords < 0).any():
            raise SpcliError(
                f"the lowest coordinates, {lowest.flatten().tolist()}, must be multiples of the "
                f"tensor stride {self.tensor_stride}, with no site below them",
                "Pass them as min_coordinate to dense(), or as min_coords to sparse().",
            )
        coords[:, 1:] //= stride if contract else 1
        return coords

    def dense(
        self,
        shape: Sequence[int] | None = None,
        min_coordinate: Any = None,
        contract_stride: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """[batch, channels, *axes], the lowest coordinates, and the tensor stride.

        Without `min_coordinate` the grid starts at zero, whatever lowest coordinates are returned.
        """
        lowest = torch.as_tensor(0 if min_coordinate is None else min_coordinate).int()
        lowest = lowest.to(self.device).expand(1, self.D)
        cells = self._cells(lowest, contract_stride)
        if shape is None and not len(self):
            raise SpcliError("dense() needs a shape for a tensor without sites")
        sizes = (cells.amax(dim=0) + 1).tolist() if shape is None else [shape[0], *shape[2:]]
        dense = self._F.new_zeros(sizes[0], self.shape[1], *sizes[1:])
        dense.movedim(1, -1)[cells.unbind(dim=1)] = self._F
        if min_coordinate is None and len(self):
            lowest = self.C[:, 1:].amin(dim=0, keepdim=True)
        return dense, lowest, torch.IntTensor(self.tensor_stride)

    def sparse(
        self,
        min_coords: Tensor | None = None,
        max_coords: Tensor | None = None,
        contract_coords: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Torch's COO tensor [batch, *axes, channels], the lowest coordinates, and the stride."""
        stride = torch.IntTensor(self.tensor_stride)
        lowest = (self.C[:, 1:].amin(dim=0) if min_coords is None else min_coords).reshape(1, -1)
        cells = self._cells(lowest, contract_coords)
        steps = stride.to(lowest) if contract_coords else 1
        sizes = (cells.amax(dim=0) + 1).tolist()
        if max_coords is not None:
            sizes[1:] = ((max_coords - lowest) // steps + 1)[0].tolist()
        size = *sizes, self.shape[1]
        return (
            torch.sparse_coo_tensor(cells.T, self._F, size, check_invariants=True),
            lowest // steps,
            stride,
        )

    @eager
    def slice(self, X: BaseTensor) -> "TensorField":
        """Each point that `X` was made from gets the features of its voxel, or zeros."""
        manager = self._manager
        if isinstance(X, TensorField):
            return X.with_features(take_rows(self._F, X.sites.voxels_in(self.sites)))
        assert isinstance(X, SparseTensor)
        features, rows = X.features_of(self), X.inverse_mapping
        mode = self.quantization_mode
        return TensorField(features[rows], self.C[rows], 1, None, manager, mode)

    def cat_slice(self, X: BaseTensor) -> "TensorField":
        """As `slice`, followed by the channels of `X`."""
        sliced = self.slice(X)
        own = X.F[X.inverse_mapping] if isinstance(X, SparseTensor) else X.F
        return sliced.with_features(torch.cat([sliced.F, own], dim=1))

    @eager
    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Linear interpolation, in which an absent site counts as zero."""
        return interpolate(self._F, query_coordinates, self.coordinate_key, self._manager)[0]

    def interpolate(self, X: "TensorField") -> "TensorField":
        return X.with_features(self.features_at_coordinates(X.C))


def interpolate(
    features: Tensor, points: Tensor, key: CoordinateMapKey, manager: CoordinateManager
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The features at the points, and the sites' rows, points' rows and weights that gave them."""
    manager.sites(key).check_rows(features)
    site_rows, point_rows, weights = manager.interpolation_map_weight(key, points)
    result = spmm(point_rows, site_rows, weights, [len(points)], features)
    return result, site_rows, point_rows, weights


class TensorField(BaseTensor):
    """Features at points with real coordinates, several of which may share a voxel."""

    default_quantization = Quantization.UNWEIGHTED_AVERAGE
    coordinate_field_map_key: CoordinateMapKey = _read_only("coordinate_key")

    def __init__(self, *args: Any, coordinate_field_map_key: Any = None, **kwargs: Any) -> None:
        if coordinate_field_map_key is not None:
            kwargs["coordinate_map_key"] = coordinate_field_map_key
        super().__init__(*args, **kwargs)

    def _insert(self, coordinates: Tensor, tensor_stride: Any) -> None:
        self.coordinate_key = self._manager.insert_field(coordinates, tensor_stride)
        self._C = coordinates

    @property
    def sites(self) -> CoordinateMap:  # type: ignore[override]
        return self._manager.field(self.coordinate_key)

    def with_features(self, features: Tensor) -> "TensorField":
        key, mode = self.coordinate_key, self.quantization_mode
        return TensorField(features, None, 1, key, self._manager, mode)

    @eager
    def sparse(
        self, tensor_stride: Any = 1, coordinate_map_key: Any = None, quantization_mode: Any = None
    ) -> SparseTensor:
        """Merge the points of each voxel. With a key, points outside its voxels are left out."""
        manager, key, features = self._manager, coordinate_map_key, self._F
        mode = self.quantization_mode if quantization_mode is None else quantization_mode
        self.sites.check_rows(features)
        if mode.name not in (*_REDUCTIONS, "RANDOM_SUBSAMPLE"):
            raise SpcliError(f"sparse() cannot merge points by {mode.name}")
        if key is None:
            key, rows = manager.field_to_sparse_insert_and_map(self.coordinate_key, tensor_stride)
            return SparseTensor(_quantize(features, *rows, mode), None, 1, key, manager)
        voxels, count = self.inverse_mapping(key), manager.size(key)
        points = (voxels >= 0).nonzero()[:, 0]
        if mode.name in _REDUCTIONS:
            merged = reduce_rows(features, voxels[points], count, _REDUCTIONS[mode.name], points)
        else:
            first = points.new_full([count], -1)
            merged = take_rows(
                features,
                first.scatter_reduce(0, voxels[points], points, "amin", include_self=False),
            )
        return SparseTensor(merged, None, 1, key, manager)

    @eager
    def splat(self) -> SparseTensor:
        """Share each point's features among the corners of its voxel, by linear weights."""
        manager, points = self._manager, self.C
        key, _ = manager.insert_and_map(cell_corners(points, (1,) * self.D).flatten(0, 1))
        pairs = manager.interpolation_map_weight(key, points)
        return SparseTensor(spmm(*pairs, [manager.size(key)], self._F), None, 1, key, manager)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        """The row of each point's voxel in that map, or -1."""
        return self.sites.voxels_in(self._manager.sites(sparse_tensor_map_key))
