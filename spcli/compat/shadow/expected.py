"""A real library's layer as one of ours, with the quirks that the library has by design."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import torch

from spcli.compat.rows import RowIndex
from spcli.compat.shadow.calls import Call, HostTensor, caches_of, to_host
from spcli.compat.torchsparse import v14
from spcli.compat.torchsparse.convolution import ONES, Window
from spcli.compat.torchsparse.tensor import make_ntuple
from spcli.compat.torchsparse.v21 import Rules
from spcli.data.geometry import Geometry, TensorSpec
from spcli.data.tensor import Array, SparseTensor, trusted_tensor, unique_rows
from spcli.interop.conventions import Kernel
from spcli.ops import LAYERS
from spcli.ops.layer import INPUT, Node

# TorchSparse 2.1 does not keep the padding with which a transposed layer's partner ran.
_partners: dict[object, Geometry] = {}


@dataclass(frozen=True)
class Expected:
    node: Node
    weights: dict[str, Array]
    inputs: list[SparseTensor]


def expected_of(call: Call, given: HostTensor) -> Expected:
    """Of rows that share a site, the first counts."""
    sites, site_of_row = unique_rows(given.coords)
    features = given.features[np.unique(site_of_row, return_index=True)[1]]
    settings, layer = call.layer.settings, call.layer
    if settings["op"] == "max_pool":
        features = np.maximum(features, 0)  # spconv's maximum starts from zero.
    inputs = [trusted_tensor(sites, features, given.shape)]
    if call.is_spconv and not call.is_inverse:
        node = _bind(call, settings, inputs[0])
    else:
        target, geometry = _spconv_inverse(call) if call.is_spconv else _torchsparse(call, sites)
        target = unique_rows(target.astype(np.int32))[0]
        inputs = [trusted_tensor(sites, features), trusted_tensor(target, _zeros(len(target)))]
        node = _bind(call, {"op": "subm_conv", "kernel": geometry.kernel}, inputs[0])
        node = replace(node, geometry=geometry, sites_of="sites")
    weights = {}
    if layer.weight is not None:
        assert node.geometry is not None
        is_strided = max(node.geometry.stride) > 1
        kernel = Kernel(node.output.channels, inputs[0].channels, node.geometry.kernel, is_strided)
        weight = layer.convention.to_native(to_host(layer.weight), kernel)
        if layer.is_generative:
            weight = np.flip(weight, (2, 3, 4))
        weights["weight"] = np.ascontiguousarray(weight)
    if layer.bias is not None:
        weights["bias"] = to_host(layer.bias)
    return Expected(node, weights, inputs)


def _zeros(rows: int) -> Array:
    return np.zeros((rows, 1), np.float32)


def _bind(call: Call, settings: dict[str, Any], given: SparseTensor) -> Node:
    if call.layer.weight is not None:
        settings = settings | {"out": call.module.out_channels, "bias": call.layer.bias is not None}
    layer = msgspec.convert({"name": "layer", "from": [INPUT], **settings}, LAYERS[settings["op"]])
    return layer.bind((TensorSpec.of(given),), {})


def _spconv_inverse(call: Call) -> tuple[Array, Geometry]:
    partner = call.given.indice_dict[call.module.indice_key]
    window = partner.ksize, partner.stride, partner.padding, partner.dilation
    kernel, stride, padding, dilation = (tuple(map(int, numbers)) for numbers in window)
    return partner.indices.cpu().numpy(), Geometry(kernel, stride, padding, dilation, True)


def _torchsparse(call: Call, sites: Array) -> tuple[Array, Geometry]:
    module, source = call.module, RowIndex.of(torch.from_numpy(sites))
    window = Window.checked(module.kernel_size, module.stride)
    rules = None if call.is_batch_last else _rules(module, window)
    if window.is_product:
        return sites, window.centred()
    if rules is not None and call.layer.is_generative:
        target = rules.generated_sites(source, call.given.spatial_range)
        return target.host_coords, rules.generating_geometry()
    if call.is_inverse:
        geometry = window.centred() if rules is None else _partners[call.layer.key]
        fine = sites if window.stride == ONES else _recorded_sites(call, window)
        return fine, replace(geometry, transposed=True)
    if rules is None:
        target, geometry = v14.plan(source, window)
        return target.host_coords, geometry
    _partners[call.layer.key] = rules.geometry()
    return rules.sites(source, call.given.spatial_range).host_coords, rules.geometry()


def _recorded_sites(call: Call, window: Window) -> Array:
    stride = window.finer(call.given.stride)
    recorded = caches_of(call.given).cmaps[stride]
    if call.is_batch_last:
        return v14.SparseTensor(recorded, recorded, stride).grid_coords().cpu().numpy()
    coords: Array = recorded[0].cpu().numpy()
    return coords


def _rules(module: Any, window: Window) -> Rules:
    """From the real library's own settings."""
    configs = sys.modules["torchsparse.nn.functional"].conv_config
    config = (
        vars(module)["_config"]
        or configs.get_global_conv_config()
        or configs.get_default_conv_config()
    )
    negatives = sys.modules["torchsparse.tensor"].get_allow_negative_coordinates()
    padding = make_ntuple(module.padding, 3)
    return Rules(window, padding, config["kmap_mode"], config["downsample_mode"], negatives)
