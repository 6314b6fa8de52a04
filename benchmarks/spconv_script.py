"""What a spconv user would write for `spcli run second SCANS -o OUT`. It does not import spcli."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import spconv.pytorch as spconv
import torch
from spconv.pytorch.utils import PointToVoxel


def unit(convolution: Any) -> list[Any]:
    return [convolution, torch.nn.BatchNorm1d(convolution.out_channels, eps=1e-3), torch.nn.ReLU()]


def backbone() -> Any:
    layers = unit(spconv.SubMConv3d(4, 16, 3, bias=False, indice_key="1"))
    layers += unit(spconv.SubMConv3d(16, 16, 3, bias=False, indice_key="1"))
    for key, before, after, padding in (
        ("2", 16, 32, 1),
        ("3", 32, 64, 1),
        ("4", 64, 64, (0, 1, 1)),
    ):
        layers += unit(spconv.SparseConv3d(before, after, 3, 2, padding, bias=False))
        for _ in range(2):
            layers += unit(spconv.SubMConv3d(after, after, 3, bias=False, indice_key=key))
    layers += unit(spconv.SparseConv3d(64, 128, (3, 1, 1), (2, 1, 1), bias=False))
    return spconv.SparseSequential(*layers).eval()


def main(scans: str, output: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    voxelize = PointToVoxel([0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1], 4, 40000, 5)
    network, jobs = backbone(), [(Path(scans), Path(output))]
    if Path(scans).is_dir():
        Path(output).mkdir(exist_ok=True)
        jobs = [(scan, Path(output, scan.stem)) for scan in sorted(Path(scans).glob("*.bin"))]
    for scan, target in jobs:
        voxels, zyx, counts = voxelize(torch.from_numpy(np.fromfile(scan, "f4").reshape(-1, 4)))
        coords, means = torch.nn.functional.pad(zyx, (1, 0)), voxels.sum(1) / counts[:, None]
        with torch.no_grad():
            result = network(spconv.SparseConvTensor(means, coords, [41, 1600, 1408], 1))
        np.savez(target, coords=result.indices.numpy(), features=result.features.numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
