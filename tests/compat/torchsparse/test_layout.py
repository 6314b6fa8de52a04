"""Code for TorchSparse 1.4 under the default version."""

import pytest
import torch

from spcli import SpcliError, SpcliWarning


def sites(*shape, density=0.3):
    """With the batch first."""
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < density).nonzero().int()


def run(ts, coords, layer=None):
    layer = layer or ts.nn.Conv3d(1, 1, 3)
    return layer(ts.SparseTensor(torch.ones(len(coords), 1), coords))


BATCH_LAST = {
    "one sample": sites(1, 16, 12, 9).roll(-1, 1),
    "a batch larger than the grid": sites(9, 5, 5, 5).roll(-1, 1),
    "samples interleaved": sites(16, 12, 9, 2),
    "negative sites": sites(1, 3, 40, 40).roll(-1, 1) - torch.tensor([2, 0, 0, 0]).int(),
    "one voxel in each sample": torch.tensor([[4, 4, 4, 0], [4, 4, 4, 1]]).int(),
}


@pytest.mark.parametrize("coords", BATCH_LAST.values(), ids=BATCH_LAST)
def test_the_batch_in_the_last_column_is_refused_until_a_version_is_stated(
    import_torchsparse, coords
):
    ts = import_torchsparse(None)
    for layer in (None, ts.nn.GlobalAvgPool()):
        with pytest.raises(SpcliError, match=r"--torchsparse 1\.4"):
            run(ts, coords, layer)
    run(import_torchsparse("2.1"), coords.abs())


@pytest.mark.parametrize("shape", [(1, 16, 12, 9), (3, 9, 9, 4), (1, 20, 20, 1), (9, 5, 5, 40)])
def test_the_batch_in_the_first_column_passes_in_silence(import_torchsparse, shape):
    run(import_torchsparse(None), sites(*shape))


def test_a_batch_of_flat_clouds_is_only_suspect_until_another_input_settles_it(import_torchsparse):
    ts = import_torchsparse(None)
    with pytest.warns(SpcliWarning, match=r"--torchsparse 1\.4"):
        run(ts, sites(4, 30, 30, 1))
    run(ts, sites(2, 30, 30, 30, density=0.001))
    run(ts, sites(16, 4, 4, 1))
