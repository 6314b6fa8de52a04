import sys
import warnings

import pytest

from spcli.compat import install


@pytest.fixture
def me(monkeypatch):
    """spcli's MinkowskiEngine for one test. A warning that the test does not expect is an error."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr("os.environ", {})
    for name in list(sys.modules):  # Other tests import the real libraries.
        if name.startswith("Minkowski") or name in ("spconv", "cumm"):
            monkeypatch.delitem(sys.modules, name)
    install()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", category=FutureWarning)  # Torch 2.4 warns of itself.
        yield __import__("MinkowskiEngine")
    for name in [name for name in sys.modules if name.startswith("Minkowski")]:
        del sys.modules[name]


@pytest.fixture
def tensor(me):
    """Shuffled sites of two samples, some of them negative, with random features."""
    import torch

    def made(axes=3, channels=3, dtype=torch.float32):
        torch.manual_seed(0)
        coords = (torch.rand(2, *(7, 6, 5, 3)[:axes]) < 0.3).nonzero()
        coords[:, 1:] -= 2
        features = torch.randn(len(coords), channels, dtype=dtype)
        return me.SparseTensor(features, coords[torch.randperm(len(coords))])

    return made
