"""Reading the tensors and modules of spconv, the real one or spcli's."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from spcli.compat.adapter import (
    ShadowAdapter,
    SparseLayer,
    copy_rows,
    group_settings,
    is_a,
    window_settings,
)
from spcli.compat.spconv.conv import SparseConvolution
from spcli.data.geometry import Geometry
from spcli.data.tensor import Array, Shape
from spcli.interop import conventions


class SpconvAdapter(ShadowAdapter):
    name = "spconv"

    def features(self, tensor: Any) -> Any:
        return tensor.features

    def sites(self, tensor: Any) -> tuple[Array, Shape]:
        return tensor.indices.cpu().numpy().copy(), tuple(map(int, tensor.spatial_shape))

    def layer(self, module: Any, tensor: Any) -> SparseLayer | None:
        if not is_a(module, "SparseConvolution", "SparseMaxPool", "SparseAvgPool"):
            return None
        offsets = getattr(module, "offsets", None)
        kernel = offsets or module.kernel_size
        window = window_settings(kernel, module.stride, module.padding, module.dilation)
        if not is_a(module, "SparseConvolution"):
            op = "max_pool" if is_a(module, "SparseMaxPool") else "avg_pool"
            if getattr(module, "subm", False):
                reach = 0 if offsets else np.array(kernel) // 2
                centred = kernel, [1] * module.ndim, np.multiply(reach, module.dilation)
                window |= window_settings(*centred) | {"sites": "floor"}
            is_max = op == "max_pool"
            return SparseLayer({"op": op, **window}, module.indice_key, starts_from_zero=is_max)
        settings: dict[str, Any] = {"op": "conv", **window}
        if module.subm or module.conv1x1:
            settings = {"op": "subm_conv"} | {key: window[key] for key in ("kernel", "dilation")}
        elif module.inverse:
            settings = {"op": "inverse_conv", "kernel": window["kernel"]}
        elif module.transposed:
            settings |= {"op": "conv_transpose", "output_padding": list(module.output_padding)}
        settings |= group_settings(module)
        convention = conventions.CONVENTIONS[self._layout(module)]
        layer = SparseLayer(settings, module.indice_key, module.weight, module.bias, convention)
        return replace(layer, activation=_activation(module), is_matrix_product=module.conv1x1)

    def _layout(self, module: Any) -> str:
        if isinstance(module, SparseConvolution):  # spcli has the classes of both versions.
            return "spconv1" if is_a(module, "_Version1") else "spconv2"
        version = self.version("1.2")
        return "spconv1" if version < (2, 0) else "spconv2.1" if version == (2, 1) else "spconv2"

    def output_sites(
        self, module: Any, layer: SparseLayer, tensor: Any, sites: Array
    ) -> tuple[Array, Geometry] | None:
        if not layer.is_inverse:
            return None
        partner = tensor.indice_dict[module.indice_key]
        window = partner.ksize, partner.stride, partner.padding, partner.dilation
        kernel, stride, padding, dilation = (tuple(map(int, numbers)) for numbers in window)
        return partner.indices.cpu().numpy(), Geometry(kernel, stride, padding, dilation, True)

    def copy(self, tensor: Any, sample: int | None, keep_maps: bool) -> Any:
        coords, features = copy_rows(tensor.indices, tensor.features, 0, sample)
        result = tensor.replace_feature(features)
        result.indices, result.benchmark = coords, False
        result.batch_size = tensor.batch_size if sample is None else 1
        result.indice_dict = dict(tensor.indice_dict) if keep_maps else {}
        return result

    def allows_tf32(self) -> bool:
        return bool(getattr(sys.modules.get("spconv.constants"), "SPCONV_ALLOW_TF32", False))

    def input_faults(self, tensor: Any) -> dict[str, str]:
        fix = "spconv misreads indices that are not contiguous: pass indices.contiguous()."
        return {} if tensor.indices.is_contiguous() else {"not_contiguous": fix}

    def advice_on_races(self, tensor: Any) -> str:
        advice = "On a CPU spconv races with several threads: try torch.set_num_threads(1)."
        return "" if tensor.features.is_cuda else advice


def _activation(module: Any) -> dict[str, Any] | None:
    kind = getattr(module, "act_type", None)
    match getattr(kind, "name", str(kind)).rstrip("_"):
        case "None":
            return None
        case "LeakyReLU":
            return {"op": "leaky_relu", "slope": float(module.act_alpha)}
        case name:
            return {"op": name.lower()}


ADAPTER = SpconvAdapter()
