"""An array in a weights file, which is read only if a network uses it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import numpy as np

from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError


@dataclass(frozen=True)
class LazyArray:
    """A shape, and a function that reads the values. Optimizer state is thus never read."""

    shape: Shape
    read: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "LazyArray":
        return cls(array.shape, array.view)

    @classmethod
    def unsupported(cls, shape: Shape, type_name: str) -> "LazyArray":
        """A tensor of an unsupported type, which is an error only if it is read."""
        return cls(shape, partial(_refuse, f"spcli does not read the type {type_name}"))

    def in_memory(self) -> "LazyArray":
        try:
            return self.of(self.read())
        except SpcliError as error:
            return LazyArray(self.shape, partial(_refuse, error.message))


def _refuse(message: str) -> NoReturn:
    raise SpcliError(message)


def item_size(type_name: str) -> int:
    return 2 if type_name == "bfloat16" else np.dtype(type_name).itemsize


def decode(data: bytes, type_name: str, byte_order: str = "<") -> Array:
    """`type_name` is one of NumPy's, or bfloat16, which is widened to float32."""
    if type_name != "bfloat16":
        return np.frombuffer(data, byte_order + np.dtype(type_name).str[1:])
    import ml_dtypes

    words = decode(data, "uint16", byte_order).astype(np.uint16)  # In the machine's byte order.
    return np.asarray(words.view(ml_dtypes.bfloat16), np.float32)
