"""Sparse layers as torch modules with autograd. Only the names in `__all__` are public."""

import sys

from spcli.nn import functional
from spcli.nn.layers import (
    GELU,
    Add,
    AvgPool,
    BatchNorm,
    Bev,
    Clamp,
    Concat,
    Conv,
    ConvTranspose,
    Densify,
    GlobalPool,
    InverseConv,
    LayerNorm,
    LeakyReLU,
    Linear,
    MaxPool,
    Multiply,
    Rearrange,
    ReLU,
    Rescale,
    Sigmoid,
    SiLU,
    SliceChannels,
    Softmax,
    SubmConv,
    SumChannels,
    SyncBatchNorm,
)
from spcli.nn.network import Network
from spcli.nn.tensor import SparseTensor

__all__ = [
    "GELU",
    "Add",
    "AvgPool",
    "BatchNorm",
    "Bev",
    "Clamp",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Densify",
    "GlobalPool",
    "InverseConv",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool",
    "Multiply",
    "Network",
    "ReLU",
    "Rearrange",
    "Rescale",
    "SiLU",
    "Sigmoid",
    "SliceChannels",
    "Softmax",
    "SparseTensor",
    "SubmConv",
    "SumChannels",
    "SyncBatchNorm",
    "functional",
]

# A model that was pickled whole, as by `torch.save(model)`, names the modules that held its classes
# at the time. Its own class comes first in the pickle, so this runs before the others are needed.
_MOVED_MODULES = {
    "spcli.graph.binding": "spcli.engine.binding",
    "spcli.nn.norms": "spcli.nn.layers",
    "spcli.nn.windows": "spcli.nn.layers",
    "spcli.ops.channels": "spcli.ops.joins",
    "spcli.ops.densify": "spcli.ops.rearrange",
    "spcli.ops.rescale": "spcli.ops.rearrange",
    "spcli.preprocess.grid": "spcli.inputs.grid",
}
sys.modules.update({old: sys.modules[new] for old, new in _MOVED_MODULES.items()})
