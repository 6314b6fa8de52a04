"""Calling a compiled core with torch tensors."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import torch
import torch._C as torch_extension
from torch import Tensor

from spcli.backends.compiled import CompiledBackend
from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.backends.cuda import CudaBackend, Host
from spcli.backends.protocol import Features
from spcli.backends.sites import Sites
from spcli.data.precision import Precision
from spcli.data.tensor import INT32_MAX, whole_numbers
from spcli.errors import DeviceError, SpcliError

PRECISIONS = {
    torch.float32: Precision.FP32,
    torch.float16: Precision.FP16,
    torch.bfloat16: Precision.BF16,
}
_TYPES = {precision: dtype for dtype, precision in PRECISIONS.items()}
_CPU = torch.device("cpu")
_FIRST_PROCESS = os.getpid()

# Views a stored weight as [out, in / groups, *kernel]. Its strides and the packed weights are kept
# under it as a key, so a layer must pass an equal one in every call.
Arrange = Callable[[Tensor], Tensor]


def as_stored(weight: Tensor) -> Tensor:
    return weight


class Filter(NamedTuple):
    """A convolution's parameters, as a module stores them."""

    weight: Tensor
    bias: Tensor | None = None
    arrange: Arrange = as_stored
    groups: int = 1


@dataclass
class Norm:
    """A batch norm's parameters and mode for one call."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    eps: float
    momentum: float | None = None  # If set, the batch's statistics are used and recorded.
    group: Any = None  # The process group whose rows together make the batch.
    rounds_as_torch: bool = False  # In inference, find the scale and shift in float32.

    @property
    def state(self) -> tuple[Tensor, ...]:
        return self.weight, self.bias, self.running_mean, self.running_var


class RowNumbers:
    """A column of row numbers in the core's own form, as `sort_sites` gives it."""

    def __init__(self, bridge: "Bridge", held: Features) -> None:
        self._bridge, self.held = bridge, held

    @functools.cached_property
    def tensor(self) -> Tensor:
        """The numbers as int32."""
        return self._bridge.leave(self.held).view(torch.int32)[:, 0]


class RowOrder(NamedTuple):
    """How a caller's rows, which are unsorted or repeat, relate to their sorted sites."""

    first_rows: RowNumbers  # The first row at each site.
    site_of_row: RowNumbers


class Watch(Protocol):
    def matches(self, values: Tensor) -> bool:
        """Whether `values` is the watched tensor, and has not been changed in place."""


class Bridge:
    """For CPU tensors. The CPU core shares their memory, and the CUDA core copies it."""

    def __init__(self, core: CompiledBackend) -> None:
        self.core = core

    def enter(self, values: Tensor, precision: Precision = Precision.FP32) -> Features:
        """A torch tensor as the core's features. Only convolutions take another precision."""
        if values.requires_grad:
            values = values.detach()
        if values.dtype is not torch.float32:
            values = values.float()
        return self.core.load_features(values.contiguous().numpy())

    def leave(self, features: Features) -> Tensor:
        """The core's features as a torch tensor."""
        return torch.from_numpy(self.core.values(features))

    def call(self, method: Callable[..., Features], *arguments: object) -> Tensor:
        """Call one of the core's methods, with torch's tensors in place of its features."""
        entered = [self.enter(each) if isinstance(each, Tensor) else each for each in arguments]
        return self.leave(method(*entered))

    def precision_for(self, features: Tensor) -> Precision:
        """The precision in which a convolution without groups multiplies these features."""
        return Precision.FP32

    def coords(self, sites: Sites) -> Tensor:
        return torch.from_numpy(self.core.coords(sites))

    def sort_sites(self, coords: Tensor) -> tuple[Sites, RowOrder | None]:
        """The sites, and unless the rows were sorted and unique, the order of the rows."""
        narrow = coords
        if coords.dtype is torch.int64:  # Checked below, so that a GPU is waited for only once.
            narrow = coords.clamp(-INT32_MAX, INT32_MAX).int()
        elif coords.dtype is not torch.int32:
            narrow = torch.from_numpy(_as_int32(coords)).to(coords.device)
        try:
            sites, *order = self.core.sort_sites(
                self.enter(narrow.contiguous().view(torch.float32))
            )
        except SpcliError:
            _as_int32(coords)
            raise
        if narrow is not coords and INT32_MAX in map(abs, sum(sites.bounds, ())):
            _as_int32(coords)
        if order[0] is None:
            return sites, None
        return sites, RowOrder(RowNumbers(self, order[0]), RowNumbers(self, order[1]))

    def take_rows(self, features: Tensor, rows: RowNumbers) -> Tensor:
        """Those rows of the features, without recording a gradient."""
        if not isinstance(self.core, CpuBackend) or features.dtype is not torch.float32:
            return features.index_select(0, rows.tensor)
        return self.leave(self.core.take_rows(self.enter(features), rows.held))

    def watch(self, values: Tensor) -> Watch:
        return _Snapshot(values)

    def watchable(self, values: Tensor) -> Tensor:
        """The tensor, or a copy if `watch` could not tell whether it changes."""
        return values


def _as_int32(coords: Tensor) -> Any:
    return whole_numbers(coords.numpy(force=True), "the tensor of coordinates")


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

    def enter(self, values: Tensor, precision: Precision = Precision.FP32) -> Features:
        if values.dtype is not _TYPES[precision] or not values.is_contiguous():
            values = values.detach().to(_TYPES[precision]).contiguous()
        if values.data_ptr() % 16:  # A slice of rows. Kernels read sixteen bytes at a time.
            values = values.detach().clone()
        rows, channels = values.shape
        return self.core.borrow(values, values.data_ptr(), rows, channels, precision)

    def leave(self, features: Features) -> Tensor:
        owner, precision = features.stored()
        memory: Tensor = self._new_floats(0) if owner is None else owner
        if precision != Precision.FP32:
            memory = memory.view(_TYPES[Precision(precision)])
        # Not a reshaped view, which autograd would not let later layers change in place.
        return memory.resize_(features.shape)

    def precision_for(self, features: Tensor) -> Precision:
        kind = features.device.type
        dtype = (
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else features.dtype
        )
        return PRECISIONS[dtype] if PRECISIONS[dtype] in self.core.precisions else Precision.FP32

    def coords(self, sites: Sites) -> Tensor:
        return self.leave(self.core.device_coords(sites)).view(torch.int32)

    def watch(self, values: Tensor) -> Watch:
        return _Version(values)

    def watchable(self, values: Tensor) -> Tensor:
        if not values.is_inference():
            return values
        with torch.inference_mode(False):
            return values.clone()


def in_precision(values: Tensor, precision: Precision) -> Tensor:
    return values if values.dtype is _TYPES[precision] else values.to(_TYPES[precision])


def bridge_to(device: torch.device) -> Bridge:
    """The bridge for torch's current thread count, or on a GPU for its current stream."""
    if device == _CPU or device.type == "cpu":  # Comparing is faster than reading the type.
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


class _Snapshot:
    """A copy of a CPU tensor's bytes, to detect changes in place.

    Torch's version counter misses a change that is made through `.data` or NumPy.
    """

    def __init__(self, values: Tensor) -> None:
        self._layout = address, shape, strides, _ = _layout_of(values)
        size = values.nbytes
        if not values.is_contiguous():
            last = sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
            size = (last + 1) * values.element_size()
        self._copy = _cpu_core().copy_memory(address, size)

    def matches(self, values: Tensor) -> bool:
        # The memory is read only once it is known to be that of a living tensor.
        is_same = _layout_of(values) == self._layout
        return is_same and _cpu_core().memory_equals(self._layout[0], self._copy)


def _cpu_core() -> CpuBackend:
    """Looked up for each use, since a forked process cannot use its parent's."""
    return cast(CpuBackend, _on_cpu(torch.get_num_threads()).core)


def _layout_of(values: Tensor) -> tuple[int, Sequence[int], Sequence[int], object]:
    return values.data_ptr(), values.shape, values.stride(), values.dtype


class _Version:
    """A GPU tensor's version counter, since reading its values would make the host wait."""

    def __init__(self, values: Tensor) -> None:
        self._values, self._state = values, self._state_of(values)

    def matches(self, values: Tensor) -> bool:
        return values is self._values and self._state_of(values) == self._state

    @staticmethod
    def _state_of(values: Tensor) -> object:
        # A tensor that was made under inference_mode has no counter, and so never matches.
        return object() if values.is_inference() else (_layout_of(values), values._version)  # noqa: SLF001
