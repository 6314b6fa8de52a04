"""`spconv.test_utils`, which the tests of spconv and of its forks import."""

import itertools
import unittest
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from spcli.data.tensor import Array


class TestCase(unittest.TestCase):
    def assertAllEqual(self, a: Any, b: Any) -> None:
        self.assertEqual(np.shape(a), np.shape(b))
        np.testing.assert_array_equal(a, b)

    def assertAllClose(
        self, a: Any, b: Any, rtol: float = 1e-6, atol: float = 1e-6, msg: str = ""
    ) -> None:
        """For two arrays, or two dicts of arrays."""
        if isinstance(a, dict):
            self.assertCountEqual(a, b, msg)
            for key in a:
                self.assertAllClose(a[key], b[key], rtol, atol, f"{key}: {msg}")
        else:
            self.assertEqual(np.shape(a), np.shape(b), msg)
            np.testing.assert_allclose(a, b, rtol, atol, err_msg=msg)


def params_grid(*params: Iterable[Any]) -> list[list[Any]]:
    return [list(case) for case in itertools.product(*params)]


def generate_sparse_data(
    shape: Sequence[int],
    num_points: Sequence[int],
    num_channels: int,
    integer: bool = False,
    data_range: tuple[Any, Any] = (-1, 1),
    with_dense: bool = True,
    dtype: Any = np.float32,
    shape_scale: int = 1,
) -> dict[str, Array]:
    """Random sites for each sample, with the batch last. A seed gives what it gives in spconv."""
    axes = np.meshgrid(*(np.arange(size // shape_scale) * shape_scale for size in shape))
    cells, samples = np.stack([axis.ravel() for axis in axes], axis=1), []
    for sample, count in enumerate(num_points):
        np.random.shuffle(cells)
        samples.append(np.insert(cells[:count], len(shape), sample, axis=1))
    indices = np.concatenate(samples).astype(np.int32)
    draw = np.random.randint if integer else np.random.uniform
    features = draw(*data_range, (sum(num_points), num_channels)).astype(dtype)
    if not with_dense:
        return {"features": features, "indices": indices}
    dense = np.zeros((len(samples), num_channels, *shape), dtype)
    np.moveaxis(dense, (0, 1), (-2, -1))[tuple(indices.T)] = features[: len(indices)]
    return {"features": features, "indices": indices, "features_dense": dense}
