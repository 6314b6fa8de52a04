"""The CPU core. Features are float32 NumPy arrays."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from spcli import _core
from spcli.backends.compiled import CompiledBackend, DepthwiseWeights, GroupedWeights, Kernel
from spcli.backends.sites import Pairs, Sites
from spcli.data.tensor import Array

if TYPE_CHECKING:
    from spcli._operations import PackedWeights

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")


def instruction_sets() -> list[str]:
    """The instruction sets that this processor can run, fastest first."""
    return _core.instruction_sets()


class CpuBackend(CompiledBackend):
    _device: _core.Device

    def __init__(self, instruction_set: str, threads: int, team: int = 0) -> None:
        """`team` is the address of OpenMP's GOMP_parallel, to run on its threads."""
        device = _core.Device(instruction_set, threads, team)
        super().__init__(f"cpu:{instruction_set}", threads, device)

    @property
    def bf16_unit(self) -> str | None:
        """The processor's unit for bf16 products, or None if it uses float32 instructions."""
        return self._device.bf16_unit()

    @property
    def int8_unit(self) -> str:
        return self._device.int8_unit()

    def load_features(self, features: Array) -> Array:
        return np.ascontiguousarray(features, np.float32)

    def values(self, features: Array) -> Array:
        return features

    def export(self, sites: Sites, features: Array) -> tuple[Array, Array]:
        return self.coords(sites), features

    def identity_pairs(self, rows: int) -> Pairs:
        return Pairs.of_map(self._device.identity_kernel_map(rows))

    def take_rows(self, features: Array, rows: Array) -> Array:
        """The features at these rows, which come from `sort_sites`."""
        return self._device.take_rows(features, rows)

    def copy_memory(self, address: int, size: int) -> Array:
        return self._device.copy_memory(address, size)

    def memory_equals(self, address: int, copy: Array) -> bool:
        return self._device.memory_equals(address, copy)

    def weight_gradient_like(
        self, features: Array, gradient: Array, pairs: Pairs, weights: Array
    ) -> Array:
        """The values of `weight_gradient`, stored as the view [out, in, *kernel] `weights` is."""
        return self._device.weight_gradient_like(features, gradient, pairs.map, weights)

    def pack_strided_weights(
        self, weights: Array, only_call: tuple[Array, Pairs] | None = None
    ) -> "PackedWeights":
        """Pack a float32 view [out, in, *kernel] with any strides.

        Given the features and pairs of the only call that will use them, that is half the work.
        """
        call = only_call and (only_call[0], only_call[1].map)
        return self._device.pack_strided_weights(weights, call)

    def count_skipped_products(self, features: Array, pairs: Pairs, kernel: Kernel) -> int:
        """The multiply-adds that `convolve` leaves out, because their input is zero."""
        if isinstance(kernel.weights, (GroupedWeights, DepthwiseWeights)):
            return 0
        return self._device.count_skipped_products(features, pairs.map, kernel.weights)

    def record_regions(self, work: Callable[[], object]) -> list[tuple[float, float, list[float]]]:
        """Call `work`, and return each parallel region's start, end and durations of tasks.

        The times are seconds of `time.thread_time`. Tasks are cut for this backend's threads, but
        all run on the calling thread, so the record does not depend on the cores that are free.
        """
        self._device.start_recording()
        try:
            work()
        finally:
            regions = self._device.stop_recording()
        return regions

    def limit_memory(self, size: int) -> None:
        self._device.limit_memory(max(size, 0))

    def cancel(self) -> None:
        self._device.cancel()
