"""spcli's spconv beside the real one, in one process."""

import numpy as np
import pytest
import torch

from spcli.compat.spconv import modules

ours = modules()["spconv.pytorch"]
SHAPE = [9, 7, 6]


def real_spconv(monkeypatch):
    """The caller must be on one thread, since on more it returns a few wrong rows."""
    library = pytest.importorskip("spconv.pytorch")
    monkeypatch.setattr(library.ops, "get_current_stream", lambda: 0)  # Its CPU build asks even so.
    return library


def shuffled(library, seed=0, channels=3, count=150, shape=SHAPE):
    """Two samples, with their rows in no order."""
    rng = np.random.default_rng(seed)
    cells = rng.permutation(2 * np.prod(shape))[:count]
    indices = np.stack(np.unravel_index(cells, (2, *shape)), axis=1)
    features = torch.tensor(rng.standard_normal((len(cells), channels), np.float32))
    return library.SparseConvTensor(
        features.requires_grad_(), torch.tensor(indices).int(), shape, 2
    )


def assert_close(found, expected, tolerance=1e-5):
    largest = expected.abs().max().item()
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * largest)
