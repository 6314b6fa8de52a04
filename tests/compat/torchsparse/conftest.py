import sys
import warnings

import pytest

from spcli.compat import install
from spcli.compat.torchsparse.settings import SETTINGS


@pytest.fixture
def import_torchsparse(monkeypatch):
    """Installs a version for one test. A warning that the test does not expect is an error."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr("os.environ", {})
    for name in ("spconv", "cumm"):  # Other tests import the real ones.
        monkeypatch.delitem(sys.modules, name, raising=False)

    def imported(version):
        install(version)
        return __import__("torchsparse")

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", category=FutureWarning)  # Torch 2.4 warns of itself.
        yield imported
    for name in [name for name in sys.modules if name.partition(".")[0] == "torchsparse"]:
        del sys.modules[name]
    SETTINGS.__init__()


@pytest.fixture(params=["1.4", "2.1"])
def ts(request, import_torchsparse):
    return import_torchsparse(request.param)


@pytest.fixture
def ts14(import_torchsparse):
    return import_torchsparse("1.4")


@pytest.fixture
def ts21(import_torchsparse):
    return import_torchsparse("2.1")


@pytest.fixture
def tensor():
    """From rows with the batch first, in whichever version is installed."""
    import torch

    def made(coords, feats=None, **more):
        library = sys.modules["torchsparse"]
        coords = torch.as_tensor(coords, dtype=torch.int32).reshape(-1, 4)
        feats = torch.ones(len(coords), 1) if feats is None else torch.as_tensor(feats).float()
        is_old = library.__version__ < "2.1"
        return library.SparseTensor(feats, coords.roll(-1, 1) if is_old else coords, **more)

    return made
