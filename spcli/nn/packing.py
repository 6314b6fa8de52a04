"""Torch's weights in a core's own layout. On the CPU they are packed again only if they change."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from spcli.backends.compiled import Kernel
from spcli.backends.cpu import CpuBackend
from spcli.data.precision import Precision
from spcli.nn.bridge import Bridge
from spcli.nn.snapshot import Snapshot

# Gives a stored weight as [out, in, *kernel]. It is only called where that view is needed.
Arrange = Callable[[Tensor], Tensor]


def as_stored(weight: Tensor) -> Tensor:
    return weight


class _Loaded(NamedTuple):
    weight: Snapshot
    bias: Snapshot | None
    kernel: Kernel


# For each storage, an entry for each view of it that has been packed.
_loaded: WeakKeyDictionary[UntypedStorage, dict[object, _Loaded]] = WeakKeyDictionary()


def pack(bridge: Bridge, weight: Tensor, reverse_taps: bool = False) -> Any:
    """`weight` is [out, in, *kernel], with any strides."""
    core, taps = bridge.core, weight.detach().float().reshape(*weight.shape[:2], -1)
    if isinstance(core, CpuBackend):
        return core.pack_strided_weights(taps.numpy()[..., :: -1 if reverse_taps else 1])
    flat = (taps.flip(2) if reverse_taps else taps).flatten(1)
    return core.pack_weights(bridge.enter(flat), taps.shape[2], Precision.FP32)


def load_kernel(
    bridge: Bridge, weight: Tensor, bias: Tensor | None, arrange: Arrange = as_stored
) -> Kernel:
    if not weight.is_cpu:  # Comparing would make the host wait, and a GPU packs quickly.
        return _load_anew(bridge, arrange(weight), bias)
    views = _loaded.setdefault(weight.untyped_storage(), {})
    view = bridge.core.name, weight.storage_offset(), arrange, bias is None
    known = views.get(view)
    if (
        known is None
        or not known.weight.matches(weight)
        or (known.bias is not None and bias is not None and not known.bias.matches(bias))
    ):
        kernel = _load_anew(bridge, arrange(weight), bias)
        known = _Loaded(Snapshot(weight), None if bias is None else Snapshot(bias), kernel)
        views[view] = known
    return known.kernel


def _load_anew(bridge: Bridge, weight: Tensor, bias: Tensor | None) -> Kernel:
    row = None if bias is None else bridge.enter(bias.detach()[None].to(torch.float32, copy=True))
    return Kernel(pack(bridge, weight), row, Precision.FP32)
