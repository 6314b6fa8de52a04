"""Noticing an input that a model was not trained for."""

from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, option, warn
from spcli.inputs.grid import Grid

_SAMPLED_VOXELS = 2000
_MOST_OUTLYING = 0.01  # The share of voxels whose feature may be far outside its range.


def refuse_or_warn(strict: bool, problem: str, fix: str) -> None:
    """Report an input on which trained weights give wrong results.

    `strict` is `CompiledModel.strict`: the weights are trained, and the input is not trusted.
    """
    if strict:
        raise SpcliError(problem, f"{fix}. To run it as it is, pass {option('trust_input', True)}.")
    warn(f"{problem}. {fix}")


def check_features(source: str, grid: Grid, features: Array, strict: bool) -> None:
    """Check voxels' features against `expect`. Far outside means by more than the range's width."""
    if len(features) == 0:
        return
    sample = features[:: 1 + len(features) // _SAMPLED_VOXELS]
    for feature, expression, values in zip(grid.features, grid.expressions, sample.T, strict=True):
        if feature.expect is None:
            continue
        low, high = feature.expect
        if ((values < 2 * low - high) | (values > 2 * high - low)).mean() > _MOST_OUTLYING:
            name = next(iter(expression.names), "NAME")
            is_axis = name in tuple(AXIS_NAMES)
            fix = option("recenter", True) if is_axis else option("fields", {name: f"{name}/255"})
            refuse_or_warn(
                strict,
                f"{source}: the feature '{feature.field}' runs from about {values.min():.4g} to "
                f"{values.max():.4g}, far outside the range {low:g} to {high:g} that the config "
                "expects",
                f"Bring it there, for example with {fix}",
            )
