"""The small networks and voxel grids that `doctor --full` runs on every device."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from spcli.config.config import Config, config_from_text
from spcli.data.tensor import SparseTensor
from spcli.io.tensors.random_tensor import random_tensor


@dataclass(frozen=True)
class Network:
    layers: str
    random_input: str = "shape=9x8x7,batch=2,density=0.15,channels=5"
    change: Callable[[SparseTensor], SparseTensor] = lambda tensor: tensor
    narrows_tiles: bool = True  # A GPU gives so few sites its wide kernels only if told to.

    def config(self, name: str) -> Config:
        return config_from_text(f"layers: [{self.layers}]", name)

    def input(self) -> SparseTensor:
        return self.change(random_tensor(f"random:{self.random_input}"))


def _negative_coordinates(tensor: SparseTensor) -> SparseTensor:
    return SparseTensor(tensor.coords - [0, 5, 2**20, 3], tensor.features)


def _extreme_values(tensor: SparseTensor) -> SparseTensor:
    values = tensor.features * np.where(tensor.coords[:, :1], 1e-40, 1)
    values[[3, 30, 60], [0, 2, 4]] = np.nan, np.inf, -np.inf
    return SparseTensor(tensor.coords, values, tensor.shape)


def _wide_values(tensor: SparseTensor) -> SparseTensor:
    """From 1e-3 to 1e2, which reaches both tails of every activation."""
    return SparseTensor(tensor.coords, tensor.features * np.logspace(-3, 2, len(tensor))[:, None])


_BLOCK = """
    {name: a, op: subm_conv, out: 20, kernel: [3, 1, 3], bias: true}, {op: batch_norm}, {op: relu},
    {op: subm_conv, out: 20, kernel: [1, 3, 2], bias: true}, {name: b, op: batch_norm},
    {op: add, from: [b, a]}, {op: leaky_relu}, {op: linear, out: 7}, {op: sigmoid},
    {op: linear, out: 3}, {op: softmax}"""
_ROW_LAYERS = """
    {op: gelu, from: input}, {op: silu, from: input}, {op: clamp, from: input, min: -1, max: 0.5},
    {op: layer_norm, from: input}, {op: multiply, from: [input, input]},
    {op: linear, from: input, out: 35}, {op: gelu}, {op: layer_norm}, {op: linear, out: 18},
    {op: silu}, {op: linear, out: 69}, {op: clamp, max: 0.5},
    {op: slice_channels, start: 3, stop: 66}, {op: sum_channels, group: 3}"""
_WIDTHS = "".join(
    f"{{op: subm_conv, out: {out}, kernel: [1, 1, 3]}}, {{op: relu}},"
    for out in (1, 16, 17, 32, 33, 64, 96, 131, 3)
)
_WIDE = "".join(f"{{op: linear, out: {out}}}, {{op: relu}}," for out in (40, 61, 256))
_DOWN = "{name: down, op: conv, out: 8, kernel: 3, stride: 2, padding: 1}"
_UP = "{op: inverse_conv, undo: down, out: 4}"

NETWORKS = {  # Between them they have every layer type, as a test checks.
    "fused epilogues": Network(_BLOCK),
    "1 to 131 channels": Network(_WIDTHS, "shape=4x4x9,density=0.9,channels=3"),
    "wide tiles": Network(_WIDE, "shape=4x4x9,density=0.95,channels=40", narrows_tiles=False),
    "wide layers on few sites": Network(_WIDE, "shape=3x3x3,density=0.9,channels=8"),
    "strided and inverse": Network(f"{_DOWN}, {_UP}"),
    "negative coordinates": Network(
        f"{_DOWN}, {{op: conv_transpose, out: 2, kernel: 2, stride: 2}}",
        change=_negative_coordinates,
    ),
    "5x5x5 and even kernels": Network(
        "{op: subm_conv, out: 3, kernel: [2, 1, 4]}, {op: subm_conv, out: 5, kernel: 5}",
        "shape=6x5x7,density=0.2,channels=2",
    ),
    "dilation, floor sites, 2-D": Network(
        """{op: subm_conv, out: 6, kernel: 3, dilation: [2, 3]},
        {name: down, op: conv, out: 5, kernel: [4, 3], stride: [2, 3], dilation: [3, 2]},
        {op: conv, out: 4, kernel: 3, stride: 2, padding: 1, sites: floor, from: input},
        {op: conv_transpose, out: 3, kernel: [3, 2], stride: [2, 3], dilation: 2, padding: 1},
        {op: inverse_conv, undo: down, from: down, out: 2}""",
        "shape=19x13,batch=3,density=0.3,channels=4",
    ),
    "groups and depthwise": Network(
        """{op: subm_conv, out: 10, kernel: [3, 1, 2], groups: 5, bias: true}, {op: batch_norm},
        {op: relu}, {op: conv, out: 10, kernel: 2, stride: 2, groups: 10},
        {op: subm_conv, out: 6, kernel: [1, 3, 1], groups: 2}"""
    ),
    "four axes, listed offsets": Network(
        """{op: subm_conv, out: 4, kernel: [[0, 0, 0, 1], [0, 0, 0, 0], [-1, 0, 2, 0]]},
        {name: down, op: conv, out: 3, kernel: [2, 1, 3, 2], stride: [2, 1, 2, 1]},
        {op: inverse_conv, undo: down, out: 2},
        {op: conv, out: 3, kernel: [[1, 0, 0, 0], [0, -1, 0, 1]], stride: [1, 2, 1, 1]}""",
        "shape=5x4x6x3,batch=2,density=0.15,channels=3",
    ),
    "add on a union, concat": Network(
        f"""{_DOWN}, {{name: skip, op: conv, from: input, out: 8, kernel: 1, stride: 2}},
        {{name: sum, op: add, from: [down, skip]}}, {{op: concat, from: [sum, down]}},
        {{name: moved, op: conv, from: input, out: 5, kernel: 1, padding: [1, 0, 0]}},
        {{op: add, from: [moved, input]}}, {{op: batch_norm}}, {{op: relu}}"""
    ),
    "pools": Network(
        """{op: max_pool, kernel: 3, stride: 2}, {op: avg_pool, kernel: 2, padding: 1},
        {op: global_pool, from: input}, {op: global_pool, from: input, reduce: max}"""
    ),
    "bird's-eye views": Network(
        """{op: bev}, {op: bev, from: input, reduce: mean}, {op: rescale, factor: [2, 3]},
        {op: rearrange, from: input, order: [0, 3, 1, 2], shape: [-1, 9, 8]}"""
    ),
    "heights above the floor": Network("{op: height_above_floor, widths: [1, 5], fill: 3}"),
    "layers on rows": Network(
        _ROW_LAYERS, "shape=5x4x3,density=0.7,channels=5", change=_wide_values
    ),
    "gates that broadcast": Network(
        """{name: one, op: linear, out: 1}, {op: multiply, from: [one, input]},
        {name: pooled, op: global_pool}, {op: multiply, from: [input, pooled]},
        {op: multiply, from: [pooled, one]}"""
    ),
    "dense grids": Network(
        """{op: densify}, {op: conv, out: 3, kernel: 3, stride: 2, padding: 1, bias: true},
        {op: conv_transpose, out: 2, kernel: 2, stride: 2}""",
        "shape=11x7,batch=2,density=0.1,channels=3",
    ),
    "NaN, infinity, denormals": Network(f"{_BLOCK}, {_ROW_LAYERS}", change=_extreme_values),
    "long samples": Network(
        "{op: global_pool}, {op: global_pool, from: input, reduce: max}",
        "shape=12x10x9,batch=2,density=0.5,channels=2",
    ),
    "several tiles": Network(
        "{op: subm_conv, out: 8, kernel: [3, 3, 1]}", "shape=30x20x3,density=0.33,channels=8"
    ),
    "one site": Network(f"{_DOWN}, {_UP}", "shape=3x3x3,density=0.04,channels=1"),
    "empty": Network(
        f"{_DOWN}, {_UP}, {{op: max_pool, kernel: 2}}, {{op: bev}}, {_ROW_LAYERS}", "density=0"
    ),
}
GRIDS = {
    "voxels, unbounded": "{size: [0.3, 0.2, 0.7], features: [x, y, z, value], reduce: first}",
    "voxels, capped": "{size: 0.25, range: [-1, -2, -1, 2, 1, 1], max_points: 2, max_voxels: 300}",
    "voxels, float32": "{size: 0.1, arithmetic: float32, rounding: nearest, origin: min}",
    "voxels, 2-D": "{size: [0.5, 0.4], features: [value], reduce: max}",
    "voxels, 4-D": "{size: [1, 0.8, 0.9, 0.7], fourth_axis: value, features: [x], origin: min}",
    "voxels, none in range": "{size: 1, range: [50, 50, 50, 60, 60, 60], reduce: sum}",
}
