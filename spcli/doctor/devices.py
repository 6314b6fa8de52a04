"""Testing each device: one kernel against NumPy, and every layer type against another device."""

import hashlib
import itertools
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Final, Literal, TypedDict

import numpy as np

from spcli import __version__, _core
from spcli.backends import cpu, cuda
from spcli.backends.compiled import UnavailableDeviceError
from spcli.backends.devices import full_name, gpu_devices, open_device
from spcli.backends.protocol import Device
from spcli.config.config import config_from_text
from spcli.data.cloud import PointCloud
from spcli.data.geometry import TensorSpec
from spcli.data.precision import DEVICE_PRECISIONS, Precision
from spcli.diff.replay import with_values
from spcli.diff.sides import RunnableSide
from spcli.diff.walk import NetworkWalk, against_backend
from spcli.doctor.cases import GRIDS, NETWORKS
from spcli.engine.binding import build_graph
from spcli.engine.executor import Program
from spcli.engine.weights import seeded_weights
from spcli.errors import SpcliError, collecting_warnings, sizes
from spcli.inputs.voxelize import voxelize
from spcli.io.tensors.random_tensor import random_tensor
from spcli.machine import processor_name
from spcli.progress import progress
from spcli.quantize.calibration import Calibration, reasons_for_fp32

REFERENCE = "cpu:portable"
_PACKAGES = ("numpy", "torch", "laspy", "lazrs", "safetensors", "open3d", "spconv")
_SHAPE, _CHANNELS, _OUT = (17, 14, 11), 5, 83
_CONFIG = f"layers: [{{name: conv, op: subm_conv, out: {_OUT}, kernel: 3}}]"
# With the same rounded operands, only the order of a float32 sum is left to differ.
_MOST_LOW_PRECISION_ERROR = 2e-5


class CaseReport(TypedDict):
    case: str
    precision: Precision
    verdict: Literal["identical", "rounding", "wrong"]
    layer: str | None  # The first that is wrong.


class DeviceReport(TypedDict, total=False):
    name: str
    status: Literal["ok", "wrong", "unavailable"]
    detail: str
    hint: str  # How to get a device that is unavailable.
    bits: str  # A hash of the test convolution's result.
    cases: list[CaseReport]


class DoctorReport(TypedDict):
    version: str
    python: str
    compiler: str
    cuda_toolkit: str | None
    processor: str
    default_device: str
    threads: int
    packages: dict[str, str | None]
    devices: list[DeviceReport]
    ok: bool


def examine_machine(
    threads: int | None, full: bool, required: Sequence[str]
) -> tuple[DoctorReport, list[DeviceReport]]:
    """Test every device. Also returns those of the `required` devices that are unavailable."""
    default, needed = open_device("cpu", threads), [full_name(name) for name in required]
    names = [*(f"cpu:{name}" for name in cpu.INSTRUCTION_SETS), *(gpu_devices() or ["cuda:0"])]
    devices = {name: _test_device(name, threads, full) for name in dict.fromkeys(names + needed)}
    for device in devices.values():
        if device["status"] == "ok" and device["bits"] != devices[REFERENCE].get("bits"):
            device["status"], device["detail"] = "wrong", f"other bits than {REFERENCE}"
    absent = [devices[name] for name in needed if devices[name]["status"] == "unavailable"]
    report = DoctorReport(
        version=__version__,
        python=sys.version.split()[0],
        compiler=_core.compiler,
        cuda_toolkit=cuda.toolkit(),
        processor=processor_name(),
        default_device=default.name,
        threads=default.threads,
        packages={name: _version(name) for name in _PACKAGES},
        devices=list(devices.values()),
        ok=not absent and all(device["status"] != "wrong" for device in devices.values()),
    )
    return report, absent


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _test_device(name: str, threads: int | None, full: bool) -> DeviceReport:
    try:
        device = open_device(name, threads)
    except UnavailableDeviceError as error:
        return {"name": name, "status": "unavailable", "detail": error.cause, "hint": error.hint}
    model = f"{device.model}: " if hasattr(device, "model") else ""
    try:
        is_correct, max_error, bits = _test_convolution(device)
        precisions = getattr(device, "precisions", DEVICE_PRECISIONS)
        cases = run_table(device, open_device(REFERENCE, 1), precisions) if full else []
    except SpcliError as error:
        return {"name": name, "status": "wrong", "detail": model + error.message}
    wrong = sum(case["verdict"] == "wrong" for case in cases)
    error_size = f"within {max_error:.1e} of" if is_correct else f"{max_error:.1e} away from"
    detail = f"a convolution is {error_size} float64"
    return {
        "name": name,
        "status": "ok" if is_correct and not wrong else "wrong",
        "detail": model + (f"{wrong} of {len(cases)} cases are wrong" if wrong else detail),
        "bits": bits,
        "cases": cases,
    }


def _test_convolution(device: Device) -> tuple[bool, float, str]:
    """Whether the result is within its bound of NumPy's float64, its worst error and its hash."""
    tensor = random_tensor(f"random:shape={sizes(_SHAPE)},channels={_CHANNELS},density=0.5")
    graph = build_graph(config_from_text(_CONFIG, "the self-test"), TensorSpec.of(tensor))
    weights = seeded_weights(graph, 0)
    result = Program(graph, weights, device).run(tensor, ["conv"]).tensors["conv"]
    found = result.features
    if not np.array_equal(result.coords, tensor.coords) or found.shape != (len(tensor), _OUT):
        raise SpcliError("a convolution gives the wrong sites")

    padded = np.zeros((*(size + 2 for size in _SHAPE), _CHANNELS))
    sites = tensor.coords[:, 1:]
    padded[tuple((sites + 1).T)] = tensor.features
    expected, magnitude = np.zeros((2, *found.shape))
    for x, y, z in itertools.product(range(3), repeat=3):
        window = padded[tuple((sites + np.array([x, y, z])).T)]
        weight = weights["conv.weight"][:, :, x, y, z].T
        expected += window @ weight
        magnitude += np.abs(window) @ np.abs(weight)
    error = np.abs(found - expected)
    correct = bool((error <= 27 * _CHANNELS * 2.0**-24 * magnitude).all())
    return correct, float(error.max()), hashlib.sha256(found.tobytes()).hexdigest()[:12]


def run_table(
    device: Device, reference: Device, precisions: Sequence[Precision]
) -> list[CaseReport]:
    outcomes = [_voxelize(case, device, reference) for case in GRIDS]
    runs = [(name, precision, False) for name in NETWORKS for precision in precisions]
    runs += [(name, Precision.FP32, True) for name in NETWORKS]
    with collecting_warnings(), progress(device.name, len(runs)) as advance:
        for name, precision, grad in runs:
            outcomes.append(_run(name, device, reference, precision, grad))
            advance()
    return outcomes


def _run(
    name: str, device: Device, reference: Device, precision: Precision, grad: bool
) -> CaseReport:
    network = NETWORKS[name]
    if isinstance(device, cuda.CudaBackend):
        device.narrow_tiles(network.narrows_tiles)
    tensor = network.input()
    graph = build_graph(network.config(name), TensorSpec.of(tensor))
    weights = seeded_weights(graph, 0)
    if precision is Precision.INT8:  # Plain values calibrate it, so that extreme ones are clipped.
        calibration = Calibration(graph, reasons_for_fp32(graph, ()))
        plain = with_values(tensor, np.nan_to_num(tensor.features).clip(-1, 1))
        calibration.observe(Program(graph, weights, reference), plain)
        weights |= calibration.ranges(weights)
    tested, trusted = (Program(graph, weights, each, precision) for each in (device, reference))
    walk = NetworkWalk(tested)
    findings = against_backend(walk, tensor, RunnableSide.of(trusted), graph.nodes, grad)
    case = f"{name}, gradients" if grad else name
    report = CaseReport(case=case, precision=precision, verdict="identical", layer=None)
    for finding in (each for each in findings if each.verdict != "identical"):
        must_be_exact = tested.precisions.get(finding.name, Precision.FP32).is_reproducible
        is_far = finding.differs or (finding.relative_l2 or 0) > _MOST_LOW_PRECISION_ERROR
        if must_be_exact or is_far:
            return report | {"verdict": "wrong", "layer": finding.name}
        report["verdict"] = "rounding"
    return report


def _voxelize(case: str, device: Device, reference: Device) -> CaseReport:
    grid = config_from_text(f"voxelize: {GRIDS[case]}", case).grid
    assert grid is not None
    x, y, z, value = np.random.default_rng(0).uniform(-2, 2, (4, 3001)).round(2)
    x[7], value[11] = np.inf, np.nan
    cloud = PointCloud({"x": x.astype(np.float32), "y": y, "z": z, "value": value})
    cloud.details.selected = y < 1.8

    def result(side: Device) -> tuple[object, ...]:
        voxels = voxelize(cloud, grid, side)
        arrays = voxels.tensor.coords, voxels.tensor.features, voxels.point_voxel
        return *(array.tobytes() for array in arrays), voxels.counts, voxels.origin

    verdict: Final = "identical" if result(device) == result(reference) else "wrong"
    return CaseReport(case=case, precision=Precision.FP32, verdict=verdict, layer=None)
