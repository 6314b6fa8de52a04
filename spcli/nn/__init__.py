"""Torch modules with autograd, on spcli's own core. The names in `__all__` are public."""

from spcli.nn.layers import (
    Add,
    AvgPool,
    BatchNorm,
    Bev,
    Concat,
    Conv,
    ConvTranspose,
    GlobalPool,
    InverseConv,
    LeakyReLU,
    Linear,
    MaxPool,
    Rearrange,
    ReLU,
    Rescale,
    Sigmoid,
    Softmax,
    SubmConv,
)
from spcli.nn.network import Network
from spcli.nn.tensor import SparseTensor

__all__ = [
    "Add",
    "AvgPool",
    "BatchNorm",
    "Bev",
    "Concat",
    "Conv",
    "ConvTranspose",
    "GlobalPool",
    "InverseConv",
    "LeakyReLU",
    "Linear",
    "MaxPool",
    "Network",
    "ReLU",
    "Rearrange",
    "Rescale",
    "Sigmoid",
    "Softmax",
    "SparseTensor",
    "SubmConv",
]
