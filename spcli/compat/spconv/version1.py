"""The layers of plain `import spconv`, which are spconv 1's. A weight is [*kernel, in, out]."""

import math
from typing import Any

import torch
from torch import Tensor

from spcli.compat.spconv.conv import Inverse, Regular, SparseConvolution
from spcli.compat.spconv.pool import SparseMaxPool
from spcli.compat.spconv.tensor import IndiceData
from spcli.compat.spconv.windows import for_each_ndim
from spcli.compat.stand_ins import UnsupportedError, warn_once
from spcli.data.geometry import Geometry
from spcli.errors import sizes
from spcli.nn.bridge import Arrange, Filter


def _channels_first(weight: Tensor) -> Tensor:
    return weight.movedim((-1, -2), (0, 1))


class _Version1(SparseConvolution):
    def _is_pointwise(self) -> bool:
        """spconv 1 ignores the stride of a 1x1 kernel."""
        return max(self.kernel_size) == 1

    def _weight_shape(self, kernel: list[int], in_channels: int) -> list[int]:
        return [*kernel, in_channels, self.out_channels]

    def _layout(self) -> Arrange:
        return _channels_first

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))

    def _window(self) -> Geometry:
        if self.subm and max(self.dilation) > 1:
            raise UnsupportedError(
                "spconv 1's dilated submanifold layers, which are off centre, are not supported",
                "Those of spconv.pytorch are centred.",
            )
        return super()._window()

    def _under_shared_key(
        self, shared: IndiceData, geometry: Geometry, filter: Filter
    ) -> tuple[Geometry, Filter]:
        """spconv 1 reuses a key's kernel map for any kernel, and reads only that map's offsets."""
        if shared.geometry == geometry:
            return geometry, filter
        first = shared.geometry
        if not shared.is_subm or first.volume > geometry.volume:
            raise UnsupportedError(
                f"a kernel of {sizes(self.kernel_size)} cannot use the map of {self.indice_key!r}",
                "Give this layer an indice_key of its own.",
            )
        warn_once(
            "shared key",
            f"a kernel of {sizes(self.kernel_size)} shares the indice_key {self.indice_key!r} with "
            f"one of {sizes(shared.ksize)}. As in spconv 1, it reads the first one's neighbours",
        )
        return first, filter._replace(weight=filter.weight.flatten(0, -3)[: first.volume])


class _Regular(_Version1, Regular):
    def __init__(self, *args: Any, use_hash: bool = False, **kwargs: Any) -> None:
        """The arguments after `indice_key` differ from spconv 2's, but change no result."""
        super().__init__(*args, **kwargs)


class _MaxPool(SparseMaxPool):
    def __init__(
        self, kernel_size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, **more: Any
    ) -> None:
        """The default stride is 1, where spconv 2 takes the kernel's size."""
        super().__init__(self.ndim, kernel_size, stride, padding, dilation, **more)


CLASSES = {
    **for_each_ndim(__name__, "SparseConv", _Regular),
    **for_each_ndim(__name__, "SparseConvTranspose", _Regular, transposed=True),
    **for_each_ndim(__name__, "SparseInverseConv", _Version1, Inverse),
    **for_each_ndim(__name__, "SparseMaxPool", _MaxPool),
    **for_each_ndim(__name__, "SubMConv", _Regular, subm=True),
}
