"""spconv's pools."""

from typing import Any

import torch
from torch import Tensor

from spcli.compat.rows import merge_rows
from spcli.compat.spconv.tensor import SparseConvTensor
from spcli.compat.spconv.windows import ConvAlgo, SparseModule, WindowedModule, for_each_ndim
from spcli.errors import SpcliError
from spcli.nn.layers import listed_offsets
from spcli.nn.torch_integration import eager, fx_leaf


class _Pool(WindowedModule):
    _reduction: str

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
        if stride is None:
            stride = 1 if listed_offsets(kernel_size) else kernel_size
        window = kernel_size, stride, padding, dilation
        super().__init__(ndim, window, indice_key, algo, record_voxel_count and not subm, name)
        self.subm = subm

    @fx_leaf
    @eager
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        self._check_input(input)
        rows, geometry = input.rows(), self._window()
        target, shape = self._output_rows(input, rows)
        pooled = rows.pool(input.features, target, geometry, self._reduction)
        output = input.on_rows(pooled, target, shape)
        self._record_key(input, output, geometry)
        return output


class SparseMaxPool(_Pool):
    """As in spconv, the maximum starts from zero, and tied inputs each get the whole gradient."""

    _reduction = "max_from_zero"


class SparseAvgPool(_Pool):
    _reduction = "mean"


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

    @fx_leaf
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
