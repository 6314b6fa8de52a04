"""Small networks and inputs for tests."""

import json
from pathlib import Path

import numpy as np
import pytest

import spcli
from spcli.backends.devices import cpu_devices, gpu_devices
from support.random_layers import random_layers

DEVICES = [*gpu_devices()[:1], *cpu_devices()]


def seeds(quick, total, first=0):
    """The first few always run, and the rest count as slow."""
    slow = (pytest.param(first + seed, marks=pytest.mark.slow) for seed in range(quick, total))
    return [*range(first, first + quick), *slow]


def write_config(layers=(), path="net.yaml", **sections):
    Path(path).write_text(json.dumps({"version": 1, **sections, "layers": list(layers)}, indent=1))
    return path


def load(layers, weights=None, *, sections=None, **options):
    if weights is not None:
        np.savez("weights.npz", **{key: np.asarray(v, np.float32) for key, v in weights.items()})
    config = write_config(layers, **sections or {})
    return spcli.Model.load(config, weights and "weights.npz", **options)


def run_layer(layer, coords, features, shape=None, device="cpu", **parameters):
    weights = {f"layer.{key}": values for key, values in parameters.items()}
    model = load([{"name": "layer", **layer}], weights or None, device=device)
    return model.run(spcli.SparseTensor(coords, features, shape))["layer"]


def weights_of(model):
    model.save_weights("saved.npz")
    with np.load("saved.npz") as saved:
        return {key: saved[key] for key in saved if not key.startswith("spcli")}


def scattered(seed, sites, extent, channels, batch=1, low=0, bounded=False):
    rng = np.random.default_rng(seed)
    coords = np.unique(rng.integers(0, [batch, *extent], (sites, 1 + len(extent))), axis=0)
    coords[:, 1:] += low
    features = rng.standard_normal((len(coords), channels))
    return spcli.SparseTensor(coords, features, extent if bounded else None)


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name].coords, tensor.coords, name)
        bits = (t.features.view(np.uint32) for t in (found[name], tensor))
        np.testing.assert_array_equal(*bits, name)


def random_network(seed, plain=False):
    """Layers of every kind, wired at random, and an input for them. `plain` ones suit spconv."""
    rng = np.random.default_rng(seed)
    axes, bounded = int(rng.integers(2, 4 if plain else 5)), bool(rng.integers(2))
    extent = rng.integers(*(3, 7) if axes == 4 else (5, 13), axes).tolist()
    low = 0 if bounded else int(rng.choice([-7, -(2**20), 3]))
    sites = int(rng.choice([0, 1, 20, 60, 60, 150]))
    tensor = scattered(seed, sites, extent, int(rng.integers(1, 9)), 3, low, bounded)
    return random_layers(rng, tensor, plain=plain), tensor
