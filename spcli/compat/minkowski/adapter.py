"""Reading the tensors and modules of MinkowskiEngine, the real one or spcli's."""

import sys
from typing import Any

import numpy as np
import torch

from spcli.compat.adapter import ShadowAdapter, SparseLayer, copy_rows, is_a, window_settings
from spcli.compat.minkowski.maps import CoordinateMap
from spcli.compat.minkowski.windows import Region
from spcli.data.geometry import Geometry
from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.interop import conventions

_POOLS = {"MinkowskiMaxPooling": "max_pool", "MinkowskiAvgPooling": "avg_pool"}


class MinkowskiAdapter(ShadowAdapter):
    name = "MinkowskiEngine"

    def features(self, tensor: Any) -> Any:
        return tensor.F

    def sites(self, tensor: Any) -> tuple[Array, None]:
        coords = tensor.coordinate_manager.get_coordinates(tensor.coordinate_map_key)
        return _divided(coords, tensor.tensor_stride), None

    def stride(self, tensor: Any) -> Shape:
        return tuple(tensor.tensor_stride)

    def layer(self, module: Any, tensor: Any) -> SparseLayer | None:
        if not hasattr(module, "kernel_generator"):
            return None
        region, stride = _region(module), self.stride(tensor)
        geometry = _geometry(region)
        window = window_settings(
            geometry.kernel, region.stride, geometry.padding, geometry.dilation
        )
        if geometry.offsets is not None:
            window |= {
                "kernel": list(map(list, region.offsets or ())),
                "padding": [0] * len(stride),
            }
        fine = region.stride_after(stride) if region.transposed else stride
        key, expands = (fine, repr(window)), _expands(module)
        if op := next((op for kind, op in _POOLS.items() if is_a(module, kind)), None):
            return SparseLayer({"op": op, **window, "sites": "floor"}, key)
        if region.transposed and (expands or _recorded_sites(tensor, fine, "") is None):
            settings = {"op": "conv_transpose", **window}
        elif region.transposed:
            settings = {"op": "inverse_conv", "kernel": window["kernel"]}
        elif expands and any(size % 2 == 0 for size in region.kernel):
            return None  # It adds the offsets to each site, where a config's layer subtracts them.
        elif expands or max(region.stride) > 1:
            settings = {"op": "conv", **window, "sites": "touched" if expands else "floor"}
        else:
            settings = {"op": "subm_conv", **window}
        if not is_a(module, "MinkowskiConvolutionBase"):
            settings["groups"] = tensor.F.shape[1]
        elif getattr(module, "groups", 1) > 1:
            settings["groups"] = module.groups
        if hasattr(module, "kernel"):
            return SparseLayer(settings, key, module.kernel, module.bias, conventions.MINKOWSKI)
        ones = torch.ones(geometry.volume, tensor.F.shape[1])  # A sum is a channelwise convolution.
        return SparseLayer(settings, key, ones, None, conventions.MINKOWSKI)

    def output_sites(
        self, module: Any, layer: SparseLayer, tensor: Any, sites: Array
    ) -> tuple[Array, Geometry]:
        """A layer that does not expand takes whatever sites its manager has for the result."""
        region, stride = _region(module), self.stride(tensor)
        after = region.stride_after(stride)
        if _expands(module):
            source = CoordinateMap(torch.tensor(sites) * torch.IntTensor([1, *stride]), stride)
            coords = region.grow(source).coords
        else:
            name = "" if region.transposed else tensor.coordinate_map_key.get_key()[1]
            coords = _recorded_sites(tensor, after, name)
        return _divided(coords, after), _geometry(region)

    def copy(self, tensor: Any, sample: int | None, keep_maps: bool) -> Any:
        manager, key = tensor.coordinate_manager, tensor.coordinate_map_key
        library = sys.modules[self.name]
        kind = library.SparseTensor
        if keep_maps:
            return kind(tensor.F.clone(), coordinate_map_key=key, coordinate_manager=manager)
        coords, features = copy_rows(manager.get_coordinates(key), tensor.F, 0, sample)
        # A new manager, even where the script has all its tensors share one.
        kinds = library.CoordinateMapType
        map_type = kinds.CUDA if coords.is_cuda else kinds.CPU
        manager = type(manager)(tensor.D, coordinate_map_type=map_type)
        return kind(features, coords, tensor.tensor_stride, coordinate_manager=manager)

    def allows_tf32(self) -> bool:
        return False


def _region(module: Any) -> Region:
    if getattr(module, "use_mm", False):  # A matrix product, whatever its other settings are.
        ones = (1,) * module.dimension
        return Region(ones, ones, ones, None, transposed=False, tiles=False)
    transposed, is_pool = getattr(module, "is_transpose", False), not hasattr(module, "kernel")
    return Region.of(module.kernel_generator, transposed, is_pool)


def _geometry(region: Region) -> Geometry:
    return region.geometry((1,) * len(region.stride), region.stride, divided=True)


def _expands(module: Any) -> bool:
    can_expand = is_a(module, "MinkowskiConvolutionBase", "MinkowskiPoolingTranspose")
    is_product = getattr(module, "use_mm", False)
    return can_expand and module.kernel_generator.expand_coordinates and not is_product


def _recorded_sites(tensor: Any, stride: Shape, name: str) -> Any:
    """The coordinates that the tensor's manager has under this key, or None."""
    key = type(tensor.coordinate_map_key)(list(stride), name)
    try:
        return tensor.coordinate_manager.get_coordinates(key)
    except (RuntimeError, SpcliError):
        return None


def _divided(coords: Any, stride: Shape) -> Array:
    steps = np.maximum([1, *stride], 1).astype(np.int32)  # A global pool's result has stride 0.
    divided, remainders = np.divmod(coords.cpu().numpy(), steps)
    if remainders.any():
        raise SpcliError(f"the coordinates are not multiples of the tensor stride {list(stride)}")
    return divided


ADAPTER = MinkowskiAdapter()
