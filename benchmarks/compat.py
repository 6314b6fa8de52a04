"""One spconv script on spconv and on spcli, in one run. Exits with 1 if a target is missed.

python benchmarks/compat.py SCANS
"""

import argparse
import runpy
import sys
import timeit
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import spconv.pytorch
import torch
from measure import Targets, alternate, print_markdown
from scans import SCANS, check_same, read_scan

import spcli
from spcli.compat.spconv import load
from spcli.machine import processor_name

INFERENCE_RATIO, TRAINING_RATIO, SMALL_LAYER_SECONDS = 2.5, 2.2, 50e-6


class Script:
    """A network of spconv_models.py on one library. Each call sorts rows and builds maps anew."""

    def __init__(self, library: Any, name: str, voxels: tuple[Any, Any, list[int]]) -> None:
        package = mock.Mock(pytorch=library)
        with mock.patch.dict(sys.modules, {"spconv": package, "spconv.pytorch": library}):
            models = runpy.run_path(str(Path(__file__).with_name("spconv_models.py")))
        self._library, (self._features, self._indices, self._shape) = library, voxels
        self.network = models["network"](name, self._features.shape[1]).eval()
        for module in self.network.modules():  # In eval() spconv's CPU build refuses a bias.
            if isinstance(module, library.conv.SparseConvolution):
                module.train()

    def _forward(self) -> Any:
        given = self._library.SparseConvTensor(
            self._features, self._indices.clone(), self._shape, 1
        )
        return self.network(given)

    @torch.no_grad()
    def infer(self) -> Any:
        return self._forward()

    def train(self) -> torch.Tensor:
        """One step, which changes every weight. It returns the first weight's gradient."""
        optimizer = torch.optim.SGD(self.network.train().parameters(), 1e-4)
        optimizer.zero_grad()
        scores = self._forward().features
        loss = torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)) % 19)
        torch.autograd.backward(loss)
        optimizer.step()
        gradient: torch.Tensor = next(self.network.parameters()).grad
        return gradient


def voxels_of(scans: Path, name: str) -> tuple[Any, Any, list[int]]:
    """As spconv's voxelizer gives them: z, y, x, in the order of their first points."""
    voxels = spcli.Model.load(name).voxelize(read_scan(scans, name))
    tensor, seen = voxels.tensor, voxels.point_voxel[voxels.point_voxel >= 0]
    order = np.argsort(np.unique(seen, return_index=True)[1])
    shape = tensor.shape or (tensor.coords[:, 1:].max(axis=0) // 32 + 1) * 32
    indices = np.ascontiguousarray(tensor.coords[order][:, [0, 3, 2, 1]])
    return torch.tensor(tensor.features[order]), torch.tensor(indices), list(shape[::-1])


def small_layer_seconds(library: Any, fresh: bool) -> float:
    """With `fresh`, each call is on a new tensor, and so builds its kernel map too."""
    layer, features = library.SubMConv3d(16, 16, 3, bias=False), torch.randn(3, 16)
    indices = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2], [0, 5, 2, 1]], dtype=torch.int32)
    kept = library.SparseConvTensor(features, indices, [8, 8, 8], 1)

    def on_a_new_tensor() -> None:
        layer(library.SparseConvTensor(features, indices, [8, 8, 8], 1))

    with torch.no_grad():
        call = on_a_new_tensor if fresh else lambda: layer(kept)
        return min(timeit.repeat(call, number=100, repeat=10)) / 100


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    spconv.pytorch.ops.get_current_stream = lambda: 0  # Its CPU build asks for one even so.
    libraries, targets, rows = (load("spconv.pytorch"), spconv.pytorch), Targets(), []

    def compare(what: str, calls: list[Any], target: float) -> None:
        torch.set_num_threads(given.threads)
        mine, other = alternate(calls, given.rounds)
        rows.append(
            (what, f"{mine * 1e3:,.0f} ms", f"{other * 1e3:,.0f} ms", f"{other / mine:.1f}x")
        )
        targets.require(other >= target * mine, f"{what}, {target}x as fast as on spconv")
        torch.set_num_threads(1)

    torch.set_num_threads(1)  # On more, spconv returns a few wrong rows.
    for name in SCANS:
        ours, theirs = (
            Script(library, name, voxels_of(given.scans, name)) for library in libraries
        )
        found, expected = ours.infer(), theirs.infer()
        sorted_result = spcli.SparseTensor(found.indices, found.features)
        check_same(sorted_result, expected.indices, expected.features)
        compare(f"`{name}`", [ours.infer, theirs.infer], INFERENCE_RATIO)
        if name == "minkunet":
            found, expected = ours.train(), theirs.train()
            # Values that round to the other side of a ReLU change the gradient a little.
            if not (apart := float((found - expected).norm() / expected.norm())) < 0.02:
                sys.exit(f"The gradients of the first weight differ by {apart:.2g}.")
            compare(f"A training step of `{name}`", [ours.train, theirs.train], TRAINING_RATIO)

    torch.set_num_threads(given.threads)
    for what, fresh in (("A layer on three sites", False), ("The same on a new tensor", True)):
        mine, other = (small_layer_seconds(library, fresh) for library in libraries)
        rows.append((what, f"{mine * 1e6:.0f} µs", f"{other * 1e6:.0f} µs", f"{other / mine:.1f}x"))
        targets.require(fresh or mine < SMALL_LAYER_SECONDS, f"{what} in under 50 µs")
    print(f"{processor_name()}, {given.threads} threads; medians of {given.rounds}.\n")
    print_markdown(("Script", "On spcli", "On spconv", "Ratio"), rows)
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
