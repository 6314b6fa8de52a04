"""The oracle gives what torch's own dense layers give on the whole grid, with gradients."""

import itertools

import numpy as np
import pytest
import torch
from support.networks import scattered
from torch.nn import functional

from spcli.ops import make_layer
from spcli.reference.dense import Oracle
from spcli.reference.values import Exact

CROSS = [(0, 1, 0), (-1, 0, 0), (0, 0, 0), (0, 0, 2), (1, 0, 0)]


def on_grid(x):
    grid = x.values.new_zeros(2, *x.shape, x.channels)
    return grid.index_put(tuple(torch.tensor(x.coords.T).long()), x.values).movedim(-1, 1)


def assert_equals_torch(op, extent, settings, weight_shape, dense_layer):
    tensor = scattered(5, 120, extent, 6, batch=2, bounded=True)
    values = torch.tensor(tensor.features).double().requires_grad_()
    weight = torch.from_numpy(np.random.default_rng(0).standard_normal(weight_shape))
    leaves, x = (values, weight.requires_grad_()), Exact(tensor.coords, values, tensor.shape)
    layer = make_layer(op, "layer", ["input"], out=len(weight), **settings)
    found = on_grid(layer.reference(Oracle([layer]), [x], {"weight": weight}))
    expected = dense_layer(on_grid(x), weight)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    gradients = (torch.autograd.grad(each.sin().sum(), leaves) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("op", "axes", "groups"), [*itertools.product(["conv", "conv_transpose"], [2, 3], [1, 2, 6])]
)
def test_a_convolution(op, axes, groups):
    steps = {"stride": (2, 1, 3), "padding": (1, 0, 2), "dilation": (1, 3, 2)}
    steps, kernel = {key: value[:axes] for key, value in steps.items()}, (3, 2, 4)[:axes]

    def dense_layer(grid, weight):
        if op == "conv_transpose":  # torch's weight is [in, out / groups, *kernel].
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        return getattr(functional, f"{op}{axes}d")(grid, weight, groups=groups, **steps)

    settings = {"kernel": kernel, "groups": groups, **steps}
    assert_equals_torch(op, (7, 9, 6)[:axes], settings, (12, 6 // groups, *kernel), dense_layer)


def test_a_list_of_offsets_is_a_box_with_zeros():
    def dense_layer(grid, weight):
        box = weight.new_zeros(4, 6, 3, 2, 3)
        for index, (x, y, z) in enumerate(CROSS):
            box[:, :, x + 1, y, z] = weight[:, :, index]
        return functional.conv3d(grid, box, stride=(1, 2, 1), padding=(2, 0, 0), dilation=2)

    settings = {"kernel": CROSS, "stride": (1, 2, 1), "dilation": 2}
    assert_equals_torch("conv", (7, 9, 6), settings, (4, 6, 5), dense_layer)


def test_four_axes_are_a_sum_of_convolutions_along_three():
    def dense_layer(grid, weight):
        def at(t):
            return sum(functional.conv3d(grid[..., t + j], weight[..., j]) for j in range(2))

        return torch.stack([at(0), at(2)], dim=-1)

    settings = {"kernel": (3, 1, 2, 2), "stride": (1, 1, 1, 2)}
    assert_equals_torch("conv", (5, 3, 4, 4), settings, (4, 6, 3, 1, 2, 2), dense_layer)
