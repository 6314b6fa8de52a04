"""NumPy's `.npy` and `.npz`, never unpickled, and never larger than the file can hold."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from typing_extensions import Self

from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.io.clouds.records import count_mismatch
from spcli.io.files import atomic_write, file_size, read_head

GREATEST_DEFLATE_RATIO = 1032
ARCHIVE_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


@dataclass(frozen=True)
class ArrayHeader:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran_order: bool
    start: int  # The offset of the values in the file.


def read_npy(path: Path) -> Array:
    size = file_size(path)
    with path.open("rb") as file:
        return _read_array(file, size)


def read_npy_header(path: Path) -> ArrayHeader:
    """The header of an `.npy` file, checked against the file's size."""
    size = file_size(path)
    with path.open("rb") as file:
        return _checked_header(file, size)


def _read_header(file: IO[bytes]) -> ArrayHeader:
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
    except (ValueError, SyntaxError, TypeError, TokenError) as error:
        raise SpcliError(f"this is not a whole NumPy array: {str(error)[:200]}") from None
    if dtype.hasobject:
        raise SpcliError(
            "the array holds pickled Python objects, which could run code when loaded",
            "Save arrays of numbers instead.",
        )
    if min(shape, default=0) < 0:
        raise SpcliError(f"the array's header gives the shape {list(shape)}")
    return ArrayHeader(shape, dtype, is_fortran_order, file.tell())


def _checked_header(file: IO[bytes], size: int) -> ArrayHeader:
    header = _read_header(file)
    needed, present = math.prod(header.shape) * header.dtype.itemsize, size - header.start
    if needed != present:
        raise count_mismatch(needed, present, f"bytes for an array of {list(header.shape)}")
    return header


def _read_array(file: IO[bytes], size: int) -> Array:
    _checked_header(file, size)
    file.seek(0)
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        raise SpcliError(f"cannot read the array: {error}") from None


class Archive(Mapping[str, Array]):
    """An open `.npz`. Each array is read when asked for."""

    def __init__(self, path: Path) -> None:
        self._size = file_size(path)
        try:
            self._zip = zipfile.ZipFile(path)
        except (*ARCHIVE_FAULTS, ValueError) as error:
            if not read_head(path).startswith(b"PK"):
                raise SpcliError("this is not an .npz archive: it does not start as one") from None
            raise SpcliError(f"the .npz archive has no whole table of contents ({error})") from None
        self._members = {
            member.filename.removesuffix(".npy"): member
            for member in self._zip.infolist()
            if member.filename.endswith(".npy")
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._zip.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> Array:
        member = self._members[name]
        size = min(member.file_size, self._size * GREATEST_DEFLATE_RATIO)
        array: Array = self._read(name, lambda file: _read_array(file, size))
        return array

    def shape(self, name: str) -> tuple[int, ...]:
        shape: tuple[int, ...] = self._read(name, _read_header).shape
        return shape

    def _read(self, name: str, reader: Any) -> Any:
        try:
            with self._zip.open(self._members[name]) as file:
                return reader(file)
        except SpcliError as error:
            raise SpcliError(f"'{name}': {error.message}", error.hint) from None
        except (*ARCHIVE_FAULTS, ValueError) as error:
            raise SpcliError(f"cannot read the array '{name}': {error}") from None


@dataclass(frozen=True)
class Streamed:
    """An array to write, whose rows are produced a few at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    parts: Iterable[Array]


def write_npz(path: Path, arrays: Mapping[str, Array | Streamed]) -> None:
    with atomic_write(path) as file:
        write_archive(file, arrays)


def write_archive(file: IO[bytes], arrays: Mapping[str, Array | Streamed]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for part in array.parts if isinstance(array, Streamed) else [array]:
                    member.write(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
