import numpy as np

from spcli.data import affine, elementary


def test_the_series_agree_with_numpy_to_the_last_bits():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-700, 700, 3000), rng.normal(0, 2, 3000), [0, np.pi / 2]])
    np.testing.assert_allclose(elementary.exp(x), np.exp(x), rtol=5e-16)
    np.testing.assert_allclose(elementary.sin_cos(x), (np.sin(x), np.cos(x)), rtol=0, atol=3e-16)
    np.testing.assert_allclose(elementary.atan2(x, x[::-1]), np.arctan2(x, x[::-1]), rtol=1e-15)


def test_extremes():
    x = np.array([-np.inf, -1e30, 0, 1e30, np.inf, np.nan])
    np.testing.assert_array_equal(elementary.sigmoid(x), [0, 0, 0.5, 1, 1, np.nan])
    sin, cos = elementary.sin_cos(np.array([1e38, -1e300]))
    np.testing.assert_allclose(sin**2 + cos**2, 1)


def test_transforms_agree_with_linear_algebra():
    a, b = (np.vstack([np.random.default_rng(s).normal(size=(3, 4)), [0, 0, 0, 1]]) for s in (1, 2))
    np.testing.assert_allclose(affine.compose(a, b), a @ b, atol=1e-14)
    np.testing.assert_allclose(affine.invert(a), np.linalg.inv(a), atol=1e-12)
