"""The base classes of spconv's modules, and what its convolutions and pools share."""

import functools
import operator
import sys
from collections.abc import Sequence
from dataclasses import replace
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
from spcli.nn.layers import listed_offsets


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
def _geometry(subm: bool, *settings: Any) -> Geometry:
    """From a module's settings, in which listed offsets are signed, to the core's geometry."""
    window = Geometry(*settings)
    stride, padding = window.stride, window.padding
    if subm:  # spconv ignores a submanifold layer's stride and padding.
        stride, padding = (1,) * len(stride), (0,) * len(stride)
    if window.offsets is not None:
        listed = Geometry.of_offsets(window.offsets, stride, window.dilation, window.transposed)
        return replace(listed, padding=tuple(map(operator.add, listed.padding, padding)))
    if subm:
        if any(size % 2 == 0 for size in window.kernel):
            raise SpcliError(
                f"a submanifold kernel has odd sizes, and this is {sizes(window.kernel)}"
            )
        padding = tuple(reach // 2 for reach in window.reach)
    return replace(window, stride=stride, padding=padding)


class WindowedModule(SparseModule):
    """A convolution or a pool. Its settings are plain attributes, read again at each call."""

    ndim: int
    output_padding: list[int]
    subm = transposed = False
    offsets: tuple[Shape, ...] | None = None  # If they are listed, `kernel_size` is their box.

    def __init__(
        self,
        ndim: int,
        window: tuple[Any, Any, Any, Any],
        indice_key: str | None,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        """`window` is the kernel's size or offsets, the stride, the padding and the dilation."""
        super().__init__(name)
        if not 1 <= ndim <= 4:
            raise UnsupportedError(f"{ndim}-D layers are not supported by spcli")
        self.ndim, self.indice_key, self.algo = ndim, indice_key, algo or ConvAlgo.Native
        if offsets := listed_offsets(window[0], ndim):
            box = Geometry.of_offsets(offsets, (1,) * ndim, (1,) * ndim).kernel
            self.offsets, window = offsets, (box, *window[1:])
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
        return _geometry(
            self.subm, kernel, stride, padding, dilation, self.transposed, self.offsets
        )

    def _check_input(self, input: SparseConvTensor) -> None:
        if not isinstance(input, SparseConvTensor):
            kinds = type(self).__name__, type(input).__name__
            raise SpcliError("{} takes a SparseConvTensor, and was given a {}".format(*kinds))
        if (axes := len(input.spatial_shape)) != self.ndim:
            raise SpcliError(f"{type(self).__name__} was given a tensor with {axes} axes")

    def _output_rows(self, input: SparseConvTensor, rows: RowIndex) -> tuple[RowIndex, list[int]]:
        """The output's sites and shape. New sites are all that the window reaches, sorted."""
        if self.subm:
            return rows, input.spatial_shape
        window = self._window()
        steps = window.stride, window.padding, window.dilation
        if self.transposed:
            kernel = [reach + 1 for reach in window.reach] if self.offsets else window.kernel
            shape = get_deconv_output_size(input.spatial_shape, kernel, *steps, self.output_padding)
        else:
            shape = get_conv_output_size(input.spatial_shape, window.kernel, *steps)
        if min(shape) < 1:
            raise SpcliError(
                f"the spatial_shape {sizes(input.spatial_shape)} shrinks to nothing under "
                f"{WindowedModule.extra_repr(self)}"
            )
        input.count_outside(rows)
        reached = rows.reached(window, tuple(shape))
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
        rows = input.held_rows, output.held_rows
        indices = input.indices if rows[0] is None else rows[0].coords
        ends = indices, output.indices, input.spatial_shape, output.spatial_shape
        entry = IndiceData(*ends, self.subm, geometry, rows)
        output.indice_dict = known | {key: entry}

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
