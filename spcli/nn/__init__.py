"""Torch modules with autograd, on spcli's own core. The names in `__all__` are public."""

from spcli.nn import functional
from spcli.nn.layers import (
    GELU,
    Add,
    Bev,
    Clamp,
    Concat,
    Densify,
    GlobalPool,
    LeakyReLU,
    Multiply,
    Rearrange,
    ReLU,
    Rescale,
    Sigmoid,
    SiLU,
    SliceChannels,
    Softmax,
    SumChannels,
)
from spcli.nn.network import Network
from spcli.nn.norms import BatchNorm, LayerNorm, SyncBatchNorm
from spcli.nn.tensor import SparseTensor
from spcli.nn.windows import AvgPool, Conv, ConvTranspose, InverseConv, Linear, MaxPool, SubmConv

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
