"""Reading the tensors and modules of TorchSparse 1.4 to 2.1, the real one or spcli's."""

import copy
import importlib
import math
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from spcli.compat.adapter import (
    ShadowAdapter,
    SparseLayer,
    copy_rows,
    group_settings,
    is_a,
    window_settings,
)
from spcli.compat.rows import RowIndex
from spcli.compat.torchsparse import v14
from spcli.compat.torchsparse.convolution import Window
from spcli.compat.torchsparse.tensor import make_ntuple
from spcli.compat.torchsparse.v21 import Rules
from spcli.data.geometry import Geometry
from spcli.data.tensor import Array, Shape
from spcli.interop import conventions


class TorchSparseAdapter(ShadowAdapter):
    name = "torchsparse"

    def __init__(self) -> None:
        # TorchSparse 2.1 does not keep the padding with which a transposed layer's partner ran.
        self._partners: dict[object, Geometry] = {}

    @property
    def _is_old(self) -> bool:
        """Before 2.1 the batch is the last column, and coordinates are multiples of the stride."""
        return self.version("1.4") < (2, 1)

    def features(self, tensor: Any) -> Any:
        return tensor.F

    def sites(self, tensor: Any) -> tuple[Array, Shape | None]:
        coords = tensor.C.cpu().numpy().copy()
        if self._is_old:
            return _from_old_coords(coords, tensor.s), None
        if (extent := getattr(tensor, "spatial_range", None)) is None:
            return coords, None
        shape = tuple(map(int, extent))[1 - coords.shape[1] :]
        return coords, shape if ((coords[:, 1:] >= 0) & (coords[:, 1:] < shape)).all() else None

    def stride(self, tensor: Any) -> Shape:
        return tuple(tensor.s)

    def layer(self, module: Any, tensor: Any) -> SparseLayer | None:
        if not is_a(module, "Conv3d"):
            return None
        kernel, stride, old = list(module.kernel_size), list(module.stride), self._is_old
        centred = [(k - 1) // 2 if old or math.prod(kernel) % 2 else 0 for k in kernel]
        padding = (
            centred if old or max(stride) == 1 else list(make_ntuple(module.padding, len(stride)))
        )
        if offsets := getattr(module, "offsets", None):
            padding = [0] * len(stride)
        settings = {"op": "conv", **window_settings(offsets or kernel, stride, padding)}
        fine = np.array(tensor.s) // stride if module.transposed else np.array(tensor.s)
        is_generative = getattr(module, "generative", False) and max(*kernel, *stride) > 1
        if is_generative:  # The window is centred, whatever the padding is.
            padding = [(k - 1) // 2 for k in kernel]
            settings = {"op": "conv_transpose", **window_settings(kernel, stride, padding)}
            settings["output_padding"] = [
                max(0, s - k + 2 * p) for k, s, p in zip(kernel, stride, padding, strict=True)
            ]
        elif module.transposed and max(*kernel, *stride) > 1:
            settings = {"op": "inverse_conv", "kernel": settings["kernel"]}
        elif max(stride) == 1:
            settings["op"] = "subm_conv"
        elif offsets or (old and all(s in (1, k) for s, k in zip(stride, kernel, strict=True))):
            settings["sites"] = "floor"
        key = (*fine.tolist(), *kernel, *stride, offsets)
        settings |= group_settings(module)
        layer = SparseLayer(settings, key, module.kernel, module.bias, conventions.TORCHSPARSE)
        return replace(layer, is_generative=is_generative)

    def output_sites(
        self, module: Any, layer: SparseLayer, tensor: Any, sites: Array
    ) -> tuple[Array, Geometry]:
        source = RowIndex.of(torch.from_numpy(sites))
        window = Window.checked(module.kernel_size, module.stride)
        if window.is_product:
            return sites, window.centred()
        if layer.is_inverse:
            geometry = window.centred() if self._is_old else self._partners[layer.key]
            fine = self._recorded_sites(tensor, window) if window.is_strided else sites
            return fine, replace(geometry, transposed=True)
        if self._is_old:
            return v14.output_sites(source, window).host_coords, window.centred()
        rules = _rules(module, window)
        if layer.is_generative:
            target = rules.generated_sites(source, tensor.spatial_range)
            return target.host_coords, rules.generating_geometry()
        self._partners[layer.key] = rules.geometry()
        return rules.sites(source, tensor.spatial_range).host_coords, rules.geometry()

    def _recorded_sites(self, tensor: Any, window: Window) -> Array:
        stride = window.finer(tensor.stride)
        recorded = _caches_of(tensor).cmaps[stride]
        coords: Array = (recorded if self._is_old else recorded[0]).cpu().numpy()
        return _from_old_coords(coords, stride) if self._is_old else coords

    def copy(self, tensor: Any, sample: int | None, keep_maps: bool) -> Any:
        result = copy.copy(tensor)
        result.C, result.F = copy_rows(tensor.C, tensor.F, -1 if self._is_old else 0, sample)
        if not self._is_old:
            vars(result)["_caches"] = copy.copy(_caches_of(tensor))
        caches = vars(_caches_of(result))
        for name in {"cmaps", "kmaps", "hashmaps"} & caches.keys():
            caches[name] = dict(caches[name]) if keep_maps else {}
        return result

    def allows_tf32(self) -> bool:
        return bool(getattr(sys.modules.get("torchsparse.backends"), "allow_tf32", False))


def _from_old_coords(coords: Array, stride: Shape) -> Array:
    return np.asarray(np.roll(coords, 1, axis=1) // np.array([1, *stride], coords.dtype))


def _caches_of(tensor: Any) -> Any:
    """The object that holds a tensor's `cmaps` and `kmaps`."""
    return vars(tensor).get("_caches", tensor)


def _rules(module: Any, window: Window) -> Rules:
    """The rules of 2.1 under the real library's current settings."""
    configs = importlib.import_module("torchsparse.nn.functional").conv_config
    shared = configs.get_global_conv_config() or configs.get_default_conv_config()
    config = vars(module)["_config"] or shared
    negatives = importlib.import_module("torchsparse.tensor").get_allow_negative_coordinates()
    padding = make_ntuple(module.padding, 3)
    return Rules(window, padding, config["kmap_mode"], config["downsample_mode"], negatives)


ADAPTER = TorchSparseAdapter()
