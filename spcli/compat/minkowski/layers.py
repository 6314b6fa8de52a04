"""The layers and functions without a window: torch's own on features, joins and conversions."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from spcli.compat.minkowski.convolution import MinkowskiModuleBase
from spcli.compat.minkowski.manager import CoordinateManager, CoordinateMapKey
from spcli.compat.minkowski.tensor import (
    BaseTensor,
    SparseTensor,
    TensorField,
    combine_on_union,
    interpolate,
)
from spcli.errors import SpcliError
from spcli.nn.torch_integration import eager, fx_leaf

_TORCH_MODULES = """
    AdaptiveLogSoftmaxWithLoss AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid Hardswish
    Hardtanh LeakyReLU LogSigmoid LogSoftmax PReLU ReLU ReLU6 RReLU SELU Sigmoid SiLU Softmax
    Softmin Softplus Softshrink Softsign Tanh Tanhshrink Threshold
"""
_TORCH_FUNCTIONS = """
    alpha_dropout batch_norm celu dropout elu gelu glu gumbel_softmax hardshrink hardsigmoid
    hardswish hardtanh leaky_relu linear log_softmax logsigmoid normalize prelu relu relu6 rrelu
    selu sigmoid silu softmax softmin softplus softshrink softsign tanh tanhshrink threshold
"""
_TORCH_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy hinge_embedding_loss kl_div
    l1_loss mse_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss
    poisson_nll_loss smooth_l1_loss soft_margin_loss
"""


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    MODULE: ClassVar[Callable[..., nn.Module]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = type(self).MODULE(*args, **kwargs)

    def forward(self, input: BaseTensor) -> Any:
        return input.with_features(self.module(input.F))


def _wrap_module(name: str) -> type:
    members = {"MODULE": getattr(nn, name), "__module__": __name__}
    return type(f"Minkowski{name}", (MinkowskiNonlinearityBase,), members)


def _wrap_function(name: str) -> Callable[..., Any]:
    is_loss = name in _TORCH_LOSSES.split()

    def function(input: BaseTensor, *args: Any, **kwargs: Any) -> Any:
        result = getattr(nn.functional, name)(input.F, *args, **kwargs)
        return result if is_loss else input.with_features(result)

    function.__name__ = function.__qualname__ = name
    function.__module__ = "MinkowskiFunctional"
    return function


NONLINEARITIES = {kind.__name__: kind for kind in map(_wrap_module, _TORCH_MODULES.split())}
FUNCTIONAL = {name: _wrap_function(name) for name in (_TORCH_FUNCTIONS + _TORCH_LOSSES).split()}
globals().update(NONLINEARITIES)  # Pickle finds a class by its module and name.


class MinkowskiLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: BaseTensor) -> Any:
        return input.with_features(self.linear(input.F))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        shapes = (in_channel, out_channel), (1, out_channel), (1, out_channel)
        self.kernel, self.bias, self.coef = (nn.Parameter(torch.rand(each)) for each in shapes)

    def forward(self, input: BaseTensor) -> Any:
        return input.with_features((input.F @ self.kernel + self.bias).sin() * self.coef)


class MinkowskiBatchNorm(nn.Module):
    """It takes the arguments of the torch norm that it holds as `bn`."""

    NORM: ClassVar[Any] = nn.BatchNorm1d

    def __init__(self, num_features: int, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.bn = self.NORM(num_features, *args, **kwargs)

    def forward(self, input: BaseTensor) -> Any:
        return input.with_features(self.bn(input.F))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    NORM: ClassVar[Any] = nn.SyncBatchNorm

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replace each MinkowskiBatchNorm. Torch's own norms elsewhere in the model stay."""
        if isinstance(module, MinkowskiBatchNorm):
            converted = cls(module.bn.num_features).train(module.training)
            converted.bn = cls.NORM.convert_sync_batchnorm(module.bn, process_group)
            return converted
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class MinkowskiNetwork(nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


def _row_by_row(function: Callable[[list[Tensor]], Tensor]) -> Callable[..., Any]:
    def join(*tensors: Any) -> Any:
        """Join tensors that have one coordinate map key, given separately or as a list."""
        parts = tensors[0] if isinstance(tensors[0], Sequence) else tensors
        return parts[0].with_features(function([parts[0].features_of(each) for each in parts]))

    return join


JOINS = {
    "cat": _row_by_row(lambda parts: torch.cat(parts, dim=1)),
    "sum": _row_by_row(lambda parts: reduce(operator.add, parts)),
    "mean": _row_by_row(lambda parts: reduce(operator.add, parts) / len(parts)),
    "var": _row_by_row(lambda parts: torch.stack(parts).var(dim=0, correction=0)),
}


class _Stack(nn.Sequential):
    """Runs each of its modules on the same input, and joins their results."""

    join: ClassVar[str]

    def forward(self, x: BaseTensor) -> Any:
        return JOINS[self.join]([module(x) for module in self])


class MinkowskiStackCat(_Stack):
    join = "cat"


class MinkowskiStackSum(_Stack):
    join = "sum"


class MinkowskiStackMean(_Stack):
    join = "mean"


class MinkowskiStackVar(_Stack):
    join = "var"


class MinkowskiUnion(nn.Module):
    @fx_leaf
    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        return combine_on_union(inputs, operator.add)


def prune(
    features: Tensor, mask: Tensor, key: CoordinateMapKey, manager: CoordinateManager
) -> tuple[Tensor, CoordinateMapKey]:
    manager.sites(key).check_rows(features)
    if mask.shape != features.shape[:1] or mask.dtype not in (torch.bool, torch.uint8):
        raise SpcliError(
            f"the mask is {mask.dtype} of shape {list(mask.shape)}, and must hold one bool for "
            f"each of the {len(features):,} sites"
        )
    rows = mask.nonzero()[:, 0].to(features.device)
    return features.index_select(0, rows), manager.prune(key, rows)


class MinkowskiPruning(MinkowskiModuleBase):
    @fx_leaf
    @eager
    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        kept = prune(input.F, mask, input.coordinate_key, input.coordinate_manager)
        return input.with_features(*kept)


class MinkowskiInterpolation(MinkowskiModuleBase):
    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    @fx_leaf
    @eager
    def forward(self, input: SparseTensor, tfield: Tensor) -> Any:
        key, manager = input.coordinate_key, input.coordinate_manager
        features, site_rows, point_rows, weights = interpolate(input.F, tfield, key, manager)
        extras: list[Any] = [(site_rows, point_rows)] if self.return_kernel_map else []
        extras += [weights] if self.return_weights else []
        return (features, *extras) if extras else features


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """Every site of a dense tensor of shape [batch, channels, *axes]."""
    ranges = (torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:]))
    return torch.stack(torch.meshgrid(*ranges, indexing="ij"), dim=-1).flatten(0, -2)


def to_sparse(
    x: Tensor, format: str | None = None, coordinates: object = None, device: Any = None
) -> SparseTensor:
    """The sites where any channel is not zero. MinkowskiEngine ignores `coordinates`."""
    format = format or "BC".ljust(x.ndim, "X")
    if len(format) != x.ndim or format.rfind("B") != 0 or format.count("C") != 1:
        raise SpcliError(f"format='{format}' needs {x.ndim} letters: first B, and one C")
    channels_last = x.movedim(format.index("C"), -1)
    is_present = (channels_last != 0).any(dim=-1)
    return SparseTensor(channels_last[is_present], is_present.nonzero(), device=device)


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    coords = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    features = dense_tensor.movedim(1, -1).flatten(0, -2)
    return SparseTensor(features, coords, device=dense_tensor.device)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """As in MinkowskiEngine, `remove_zeros` counts only if `coordinates` is given."""

    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    @fx_leaf
    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: BaseTensor) -> Tensor:
        return x.F
