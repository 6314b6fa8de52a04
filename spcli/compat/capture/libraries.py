"""What each library's tensors and modules mean, in our terms. None of them is imported here."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spcli.compat.capture.arrays import AxisOrder
from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.interop import conventions
from spcli.interop.conventions import Convention

_XYZ = AxisOrder("xyz")


@dataclass(frozen=True)
class Sparse:
    features: Any  # The library's own torch tensor.
    coords: Array  # The batch, x, y and z, in units of the tensor's stride.
    shape: Shape | None = None


@dataclass(frozen=True)
class SparseLayer:
    """With the axes in the model's own order. A transposed layer's `key` names its partner."""

    settings: dict[str, Any]
    key: object = None
    weight: Any = None
    bias: Any = None
    convention: Convention = conventions.NATIVE
    activation: dict[str, Any] | None = None  # One that the module applies itself.
    is_matrix_product: bool = False  # spconv takes a shortcut for these.
    is_generative: bool = False  # In TorchSparse's way.


def _library(value: Any) -> str | None:
    for kind in type(value).__mro__:
        for package in kind.__module__.split("."):
            if package in ("spconv", "torchsparse"):
                return package
            if package.startswith("Minkowski"):  # It has a top-level module for each class.
                return "Minkowski"
    return None


def is_from_library(module: Any) -> bool:
    return _library(module) is not None


def _version(library: str, default: str) -> tuple[int, ...]:
    version = getattr(sys.modules.get(library), "__version__", default)
    return tuple(int(part) for part in version.split(".")[:2])


def _is(value: Any, *class_names: str) -> bool:
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def _is_old_torchsparse() -> bool:
    return _version("torchsparse", "1.4") < (2, 1)


def as_sparse(value: Any, axes: AxisOrder = _XYZ) -> Sparse | None:
    if not _is(value, "SparseConvTensor", "SparseTensor") or not (library := _library(value)):
        return None
    features, indices = (
        (value.features, value.indices) if library == "spconv" else (value.F, value.C)
    )
    coords, shape = indices.cpu().numpy().copy(), None
    if coords.shape[1] not in (3, 4):
        raise SpcliError(f"a sparse tensor has {coords.shape[1] - 1} axes, and spcli takes 2 or 3")
    if library == "spconv":
        shape = value.spatial_shape
    elif library == "Minkowski":  # A global pool's result has the stride 0.
        coords[:, 1:] //= np.maximum(value.tensor_stride, 1).astype(coords.dtype)
    elif _is_old_torchsparse():
        coords = np.roll(coords, 1, axis=1)
        coords[:, 1:] //= np.array(value.s, coords.dtype)
    elif (extent := getattr(value, "spatial_range", None)) is not None:
        is_inside = (coords[:, 1:] >= 0).all() and (coords[:, 1:] < tuple(extent)[-3:]).all()
        shape = tuple(extent)[-3:] if is_inside else None
    return Sparse(features, axes.coords(coords), None if shape is None else axes.sizes(shape))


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


def _spconv_layer(module: Any) -> SparseLayer | None:
    window = _window(module.kernel_size, module.stride, module.padding, module.dilation)
    if not _is(module, "SparseConvolution"):
        op = "max_pool" if _is(module, "SparseMaxPool") else "avg_pool"
        return (
            None
            if getattr(module, "subm", False)
            else SparseLayer({"op": op, **window}, module.indice_key)
        )
    version = _version("spconv", "1.2")
    name = "spconv1" if version < (2, 0) else "spconv2.1" if version == (2, 1) else "spconv2"
    settings: dict[str, Any] = {"op": "conv", **window}
    if module.subm or module.conv1x1:
        settings = {"op": "subm_conv", "kernel": window["kernel"], "dilation": window["dilation"]}
    elif module.inverse:
        settings = {"op": "inverse_conv", "kernel": window["kernel"]}
    elif module.transposed:
        settings |= {"op": "conv_transpose", "output_padding": list(module.output_padding)}
    convention = conventions.CONVENTIONS[name]
    layer = SparseLayer(settings, module.indice_key, module.weight, module.bias, convention)
    return replace(layer, activation=_spconv_activation(module), is_matrix_product=module.conv1x1)


def _spconv_activation(module: Any) -> dict[str, Any] | None:
    kind = getattr(module, "act_type", None)
    match getattr(kind, "name", str(kind)).rstrip("_"):
        case "None":
            return None
        case "LeakyReLU":
            return {"op": "leaky_relu", "slope": float(module.act_alpha)}
        case name:
            return {"op": name.lower()}


def _torchsparse_layer(module: Any, given: Any) -> SparseLayer:
    kernel, stride, old = list(module.kernel_size), list(module.stride), _is_old_torchsparse()
    centred = [(k - 1) // 2 if old or math.prod(kernel) % 2 else 0 for k in kernel]
    padding = centred if old or max(stride) == 1 else np.broadcast_to(module.padding, 3).tolist()
    settings: dict[str, Any] = {"op": "conv", **_window(kernel, stride, padding, [1] * 3)}
    fine = np.array(given.s) // stride if module.transposed else np.array(given.s)
    is_generative = getattr(module, "generative", False) and max(*kernel, *stride) > 1
    if is_generative:  # Its window is centred whatever its padding is.
        padding = [(k - 1) // 2 for k in kernel]
        settings = {"op": "conv_transpose", **_window(kernel, stride, padding, [1] * 3)}
        settings["output_padding"] = [
            max(0, s - k + 2 * p) for k, s, p in zip(kernel, stride, padding, strict=True)
        ]
    elif module.transposed and max(*kernel, *stride) > 1:
        settings = {"op": "inverse_conv", "kernel": kernel}
    elif max(stride) == 1:
        settings["op"] = "subm_conv"
    elif old and all(s in (1, k) for s, k in zip(stride, kernel, strict=True)):
        settings["sites"] = "floor"
    key = (*fine.tolist(), *kernel, *stride)
    layer = SparseLayer(settings, key, module.kernel, module.bias, conventions.TORCHSPARSE)
    return replace(layer, is_generative=is_generative)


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
