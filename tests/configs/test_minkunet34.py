"""mmdetection3d's MinkUNet34, whose keys and whose grid depend on its sparse backend."""

import numpy as np
import pytest
import torch

import spcli

WIDTHS, BLOCKS, UP_WIDTHS = (4, 4, 8, 16, 32), (2, 3, 4, 6), (32, 32, 16, 12, 12)
# The keys of a convolution and its norm: in a unit, twice in a block, and in its shortcut.
KEYS = {
    "torchsparse": ("net.0 net.1", "net.0 net.1", "net.3 net.4", "downsample.0 downsample.1"),
    "spconv": ("0 1", "conv1 bn1", "conv2 bn2", "downsample.0 downsample.1"),
    "minkowski": (
        "net.0 net.1.bn",
        "conv1 norm1.bn",
        "conv2 norm2.bn",
        "downsample.net.0 downsample.net.1.bn",
    ),
}


def save_checkpoint(backend):
    """At an eighth of the published width."""
    state, (unit, first, second, shortcut) = {}, KEYS[backend]

    def add(module, keys, into, out, size):
        conv, norm = (f"backbone.{module}.{key}" for key in keys.split())
        if backend == "spconv":
            state[f"{conv}.weight"] = torch.randn(out, size, size, size, into)
        else:
            state[f"{conv}.kernel"] = torch.randn(size**3, into, out).squeeze(0)
        state.update({f"{norm}.{k}": v for k, v in torch.nn.BatchNorm1d(out).state_dict().items()})

    def add_block(module, into, out):
        add(module, first, into, out, 3)
        add(module, second, out, out, 3)
        if into != out:
            add(module, shortcut, into, out, 1)

    add("conv_input.0", unit, 4, 4, 3)
    add("conv_input.1", unit, 4, 4, 3)
    for stage in range(4):
        into, out = WIDTHS[stage : stage + 2]
        add(f"encoder.{stage}.0", unit, into, into, 2)
        for block in range(BLOCKS[stage]):
            add_block(f"encoder.{stage}.{block + 1}", out if block else into, out)
        into, out = UP_WIDTHS[stage : stage + 2]
        add(f"decoder.{stage}.0", unit, into, out, 2)
        add_block(f"decoder.{stage}.1.0", out + WIDTHS[3 - stage], out)
        add_block(f"decoder.{stage}.1.1", out, out)
    state |= torch.nn.Linear(12, 19).state_dict(prefix="decode_head.conv_seg.")
    torch.save({"state_dict": state}, "model.pth")


@pytest.mark.parametrize("backend", KEYS)
def test_each_backends_checkpoint_loads_whole_into_its_own_preset(cli, backend):
    save_checkpoint(backend)
    right, wrong = ("minkunet34", "minkunet34_spconv")[:: -1 if backend == "spconv" else 1]
    loaded = cli("weights", "model.pth", "-c", right, "--set", "params.width=0.125", "--json")
    assert loaded.err == "" and loaded.json["layout"].startswith(backend)
    cli.refuses("weights", "model.pth", "-c", wrong, says=[f"It fits the preset {right},"])


def test_on_spconv_the_grid_ends_at_each_clouds_last_voxel(cli):
    small = ["params.width=0.125"]
    model = spcli.Model.load("minkunet34_spconv", seed=0, overrides=small)
    for cells, coarse_sites in ((32, 3), (33, 2), (34, 3)):
        points = np.array([[0, 0, 0, 0], [2, 0, 0, 0], [cells - 1, 31, 31, 0]]) * 0.05
        tensor = model.voxelize(points).tensor
        assert tensor.shape == (cells, 32, 32)
        assert len(model.run(tensor, ["encoder.0"])["encoder.0"]) == coarse_sites
    arguments = ["run", "minkunet34_spconv", "sample:street", "--seed", "0", "--set", *small]
    cli.refuses(*arguments, "--tile", "20", "-o", "out.npz", says=["shape: occupied"])
    cli.refuses("describe", "second", "--set", "voxelize.shape=occupied", says=["origin: min"])
