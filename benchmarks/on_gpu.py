"""Time three presets on a GPU, alone or beside a peer, and print a line of JSON for each.

    python benchmarks/on_gpu.py SCANS [--only spcli|spconv|spconv-triton|torch|scripts]

On both sides a call starts and ends with float32 arrays on the host, builds every map, and computes
the layers up to the same one. A peer has its norms fused and its transfers pinned, and its values
are first compared with ours. int8 is timed only alone:
it is calibrated on the same scan, and must have the CPU's bits.

`scripts` times one spconv script and one training step, on spcli and on spconv itself.
"""

import argparse
import importlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from layer_times import layer_times
from measure import alternate
from network_cases import spconv_script
from scans import COMPARED, read_scan
from sides import Call, Library, Setup

import spcli
from spcli.backends.devices import open_device
from spcli.data.precision import Precision
from spcli.io.weights.files import WeightsFile
from spcli.model import CompiledModel, Network
from spcli.quantize.calibration import Calibration, reasons_for_fp32

PEERS = {"spconv": "spconv.pytorch", "spconv-triton": "spconv_triton.pytorch", "torch": None}
# A peer stores every tensor in fp16, where we keep float32 sums and residuals.
AGREEMENT = {Precision.FP32: 1e-4, Precision.FP16: 5e-2}


def calibrated(model: CompiledModel, cloud: spcli.PointCloud) -> Network:
    tensor, program = model.prepare(model.voxelize(cloud).tensor)
    calibration = Calibration(program.graph, reasons_for_fp32(program.graph, ()))
    calibration.observe(program, tensor)
    weights = dict(program.weights)
    stored = WeightsFile.of("calibrated", weights | calibration.ranges(weights), is_ours=True)
    return replace(model.network, stored=stored)


def has_the_cpus_bits(model: CompiledModel, tensor: spcli.SparseTensor) -> bool:
    on_cpu = CompiledModel(model.network, open_device("cpu"), model.precision)
    (found,), (expected,) = (side.run(tensor).tensors.values() for side in (model, on_cpu))
    return found.features.tobytes() == expected.features.tobytes()


def alone(model: CompiledModel, cloud: spcli.PointCloud, rounds: int) -> dict[str, Any]:
    tensor = model.voxelize(cloud).tensor
    calls: list[Callable[[], object]] = [partial(model.run, tensor), partial(model.voxelize, cloud)]
    whole, voxelizing = alternate(calls, rounds, pause=0)
    times = {"voxels": len(tensor), "ms": 1e3 * whole, "voxelize_ms": 1e3 * voxelizing}
    if model.precision is Precision.INT8:
        times["agrees"] = has_the_cpus_bits(model, tensor)
    return times | layer_times(model, tensor, rounds)


def compared(
    peer: str, values: tuple[Any, Any], seconds: Sequence[float], tolerance: float
) -> dict[str, Any]:
    (ours, theirs), (mine, other) = values, seconds
    apart = float(np.abs(theirs - ours).max() / np.abs(ours).max())
    times = {"ms": 1e3 * mine, "peer": peer, "peer_ms": 1e3 * other, "ratio": other / mine}
    return times | {"differs_by": apart, "agrees": apart <= tolerance}


def beside(name: str, model: CompiledModel, cloud: spcli.PointCloud, rounds: int) -> dict[str, Any]:
    import torch
    from spconv_network import SpconvNetwork
    from torch_network import TorchNetwork

    torch.backends.cuda.matmul.allow_tf32 = False
    tensor, (last,) = model.voxelize(cloud).tensor, model.config.outputs
    device = model.device.name if model.device.name.startswith("cuda") else "cpu"
    dtype = torch.float16 if model.precision is Precision.FP16 else torch.float32
    case = model, tensor, last, device, dtype, True
    module = PEERS[name]
    peer = SpconvNetwork(importlib.import_module(module), *case) if module else TorchNetwork(*case)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On more, spconv's CPU build returns a few wrong rows.
    ours, theirs = model.run(tensor).tensors[last], spcli.SparseTensor(*peer())
    torch.set_num_threads(threads)
    np.testing.assert_array_equal(theirs.coords, ours.coords)
    seconds = alternate([partial(model.run, tensor), peer], rounds, pause=0)
    return compared(name, (ours.features, theirs.features), seconds, AGREEMENT[model.precision])


def presets(given: argparse.Namespace, precision: Precision) -> Iterator[dict[str, Any]]:
    device = open_device(given.device)
    for preset, last in COMPARED.items():
        network = Network.load(preset, overrides=[f"outputs={last}"])
        cloud = read_scan(given.scans, preset)
        if precision is Precision.INT8:
            network = calibrated(CompiledModel(network, open_device("cpu")), cloud)
        measure = alone if given.only == "spcli" else partial(beside, given.only)
        model = CompiledModel(network, device, precision)
        yield {"preset": preset, **measure(model, cloud, given.rounds)}


def scripts(given: argparse.Namespace, precision: Precision) -> Iterator[dict[str, Any]]:
    """Each side has a process of its own, and a call ends with a download."""
    setup = Setup(given.scans, Path(), threads=2, seed=0, scale=1, baseline=None, tile=None)
    options = {"device": given.device, "half": precision is Precision.FP16}
    for preset, trains in (("centerpoint", False), ("minkunet", True)):
        script = partial(spconv_script, setup, preset, trains, **options)
        sides = Call(script, Library(stands_in=True)), Call(script)
        ours, theirs = (np.float32(side.start(setup.threads)) for side in sides)
        rounds = [[side.cost().seconds for side in sides] for _ in range(given.rounds)]
        mine, other = map(median, zip(*rounds, strict=True))
        for side in sides:
            side.stop()
        # Values that round to the other side of a ReLU change a gradient as much as fp16 does.
        tolerance = AGREEMENT[Precision.FP16 if trains else precision]
        result = compared("spconv", (ours, theirs), (mine, other), tolerance)
        yield {"preset": preset, "trains": trains, **result}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--only", default="spcli", choices=["spcli", *PEERS, "scripts", "once"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--results", type=Path, default=Path("/dev/stdout"), help="appended to")
    given, agreed = parser.parse_args(), True
    # torch's fp16 on a CPU is too slow to wait for.
    precisions = [Precision.FP16] if given.device.startswith("cuda") else []
    precisions += [Precision.FP32, Precision.INT8] if given.only == "spcli" else [Precision.FP32]
    if given.only == "once":  # For a profiler, which replays every launch: about a hundred.
        model = CompiledModel(Network.load("centerpoint"), open_device(given.device), precisions[0])
        model.run(model.voxelize(read_scan(given.scans, "centerpoint")).tensor)
        return 0
    for precision in precisions:
        for result in (scripts if given.only == "scripts" else presets)(given, precision):
            agreed &= result.get("agrees", True)
            with given.results.open("a") as file:
                print(json.dumps({"precision": precision, **result}), file=file)
    return int(not agreed)


if __name__ == "__main__":
    raise SystemExit(main())
