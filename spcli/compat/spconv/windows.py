"""The base classes of spconv's modules, and what its convolutions and pools share."""

import functools
import sys
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from spcli.compat.rows import RowIndex
from spcli.compat.spconv.tensor import IndiceData, SparseConvTensor, expand_nd
from spcli.compat.stand_ins import UnsupportedError
from spcli.data.geometry import Geometry
from spcli.data.settings import MAX_STEP
from spcli.data.tensor import Shape
from spcli.errors import SpcliError, sizes


class SparseModule(torch.nn.Module):
    """In a `SparseSequential`, a subclass is given the sparse tensor, and not its features."""

    _sparse_unique_name = ""  # Subclasses pass it to `_conv_forward`.

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def for_each_ndim(home: str, name: str, *bases: type, **attributes: object) -> dict[str, type]:
    """Add the classes `NAME1d` to `NAME4d` to the module `home`, where pickle looks for them."""
    members, names = {"__module__": home, **attributes}, {n: f"{name}{n}d" for n in (1, 2, 3, 4)}
    classes = {full: type(full, bases, members | {"ndim": n}) for n, full in names.items()}
    vars(sys.modules[home]).update(classes)
    return classes


_VOXEL_COUNT = "max_num_voxels_during_training"

Sizes = Sequence[int]


class ConvAlgo(Enum):
    """spconv's choice of kernel. All three give the same result here."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    """As in spconv, numbers beyond the axes of `input_size` are ignored."""
    per_axis = zip(input_size, kernel_size, stride, padding, dilation, strict=False)
    return [
        1 if k == -1 else (int(n) + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in per_axis
    ]


def get_deconv_output_size(
    input_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
) -> list[int]:
    """As in spconv, and unlike torch, the dilation does not count."""
    if -1 in kernel_size:
        raise ValueError("a transposed convolution cannot have a kernel_size of -1")
    per_axis = zip(input_size, kernel_size, stride, padding, output_padding, strict=False)
    return [(int(n) - 1) * s - 2 * p + k + extra for n, k, s, p, extra in per_axis]


@functools.lru_cache(maxsize=1024)
def _geometry(
    kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, subm: bool, transposed: bool
) -> Geometry:
    if subm:  # spconv ignores a submanifold layer's stride and padding.
        if any(size % 2 == 0 for size in kernel):
            raise SpcliError(f"a submanifold kernel has odd sizes, and this is {sizes(kernel)}")
        stride = (1,) * len(kernel)
        padding = tuple(size // 2 * step for size, step in zip(kernel, dilation, strict=True))
    if len(kernel) == 1:  # The core has no 1-D sites.
        return Geometry((*kernel, 1), (*stride, 1), (*padding, 0), (*dilation, 1), transposed)
    return Geometry(kernel, stride, padding, dilation, transposed)


class WindowedModule(SparseModule):
    """A convolution or a pool. Its settings are plain attributes, read again at each call."""

    ndim: int
    output_padding: list[int]
    subm = transposed = False

    def __init__(
        self,
        ndim: int,
        window: tuple[Any, Any, Any, Any],
        indice_key: str | None,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        """`window` is the kernel's size, the stride, the padding and the dilation."""
        super().__init__(name)
        if not 1 <= ndim <= 3:
            raise UnsupportedError(f"{ndim}-D layers are not supported by spcli")
        self.ndim, self.indice_key, self.algo = ndim, indice_key, algo or ConvAlgo.Native
        self.kernel_size, self.stride, self.padding, self.dilation = (
            expand_nd(ndim, value) for value in window
        )
        steps = *self.kernel_size, *self.stride, *self.dilation
        if min(steps) < 1 or min(self.padding) < 0 or max(*steps, *self.padding) > MAX_STEP:
            raise UnsupportedError(
                f"{WindowedModule.extra_repr(self)} is not supported by spcli",
                f"Each runs from 1 to {MAX_STEP:,}, and the padding from 0.",
            )
        self.record_voxel_count = record_voxel_count
        if record_voxel_count:
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))

    def get_max_num_voxels(self) -> Tensor | None:
        return getattr(self, _VOXEL_COUNT, None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self.record_voxel_count:
            state_dict.setdefault(prefix + _VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _window(self) -> Geometry:
        kernel, stride = tuple(self.kernel_size), tuple(self.stride)
        padding, dilation = tuple(self.padding), tuple(self.dilation)
        return _geometry(kernel, stride, padding, dilation, self.subm, self.transposed)

    def _rows_of(self, input: SparseConvTensor) -> RowIndex:
        if not isinstance(input, SparseConvTensor):
            kinds = type(self).__name__, type(input).__name__
            raise SpcliError("{} takes a SparseConvTensor, and was given a {}".format(*kinds))
        if (axes := len(input.spatial_shape)) != self.ndim:
            raise SpcliError(f"{type(self).__name__} was given a tensor with {axes} axes")
        return input.rows()

    def _new_rows(self, input: SparseConvTensor, rows: RowIndex) -> tuple[RowIndex, list[int]]:
        """Every site of the output's shape that the window joins to an input, in sorted order."""
        window = input.spatial_shape, self.kernel_size, self.stride, self.padding, self.dilation
        if self.transposed:
            shape = get_deconv_output_size(*window, self.output_padding)
        else:
            shape = get_conv_output_size(*window)
        if min(shape) < 1:
            raise SpcliError(
                f"the spatial_shape {sizes(input.spatial_shape)} shrinks to nothing under "
                f"{WindowedModule.extra_repr(self)}"
            )
        input.count_outside(rows)
        reached = rows.reached(self._window(), (*shape, 1) if self.ndim == 1 else tuple(shape))
        if self.record_voxel_count:
            getattr(self, _VOXEL_COUNT).clamp_(min=len(reached.coords))
        return reached, shape

    def _record_key(
        self, input: SparseConvTensor, output: SparseConvTensor, geometry: Geometry
    ) -> None:
        """Record the window under this layer's `indice_key`, for a later inverse convolution."""
        key, known = self.indice_key, input.indice_dict
        if key is None or (self.subm and key in known):
            return
        ends = input.indices, output.indices, input.spatial_shape, output.spatial_shape
        entry = IndiceData(*ends, self.subm, geometry, (input.held_rows, output.held_rows))
        output.indice_dict = known | {key: entry}

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
