"""The CPU core. Features are float32 NumPy arrays."""

from typing import Any

import numpy as np

from spcli import _core
from spcli.backends.compiled import CompiledBackend, Kernel
from spcli.backends.protocol import Epilogue, Stages
from spcli.backends.sites import Pairs
from spcli.data.precision import Precision
from spcli.data.tensor import Array

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return _core.instruction_sets()


class CpuBackend(CompiledBackend):
    def __init__(self, instruction_set: str, threads: int, team: int = 0) -> None:
        """`team` is the address of OpenMP's GOMP_parallel, to run on its threads."""
        super().__init__(f"cpu:{instruction_set}", threads, _core, instruction_set, threads, team)

    @property
    def bf16_unit(self) -> str | None:
        """What the processor multiplies bf16 with, if not with float32's own instructions."""
        unit: str | None = self._call("bf16_unit")
        return unit

    def load_features(self, features: Array) -> Array:
        return np.ascontiguousarray(features, np.float32)

    def values(self, features: Array) -> Array:
        return features

    def limit_memory(self, size: int) -> None:
        self._device.limit_memory(max(size, 0))

    def _pack(self, weights: Array, taps: int, precision: Precision) -> Any:
        native = precision == Precision.BF16 and self.bf16_unit is not None
        return self._call("pack_weights", self._rounded(weights, precision), taps, native)

    def _rounded(self, values: Array, precision: Precision) -> Array:
        if precision != Precision.FP32:
            values = self._call("round_values", values, self._choice("Precision", precision))
        return values

    def convolve(self, features: Array, pairs: Pairs, kernel: Kernel, epilogue: Epilogue) -> Stages:
        if not kernel.weights.rounds_input:
            features = self._rounded(features, kernel.precision)
        return super().convolve(features, pairs, kernel, epilogue)
