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
from spcli.diff.against_backend import against_backend
from spcli.diff.replay import with_values
from spcli.diff.sides import RunnableSide
from spcli.diff.walk import NetworkWalk
from spcli.doctor.cases import GRIDS, Network, all_networks
from spcli.engine.binding import build_graph
from spcli.engine.executor import Program
from spcli.engine.weights import seeded_weights
from spcli.errors import SpcliWarning
from spcli.inputs.voxelize import voxelize
from spcli.quantize.calibration import Calibration, reasons_for_fp32

# With the same rounded operands, only the order of a float32 sum is left to differ.
_MOST_LOW_PRECISION_ERROR = 2e-5


@dataclass(frozen=True)
class Outcome:
    case: str
    precision: Precision
    verdict: str  # identical, rounding or wrong.
    layer: str | None = None  # The first that is wrong.


def run_table(device: Device, reference: Device, precisions: Sequence[Precision]) -> list[Outcome]:
    devices, networks = (device, reference), all_networks().items()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SpcliWarning)
        outcomes = [_voxelize(case, device, reference) for case in GRIDS]
        outcomes += [_run(*case, devices, each) for case in networks for each in precisions]
        outcomes += [_run(*case, devices, Precision.FP32, grad=True) for case in networks]
    return outcomes


def _run(
    name: str,
    network: Network,
    devices: tuple[Device, Device],
    precision: Precision,
    grad: bool = False,
) -> Outcome:
    tensor = network.input()
    graph = build_graph(network.config(name), TensorSpec.of(tensor))
    weights = seeded_weights(graph, 0)
    if precision is Precision.INT8:  # Plain values calibrate it, so that extreme ones are clipped.
        calibration = Calibration(graph, reasons_for_fp32(graph, ()))
        plain = with_values(tensor, np.nan_to_num(tensor.features).clip(-1, 1))
        calibration.observe(Program(graph, weights, devices[1]), plain)
        weights |= calibration.ranges(weights)
    tested, trusted = (Program(graph, weights, device, precision) for device in devices)
    walk = NetworkWalk(tested, 1)
    findings = against_backend(walk, tensor, RunnableSide.of(trusted), graph.nodes, grad)
    case = f"{name}, gradients" if grad else name
    for finding in findings:
        is_low = not tested.precisions.get(finding.name, Precision.FP32).is_reproducible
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
