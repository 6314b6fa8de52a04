"""Telling whether a tensor on the CPU has changed.

Torch's version counter misses a change made through `.data` or NumPy, so the bytes are compared.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_AnySize = ctypes.c_char * 2**46  # One type for all, since making one for each size is slow.


class Snapshot:
    def __init__(self, values: Tensor) -> None:
        self._layout = address, shape, strides, _ = _layout_of(values)
        last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        size = (last + 1) * values.element_size() if values.numel() else 0
        self._memory: Any = memoryview(_AnySize.from_address(address))[:size] if size else b""
        self._copy = bytearray(self._memory)

    def matches(self, values: Tensor) -> bool:
        # The memory is read only once it is known to be that of a living tensor.
        return _layout_of(values) == self._layout and self._copy == self._memory


def _layout_of(values: Tensor) -> tuple[int, Sequence[int], Sequence[int], object]:
    return values.data_ptr(), values.shape, values.stride(), values.dtype
