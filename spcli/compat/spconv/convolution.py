"""The class behind all of spconv's convolutions. A weight is stored as [out, *kernel, in]."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spcli.compat.rows import Rows
from spcli.compat.spconv import cumm
from spcli.compat.spconv.irregular import irregular_subm_conv
from spcli.compat.spconv.tensor import IndiceData, SparseConvTensor, expand_nd
from spcli.compat.spconv.windows import ConvAlgo, Sizes, WindowedModule, deconv_output_size
from spcli.compat.tail import NO_TAIL, Tail
from spcli.compat.unsupported import UnsupportedError
from spcli.compat.warning import warn_once
from spcli.data.geometry import Geometry
from spcli.errors import SpcliError, listing, sizes
from spcli.nn.functional import convolve
from spcli.nn.packing import Arrange
from spcli.nn.torch_integration import eager


def _inputs_second(weight: Tensor) -> Tensor:
    return weight.movedim(-1, 1)


def _misread_matrix(weight: Tensor) -> Tensor:
    """spconv reads a 1x1 kernel's memory as [in, out], whatever its shape says."""
    return weight.reshape(weight.shape[-1], -1).T


class SparseConvolution(WindowedModule):
    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: cumm.Activation = cumm.Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        records = record_voxel_count and not subm and not inverse
        super().__init__(ndim, window, indice_key, algo, records, name)
        if groups != 1:
            raise UnsupportedError(f"groups={groups} is not supported by spcli, nor by spconv")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        self.output_padding, self.fp32_accum = expand_nd(ndim, output_padding), fp32_accum
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
        self.conv1x1 = self._is_pointwise()
        self.weight_shape = self._weight_shape()
        self.weight = torch.nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        row = torch.nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        self.bias: torch.nn.Parameter | None
        self.register_parameter("bias", row)
        self.reset_parameters()

    def _is_pointwise(self) -> bool:
        pointwise = max(self.kernel_size) == 1 and (self.subm or max(self.stride) == 1)
        if pointwise and not self.subm and any(self.padding):
            raise UnsupportedError("a padded 1x1 kernel is not supported by spcli, nor by spconv")
        return pointwise

    def _weight_shape(self) -> list[int]:
        return [self.out_channels, *self.kernel_size, self.in_channels]

    def _layout(self) -> Arrange:
        return _misread_matrix if self.conv1x1 else _inputs_second

    def reset_parameters(self) -> None:
        """One seed gives the parameters that it gives in spconv."""
        fan_in = self.in_channels * math.prod(self.kernel_size)
        gain = torch.nn.init.calculate_gain("leaky_relu", math.sqrt(5))
        bound = math.sqrt(3) * (gain / math.sqrt(fan_in))
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in))

    def _load_weight_different_layout(self, *arguments: object) -> None:
        """A model that spconv has pickled whole names this hook. Its layout is already ours."""

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    @eager
    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        tail = self._own_activation() if self.act_type.value else NO_TAIL
        made = self.run(input, tail)
        if add_input is None:
            return made
        if self.conv1x1:
            raise UnsupportedError("add_input on a 1x1 kernel is not supported: spconv ignores it")
        made = made + add_input
        return made.replace_feature(tail.call(made.features))  # spconv activates twice.

    def _own_activation(self) -> Tail:
        modules = {
            cumm.Activation.ReLU: torch.nn.ReLU(),
            cumm.Activation.Sigmoid: torch.nn.Sigmoid(),
            cumm.Activation.LeakyReLU: torch.nn.LeakyReLU(self.act_alpha),
        }
        return Tail(None, modules[self.act_type])

    def run(self, given: SparseConvTensor, tail: Tail) -> SparseConvTensor:
        """The layer, and then the modules of `tail`."""
        weight: Tensor = self.weight
        rows, bias, arrange = self._rows_of(given), self.bias, self._layout()
        features = given.features
        if features.shape[-1] != self.in_channels:
            raise SpcliError(
                f"{type(self).__name__} takes {self.in_channels} channels, and was given features "
                f"of shape {list(features.shape)}"
            )
        if self.conv1x1:
            steps = tail.fused(features, len(features), self.out_channels)
            result = rows.linear(features, weight, bias, arrange=arrange, **steps)
            return given.replace_feature(result if steps else tail.call(result))
        if self.inverse:
            geometry, target, shape = self._undone(given)
        elif self.subm:
            geometry, weight = self._subm_window(given.indice_dict.get(self.indice_key), weight)
            target, shape = rows, given.spatial_shape
        else:
            geometry, (target, shape) = self._window(), self._new_rows(given, rows)
        steps = {}
        if self.subm and (given.count_outside(rows) or rows.duplicates):
            result = irregular_subm_conv(features, rows, shape, geometry, arrange(weight), bias)
        else:
            if tail is not NO_TAIL and not target.duplicates:  # A norm must count each of the rows.
                steps = tail.fused(features, len(target.sites), self.out_channels)
            arguments = rows.sort(features, "sum"), rows.sites, target.sites, geometry, weight, bias
            result = target.unsort(convolve(*arguments, arrange=arrange, **steps))
        if tail is not NO_TAIL and not steps:
            result = tail.call(result)
        made = given.on_rows(result, target, shape)
        if not self.inverse:
            self._note(given, made, geometry)
        return made

    def _output_shape(self, shape: Sizes) -> list[int]:
        if not self.transposed:
            return super()._output_shape(shape)
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return deconv_output_size(shape, *window, self.output_padding)

    def _subm_window(self, shared: IndiceData | None, weight: Tensor) -> tuple[Geometry, Tensor]:
        geometry = self._window()
        if shared is not None and shared.geometry is not geometry and shared.geometry != geometry:
            warn_once(
                "shared key",
                f"layers with different windows share the indice_key {self.indice_key!r}, which "
                "spconv 2 refuses. Each uses its own. Weights from spconv 1 have learnt the first "
                "layer's window, which the classes of `import spconv` give them",
            )
        return geometry, weight

    def _undone(self, given: SparseConvTensor) -> tuple[Geometry, Rows, list[int]]:
        """The way back through the layer with the same key, and that layer's input."""
        name, noted = type(self).__name__, given.find_indice_pair(self.indice_key)
        if noted is None or noted.is_subm:
            keys = (repr(key) for key, data in given.indice_dict.items() if not data.is_subm)
            raise SpcliError(
                f"{name} has the indice_key {self.indice_key!r}, which no earlier conv or pool has",
                f"The keys that can be inverted are: {listing(keys)}.",
            )
        if noted.ksize != self.kernel_size or noted.out_spatial_shape != list(given.spatial_shape):
            raise SpcliError(
                f"{name} has kernel {sizes(self.kernel_size)} on {sizes(given.spatial_shape)}, but "
                f"{self.indice_key!r} has {sizes(noted.ksize)} and gave "
                f"{sizes(noted.out_spatial_shape)}"
            )
        back = replace(noted.geometry, transposed=not noted.geometry.transposed)
        return back, Rows.of(noted.indices.to(given.features.device)), noted.spatial_shape

    def extra_repr(self) -> str:
        bias = "" if self.bias is not None else ", bias=False"
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{bias}"
