"""spconv's pools."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spcli.compat.rows import RowIndex, merge_rows
from spcli.compat.spconv.tensor import SparseConvTensor
from spcli.compat.spconv.windows import ConvAlgo, SparseModule, WindowedModule, for_each_ndim
from spcli.compat.stand_ins import UnsupportedError
from spcli.data.geometry import Geometry
from spcli.errors import SpcliError
from spcli.nn.torch_integration import eager


class _Pool(WindowedModule):
    _reduce: Callable[[Tensor, RowIndex, RowIndex, Geometry], Tensor]

    def __init__(
        self,
        ndim: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        if subm:
            raise UnsupportedError("a pool with subm=True is not supported by spcli")
        window = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(ndim, window, indice_key, algo, record_voxel_count, name)

    @eager
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        rows, geometry = self._rows_of(input), self._window()
        target, shape = self._new_rows(input, rows)
        output = input.on_rows(self._reduce(input.features, rows, target, geometry), target, shape)
        self._record_key(input, output, geometry)
        return output


class _Maximum(torch.autograd.Function):
    """As in spconv, the maximum starts from zero, and tied inputs each get the whole gradient."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, rows: RowIndex, target: RowIndex, geometry: Geometry
    ) -> Tensor:
        largest = rows.pool(features, target, geometry, "max")
        result = largest.clamp(min=0)
        ctx.save_for_backward(features, result)
        ctx.window = rows, target, geometry
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, result), (rows, target, geometry) = ctx.saved_tensors, ctx.window
        both, total = torch.cat([result, gradient], dim=1), torch.zeros_like(features)
        ones = (1,) * len(geometry.kernel)
        for offset in itertools.product(*map(range, geometry.kernel)):
            per_axis = zip(geometry.padding, offset, geometry.dilation, strict=True)
            padding = tuple(margin - index * step for margin, index, step in per_axis)
            back = Geometry(ones, geometry.stride, padding, ones, transposed=True)
            spread = target.pool(both, rows, back, "sum")
            largest, share = spread.chunk(2, dim=1)
            total += torch.where(largest == features, share, 0)
        return total, None, None, None


class SparseMaxPool(_Pool):
    _reduce = staticmethod(_Maximum.apply)


class SparseAvgPool(_Pool):
    @staticmethod
    def _reduce(features: Tensor, rows: RowIndex, target: RowIndex, geometry: Geometry) -> Tensor:
        return rows.pool(features, target, geometry, "mean")


class _Sized(_Pool):
    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(self.ndim, *window, indice_key, False, algo, record_voxel_count, name)


CLASSES = {
    **for_each_ndim(__name__, "SparseAvgPool", _Sized, SparseAvgPool),
    **for_each_ndim(__name__, "SparseMaxPool", _Sized, SparseMaxPool),
}


class _GlobalPool(SparseModule):
    reduce: str

    @eager
    def forward(self, input: SparseConvTensor) -> Tensor:
        """[batch, channels]. A sample without sites gives zeros."""
        features = input.features
        samples = input.indices[:, 0].to(features.device).long()
        present = torch.unique(samples)
        if len(present) and not 0 <= present[0] <= present[-1] < input.batch_size:
            raise SpcliError(
                f"the batch indices run from {present[0]} to {present[-1]}, "
                f"but batch_size is {input.batch_size}"
            )
        zeros = features.new_zeros(input.batch_size, features.shape[1])
        return zeros.index_copy(0, present, merge_rows(features, samples, self.reduce))


class SparseGlobalAvgPool(_GlobalPool):
    reduce = "mean"


class SparseGlobalMaxPool(_GlobalPool):
    reduce = "max"
