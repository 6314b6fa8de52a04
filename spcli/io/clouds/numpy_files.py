"""Clouds saved with NumPy: a table of columns, a structured array, or an array for each field.

Pointcept's scenes are such arrays too: a folder of `.npy` files, or a `.pth` with a dict of them.
"""

import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spcli.data.cloud import CloudDetails
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing, located, option
from spcli.io.arrays import Archive, read_npy, read_npy_header, write_archive
from spcli.io.clouds.columns import Losses, columns_of, flattened
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.clouds.formats import files_read
from spcli.io.clouds.parts import Parts
from spcli.io.clouds.records import Casts, read_rows

TABLE_NAMES = ("points", "xyz", "coord", "pos", "positions")
_TRIPLES = {
    **dict.fromkeys(("rgb", "color", "colors", "colour", "colours"), ("r", "g", "b")),
    **dict.fromkeys(("normal", "normals"), ("nx", "ny", "nz")),
}


def needs_whole(path: Path) -> bool:
    """Whether an `.npy` cannot be split, since its rows do not lie one after another."""
    header = read_npy_header(path)
    return header.is_fortran_order or not header.shape or header.dtype.itemsize == 0


def read_array(path: Path, options: ReadOptions) -> Iterator[Contents]:
    if options.at_once is None:
        yield Contents(_columns(read_npy(path), options.names))
        return
    header = read_npy_header(path)
    names = [] if header.dtype.names else _column_names(header.shape, options.names)
    row = np.dtype((header.dtype, (len(names),) if names else ()))
    rows = math.prod(header.shape[:-1] if names else header.shape)
    for table in read_rows(path, header.start, row, rows, options.part_length(row.itemsize)):
        yield Contents(_columns(table, names))


def read_archive(path: Path, options: ReadOptions) -> Contents:
    with Archive(path) as archive:
        if holds_tensors(archive):
            raise SpcliError("this file holds sparse tensors, not a cloud of points")
        return from_arrays(dict(archive), options.names)


def read_scene(path: Path, options: ReadOptions) -> Contents:
    arrays = {}
    if path.is_dir():
        for file in files_read(path):
            with located(file.name):
                arrays[file.stem] = read_npy(file)
        return from_arrays(arrays, options.names)
    from spcli.io.weights.torch_files import read_torch_file

    stored = read_torch_file(path)
    if not {name.lower() for name in stored} & {"x", *TABLE_NAMES}:
        raise SpcliError(
            f"this torch file has no array 'coord' of points. It has: {listing(stored, 5)}"
        )
    return from_arrays({name: lazy.read().copy() for name, lazy in stored.items()}, options.names)


def write(file: BinaryIO, parts: Parts, path: Path) -> Losses:
    if path.suffix.lower() == ".npz":
        write_archive(file, parts.whole().fields)
        return []
    columns, cast = flattened(columns_of(parts.first)), Casts()
    kind = np.result_type(np.float32, *columns.values())
    header = {"descr": kind.str, "fortran_order": False, "shape": (parts.count, len(columns))}
    np.lib.format.write_array_header_1_0(file, header)
    for part in parts:
        named = flattened(columns_of(part)).items()
        file.write(np.stack([cast(name, values, kind) for name, values in named], 1).tobytes())
    losses = cast.losses
    if len(columns) > 3:
        names = ",".join(map(shlex.quote, columns))
        losses.append(f"it has no names: read it with {option('fields')} {names}")
    return losses


def from_arrays(arrays: dict[str, Array], names: Sequence[str] | None) -> Contents:
    """The cloud in an array for each field, or in a table of points with more arrays beside it."""
    unread = []
    by_lower = {name.lower(): name for name in arrays}
    if all(axis in by_lower for axis in AXIS_NAMES):
        points, columns = arrays[by_lower["x"]].size, {}
    else:
        tables = [by_lower[name] for name in TABLE_NAMES if name in by_lower] or list(arrays)
        if len(tables) != 1:
            raise SpcliError(
                f"any of these arrays could hold the points: {listing(arrays)}",
                "Name one of them 'points', or save x, y and z as separate arrays.",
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


def _columns(array: Array, names: Sequence[str] | None) -> Columns:
    if array.dtype.names:
        return {name: array.reshape(-1)[name] for name in array.dtype.names}
    names = _column_names(array.shape, names)
    table = array.reshape(-1, len(names))  # An organized cloud is [rows, columns, fields].
    return {name: table[:, index] for index, name in enumerate(names) if name != "_"}


def _column_names(shape: tuple[int, ...], names: Sequence[str] | None) -> Sequence[str]:
    if len(shape) not in (2, 3) or (width := shape[-1]) < 3:
        raise SpcliError(f"the array has shape {list(shape)}, not [points, 3 or more]")
    if names is None and width > 64 and 0 < math.prod(shape[:-1]) < width:
        raise SpcliError(
            f"the array has shape {list(shape)}, which looks transposed",
            "Save it with one row for each point.",
        )
    if names is not None and len(names) != width:
        raise SpcliError(
            f"the array has {width} columns, but {option('fields')} names {len(names)}"
        )
    return names or [*AXIS_NAMES, *(f"column{index}" for index in range(3, width))]
