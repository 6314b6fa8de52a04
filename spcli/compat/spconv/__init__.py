"""spconv 2.x, the little of cumm that it needs, and spconv 1's top-level names.

This file lists the names in each of their modules, for `spcli.compat.install`.
"""

import functools
import os
import sys
from types import ModuleType

from spcli.compat.messages import UnsupportedError, unsupported_names
from spcli.compat.spconv import containers, conv, cumm, pool, tensor, version1, voxelizers, windows
from spcli.compat.spconv.conv import SparseConvolution
from spcli.compat.spconv.windows import ConvAlgo, conv_output_size, deconv_output_size

VERSION = "2.3.8"

Names = dict[str, object]


def _names(module: ModuleType, names: str) -> Names:
    return {name: getattr(module, name) for name in names.split()}


_CONTAINERS = _names(
    containers,
    "SparseModule SparseSequential SparseBatchNorm SparseReLU SparseIdentity "
    "assign_name_for_sparse_modules",
)
_GLOBAL_POOLS = _names(pool, "SparseGlobalAvgPool SparseGlobalMaxPool")
_TABLES = _names(containers, "AddTable ConcatTable JoinTable")
_SHARED_BY_BOTH_VERSIONS = {
    "ConvAlgo": ConvAlgo,
    **_names(tensor, "SparseConvTensor"),
    **_names(containers, "Identity RemoveGrid SparseModule SparseSequential ToDense"),
    **_TABLES,
    **pool.CLASSES,
}
_OUTPUT_SIZES: Names = {
    "get_conv_output_size": conv_output_size,
    "get_deconv_output_size": deconv_output_size,
}

_MODULES: dict[str, Names] = {
    "spconv": {
        "__version__": VERSION,
        "SPCONV_VERSION_NUMBERS": [int(part) for part in VERSION.split(".")],
        **_SHARED_BY_BOTH_VERSIONS,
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
    "spconv.core": {"ConvAlgo": ConvAlgo},
    "spconv.modules": _names(containers, "SparseModule SparseSequential is_spconv_module"),
    "spconv.utils": {**voxelizers.CLASSES},
    "spconv.pytorch": {**_SHARED_BY_BOTH_VERSIONS, **_CONTAINERS, **_GLOBAL_POOLS, **conv.CLASSES},
    "spconv.pytorch.conv": {"SparseConvolution": SparseConvolution, **conv.CLASSES},
    "spconv.pytorch.core": {
        "ConvAlgo": ConvAlgo,
        **_names(tensor, "IndiceData SparseConvTensor expand_nd"),
    },
    "spconv.pytorch.functional": {
        "sparse_add": containers.sparse_add,
        "sparse_add_hash_based": containers.sparse_add,
    },
    "spconv.pytorch.identity": _names(containers, "Identity"),
    "spconv.pytorch.modules": {
        **_CONTAINERS,
        **_names(containers, "SparseSyncBatchNorm is_sparse_conv is_spconv_module"),
    },
    "spconv.pytorch.ops": {"ConvAlgo": ConvAlgo, **_OUTPUT_SIZES},
    "spconv.pytorch.pool": {
        **_names(pool, "SparseAvgPool SparseMaxPool"),
        **_GLOBAL_POOLS,
        **pool.CLASSES,
    },
    "spconv.pytorch.spatial": _names(containers, "RemoveDuplicate"),
    "spconv.pytorch.tables": {**_TABLES, **_names(containers, "AddTableMisaligned")},
    "spconv.pytorch.utils": _names(voxelizers, "PointToVoxel gather_features_by_pc_voxel_id"),
    "cumm": {},
    "cumm.core_cc": {},
    "cumm.core_cc.tensorview_bind": _names(cumm, "Activation Tensor"),
    "cumm.tensorview": _names(cumm, "Tensor from_numpy"),
    "cumm.tensorview.gemm": _names(cumm, "Activation"),
}


# Models that were pickled whole name the modules that held their classes at the time.
sys.modules[f"{__name__}.base"] = windows
sys.modules[f"{__name__}.convolution"] = conv
sys.modules[f"{__name__}.joins"] = containers


def has_module(name: str) -> bool:
    return name in _MODULES


@functools.cache
def load(name: str) -> ModuleType:
    """Build one of their modules, with its submodules as attributes. This installs nothing."""
    for variable in ("SPCONV_FILTER_HWIO", "SPCONV_SAVED_WEIGHT_LAYOUT"):
        if os.environ.get(variable, "") not in ("", "KRSC"):
            raise UnsupportedError(
                f"{variable} is not supported by spcli",
                "Unset it, and convert the checkpoint's layout with spcli weights.",
            )
    module, names = ModuleType(name, "spcli's stand-in."), dict(_MODULES[name])
    for other in _MODULES:
        parent, _, child = other.rpartition(".")
        if parent == name:
            names[child] = load(other)
    vars(module).update(names, __path__=[], __getattr__=unsupported_names(name))
    return module
