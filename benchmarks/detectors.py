"""Whole detectors beside spconv with torch's dense layers. Exits with 1 if a target is missed.

    python benchmarks/detectors.py SCANS [--weights FOLDER]

spcli goes from voxels to boxes, and the other side only to the head's maps. The memory is that of
a whole `spcli run`. FOLDER holds checkpoints such as second_detector.pth; else weights are seeded.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import spconv.pytorch
import torch
from detector_network import DetectorNetwork, as_rows
from measure import SPCLI, Targets, alternate, command_cost, print_markdown
from scans import SCANS, check_same, read_scan

from spcli.backends.devices import open_device
from spcli.detection.detector import detect
from spcli.machine import processor_name
from spcli.model import CompiledModel, Network

SCAN_OF = {
    "second_detector": "second",
    "centerpoint_detector": "centerpoint",
    "voxelnext_detector": "centerpoint",
}
LEAST_RATIO, MOST_MEGABYTES = 2, 600


def smaller_range(preset: str, half_width: float | None) -> list[str]:
    if half_width is None:
        return []
    grid = Network.load(preset).config.grid_for(preset)
    *_, bottom, _, _, top = grid.settings.range or ()
    cells = round(2 * half_width / grid.size[0])
    bounds = [-half_width, -half_width, bottom, half_width, half_width, top]
    return [f"voxelize.range={bounds}", f"voxelize.shape={cells},{cells},41"]


def measure(preset: str, given: argparse.Namespace, targets: Targets) -> list[str]:
    weights = given.weights and given.weights / f"{preset}.pth"
    changes = smaller_range(preset, given.half_width)
    network = Network.load(preset, weights, overrides=changes)
    model = CompiledModel(network, open_device("cpu", given.threads))
    tensor = model.voxelize(read_scan(given.scans, SCAN_OF[preset])).tensor
    peer = DetectorNetwork(spconv.pytorch, model, tensor)
    torch.set_num_threads(1)  # On more, spconv returns a few wrong rows.
    maps = model.run(tensor).tensors
    for name, result in peer().items():
        check_same(maps[name], *as_rows(result))
    torch.set_num_threads(given.threads)
    calls: list[Callable[[], object]] = [
        peer,
        lambda: detect(model, tensor),
        lambda: model.run(tensor),
    ]
    theirs, ours, every_map = alternate(calls, given.rounds)

    scan, layout = SCANS[SCAN_OF[preset]]
    flags = [f"--{key}={value}" for key, value in layout.items()]
    flags += [f"--set={change}" for change in changes] + ([f"-w{weights}"] if weights else [])
    with tempfile.TemporaryDirectory() as folder:
        flags += [f"--threads={given.threads}", f"-o{folder}/boxes.json"]
        cost = command_cost([SPCLI, "run", preset, given.scans / scan, "--seed=0", *flags])
    targets.require(theirs >= LEAST_RATIO * ours, f"{preset} {LEAST_RATIO}x as fast")
    targets.require(cost.megabytes <= MOST_MEGABYTES, f"{preset} within {MOST_MEGABYTES} MB")
    times = (f"{seconds * 1e3:,.0f} ms" for seconds in (ours, every_map, theirs))
    return [f"`{preset}`", *times, f"{theirs / ours:.1f}x", f"{cost.megabytes:.0f} MB"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--half-width", type=float, help="A smaller range, such as 9.6 metres.")
    given, targets = parser.parse_args(), Targets()
    rows = [measure(preset, given, targets) for preset in SCAN_OF]
    peers = f"spconv {version('spconv')}, torch {version('torch')}"
    print(f"{processor_name()}, {given.threads} threads; {peers}; medians of {given.rounds}.\n")
    headers = ["Detector", "spcli, to boxes", "spcli, to whole maps", "spconv and torch, to maps"]
    print_markdown([*headers, "Ratio", "Memory"], rows)
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
