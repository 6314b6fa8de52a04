from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from numpy.typing import NDArray

_Array = NDArray[Any]

compiler: str

class InputError(Exception): ...

class Activation:
    __members__: ClassVar[Mapping[str, Activation]]

class Reduction:
    __members__: ClassVar[Mapping[str, Reduction]]

class Precision:
    __members__: ClassVar[Mapping[str, Precision]]

class Device:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...

class Geometry:
    def __init__(
        self,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        /,
    ) -> None: ...

class Sites:
    def __len__(self) -> int: ...

class KernelMap:
    @property
    def pairs(self) -> int: ...

class PackedWeights:
    def __init__(self, device: Device, weights: _Array, /) -> None: ...

class Epilogue:
    def __init__(
        self,
        bias: _Array | None,
        scale: _Array | None,
        shift: _Array | None,
        residual: _Array | None,
        activation: Activation,
        slope: float,
        keep: Sequence[bool],
        /,
    ) -> None: ...

class VoxelGrid:
    axes: int
    size: Sequence[float]
    low: Sequence[float]
    cells: Sequence[int] | None
    float32: bool
    nearest: bool
    shift_to_minimum: bool
    max_points: int
    max_voxels: int
    reduction: Reduction

def instruction_sets() -> list[str]: ...
def expand_lzf(stream: _Array, size: int, /) -> _Array: ...
def pack_sites(device: Device, coords: _Array, /) -> Sites: ...
def unpack_sites(device: Device, sites: Sites, /) -> _Array: ...
def same_sites(a: Sites, b: Sites, /) -> bool: ...
def unite_sites(device: Device, a: Sites, b: Sites, /) -> Sites: ...
def isolated_share(sites: Sites, samples: int, /) -> float: ...
def output_sites(
    device: Device, sites: Sites, geometry: Geometry, shape: Sequence[int] | None, /
) -> Sites: ...
def build_kernel_map(
    device: Device, source: Sites, target: Sites, geometry: Geometry, /
) -> KernelMap: ...
def convolve(
    device: Device, features: _Array, pairs: KernelMap, weights: PackedWeights, steps: Epilogue, /
) -> list[_Array | None]: ...
def apply_epilogue(device: Device, features: _Array, steps: Epilogue, /) -> list[_Array | None]: ...
def softmax(device: Device, features: _Array, /) -> _Array: ...
def round_values(device: Device, features: _Array, precision: Precision, /) -> _Array: ...
def concatenate(device: Device, parts: Sequence[_Array], /) -> _Array: ...
def pool(device: Device, features: _Array, pairs: KernelMap, reduction: Reduction, /) -> _Array: ...
def pool_samples(
    device: Device, sites: Sites, features: _Array, reduction: Reduction, /
) -> tuple[Sites, _Array]: ...
def pool_columns(
    device: Device, sites: Sites, features: _Array, reduction: Reduction, /
) -> tuple[Sites, _Array]: ...
def stack_columns(
    device: Device, sites: Sites, features: _Array, depth: int, /
) -> tuple[Sites, _Array]: ...
def voxelize(
    device: Device,
    position: Sequence[_Array],
    features: Sequence[_Array],
    selected: _Array | None,
    grid: VoxelGrid,
    /,
) -> tuple[Sites, _Array, _Array, dict[str, int], list[int]]: ...
