"""Fine-tune the preset `street` on LAS or LAZ files whose `classification` is right.

python samples/fine_tune.py tuned.safetensors labelled/*.laz
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

import spcli
from spcli import nn

# From your ASPRS codes to ground, building, vegetation, vehicle and other. The rest are ignored.
CLASS_OF_CODE = {2: 0, 11: 0, 6: 1, 3: 2, 4: 2, 5: 2, 64: 3, 1: 4}
CLASSES = 5
CROP_VOXELS = 60_000


def example(network: nn.Network, path: Path) -> tuple[spcli.SparseTensor, np.ndarray]:
    """The voxels, and how many points of each class they hold."""
    cloud = spcli.read_cloud(path)
    voxels, codes = network.voxelize(cloud), cloud["classification"]
    counts = np.zeros((len(voxels.tensor), CLASSES), np.float32)
    for code, index in CLASS_OF_CODE.items():
        rows = voxels.point_voxel[codes == code]
        counts[:, index] += np.bincount(rows[rows >= 0], minlength=len(counts))
    if not counts.any():
        raise spcli.SpcliError(f"{path}: no point has one of the codes {sorted(CLASS_OF_CODE)}")
    return voxels.tensor, counts


def crop(
    tensor: spcli.SparseTensor, counts: np.ndarray, rng: np.random.Generator
) -> tuple[nn.SparseTensor, torch.Tensor]:
    """The voxels nearest to a labelled one, moved so that strides fall elsewhere each time."""
    coords = tensor.coords - tensor.coords[rng.choice(np.flatnonzero(counts.any(axis=1)))]
    reach = np.abs(coords[:, 1:3]).max(axis=1)
    near = reach <= np.quantile(reach, min(1, CROP_VOXELS / len(reach)))
    features = torch.from_numpy(tensor.features[near])
    return nn.SparseTensor(coords[near], features), torch.from_numpy(counts[near])


def fine_tune(files: list[Path], output: Path, steps: int, rate: float) -> None:
    # In eval mode the norms keep their statistics, which a few files would spoil.
    network, rng = nn.Network("street").eval(), np.random.default_rng(0)
    examples = [example(network, path) for path in files]
    optimizer = torch.optim.AdamW(network.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(1, steps + 1):
        tensor, counts = crop(*examples[rng.integers(len(examples))], rng)
        scores = network(tensor)["scores"].features
        loss = -(counts * scores.log_softmax(dim=1)).sum() / counts.sum()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
        if step % 20 == 0 or step in (1, steps):
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    network.save_weights(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a .safetensors file")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rate", type=float, default=3e-4)
    given = parser.parse_args()
    if given.output.suffix != ".safetensors":
        parser.error("the first argument is the .safetensors file to write")
    try:
        fine_tune(given.files, given.output, given.steps, given.rate)
    except spcli.SpcliError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
