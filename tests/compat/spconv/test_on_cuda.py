"""spconv's API on the CUDA core: on a GPU, or on the emulator, whose memory is the host's."""

import os

import numpy as np
import pytest
import torch
from support.spconv_pair import ours, shuffled

from spcli.backends.devices import gpu_devices
from spcli.nn.bridge import CudaBridge

pytestmark = [
    pytest.mark.skipif(not gpu_devices(), reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore::spcli.SpcliWarning"),
]


def trained_once(device):
    torch.manual_seed(0)
    module = ours.SparseSequential(
        *(ours.SubMConv3d(3, 8, 3), ours.SubMConv3d(8, 5, 1), torch.nn.ReLU()),
        *(ours.SparseConv3d(5, 6, 3, 2, indice_key="key"), torch.nn.BatchNorm1d(6)),
        *(ours.SparseInverseConv3d(6, 4, 3, "key"), ours.SparseMaxPool3d(2)),
    ).to(device)
    given = shuffled(ours)
    tensor = ours.SparseConvTensor(
        given.features.to(device), given.indices.to(device), given.spatial_shape, 2
    )
    result = module(tensor)
    result.features.backward(result.features.detach())
    found = result.indices, result.features, given.features.grad
    found += tuple(parameter.grad for parameter in module.parameters())
    return [values.detach().cpu().numpy().tobytes() for values in found]


def test_a_training_step_has_the_cpus_bits(monkeypatch):
    expected = trained_once("cpu")
    if "EMULATOR_ORDER" in os.environ:
        monkeypatch.setenv("EMULATOR_HOST_ALLOCATES", "1")
        bridge = CudaBridge(0, 0, lambda count: torch.full([count], np.nan))
        monkeypatch.setattr("spcli.nn.autograd.bridge_to", lambda _: bridge)
        assert trained_once("cpu") == expected
    elif torch.cuda.is_available():
        assert trained_once("cuda") == expected
    else:
        pytest.skip("this torch has no CUDA")
