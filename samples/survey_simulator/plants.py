"""Trees and shrubs, each in its own cell of a grid, so that all pulses meet them at once."""

import numpy as np

from survey_simulator.land import Array, Noise, Random, log_uniform

_CELLS = 128


class Stand:
    """Crowns from cones to domes. `cover` is the share of cells that have one.

    A stand of spires has slender, airy conifers, which look much like lattice towers.
    """

    def __init__(self, rng: Random, height: float, cover: float, is_spires: bool = False) -> None:
        self._spacing = max(1.2, height * rng.uniform(*(0.12, 0.3) if is_spires else (0.3, 0.65)))
        self._patches, self._cover = Noise(rng, log_uniform(rng, 12, 120)), cover
        self._patchiness = rng.uniform(0, 1.2)
        shape = (_CELLS, _CELLS)
        self._chance, self._x, self._y = rng.random((3, *shape))
        self._height = height * rng.uniform(rng.uniform(0.4, 0.9), 1.2, shape)
        self._radius = self._spacing * rng.uniform(0.4, 0.95, shape)
        self._conical = rng.random(shape) < (0.85 if is_spires else rng.choice([0, 0, 0.3, 1]))
        is_deep = is_spires or height < 5
        self._depth = rng.uniform(0.7, 1) if is_deep else rng.uniform(0.15, 0.75)
        # How far a pulse gets into a crown, as a share of the crown's depth.
        self.softness = rng.uniform(0.12, 0.6) if is_spires else rng.uniform(0.04, 0.35)
        self._lumps, self._lumpiness = Noise(rng, rng.uniform(0.7, 2)), rng.uniform(0.01, 0.06)
        self.opacity = rng.uniform(0.3, 0.99) if rng.random() < 0.8 else 0.995

    def crowns(self, x: Array, y: Array) -> tuple[Array, Array]:
        """The heights of the foliage's top and bottom above the ground, or zeros."""
        top, bottom = np.zeros((2, len(x)))
        column, row = np.floor(x / self._spacing - 0.5), np.floor(y / self._spacing - 0.5)
        for i, j in ((column + a, row + b) for a in (0, 1) for b in (0, 1)):
            cell = i.astype(np.intp) % _CELLS, j.astype(np.intp) % _CELLS
            stem_x = (i + 0.2 + 0.6 * self._x[cell]) * self._spacing
            stem_y = (j + 0.2 + 0.6 * self._y[cell]) * self._spacing
            cover = self._cover * (1 + 2 * self._patchiness * self._patches(stem_x, stem_y))
            out = np.hypot(x - stem_x, y - stem_y) / self._radius[cell]
            under = (out < 1) & (self._chance[cell] < cover)
            fall = np.where(
                self._conical[cell], out, 0.6 * (1 - np.sqrt(np.maximum(1 - out**2, 0)))
            )
            height = self._height[cell]
            crown = height * (1 - self._depth * fall) * under
            bottom = np.where(crown > top, height * (1 - self._depth), bottom)
            top = np.maximum(top, crown)
        return top * (1 + self._lumpiness * self._lumps(x, y)), bottom


def stands(rng: Random, wooded: float) -> list[Stand]:
    """The layers of vegetation, from the tallest to the lowest."""
    is_spires = rng.random() < 0.4
    height = log_uniform(rng, 10, 55 if is_spires else 38)
    lone = max(rng.uniform(-0.1, 0.2), 0) * min(wooded + 0.2, 1)
    return [
        Stand(rng, min(height * rng.uniform(1.3, 2), 60), lone, rng.random() < 0.5),
        Stand(rng, height, wooded, is_spires),
        Stand(rng, log_uniform(rng, 3.5, 10), wooded * rng.uniform(0, 0.6) + rng.uniform(0, 0.05)),
        Stand(rng, log_uniform(rng, 0.7, 2.8), rng.random() ** 3 * (0.15 + 0.6 * wooded)),
    ]
