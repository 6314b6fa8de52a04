"""A real survey laid over simulated land, so that real roofs and plants also stand by cliffs."""

import numpy as np

from survey_simulator.land import Array, Land, Noise, Random, Relief, log_uniform
from survey_simulator.structures import BUILDING

_FEWEST_POINTS, _MOST_POINTS = 40_000, 90_000
_CELL = 2.5  # In metres, of the grid on which a building's points are joined.
_WIDEST_BUILDING = 30  # In cells.


def draped(xyz: Array, codes: Array, rng: Random) -> dict[str, Array]:
    """A square piece of the survey, draped. Buildings keep their shape, and some grow taller."""
    centred = xyz - xyz[rng.integers(len(xyz))]
    away = np.abs(centred[:, :2]).max(axis=1)
    reach = max(np.sort(away)[:_FEWEST_POINTS][-1], rng.uniform(0, 130))
    piece = rng.permutation(np.flatnonzero(away <= reach))[:_MOST_POINTS]
    (x, y, z), codes = centred[piece].T, codes[piece]
    relief = Relief(log_uniform(rng, 0.02, 0.45), *rng.poisson([1.2, 0.5, 0.7]))
    lift = Land(rng, relief, np.ptp(x)).height(x, y)
    if (built := codes == BUILDING).any():
        taller = np.maximum(Noise(rng, 40)(x, y), 0) * rng.uniform(0, 2.5) ** 2
        lift[built] = _highest_nearby(x[built], y[built], (lift + taller - 1)[built])
    x, y, z = np.round([x, y, z + lift], 2)
    return {"x": x, "y": y, "z": z, "classification": codes}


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
