"""The layers that are a function of one row, as their definitions read, in float64.

An entry here puts a layer into the random networks, which test its values, gradients, tiles, bounds
and bits on every device.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RowLayer:
    function: Callable  # Of the row, and then its settings and parameters by name.
    settings: Callable = lambda pick, channels: {}  # Valid ones, chosen by `pick`.
    # In units of 2^-24, from the row and the result. None if absolute values give the bound.
    error: Callable | None = None


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _through_exp(x, result, **_):
    """The exponent is rounded too, by more where inputs are large."""
    return (8 + 4 * np.abs(x).max()) * np.abs(result)


def _batch_norm(x, weight=1, bias=0, running_mean=0, running_var=1, eps=1e-5):
    return (x - running_mean) / np.sqrt(running_var + eps) * weight + bias


def _layer_norm(x, weight=1, bias=0, eps=1e-5):
    return _batch_norm(x, weight, bias, x.mean(), x.var(), eps)


def _layer_norm_error(x, result, weight, bias, eps=1e-5):
    return 8 * (np.abs(weight) * np.abs(x).max() / np.sqrt(x.var() + eps) + np.abs(bias))


def _slice(pick, channels):
    start = pick(range(channels))
    return {"start": start, "stop": pick(range(start + 1, channels + 1))}


ROW_LAYERS = {
    "batch_norm": RowLayer(_batch_norm),
    "layer_norm": RowLayer(_layer_norm, error=_layer_norm_error),
    "relu": RowLayer(lambda x: np.maximum(x, 0)),
    "leaky_relu": RowLayer(
        lambda x, slope=0.01: np.where(x < 0, x * slope, x), lambda *_: {"slope": 0.25}
    ),
    "clamp": RowLayer(
        lambda x, min=None, max=None: np.clip(x, min, max),
        lambda pick, _: pick([{"min": -0.25}, {"max": 0.5}, {"min": 0.125, "max": 0.75}]),
        lambda x, result, **_: 0 * result,
    ),
    "gelu": RowLayer(
        lambda x: x * np.array([math.erfc(-value / math.sqrt(2)) for value in x]) / 2,
        error=lambda x, result: (8 + 2 * x * x) * np.abs(result),
    ),
    "silu": RowLayer(lambda x: x * _sigmoid(x), error=_through_exp),
    "sigmoid": RowLayer(_sigmoid, error=_through_exp),
    "softmax": RowLayer(lambda x: np.exp(x - np.logaddexp.reduce(x)), error=_through_exp),
    "slice_channels": RowLayer(lambda x, start, stop: x[start:stop], _slice),
    "sum_channels": RowLayer(
        lambda x, group: x.reshape(-1, group).sum(axis=1),
        lambda pick, channels: {"group": pick([n for n in range(1, 9) if channels % n == 0])},
    ),
}


def settings_of(layer):
    return {key: value for key, value in layer.items() if key not in ("name", "op", "from")}
