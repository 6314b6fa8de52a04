"""The convolutions that users construct, such as `SubMConv3d`, with spconv 2's arguments."""

from typing import Any

from spcli.compat.spconv.base import for_each_ndim
from spcli.compat.spconv.convolution import SparseConvolution
from spcli.compat.spconv.windows import ConvAlgo


class _Regular(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            *(self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation),
            groups=groups,
            bias=bias,
            subm=self.subm,
            transposed=self.transposed,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _Transposed(_Regular):
    transposed = True


class _Submanifold(_Regular):
    subm = True


class _Inverse(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            *(self.ndim, in_channels, out_channels, kernel_size),
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


CLASSES = for_each_ndim(
    globals(),
    SparseConv=_Regular,
    SparseConvTranspose=_Transposed,
    SparseInverseConv=_Inverse,
    SubMConv=_Submanifold,
)
