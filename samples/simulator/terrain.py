"""The ground: a street that bends, perhaps a side street, and what lies beside them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from simulator.solids import Array, Random

_NOISE_CELLS = 64


@dataclass(frozen=True)
class Roadside:
    """Heights at distances from the road's edge."""

    distances: Array
    heights: Array
    paved: float  # The width of the pavement.
    roughness: float  # Of the soil beyond it.
    grass: float  # The height of the grass on that soil.

    @classmethod
    def random(cls, rng: Random, rural: bool) -> "Roadside":
        kerb = 0 if rng.random() < (0.7 if rural else 0.15) else rng.uniform(0.04, 0.2)
        paved = rng.uniform(1.2, 5) if kerb else rng.uniform(0.1, 1.5)
        steps = [(0.05, kerb), (paved, rng.uniform(0, 0.03) * paved)]
        if rng.random() < (0.5 if rural else 0.1):  # A ditch.
            depth = rng.uniform(0.2, 1.1)
            steps += [(rng.uniform(0.3, 2), 0), (depth * rng.uniform(1.5, 4), -depth)]
            steps += [(rng.uniform(0.2, 1), 0), (depth * rng.uniform(1.5, 4), depth)]
        for _ in range(3):  # Verges, lawns and banks.
            width = rng.uniform(1.5, 9)
            steps += [(width, width * rng.normal(0.02, 0.2 if rng.random() < 0.25 else 0.04))]
        distances, heights = np.cumsum([(0, 0), *steps], axis=0).T
        lawn = rng.random() < 0.7
        return cls(
            distances, heights, paved, lawn * rng.uniform(0, 0.05), lawn * rng.uniform(0, 0.05)
        )


class Terrain:
    def __init__(self, rng: Random, rural: bool) -> None:
        self.half_width = rng.uniform(2.4, 5.5) if rng.random() < 0.7 else rng.uniform(5, 13)
        self.sides = {side: Roadside.random(rng, rural) for side in (-1, 1)}
        self._middle = rng.uniform(-1, 1) * (self.half_width - 1.5)
        self._bend = rng.normal(0, 0.002)
        crossed = rng.random() < 0.45
        self._crossing = (rng.uniform(-30, 30) if crossed else 1e4, rng.uniform(2.5, 7))
        self._slope = rng.normal(0, 0.06 if rng.random() < 0.25 else 0.015, 2) * [1, 0.5]
        self._camber, self._hills = rng.uniform(0, 0.03), rng.exponential(0.2)
        self._noise = rng.standard_normal((_NOISE_CELLS, _NOISE_CELLS)).astype(np.float32)

    def middle(self, x: Any) -> Any:
        return self._middle + self._bend * x * x

    def heading(self, x: float) -> float:
        return float(np.arctan(2 * self._bend * x))

    def from_road(self, x: Any, y: Any) -> Any:
        """The distance to the nearest road's edge, which is negative on it."""
        at, half_width = self._crossing
        return np.minimum(np.abs(y - self.middle(x)) - self.half_width, np.abs(x - at) - half_width)

    def survey(self, x: Array, y: Array) -> tuple[Array, Array]:
        """The ground's height, and that of the grass on it."""
        beside, left = self.from_road(x, y), y > self.middle(x)
        height = self._slope[0] * x + self._slope[1] * y - self._camber * np.minimum(beside, 0)
        height += self._hills * self._smooth_noise(x / 22, y / 22)
        bumps, grass = self._smooth_noise(x / 1.1, y / 1.1), np.zeros_like(height)
        for side, here in ((self.sides[1], left), (self.sides[-1], ~left)):
            soil = np.clip(beside[here] - side.paved, 0, 1)
            profile = np.interp(beside[here], side.distances, side.heights)
            height[here] += profile + (0.004 + soil * side.roughness) * bumps[here]
            grass[here] = soil * side.grass
        return height, grass

    def height(self, x: float, y: float) -> float:
        return float(self.survey(np.array([x], float), np.array([y], float))[0][0])

    def _smooth_noise(self, x: Array, y: Array) -> Array:
        column, row = np.floor(x), np.floor(y)
        u, v, i, j = x - column, y - row, column.astype(np.intp), row.astype(np.intp)
        corners = [
            self._noise[(i + a) % _NOISE_CELLS, (j + b) % _NOISE_CELLS]
            for a in (0, 1)
            for b in (0, 1)
        ]
        near, far = (corners[k] + v * (corners[k + 1] - corners[k]) for k in (0, 2))
        noise: Array = near + u * (far - near)
        return noise
