"""Time three presets on a GPU beside the peers that are installed, and print JSON for each.

    python benchmarks/on_gpu.py [--device cuda] [--rounds N]

Each call starts and ends with arrays on the host, and builds every map. The input is a simulated
64-beam sweep. A peer's values are compared with ours, so that both are known to do the same work.
"""

import argparse
import importlib
import json
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import alternate
from spconv_network import SpconvNetwork
from torch_network import TorchNetwork

import spcli

COMPARED = {"second": "conv_out", "centerpoint": "conv_out", "minkunet": "classifier"}
TYPES = {"fp32": torch.float32, "fp16": torch.float16}
PEERS: dict[str, Callable[..., Any]] = {
    "spconv": lambda *rest: SpconvNetwork(importlib.import_module("spconv.pytorch"), *rest),
    "spconv-triton": lambda *rest: SpconvNetwork(
        importlib.import_module("spconv_triton.pytorch"), *rest
    ),
    "torch gather-matmul-scatter": TorchNetwork,
}


def measure(preset: str, precision: str, cloud: spcli.PointCloud, device: str, rounds: int) -> Any:
    last = COMPARED[preset]
    model = spcli.Model.load(
        preset, device=device, precision=precision, overrides=[f"outputs={last}"]
    )
    tensor = model.voxelize(cloud).tensor
    ours = model.run(tensor)[last]
    calls: dict[str, Callable[[], object]] = {"spcli": partial(model.run, tensor)}
    notes: dict[str, Any] = {}
    for name, make in PEERS.items():
        try:
            peer = make(model, tensor, last, device, TYPES[precision])
            theirs = spcli.SparseTensor(*peer())
            np.testing.assert_array_equal(theirs.coords, ours.coords)
        except Exception as error:  # A peer that is absent or broken must not end the report.
            notes[name] = {"error": f"{type(error).__name__}: {str(error)[:300]}"}
            continue
        apart = np.abs(theirs.features - ours.features).max() / np.abs(ours.features).max()
        calls[name], notes[name] = peer, {"differs_by": float(apart)}
    alternate(list(calls.values()), 2, pause=0)  # Peers tune themselves on their first calls.
    seconds = dict(zip(calls, alternate(list(calls.values()), rounds, pause=0), strict=True))
    for name, taken in seconds.items():
        notes.setdefault(name, {}).update(ms=1e3 * taken, over_spcli=taken / seconds["spcli"])
    notes["spcli"]["voxelize_ms"] = 1e3 * alternate([partial(model.voxelize, cloud)], rounds, 0)[0]
    return {"preset": preset, "precision": precision, "voxels": len(tensor), "sides": notes}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time spcli beside its peers on a GPU.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = False
    simulator = runpy.run_path(str(Path(__file__).parent.parent / "samples/simulate.py"))
    cloud = spcli.PointCloud(simulator["sweep"](0, 64, 2048))
    # torch's fp16 on a CPU is too slow to wait for.
    for precision in ["fp16", "fp32"] if arguments.device.startswith("cuda") else ["fp32"]:
        for preset in COMPARED:
            result = measure(preset, precision, cloud, arguments.device, arguments.rounds)
            print(json.dumps(result, indent=1), flush=True)


if __name__ == "__main__":
    main()
