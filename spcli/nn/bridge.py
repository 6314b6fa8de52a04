"""Calling a compiled core with torch's tensors."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch._C as torch_extension
from torch import Tensor

from spcli.backends.compiled import CompiledBackend
from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.backends.cuda import CudaBackend, Host
from spcli.backends.protocol import Features
from spcli.errors import DeviceError

_FIRST_PROCESS = os.getpid()


class Bridge:
    """For tensors on the host. The CPU core shares their memory, and the CUDA core copies it."""

    def __init__(self, core: CompiledBackend) -> None:
        self.core = core

    def enter(self, values: Tensor) -> Features:
        values = values.detach() if values.requires_grad else values
        return self.core.load_features(values.contiguous().numpy())

    def leave(self, features: Features) -> Tensor:
        return torch.from_numpy(self.core.values(features))

    def call(self, method: Callable[..., Features], *arguments: object) -> Tensor:
        """Call one of the core's methods, with torch's tensors in place of its features."""
        return self.leave(method(*self._entered(arguments)))

    def call_for_several(
        self, method: Callable[..., Any], *arguments: object
    ) -> tuple[Tensor, ...]:
        return tuple(map(self.leave, method(*self._entered(arguments))))

    def _entered(self, arguments: Iterable[object]) -> list[object]:
        return [self.enter(each) if isinstance(each, Tensor) else each for each in arguments]


class CudaBridge(Bridge):
    """For tensors on a GPU. The core works on torch's stream and allocates through torch.

    So its results are ordinary tensors, on which `record_stream` works, and there is one cache of
    free memory.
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
        memory: Tensor | None = features.owner()
        if memory is None:
            return result.resize_(features.shape)
        # Not a view, which autograd would not let later layers change in place.
        strides = features.shape[1], 1
        return result.set_(memory.untyped_storage(), 0, features.shape, strides)


def bridge_to(device: torch.device) -> Bridge:
    """With torch's thread count, or on its current stream."""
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
