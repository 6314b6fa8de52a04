"""Clouds saved with NumPy: a table of columns, a structured array, or an array for each field."""

from collections.abc import Sequence
from pathlib import Path

from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing
from spcli.io.arrays import Archive, read_npy

_TABLE_NAMES = ("points", "xyz", "coord", "pos", "positions")
_TRIPLES = {
    **dict.fromkeys(("rgb", "color", "colors", "colour", "colours"), ("r", "g", "b")),
    **dict.fromkeys(("normal", "normals"), ("nx", "ny", "nz")),
}


def read_array(path: Path, names: Sequence[str] | None) -> dict[str, Array]:
    return _columns(read_npy(path), names)


def read_archive(path: Path, names: Sequence[str] | None) -> dict[str, Array]:
    with Archive(path) as archive:
        if holds_tensors(archive):
            raise SpcliError("this file holds sparse tensors, not a cloud of points")
        arrays = dict(archive)
    by_lower = {name.lower(): name for name in arrays}
    if all(axis in by_lower for axis in AXIS_NAMES):
        points, columns = arrays[by_lower["x"]].size, {}
    else:
        tables = [by_lower[name] for name in _TABLE_NAMES if name in by_lower] or list(arrays)
        if len(tables) != 1:
            raise SpcliError(
                f"cannot tell which array holds the points: {listing(arrays)}",
                "Name one of them 'points', or save x, y and z as arrays of their own.",
            )
        columns = _columns(arrays.pop(tables[0]), names)
        points = len(next(iter(columns.values())))
    for name, array in arrays.items():
        per_point = array.ndim in (1, 2) and len(array) == points and array.dtype.kind in "biuf"
        if not per_point and name.lower() not in tuple(AXIS_NAMES):
            continue  # A pose, a time stamp or a note.
        parts = {name: array[:, 0] if array.shape[1:] == (1,) else array}
        if name.lower() in _TRIPLES and array.shape[1:] == (3,):
            parts = dict(zip(_TRIPLES[name.lower()], array.T, strict=True))
        if twice := sorted(parts.keys() & columns.keys()):
            raise SpcliError(f"the field '{twice[0]}' is there twice")
        columns |= parts
    return columns


def holds_tensors(archive: Archive) -> bool:
    return ("coords" in archive and "features" in archive) or any(
        name.endswith("/coords") for name in archive
    )


def _columns(array: Array, names: Sequence[str] | None) -> dict[str, Array]:
    if array.dtype.names:
        return {name: array.reshape(-1)[name] for name in array.dtype.names}
    if array.ndim not in (2, 3) or array.shape[-1] < 3:
        raise SpcliError(f"the array has shape {list(array.shape)}, not [points, 3 or more]")
    table = array.reshape(-1, array.shape[-1])  # An organized cloud is [rows, columns, fields].
    width = table.shape[1]
    if names is None and width > 64 and 0 < len(table) < width:
        raise SpcliError(
            f"the array has shape {list(array.shape)}, which looks transposed",
            "Save it with one row for each point.",
        )
    if names is None:
        names = [*AXIS_NAMES, *(f"column{index}" for index in range(3, width))]
    if len(names) != width:
        raise SpcliError(f"the array has {width} columns, but --fields names {len(names)}")
    return {name: table[:, index] for index, name in enumerate(names) if name != "_"}
