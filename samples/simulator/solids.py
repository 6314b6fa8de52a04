"""The shapes that everything above the ground is built of, and where rays meet them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Vector = tuple[float, float, float]
Random = np.random.Generator

CLASSES = ("ground", "building", "vegetation", "vehicle", "other")
GROUND, BUILDING, VEGETATION, VEHICLE, OTHER = range(len(CLASSES))

# A kind of solid is the axes on which it is round.
Kind = tuple[int, ...]
BOX: Kind = ()
CYLINDER: Kind = (0, 1)
ELLIPSOID: Kind = (0, 1, 2)
ARCH: Kind = (0, 2)  # A cylinder that lies across the heading.


@dataclass(frozen=True)
class Solid:
    round_axes: Kind
    centre: Vector
    half_size: Vector
    label: int
    yaw: float = 0.0
    roll: float = 0.0
    free_path: float = 0.0  # How far a ray gets into foliage, on average.
    clear: float = 0.0  # The share of rays that pass, as through glass or between slats.
    dark: float = 0.0  # The share of rays that are absorbed, as by black paint.
    lumps: float = 0.0  # The depth of the dents in a hedge or a rough wall.
    windows: tuple[float, float, float] | None = None  # Their spacing, width and depth.

    def cast(self, origin: Array, rays: Array, rng: Random) -> Array:
        """The distance along each of the rays, [3, N], which is infinite where it misses."""
        cy, sy, cr, sr = (f(a) for a in (self.yaw, self.roll) for f in (math.cos, math.sin))
        turn = np.array([[cy, sy, 0], [-sy * cr, cy * cr, sr], [sy * sr, -cy * sr, cr]])
        # In these coordinates the solid is the unit cube, cylinder or sphere.
        half = np.array(self.half_size)[:, None]
        start, heading = turn / half @ (origin - self.centre), turn / half @ rays
        entry, leave = np.full(rays.shape[1], -np.inf), np.full(rays.shape[1], np.inf)
        for axis in {0, 1, 2}.difference(self.round_axes):
            middle, reach = -start[axis] / heading[axis], np.abs(1 / heading[axis])
            entry, leave = np.maximum(entry, middle - reach), np.minimum(leave, middle + reach)
        if curved := list(self.round_axes):
            a, b = (heading[curved] ** 2).sum(axis=0), start[curved] @ heading[curved]
            root = np.sqrt(b * b - a * ((start[curved] ** 2).sum() - 1))
            entry, leave = np.maximum(entry, (-b - root) / a), np.minimum(leave, (root - b) / a)
        hit = entry > 0
        if self.free_path:
            entry = entry + rng.exponential(self.free_path, len(entry))
        if self.lumps:
            waves = rng.normal(0, rng.uniform(2, 6), (4, 3)) @ (entry * rays) + rng.uniform(
                0, 7, (4, 1)
            )
            entry = entry + self.lumps * (1 + np.sin(waves).mean(axis=0) * 2).clip(0)
        if self.windows:
            entry = entry + _recess((start[:, None] + entry * heading + 1) * half, self, rng)
        if self.clear:
            hit &= rng.random(len(entry)) > self.clear
        distance: Array = np.where(hit & (entry < leave), entry, np.inf)
        return distance


def _recess(place: Array, solid: Solid, rng: Random) -> Array:
    """How much further a ray goes where a wall has a window. Some go on into the room."""
    assert solid.windows is not None
    spacing, width, depth = solid.windows
    storey = place[2] % 2.9
    inside = ((place[0] + place[1]) % spacing < width) & ((storey < 0.9) | (storey > 2.4))
    room = np.where(
        rng.random(len(storey)) < rng.uniform(0, 0.7),
        rng.uniform(1, 4) * rng.choice([1, 0.6], len(storey)),
        0,
    )
    recess: Array = (inside & (place[2] > 2)) * (depth + room)
    return recess
