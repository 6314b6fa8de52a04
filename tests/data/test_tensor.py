import numpy as np
import pytest

from spcli.data.tensor import site_order


@pytest.mark.parametrize("span", [3, 2**17, 2**19, 2**30], ids=["small", "wide", "wider", "widest"])
def test_rows_are_ordered_as_python_sorts_them(span):
    """Repeated rows keep their order, whether or not a key has room for the row, or for a site."""
    rng = np.random.default_rng(span)
    cells = np.c_[rng.integers(2, size=60), rng.integers(-span, span, (60, 3)) // 2]
    coords = cells[rng.integers(60, size=200)].astype(np.int32)
    expected = sorted(range(200), key=lambda row: coords[row].tolist())
    assert site_order(coords).tolist() == expected
    assert site_order(coords[expected]).tolist() == list(range(200))
