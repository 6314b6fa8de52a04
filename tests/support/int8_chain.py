"""int8's chain in NumPy, and operands that would show any other order or rounding."""

import numpy as np


def to_codes(values, factor):
    with np.errstate(over="ignore"):
        scaled = np.nan_to_num(values * np.float32(factor), nan=127)
    return np.int8(np.rint(np.clip(scaled, -127, 127)))


def finish(sums, terms, residual, residual_step, relu, output_factor):
    """From exact sums to floats, or to codes if there is a factor."""
    multiplier, bias, scale, shift = terms
    values = np.float32(np.float64(np.float32(sums) * multiplier + bias) * scale + shift)
    if residual is not None:
        values += np.float32(residual) * np.float32(residual_step or 1)
    if relu:
        values = np.maximum(values, 0)
    if output_factor:
        return to_codes(values, output_factor)
    return np.where(np.isnan(values), np.float32(np.nan), values + 0)


def random_codes(rng, *shape):
    return rng.integers(-127, 128, shape, np.int8)


def random_terms(rng, sums):
    """They bring the sums to about one."""
    terms = rng.standard_normal((4, sums.shape[1]), np.float32)
    terms[0] /= sums.std()
    return terms


def random_residual(rng, shape, step):
    """None if the step is, floats if it is zero, and else codes."""
    if step is None:
        return None
    if step:
        return random_codes(rng, *shape)
    values = rng.standard_normal(shape, np.float32)
    values[3:6, -1] = -np.nan, np.inf, -np.inf
    return values
