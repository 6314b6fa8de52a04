"""MinkowskiEngine's enumerations, and the `KernelGenerator` that describes a layer's window."""

import math
import operator
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from spcli.compat.importing import redirects_cuda
from spcli.compat.stand_ins import UnsupportedError
from spcli.errors import SpcliError


def _enumeration(name: str, members: str) -> Any:
    return IntEnum(name, members, start=0, module=__name__)


RegionType = _enumeration("RegionType", "HYPER_CUBE HYPER_CROSS CUSTOM")
BroadcastMode = _enumeration("BroadcastMode", "ELEMENTWISE_ADDITON ELEMENTWISE_MULTIPLICATION")
PoolingMode = _enumeration(
    "PoolingMode",
    "LOCAL_SUM_POOLING LOCAL_AVG_POOLING LOCAL_MAX_POOLING "
    + " ".join(
        f"GLOBAL_{reduction}_POOLING_{algorithm}"
        for algorithm in ("DEFAULT", "KERNEL", "PYTORCH_INDEX")
        for reduction in ("SUM", "AVG", "MAX")
    ),
)
SparseTensorOperationMode = _enumeration(
    "SparseTensorOperationMode", "SEPARATE_COORDINATE_MANAGER SHARE_COORDINATE_MANAGER"
)
SparseTensorQuantizationMode = _enumeration(
    "SparseTensorQuantizationMode",
    "RANDOM_SUBSAMPLE UNWEIGHTED_AVERAGE UNWEIGHTED_SUM NO_QUANTIZATION MAX_POOL "
    "SPLAT_LINEAR_INTERPOLATION",
)
# These choose among MinkowskiEngine's algorithms and allocators, and cannot change a result.
ConvolutionMode = _enumeration("ConvolutionMode", "DEFAULT DIRECT_GEMM COPY_GEMM")
CoordinateMapType = _enumeration("CoordinateMapType", "CPU CUDA")
GPUMemoryAllocatorType = _enumeration("GPUMemoryAllocatorType", "PYTORCH CUDA")
MinkowskiAlgorithm = _enumeration("MinkowskiAlgorithm", "DEFAULT MEMORY_EFFICIENT SPEED_OPTIMIZED")


def set_gpu_allocator(backend: object) -> None:
    """spcli always allocates through torch."""


def is_cuda_available() -> bool:
    """What torch tells the script, which `--device cpu` shows one GPU."""
    return redirects_cuda() or torch.cuda.is_available()


def cuda_version() -> int:
    """Torch's CUDA as a number, such as 12040 for 12.4, or -1 if it has none."""
    if torch.version.cuda is None:
        return -1
    major, minor, *_ = map(int, torch.version.cuda.split("."))
    return 1000 * major + 10 * minor


cudart_version = cuda_version


def get_gpu_memory_info() -> tuple[int, int]:
    """The GPU's free and total bytes, or zeros without one."""
    return torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)


def reduction_of(mode: Any) -> str:
    """A `PoolingMode` as `sum`, `mean` or `max`."""
    return {"SUM": "sum", "AVG": "mean", "MAX": "max"}[mode.name.split("_")[1]]


def convert_to_int_list(arg: Any, dimension: int) -> list[int]:
    """One number for each axis, from one number or from that many."""
    values = arg.tolist() if hasattr(arg, "tolist") else arg
    if not hasattr(values, "__len__"):
        return [int(values)] * dimension
    if len(values) != dimension:
        raise SpcliError(f"{arg} is neither one number nor {dimension} numbers")
    return list(map(operator.index, values))


def convert_to_int_tensor(arg: Any, dimension: int) -> Tensor:
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)


class KernelGenerator:
    """A kernel's size, stride, dilation and region. The layer decides whether it is transposed."""

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        is_transpose: bool = False,
        region_type: Any = RegionType.HYPER_CUBE,
        region_offsets: Any = None,
        expand_coordinates: bool = False,
        axis_types: object = None,
        dimension: int | None = -1,
    ) -> None:
        if dimension is None or dimension < 1:
            raise SpcliError(f"dimension={dimension} must be the number of axes, such as 3")
        if axis_types is not None and region_type != RegionType.HYPER_CROSS:
            raise UnsupportedError(
                "MinkowskiEngine 0.5 has no hybrid regions, so axis_types must be None",
                "Pass the offsets as region_offsets, with RegionType.CUSTOM.",
            )
        self.kernel_size = convert_to_int_list(kernel_size, dimension)
        self.kernel_stride = convert_to_int_list(stride, dimension)
        self.kernel_dilation = convert_to_int_list(dilation, dimension)
        self.region_type, self.axis_types = RegionType(region_type), axis_types
        offsets = [] if region_offsets is None else region_offsets
        self.region_offsets = torch.as_tensor(offsets, dtype=torch.int32, device="cpu")
        self.expand_coordinates, self.dimension = expand_coordinates, dimension
        self.kernel_volume = self._checked_volume()
        # Despite its name, this says that the layer keeps its sites. With one axis it always does.
        self.requires_strided_coordinates = dimension == 1 or max(self.kernel_stride) == 1

    def get_kernel(self, tensor_stride: object, is_transpose: bool) -> tuple[Any, Tensor, int]:
        """The region's type and offsets, as a manager's `kernel_map` takes them, and its volume."""
        return self.region_type, self.region_offsets, self.kernel_volume

    def _checked_volume(self) -> int:
        size, offsets = self.kernel_size, self.region_offsets
        if min(*self.kernel_stride, *self.kernel_dilation) < 1:
            raise SpcliError(f"the stride and dilation of {self} must be positive")
        if self.region_type == RegionType.CUSTOM:
            if offsets.shape[1:] != (self.dimension,) or not len(offsets):
                shape = list(offsets.shape)
                raise SpcliError(f"region_offsets is {shape}, not [offsets, {self.dimension}]")
            return len(offsets)
        if len(offsets):
            raise SpcliError("region_offsets needs region_type=RegionType.CUSTOM")
        if min(size) < 1:
            raise SpcliError(f"kernel_size={size} must be positive")
        if self.region_type == RegionType.HYPER_CUBE:
            return math.prod(size)
        if math.prod(size) % 2 == 0:
            raise SpcliError(f"kernel_size={size} must be odd for RegionType.HYPER_CROSS")
        return sum(size) - len(size) + 1

    def __repr__(self) -> str:
        return (
            f"KernelGenerator(kernel_size={self.kernel_size}, stride={self.kernel_stride}, "
            f"dilation={self.kernel_dilation}, region_type={self.region_type.name})"
        )
