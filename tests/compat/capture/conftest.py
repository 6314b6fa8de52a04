import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """On more, spconv's CPU build returns a few wrong rows."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)
