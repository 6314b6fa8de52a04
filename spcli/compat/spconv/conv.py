"""spconv 2's convolutions, such as `SubMConv3d`. A weight is stored as [out, *kernel, in].

Unlike spconv's, they take `groups`, and a list of offsets as `kernel_size`.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcli.compat.rows import RowIndex, linear
from spcli.compat.spconv import cumm
from spcli.compat.spconv.epilogue import (
    NO_MODULES,
    EpilogueModules,
    as_epilogue,
    call_unfused,
    take_epilogue,
)
from spcli.compat.spconv.tensor import IndiceData, SparseConvTensor, expand_nd
from spcli.compat.spconv.windows import ConvAlgo, WindowedModule, for_each_ndim
from spcli.compat.stand_ins import UnsupportedError, warn_once
from spcli.data.geometry import Geometry
from spcli.data.tensor import group_rows
from spcli.errors import SpcliError, listing, sizes
from spcli.nn.bridge import Arrange, Filter
from spcli.nn.derivatives import NO_EPILOGUE
from spcli.nn.layers import channels_in_group
from spcli.nn.torch_integration import eager, fx_leaf, only_runs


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
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        self.output_padding, self.fp32_accum = expand_nd(ndim, output_padding), fp32_accum
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
        self.conv1x1 = not self.offsets and self._is_pointwise()
        kernel = [len(self.offsets)] if self.offsets else self.kernel_size
        read = channels_in_group(in_channels, out_channels, groups)
        self.weight_shape = self._weight_shape(kernel, read)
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

    def _weight_shape(self, kernel: list[int], in_channels: int) -> list[int]:
        return [self.out_channels, *kernel, in_channels]

    def _layout(self) -> Arrange:
        return _misread_matrix if self.conv1x1 and self.groups == 1 else _inputs_second

    def reset_parameters(self) -> None:
        """One seed gives the parameters that it gives in spconv."""
        fan_in = self.weight.numel() // self.out_channels
        gain = torch.nn.init.calculate_gain("leaky_relu", math.sqrt(5))
        bound = math.sqrt(3) * (gain / math.sqrt(fan_in))
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in))

    def _load_weight_different_layout(self, *arguments: object) -> None:
        """Models pickled whole by spconv name this hook. Their layout needs no change."""

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    @fx_leaf
    @eager
    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        if add_input is None and self._is_plain():  # The usual case, with less overhead.
            return self._convolve(input, self.weight, self.bias, NO_MODULES)
        operands = input, self.weight, self.bias, add_input
        return self._conv_forward(
            self.training, *operands, act_type=self.act_type, act_alpha=self.act_alpha
        )

    def _is_plain(self) -> bool:
        """Whether `_conv_forward` would only convolve."""
        is_original = type(self)._conv_forward is _CONV_FORWARD  # noqa: SLF001
        return is_original and "_conv_forward" not in vars(self) and not self.act_type.value

    @eager
    def _conv_forward(
        self,
        training: bool,
        input: SparseConvTensor,
        weight: Tensor,
        bias: Tensor | None,
        add_input: SparseConvTensor | None = None,
        channel_scale: Tensor | None = None,
        output_scale: float | None = None,
        name: str | None = None,
        sparse_unique_name: str = "",
        act_type: cumm.Activation = cumm.Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
    ) -> SparseConvTensor:
        """spconv's own method, which scripts call and override to change the weight."""
        if channel_scale is not None or output_scale is not None:
            raise UnsupportedError("spconv's int8 scales are not supported by spcli")
        if self.conv1x1 and (act_type.value or add_input is not None):
            warn_once("1x1", "as in spconv, a 1x1 convolution ignores its act_type and add_input")
            return self._convolve(input, weight, bias, NO_MODULES)
        activation = (None, _as_module(act_type, act_alpha)) if act_type.value else NO_MODULES
        output = self._convolve(input, weight, bias, activation)
        if add_input is None:
            return output
        output = output + add_input  # spconv then activates a second time.
        return output.replace_feature(call_unfused(activation, output.features))

    def _convolve(
        self, input: SparseConvTensor, weight: Tensor, bias: Tensor | None, after: EpilogueModules
    ) -> SparseConvTensor:
        """The convolution, and then the modules in `after`, which are fused where possible."""
        self._check_input(input)
        features, filter = input.features, Filter(weight, bias, self._layout(), self.groups)
        if features.shape[-1] != self.in_channels:
            raise SpcliError(
                f"{type(self).__name__} takes {self.in_channels} channels, and was given features "
                f"of shape {list(features.shape)}"
            )
        if self.conv1x1:
            epilogue = as_epilogue(after, features, len(features), self.out_channels)
            result = linear(features, filter, epilogue)
            is_fused = epilogue is not NO_EPILOGUE
            return input.replace_feature(result if is_fused else call_unfused(after, result))
        rows, epilogue = input.rows(), NO_EPILOGUE
        if self.inverse:
            geometry, target, shape = self._undone(input)
        else:
            geometry, (target, shape) = self._window(), self._output_rows(input, rows)
        if self.subm and (shared := input.indice_dict.get(self.indice_key)) is not None:
            geometry, filter = self._under_shared_key(shared, geometry, filter)
        if self.subm and (input.count_outside(rows) or rows.duplicates) and not self.offsets:
            result = _irregular_subm_conv(features, rows, shape, geometry, filter)
        else:
            if after is not NO_MODULES and not target.duplicates:  # A norm counts every row.
                epilogue = as_epilogue(after, features, len(target.sites), self.out_channels)
            result = rows.convolve(features, target, geometry, filter, epilogue, "sum")
        if after is not NO_MODULES and epilogue is NO_EPILOGUE:
            result = call_unfused(after, result)
        output = input.on_rows(result, target, shape)
        if not self.inverse:
            self._record_key(input, output, geometry)
        return output

    def _under_shared_key(
        self, shared: IndiceData, geometry: Geometry, filter: Filter
    ) -> tuple[Geometry, Filter]:
        """What a submanifold layer computes when an earlier layer has its `indice_key`."""
        if shared.geometry is not geometry and shared.geometry != geometry:
            warn_once(
                "shared key",
                f"layers with different windows share the indice_key {self.indice_key!r}, which "
                "spconv 2 refuses. Each uses its own. Weights from spconv 1 have learnt the first "
                "layer's window, which the classes of `import spconv` give them",
            )
        return geometry, filter

    def _undone(self, input: SparseConvTensor) -> tuple[Geometry, RowIndex, list[int]]:
        """The reversed window of the layer with the same key, and that layer's input sites."""
        name, entry = type(self).__name__, input.find_indice_pair(self.indice_key)
        if entry is None or entry.is_subm:
            keys = (repr(key) for key, data in input.indice_dict.items() if not data.is_subm)
            raise SpcliError(
                f"{name} has the indice_key {self.indice_key!r}, which no earlier conv or pool has",
                f"The keys that can be inverted are: {listing(keys)}.",
            )
        if entry.ksize != self.kernel_size or entry.out_spatial_shape != list(input.spatial_shape):
            raise SpcliError(
                f"{name} has kernel {sizes(self.kernel_size)} on {sizes(input.spatial_shape)}, but "
                f"{self.indice_key!r} has {sizes(entry.ksize)} and gave "
                f"{sizes(entry.out_spatial_shape)}"
            )
        if entry.geometry.offsets != (self.offsets and self._window().offsets):
            raise SpcliError(f"{name} must list the offsets of {self.indice_key!r}, in their order")
        back = entry.geometry.reversed
        return back, RowIndex.of(entry.indices.to(input.features.device)), entry.spatial_shape

    def extra_repr(self) -> str:
        bias = "" if self.bias is not None else ", bias=False"
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{bias}"


def _as_module(act_type: cumm.Activation, slope: float) -> torch.nn.Module:
    if act_type == cumm.Activation.LeakyReLU:
        return torch.nn.LeakyReLU(slope)
    return torch.nn.ReLU() if act_type == cumm.Activation.ReLU else torch.nn.Sigmoid()


FORWARD = SparseConvolution.forward
_CONV_FORWARD = SparseConvolution._conv_forward  # noqa: SLF001


@partial(eager, allow_tracing=True)  # A tracer may take the convolution as a leaf.
def call_with_epilogue(conv: Any, input: Any, waiting: list[Any]) -> Any:
    """Call a convolution. If nothing could notice, it also takes modules off `waiting` to fuse."""
    if not (only_runs(conv, FORWARD) and conv._is_plain()):  # noqa: SLF001
        return conv(input)
    return _convolve_fused(conv, input, conv.weight, conv.bias, take_epilogue(waiting))


_convolve_fused = eager(SparseConvolution._convolve)  # noqa: SLF001


class Regular(SparseConvolution):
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
        layer = self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation
        kind: dict[str, Any] = {"subm": self.subm, "transposed": self.transposed}
        kind |= {"indice_key": indice_key, "record_voxel_count": record_voxel_count}
        super().__init__(*layer, groups, bias, **kind, algo=algo, fp32_accum=fp32_accum, name=name)


class Inverse(SparseConvolution):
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
        groups: int = 1,
    ) -> None:
        layer = self.ndim, in_channels, out_channels, kernel_size
        kind: dict[str, Any] = {"inverse": True, "indice_key": indice_key, "groups": groups}
        super().__init__(*layer, bias=bias, **kind, algo=algo, fp32_accum=fp32_accum, name=name)


CLASSES = {
    **for_each_ndim(__name__, "SparseConv", Regular),
    **for_each_ndim(__name__, "SparseConvTranspose", Regular, transposed=True),
    **for_each_ndim(__name__, "SparseInverseConv", Inverse),
    **for_each_ndim(__name__, "SubMConv", Regular, subm=True),
}


def _irregular_subm_conv(
    features: Tensor,
    rows: RowIndex,
    shape: Sequence[int],
    geometry: Geometry,
    filter: Filter,
) -> Tensor:
    """A submanifold convolution of duplicate or out-of-range sites, as spconv computes it.

    spconv finds each pair of neighbours once, through an offset before the kernel's centre, and
    uses it both ways. Any row may search. The row that it finds is the first with that row-major
    position in the shape, so a site past the end of an axis is found at the start of the next line.
    Weights trained on such inputs have learnt this. Only the leak between samples is left out.
    """
    shape = tuple(int(size) for size in shape)
    if shape not in rows.derived:
        rows.derived[shape] = _findable_rows(rows, shape)
    places, found = rows.derived[shape]
    weight, centre = filter.arrange(filter.weight).flatten(2), geometry.volume // 2
    offset, values = torch.arange(geometry.volume, device=weight.device), features.float()
    before, after = (
        Filter(weight * half, groups=filter.groups) for half in (offset < centre, offset > centre)
    )
    to_found = rows.convolve(values, places, geometry, before, merge="sum")
    to_searching = places.convolve(values[found], rows, geometry, after)
    centred = linear(values, Filter(weight[:, :, centre], filter.bias, groups=filter.groups))
    return torch.index_add(centred + to_searching, 0, found, to_found).to(features.dtype)


def _findable_rows(rows: RowIndex, shape: tuple[int, ...]) -> tuple[RowIndex, Tensor]:
    """The sites at which a search finds a row, and the row that it finds at each."""
    coords, device = rows.host_coords, rows.coords.device
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    position = coords[:, 1:].astype(np.int64) @ np.array(steps)
    candidates = np.flatnonzero((position >= 0) & (position < math.prod(shape)))
    columns = coords[candidates, 0], *np.unravel_index(position[candidates], shape)
    places = np.stack(columns, axis=1).astype(np.int32)
    first = group_rows(places)[0]
    found = torch.from_numpy(candidates[first]).to(device)
    return RowIndex(torch.from_numpy(places[first]).to(device)), found
