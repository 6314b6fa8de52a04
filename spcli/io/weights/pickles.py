"""Reading a pickle without running its code.

A pickle may name any function. Here no name is ever imported: each becomes an inert stand-in,
apart from the few that describe NumPy arrays.
"""

import math
import re
from collections.abc import Iterator
from pickle import _Unpickler as PythonUnpickler
from typing import IO, Any

import numpy as np

from spcli.errors import SpcliError
from spcli.io.weights.lazy import LazyArray

MAX_DEPTH = 100
MAX_OBJECTS = 5_000_000

# Where a pickled module keeps what its state dict would hold.
_MODULE_CONTAINERS = ("_modules", "_parameters", "_buffers")


class StandIn(dict[Any, Any]):
    """Takes whatever a pickle does to an object. It keeps the items and the state."""

    label = ""  # The name that the pickle asked for.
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
    """`array` stays None unless it holds plain numbers."""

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


# The unpickler in C sizes its memo by an index that the file gives, so this is the one in Python.
class InertUnpickler(PythonUnpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")

    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "numpy", "dtype":
                return lambda *arguments: _NumpyType(*arguments)
            case "numpy", "_reconstruct":
                return lambda *_: _NumpyArray()
            case "numpy", "_frombuffer":
                return lambda *arguments: _numbers(*arguments)
            case "_codecs", "encode":
                return lambda text, *_: text
        return type("StandIn", (StandIn,), {"label": name})


def named_arrays(content: Any) -> Iterator[tuple[str, LazyArray]]:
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
