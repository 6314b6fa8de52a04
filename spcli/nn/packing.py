"""Packing torch's weights into a core's layout, with no risk of using stale ones.

The CPU keeps what it has packed until the weights' bytes change. The host cannot see a GPU's bytes,
so a GPU keeps nothing: its kernels read spconv's layout in place, and each call packs any other.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from spcli.backends.compiled import Kernel
from spcli.backends.cpu import CpuBackend
from spcli.backends.cuda import Strided
from spcli.backends.protocol import Features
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


class View(NamedTuple):
    """How a stored weight's memory reads as [out, in / groups, *kernel]."""

    shape: Shape
    steps: Shape


def readable(bridge: Bridge, filter: Filter) -> tuple[Tensor, View]:
    """The weight and its view. One that the core cannot read is copied, with gradients."""
    weight, arrange, on_gpu = filter.weight, filter.arrange, isinstance(bridge, CudaBridge)
    if weight.dtype is not torch.float32 and not on_gpu:
        weight = weight.float()
    if (view := _find_view(arrange, weight.shape, weight.stride(), on_gpu)) is not None:
        return weight, view
    weight = _by_offset(arrange(weight))
    if not _is_dense(weight.shape, weight.stride()):
        weight = weight.contiguous()
    return weight, View(weight.shape, weight.stride())


@functools.lru_cache(maxsize=1024)
def _find_view(arrange: Arrange, shape: Shape, steps: Shape, by_offset: bool) -> View | None:
    """`by_offset` asks for a single kernel axis. None if no view covers the memory exactly once."""
    if not _is_dense(shape, steps):
        return None
    stored = torch.empty_strided(shape, steps, dtype=torch.uint8, device="cpu")
    view = _by_offset(arrange(stored)) if by_offset else arrange(stored)
    is_view = view.data_ptr() == stored.data_ptr() and view.numel() == stored.numel()
    return View(view.shape, view.stride()) if is_view else None


def _is_dense(shape: Shape, steps: Shape) -> bool:
    expected = 1
    for step, size in sorted(zip(steps, shape, strict=True)):
        if size != 1 and step != expected:
            return False
        expected *= size
    return True


def _by_offset(weight: Tensor) -> Tensor:
    """From [out, in, *kernel] to [out, in, kernel volume]. A copy keeps the fastest axis."""
    outs, ins = weight.shape[:2]
    if weight.stride(0) < weight.stride(1):
        return weight.movedim((0, 1), (-1, -2)).reshape(-1, ins, outs).permute(2, 1, 0)
    return weight.reshape(outs, ins, -1)


def load_kernel(
    bridge: Bridge, filter: Filter, precision: Precision, norm: Norm | None = None
) -> Kernel:
    """For inference. Only a GPU's kernel without groups takes a `norm`, and then applies it."""
    weight, bias, arrange, groups = filter

    def make() -> Kernel:
        return Packer(bridge, *readable(bridge, filter), groups, precision).forwards(bias, norm)

    return kept(bridge, [weight] if bias is None else [weight, bias], (arrange, groups), make)


# The features and pairs of the only call that will use a kernel, which the CPU then packs faster.
OnlyCall = tuple[Features, Pairs] | None


class Packer:
    """A weight from `readable`, as kernels for the convolution and for its input's gradient."""

    def __init__(
        self, bridge: Bridge, weight: Tensor, view: View, groups: int, precision: Precision
    ) -> None:
        self._bridge, self._weight, self._view = bridge, weight, view
        self._groups, self._precision = groups, precision

    def forwards(
        self, bias: Tensor | None, norm: Norm | None = None, call: OnlyCall = None
    ) -> Kernel:
        bridge = self._bridge
        if self._groups == 1 and isinstance(bridge, CudaBridge):
            return self._on_gpu(bridge, self._view, 0, bias, norm)
        if self._groups == 1 and isinstance(bridge.core, CpuBackend):
            packed: Any = bridge.core.pack_strided_weights(self._arranged().numpy(), call)
        else:
            packed = self._in_groups(self._arranged())
        row = None if bias is None else bias.detach()[None].to(torch.float32, copy=True)
        return Kernel(packed, None if row is None else bridge.enter(row), self._precision)

    def backwards(self, mirrored: bool, call: OnlyCall) -> Kernel:
        """With the inputs and outputs swapped, and if `mirrored`, the kernel offsets reversed."""
        bridge, (shape, steps) = self._bridge, self._view
        if self._groups == 1 and isinstance(bridge, CudaBridge):
            (outs, ins, volume), (out_step, in_step, step) = shape, steps
            view = View((ins, outs, volume), (in_step, out_step, -step if mirrored else step))
            return self._on_gpu(bridge, view, (volume - 1) * step if mirrored else 0, None, None)
        if self._groups == 1 and isinstance(bridge.core, CpuBackend):
            reverse = (slice(None, None, -1),) * (len(shape) - 2) if mirrored else ()
            turned = self._arranged().numpy().swapaxes(0, 1)[(slice(None), slice(None), *reverse)]
            return Kernel(bridge.core.pack_strided_weights(turned, call), None, self._precision)
        by_group = self._arranged().reshape(self._groups, -1, shape[1], math.prod(shape[2:]))
        weight = by_group.transpose(1, 2).flatten(0, 1)
        packed = self._in_groups(weight.flip(2) if mirrored else weight)
        return Kernel(packed, None, self._precision)

    def gradient(self, features: Features, gradient: Features, pairs: Pairs) -> Tensor:
        """The weight's gradient, with the weight's strides, to which torch would else copy it."""
        bridge, weight, groups = self._bridge, self._weight, self._groups
        if groups == 1 and isinstance(bridge.core, CpuBackend):
            like = self._arranged().numpy()
            flat = bridge.leave(bridge.core.weight_gradient_like(features, gradient, pairs, like))
            return flat.as_strided(weight.shape, weight.stride())
        flat = bridge.leave(bridge.core.weight_gradient(features, gradient, pairs, groups))
        if groups > 1:
            flat = flat.view(len(flat), groups, -1).transpose(0, 1)
        arranged = flat.reshape(self._view.shape)
        if arranged.stride() == self._view.steps:
            return arranged.as_strided(weight.shape, weight.stride())
        result = weight.new_empty_strided(weight.shape, weight.stride())
        result.as_strided(*self._view).copy_(arranged)
        return result

    def _arranged(self) -> Tensor:
        weight = self._weight
        return (weight.detach() if weight.requires_grad else weight).as_strided(*self._view)

    def _in_groups(self, weight: Tensor) -> Any:
        flat, volume = self._bridge.enter(weight.flatten(1)), math.prod(weight.shape[2:])
        return self._bridge.core.pack_weights(flat, volume, self._precision, self._groups)

    def _on_gpu(
        self, bridge: CudaBridge, view: View, first: int, bias: Tensor | None, norm: Norm | None
    ) -> Kernel:
        """The kernel reads the parameters where they lie. The view starts at element `first`."""
        weight = self._weight
        address = weight.data_ptr() + first * weight.element_size()
        stored = Strided(weight, address, PRECISIONS[weight.dtype], view.steps)
        operands = stored, view.shape, self._precision, None if bias is None else strided(bias)
        if norm is None:
            return bridge.core.pack_layer(*operands)
        state = [strided(each) for each in norm.state]
        return bridge.core.pack_layer(*operands, state, norm.eps, norm.rounds_as_torch)


def strided(values: Tensor) -> Strided:
    return Strided(values, values.data_ptr(), PRECISIONS[values.dtype], values.stride())
