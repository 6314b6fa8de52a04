"""Every layer type, at awkward sizes, on one device against another."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spcli.backends.protocol import Device
from spcli.config.config import config_from_text
from spcli.data.cloud import PointCloud
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.tensor import SparseTensor
from spcli.diff.against_backend import against_backend
from spcli.diff.sides import RunnableSide
from spcli.diff.walk import NetworkWalk
from spcli.errors import SpcliWarning
from spcli.graph.binding import build_graph
from spcli.graph.engine import Program
from spcli.graph.weights import seeded_weights
from spcli.io.tensors.random_tensor import random_tensor
from spcli.preprocess.voxelize import voxelize

# With the same rounded operands, only the order of a float32 sum is left to differ.
_MOST_LOW_PRECISION_ERROR = 2e-5

_CLOUD = "shape=9x8x7,batch=2,density=0.15,channels=5"
_BLOCK = """
    {name: a, op: subm_conv, out: 20, kernel: [3, 1, 3], bias: true}, {op: batch_norm}, {op: relu},
    {op: subm_conv, out: 20, kernel: [1, 3, 2], bias: true}, {name: b, op: batch_norm},
    {op: add, from: [b, a]}, {op: leaky_relu}, {op: linear, out: 7}, {op: sigmoid},
    {op: linear, out: 3}, {op: softmax}"""
_WIDTHS = "".join(
    f"{{op: subm_conv, out: {out}, kernel: [1, 1, 3]}}, {{op: relu}},"
    for out in (1, 16, 17, 32, 33, 64, 96, 131, 3)
)
_DOWN = "{name: down, op: conv, out: 8, kernel: 3, stride: 2, padding: 1}"
_UP = "{op: inverse_conv, undo: down, out: 4}"

# Each has its input and its layers.
NETWORKS = {
    "fused epilogues": (_CLOUD, _BLOCK),
    "1 to 131 channels": ("shape=4x4x9,density=0.9,channels=3", _WIDTHS),
    "strided and inverse": (_CLOUD, f"{_DOWN}, {_UP}"),
    "negative coordinates": (
        _CLOUD,
        f"{_DOWN}, {{op: conv_transpose, out: 2, kernel: 2, stride: 2}}",
    ),
    "5x5x5 and even kernels": (
        "shape=6x5x7,density=0.2,channels=2",
        "{op: subm_conv, out: 3, kernel: [2, 1, 4]}, {op: subm_conv, out: 5, kernel: 5}",
    ),
    "dilation, floor sites, 2-D": (
        "shape=19x13,batch=3,density=0.3,channels=4",
        """{op: subm_conv, out: 6, kernel: 3, dilation: [2, 3]},
        {name: down, op: conv, out: 5, kernel: [4, 3], stride: [2, 3], dilation: [3, 2]},
        {op: conv, out: 4, kernel: 3, stride: 2, padding: 1, sites: floor, from: input},
        {op: conv_transpose, out: 3, kernel: [3, 2], stride: [2, 3], dilation: 2, padding: 1},
        {op: inverse_conv, undo: down, from: down, out: 2}""",
    ),
    "add on a union, concat": (
        _CLOUD,
        f"""{_DOWN}, {{name: skip, op: conv, from: input, out: 8, kernel: 1, stride: 2}},
        {{name: sum, op: add, from: [down, skip]}}, {{op: concat, from: [sum, down]}},
        {{name: moved, op: conv, from: input, out: 5, kernel: 1, padding: [1, 0, 0]}},
        {{op: add, from: [moved, input]}}, {{op: batch_norm}}, {{op: relu}}""",
    ),
    "pools": (
        _CLOUD,
        """{op: max_pool, kernel: 3, stride: 2}, {op: avg_pool, kernel: 2, padding: 1},
        {op: global_pool, from: input}, {op: global_pool, from: input, reduce: max}""",
    ),
    "bird's-eye views": (
        _CLOUD,
        """{op: bev}, {op: bev, from: input, reduce: mean}, {op: rescale, factor: [2, 3]},
        {op: rearrange, from: input, order: [0, 3, 1, 2], shape: [-1, 9, 8]}""",
    ),
    "NaN, infinity, denormals": (_CLOUD, _BLOCK),
    "several tiles": (
        "shape=30x20x3,density=0.33,channels=8",
        "{op: subm_conv, out: 8, kernel: [3, 3, 1]}",
    ),
    "one site": ("shape=3x3x3,density=0.04,channels=1", f"{_DOWN}, {_UP}"),
    "empty": ("density=0", f"{_DOWN}, {_UP}, {{op: max_pool, kernel: 2}}, {{op: bev}}"),
}
GRIDS = {
    "voxels, unbounded": "{size: [0.3, 0.2, 0.7], features: [x, y, z, value], reduce: first}",
    "voxels, capped": "{size: 0.25, range: [-1, -2, -1, 2, 1, 1], max_points: 2, max_voxels: 300}",
    "voxels, float32": "{size: 0.1, arithmetic: float32, rounding: nearest, origin: min}",
    "voxels, 2-D": "{size: [0.5, 0.4], features: [value], reduce: max}",
    "voxels, none in range": "{size: 1, range: [50, 50, 50, 60, 60, 60], reduce: sum}",
}


@dataclass(frozen=True)
class Outcome:
    case: str
    precision: Precision
    verdict: str  # identical, rounding or wrong.
    layer: str | None = None  # The first that is wrong.


def run_table(device: Device, reference: Device, precisions: Sequence[Precision]) -> list[Outcome]:
    with warnings.catch_warnings(action="ignore", category=SpcliWarning):
        outcomes = [_voxelize(case, device, reference) for case in GRIDS]
        outcomes += [_run(case, p, device, reference) for case in NETWORKS for p in precisions]
        outcomes += [_run(case, Precision.FP32, device, reference, grad=True) for case in NETWORKS]
    return outcomes


def _input(case: str) -> SparseTensor:
    tensor = random_tensor(f"random:{NETWORKS[case][0]}")
    if case == "negative coordinates":
        return SparseTensor(tensor.coords - [0, 5, 2**20, 3], tensor.features)
    if case == "NaN, infinity, denormals":
        values = tensor.features * np.where(tensor.coords[:, :1], 1e-40, 1)
        values[[3, 30, 60], [0, 2, 4]] = np.nan, np.inf, -np.inf
        return SparseTensor(tensor.coords, values, tensor.shape)
    return tensor


def _run(
    case: str, precision: Precision, device: Device, reference: Device, grad: bool = False
) -> Outcome:
    tensor, config = _input(case), config_from_text(f"layers: [{NETWORKS[case][1]}]", case)
    graph = build_graph(config, TensorSpec.of(tensor))
    weights = seeded_weights(graph, 0)
    tested, trusted = (Program(graph, weights, side, precision) for side in (device, reference))
    walk = NetworkWalk(tested, 1)
    findings = against_backend(walk, tensor, RunnableSide.of(trusted), graph.nodes, grad)
    case = f"{case}, gradients" if grad else case
    for finding in findings:
        is_low = tested.precisions.get(finding.name, Precision.FP32) != Precision.FP32
        close = not finding.differs and (finding.relative_l2 or 0) <= _MOST_LOW_PRECISION_ERROR
        if finding.verdict != "identical" and not (is_low and close):
            return Outcome(case, precision, "wrong", finding.name)
    exact = all(finding.verdict == "identical" for finding in findings)
    return Outcome(case, precision, "identical" if exact else "rounding")


def _voxelize(case: str, device: Device, reference: Device) -> Outcome:
    grid = config_from_text(f"voxelize: {GRIDS[case]}", case).grid
    assert grid is not None
    x, y, z, value = np.random.default_rng(0).uniform(-2, 2, (4, 3001)).round(2)
    x[7], value[11] = np.inf, np.nan
    cloud = PointCloud({"x": x.astype(np.float32), "y": y, "z": z, "value": value})
    cloud.details.selected = y < 1.8
    a, b = (
        (
            v.tensor.coords.tobytes(),
            v.tensor.features.tobytes(),
            v.point_voxel.tobytes(),
            v.counts,
            v.origin,
        )
        for v in (voxelize(cloud, grid, side) for side in (device, reference))
    )
    return Outcome(case, Precision.FP32, "identical" if a == b else "wrong")
