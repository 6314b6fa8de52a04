"""Between a caller's rows, which come in any order and may repeat, and the core's sorted sites."""

import functools
import operator
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from spcli.backends.sites import Sites
from spcli.compat.moving import merge_rows, permute_rows
from spcli.compat.warning import warn_once
from spcli.data.geometry import Geometry
from spcli.data.tensor import Array, Shape, repeated_rows, site_order, unique_rows, whole_numbers
from spcli.errors import SpcliError
from spcli.nn import functional
from spcli.nn.autograd import backend_on
from spcli.nn.snapshot import Snapshot

_FEW_ROWS = 16  # Up to here Python's lists are quicker than calls of NumPy.

# By the id of their `coords`, which they keep alive.
_known: WeakValueDictionary[int, "Rows"] = WeakValueDictionary()


class Rows:
    """The sites of a tensor of coordinates, [N, 1 + axes] with the batch first.

    Whoever holds it keeps its kernel maps alive. A copy or a pickle of it is None.
    """

    def __init__(self, coords: Tensor, sites: Sites | None = None) -> None:
        """Give `sites` only for coordinates that came from them."""
        self.coords, self._count = coords, coords.shape[0]
        self._state = Snapshot(coords) if coords.is_cpu else _version_of(coords)
        self.duplicates = 0
        self.derived: dict[object, Any] = {}  # A library's own cache for these coordinates.
        self._first_rows: Tensor | None = None  # For each site.
        self._site_of_row: Tensor | None = None
        self.sites = self._load() if sites is None else sites
        _known[id(coords)] = self

    @classmethod
    def of(cls, coords: Tensor) -> "Rows":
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
        """Of each column."""
        return self._limits[0]

    @property
    def highest(self) -> Shape:
        return self._limits[1]

    def is_within(self, sizes: Sequence[int]) -> bool:
        """Whether each column runs from zero to below its size."""
        lowest, highest = self._limits
        return min(lowest) >= 0 and all(map(operator.lt, highest, sizes))

    def has_sites_of(self, other: "Rows") -> bool:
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

    def reached(self, geometry: Geometry, shape: Shape | None) -> "Rows":
        """The sorted sites inside `shape` that a window joins to these."""
        sites = backend_on(self.coords.device).output_sites(self.sites, geometry, shape)
        return self.of_sites(sites, self.coords.device, self.coords.shape[1] - 1)

    @functools.cached_property
    def _one_site_for_each_row(self) -> Sites:
        line = np.zeros((len(self.coords), 3), np.int32)
        line[:, 2] = np.arange(len(line))
        return backend_on(self.coords.device).load_sites(line)

    def linear(self, features: Tensor, weight: Tensor, bias: Tensor | None, **steps: Any) -> Tensor:
        """A kernel of one tap, in the caller's order. `steps` go to `functional.convolve`."""
        sites = self._one_site_for_each_row if self.duplicates else self.sites
        axes = 2 if self.duplicates else max(2, self.coords.shape[1] - 1)
        return functional.convolve(features, sites, sites, _ONE_TAP[axes], weight, bias, **steps)

    def __reduce__(self) -> tuple[Any, ...]:
        return _nothing, ()


_ONE_TAP = {axes: Geometry.pointwise(axes) for axes in (2, 3)}


def _nothing() -> None:
    return None


def _version_of(coords: Tensor) -> object:
    """For a tensor on a GPU. The host waits to read its values, so only where it has no counter."""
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


def add_by_site(tensors: Sequence[tuple[Rows, Tensor]]) -> tuple[Rows, Tensor]:
    """The sum on the union of the sites, which is sorted."""
    features = torch.cat([values for _, values in tensors])
    union, groups = unique_rows(np.concatenate([rows.host_coords for rows, _ in tensors]))
    summed = merge_rows(features, torch.from_numpy(groups).to(features.device), "sum")
    return Rows(torch.from_numpy(union).to(features.device)), summed
