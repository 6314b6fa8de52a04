"""Packing torch's weights into a core's layout, with no risk of using stale ones.

The CPU keeps what it has packed until the weights' bytes change. The host cannot see a GPU's bytes,
so a GPU keeps nothing: its kernels read spconv's layout in place, and each call packs any other.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from spcli.backends.compiled import Kernel
from spcli.backends.cpu import CpuBackend
from spcli.backends.cuda import Strided
from spcli.backends.sites import Pairs
from spcli.data.precision import Precision
from spcli.data.tensor import Shape
from spcli.nn.bridge import PRECISIONS, Arrange, Bridge, CudaBridge, Filter, Norm, Watch

Made = TypeVar("Made")

_kept: WeakKeyDictionary[UntypedStorage, dict[object, tuple[list[Watch], Any]]]
_kept = WeakKeyDictionary()


def kept(bridge: Bridge, tensors: Sequence[Tensor], key: object, make: Callable[[], Made]) -> Made:
    """The result of `make`, which on the CPU is reused until one of `tensors` changes."""
    if not isinstance(bridge.core, CpuBackend):
        return make()
    entries = _kept.setdefault(tensors[0].untyped_storage(), {})
    key = bridge.core.name, tensors[0].storage_offset(), len(tensors), key
    entry = entries.get(key)
    if entry is None or not all(w.matches(t) for w, t in zip(entry[0], tensors, strict=True)):
        made = make()
        entry = entries[key] = [bridge.watch(tensor) for tensor in tensors], made
    result: Made = entry[1]
    return result


def load_kernel(bridge: Bridge, filter: Filter, precision: Precision) -> Kernel:
    weight, bias, arrange, groups = filter
    tensors = [weight] if bias is None else [weight, bias]
    return kept(bridge, tensors, (arrange, groups), lambda: pack(bridge, filter, precision))


def pack(
    bridge: Bridge,
    filter: Filter,
    precision: Precision,
    mirrored: bool = False,
    only_call: tuple[Tensor, Pairs] | None = None,
) -> Kernel:
    """`mirrored` reverses the kernel offsets. `only_call` is the input of a kernel used once."""
    if isinstance(bridge, CudaBridge) and filter.groups == 1:
        return pack_on_gpu(bridge, filter, precision, mirrored=mirrored)
    core, weight, bias = (
        bridge.core,
        by_offset(filter.arrange(filter.weight.detach())).float(),
        filter.bias,
    )
    packed: Any
    if isinstance(core, CpuBackend) and filter.groups == 1:
        call = only_call and (bridge.enter(only_call[0]), only_call[1])
        packed = core.pack_strided_weights(weight.numpy()[..., :: -1 if mirrored else 1], call)
    else:
        flat = bridge.enter((weight.flip(2) if mirrored else weight).flatten(1))
        packed = core.pack_weights(flat, weight.shape[2], precision, filter.groups)
    row = None if bias is None else bridge.enter(bias.detach()[None].to(torch.float32, copy=True))
    return Kernel(packed, row, precision)


def pack_on_gpu(
    bridge: CudaBridge,
    filter: Filter,
    precision: Precision,
    norm: Norm | None = None,
    mirrored: bool = False,
) -> Kernel:
    """Read the parameters where they lie. The kernel then applies the bias and `norm` itself."""
    weight, bias, arrange, _ = filter
    if (view := _view_by_offset(arrange, weight.shape, weight.stride())) is None:
        weight = by_offset(arrange(weight.detach()))
        view = weight.shape, weight.stride()
    shape, (*steps, offset_step) = view
    first = weight.data_ptr()
    if mirrored:
        first += (shape[2] - 1) * offset_step * weight.element_size()
        offset_step = -offset_step
    stored = Strided(weight, first, PRECISIONS[weight.dtype], (*steps, offset_step))
    operands = stored, shape, precision, None if bias is None else strided(bias)
    if norm is None:
        return bridge.core.pack_layer(*operands)
    state = [strided(each) for each in norm.state]
    return bridge.core.pack_layer(*operands, state, norm.eps, norm.rounds_as_torch)


def strided(values: Tensor) -> Strided:
    return Strided(values, values.data_ptr(), PRECISIONS[values.dtype], values.stride())


def by_offset(weight: Tensor) -> Tensor:
    """From [out, in, *kernel] to [out, in, kernel volume]. A copy keeps the fastest axis."""
    outs, ins = weight.shape[:2]
    if weight.stride(0) < weight.stride(1):
        return weight.movedim((0, 1), (-1, -2)).reshape(-1, ins, outs).permute(2, 1, 0)
    return weight.reshape(outs, ins, -1)


@functools.lru_cache(maxsize=1024)
def _view_by_offset(arrange: Arrange, shape: Shape, steps: Shape) -> tuple[Shape, Shape] | None:
    """The shape and strides that `by_offset` gives such a weight, or None if it must copy."""
    stored = torch.empty_strided(shape, steps, device="meta")
    view = by_offset(arrange(stored))
    is_view = view.untyped_storage() is stored.untyped_storage() and not view.storage_offset()
    return (view.shape, view.stride()) if is_view else None
