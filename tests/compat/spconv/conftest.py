import pytest
import torch
from support.spconv_pair import real_spconv


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.manual_seed(0)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def real(monkeypatch):
    return real_spconv(monkeypatch)
