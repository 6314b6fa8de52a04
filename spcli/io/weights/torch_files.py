"""The tensors in a file that `torch.save` wrote, in either of its formats, without torch.

Such a file is a pickle, which may name any function. Here no name is ever imported: each becomes
an inert stand-in, apart from the few that describe tensors.
"""

import io
import pickle
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.io.arrays import ARCHIVE_FAULTS, GREATEST_DEFLATE_RATIO
from spcli.io.clouds.records import count_mismatch
from spcli.io.files import file_size

MAX_PICKLE_BYTES = 1 << 30
MAX_DEPTH = 100
MAX_OBJECTS = 5_000_000

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_TYPES = {"Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": "V2", "Long": "i8", "Int": "i4"}
_TYPES |= {"Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "?", "Untyped": "u1"}
_TYPES |= {
    "ComplexFloat": "c8",
    "ComplexDouble": "c16",
    "QInt8": "i1",
    "QUInt8": "u1",
    "QInt32": "i4",
}
# Where a pickled module keeps what its state dict would hold.
_TRANSPARENT = ("_modules", "_parameters", "_buffers")


@dataclass(frozen=True)
class LazyArray:
    """Most of a checkpoint may be optimizer state, which is never read."""

    shape: Shape
    read: Callable[[], Array]


def is_torch_file(head: bytes) -> bool:
    if head.startswith(b"PK\x03\x04"):
        return b".npy" not in head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return _LEGACY_MAGIC.to_bytes(10, "little") in head[:24]


def read_torch_file(path: Path) -> dict[str, LazyArray]:
    """Each tensor under the dotted path that leads to it."""
    storages = _Storages(path)
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            content = _read_zip(file, storages) if zipped else _read_legacy(file, storages)
        return dict(_flatten(content))
    except (SpcliError, OSError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise SpcliError(
            f"the checkpoint is damaged or cut short ({type(error).__name__}: {str(error)[:100]})"
        ) from None


class _Storages:
    def __init__(self, path: Path) -> None:
        self.path, self.size, self.order = path, file_size(path), "<"
        self.declared: dict[str, tuple[str, int]] = {}  # Each one's type and count.
        self.places: dict[str, str | int] = {}  # A member of the archive, or an offset.

    def bytes_of(self, key: str) -> int:
        kind, count = self.declared[key]
        return np.dtype(kind).itemsize * count

    def read(self, key: str) -> Array:
        (kind, count), place = self.declared[key], self.places[key]
        dtype = np.dtype(self.order + kind.replace("V", "u"))
        if isinstance(place, int):
            values = np.fromfile(self.path, dtype, count, offset=place)
        else:
            try:
                with zipfile.ZipFile(self.path) as archive:
                    values = np.frombuffer(archive.read(place), dtype, count)
            except (*ARCHIVE_FAULTS, ValueError) as error:
                raise SpcliError(f"the checkpoint is damaged ({error})") from None
        # bfloat16 is the top half of a float32.
        return (values.astype(np.uint32) << 16).view(np.float32) if kind == "V2" else values


def _read_zip(file: IO[bytes], storages: _Storages) -> Any:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename: member for member in archive.infolist()}
        pickles = [name for name in members if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise SpcliError("this is a zip archive, but not a torch checkpoint")
        if members[pickles[0]].file_size > MAX_PICKLE_BYTES:
            raise SpcliError(f"its description is over the limit of {MAX_PICKLE_BYTES:,} bytes")
        folder = pickles[0].removesuffix("data.pkl")
        if f"{folder}byteorder" in members:
            with archive.open(f"{folder}byteorder") as order:
                storages.order = ">" if order.read(3) == b"big" else "<"
        content = _InertUnpickler(io.BytesIO(archive.read(pickles[0])), storages).load()
    for key in storages.declared:
        member = members[f"{folder}data/{key}"]
        present = min(member.file_size, storages.size * GREATEST_DEFLATE_RATIO)
        if present != storages.bytes_of(key):
            raise count_mismatch(storages.bytes_of(key), present, f"bytes for the storage '{key}'")
        storages.places[key] = member.filename
    return content


def _read_legacy(file: IO[bytes], storages: _Storages) -> Any:
    """Five pickles, and then each storage behind its count."""
    *_, content, keys = (_InertUnpickler(file, storages).load() for _ in range(5))
    end = file.tell()
    for key in keys:
        storages.places[key] = end + 8
        end += 8 + storages.bytes_of(key)
    if end != storages.size or storages.places.keys() != storages.declared.keys():
        raise count_mismatch(end, storages.size, "bytes")
    return content


class _StandIn(dict[Any, Any]):
    """Takes whatever a pickle does to an object. It keeps the items and the state."""

    label = ""
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any, **_: Any) -> None:
        pairs = arguments[0] if arguments and isinstance(arguments[0], list) else ()
        self.update(
            (pair[0], pair[1])
            for pair in pairs
            if isinstance(pair, list | tuple) and len(pair) == 2
        )

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *_: Any) -> "_StandIn":
        return _StandIn()

    def append(self, _: Any) -> None:
        pass

    extend = add = append


# The one in C sizes its memo by an index that the file gives.
class _InertUnpickler(pickle._Unpickler):
    def __init__(self, file: IO[bytes], storages: _Storages) -> None:
        super().__init__(file, encoding="latin1")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in (("torch._utils", f"_rebuild_tensor{v}") for v in ("", "_v2")):
            return lambda *arguments: self._tensor(*arguments[:4])
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda rebuild, _, arguments, __: rebuild(*arguments)
        return type("StandIn", (_StandIn,), {"label": name})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":
            return identity[1]  # The class of a module that was saved with its source.
        _, kind, key, _, count, *view = identity
        code = _TYPES.get(kind.label.removesuffix("Storage"))
        if code is None or type(count) is not int or count < 0 or any(view):
            raise SpcliError(f"it holds a kind of storage that spcli does not read: {kind.label}")
        self._storages.declared.setdefault(key, (code, count))
        return key

    def _tensor(self, key: str, offset: int, shape: Shape, strides: Shape) -> LazyArray:
        storages, shape = self._storages, tuple(shape)
        numbers = (offset, *shape, *strides)
        last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        sound = all(type(number) is int and number >= 0 for number in numbers)
        if not sound or (0 not in shape and last >= storages.declared[key][1]):
            raise SpcliError(f"a tensor of {list(shape)} reaches beyond its storage")

        def read() -> Array:
            flat = storages.read(key)[offset:]
            steps = [step * flat.itemsize for step in strides]
            return np.lib.stride_tricks.as_strided(flat, shape, steps, writeable=False)

        return LazyArray(shape, read)


def _flatten(content: Any) -> Iterator[tuple[str, LazyArray]]:
    pending: list[tuple[tuple[str, ...], tuple[int, ...], Any]] = [((), (), content)]
    for _ in range(MAX_OBJECTS):
        if not pending:
            return
        path, within, value = pending.pop()
        if isinstance(value, LazyArray):
            yield ".".join(path), value
        elif isinstance(value, dict | list | tuple) and id(value) not in within:
            if len(within) > MAX_DEPTH:
                raise SpcliError(f"its objects nest deeper than the limit of {MAX_DEPTH}")
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [
                (path if key in _TRANSPARENT else (*path, str(key)), (*within, id(value)), item)
                for key, item in reversed(list(items))
                if isinstance(key, str | int) and isinstance(item, LazyArray | dict | list | tuple)
            ]
    raise SpcliError(f"it holds more than the limit of {MAX_OBJECTS:,} objects")
