"""Mapping a script's rows, which come in any order and may repeat, to the core's sorted sites."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from spcli.backends.cpu import CpuBackend
from spcli.backends.protocol import Epilogue
from spcli.backends.sites import Pairs, Sites
from spcli.compat.stand_ins import warn_once
from spcli.data.geometry import Geometry
from spcli.data.tensor import Array, Shape, repeated_rows, site_order, unique_rows, whole_numbers
from spcli.errors import SpcliError
from spcli.nn.autograd import backend_on
from spcli.nn.bridge import Filter, Snapshot, bridge_to
from spcli.nn.derivatives import NO_EPILOGUE
from spcli.nn.torch_integration import check_floats, in_forward_mode

_FEW_ROWS = 16  # Up to here Python's lists are quicker than calls of NumPy.

# Keyed by the id of `coords`, which each RowIndex keeps alive.
_known: WeakValueDictionary[int, "RowIndex"] = WeakValueDictionary()


def group_rows(coords: Array) -> tuple[Array, Array]:
    """The first row at each site, in the sites' sorted order, and the site of each row."""
    order = site_order(coords)
    is_first, site_of_row = ~repeated_rows(coords.take(order, axis=0)), np.empty_like(order)
    site_of_row[order] = np.cumsum(is_first) - 1
    return order[is_first], site_of_row


class RowIndex:
    """The sorted sites of a coordinate tensor, [N, 1 + axes] with the batch first.

    Holding it keeps the kernel maps of its sites alive. It becomes None when copied or pickled.
    """

    def __init__(self, coords: Tensor, sites: Sites | None = None) -> None:
        """Pass `sites` only if `coords` was read from them, and so is sorted."""
        self.coords, self._count = coords, coords.shape[0]
        self._state = Snapshot(coords) if coords.is_cpu else _version_of(coords)
        self.duplicates = 0
        self.derived: dict[object, Any] = {}  # A cache for what a library derives from them.
        self._order: tuple[Tensor, Tensor] | None = None  # From `group_rows`, unless sorted.
        self.sites = self._load() if sites is None else sites
        _known[id(coords)] = self

    @classmethod
    def of(cls, coords: Tensor) -> "RowIndex":
        known = _known.get(id(coords))
        return known if known is not None and known.is_current() else cls(coords)

    @staticmethod
    def unique(coords: Tensor) -> tuple[Tensor, Tensor]:
        """As `group_rows`, on the device of the coordinates."""
        first, sites = group_rows(coords.numpy(force=True))
        return torch.from_numpy(first).to(coords.device), torch.from_numpy(sites).to(coords.device)

    def is_current(self) -> bool:
        """Whether the coordinates have not been changed in place."""
        if isinstance(self._state, Snapshot):
            return self._state.matches(self.coords)
        return self._state == _version_of(self.coords)

    def _load(self) -> Sites:
        coords, device = self.host_coords, self.coords.device
        if coords.shape[1] == 2:  # The core has no 1-D sites.
            coords = np.pad(coords, ((0, 0), (0, 1)))
        if not _is_ascending(coords):
            first, sites = group_rows(coords)
            self._order = torch.from_numpy(first).to(device), torch.from_numpy(sites).to(device)
            coords, self.duplicates = coords.take(first, axis=0), len(coords) - len(first)
            if self.duplicates:
                warn_once(
                    "duplicates",
                    f"the coordinates have duplicate sites: {self.duplicates:,} rows repeat "
                    f"another, first {coords[np.bincount(sites) > 1][0].tolist()}. The result is "
                    "repeatable, but depends on the order of those rows",
                )
        return backend_on(device).load_sites(coords)

    @property
    def host_coords(self) -> Array:
        coords = self.coords.numpy(force=True)
        if coords.ndim != 2 or not 2 <= coords.shape[1] <= 4:
            raise SpcliError(f"the coordinates are {list(coords.shape)}, not [N, 1 + 1 to 3 axes]")
        if coords.dtype != np.int32:
            coords = whole_numbers(coords, "the tensor of coordinates")
        return np.ascontiguousarray(coords)

    @functools.cached_property
    def limits(self) -> tuple[Shape, Shape]:
        """The minimum and the maximum of each column."""
        coords = self.host_coords
        if len(coords) > _FEW_ROWS:
            columns = np.ascontiguousarray(coords.T)
            return tuple(columns.min(axis=1).tolist()), tuple(columns.max(axis=1).tolist())
        few = [column or [0] for column in coords.T.tolist()]
        return tuple(map(min, few)), tuple(map(max, few))

    def is_within(self, sizes: Sequence[int]) -> bool:
        """Whether each column runs from zero to below its size."""
        lowest, highest = self.limits
        return min(lowest) >= 0 and all(map(operator.lt, highest, sizes))

    def has_sites_of(self, other: "RowIndex") -> bool:
        same_axes = self.coords.shape[1] == other.coords.shape[1]
        return same_axes and backend_on(self.coords.device).same_sites(self.sites, other.sites)

    def sort(self, features: Tensor, merge: str = "first") -> Tensor:
        """One row for each site. `merge` is `first`, `sum`, `mean` or `max`, for duplicates."""
        if features.shape[0] != self._count:
            raise SpcliError(f"{self._count:,} coordinates have {len(features):,} rows of features")
        if self._order is None:
            return features
        first_rows, site_of_row = self._order
        if merge == "first" or not self.duplicates:
            return self._take(features, first_rows, site_of_row)
        return merge_rows(features, site_of_row, merge)

    def unsort(self, features: Tensor) -> Tensor:
        """Each of the caller's rows gets the features of its site."""
        return features if self._order is None else self._take(features, *self._order[::-1])

    def _take(self, features: Tensor, rows: Tensor, inverse: Tensor) -> Tensor:
        if self.duplicates or in_forward_mode():
            return features.index_select(0, rows)
        if not (features.requires_grad and torch.is_grad_enabled()):
            return _gather(features, rows)
        return cast(Tensor, _Permute.apply(features, rows, inverse))  # type: ignore[no-untyped-call]

    def reached(self, geometry: Geometry, shape: Shape | None = None) -> "RowIndex":
        """The sorted sites inside `shape` that a window joins to these."""
        backend = backend_on(self.coords.device)
        sites = backend.output_sites(self.sites, geometry, shape)
        coords = backend.coords(sites)
        if self.coords.shape[1] == 2:
            coords = coords[:, :2].copy()
        return RowIndex(torch.from_numpy(coords).to(self.coords.device), sites)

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
        return target.unsort(_convolve(self.sort(features, merge), pairs, filter, epilogue))

    def pool(self, features: Tensor, target: "RowIndex", geometry: Geometry, reduce: str) -> Tensor:
        """As `convolve`, with the `max`, `mean` or `sum` of the inputs that are present."""
        check_floats("the input", features, features.device)
        backend, pairs = backend_on(features.device), self._pairs(target, geometry)
        pooled: Tensor = backend.pool(self.sort(features, reduce).float(), pairs, reduce)
        return target.unsort(pooled.to(features.dtype))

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
    line = np.zeros((len(features), 3), np.int32)
    line[:, 2] = np.arange(len(line))
    backend = backend_on(features.device)
    sites = backend.load_sites(line)
    pairs = backend.kernel_map(sites, sites, Geometry.pointwise(2))
    return _convolve(features, pairs, filter, epilogue)


def _convolve(features: Tensor, pairs: Pairs, filter: Filter, epilogue: Epilogue) -> Tensor:
    device, dtype = features.device, features.dtype
    check_floats("the input", features, device)
    check_floats("the weight", filter.weight, device)
    if dtype is torch.float32:
        return backend_on(device).convolve_fused(features, pairs, filter, epilogue)
    return backend_on(device).convolve_fused(features.float(), pairs, filter, epilogue).to(dtype)


def _nothing() -> None:
    return None


def _version_of(coords: Tensor) -> object:
    """Detects changes to a GPU tensor. Reading its values waits, so that is the last resort."""
    if coords.is_inference():
        return coords.numpy(force=True).tobytes()
    return coords.data_ptr(), coords.shape, coords._version  # noqa: SLF001, RUF100


def _is_ascending(coords: Array) -> bool:
    """Whether the rows are sorted and unique."""
    if len(coords) <= _FEW_ROWS:
        rows = coords.tolist()
        return all(map(list.__lt__, rows, rows[1:]))
    ascending = np.zeros(len(coords) - 1, bool)
    for column in coords.T[::-1]:
        ascending = (column[1:] > column[:-1]) | ((column[1:] == column[:-1]) & ascending)
    return bool(ascending.all())


def add_by_site(tensors: Sequence[tuple[RowIndex, Tensor]]) -> tuple[RowIndex, Tensor]:
    """The sum on the union of the sites, which is sorted."""
    features = torch.cat([values for _, values in tensors])
    union, groups = unique_rows(np.concatenate([rows.host_coords for rows, _ in tensors]))
    summed = merge_rows(features, torch.from_numpy(groups).to(features.device), "sum")
    return RowIndex(torch.from_numpy(union).to(features.device)), summed


class _Permute(torch.autograd.Function):
    """Unlike that of `index_select`, its gradient is a gather too."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return _gather(features, order)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, ctx.inverse), None, None


def _gather(features: Tensor, rows: Tensor) -> Tensor:
    core = bridge_to(features.device).core
    if not isinstance(core, CpuBackend) or features.dtype != torch.float32:
        return features.index_select(0, rows)
    pooled = torch.from_numpy(core.empty(rows.shape[0], features.shape[1]))
    return torch.index_select(features.detach(), 0, rows, out=pooled)


def merge_rows(features: Tensor, groups: Tensor, reduce: str) -> Tensor:
    """Reduce each group's rows in their order, which torch's atomic sums on a GPU do not keep."""
    order = torch.argsort(groups, stable=True)
    columns = np.zeros((len(order), 4), np.int32)
    columns[:, 2], columns[:, 3] = groups[order].numpy(force=True), np.arange(len(order))
    backend = backend_on(features.device)
    sites = backend.load_sites(columns)
    merged: Tensor = backend.pool_columns(sites, features[order].float(), reduce)[1]
    return merged.to(features.dtype)
