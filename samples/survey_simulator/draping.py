"""A real survey laid over simulated land, so that real roofs and plants also stand by cliffs."""

import numpy as np

from survey_simulator.clutter import GROUND, Points, perhaps_without_returns, with_clutter
from survey_simulator.flight import LOW, thick_layer
from survey_simulator.land import Array, Land, Noise, Random, Relief, log_uniform
from survey_simulator.structures import BUILDING

_FEWEST_POINTS, _MOST_POINTS = 40_000, 90_000
_CELL = 2.5  # In metres, of the grid on which a building's points are joined.
_WIDEST_BUILDING = 30  # In cells.


def draped(survey: Points, rng: Random) -> Points:
    """A square piece of the survey, draped. Buildings keep their shape, and some grow taller."""
    xyz = np.column_stack([survey[axis] for axis in "xyz"])
    centred = xyz - xyz[rng.integers(len(xyz))]
    away = np.abs(centred[:, :2]).max(axis=1)
    reach = max(np.sort(away)[:_FEWEST_POINTS][-1], rng.uniform(0, 130))
    piece = rng.permutation(np.flatnonzero(away <= reach))[:_MOST_POINTS]
    (x, y, z), codes = centred[piece].T, survey["classification"][piece]
    cliffs, quarries, walls, knolls = rng.poisson([0.8, 0.3, 0.5, 0.5])
    relief = Relief(log_uniform(rng, 0.01, 0.45), cliffs, quarries, walls, knolls=knolls)
    lift = Land(rng, relief, np.ptp(x)).height(x, y)
    if (built := codes == BUILDING).any():
        taller = np.maximum(Noise(rng, 40)(x, y), 0) * rng.uniform(0, 2.5) ** 2
        lift[built] = _highest_nearby(x[built], y[built], (lift + taller - 1)[built])
    if rng.random() < 0.15:  # A noisier scanner, which cannot tell the grass from the ground.
        codes = np.where(codes == LOW, np.uint8(GROUND), codes)
        lift[codes == GROUND] += thick_layer((codes == GROUND).sum(), rng.uniform(0.3, 0.6), rng)
    xyz = np.round([x, y, z + lift], 2)
    points = {name: values[piece] for name, values in survey.items()} | {"classification": codes}
    points |= dict(zip("xyz", xyz, strict=True))
    if (codes == GROUND).any():
        points = with_clutter(points, xyz[:, codes == GROUND], rng)
    return perhaps_without_returns(points, rng)


def _highest_nearby(x: Array, y: Array, values: Array) -> Array:
    """For each point, the largest value among the points that are joined to it."""
    cells = tuple(((axis - axis.min()) // _CELL).astype(np.intp) + 1 for axis in (x, y))
    grid = np.full([axis.max() + 2 for axis in cells], -np.inf)
    np.maximum.at(grid, cells, values)
    occupied = np.isfinite(grid)
    for _ in range(_WIDEST_BUILDING):
        around = [np.roll(grid, step, axis) for step in (-1, 1) for axis in (0, 1)]
        grid = np.where(occupied, np.max([grid, *around], axis=0), grid)
    return np.asarray(grid[cells])
