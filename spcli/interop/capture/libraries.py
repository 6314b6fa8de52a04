"""What each library's tensors and modules mean, in our terms. None of them is imported here."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spcli.data.tensor import Array, Shape
from spcli.interop import conventions
from spcli.interop.conventions import Convention


@dataclass(frozen=True)
class Sparse:
    features: Any  # The library's own torch tensor.
    coords: Array  # The batch first, and in units of the tensor's stride.
    shape: Shape | None = None


@dataclass(frozen=True)
class SparseLayer:
    """With the axes in the model's own order. A transposed layer's `key` names its partner."""

    settings: dict[str, Any]
    key: object = None
    weight: Any = None
    bias: Any = None
    convention: Convention = conventions.NATIVE


def _library(value: Any) -> str | None:
    homes = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    known = (
        "spconv",
        "torchsparse",
        "Minkowski",
    )  # The last has a top-level module for each class.
    return next((name for home in homes for name in known if home.startswith(name)), None)


def _is(value: Any, *class_names: str) -> bool:
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def _is_old_torchsparse() -> bool:
    version = getattr(sys.modules["torchsparse"], "__version__", "1.4")
    return tuple(int(part) for part in version.split(".")[:2]) < (2, 1)


def as_sparse(value: Any) -> Sparse | None:
    if not _is(value, "SparseConvTensor", "SparseTensor") or not (library := _library(value)):
        return None
    if library == "spconv":
        shape = tuple(map(int, value.spatial_shape))
        return Sparse(value.features, value.indices.cpu().numpy().copy(), shape)
    coords = value.C.cpu().numpy().copy()
    if library == "Minkowski":
        coords[:, 1:] //= np.array(value.tensor_stride, coords.dtype)
    elif _is_old_torchsparse():
        coords = np.roll(coords, 1, axis=1)
        coords[:, 1:] //= np.array(value.s, coords.dtype)
    return Sparse(value.F, coords)


def as_sparse_layer(module: Any, given: Any) -> SparseLayer | None:
    """`given` is the tensor that the module is called on."""
    library = _library(module)
    if library == "spconv" and _is(module, "SparseConvolution", "SparseMaxPool", "SparseAvgPool"):
        return _spconv_layer(module)
    if library == "torchsparse" and _is(module, "Conv3d"):
        return _torchsparse_layer(module, given)
    if library == "Minkowski" and hasattr(module, "kernel_generator"):
        return _minkowski_layer(module, given)
    return None


def _window(*values: Sequence[int]) -> dict[str, list[int]]:
    keys = ("kernel", "stride", "padding", "dilation")
    return {key: [int(n) for n in value] for key, value in zip(keys, values, strict=True)}


def _spconv_layer(module: Any) -> SparseLayer:
    window = _window(module.kernel_size, module.stride, module.padding, module.dilation)
    if not _is(module, "SparseConvolution"):
        op = "max_pool" if _is(module, "SparseMaxPool") else "avg_pool"
        return SparseLayer({"op": op, **window}, module.indice_key)
    version = getattr(sys.modules["spconv"], "__version__", "1.2")
    name = "spconv1" if version < "2" else "spconv2.1" if version.startswith("2.1.") else "spconv2"
    settings: dict[str, Any] = {"op": "conv", **window}
    if module.subm or module.conv1x1:
        settings = {"op": "subm_conv", "kernel": window["kernel"], "dilation": window["dilation"]}
    elif module.inverse:
        settings = {"op": "inverse_conv", "kernel": window["kernel"]}
    elif module.transposed:
        settings |= {"op": "conv_transpose", "output_padding": list(module.output_padding)}
    convention = conventions.CONVENTIONS[name]
    return SparseLayer(settings, module.indice_key, module.weight, module.bias, convention)


def _torchsparse_layer(module: Any, given: Any) -> SparseLayer:
    kernel, stride, old = list(module.kernel_size), list(module.stride), _is_old_torchsparse()
    centred = [(k - 1) // 2 if old or math.prod(kernel) % 2 else 0 for k in kernel]
    padding = centred if old or max(stride) == 1 else np.broadcast_to(module.padding, 3).tolist()
    settings: dict[str, Any] = {"op": "conv", **_window(kernel, stride, padding, [1] * 3)}
    fine = np.array(given.s) // stride if module.transposed else np.array(given.s)
    if module.transposed:
        settings = {"op": "inverse_conv", "kernel": kernel}
    elif max(stride) == 1:
        settings["op"] = "subm_conv"
    elif old and all(s in (1, k) for s, k in zip(stride, kernel, strict=True)):
        settings["sites"] = "floor"
    key = (*fine.tolist(), *kernel, *stride)
    return SparseLayer(settings, key, module.kernel, module.bias, conventions.TORCHSPARSE)


def _minkowski_layer(module: Any, given: Any) -> SparseLayer | None:
    generator = module.kernel_generator
    kernel, stride, dilation = (
        generator.kernel_size,
        generator.kernel_stride,
        generator.kernel_dilation,
    )
    padding = [k // 2 * d if k % 2 else 0 for k, d in zip(kernel, dilation, strict=True)]
    window: dict[str, Any] = _window(kernel, stride, padding, dilation)
    transposed = getattr(module, "is_transpose", False)
    fine = np.array(given.tensor_stride) // (stride if transposed else 1)
    key = (*fine.tolist(), *kernel, *stride)
    if generator.kernel_volume != math.prod(kernel):
        return None  # A cross, or a region of the user's own.
    if _is(module, "MinkowskiMaxPooling", "MinkowskiAvgPooling"):
        op = "max_pool" if _is(module, "MinkowskiMaxPooling") else "avg_pool"
        return SparseLayer({"op": op, **window, "sites": "floor"}, key)
    if not _is(module, "MinkowskiConvolutionBase"):
        return None
    if transposed:
        generates = generator.expand_coordinates
        settings = (
            {"op": "conv_transpose", **window}
            if generates
            else {"op": "inverse_conv", "kernel": window["kernel"]}
        )
    elif generator.expand_coordinates or max(stride) > 1:
        sites = "touched" if generator.expand_coordinates else "floor"
        settings = {"op": "conv", **window, "sites": sites}
    else:
        settings = {"op": "subm_conv", **window}
    return SparseLayer(settings, key, module.kernel, module.bias, conventions.MINKOWSKI)
