"""The CUDA core. Sites, features and maps stay on the GPU, and calls return before it is done."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from spcli.backends.compiled import CompiledBackend
from spcli.backends.protocol import Features
from spcli.data.precision import DEVICE_PRECISIONS, Precision
from spcli.data.tensor import Array
from spcli.errors import DeviceError, SpcliError


def _load_module() -> Any:
    try:
        return importlib.import_module("spcli._cuda")
    except ModuleNotFoundError:
        raise SpcliError(
            "spcli was installed without its CUDA core",
            "Put nvcc (CUDA 11.8 or later) on the PATH, and install spcli again with "
            "pip install --force-reinstall --no-deps --no-cache-dir.",
        ) from None
    except ImportError as error:
        raise SpcliError(f"the CUDA core does not load: {error}") from None


def toolkit() -> str | None:
    """The version of CUDA that the core was built with, if it was. This needs no driver."""
    try:
        return str(_load_module().toolkit)
    except SpcliError:
        return None


def gpu_count() -> int:
    """Zero where CUDA is not usable. Opening a device says why."""
    try:
        module = _load_module()
    except SpcliError:
        return 0
    try:
        return int(module.device_count())
    except module.DeviceError:
        return 0


class CudaBackend(CompiledBackend):
    def __init__(self, index: int, threads: int, stream: int | None = None) -> None:
        try:
            super().__init__(f"cuda:{index}", threads, _load_module(), index, stream)
        except SpcliError as error:
            cause = error.message.removeprefix(f"cuda:{index}: ")
            raise DeviceError(f"cuda:{index} is not available: {cause}", error.hint) from None
        self.model: str = self._device.name
        self.precisions = DEVICE_PRECISIONS[: 3 if self._device.capability >= 80 else 2]

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except self._module.DeviceError as error:
            raise DeviceError(f"{self.name}: {error}") from None
        except self._module.InputError as error:
            raise SpcliError(str(error)) from None

    def load_features(self, features: Array) -> Features:
        return self._call("upload", np.ascontiguousarray(features, np.float32))

    def values(self, features: Features) -> Array:
        values: Array = self._call("download", features)
        return values

    def synchronize(self) -> None:
        with self._refusals():
            self._device.synchronize()

    def _pack(self, weights: Features, taps: int, precision: Precision) -> Any:
        return self._call("pack_weights", weights, taps, self._choice("Precision", precision))
