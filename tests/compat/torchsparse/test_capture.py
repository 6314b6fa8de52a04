"""`spcli.capture` on models that are written for TorchSparse."""

import numpy as np
import pytest
import torch
from support.capturing import assert_draft_runs, drafted_ops, norm

import spcli


def sites():
    rows = np.unique(np.random.default_rng(0).integers(0, [2, 8, 6, 10], (150, 4)), axis=0)
    return np.random.default_rng(0).permutation(rows)


def test_a_u_net_with_a_pooled_head(ts, tensor):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = torch.nn.Sequential(
                ts.nn.Conv3d(3, 4, 3), norm(4, ts.nn.BatchNorm), ts.nn.ReLU(True)
            )
            self.down = ts.nn.Conv3d(4, 5, 2, 2)
            self.up = ts.nn.Conv3d(5, 2, 2, 2, transposed=True)
            self.pool, self.head = ts.nn.GlobalAvgPool(), torch.nn.Linear(6, 3)

        def forward(self, x):
            x = self.stem(x)
            return self.head(self.pool(ts.cat([self.up(self.down(x)), x])))

    model = Network().eval()
    with torch.no_grad(), spcli.capture(model, "dump.npz"):
        model(tensor(sites(), torch.randn(len(sites()), 3)))
    assert drafted_ops()[-4:] == ["inverse_conv", "concat", "global_pool", "linear"]
    assert_draft_runs(model)


@pytest.mark.parametrize("size", [2, 3])
def test_a_generative_layer(ts21, tensor, size):
    config = ts21.nn.functional.conv_config.get_default_conv_config().copy()
    config.kmap_mode = "hashmap"
    layer = ts21.nn.Conv3d(3, 4, size, 2, transposed=True, generative=True, config=config)
    model = torch.nn.Sequential(layer)
    given = tensor(sites(), torch.randn(len(sites()), 3), stride=2, spatial_range=(2, 64, 64, 64))
    with torch.no_grad(), spcli.capture(model, "dump.npz"):
        model(given)
    assert_draft_runs(model)


def test_the_layers_after_an_untraced_step_to_another_stride_are_traced(ts, tensor):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(8, 3, 4))
            self.down = ts.nn.Conv3d(3, 4, 2, 2)
            self.last = ts.nn.Conv3d(8, 2, 1)
            self.other = ts.nn.Conv3d(4, 4, 3)

        def forward(self, x):
            unknown = ts.nn.functional.conv3d(x, self.weight, 2, stride=2)
            return self.last(ts.cat([self.other(unknown), self.down(x)]))

    model = Network()
    with torch.no_grad(), pytest.warns(match="stand-ins"), spcli.capture(model, "dump.npz"):
        model(tensor(sites(), torch.randn(len(sites()), 3)))
    assert drafted_ops() == ["untraced", "subm_conv", "conv", "concat", "subm_conv"]


def test_groups_listed_offsets_and_a_sum_on_different_sites(ts, tensor):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            listed = [(0, 0, 0), (1, 0, -1)]
            self.stem, self.down = (
                ts.nn.Conv3d(4, 4, listed, groups=2),
                ts.nn.Conv3d(4, 6, listed, 2),
            )
            self.shortcut = ts.nn.Conv3d(4, 6, 2, 2, groups=2)
            self.up = ts.nn.Conv3d(6, 3, listed, 2, transposed=True, groups=3)

        def forward(self, x):
            x = self.stem(x)
            return self.up(self.down(x) + self.shortcut(x))

    model = Network()
    with torch.no_grad(), spcli.capture(model, "dump.npz"):
        model(tensor(sites(), torch.randn(len(sites()), 4)))
    assert drafted_ops() == ["subm_conv", "conv", "conv", "add", "inverse_conv"]
    assert_draft_runs(model)
