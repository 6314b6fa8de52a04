"""The CUDA core. Sites, features and maps stay on the GPU, and calls are asynchronous."""

import json
import shlex
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from spcli.backends.compiled import CompiledBackend, Kernel, UnavailableDeviceError
from spcli.backends.protocol import Features
from spcli.backends.sites import Pairs, Sites
from spcli.data.precision import DEVICE_PRECISIONS, Precision
from spcli.data.tensor import Array
from spcli.errors import DeviceError, SpcliError

if TYPE_CHECKING:
    from spcli._cuda import Device, Event, Exported, NormStatistics
    from spcli._operations import PackedWeights


class Host(NamedTuple):
    """Another library, on whose stream the core works and from which it takes its memory."""

    stream: int
    allocate: Callable[[int], tuple[object, int]]  # allocate(bytes) gives (owner, address).


class Strided(NamedTuple):
    """A parameter in another library's memory on the GPU."""

    owner: object  # It keeps the memory alive.
    address: int
    precision: Precision
    strides: Sequence[int]  # They count values, and may be negative.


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

    def borrow(
        self,
        owner: object,
        address: int,
        rows: int,
        channels: int,
        precision: Precision = Precision.FP32,
    ) -> Features:
        """Another library's rows on this GPU. The result keeps `owner` alive.

        Rows of fp16 or bf16 serve only as the input of `convolve` and as both operands of
        `weight_gradient`, which then run on the tensor cores.
        """
        return self._device.borrow(owner, address, rows, channels, precision)

    def pack_layer(
        self,
        weight: Strided,
        shape: Sequence[int],
        precision: Precision,
        bias: Strided | None = None,
        norm: Sequence[Strided] | None = None,
        eps: float = 0.0,
        rounds_as_torch: bool = False,
    ) -> Kernel:
        """Another library's convolution, for one call, with its bias and batch norm inside.

        The kernel reads those where they lie. So it does a weight that is stored as
        [out, kernel volume, in] in `precision` and needs no padding. One launch packs any other.

        `shape` is the weight's [out, in, kernel volume]. `norm` is weight, bias, mean and variance.
        Its scale and shift are found in float64, or with `rounds_as_torch` in float32.
        """
        terms = bias, norm or (None,) * 4, eps, rounds_as_torch
        packed = self._device.pack_layer(weight, shape, precision, *terms)
        return Kernel(packed, None, precision)

    def norm_statistics(
        self,
        batch: Features | None,
        channels: int,
        norm: Sequence[Strided],
        eps: float,
        momentum: float,
        rounds_as_torch: bool,
    ) -> "NormStatistics":
        """A batch norm's scale and shift, and what its gradients need. `norm` is as above.

        The statistics of a `batch` are used in place of the running ones, and recorded in them.
        """
        return self._device.norm_statistics(batch, channels, norm, eps, momentum, rounds_as_torch)

    def norm_gradients(
        self, features: Features, gradient: Features, statistics: "NormStatistics"
    ) -> tuple[Features, Features, Features]:
        """The gradients of the features, the weight and the bias."""
        return self._device.norm_gradients(features, gradient, statistics)

    def device_coords(self, sites: Sites) -> Features:
        """The coordinates, as features that hold the bits of int32 values. This does not wait."""
        return self._device.device_coords(sites.keys)

    def narrow_tiles(self, allowed: bool) -> None:
        """Whether a layer with too few tiles to fill the GPU takes narrower ones, as by default."""
        self._device.narrows_tiles = allowed

    def values(self, features: Features) -> Array:
        values = self._device.download(features)
        self._dropped.clear()
        return values

    def synchronize(self) -> None:
        self._device.synchronize()

    def export(self, sites: Sites, features: Features) -> tuple[DeviceArray, DeviceArray]:
        """A tensor's coordinates and features, left on the GPU. Waits until they are ready."""
        arrays = self._lend(self.device_coords(sites), np.int32), self._lend(features, np.float32)
        self._dropped.clear()
        return arrays

    def _lend(self, features: Features, dtype: type) -> DeviceArray:
        memory = self._device.export_features(features)
        array = DeviceArray(memory.address(), features.shape, dtype)
        weakref.finalize(array, self._dropped.append, memory)
        return array

    def record_event(self) -> "Event":
        """An event that marks the end of the work started so far. This does not wait."""
        return self._device.record_event()

    def milliseconds_between(self, start: "Event", end: "Event") -> float:
        return self._device.milliseconds_between(start, end)

    def count_executed(self, pairs: Pairs, kernel: Kernel) -> int:
        """A convolution's multiply-adds, with those on absent neighbours and on padding."""
        return self._device.count_executed(pairs.map, cast("PackedWeights", kernel.weights))
