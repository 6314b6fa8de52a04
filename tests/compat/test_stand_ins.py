"""An import that the original allows never fails, and using what spcli lacks does."""

import importlib
import pkgutil
from typing import Optional

import numpy as np
import pytest
import torch

from spcli.compat.spconv import modules
from spcli.compat.stand_ins import UnsupportedError

OURS = modules()


@pytest.mark.parametrize("name", sorted(OURS.keys() - {"spconv.conv", "spconv.modules"}))
def test_each_public_name_of_the_real_spconv_can_be_imported(name):
    pytest.importorskip("spconv.pytorch")
    real = importlib.import_module(name)
    names = {
        *dir(real),
        *(each.name for each in pkgutil.iter_modules(vars(real).get("__path__", []))),
    }
    assert [each for each in names if each[0].isalpha() and not hasattr(OURS[name], each)] == []


def test_an_alias_is_the_object_of_the_nearest_module():
    pool, top = OURS["spconv.pytorch.pool"], OURS["spconv.pytorch"]
    assert pool.SubMConv3d is top.SubMConv3d is not OURS["spconv"].SubMConv3d and pool.np is np
    assert top.conv.tv is OURS["cumm.tensorview"] and top.conv.ALL_WEIGHT_IS_KRSC is True


def test_a_name_that_the_original_lacks_too_stays_an_error():
    assert not any(hasattr(OURS["spconv.utils"], f"VoxelGenerator{v}") for v in ("", "V2"))


def test_what_spcli_lacks_can_be_named_but_not_used():
    table = OURS["spconv.pytorch"].hash.HashTable

    class Mine(table):
        def __init__(self, other: Optional[table] = None, another: table | None = None):  # noqa: UP045
            pass

    assert not isinstance(3, table)
    for use in (table, Mine, table.insert, lambda: bool(table), lambda: list(table)):
        with pytest.raises(UnsupportedError, match=r"spconv\.pytorch\.hash\.HashTable.* is not"):
            use()


@pytest.mark.parametrize("options", [{}, {"integer": True, "shape_scale": 2, "data_range": (0, 9)}])
def test_spconvs_own_test_data_is_the_same_for_a_seed(options):
    results = []
    for utils in (pytest.importorskip("spconv.test_utils"), OURS["spconv.test_utils"]):
        np.random.seed(0)
        results.append(utils.generate_sparse_data([9, 6, 7], [20, 13], 3, **options))
        assert utils.params_grid([1, 2], "ab") == [[1, "a"], [1, "b"], [2, "a"], [2, "b"]]
    np.testing.assert_equal(*results)
    utils.TestCase().assertAllClose(*results)
    with pytest.raises(AssertionError):
        utils.TestCase().assertAllClose(results[0], results[1] | {"features": 0})


def test_scatter_nd():
    scatter = OURS["spconv.pytorch.core"].scatter_nd
    grid = scatter(torch.IntTensor([[1, 0], [0, 2]]), torch.tensor([[5.0], [7.0]]), [2, 3, 1])
    assert grid[..., 0].tolist() == [[0, 0, 7], [5, 0, 0]]
