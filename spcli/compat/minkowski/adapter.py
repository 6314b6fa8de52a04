"""Reading the tensors and modules of MinkowskiEngine, for `capture`."""

import math
from typing import Any

import numpy as np

from spcli.compat.adapter import Adapter, SparseLayer, is_a, window_settings
from spcli.data.tensor import Array, Shape
from spcli.interop import conventions


class MinkowskiAdapter(Adapter):
    name = "MinkowskiEngine"

    def features(self, tensor: Any) -> Any:
        return tensor.F

    def sites(self, tensor: Any) -> tuple[Array, None]:
        coords = tensor.C.cpu().numpy()
        stride = np.maximum([1, *tensor.tensor_stride], 1)  # A global pool's result has stride 0.
        return coords // stride.astype(coords.dtype), None

    def stride(self, tensor: Any) -> Shape:
        return tuple(tensor.tensor_stride)

    def layer(self, module: Any, tensor: Any) -> SparseLayer | None:
        if not hasattr(module, "kernel_generator"):
            return None
        generator = module.kernel_generator
        kernel, stride = generator.kernel_size, generator.kernel_stride
        dilation = generator.kernel_dilation
        padding = [k // 2 * d if k % 2 else 0 for k, d in zip(kernel, dilation, strict=True)]
        window = window_settings(kernel, stride, padding, dilation)
        transposed = getattr(module, "is_transpose", False)
        fine = np.array(tensor.tensor_stride) // (stride if transposed else 1)
        key = (*fine.tolist(), *kernel, *stride)
        if generator.kernel_volume != math.prod(kernel):
            return None  # A cross or a custom region.
        if is_a(module, "MinkowskiMaxPooling", "MinkowskiAvgPooling"):
            op = "max_pool" if is_a(module, "MinkowskiMaxPooling") else "avg_pool"
            return SparseLayer({"op": op, **window, "sites": "floor"}, key)
        if not is_a(module, "MinkowskiConvolutionBase"):
            return None
        if transposed and generator.expand_coordinates:
            settings = {"op": "conv_transpose", **window}
        elif transposed:
            settings = {"op": "inverse_conv", "kernel": window["kernel"]}
        elif generator.expand_coordinates or max(stride) > 1:
            sites = "touched" if generator.expand_coordinates else "floor"
            settings = {"op": "conv", **window, "sites": sites}
        else:
            settings = {"op": "subm_conv", **window}
        return SparseLayer(settings, key, module.kernel, module.bias, conventions.MINKOWSKI)


ADAPTER = MinkowskiAdapter()
