"""One training step of `minkunet`, forwards and backwards, beside spconv in one run.

python benchmarks/training.py SCAN
"""

import argparse
import sys
from pathlib import Path

import spconv.pytorch
import torch
from measure import alternate, print_markdown
from scans import load_model
from spconv_network import SpconvNetwork

import spcli
from spcli import nn
from spcli.machine import processor_name

TARGET = 2.5
LAST, CHECKED = "classifier", "stem.1.weight"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    spconv.pytorch.ops.get_current_stream = lambda: 0  # Its CPU build asks for one even so.

    model, network = load_model("minkunet"), nn.Network("minkunet")
    tensor = model.voxelize(spcli.read_cloud(arguments.scan)).tensor
    peer = SpconvNetwork(spconv.pytorch, model, tensor, LAST)
    peer.train()
    labels = torch.arange(len(tensor)) % 19

    def step(scores: torch.Tensor) -> None:
        torch.autograd.backward(torch.nn.functional.cross_entropy(scores, labels))

    def ours() -> None:
        step(network(nn.SparseTensor.batch([tensor]))[LAST].features)

    def theirs() -> None:
        step(peer.forward().features)

    torch.set_num_threads(1)  # On more, spconv returns a few wrong rows.
    ours()
    theirs()
    found, expected = network.get_parameter(CHECKED).grad, peer.parameters[CHECKED].grad
    assert found is not None and expected is not None
    apart = float((found - expected).norm() / expected.norm())
    if not apart < 0.02:  # Values that round to the other side of a ReLU change it a little.
        sys.exit(f"The gradients of {CHECKED} differ by {apart:.2g}.")

    torch.set_num_threads(arguments.threads)
    mine, other = alternate([ours, theirs], arguments.rounds)
    print(f"{processor_name()}, {arguments.threads} threads. Gradients are {apart:.1e} apart.\n")
    row = (
        f"{len(tensor):,}",
        f"{mine * 1e3:,.0f} ms",
        f"{other * 1e3:,.0f} ms",
        f"{other / mine:.1f}x",
    )
    print_markdown(("Voxels", "spcli", "spconv", "Ratio"), [row])
    sys.exit(other / mine < TARGET)


if __name__ == "__main__":
    main()
