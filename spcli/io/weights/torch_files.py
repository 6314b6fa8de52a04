"""The arrays in a file that `torch.save` wrote, in either of its formats, without torch.

A pickle may name any function. Here no name is ever imported: each becomes an inert stand-in,
apart from the few that describe tensors and NumPy arrays.
"""

import io
import math
import re
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from pickle import _Unpickler as PythonUnpickler
from typing import IO, Any

import numpy as np

from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.io.arrays import ARCHIVE_FAULTS, GREATEST_DEFLATE_RATIO
from spcli.io.files import file_size
from spcli.io.weights.lazy import LazyArray, decode, item_size

MAX_DEPTH = 100
MAX_OBJECTS = 5_000_000
MAX_PICKLE_BYTES = 1 << 30

# Where a pickled module keeps what its state dict would hold.
_MODULE_CONTAINERS = ("_modules", "_parameters", "_buffers")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_NAME_LENGTHS_AT = 26  # In a zip member's header: the lengths of its name and its extra field.
_STORAGE_TYPES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "Untyped": "uint8", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    "QInt32": "int32", "QInt8": "int8", "QUInt8": "uint8", "QUInt4x2": "uint8", "QUInt2x4": "uint8",
}  # fmt: skip
_UNSIGNED_TYPES = ("uint16", "uint32", "uint64")  # Newer types have no storage class of their own.


def is_torch_file(head: bytes) -> bool:
    if head.startswith(b"PK\x03\x04"):
        return b".npy" not in head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return _LEGACY_MAGIC.to_bytes(10, "little") in head[:24]


def read_torch_file(path: Path) -> dict[str, LazyArray]:
    """Each torch tensor and NumPy array, under the dotted path that leads to it."""
    storages = _Storages(path)
    try:
        with path.open("rb") as file:
            read = _read_zip if file.peek(2).startswith(b"PK") else _read_legacy
            return dict(_named_arrays(read(file, storages)))
    except (SpcliError, OSError):
        raise
    except Exception as error:  # A pickle can raise nearly anything.
        raise SpcliError(
            f"cannot read this torch file ({type(error).__name__}: {str(error)[:100]})"
        ) from None


class StandIn(dict[Any, Any]):
    """Replaces any class that a pickle names, and keeps only its items and its state."""

    label = ""  # The name that the pickle asked for.
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any, **_: Any) -> None:
        pairs = arguments[0] if arguments and isinstance(arguments[0], list) else ()
        self.update((p[0], p[1]) for p in pairs if isinstance(p, list | tuple) and len(p) == 2)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *_: Any) -> "StandIn":
        return StandIn()

    def append(self, _: Any) -> None:
        pass

    extend = add = append


class _NumpyType:
    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.byte_order = code, "|"

    def __setstate__(self, state: Any) -> None:
        self.byte_order = state[1]


class _NumpyArray:
    """Replaces a pickled ndarray. `array` stays None unless it holds plain numbers."""

    array: LazyArray | None = None

    def __setstate__(self, state: Any) -> None:
        shape, kind, is_fortran, data = state[-4:]
        self.array = _numbers(data, kind, shape, "F" if is_fortran else "C")


def _numbers(data: Any, kind: Any, shape: Any, order: str, axes: Any = None) -> LazyArray | None:
    if not isinstance(kind, _NumpyType) or not re.fullmatch(r"[biuf][1248]", kind.code):
        return None
    if math.prod(shape) == 0:
        data = b""
    elif isinstance(data, str):  # Pickle protocol 2 has no type for bytes.
        data = data.encode("latin1")
    flat = np.frombuffer(data, kind.byte_order + kind.code)
    array = flat.reshape(shape, order="F" if order == "F" else "C")
    return LazyArray.of(array if axes is None else array.transpose(axes))


def _named_arrays(content: Any) -> Iterator[tuple[str, LazyArray]]:
    """Each array in what was unpickled, under the dotted path that leads to it."""
    pending: list[tuple[tuple[str, ...], tuple[int, ...], Any]] = [((), (), content)]
    for _ in range(MAX_OBJECTS):
        if not pending:
            return
        path, parents, value = pending.pop()
        if isinstance(value, _NumpyArray):
            value = value.array
        if isinstance(value, LazyArray):
            yield ".".join(path), value
        elif isinstance(value, dict | list | tuple) and id(value) not in parents:
            if len(parents) > MAX_DEPTH:
                raise SpcliError(f"its objects nest deeper than the limit of {MAX_DEPTH}")
            items = value.items() if isinstance(value, dict) else enumerate(value)
            parents = (*parents, id(value))
            pending += [
                (path if key in _MODULE_CONTAINERS else (*path, str(key)), parents, item)
                for key, item in reversed(list(items))
                if isinstance(key, str | int)
                and isinstance(item, LazyArray | _NumpyArray | dict | list | tuple)
            ]
    raise SpcliError(f"it holds more than the limit of {MAX_OBJECTS:,} objects")


class _Storages:
    """The flat buffers that tensors are views of."""

    def __init__(self, path: Path) -> None:
        self.path, self.file_size, self.byte_order = path, file_size(path), "<"
        self.sizes: dict[str, int] = {}  # In bytes.
        self.places: dict[str, zipfile.ZipInfo | int] = {}  # A member of the archive, or an offset.

    def read(self, key: str, type_name: str) -> Array:
        place = self.places[key]
        with self.path.open("rb") as file:
            if isinstance(place, int):
                file.seek(place)
                data = file.read(self.sizes[key])
            else:
                data = _read_member(file, place)
        if len(data) != self.sizes[key]:
            raise _wrong_size(f"the storage '{key}'", len(data), self.sizes[key])
        return decode(data, type_name, self.byte_order)


def _wrong_size(subject: str, found: int, declared: int) -> SpcliError:
    return SpcliError(f"{subject} has {found:,} bytes, but its tensors need {declared:,}")


def _read_member(file: IO[bytes], member: zipfile.ZipInfo) -> bytes:
    """Read one member directly, since `ZipFile` would parse the directory for each tensor."""
    try:
        file.seek(member.header_offset + _NAME_LENGTHS_AT)
        file.seek(sum(struct.unpack("<HH", file.read(4))), io.SEEK_CUR)
        return zipfile.ZipExtFile(file, "r", member).read()
    except zipfile.BadZipFile:
        raise SpcliError(f"the file is damaged: '{member.filename}' fails its checksum") from None
    except (*ARCHIVE_FAULTS, struct.error) as error:
        raise SpcliError(f"cannot read '{member.filename}' in the archive ({error!r})") from None


def _read_zip(file: IO[bytes], storages: _Storages) -> Any:
    if not zipfile.is_zipfile(file):
        raise SpcliError(
            "the file is cut short: it starts as a zip archive, but lacks the archive's end"
        )
    with zipfile.ZipFile(file) as archive:
        members = {member.filename: member for member in archive.infolist()}
    pickles = [member for name, member in members.items() if name.partition("/")[2] == "data.pkl"]
    if len(pickles) != 1:
        raise SpcliError("this is a zip archive, but not one that torch.save wrote")
    if pickles[0].file_size > MAX_PICKLE_BYTES:
        raise SpcliError(f"its pickle is over the limit of {MAX_PICKLE_BYTES:,} bytes")
    if pickles[0].CRC == 0:  # It was saved with checksums off, which writes zeros for them.
        for member in members.values():
            del member.CRC
    folder = pickles[0].filename.removesuffix("data.pkl")
    order = members.get(f"{folder}byteorder")
    if order is not None and order.file_size == 3 and _read_member(file, order) == b"big":
        storages.byte_order = ">"
    content = _TorchUnpickler(io.BytesIO(_read_member(file, pickles[0])), storages).load()
    for key, size in storages.sizes.items():
        if (stored := members.get(f"{folder}data/{key}")) is None:
            raise SpcliError(f"the archive lacks the storage '{key}', which a tensor needs")
        present = min(stored.file_size, storages.file_size * GREATEST_DEFLATE_RATIO)
        if present != size:
            raise _wrong_size(f"the storage '{key}'", present, size)
        storages.places[key] = stored
    return content


def _read_legacy(file: IO[bytes], storages: _Storages) -> Any:
    """The file holds five pickles, and then each storage behind its count."""
    *_, content, keys = (_TorchUnpickler(file, storages).load() for _ in range(5))
    end = file.tell()
    for key in keys:
        storages.places[key] = end + 8
        end += 8 + storages.sizes[key]
    if lacking := storages.sizes.keys() - storages.places.keys():
        raise SpcliError(f"the file lacks the storage '{min(lacking)}', which a tensor needs")
    if end != storages.file_size:
        subject = "the file is cut short: it" if storages.file_size < end else "the file"
        raise _wrong_size(subject, storages.file_size, end)
    return content


class _TorchUnpickler(PythonUnpickler):
    """Based on Python's unpickler, since the one in C sizes its memo by an index in the file."""

    def __init__(self, file: IO[bytes], storages: _Storages) -> None:
        super().__init__(file, encoding="latin1")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match "numpy" if module.startswith("numpy.") else module, name:
            case "numpy", "dtype":
                return lambda *arguments: _NumpyType(*arguments)
            case "numpy", "_reconstruct":
                return lambda *_: _NumpyArray()
            case "numpy", "_frombuffer":
                return lambda *arguments: _numbers(*arguments)
            case "_codecs", "encode":
                return lambda text, *_: text
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, *view: self._tensor(*storage, *view[:3])
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda storage, *view: self._newer_tensor(storage[0], view[5].label, view)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":
                return lambda rebuild, _, arguments, __: rebuild(*arguments)
        return type("StandIn", (StandIn,), {"label": name})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":
            return identity[1]  # The class of a module that was saved with its source.
        _, kind, key, _, count, *view = identity
        type_name = _STORAGE_TYPES.get(kind.label.removesuffix("Storage"))
        if type_name is None or type(count) is not int or count < 0 or any(view):
            raise SpcliError(f"it holds a kind of storage that spcli does not read: {kind.label}")
        self._storages.sizes.setdefault(key, count * item_size(type_name))
        return key, type_name

    def _newer_tensor(self, key: str, type_name: str, view: Any) -> LazyArray:
        if type_name in _UNSIGNED_TYPES:
            return self._tensor(key, type_name, *view[:3])
        return LazyArray.unsupported(tuple(map(int, view[1])), type_name)

    def _tensor(
        self, key: str, type_name: str, offset: int, shape: Shape, strides: Shape
    ) -> LazyArray:
        storages, shape, strides = self._storages, tuple(shape), tuple(strides)
        count, remainder = divmod(storages.sizes[key], item_size(type_name))
        last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        valid = all(type(number) is int and number >= 0 for number in (offset, *shape, *strides))
        if not valid or remainder or (0 not in shape and last >= count):
            raise SpcliError(f"a tensor of {list(shape)} reaches beyond its storage")

        def read() -> Array:
            flat = storages.read(key, type_name)[offset:]
            steps = [step * flat.itemsize for step in strides]
            return np.lib.stride_tricks.as_strided(flat, shape, steps, writeable=False)

        return LazyArray(shape, read)
