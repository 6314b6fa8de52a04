"""Torch's weights in a core's own layout. On the CPU they are packed again only if they change."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from spcli.backends.bridge import Bridge
from spcli.backends.cpu import CpuBackend
from spcli.backends.snapshot import Snapshot
from spcli.data.precision import Precision


class _Packed(NamedTuple):
    source: Snapshot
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
    view = bridge.core.name, weight.storage_offset(), weight.stride()
    known = views.get(view)
    if known is None or not known.source.matches(weight):
        known = views[view] = _Packed(Snapshot(weight), pack(bridge, weight))
    return known.weights
