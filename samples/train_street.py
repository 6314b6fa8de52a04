"""Train the preset `street` from nothing, on simulated sweeps alone.

python samples/train_street.py configs/street.safetensors
"""

import argparse
import multiprocessing
import time
from pathlib import Path

import numpy as np
import torch
from simulator import CLASSES, Sensor, random_scene, sweep
from simulator.solids import Array, Random

import spcli
from spcli import nn

BATCH = 2

Scan = tuple[Array, Array]  # Positions [3, N], and labels.


def simulate(seed: tuple[int, int]) -> Scan:
    rng = np.random.default_rng(seed)
    while len((fields := sweep(random_scene(rng), Sensor.random(rng), rng))["x"]) < 3000:
        pass
    return np.stack([fields[axis] for axis in "xyz"]), fields["label"]


def moved(xyz: Array, rng: Random) -> Array:
    """Turned, mirrored, tilted, scaled, and shifted against the voxels."""
    # A street mostly runs along one of the sensor's axes.
    yaw = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.08 if rng.random() < 0.4 else 1)
    turn = np.array([[np.cos(yaw), -np.sin(yaw), 0], [np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
    pitch, roll = rng.normal(0, 0.05 if rng.random() < 0.2 else 0.012, 2)
    tilt = np.array([[1, 0, -pitch], [0, 1, -roll], [pitch, roll, 1]])
    matrix = tilt @ turn * [1, rng.choice([-1, 1]), 1] * rng.uniform(0.9, 1.1)
    result: Array = np.einsum("ij,jn->in", matrix, xyz) + rng.uniform(0, 4, (3, 1))
    return result


def example(network: nn.Network, scan: Scan, rng: Random) -> tuple[spcli.SparseTensor, Array]:
    """A voxel's target is its points' classes. Dense voxels count for more, but not in full."""
    voxels = network.voxelize(spcli.PointCloud(dict(zip("xyz", moved(scan[0], rng), strict=True))))
    cells = len(voxels.tensor) * len(CLASSES)
    counts = np.bincount(voxels.point_voxel * len(CLASSES) + scan[1], minlength=cells)
    counts = counts.reshape(-1, len(CLASSES)).astype(np.float32)
    return voxels.tensor, counts / np.sqrt(counts.sum(axis=1, keepdims=True))


def train(scans: list[Scan], steps: int, seed: int, output: Path) -> None:
    rng, started = np.random.default_rng(seed), time.monotonic()
    network = nn.Network("street", seed=seed, overrides=["weights=null"])
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 6e-3, total_steps=steps, pct_start=0.08
    )
    losses = []
    for step in range(1, steps + 1):
        chosen = (example(network, scans[i], rng) for i in rng.integers(len(scans), size=BATCH))
        tensors, targets = zip(*chosen, strict=True)
        scores = network(nn.SparseTensor.batch(tensors))["scores"].features
        target = torch.from_numpy(np.concatenate(targets))
        loss = -(target.T * scores.T.contiguous().log_softmax(dim=0)).sum() / target.sum()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 250 == 0 or step == steps:
            minutes = (time.monotonic() - started) / 60
            print(f"step {step}: loss {np.mean(losses[-250:]):.4f}, {minutes:.1f} min", flush=True)
    network.save_weights(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scans", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=5000)
    arguments = parser.parse_args()
    with multiprocessing.Pool(torch.get_num_threads()) as pool:
        scans = pool.map(simulate, [(arguments.seed, 1 + i) for i in range(arguments.scans)], 4)
    train(scans, arguments.steps, arguments.seed, arguments.output)


if __name__ == "__main__":
    main()
