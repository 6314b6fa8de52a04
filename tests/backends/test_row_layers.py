"""The activations and the layers that work on each row alone, against torch in float64."""

import numpy as np
import pytest
import torch
from support.networks import DEVICES
from torch.nn import functional

from spcli.backends.devices import open_device
from spcli.backends.protocol import Activation, Epilogue

ULP = 2.0**-23  # At most, relative to the value.
ODD = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e30, -1e30, 1e-40, -1.5, 2.0]
WHOLE_RANGE = np.float32([*np.linspace(-16, 16, 20001), *np.linspace(-85, 85, 999), *ODD])[:, None]


def exact_gelu(x):
    return x * torch.special.erfc(-x / 2**0.5) / 2  # Torch's 1 + erf cancels in the tail.


ACTIVATIONS = {
    Activation("relu"): torch.relu,
    Activation("leaky_relu", (-0.25,)): lambda x: functional.leaky_relu(x, -0.25),
    Activation("leaky_relu", (0.125,)): lambda x: functional.leaky_relu(x, 0.125),
    Activation("clamp", (-1.5, 2.0)): lambda x: x.clamp(-1.5, 2.0),
    Activation("clamp", (-np.inf, 0.0)): lambda x: x.clamp(max=0.0),
    Activation("sigmoid"): torch.sigmoid,
    Activation("silu"): functional.silu,
    Activation("gelu"): exact_gelu,
}


@pytest.fixture(params=DEVICES)
def core(request):
    return open_device(request.param, 2)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def exact(function, *arrays):
    """The result, a gradient for it, and the gradients of the arguments."""
    given = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    result = function(*given)
    gradient = random(*result.shape)[::-1].copy()
    result.backward(torch.tensor(gradient, dtype=torch.float64))
    return result.detach().numpy(), gradient, [each.grad.numpy() for each in given]


def assert_rounded(core, found, expected, atol=0.0):
    np.testing.assert_allclose(core.values(found), expected, rtol=ULP, atol=atol)


def activate(core, activation, values, gradient):
    given = core.load_features(values)
    result = core.apply(given, Epilogue(activation=activation))
    saved = result if core.gradient_reads_output(activation) else given
    derived = core.activation_gradient(saved, core.load_features(gradient), activation)
    return core.values(result), core.values(derived)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_over_its_whole_range(core, activation):
    expected, gradient, (slopes,) = exact(ACTIVATIONS[activation], WHOLE_RANGE)
    found, derived = activate(core, activation, WHOLE_RANGE, gradient)
    np.testing.assert_allclose(found, expected, rtol=4 * ULP, atol=2.0**-148)
    finite = np.abs(WHOLE_RANGE) < 1e20
    assert (np.abs(derived - slopes) <= 2 * ULP * np.abs(gradient))[finite].all()
    portable = activate(open_device("cpu:portable", 1), activation, WHOLE_RANGE, gradient)
    assert (found.tobytes(), derived.tobytes()) == tuple(each.tobytes() for each in portable)


@pytest.mark.parametrize("activation", [Activation("swish"), Activation("clamp", (1.0,))])
def test_an_unknown_activation_is_refused(core, activation):
    with pytest.raises(ValueError, match="activation"):
        core.apply(core.load_features(random(2, 3)), Epilogue(activation=activation))


@pytest.mark.parametrize("widths", [(7, 7), (1, 7), (7, 1), (1, 1)])
def test_multiply(core, widths):
    a, b = random(300, widths[0]), random(301, widths[1])[1:]
    expected, gradient, slopes = exact(torch.mul, a, b)
    a, b, gradient = map(core.load_features, (a, b, gradient))
    assert_rounded(core, core.multiply(a, b), expected)
    for found, wanted in zip(core.multiply_gradient(gradient, a, b), slopes, strict=True):
        assert_rounded(core, found, wanted, atol=8 * ULP)


@pytest.mark.parametrize("channels", [1, 6, 67])
def test_layer_norm_of_values_far_from_zero(core, channels):
    arrays = random(600, channels) + 1000, random(2, channels)[:1], random(1, channels)
    expected, gradient, slopes = exact(
        lambda x, w, b: functional.layer_norm(x, [channels], w[0], b[0], 1e-3), *arrays
    )
    features, weight, bias, gradient = map(core.load_features, (*arrays, gradient))
    assert_rounded(core, core.layer_norm(features, weight, bias, 1e-3), expected, atol=1e-9)
    derive = core.layer_norm_gradient
    by_features, by_weight, by_bias = derive(gradient, features, weight, None, 1e-3)
    assert_rounded(core, by_features, slopes[0], atol=1e-6)
    assert_rounded(core, by_weight, slopes[1], atol=600 * ULP)
    assert_rounded(core, by_bias, slopes[2], atol=600 * ULP)


def test_slicing_and_summing_channels(core):
    values = random(41, 12)
    features = core.load_features(values)
    expected = exact(lambda x: x[:, 2:9], values)[0]
    assert_rounded(core, core.slice_channels(features, 2, 9), expected)
    expected, gradient, (slopes,) = exact(lambda x: x.view(41, 4, 3).sum(2), values)
    assert_rounded(core, core.sum_channels(features, 3), expected)
    assert_rounded(core, core.sum_channels_gradient(core.load_features(gradient), None, 3), slopes)


def test_spreading_gives_zeros_to_a_sample_that_was_not_pooled(core):
    pooled_sites = core.load_sites(np.int32([[1, 0, 0], [2, 0, 0], [4, 0, 0]]))
    sites = core.load_sites(
        np.int32([[0, 5, 1], [1, -2, 0], [1, 3, 3], [3, 0, 0], [4, 9, 9], [7, 0, 0]])
    )
    pooled = core.load_features(np.float32([[1, 2], [3, 4], [5, 6]]))
    spread = core.spread_samples(pooled_sites, pooled, sites)
    assert core.values(spread).tolist() == [[0, 0], [1, 2], [1, 2], [0, 0], [5, 6], [0, 0]]
    gradient = core.load_features(np.arange(12).reshape(6, 2))
    back = core.spread_samples_gradient(gradient, pooled_sites, None, sites)
    assert core.values(back).tolist() == [[6, 8], [0, 0], [8, 9]]
