"""spconv 2.x, the little of cumm that it needs, and spconv 1's top-level names.

This file lists the names in each of their modules, for `spcli.compat.install`.
"""

import functools
import os
import sys
from collections.abc import Mapping
from types import ModuleType

from spcli.compat.spconv import (
    containers,
    conv,
    cumm,
    pool,
    tensor,
    test_utils,
    version1,
    voxelizers,
    windows,
)
from spcli.compat.spconv.conv import SparseConvolution
from spcli.compat.spconv.tensor import add_on_union
from spcli.compat.stand_ins import UnsupportedError, build_modules, pick

VERSION = "2.3.8"

_CONTAINERS = pick(
    containers,
    "SparseModule SparseSequential SparseBatchNorm SparseReLU SparseIdentity "
    "assign_name_for_sparse_modules",
)
_POOLS = pick(pool, "SparseGlobalAvgPool SparseGlobalMaxPool") | pool.CLASSES
_ALGO = pick(windows, "ConvAlgo")
_TABLES = pick(containers, "AddTable ConcatTable JoinTable")
_SHARED_BY_BOTH_VERSIONS = {
    **_ALGO,
    **pick(tensor, "SparseConvTensor"),
    **pick(containers, "Identity RemoveGrid SparseModule SparseSequential ToDense"),
    **_TABLES,
}

_MODULES: dict[str, Mapping[str, object]] = {
    "spconv": {
        "__version__": VERSION,
        "SPCONV_VERSION_NUMBERS": [int(part) for part in VERSION.split(".")],
        **_SHARED_BY_BOTH_VERSIONS,
        **pool.CLASSES,
        **version1.CLASSES,
    },
    "spconv.__version__": {"__version__": VERSION},
    # The first two say how weights are laid out. The others choose among spconv's own kernels.
    "spconv.constants": {
        "ALL_WEIGHT_IS_KRSC": True,
        "FILTER_HWIO": False,
        "SPCONV_ALLOW_TF32": False,
        "SPCONV_DO_SORT": True,
        "SPCONV_USE_DIRECT_TABLE": True,
    },
    "spconv.conv": {"SparseConvolution": SparseConvolution, **version1.CLASSES},
    "spconv.core": _ALGO,
    "spconv.modules": pick(containers, "SparseModule SparseSequential is_spconv_module"),
    "spconv.test_utils": pick(test_utils, "TestCase generate_sparse_data params_grid"),
    "spconv.utils": voxelizers.CLASSES,
    "spconv.pytorch": {**_SHARED_BY_BOTH_VERSIONS, **_CONTAINERS, **_POOLS, **conv.CLASSES},
    "spconv.pytorch.conv": {"SparseConvolution": SparseConvolution, **conv.CLASSES},
    "spconv.pytorch.core": pick(tensor, "IndiceData SparseConvTensor expand_nd scatter_nd") | _ALGO,
    "spconv.pytorch.functional": dict.fromkeys(
        ("sparse_add", "sparse_add_hash_based"), add_on_union
    ),
    "spconv.pytorch.identity": pick(containers, "Identity"),
    "spconv.pytorch.modules": {
        **_CONTAINERS,
        **pick(containers, "SparseSyncBatchNorm is_sparse_conv is_spconv_module"),
    },
    "spconv.pytorch.ops": pick(windows, "ConvAlgo get_conv_output_size get_deconv_output_size"),
    "spconv.pytorch.pool": _POOLS | pick(pool, "SparseAvgPool SparseMaxPool"),
    "spconv.pytorch.spatial": pick(containers, "RemoveDuplicate"),
    "spconv.pytorch.tables": {**_TABLES, **pick(containers, "AddTableMisaligned")},
    "spconv.pytorch.utils": pick(voxelizers, "PointToVoxel gather_features_by_pc_voxel_id"),
    "cumm": {},
    "cumm.core_cc": {},
    "cumm.core_cc.tensorview_bind": pick(cumm, "Activation Tensor"),
    "cumm.tensorview": pick(cumm, "Tensor from_numpy"),
    "cumm.tensorview.gemm": pick(cumm, "Activation"),
}

_LACKING = """
    algo algocore benchmark build core_cc cppconstants cppcore csrc debug_utils gencode hash
    interpreter quantization tools cumm.*
    HashTable ImplicitGemmIndiceData SparseConvolutionBase SparseGlobalMaxOrAvgPool Print*
    get_indice_pairs* indice_*conv* indice_*pool* fused_indice_conv implicit_gemm*
    ?*Function global_pool_rearrange maximum_value_int_ *_stride
    BoxOps *non_max_suppression* rbbox_* Point2VoxelGPU?d
    SPCONV_* ALL_* DEBUG* DEFAULT_* PACKAGE_* *_PARAMS *_CPP *_BUILD BOOST_ROOT CONV DISABLE_JIT
    EDITABLE_INSTALLED GEMM INT32_MAX KRSC NCHW NDIM_DONT_CARE NHWC PYTORCH_VERSION SAVED_*
    AlgoHint AllocKeys CUDAKernelTimer Conv?wd* ConvGemm* ConvIter* ConvLayout* ConvMode ConvOpType
    Gemm* NVRTCMode Shuffle* TensorOp *Allocator *Ops *Meta TorchSpconvMatmul
    AbstractContextManager F amp calculate_gain codeops div_up enum gen_*_params get_arch
    get_current_stream identity_decorator kernel namedtuple once_differentiable pickle platform
    project_is_* reduce spconv_save_debug_data torch_tensor_to_tv
"""


# Models that were pickled whole name the modules that held their classes at the time.
sys.modules[f"{__name__}.base"] = windows
sys.modules[f"{__name__}.convolution"] = conv
sys.modules[f"{__name__}.joins"] = containers


@functools.cache
def modules() -> dict[str, ModuleType]:
    for variable in ("SPCONV_FILTER_HWIO", "SPCONV_SAVED_WEIGHT_LAYOUT"):
        if os.environ.get(variable, "") not in ("", "KRSC"):
            raise UnsupportedError(
                f"{variable} is not supported by spcli",
                "Unset it, and convert the checkpoint's layout with spcli weights.",
            )
    aliases = {"Fsp": "spconv.pytorch.functional", "spconv": "spconv.pytorch"}
    return build_modules(_MODULES, _LACKING, tv="cumm.tensorview", **aliases)
