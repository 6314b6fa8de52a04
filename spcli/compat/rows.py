"""Mapping a script's rows, which come in any order and may repeat, to the core's sorted sites."""
# ruff: noqa: SLF001 (One RowIndex reads the order of another.)

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from spcli.backends.protocol import Epilogue
from spcli.backends.sites import Pairs, Sites
from spcli.compat.stand_ins import warn_once
from spcli.data.geometry import Geometry
from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.nn.autograd import backend_on
from spcli.nn.bridge import Bridge, Filter, RowNumbers, RowOrder, bridge_to
from spcli.nn.derivatives import NO_EPILOGUE
from spcli.nn.torch_integration import check_floats, one_torch_call

# Keyed by the id of `coords`, which each RowIndex keeps alive.
_known: WeakValueDictionary[int, "RowIndex"] = WeakValueDictionary()


class RowIndex:
    """The sorted sites of a coordinate tensor, [N, 1 + axes] with the batch first.

    Holding it keeps the kernel maps of its sites alive. It becomes None when copied or pickled.
    """

    def __init__(self, coords: Tensor, sites: Sites | None = None) -> None:
        """Pass `sites` only if `coords` was read from them, and so is sorted."""
        bridge, order = bridge_to(coords.device), None
        self.coords = coords = bridge.watchable(coords)
        self._watch, self._count = bridge.watch(coords), coords.shape[0]
        self.derived: dict[object, Any] = {}  # A cache for what a library derives from them.
        self._has_exact_bounds = sites is None
        if sites is None:
            sites, order = _sort_sites(coords)
        self.sites, self._order = sites, order
        self.duplicates = self._count - len(sites)
        _known[id(coords)] = self

    @classmethod
    def of(cls, coords: Tensor) -> "RowIndex":
        """The index of a script's coordinates. It warns if they repeat."""
        known = _known.get(id(coords))
        if known is None or not known._watch.matches(coords):
            known = cls(coords)
            if known.duplicates:
                known._warn_of_duplicates()
        return known

    def _warn_of_duplicates(self) -> None:
        first_rows, site_of_row = self.groups()
        repeated = self.coords[first_rows[site_of_row.bincount() > 1][0]].tolist()
        warn_once(
            "duplicates",
            f"the coordinates have duplicate sites: {self.duplicates:,} rows repeat another, "
            f"first {repeated}. The result is repeatable, but depends on the order of those rows",
        )

    def groups(self) -> tuple[Tensor, Tensor]:
        """The first row at each site, in the sites' sorted order, and the site of each row."""
        return _groups(self._order, self.coords)

    @staticmethod
    def unique(coords: Tensor) -> tuple[Tensor, Tensor]:
        """As `groups`, for coordinates that need no index."""
        return _groups(_sort_sites(coords)[1], coords)

    @property
    def host_coords(self) -> Array:
        return np.ascontiguousarray(self.coords.numpy(force=True), np.int32)

    @functools.cached_property
    def limits(self) -> tuple[Shape, Shape]:
        """The minimum and the maximum of each column."""
        if self._has_exact_bounds or not self._count:
            return self.sites.bounds
        lowest, highest = torch.stack(self.coords.T.contiguous().aminmax(dim=1)).tolist()
        return tuple(lowest), tuple(highest)

    def is_within(self, sizes: Sequence[int]) -> bool:
        """Whether each column runs from zero to below its size."""
        return _is_within(*self.sites.bounds, sizes) or _is_within(*self.limits, sizes)

    def has_sites_of(self, other: "RowIndex") -> bool:
        same_axes = self.coords.shape[1] == other.coords.shape[1]
        return same_axes and backend_on(self.coords.device).same_sites(self.sites, other.sites)

    def _check_rows(self, features: Tensor) -> None:
        if features.shape[0] != self._count:
            raise SpcliError(f"{self._count:,} coordinates have {len(features):,} rows of features")

    def sort(self, features: Tensor, merge: str = "first") -> Tensor:
        """One row for each site. Duplicates are merged: to the `first`, or as a pool reduces."""
        self._check_rows(features)
        if self._order is None:
            return features
        first_rows, site_of_row = self._order
        if merge == "first" or not self.duplicates:
            return self._take(features, first_rows, site_of_row)
        return merge_rows(features, site_of_row.tensor, merge)

    def unsort(self, features: Tensor) -> Tensor:
        """Each of the caller's rows gets the features of its site."""
        return features if self._order is None else self._take(features, *self._order[::-1])

    def _take(self, features: Tensor, rows: RowNumbers, inverse: RowNumbers) -> Tensor:
        if self.duplicates:
            return features.index_select(0, rows.tensor)
        return backend_on(features.device).permute(features, rows, inverse)

    def reached(self, geometry: Geometry, shape: Shape | None = None) -> "RowIndex":
        """The sorted sites inside `shape` that a window joins to these."""
        bridge = bridge_to(self.coords.device)
        sites = bridge.core.output_sites(self.sites, geometry, shape)
        return RowIndex(bridge.coords(sites), sites)

    def convolve(
        self,
        features: Tensor,
        target: "RowIndex",
        geometry: Geometry,
        filter: Filter,
        epilogue: Epilogue = NO_EPILOGUE,
        merge: str = "first",
    ) -> Tensor:
        """Convolve from these rows to those of `target`. `merge` is as for `sort`."""
        pairs = self._pairs(target, geometry)
        if self.duplicates or target.duplicates:
            return target.unsort(_convolve(self.sort(features, merge), pairs, filter, epilogue))
        self._check_rows(features)
        return _convolve(features, pairs, filter, epilogue, self._order, target._order)

    def pool(self, features: Tensor, target: "RowIndex", geometry: Geometry, reduce: str) -> Tensor:
        """As `convolve`, with a reduction of the inputs that are present, such as `mean`."""
        check_floats("the input", features, features.device)
        backend, pairs = backend_on(features.device), self._pairs(target, geometry)
        pooled: Tensor = backend.pool(self.sort(features, reduce), pairs, reduce)
        return target.unsort(pooled)

    def _pairs(self, target: "RowIndex", geometry: Geometry) -> Pairs:
        if self._count and not len(target.sites):
            message = f"a layer leaves no sites of its input's {self._count:,}"
            warn_once("emptied", f"{message}: none reaches its output grid")
        return backend_on(self.coords.device).kernel_map(self.sites, target.sites, geometry)

    def count_pairs(self, target: "RowIndex", geometry: Geometry) -> list[int]:
        """For each kernel offset, the number of sites of `target` that have an input there."""
        backend = backend_on(self.coords.device)
        cells = geometry.offsets or itertools.product(*map(range, geometry.kernel))
        maps = (backend.kernel_map(self.sites, target.sites, geometry.only(j)) for j in cells)
        return [backend.count_pairs(pairs) for pairs in maps]

    def __reduce__(self) -> tuple[Any, ...]:
        return _nothing, ()


def linear(features: Tensor, filter: Filter, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
    """A 1x1 convolution, which needs no sites."""
    pairs = _identity_pairs(bridge_to(features.device), features.shape[0])
    return _convolve(features, pairs, filter, epilogue)


@functools.lru_cache(maxsize=8)  # A network has about as many levels.
def _identity_pairs(bridge: Bridge, rows: int) -> Pairs:
    return bridge.core.identity_pairs(rows)


def _convolve(
    features: Tensor, pairs: Pairs, filter: Filter, epilogue: Epilogue, *orders: RowOrder | None
) -> Tensor:
    device = features.device
    check_floats("the input", features, device)
    check_floats("the weight", filter.weight, device)
    if filter.bias is not None:
        check_floats("the bias", filter.bias, device)
    return backend_on(device).convolve_fused(features, pairs, filter, epilogue, *orders)


def _sort_sites(coords: Tensor) -> tuple[Sites, RowOrder | None]:
    if coords.ndim != 2 or not 2 <= coords.shape[1] <= 5:
        raise SpcliError(f"the coordinates are {list(coords.shape)}, not [N, 1 + 1 to 4 axes]")
    return bridge_to(coords.device).sort_sites(coords)


def _groups(order: RowOrder | None, coords: Tensor) -> tuple[Tensor, Tensor]:
    if order is None:
        every_row = torch.arange(len(coords), device=coords.device)
        return every_row, every_row
    return order.first_rows.tensor.long(), order.site_of_row.tensor.long()


def _is_within(lowest: Shape, highest: Shape, sizes: Sequence[int]) -> bool:
    return min(lowest) >= 0 and all(map(operator.lt, highest, sizes))


def _nothing() -> None:
    return None


def add_by_site(tensors: Sequence[tuple[RowIndex, Tensor]]) -> tuple[RowIndex, Tensor]:
    """The sum on the union of the sites, which is sorted."""
    features = torch.cat([values for _, values in tensors])
    coords = torch.cat([rows.coords.int() for rows, _ in tensors])
    first_rows, site_of_row = RowIndex.unique(coords)
    return RowIndex(coords[first_rows]), merge_rows(features, site_of_row, "sum")


@one_torch_call
def merge_rows(features: Tensor, groups: Tensor, reduce: str) -> Tensor:
    """Reduce each group's rows in their order, which torch's atomic sums on a GPU do not keep."""
    columns = groups.new_zeros(len(groups), 4, dtype=torch.int32)
    columns[:, 2], columns[:, 3] = groups, torch.arange(len(groups), device=groups.device)
    backend = backend_on(features.device)
    sites, order = backend.bridge.sort_sites(columns)
    grouped = features if order is None else backend.permute(features, *order)
    merged: Tensor = backend.pool_columns(sites, grouped, reduce)[1]
    return merged
