"""Capturing models of the real spconv."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import spcli
from support.networks import assert_same_bits, scattered

DIFF = ("diff", "dump.yaml", "dump.npz", "--json", "--against", "dump.npz")


def norm(channels, kind=torch.nn.BatchNorm1d):
    module = kind(channels, eps=1e-3)
    for values in (*module.parameters(), *(b for b in module.buffers() if b.ndim)):
        values.data.uniform_(0.2, 1)
    return module


def captured(model, path="dump.npz", batch=2, **options):
    spconv = pytest.importorskip("spconv.pytorch")
    tensor = scattered(0, 300, (13, 9, 7), 3, batch=batch, bounded=True)
    rows = np.random.default_rng(0).permutation(len(tensor))
    features, indices = torch.tensor(tensor.features[rows]), torch.tensor(tensor.coords[rows])
    with torch.no_grad(), spcli.capture(model, path, **options):
        return model(spconv.SparseConvTensor(features, indices, [13, 9, 7], batch))


def drafted_ops():
    return [layer["op"] for layer in yaml.safe_load(Path("dump.yaml").read_text())["layers"]]


def assert_draft_runs(model):
    """It gives the model's tensors, with its own weights and with the model's state dict."""
    with np.load("dump.npz") as dump:
        arrays = dict(dump)
    given = spcli.SparseTensor(*(arrays.get(f"input/{k}") for k in ("coords", "features", "shape")))
    found = spcli.Model.load("dump.yaml").run(given, ["all"])
    for name in {key.partition("/")[0] for key in arrays}:
        theirs = arrays[f"{name}/features"]
        np.testing.assert_array_equal(found[name].coords, arrays[f"{name}/coords"], name)
        assert np.abs(found[name].features - theirs).max() <= 1e-5 * np.abs(theirs).max(), name
    torch.save(model.state_dict(), "model.pth")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not use")
        assert_same_bits(spcli.Model.load("dump.yaml", "model.pth").run(given, ["all"]), found)


def assert_traced(model, *ops, **options):
    """Returns the model's result."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", spcli.SpcliWarning)
        result = captured(model, **options)
    assert set(ops) <= set(drafted_ops())
    assert_draft_runs(model)
    return result
