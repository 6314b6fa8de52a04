"""The coordinate manager, which holds the maps that tensors name by their keys.

Keys matter to results: a layer reuses the map that already has the key of its output.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spcli.compat.minkowski.maps import CoordinateMap, first_seen, floor_to_int, voxel_corners
from spcli.compat.minkowski.settings import (
    KernelGenerator,
    MinkowskiAlgorithm,
    RegionType,
    convert_to_int_list,
)
from spcli.compat.minkowski.windows import Region, Window
from spcli.data.tensor import Shape
from spcli.errors import SpcliError


class CoordinateMapKey:
    """A tensor stride and a name. Made from a number of columns, it waits for `set_key`."""

    def __init__(self, tensor_stride: int | Sequence[int], string_id: str = "") -> None:
        self._key: tuple[Shape, str] | None = None
        if isinstance(tensor_stride, int):
            self._columns = tensor_stride
        else:
            self._columns, self._key = 1 + len(tensor_stride), (tuple(tensor_stride), string_id)

    def set_key(self, tensor_stride: Sequence[int], string_id: str) -> None:
        self._key = tuple(tensor_stride), string_id

    def is_key_set(self) -> bool:
        return self._key is not None

    def get_key(self) -> tuple[list[int], str]:
        if self._key is None:
            raise SpcliError("the CoordinateMapKey has not been set")
        return list(self._key[0]), self._key[1]

    def get_tensor_stride(self) -> list[int]:
        return self.get_key()[0]

    def get_coordinate_size(self) -> int:
        return self._columns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self._key == other._key and bool(self._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        stride, name = self._key or ((), "")
        return f"coordinate map key:{list(stride)}:{name}".rstrip(":")


Maps = dict[CoordinateMapKey, CoordinateMap]


def _add(maps: Maps, added: CoordinateMap, name: str = "") -> CoordinateMapKey:
    """Store a map under this name, or under a new one if that is taken."""
    key, number = CoordinateMapKey(added.stride, name), len(maps)
    while key in maps:
        key, number = CoordinateMapKey(added.stride, f"{name}-{number}".lstrip("-")), number + 1
    maps[key] = added
    return key


class CoordinateManager:
    """The maps of sites and of fields' points, for tensors of `D` axes."""

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: object = None,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
    ) -> None:
        if D < 1:
            raise SpcliError(f"D={D} must be the number of axes, such as 3")
        self.D, self.minkowski_algorithm = D, minkowski_algorithm or MinkowskiAlgorithm.DEFAULT
        self._sites: Maps = {}
        self._fields: Maps = {}
        self._origins: dict[Shape, CoordinateMapKey] = {}

    def sites(self, key: Any) -> CoordinateMap:
        """The map of sites with this key, or the first with this tensor stride."""
        return self._look_up(self._sites, key)

    def field(self, key: Any) -> CoordinateMap:
        """As `sites`, for a field's points."""
        return self._look_up(self._fields, key)

    def sites_or_field(self, key: CoordinateMapKey) -> CoordinateMap:
        return self._look_up(self._sites if key in self._sites else self._fields, key)

    def _look_up(self, maps: Maps, key: Any) -> CoordinateMap:
        if isinstance(key, CoordinateMapKey):
            found = maps.get(key)
        else:
            found = next((m for m in maps.values() if m.stride == self._steps(key)), None)
        if found is None:
            raise SpcliError(f"the coordinate manager has no map for {key}")
        return found

    def _steps(self, steps: Any) -> Shape:
        return tuple(convert_to_int_list(steps, self.D))

    def _check_columns(self, coordinates: Tensor) -> None:
        if coordinates.shape[1:] != (1 + self.D,):
            raise SpcliError(
                f"the coordinates are {list(coordinates.shape)}, not [N, 1 + {self.D}]"
            )

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: Any = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """The new map's key, the first row at each of its sites, and the site of each row."""
        self._check_columns(coordinates)
        sites, rows = CoordinateMap.inserted(floor_to_int(coordinates), self._steps(tensor_stride))
        return _add(self._sites, sites, string_id), rows

    def insert_field(
        self, coordinates: Tensor, tensor_stride: Any, string_id: str = ""
    ) -> CoordinateMapKey:
        self._check_columns(coordinates)
        points = coordinates.detach().to(torch.float32, copy=True)
        return _add(self._fields, CoordinateMap(points, self._steps(tensor_stride)), string_id)

    def field_to_sparse_insert_and_map(
        self,
        field_map_key: CoordinateMapKey,
        sparse_tensor_stride: Any,
        sparse_tensor_string_id: str = "",
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        points, stride = self.field(field_map_key), self._steps(sparse_tensor_stride)
        corners = voxel_corners(points.coords, stride)
        key, rows = self.insert_and_map(corners, stride, sparse_tensor_string_id)
        points.voxels[self._sites[key]] = rows[1]
        return key, rows

    def _reuse_or_add(
        self, stride: Shape, name: str, make: Callable[[], CoordinateMap]
    ) -> CoordinateMapKey:
        key = CoordinateMapKey(stride, name)
        return key if key in self._sites else _add(self._sites, make(), name)

    def stride(
        self, coordinate_map_key: CoordinateMapKey, stride: Any, string_id: str = ""
    ) -> CoordinateMapKey:
        """The key of the coarser voxels that hold these sites."""
        fine, steps = self.sites(coordinate_map_key), self._steps(stride)
        coarse = tuple(a * b for a, b in zip(fine.stride, steps, strict=True))
        name = string_id or coordinate_map_key.get_key()[1]
        return self._reuse_or_add(coarse, name, lambda: fine.coarser(steps))

    def output_key(self, key: CoordinateMapKey, region: Region, expands: bool) -> CoordinateMapKey:
        """The key of a layer's result. A transposed layer makes sites only if it finds none."""
        source = self.sites(key)
        if expands:
            return _add(self._sites, region.grow(source))
        if not region.transposed:
            return key if max(region.stride) == 1 else self.stride(key, region.stride)
        return self._reuse_or_add(
            region.stride_after(source.stride), "", lambda: region.grow(source)
        )

    def prune(self, key: CoordinateMapKey, rows: Tensor) -> CoordinateMapKey:
        """The key of a new map with only these rows."""
        whole = self.sites(key)
        kept = CoordinateMap(whole.coords.index_select(0, rows), whole.stride, whole)
        return _add(self._sites, kept, "pruned")

    def union_map(
        self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey
    ) -> list[Tensor]:
        """Set `out_key` to the union. For each input: its rows, and their rows in the union."""
        parts = [self.sites(key) for key in in_keys]
        stride = tuple(map(min, zip(*(part.stride for part in parts), strict=True)))
        coords = torch.cat([part.coords for part in parts])
        first_rows, site_of_row = first_seen(coords)
        union = CoordinateMap(coords.index_select(0, first_rows), stride)
        union.samples = tuple(sorted({sample for part in parts for sample in part.samples}))
        out_key.set_key(*_add(self._sites, union, "merge").get_key())
        places = torch.split(site_of_row, list(map(len, parts)))
        return [torch.stack([torch.arange(len(p), device=p.device), p]) for p in places]

    def origin_of(self, source: CoordinateMap) -> CoordinateMapKey:
        """The key of a map with one site for each sample, at tensor stride 0."""
        samples, zeros = source.samples, (0,) * self.D
        if samples not in self._origins:
            coords = source.coords.new_zeros(len(samples), 1 + self.D, dtype=torch.int32)
            coords[:, 0] = coords.new_tensor(samples)
            self._origins[samples] = _add(self._sites, CoordinateMap(coords, zeros, source))
        return self._origins[samples]

    def origin(self) -> CoordinateMapKey:
        if not (maps := self._sites or self._fields):
            raise SpcliError("the coordinate manager holds no coordinates")
        return self.origin_of(next(iter(maps.values())))

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The batch indices, and the rows of each."""
        sites = self.sites(key)
        return torch.tensor(sites.samples, device=sites.coords.device), list(sites.rows_by_batch)

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        return len(self.sites_or_field(coordinate_map_key))

    def get_coordinates(self, coords_key_or_tensor_strides: Any) -> Tensor:
        return self.sites(coords_key_or_tensor_strides).coords.clone()

    def get_coordinate_field(self, coords_key_or_tensor_strides: Any) -> Tensor:
        return self.field(coords_key_or_tensor_strides).coords.clone()

    def stride_map(self, in_key: Any, stride_key: Any) -> tuple[Tensor, Tensor]:
        """The fine rows, and the coarse row that holds each."""
        coarse_rows = self.sites(in_key).voxels_in(self.sites(stride_key))
        fine_rows = (coarse_rows >= 0).nonzero()[:, 0]
        return fine_rows, coarse_rows[fine_rows]

    def kernel_map(
        self,
        in_key: Any,
        out_key: Any,
        stride: Any = 1,
        kernel_size: Any = 3,
        dilation: Any = 1,
        region_type: Any = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each kernel offset that has pairs: their input and output rows, as [2, pairs]."""
        window = kernel_size, stride, dilation, is_transpose, region_type, region_offset
        region = Region.of(KernelGenerator(*window, dimension=self.D), is_transpose, is_pool)
        listed = Window(region, self.sites(in_key), self.sites(out_key)).pairs()
        pairs = [torch.stack(pair).int() for pair in listed]
        if region.tiles:
            pairs = [torch.cat(pairs, dim=1)]
        return {offset: pair for offset, pair in enumerate(pairs) if pair.numel()}

    get_kernel_map = kernel_map

    def interpolation_map_weight(self, key: Any, samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        site_rows, point_rows, weights = self.sites(key).corners_around(samples)
        return site_rows.int(), point_rows.int(), weights

    def __repr__(self) -> str:
        maps = (*self._sites.items(), *self._fields.items())
        lines = "".join(f"\t{key}: {len(each)} rows\n" for key, each in maps)
        return f"CoordinateManager(\n{lines})"
