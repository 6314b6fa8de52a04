"""The CUDA core. Sites, features and maps stay on the GPU, and calls are asynchronous."""

import json
import shlex
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from spcli.backends.compiled import CompiledBackend, Kernel, UnavailableDeviceError
from spcli.backends.protocol import Features
from spcli.backends.sites import Pairs, Sites
from spcli.data.precision import DEVICE_PRECISIONS, Precision
from spcli.data.tensor import Array
from spcli.errors import DeviceError, SpcliError

if TYPE_CHECKING:
    from spcli._cuda import Device, Event, Exported


class Host(NamedTuple):
    """Another library, on whose stream the core works and from which it takes its memory."""

    stream: int
    allocate: Callable[[int], tuple[object, int]]  # allocate(bytes) gives (owner, address).


class DeviceArray:
    """Values on a GPU, which `torch.as_tensor` or `cupy.asarray` takes without a copy."""

    def __init__(self, address: int, shape: tuple[int, int], dtype: type) -> None:
        self.shape = shape
        self.__cuda_array_interface__ = {
            "shape": shape,
            "typestr": np.dtype(dtype).str,
            "data": (address, False),
            "version": 2,
        }


def toolkit() -> str | None:
    """The CUDA version that the core was built with, or None. This needs no driver."""
    try:
        from spcli._cuda import toolkit
    except ImportError:
        return None
    return toolkit


def gpu_count() -> int:
    """The number of usable GPUs. If it is zero, opening a device gives the reason."""
    try:
        from spcli._cuda import device_count

        return device_count()
    except (ImportError, DeviceError):
        return 0


def _installed_from() -> str:
    """The argument that pip installed spcli from, or else "." for a checkout."""
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("spcli").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return "."
    if vcs := origin.get("vcs_info"):
        return shlex.quote(f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}")
    url = origin.get("url", ".")
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return "." if url.endswith(".whl") else editable + shlex.quote(url)


def _open(index: int, host: Host | None) -> "Device":
    try:
        from spcli._cuda import open_device, open_guest_device
    except ModuleNotFoundError:
        raise SpcliError(
            "spcli was installed without its CUDA core",
            "This builds it, and fetches nvcc for that: SPCLI_CUDA=ON pip install "
            f"--force-reinstall --no-deps --no-cache-dir {_installed_from()}",
        ) from None
    except ImportError as error:
        raise SpcliError(f"the CUDA core does not load: {error}") from None
    return open_device(index) if host is None else open_guest_device(index, *host)


class CudaBackend(CompiledBackend):
    _device: "Device"

    def __init__(self, index: int, threads: int, host: Host | None = None) -> None:
        try:
            device = _open(index, host)
        except SpcliError as error:
            raise UnavailableDeviceError.of(f"cuda:{index}", error.message, error.hint) from None
        super().__init__(f"cuda:{index}", threads, device)
        self.model = device.name()
        # The memory of exported arrays that are gone. Freeing it waits for the whole GPU, so that
        # is put off until the end of the next run, which has just waited anyway.
        self._dropped: list[Exported] = []
        self.precisions = [
            each for each in DEVICE_PRECISIONS if each is not Precision.BF16 or device.has_bf16()
        ]

    def load_features(self, features: Array) -> Features:
        return self._device.upload(np.ascontiguousarray(features, np.float32))

    def borrow(self, owner: object, address: int, rows: int, channels: int) -> Features:
        """Another library's float32 rows on this GPU. The result keeps `owner` alive."""
        return self._device.borrow(owner, address, rows, channels)

    def values(self, features: Features) -> Array:
        values = self._device.download(features)
        self._dropped.clear()
        return values

    def synchronize(self) -> None:
        self._device.synchronize()

    def export(self, sites: Sites, features: Features) -> tuple[DeviceArray, DeviceArray]:
        """A tensor's coordinates and features, left on the GPU. Waits until they are ready."""
        shape = len(sites), len(sites.bounds[0])
        coords = self._lend(self._device.export_coords(sites.keys), shape, np.int32)
        values = self._lend(self._device.export_features(features), features.shape, np.float32)
        self._dropped.clear()
        return coords, values

    def _lend(self, memory: "Exported", shape: tuple[int, int], dtype: type) -> DeviceArray:
        array = DeviceArray(memory.address(), shape, dtype)
        weakref.finalize(array, self._dropped.append, memory)
        return array

    def record_event(self) -> "Event":
        """An event that marks the end of the work started so far. This does not wait."""
        return self._device.record_event()

    def milliseconds_between(self, start: "Event", end: "Event") -> float:
        return self._device.milliseconds_between(start, end)

    def count_executed(self, pairs: Pairs, kernel: Kernel) -> int:
        """A convolution's multiply-adds, with those on absent neighbours and on padding."""
        return self._device.count_executed(pairs.map, kernel.weights)
