"""Torch's weights in a core's own layout. On the CPU they are packed again only when they change.

Torch's version counter misses a change made through `.data` or NumPy, so the bytes are compared.
"""

import ctypes
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from spcli.backends.bridge import Bridge
from spcli.backends.cpu import CpuBackend
from spcli.data.precision import Precision

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t


class _Packed(NamedTuple):
    source: bytes
    weights: Any


# For each storage, an entry for each view of it that has been packed.
_packed: WeakKeyDictionary[UntypedStorage, dict[object, _Packed]] = WeakKeyDictionary()


def pack(bridge: Bridge, weight: Tensor, reverse_taps: bool = False) -> Any:
    """`weight` is [out, in, *kernel], with any strides."""
    core, taps = bridge.core, weight.detach().float().reshape(*weight.shape[:2], -1)
    if isinstance(core, CpuBackend):
        return core.pack_strided_weights(taps.numpy()[..., :: -1 if reverse_taps else 1])
    flat = (taps.flip(2) if reverse_taps else taps).flatten(1)
    return core.pack_weights(bridge.enter(flat), taps.shape[2], Precision.FP32)


def pack_if_changed(bridge: Bridge, weight: Tensor) -> Any:
    if not weight.is_cpu:  # Comparing would make the host wait, and a GPU packs quickly.
        return pack(bridge, weight)
    views = _packed.setdefault(weight.untyped_storage(), {})
    view = bridge.core.name, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    known = views.get(view)
    if known is None or _memcmp(known.source, weight.data_ptr(), len(known.source)):
        known = views[view] = _Packed(_bytes_of(weight), pack(bridge, weight))
    return known.weights


def _bytes_of(weight: Tensor) -> bytes:
    last = sum((size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True))
    return ctypes.string_at(weight.data_ptr(), (last + 1) * weight.element_size())
