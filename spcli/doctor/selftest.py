"""A real kernel on a device, checked against plain NumPy."""

import hashlib
import itertools
from dataclasses import dataclass

import numpy as np

from spcli.backends.protocol import Device
from spcli.config.config import config_from_text
from spcli.data.geometry import TensorSpec
from spcli.engine.binding import build_graph
from spcli.engine.executor import Program
from spcli.engine.weights import seeded_weights
from spcli.io.tensors.random_tensor import random_tensor

_SHAPE = (17, 14, 11)
_CHANNELS = 5
_CONFIG = "layers: [{name: conv, op: subm_conv, out: 83, kernel: 3}]"


@dataclass(frozen=True)
class Probe:
    correct: bool
    max_error: float
    bits: str  # A hash of the result.


def probe(device: Device) -> Probe:
    tensor = random_tensor(
        f"random:shape={'x'.join(map(str, _SHAPE))},channels={_CHANNELS},density=0.5"
    )
    graph = build_graph(config_from_text(_CONFIG, "the self-test"), TensorSpec.of(tensor))
    weights = seeded_weights(graph, 0)
    found = Program(graph, weights, device).run(tensor, ["conv"]).tensors["conv"].features

    padded = np.zeros((*(size + 2 for size in _SHAPE), _CHANNELS))
    sites = tensor.coords[:, 1:]
    padded[tuple((sites + 1).T)] = tensor.features
    expected, magnitude = np.zeros((2, *found.shape))
    for x, y, z in itertools.product(range(3), repeat=3):
        window = padded[tuple((sites + np.array([x, y, z])).T)]
        weight = weights["conv.weight"][:, :, x, y, z].T
        expected += window @ weight
        magnitude += np.abs(window) @ np.abs(weight)
    error = np.abs(found - expected)
    correct = bool((error <= 27 * _CHANNELS * 2.0**-24 * magnitude).all())
    return Probe(correct, float(error.max()), hashlib.sha256(found.tobytes()).hexdigest()[:12])
