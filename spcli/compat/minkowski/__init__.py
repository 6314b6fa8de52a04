"""MinkowskiEngine 0.5.4: the names in each of its modules, for `spcli.compat.install`."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from spcli.compat.minkowski import (
    blocks,
    convolution,
    functions,
    layers,
    manager,
    samples,
    settings,
    tensor,
    utils,
)
from spcli.compat.stand_ins import build_modules, pick

# MinkowskiEngine adds its folder to `sys.path`, so each of these is also a top-level module.
_FILES = """
    MinkowskiBroadcast MinkowskiChannelwiseConvolution MinkowskiCommon MinkowskiConvolution
    MinkowskiCoordinateManager MinkowskiFunctional MinkowskiInterpolation MinkowskiKernelGenerator
    MinkowskiNetwork MinkowskiNonlinearity MinkowskiNormalization MinkowskiOps MinkowskiPooling
    MinkowskiPruning MinkowskiSparseTensor MinkowskiTensor MinkowskiTensorField MinkowskiUnion
    sparse_matrix_functions
"""
_LACKING = """
    CoordinateMapManager* CoordsManager CUDAKernelMapMode KernelRegion MinkowskiBroadcastBase
    convert_region_type create_splat_coordinates diagnostics get_coords_map get_kernel_volume
    get_minkowski_function get_postfix prep_args print_diagnostics save_ctx spmm_average
    _get_coordinate_map_key
"""


def _layer_classes() -> dict[str, object]:
    homes = convolution, layers, samples
    return {k: v for home in homes for k, v in vars(home).items() if k.startswith("Minkowski")}


def _backend() -> dict[str, object]:
    names = """
        BroadcastMode ConvolutionMode CoordinateMapType GPUMemoryAllocatorType MinkowskiAlgorithm
        PoolingMode RegionType
    """
    functions = "cuda_version cudart_version get_gpu_memory_info is_cuda_available"
    return pick(settings, f"{names} {functions}") | pick(manager, "CoordinateMapKey")


def _top_level() -> dict[str, object]:
    from_settings = """
        KernelGenerator SparseTensorOperationMode SparseTensorQuantizationMode convert_to_int_list
        convert_to_int_tensor set_gpu_allocator
    """
    from_tensor = """
        SparseTensor TensorField clear_global_coordinate_manager global_coordinate_manager
        set_global_coordinate_manager set_sparse_tensor_operation_mode sparse_tensor_operation_mode
        spmm
    """
    return {
        "__version__": "0.5.4",
        "set_memory_manager_backend": settings.set_gpu_allocator,
        **pick(settings, from_settings),
        **pick(tensor, from_tensor),
        **pick(manager, "CoordinateManager"),
        **pick(layers, "dense_coordinates to_sparse to_sparse_all"),
        **_backend(),
        **_layer_classes(),
        **layers.JOINS,
        **functions.FUNCTIONS,
    }


def _utilities() -> dict[str, dict[str, object]]:
    quantization = "fnv_hash_vec ravel_hash_vec sparse_quantize unique_coordinate_map"
    collation = "SparseCollation batch_sparse_collate batched_coordinates sparse_collate"
    return {
        "utils": pick(utils, f"{quantization} {collation} kaiming_normal_ summary"),
        "utils.collation": pick(utils, collation),
        "utils.coords": {},
        "utils.gradcheck": pick(utils, "gradcheck"),
        "utils.init": pick(utils, "kaiming_normal_"),
        "utils.quantization": pick(utils, f"{quantization} quantize quantize_label"),
        "utils.summary": pick(utils, "summary"),
        "modules": {},
        "modules.resnet_block": pick(blocks, "BasicBlock Bottleneck"),
        "modules.senet_block": pick(blocks, "SEBasicBlock SEBottleneck SELayer"),
    }


class _LastResort:
    """Gives `import utils` MinkowskiEngine's package of that name, if a script has no other."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, ours = name.partition(".")[0], sys.modules.get("MinkowskiEngine.utils")
        is_ours = package == "utils" and sys.modules.get(package, ours) is ours
        if is_ours and f"MinkowskiEngine.{name}" in sys.modules:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return sys.modules[f"MinkowskiEngine.{spec.name}"]

    def exec_module(self, module: ModuleType) -> None:
        pass


def modules() -> dict[str, ModuleType]:
    files: dict[str, dict[str, object]] = {name: {} for name in _FILES.split()}
    files["MinkowskiCommon"]["StrideType"] = object
    files["MinkowskiFunctional"] |= layers.FUNCTIONAL
    files["MinkowskiOps"] |= layers.JOINS | {"_sum": layers.JOINS["sum"]}
    files["MinkowskiTensor"]["Tensor"] = tensor.BaseTensor
    quantizers = {
        f"{name}_{kind}": getattr(utils, name)
        for name in ("quantize", "quantize_label")
        for kind in ("np", "th")
    }
    contents = {
        "MinkowskiEngine": _top_level(),
        **{f"MinkowskiEngine.{name}": names for name, names in (files | _utilities()).items()},
        "MinkowskiEngineBackend": {},
        "MinkowskiEngineBackend._C": _backend() | quantizers,
        **files,
    }
    sys.meta_path.append(_LastResort())
    return build_modules(contents, _LACKING)
