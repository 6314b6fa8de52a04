"""The CUDA core. Sites, features and maps stay on the GPU, and calls return before it is done."""

from typing import TYPE_CHECKING

import numpy as np

from spcli.backends.compiled import CompiledBackend
from spcli.backends.protocol import Features
from spcli.data.precision import DEVICE_PRECISIONS
from spcli.data.tensor import Array
from spcli.errors import DeviceError, SpcliError

if TYPE_CHECKING:
    from spcli._cuda import Device


def toolkit() -> str | None:
    """The version of CUDA that the core was built with, if it was. This needs no driver."""
    try:
        from spcli._cuda import toolkit
    except ImportError:
        return None
    return toolkit


def gpu_count() -> int:
    """Zero where CUDA is not usable. Opening a device says why."""
    try:
        from spcli._cuda import device_count

        return device_count()
    except (ImportError, DeviceError):
        return 0


def _open(index: int, stream: int | None) -> "Device":
    try:
        from spcli._cuda import Device
    except ModuleNotFoundError:
        raise SpcliError(
            "spcli was installed without its CUDA core",
            "Put nvcc (CUDA 11.8 or later) on the PATH, and install spcli again with "
            "pip install --force-reinstall --no-deps --no-cache-dir.",
        ) from None
    except ImportError as error:
        raise SpcliError(f"the CUDA core does not load: {error}") from None
    return Device(index, stream)


class CudaBackend(CompiledBackend):
    _device: "Device"

    def __init__(self, index: int, threads: int, stream: int | None = None) -> None:
        try:
            device = _open(index, stream)
        except SpcliError as error:
            message = f"cuda:{index} is not available: {error.message}"
            raise DeviceError(message, error.hint) from None
        super().__init__(f"cuda:{index}", threads, device)
        self.model = device.name()
        self.precisions = DEVICE_PRECISIONS[: 3 if device.capability() >= 80 else 2]

    def load_features(self, features: Array) -> Features:
        return self._device.upload(np.ascontiguousarray(features, np.float32))

    def borrow(self, owner: object, address: int, rows: int, channels: int) -> Features:
        """Another library's float32 rows on this GPU. The result keeps `owner` alive."""
        return self._device.borrow(owner, address, rows, channels)

    def values(self, features: Features) -> Array:
        return self._device.download(features)

    def synchronize(self) -> None:
        self._device.synchronize()
