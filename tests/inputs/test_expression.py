import math

import numpy as np
import pytest

import spcli
from spcli.inputs.expression import Expression


def value(text, **names):
    return Expression(text).evaluate(names.__getitem__)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sqrt(a * a + b * b)", 5.0),
        ("abs(b) - abs(a)", 1),
        ("min(a, b)", -4),
        ("max(b, 2 * a, 5)", 6),
        ("int(max(a / 2, 1))", 1),
        ("atan2(a, a)", math.pi / 4),
        ("atan2(0, b)", math.pi),
        ("a + 1 > -b", 0),
        ("a + 1 >= -b", 1),
        ("(a == 3) + (b != 3) + (a <= b)", 2),
        ("-(a > b)", -1),
        ("b < 5 < a", 0),
        ("b < 2 < a", 1),
    ],
)
def test_numbers_and_arrays_give_the_same(text, expected):
    assert repr(value(text, a=3, b=-4)) == repr(expected)
    on_arrays = value(text, a=np.full(2, 3.0), b=np.full(2, -4.0))
    np.testing.assert_array_equal(on_arrays, np.full(2, expected, np.float64), strict=True)


def test_atan2_is_within_three_units_of_the_last_place():
    y, x = np.random.default_rng(0).standard_normal((2, 100_000)) * 50
    expected = np.arctan2(y.astype(np.longdouble), x.astype(np.longdouble))
    error = np.abs(value("atan2(y, x)", y=y, x=x) - expected)
    assert (error <= 3 * np.spacing(np.abs(expected).astype(np.float64))).all()


def test_atan2_on_the_axes_and_at_infinity():
    y, x = np.meshgrid(*[[0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]] * 2)
    found, expected = value("atan2(y, x)", y=y, x=x), np.arctan2(y, x)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("divisor", [0.125, 1, 4, 2.0**-1070, 2.0**1000, 0.3, -0.5])
def test_a_remainder_has_pythons_bits(divisor):
    rng = np.random.default_rng(0)
    usual = [*rng.uniform(-80, 80, 500), 0.0, -0.0, 8.0, -8.0, -1e-30, 2.0**60]
    for numbers in (usual, [5e-324, -5e-324, 1.0], [1.7e308, -1.7e308, 1.0]):
        expected = np.array([float(number) % divisor for number in numbers])
        assert value("a % b", a=np.array(numbers), b=divisor).tobytes() == expected.tobytes()


def test_a_missing_value_stays_missing():
    a = np.array([np.nan, -1, 4])
    np.testing.assert_array_equal(value("min(1, a)", a=a), [np.nan, -1, 1])
    np.testing.assert_array_equal(value("max(a, 1)", a=a), [np.nan, 1, 4])
    np.testing.assert_array_equal(value("sqrt(a)", a=a), [np.nan, np.nan, 2])


def test_a_field_may_have_the_name_of_a_function():
    assert value("max(min, max) - abs", min=1, max=7, abs=2) == 5


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("sin(1)", "no function 'sin'"),
        ("atan2(1)", "takes 2 arguments, not 1"),
        ("sqrt(1, 2)", "takes 1 argument, not 2"),
        ("min(1)", "2 arguments or more"),
        ("sqrt(1 - 2)", "-1 has no square root"),
        ("1 = 2", "'=' is not allowed"),
        ("1, 2", "',' is out of place"),
        ("1 <", "ends too early"),
    ],
)
def test_mistakes_are_named(text, says):
    with pytest.raises(spcli.SpcliError, match=says):
        value(text)
