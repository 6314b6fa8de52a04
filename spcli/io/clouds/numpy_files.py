"""Clouds saved with NumPy: a table of columns, a structured array, or an array for each field."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spcli.data.cloud import CloudDetails, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing, option
from spcli.io.arrays import Archive, read_npy, write_archive
from spcli.io.clouds.columns import Losses, as_type, columns_of, flattened
from spcli.io.clouds.contents import Contents, ReadOptions

TABLE_NAMES = ("points", "xyz", "coord", "pos", "positions")
_TRIPLES = {
    **dict.fromkeys(("rgb", "color", "colors", "colour", "colours"), ("r", "g", "b")),
    **dict.fromkeys(("normal", "normals"), ("nx", "ny", "nz")),
}


def read_array(path: Path, options: ReadOptions) -> Contents:
    return Contents(_columns(read_npy(path), options.names))


def read_archive(path: Path, options: ReadOptions) -> Contents:
    with Archive(path) as archive:
        if holds_tensors(archive):
            raise SpcliError("this file holds sparse tensors, not a cloud of points")
        return from_arrays(dict(archive), options.names)


def write(file: BinaryIO, cloud: PointCloud, path: Path) -> Losses:
    if path.suffix.lower() == ".npz":
        write_archive(file, cloud.fields)
        return []
    columns, losses = flattened(columns_of(cloud)), Losses()
    kind = np.result_type(np.float32, *columns.values()).name
    np.save(file, np.stack([as_type(n, v, kind, losses) for n, v in columns.items()], axis=1))
    if len(columns) > 3:
        names = ",".join(map(shlex.quote, columns))
        losses.append(f"it has no names: read it with {option('fields')} {names}")
    return losses


def from_arrays(arrays: dict[str, Array], names: Sequence[str] | None) -> Contents:
    """From an array for each field, or from a table of points with further arrays beside it."""
    unread = []
    by_lower = {name.lower(): name for name in arrays}
    if all(axis in by_lower for axis in AXIS_NAMES):
        points, columns = arrays[by_lower["x"]].size, {}
    else:
        tables = [by_lower[name] for name in TABLE_NAMES if name in by_lower] or list(arrays)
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
            unread.append(f"the array '{name}'")  # A pose, a time stamp or a note.
            continue
        parts = {name: array[:, 0] if array.shape[1:] == (1,) else array}
        if name.lower() in _TRIPLES and array.shape[1:] == (3,):
            parts = dict(zip(_TRIPLES[name.lower()], array.T, strict=True))
        if twice := sorted(parts.keys() & columns.keys()):
            raise SpcliError(f"the field '{twice[0]}' is there twice")
        columns |= parts
    return Contents(columns, CloudDetails(unread=tuple(unread)))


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
        raise SpcliError(
            f"the array has {width} columns, but {option('fields')} names {len(names)}"
        )
    return {name: table[:, index] for index, name in enumerate(names) if name != "_"}
