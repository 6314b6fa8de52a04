"""Telling whether a tensor on the CPU has changed.

Torch's version counter misses a change made through `.data` or NumPy, so the bytes are compared.
"""

import ctypes

from torch import Tensor

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t


class Snapshot:
    def __init__(self, values: Tensor) -> None:
        self._layout = shape, strides, _ = values.shape, values.stride(), values.dtype
        last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        size = (last + 1) * values.element_size() if values.numel() else 0
        self._bytes = ctypes.string_at(values.data_ptr(), size)

    def matches(self, values: Tensor) -> bool:
        if (values.shape, values.stride(), values.dtype) != self._layout:
            return False
        return not _memcmp(self._bytes, values.data_ptr(), len(self._bytes))
