"""The sparse tensor, and checks of the arrays that it is made from."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spcli.errors import SpcliError, sizes

Array = NDArray[Any]
Shape = tuple[int, ...]
AXIS_NAMES = "xyz"  # Of a point.
GRID_AXES = "xyzt"  # Of a tensor, which has the first two, three or all four.
INT32_MAX = 2**31 - 1


@dataclass(frozen=True, init=False, eq=False, repr=False)
class SparseTensor:
    """Features at unique integer sites, sorted by (batch, x, y, z). Immutable.

    A site's centre, in input voxels, is coordinate * stride + offset.

    Args:
        coords: [N, 1 + axes] integers with the batch index first, in any order. Stored as int32.
        features: [N, channels], stored as float32.
        shape: The grid's size along each axis, without the batch. None leaves it unbounded.

    Attributes:
        stride: The distance between neighbouring sites, in input voxels.
        offset: The centre of site 0, in input voxels.
    """

    coords: Array
    features: Array
    shape: Shape | None
    stride: tuple[float, ...]
    offset: tuple[float, ...]

    def __init__(
        self, coords: ArrayLike, features: ArrayLike, shape: ArrayLike | None = None
    ) -> None:
        sites = checked_coords(coords)
        values = checked_features(features, len(sites))
        extent = None if shape is None else checked_shape(shape, sites)
        if (order := _order_unless_ascending(sites)) is None:
            values = values.copy()
        else:
            sites, values = sites.take(order, axis=0), values.take(order, axis=0)
            refuse_duplicates(sites)
        vars(self).update(vars(trusted_tensor(sites, _as_float32(values), extent)))

    @property
    def axes(self) -> int:
        """The count of spatial axes: 2, 3 or 4."""
        return int(self.coords.shape[1]) - 1

    @property
    def channels(self) -> int:
        """The count of features at each site."""
        return int(self.features.shape[1])

    def __len__(self) -> int:
        return len(self.coords)

    def __reduce__(self) -> tuple[Any, ...]:
        return trusted_tensor, (self.coords, self.features, self.shape, self.stride, self.offset)

    def __repr__(self) -> str:
        extent = "unbounded" if self.shape is None else sizes(self.shape)
        return f"SparseTensor({len(self)} sites, {self.channels} channels, {self.axes}-D, {extent})"


def trusted_tensor(
    coords: Array,
    features: Array,
    shape: Shape | None = None,
    stride: Sequence[float] | None = None,
    offset: Sequence[float] | None = None,
) -> SparseTensor:
    """Wrap sorted, unique rows that nothing else will write to. Oracles keep float64."""
    tensor, axes = SparseTensor.__new__(SparseTensor), coords.shape[1] - 1
    vars(tensor).update(
        coords=read_only(coords),
        features=read_only(features),
        shape=shape,
        stride=(1.0,) * axes if stride is None else tuple(map(float, stride)),
        offset=(0.0,) * axes if offset is None else tuple(map(float, offset)),
    )
    return tensor


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def site_order(coords: Array) -> Array:
    """The stable order that sorts rows by (batch, x, y, z)."""
    order = _order_unless_ascending(coords)
    return np.arange(len(coords)) if order is None else order


def _order_unless_ascending(coords: Array) -> Array | None:
    """As `site_order`, or None if each row comes strictly after the one before."""
    if len(coords) == 0:
        return None
    columns = coords.T.astype(np.int64, order="C")
    columns -= columns.min(axis=1, keepdims=True)
    spans, row_bits = [top + 1 for top in columns.max(axis=1).tolist()], len(coords).bit_length()
    if math.prod(spans) >= 2**63:
        return np.lexsort(columns[::-1])
    keys: Array = columns[0]
    for column, span in zip(columns[1:], spans[1:], strict=True):
        keys *= span
        keys += column
    if (keys[1:] > keys[:-1]).all():
        return None
    if math.prod(spans) << row_bits >= 2**63:
        return np.argsort(keys, kind="stable")
    # Sorting keys that end in their rows is several times faster than a stable argsort.
    keys <<= row_bits
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= (1 << row_bits) - 1
    return keys


def real_numbers(values: ArrayLike, name: str) -> Array:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise SpcliError(f"{name} is not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise SpcliError(f"{name} holds {array.dtype} values, not real numbers")
    return array


def whole_numbers(values: ArrayLike, name: str) -> Array:
    """The values as int32, where that changes none of them."""
    array = real_numbers(values, name)
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == np.rint(array))).all():
        raise SpcliError(f"{name} holds values that are not whole numbers")
    if (
        array.size
        and array.dtype != np.int32
        and not -INT32_MAX - 1 <= int(array.min()) <= int(array.max()) <= INT32_MAX
    ):
        raise SpcliError(f"{name} runs from {array.min()} to {array.max()}, beyond int32")
    return array.astype(np.int32)


def checked_coords(coords: ArrayLike) -> Array:
    sites = whole_numbers(coords, "coords")
    if sites.ndim != 2 or sites.shape[1] not in (3, 4, 5):
        raise SpcliError(
            f"coords has shape {list(sites.shape)}",
            "It must be [N, 4] (batch, x, y, z), or have 3 columns or 5 for two axes or four.",
        )
    if len(sites) and sites[:, 0].min() < 0:
        raise SpcliError(
            f"coords has the batch index {sites[:, 0].min()}",
            "The first column is the batch, counted from 0.",
        )
    return sites


def checked_features(features: ArrayLike, rows: int) -> Array:
    values = real_numbers(features, "features")
    if values.ndim != 2 or values.shape[1] == 0:
        raise SpcliError(f"features has shape {list(values.shape)}, not [N, channels]")
    if len(values) != rows:
        raise SpcliError(f"coords has {rows:,} rows, but features has {len(values):,}")
    return values


def _as_float32(values: Array) -> Array:
    if values.dtype == np.float32:
        return values
    try:
        with np.errstate(over="raise"):
            return np.ascontiguousarray(values, np.float32)
    except FloatingPointError:
        raise SpcliError("features holds values that are too large for float32") from None


def grid_shape(shape: ArrayLike, axes: int) -> Shape:
    listed = shape if isinstance(shape, list | tuple) else ()
    if len(listed) == axes and all(type(size) is int and 0 < size <= INT32_MAX for size in listed):
        return tuple(listed)  # NumPy would take ten times as long.
    extent = whole_numbers(shape, "shape")
    if extent.shape != (axes,) or extent.min() < 1:
        raise SpcliError(
            f"shape is {extent.tolist()}, but coords has a batch column and {axes} axes",
            "Give one positive size for each axis, and put the batch index first in coords.",
        )
    return tuple(extent.tolist())


def checked_shape(shape: ArrayLike, coords: Array) -> Shape:
    """The grid's shape, which must hold all the sites."""
    axes = coords.shape[1] - 1
    extent = grid_shape(shape, axes)
    # As unsigned, a negative coordinate is too large. NumPy reduces short rows slowly.
    columns = coords.T[1:].astype(np.uint32, order="C")
    if len(coords) and any(map(operator.ge, columns.max(axis=1).tolist(), extent)):
        outside = np.flatnonzero((extent <= columns.T).any(axis=1))
        raise SpcliError(
            f"{len(outside):,} sites lie outside the shape {sizes(extent)}, "
            f"first {coords[outside[0]].tolist()}",
            f"The columns must be batch, {', '.join(GRID_AXES[:axes])}.",
        )
    return extent


def repeated_rows(sorted_coords: Array) -> Array:
    """Which rows repeat the site of the row before."""
    repeats = np.zeros(len(sorted_coords), bool)
    repeats[1:] = (sorted_coords[1:] == sorted_coords[:-1]).T.copy().all(axis=0)
    return repeats


def group_rows(coords: Array) -> tuple[Array, Array]:
    """The first row at each site, in the sites' sorted order, and the site of each row."""
    order = site_order(coords)
    is_first, site_of_row = ~repeated_rows(coords.take(order, axis=0)), np.empty_like(order)
    site_of_row[order] = np.cumsum(is_first) - 1
    return order[is_first], site_of_row


def unique_rows(rows: Array) -> tuple[Array, Array]:
    """The distinct rows in order, and each row's position among them."""
    first_rows, positions = group_rows(rows)
    return rows[first_rows], positions


def refuse_duplicates(sorted_coords: Array) -> None:
    repeats = np.flatnonzero(repeated_rows(sorted_coords))
    if len(repeats):
        raise SpcliError(
            f"coords has duplicate sites: {len(repeats):,} rows repeat another, "
            f"first {sorted_coords[repeats[0]].tolist()}",
            "Merge them, or give the points as a cloud and let spcli voxelize it.",
        )
