"""TorchSparse 1.4 and 2.1: the names in each of their modules, for `spcli.compat.install`.

Scripts and pickles use the full module paths, so each name is where TorchSparse has it.
"""

from types import ModuleType

from spcli.compat.stand_ins import build_modules, pick
from spcli.compat.torchsparse import backbones, data, layers, points, settings, tensor, v14, v21
from spcli.compat.torchsparse.settings import accessors

Modules = dict[str, dict[str, object]]

# For each package, the submodules whose names it also exports.
_GATHERED = {
    "nn.modules": "activation conv norm pooling",
    "nn": "modules",
    "nn.functional": "activation conv count devoxelize downsample hash pooling query voxelize",
    "nn.utils": "apply kernel",
    "backbones.modules": "blocks",
    "backbones": "resnet unet",
    "utils": "utils",
    "": "operators version",
}

_LACKING = """
    backend torchsparse.backend.* bev crop ToBEV* ToDenseBEVConvolution SparseCrop spcrop ravel_hash
    tune profile_model recursive_apply torchsparse.backends.init build_kmap build_kernel_map
    ?*Function custom_?wd buffer repeat
"""
_LACKING_IN_V21 = """
    func kmap downsample spdownsample spupsample_generative transpose_kernel_map *Funtion
    convert_transposed_out_in_map torchsparse.nn.functional.conv.utils AttributeDict keys_check
    broadcast scatter_sum copy lru_cache
"""


def _in_both(version: ModuleType) -> Modules:
    backbones.add_to(version)
    blocks = "SparseConvBlock SparseConvTransposeBlock SparseResBlock"
    # 2.1 has PointTensor in `torchsparse.tensor` alone, but scripts look for it at the top.
    tensors = {"SparseTensor": version.SparseTensor, "PointTensor": tensor.PointTensor}
    return {
        "": tensors,
        "tensor": dict(tensors),
        "operators": pick(version, "cat"),
        "backends": {"benchmark": False},
        "backbones.modules.blocks": pick(version, blocks),
        "backbones.resnet": pick(version, "SparseResNet SparseResNet21D"),
        "backbones.unet": pick(version, "SparseResUNet SparseResUNet42"),
        "nn.modules.activation": pick(layers, "ReLU LeakyReLU"),
        "nn.modules.conv": pick(version, "Conv3d Conv4d"),
        "nn.modules.norm": pick(layers, "BatchNorm GroupNorm"),
        "nn.modules.pooling": pick(layers, "GlobalAvgPool GlobalMaxPool"),
        "nn.functional.activation": pick(layers, "relu leaky_relu"),
        "nn.functional.conv": pick(version, "conv3d"),
        "nn.functional.count": pick(points, "spcount"),
        "nn.functional.devoxelize": pick(points, "spdevoxelize"),
        "nn.functional.pooling": pick(layers, "global_avg_pool global_max_pool"),
        "nn.functional.query": pick(points, "sphashquery"),
        "nn.functional.voxelize": pick(points, "spvoxelize"),
        "nn.utils.apply": pick(tensor, "fapply"),
        "nn.utils.kernel": pick(points, "get_kernel_offsets"),
        "utils.collate": pick(data, "sparse_collate sparse_collate_fn"),
        "utils.utils": pick(tensor, "make_ntuple"),
    }


def _only_in_v14() -> Modules:
    return {
        "version": {"__version__": "1.4.0"},
        "nn.functional.devoxelize": {"calc_ti_weights": points.calc_ti_weights_v14},
        "nn.functional.downsample": pick(v14, "spdownsample"),
        "nn.functional.hash": {"sphash": points.sphash_v14},
        "utils.quantize": {"sparse_quantize": data.sparse_quantize_v14},
    }


def _only_in_v21() -> Modules:
    config = accessors("default_conv_config", "global_conv_config") | pick(settings, "Dataflow")
    modes = accessors("conv_mode", "kmap_mode", "downsample_mode") | pick(settings, "ConvMode")
    caches = accessors("tensor_cache_mode", "global_tensor_cache")
    return {
        "version": {"__version__": "2.1.0"},
        "tensor": accessors("allow_negative_coordinates"),
        "operators": pick(tensor, "generative_add"),
        "backend": pick(points, "GPUHashTable"),
        "backends": {"allow_tf32": False, "allow_fp16": True, "hash_rsv_ratio": 2},
        "nn.modules.activation": pick(layers, "SiLU"),
        "nn.modules.norm": pick(layers, "InstanceNorm"),
        "nn.functional.activation": pick(layers, "silu"),
        "nn.functional.conv": modes | pick(settings, "Dataflow"),
        "nn.functional.conv.conv": {},
        "nn.functional.conv.conv_config": config,
        "nn.functional.conv.conv_mode": modes,
        "nn.functional.conv_config": config,
        "nn.functional.devoxelize": {"calc_ti_weights": points.calc_ti_weights_v21},
        "nn.functional.hash": {"sphash": points.sphash_v21},
        "utils": pick(v21, "to_dense"),
        "utils.to_dense": pick(v21, "to_dense"),
        "utils.quantize": {"sparse_quantize": data.sparse_quantize_v21},
        "utils.tensor_cache": caches | pick(settings, "TensorCache TensorCacheMode"),
        "utils.utils": pick(data, "make_tensor make_divisible"),
    }


def modules(version: str) -> dict[str, ModuleType]:
    home = v14 if version == "1.4" else v21
    paths = _in_both(home)
    for path, names in (_only_in_v14() if version == "1.4" else _only_in_v21()).items():
        paths.setdefault(path, {}).update(names)
    for package, children in _GATHERED.items():
        names = paths.setdefault(package, {})
        for child in children.split():
            names.update(paths.get(f"{package}.{child}".lstrip("."), {}))
    contents = {f"torchsparse.{path}".rstrip("."): paths[path] for path in paths}
    lacking = _LACKING if version == "1.4" else _LACKING + _LACKING_IN_V21
    aliases = {"F": "torchsparse.nn.functional", "spnn": "torchsparse.nn"}
    built = build_modules(contents, lacking, torchsparse="torchsparse", **aliases)
    home.Conv3d.functional = built["torchsparse.nn.functional"]
    return built
