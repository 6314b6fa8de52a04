"""TorchSparse 1.4 and 2.1: the names in each of their modules, for `spcli.compat.install`.

Scripts and pickles use the full module paths, so each name is where TorchSparse has it.
"""

import functools
import importlib
from types import ModuleType

from spcli.compat.messages import unsupported_names
from spcli.compat.torchsparse import data, layers, points, settings, tensor, v14, v21
from spcli.compat.torchsparse.settings import SETTINGS

Modules = dict[str, dict[str, object]]

# For each package, the submodules whose names it also exports.
_GATHERED = {
    "nn.modules": ("activation", "conv", "norm", "pooling"),
    "nn": ("modules",),
    "nn.functional": (
        *("activation", "conv", "count", "devoxelize", "downsample"),
        *("hash", "pooling", "query", "voxelize"),
    ),
    "nn.utils": ("apply", "kernel"),
    "backbones.modules": ("blocks",),
    "backbones": (),
    "utils": ("utils",),
    "": ("operators", "version"),
}


def _pick(home: object, names: str) -> dict[str, object]:
    return {name: getattr(home, name) for name in names.split()}


def _in_both(version: ModuleType) -> Modules:
    blocks = "SparseConvBlock SparseConvTransposeBlock SparseResBlock"
    # 2.1 has PointTensor in `torchsparse.tensor` alone, but scripts look for it at the top.
    tensors = {"SparseTensor": version.SparseTensor, "PointTensor": tensor.PointTensor}
    return {
        "": tensors,
        "tensor": dict(tensors),
        "operators": _pick(tensor, "cat"),
        "backends": {"benchmark": False},
        "backbones.modules.blocks": _pick(version, blocks),
        "nn.modules.activation": _pick(layers, "ReLU LeakyReLU"),
        "nn.modules.conv": _pick(version, "Conv3d"),
        "nn.modules.norm": _pick(layers, "BatchNorm GroupNorm"),
        "nn.modules.pooling": _pick(layers, "GlobalAvgPool GlobalMaxPool"),
        "nn.functional.activation": _pick(layers, "relu leaky_relu"),
        "nn.functional.conv": _pick(version, "conv3d"),
        "nn.functional.count": _pick(points, "spcount"),
        "nn.functional.devoxelize": _pick(points, "spdevoxelize"),
        "nn.functional.pooling": _pick(layers, "global_avg_pool global_max_pool"),
        "nn.functional.query": _pick(points, "sphashquery"),
        "nn.functional.voxelize": _pick(points, "spvoxelize"),
        "nn.utils.apply": _pick(tensor, "fapply"),
        "nn.utils.kernel": _pick(points, "get_kernel_offsets"),
        "utils.collate": _pick(data, "sparse_collate sparse_collate_fn"),
        "utils.utils": _pick(tensor, "make_ntuple"),
    }


def _only_in_v14() -> Modules:
    return {
        "version": {"__version__": "1.4.0"},
        "nn.functional.devoxelize": {"calc_ti_weights": points.calc_ti_weights_v14},
        "nn.functional.downsample": _pick(v14, "spdownsample"),
        "nn.functional.hash": {"sphash": points.sphash_v14},
        "utils.quantize": {"sparse_quantize": data.sparse_quantize_v14},
    }


def _only_in_v21() -> Modules:
    def accessors(*names: str) -> dict[str, object]:
        verbs = ("get", "set", "clear")
        known = (f"{verb}_{name}" for name in names for verb in verbs)
        return {name: getattr(SETTINGS, name) for name in known if hasattr(SETTINGS, name)}

    config = accessors("default_conv_config", "global_conv_config") | _pick(settings, "Dataflow")
    modes = accessors("conv_mode", "kmap_mode", "downsample_mode") | _pick(settings, "ConvMode")
    caches = accessors("tensor_cache_mode", "global_tensor_cache")
    return {
        "version": {"__version__": "2.1.0"},
        "tensor": accessors("allow_negative_coordinates"),
        "operators": _pick(v21, "cat") | _pick(tensor, "generative_add"),
        "backend": _pick(points, "GPUHashTable"),
        "backends": {"allow_tf32": False, "allow_fp16": True, "hash_rsv_ratio": 2},
        "nn.modules.activation": _pick(layers, "SiLU"),
        "nn.modules.norm": _pick(layers, "InstanceNorm"),
        "nn.functional.activation": _pick(layers, "silu"),
        "nn.functional.conv": modes | _pick(settings, "Dataflow"),
        "nn.functional.conv.conv_config": config,
        "nn.functional.conv.conv_mode": modes,
        "nn.functional.conv_config": config,
        "nn.functional.devoxelize": {"calc_ti_weights": points.calc_ti_weights_v21},
        "nn.functional.hash": {"sphash": points.sphash_v21},
        "utils": _pick(v21, "to_dense"),
        "utils.quantize": {"sparse_quantize": data.sparse_quantize_v21},
        "utils.tensor_cache": caches | _pick(settings, "TensorCache TensorCacheMode"),
        "utils.utils": _pick(data, "make_tensor make_divisible"),
    }


@functools.cache
def modules_of(version: str) -> Modules:
    modules = _in_both(v14 if version == "1.4" else v21)
    for path, names in (_only_in_v14() if version == "1.4" else _only_in_v21()).items():
        modules.setdefault(path, {}).update(names)
    for package, children in _GATHERED.items():
        names = modules.setdefault(package, {})
        for child in children:
            names.update(modules.get(f"{package}.{child}".lstrip("."), {}))
    return {f"torchsparse.{path}".rstrip("."): names for path, names in modules.items()}


def has_module(name: str, version: str) -> bool:
    return name in modules_of(version)


def load(name: str, version: str) -> ModuleType:
    def find_submodule(child: str) -> ModuleType:
        if not has_module(f"{name}.{child}", version):
            unsupported_names(name)(child)
        return importlib.import_module(f"{name}.{child}")

    module = ModuleType(name)
    vars(module).update(modules_of(version)[name], __getattr__=find_submodule)
    return module
