"""Calling a compiled core with torch tensors, and packing torch's weights into its layout."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch._C as torch_extension
from torch import Tensor, UntypedStorage

from spcli.backends.compiled import CompiledBackend, Kernel
from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.backends.cuda import CudaBackend, Host
from spcli.backends.protocol import Features
from spcli.data.precision import Precision
from spcli.errors import DeviceError

_FIRST_PROCESS = os.getpid()


class Bridge:
    """For CPU tensors. The CPU core shares their memory, and the CUDA core copies it."""

    def __init__(self, core: CompiledBackend) -> None:
        self.core = core

    def enter(self, values: Tensor) -> Features:
        """A torch tensor as the core's features."""
        values = values.detach() if values.requires_grad else values
        return self.core.load_features(values.contiguous().numpy())

    def leave(self, features: Features) -> Tensor:
        """The core's features as a torch tensor."""
        return torch.from_numpy(self.core.values(features))

    def call(self, method: Callable[..., Features], *arguments: object) -> Tensor:
        """Call one of the core's methods, with torch's tensors in place of its features."""
        entered = [self.enter(each) if isinstance(each, Tensor) else each for each in arguments]
        return self.leave(method(*entered))


class CudaBridge(Bridge):
    """For GPU tensors. The core works on torch's stream and allocates through torch.

    Its results are therefore ordinary tensors, on which `record_stream` works, and the process has
    one cache of free memory.
    """

    core: CudaBackend

    def __init__(self, index: int, stream: int, new_floats: Callable[[int], Tensor]) -> None:
        def allocate(size: int) -> tuple[Tensor, int]:
            memory = new_floats(-(-size // 4))
            return memory, memory.data_ptr()

        super().__init__(CudaBackend(index, 1, Host(stream, allocate)))
        self._new_floats = new_floats

    def enter(self, values: Tensor) -> Features:
        values = values.detach().contiguous()
        if values.data_ptr() % 16:  # A slice of rows. Kernels read sixteen bytes at a time.
            values = values.clone()
        return self.core.borrow(values, values.data_ptr(), *values.shape)

    def leave(self, features: Features) -> Tensor:
        result = self._new_floats(0)
        memory: Tensor | None = features.stored()[0]
        if memory is None:
            return result.resize_(features.shape)
        # Not a view, which autograd would not let later layers change in place.
        strides = features.shape[1], 1
        return result.set_(memory.untyped_storage(), 0, features.shape, strides)


def bridge_to(device: torch.device) -> Bridge:
    """The bridge for torch's current thread count, or on a GPU for its current stream."""
    if device.type == "cpu":
        return _on_cpu(torch.get_num_threads())
    if device.type == "cuda":
        return _on_gpu(torch.cuda.current_stream(device))
    raise DeviceError(f"{device} is not available: spcli runs on cpu and cuda")


@functools.lru_cache(maxsize=2)
def _on_cpu(threads: int) -> Bridge:
    parallel = getattr(ctypes.CDLL(torch_extension.__file__), "GOMP_parallel", None)
    # OpenMP's threads do not exist in a forked child, which would wait for them for ever.
    forked = os.getpid() != _FIRST_PROCESS
    team = ctypes.cast(parallel, ctypes.c_void_p).value if parallel and not forked else None
    return Bridge(CpuBackend(instruction_sets()[0], threads, team or 0))


os.register_at_fork(after_in_child=_on_cpu.cache_clear)


@functools.lru_cache(maxsize=64)
def _on_gpu(stream: torch.cuda.Stream) -> Bridge:
    device = stream.device

    def new_floats(count: int) -> Tensor:
        if torch.cuda.current_stream(device) == stream:
            return torch.empty(count, dtype=torch.float32, device=device)
        with torch.cuda.stream(stream):  # A cached map may be built while another is current.
            return torch.empty(count, dtype=torch.float32, device=device)

    return CudaBridge(device.index, stream.cuda_stream, new_floats)


_AnySize = ctypes.c_char * 2**46  # One ctypes type for all sizes: making a type is slow.


class Snapshot:
    """A copy of a CPU tensor's bytes, to detect changes in place.

    Torch's version counter misses a change that is made through `.data` or NumPy.
    """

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


# Views a stored weight as [out, in / groups, *kernel]. Called only when that view is needed.
Arrange = Callable[[Tensor], Tensor]


def as_stored(weight: Tensor) -> Tensor:
    return weight


class Filter(NamedTuple):
    """A convolution's parameters, as a module stores them."""

    weight: Tensor
    bias: Tensor | None = None
    arrange: Arrange = as_stored
    groups: int = 1


class _Packed(NamedTuple):
    weight: Snapshot
    bias: Snapshot | None
    kernel: Kernel


# The packed weights of each view of a storage. They are packed again when the bytes change.
_packed: WeakKeyDictionary[UntypedStorage, dict[object, _Packed]] = WeakKeyDictionary()


def pack(bridge: Bridge, weight: Tensor, bias: Tensor | None, mirrored: bool = False) -> Kernel:
    """`weight` is [out, in, *kernel], with any strides. `mirrored` reverses the kernel offsets."""
    core, by_offset = bridge.core, weight.detach().float().reshape(*weight.shape[:2], -1)
    if isinstance(core, CpuBackend):
        packed = core.pack_strided_weights(by_offset.numpy()[..., :: -1 if mirrored else 1])
    else:
        flat = (by_offset.flip(2) if mirrored else by_offset).flatten(1)
        packed = core.pack_weights(bridge.enter(flat), by_offset.shape[2], Precision.FP32)
    row = None if bias is None else bridge.enter(bias.detach()[None].to(torch.float32, copy=True))
    return Kernel(packed, row, Precision.FP32)


def load_kernel(bridge: Bridge, filter: Filter) -> Kernel:
    weight, bias, arrange, _ = filter
    if not weight.is_cpu:  # Comparing would make the host wait, and a GPU packs quickly.
        return pack(bridge, arrange(weight), bias)
    views = _packed.setdefault(weight.untyped_storage(), {})
    view = bridge.core.name, weight.storage_offset(), arrange, bias is None
    known = views.get(view)
    if (
        known is None
        or not known.weight.matches(weight)
        or (known.bias is not None and bias is not None and not known.bias.matches(bias))
    ):
        kernel = pack(bridge, arrange(weight), bias)
        known = _Packed(Snapshot(weight), None if bias is None else Snapshot(bias), kernel)
        views[view] = known
    return known.kernel
