"""Fitting a cloud's fields to the names and types that a format allows.

Other programs expect some fields in one type or scale, such as colours in bytes. A writer gives
them such a stand-in, and keeps the cloud's values in `exact_NAME`, which readers put back.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from spcli.data.cloud import COLORS, EXACT_PREFIX, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing
from spcli.io.clouds.contents import Columns

Losses = list[str]  # What a format could not hold, in sentences.
SECONDS_IN_A_WEEK = 604_800

# The factors between the full scales 1, 255 and 65535.
_FACTORS = (1, 65535, 255, 257, 255 / 65535)


def columns_of(cloud: PointCloud) -> Columns:
    """The fields with x, y and z first, where other programs look for them."""
    return {axis: cloud.fields[axis] for axis in AXIS_NAMES} | dict(cloud.fields)


def flattened(columns: Columns) -> Columns:
    """The columns with `name_0`, `name_1` and so on for a field that has several values."""
    parts = [
        (name if values.ndim == 1 else f"{name}_{index}", column)
        for name, values in columns.items()
        for index, column in enumerate([values] if values.ndim == 1 else values.T)
    ]
    if len(flat := dict(parts)) < len(parts):
        twice = Counter(name for name, _ in parts) - Counter(flat.keys())
        raise SpcliError(f"two fields would have one name: {listing(twice)}")
    return flat


def widened(values: Array) -> Array:
    """Booleans as bytes and float16 as float32, since few formats have those types."""
    wider = {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype)
    return values.astype(wider, copy=False)


def differs(values: Array, copied: Array) -> bool:
    """Whether any value has changed, however large the integers are. NaN equals NaN."""
    if copied is values:
        return False
    is_changed = (copied != values) | (converted(copied, values.dtype) != values)
    return bool(is_changed.any() and (is_changed & ~(np.isnan(values) & np.isnan(copied))).any())


def rounding_error(values: Array, copied: Array) -> float:
    """The most by which a value has changed. It is infinite where a NaN came or went."""
    are_floats = values.dtype.kind == copied.dtype.kind == "f"
    if copied is values or not (are_floats or differs(values, copied)):
        return 0
    if (np.isnan(values) != np.isnan(copied)).any():
        return np.inf
    with np.errstate(all="ignore"):
        errors = np.subtract(copied, values, dtype=np.float64 if are_floats else np.longdouble)
    return float(np.fmax.reduce(np.abs(errors, out=errors), axis=None, initial=0))


def converted(values: Array, kind: Any) -> Array:
    with np.errstate(all="ignore"):
        return values.astype(kind, copy=False)


def with_single_words(columns: Columns, names: dict[str, str], losses: Losses) -> Columns:
    """Rename fields for a header of words. `names` gives the format's names for some fields."""
    renamed: Columns = {}
    for name, values in columns.items():
        word = re.sub(r"\s", "_", name) if name.strip("_") else "unnamed"
        word = names[name] if name in names and names[name] not in columns else word
        if word in renamed:
            raise SpcliError(f"two fields would be named '{word}'")
        if word != name and name not in names:
            losses.append(f"'{name}' is named '{word}'")
        renamed[word] = widened(values)
    return renamed


def as_records(columns: Columns) -> memoryview:
    """The bytes of one little-endian record for each point."""
    layout = [
        (name, values.dtype.newbyteorder("<"), values.shape[1:]) for name, values in columns.items()
    ]
    table = np.empty(len(next(iter(columns.values()))), layout)
    for name, values in columns.items():
        table[name] = values
    return table.view(np.uint8).data


def quantized(values: Array, factor: float, kind: Any) -> Array:
    """The nearest integers of that type to `values * factor`."""
    with np.errstate(all="ignore"):
        scaled = np.multiply(values, factor, dtype=np.float64)
    return nearest_integers(scaled, np.iinfo(kind).min, np.iinfo(kind).max).astype(kind)


def nearest_integers(values: Array, low: float, high: float) -> Array:
    """The nearest whole numbers within the limits, as float64. NaN gives 0."""
    whole: Array = np.rint(values, dtype=np.float64)
    whole[np.isnan(whole)] = 0
    return whole.clip(low, high, out=whole)


def exact_names(
    parts: Iterable[PointCloud], stand_ins: Callable[[PointCloud], Columns]
) -> set[str]:
    """The fields that need an `exact_NAME`, because their stand-in differs in some part.

    `stand_ins(part)` gives the values that other programs get, under the cloud's names.
    """
    return {
        name
        for part in parts
        for name, stand_in in stand_ins(part).items()
        if differs(part.fields[name], stand_in)
    }


def with_stand_ins(columns: Columns, stand_ins: Columns, exact: set[str]) -> Columns:
    """The stand-ins take their fields' places, and the fields in `exact` go to `exact_NAME`."""
    return columns | stand_ins | {EXACT_PREFIX + n: columns[n] for n in stand_ins if n in exact}


def byte_colors(cloud: PointCloud) -> Columns:
    """Stand-ins for r, g and b, since viewers take every colour to run to 255."""
    colors = {name: cloud[name] for name in COLORS if cloud.color_scale}
    factor = 255 / (cloud.color_scale or 255)
    return {
        name: values if values.dtype == "u1" else quantized(values, factor, "u1")
        for name, values in colors.items()
    }


def with_exact_restored(columns: Columns) -> Columns:
    """Put each `exact_NAME` back as NAME, unless another program has changed one of the two."""
    restored = dict(columns)
    for name, stand_in in columns.items():
        exact = columns.get(EXACT_PREFIX + name)
        if exact is not None and name in restored and stands_for(stand_in, exact):
            restored[name] = restored.pop(EXACT_PREFIX + name)
    return restored


def stands_for(stand_in: Array, exact: Array) -> bool:
    """Whether a writer would have stored `stand_in` for these exact values."""
    if stand_in.dtype.kind == "f":
        return np.array_equal(stand_in, converted(exact, stand_in.dtype), equal_nan=True)
    return any(np.array_equal(stand_in, quantized(exact, by, stand_in.dtype)) for by in _FACTORS)


def lost_georeference(cloud: PointCloud) -> Losses:
    """The losses of an output that holds no CRS."""
    units, losses = cloud.units, Losses()
    if units is not None and units.crs:
        losses.append(f"it does not hold the CRS, {units.crs}")
    if units is not None and units.metres != (1, 1, 1):
        losses.append(f"it does not say that the units are {units}")
    return losses


def is_standard_time(times: Array) -> bool:
    """Whether GPS times cannot be seconds of the week, even of a flight that ran past its end."""
    return bool(((times < 0) | (times > 2 * SECONDS_IN_A_WEEK)).any())
