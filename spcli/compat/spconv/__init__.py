"""spconv 2.x, the little of cumm that it needs, and spconv 1's top-level names.

This file lists the names in each of their modules, for `spcli.compat.install`.
"""

import functools
import os
import sys
from collections.abc import Mapping
from types import ModuleType

from spcli.compat.spconv import containers, conv, cumm, pool, tensor, version1, voxelizers, windows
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
    "spconv.utils": voxelizers.CLASSES,
    "spconv.pytorch": {**_SHARED_BY_BOTH_VERSIONS, **_CONTAINERS, **_POOLS, **conv.CLASSES},
    "spconv.pytorch.conv": {"SparseConvolution": SparseConvolution, **conv.CLASSES},
    "spconv.pytorch.core": pick(tensor, "IndiceData SparseConvTensor expand_nd") | _ALGO,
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
    return build_modules(_MODULES)
