"""Mapping a script's rows, which come in any order and may repeat, to the core's sorted sites."""

import functools
import operator
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from spcli.backends.cpu import CpuBackend
from spcli.backends.protocol import Epilogue
from spcli.backends.sites import Sites
from spcli.compat.messages import warn_once
from spcli.data.geometry import Geometry
from spcli.data.tensor import Array, Shape, repeated_rows, site_order, unique_rows, whole_numbers
from spcli.errors import SpcliError
from spcli.nn.autograd import backend_on, convolve
from spcli.nn.bridge import Arrange, Snapshot, as_stored, bridge_to
from spcli.nn.derivatives import NO_EPILOGUE

_FEW_ROWS = 16  # Up to here Python's lists are quicker than calls of NumPy.

# Keyed by the id of `coords`, which each RowIndex keeps alive.
_known: WeakValueDictionary[int, "RowIndex"] = WeakValueDictionary()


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
        self._first_rows: Tensor | None = None  # The first row at each site.
        self._site_of_row: Tensor | None = None
        self.sites = self._load() if sites is None else sites
        _known[id(coords)] = self

    @classmethod
    def of(cls, coords: Tensor) -> "RowIndex":
        known = _known.get(id(coords))
        return known if known is not None and known.is_current() else cls(coords)

    @classmethod
    def of_sites(cls, sites: Sites, device: torch.device, axes: int | None = None) -> Self:
        coords = backend_on(device).coords(sites)
        return cls(
            torch.from_numpy(coords[:, :2].copy() if axes == 1 else coords).to(device), sites
        )

    def is_current(self) -> bool:
        """Whether the coordinates have not been changed in place."""
        if isinstance(self._state, Snapshot):
            return self._state.matches(self.coords)
        return self._state == _version_of(self.coords)

    def _load(self) -> Sites:
        coords = self.host_coords
        if coords.shape[1] == 2:  # The core has no 1-D sites.
            coords = np.pad(coords, ((0, 0), (0, 1)))
        if not _is_ascending(coords):
            order = site_order(coords)
            coords = coords.take(order, axis=0)
            is_first, site_of_row = ~repeated_rows(coords), np.empty_like(order)
            site_of_row[order] = np.cumsum(is_first) - 1
            if not is_first.all():
                self.duplicates = len(order) - int(is_first.sum())
                _warn_of_duplicates(self.duplicates, coords[~is_first][0])
                order, coords = order[is_first], coords[is_first]
            self._first_rows = torch.from_numpy(order).to(self.coords.device)
            self._site_of_row = torch.from_numpy(site_of_row).to(self.coords.device)
        return backend_on(self.coords.device).load_sites(coords)

    @property
    def host_coords(self) -> Array:
        coords = self.coords.numpy(force=True)
        if coords.ndim != 2 or not 2 <= coords.shape[1] <= 4:
            raise SpcliError(f"the coordinates are {list(coords.shape)}, not [N, 1 + 1 to 3 axes]")
        if coords.dtype != np.int32:
            coords = whole_numbers(coords, "the tensor of coordinates")
        return np.ascontiguousarray(coords)

    @functools.cached_property
    def _limits(self) -> tuple[Shape, Shape]:
        coords = self.host_coords
        if len(coords) > _FEW_ROWS:
            columns = np.ascontiguousarray(coords.T)
            return tuple(columns.min(axis=1).tolist()), tuple(columns.max(axis=1).tolist())
        few = [column or [0] for column in coords.T.tolist()]
        return tuple(map(min, few)), tuple(map(max, few))

    @property
    def lowest(self) -> Shape:
        """The minimum of each column."""
        return self._limits[0]

    @property
    def highest(self) -> Shape:
        return self._limits[1]

    def is_within(self, sizes: Sequence[int]) -> bool:
        """Whether each column runs from zero to below its size."""
        lowest, highest = self._limits
        return min(lowest) >= 0 and all(map(operator.lt, highest, sizes))

    def has_sites_of(self, other: "RowIndex") -> bool:
        same_axes = self.coords.shape[1] == other.coords.shape[1]
        return same_axes and backend_on(self.coords.device).same_sites(self.sites, other.sites)

    def sort(self, features: Tensor, merge: str = "first") -> Tensor:
        """One row for each site. `merge` is `first`, `sum`, `mean` or `max`, for duplicates."""
        if features.shape[0] != self._count:
            raise SpcliError(
                f"{len(self.coords):,} coordinates have {len(features):,} rows of features"
            )
        if self._first_rows is None or self._site_of_row is None:
            return features
        if not self.duplicates:
            return permute_rows(features, self._first_rows, self._site_of_row)
        if merge == "first":
            return features.index_select(0, self._first_rows)
        return merge_rows(features, self._site_of_row, merge)

    def unsort(self, features: Tensor) -> Tensor:
        """Each of the caller's rows gets the features of its site."""
        if self._first_rows is None or self._site_of_row is None:
            return features
        if not self.duplicates:
            return permute_rows(features, self._site_of_row, self._first_rows)
        return features.index_select(0, self._site_of_row)

    def reached(self, geometry: Geometry, shape: Shape | None) -> "RowIndex":
        """The sorted sites inside `shape` that a window joins to these."""
        sites = backend_on(self.coords.device).output_sites(self.sites, geometry, shape)
        return self.of_sites(sites, self.coords.device, self.coords.shape[1] - 1)

    @functools.cached_property
    def _one_site_for_each_row(self) -> Sites:
        line = np.zeros((len(self.coords), 3), np.int32)
        line[:, 2] = np.arange(len(line))
        return backend_on(self.coords.device).load_sites(line)

    def linear(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        epilogue: Epilogue = NO_EPILOGUE,
        arrange: Arrange = as_stored,
    ) -> Tensor:
        """A 1x1 convolution, which keeps the caller's order of rows."""
        sites = self._one_site_for_each_row if self.duplicates else self.sites
        geometry = _POINTWISE[2 if self.duplicates else max(2, self.coords.shape[1] - 1)]
        return convolve(features, sites, sites, geometry, weight, bias, epilogue, arrange)

    def __reduce__(self) -> tuple[Any, ...]:
        return _nothing, ()


_POINTWISE = {axes: Geometry.pointwise(axes) for axes in (2, 3)}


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


def _warn_of_duplicates(count: int, first: Array) -> None:
    warn_once(
        "duplicates",
        f"the coordinates have duplicate sites: {count:,} rows repeat another, first "
        f"{first.tolist()}. The result is repeatable, but depends on the order of those rows",
    )


def add_by_site(tensors: Sequence[tuple[RowIndex, Tensor]]) -> tuple[RowIndex, Tensor]:
    """The sum on the union of the sites, which is sorted."""
    features = torch.cat([values for _, values in tensors])
    union, groups = unique_rows(np.concatenate([rows.host_coords for rows, _ in tensors]))
    summed = merge_rows(features, torch.from_numpy(groups).to(features.device), "sum")
    return RowIndex(torch.from_numpy(union).to(features.device)), summed


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return _gather(features, order)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, ctx.inverse), None, None


def permute_rows(features: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    if not (features.requires_grad and torch.is_grad_enabled()):
        return _gather(features, order)
    permuted: Tensor = _Permute.apply(features, order, inverse)  # type: ignore[no-untyped-call]
    return permuted


def _gather(features: Tensor, rows: Tensor) -> Tensor:
    core = bridge_to(features.device).core
    if not isinstance(core, CpuBackend) or features.dtype != torch.float32:
        return features.index_select(0, rows)
    pooled = torch.from_numpy(core.empty(len(rows), features.shape[1]))
    return torch.index_select(features.detach(), 0, rows, out=pooled)


def merge_rows(features: Tensor, groups: Tensor, reduce: str) -> Tensor:
    """Reduce each group's rows in their order, which torch's atomic sums on a GPU do not keep."""
    order = torch.argsort(groups, stable=True)
    columns = np.zeros((len(order), 4), np.int32)
    columns[:, 2], columns[:, 3] = groups[order].numpy(force=True), np.arange(len(order))
    backend = backend_on(features.device)
    merged: Tensor = backend.pool_columns(
        backend.load_sites(columns), features[order].float(), reduce
    )[1]
    return merged.to(features.dtype)
