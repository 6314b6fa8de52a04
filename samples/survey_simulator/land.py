"""The bare ground: hills, knolls, cliffs, mines, terraces, retaining walls, banks and cuttings."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Random = np.random.Generator
_CELLS = 64


def log_uniform(rng: Random, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def turned(x: Any, y: Any, angle: Any) -> tuple[Any, Any]:
    return x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)


class Noise:
    """Smooth 2-D noise, with a deviation near 0.8 and features about `length` metres wide."""

    def __init__(self, rng: Random, length: float) -> None:
        self._values = rng.standard_normal((_CELLS, _CELLS))
        self._length, self._angle = length, rng.uniform(0, np.pi)

    def __call__(self, x: Array, y: Array) -> Array:
        x, y = turned(x / self._length, y / self._length, self._angle)
        i, j = np.floor(x).astype(np.intp), np.floor(y).astype(np.intp)
        u, v = (t * t * (3 - 2 * t) for t in (x - i, y - j))
        a, b, c, d = (
            self._values[(i + p) % _CELLS, (j + q) % _CELLS] for p in (0, 1) for q in (0, 1)
        )
        return np.asarray((a + v * (b - a)) * (1 - u) + (c + v * (d - c)) * u)


class Cliff:
    """A cliff along a contour of a noise field. With benches it is the side of a quarry."""

    def __init__(self, rng: Random, rises: Array) -> None:
        self._length = rng.uniform(50, 200) + 5 * rises.sum()
        self._line, self._level = Noise(rng, self._length), rng.normal(0, 0.5)
        self._bays, self._ragged = Noise(rng, log_uniform(rng, 5, 30)), rng.uniform(0, 1.7) ** 2
        self._fading, self._steady = Noise(rng, 90), rng.uniform(0.6, 2)
        self._faces, start = [], 0.0
        for rise in rises:
            run = rise * log_uniform(rng, 0.08, 1.5)
            self._faces.append((start, run, rise, Noise(rng, 70)))
            start += run + log_uniform(rng, 5, 45)

    def __call__(self, x: Array, y: Array) -> Array:
        across = (self._line(x, y) - self._level) * self._length + self._ragged * self._bays(x, y)
        z = sum(
            rise * np.clip((across + 7 * wander(x, y) - start) / run, 0, 1)
            for start, run, rise, wander in self._faces
        )
        middle = sum(rise for _, _, rise, _ in self._faces) / 2
        return np.asarray((z - middle) * np.clip(self._steady + self._fading(x, y), 0, 1))


class RetainingWall:
    """A step in a town's ground, with square corners. Somewhere a ramp may join both levels."""

    def __init__(self, rng: Random, angle: float, extent: float) -> None:
        self._angle = angle + rng.integers(4) * np.pi / 2
        self._corners = rng.uniform(-0.45, 0.45, (rng.integers(1, 4), 2)) * extent
        self._rise = log_uniform(rng, 1, 9) * rng.choice([-1, 1])
        self._run, self._ramps = log_uniform(rng, 0.05, 4), Noise(rng, 40)

    def __call__(self, x: Array, y: Array) -> Array:
        u, v = turned(x, y, self._angle)
        inside = np.max([np.minimum(u - a, v - b) for a, b in self._corners], axis=0)
        run = self._run + 40 * np.clip(self._ramps(x, y) - 0.6, 0, 1)
        return np.asarray(self._rise * np.clip(inside / run, 0, 1))


class Pit:
    """An open mine: a level floor with heaps, and level benches between sheer faces."""

    def __init__(self, rng: Random, centre: Array, surface: float, extent: float) -> None:
        self._centre, sides = centre, rng.integers(3, 8)
        self._bearings = (np.arange(sides) + rng.uniform(0, 0.7, sides)) * 2 * np.pi / sides
        self._reaches = log_uniform(rng, 0.03, 0.3) * extent * rng.uniform(0.4, 1.6, sides)
        self._bays = [(Noise(rng, length), length * rng.uniform(0, 0.3)) for length in (110, 30, 7)]
        rises = np.array([log_uniform(rng, 5, 38) for _ in range(rng.integers(1, 4))])
        self._floor = surface - rises.sum()
        self._faces, start = [], 0.0
        for rise in (*rises, 25, 25, 1000):  # The last ones cut into a hillside.
            run = rise * log_uniform(rng, 0.02, 0.35 if rng.random() < 0.75 else 1.6)
            self._faces.append((start, run, rise, Noise(rng, 90), rng.uniform(0, 22)))
            start += run + log_uniform(rng, 6, 60)
        self._heaps, self._heaped = Noise(rng, rng.uniform(12, 40)), rng.uniform(0, 3) ** 2

    def __call__(self, x: Array, y: Array) -> Array:
        """The height down to which the land is dug away."""
        sides = zip(self._bearings, self._reaches, strict=True)
        east, north = x - self._centre[0], y - self._centre[1]
        out = np.max([turned(east, north, bearing)[0] - reach for bearing, reach in sides], axis=0)
        out = out + sum(size * noise(x, y) for noise, size in self._bays)
        z = sum(
            rise * np.clip((out + size * wander(x, y) - start) / run, 0, 1)
            for start, run, rise, wander, size in self._faces
        )
        return np.asarray(self._floor + z + self._heaped * np.maximum(self._heaps(x, y) - 0.5, 0))


class Knoll:
    """A hilltop, a sea stack or a mesa. It stands above all around it, as a building does."""

    def __init__(self, rng: Random, extent: float) -> None:
        self._centre, self._angle = rng.uniform(-0.45, 0.45, 2) * extent, rng.uniform(0, np.pi)
        radius = log_uniform(rng, 7, max(0.3 * extent, 15))
        self._radii = radius * rng.uniform(0.6, 1.5, 2)
        self._rise, self._flank = min(radius * rng.uniform(0.25, 1.3), 70), rng.uniform(0.2, 1)
        self._bays, self._crags = Noise(rng, 0.8 * radius), Noise(rng, rng.uniform(2, 8))
        self._cragginess = rng.uniform(0, 1.1) ** 2

    def __call__(self, x: Array, y: Array) -> Array:
        u, v = turned(x - self._centre[0], y - self._centre[1], self._angle)
        out = np.hypot(u / self._radii[0], v / self._radii[1]) * (1 + 0.2 * self._bays(x, y))
        up = np.clip((1 - out) / self._flank, 0, 1)
        crags = self._cragginess * self._crags(x, y) * up * (4.3 - 4 * up)
        return np.asarray(self._rise * up * (2 - up) * (1 - 0.15 * out**2) + crags)


@dataclass(frozen=True)
class Relief:
    steepness: float = 0.08  # A typical slope, as rise over run.
    cliffs: int = 0  # In addition to the random ones.
    quarries: int = 0
    walls: int = 0
    pits: int = 0
    knolls: int = 0


class Land:
    def __init__(self, rng: Random, relief: Relief, extent: float) -> None:
        steepness = relief.steepness
        self.angle = rng.uniform(0, np.pi)  # Of the streets.
        self._slope = rng.normal(0, 0.6 * steepness, 2)
        lengths = (log_uniform(rng, 90, 250), log_uniform(rng, 25, 60), log_uniform(rng, 6, 15))
        shares = (0.6, rng.uniform(0.1, 0.5), rng.uniform(0, 0.3))
        self._hills = [
            (Noise(rng, n), n * s * steepness) for n, s in zip(lengths, shares, strict=True)
        ]
        self._hills.append(
            (Noise(rng, rng.uniform(1.2, 3)), rng.uniform(0, 0.04 + 0.15 * steepness))
        )
        cliffs = relief.cliffs + rng.poisson(0.5 + 4 * steepness)
        rises = [np.array([log_uniform(rng, 0.8, 4 + 45 * steepness)]) for _ in range(cliffs)]
        rises += [rng.uniform(3, 24, rng.integers(1, 5)) for _ in range(relief.quarries)]
        self._steps: list[Cliff | RetainingWall | Knoll] = [
            *(Cliff(rng, faces) for faces in rises),
            *(RetainingWall(rng, self.angle, extent) for _ in range(relief.walls)),
            *(Knoll(rng, extent) for _ in range(relief.knolls)),
        ]
        terraced = rng.random() < 0.35
        self._terrace = terraced * log_uniform(rng, 1, 3 + 30 * steepness), rng.uniform(0.03, 0.45)
        self._terraced = Noise(rng, 110)
        self._roads = [
            (
                rng.uniform(0, np.pi),
                rng.normal(0, 50),
                rng.normal(0, 0.001),
                rng.uniform(2, 14),
                rng.normal(0, 3.5),
            )
            for _ in range(rng.poisson(1.2))
        ]
        self._pits: list[Pit] = []
        for centre in rng.uniform(-0.4, 0.4, (relief.pits, 2)) * extent:
            surface = float(self.height(centre[:1], centre[1:])[0])
            self._pits.append(Pit(rng, centre, surface, extent))

    def height(self, x: Array, y: Array) -> Array:
        z = self._slope[0] * x + self._slope[1] * y
        for noise, size in self._hills[:2]:
            z = z + size * noise(x, y)
        if step := self._terrace[0]:
            level = np.floor(z / step)
            stepped = (
                level + np.clip((z / step - level - 0.5) / self._terrace[1] + 0.5, 0, 1)
            ) * step
            z = z + (stepped - z) * np.clip(0.5 + 4 * self._terraced(x, y), 0, 1)
        z = z + sum(each(x, y) for each in self._steps)
        for pit in self._pits:
            z = np.minimum(z, pit(x, y))
        rough = sum(size * noise(x, y) for noise, size in self._hills[2:])
        for (*_, lift), beside in zip(self._roads, self.from_roads(x, y), strict=True):
            share = np.clip(1 - beside / (1.5 * abs(lift) + 0.3), 0, 1)
            z, rough = z + lift * share, rough * (1 - share)
        return np.asarray(z + rough)

    def from_roads(self, x: Array, y: Array) -> list[Array]:
        """The distance to each road's edge, which is negative on it."""
        distances = []
        for angle, offset, bend, half_width, _ in self._roads:
            along, across = turned(x, y, angle)
            distances.append(np.abs(across - offset - bend * along**2) - half_width)
        return distances
