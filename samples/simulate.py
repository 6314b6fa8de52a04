"""Make `street.npz`: one sweep of a simulated spinning lidar, with each point's true class.

    python samples/simulate.py samples/street.npz [--seed N] [--beams N] [--steps N]

Rays are cast from the origin into a street built of boxes, upright cylinders and ellipsoids.
x runs along the street, y to the left and z up, in metres.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Vector = tuple[float, float, float]

CLASSES = ("ground", "building", "vegetation", "vehicle", "other")
GROUND, BUILDING, VEGETATION, VEHICLE, OTHER = range(len(CLASSES))

ROAD_Z = -1.73
PAVEMENT_Z = ROAD_Z + 0.14
KERB_Y = 5.5
FARTHEST = 70.0
RANGE_NOISE = 0.01
DROPOUT = 0.02

# A kind of solid is the set of axes on which it is round.
Kind = tuple[int, ...]
BOX: Kind = ()
CYLINDER: Kind = (0, 1)
ELLIPSOID: Kind = (0, 1, 2)


@dataclass(frozen=True)
class Solid:
    round_axes: Kind
    centre: Vector
    half_size: Vector
    label: int
    reflectance: float
    free_path: float = 0.0  # How far a ray gets into foliage, on average.

    def cast(self, rays: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Each ray's distance to the solid (infinite if it misses), and the cosine of incidence."""
        # In these coordinates the solid is the unit cube, cylinder or sphere.
        start, heading = -np.divide(self.centre, self.half_size), rays / self.half_size
        entries, exits, normals = [], [], []
        for axis in (axis for axis in range(3) if axis not in self.round_axes):
            ends = (np.array([[-1], [1]]) - start[axis]) / heading[:, axis]
            entries.append(ends.min(axis=0))
            exits.append(ends.max(axis=0))
            normals.append(np.broadcast_to(np.eye(3)[axis], rays.shape))
        if self.round_axes:
            mask = np.isin(range(3), self.round_axes)
            a = (heading**2 * mask).sum(axis=1)
            b = (heading * start * mask).sum(axis=1)
            root = np.sqrt(b * b - a * ((start**2 * mask).sum() - 1))
            entries.append((-b - root) / a)
            exits.append((-b + root) / a)
            outward = (start + entries[-1][:, None] * heading) * mask / self.half_size
            normals.append(outward / np.linalg.norm(outward, axis=1, keepdims=True))
        distance = np.max(entries, axis=0) + rng.exponential(1, len(rays)) * self.free_path
        normal = np.array(normals)[np.argmax(entries, axis=0), np.arange(len(rays))]
        hit = (distance > 0) & (distance < np.min(exits, axis=0))
        return np.where(hit, distance, np.inf), np.abs((normal * rays).sum(axis=1))


def standing(kind: Kind, foot: Vector, size: Vector, label: int, reflectance: float) -> Solid:
    """A solid whose underside is centred on `foot`."""
    half = (size[0] / 2, size[1] / 2, size[2] / 2)
    return Solid(kind, (foot[0], foot[1], foot[2] + half[2]), half, label, reflectance)


def car(x: float, y: float, rng: np.random.Generator) -> Iterator[Solid]:
    length, paint = rng.uniform(3.9, 4.8), rng.uniform(0.15, 0.8)
    yield standing(BOX, (x, y, ROAD_Z + 0.25), (length, 1.8, 0.7), VEHICLE, paint)
    roof = (length * 0.55, 1.6, rng.uniform(0.45, 0.7))
    yield standing(BOX, (x - 0.2, y, ROAD_Z + 0.95), roof, VEHICLE, 0.1)
    for along in (-0.32 * length, 0.32 * length):
        for across in (-0.85, 0.85):
            yield standing(
                ELLIPSOID, (x + along, y + across, ROAD_Z), (0.66, 0.25, 0.66), VEHICLE, 0.05
            )


def tree(x: float, y: float, rng: np.random.Generator) -> Iterator[Solid]:
    trunk, radius = rng.uniform(1.8, 2.6), rng.uniform(1.3, 2.2)
    yield standing(CYLINDER, (x, y, PAVEMENT_Z), (0.35, 0.35, trunk + 1), VEGETATION, 0.3)
    centre = (x, y, PAVEMENT_Z + trunk + radius)
    yield Solid(ELLIPSOID, centre, (radius, radius, radius * 1.2), VEGETATION, 0.45, free_path=0.6)


def street_side(side: int, rng: np.random.Generator) -> Iterator[Solid]:
    yield standing(
        BOX, (0, side * (KERB_Y + 50), ROAD_Z), (200, 100, PAVEMENT_Z - ROAD_Z), GROUND, 0.35
    )
    x = -FARTHEST
    while x < FARTHEST:
        width, front = rng.uniform(9, 20), rng.uniform(11, 15)
        foot, size = (
            (x + width / 2, side * (front + 6), PAVEMENT_Z),
            (width, 12, rng.uniform(6, 15)),
        )
        yield standing(BOX, foot, size, BUILDING, rng.uniform(0.3, 0.7))
        bush = (x + rng.uniform(0, width), side * (front - 1), PAVEMENT_Z + 0.5)
        yield Solid(ELLIPSOID, bush, (rng.uniform(1, 3), 0.8, 0.9), VEGETATION, 0.5, free_path=0.15)
        x += width + rng.uniform(0, 7)
    for place in range(-63, 64, 7):
        x = place + rng.uniform(-0.8, 0.8)
        if rng.random() < 0.45:
            yield from car(x, side * (KERB_Y - 1.1), rng)
        if place % 14 == 0:
            yield from tree(x, side * (KERB_Y + 1.5), rng)
        elif place % 21 == 0:
            yield standing(
                CYLINDER, (x, side * (KERB_Y + 0.5), PAVEMENT_Z), (0.16, 0.16, 6), OTHER, 0.6
            )
        elif rng.random() < 0.5:  # Someone walking.
            yield standing(
                ELLIPSOID, (x, side * (KERB_Y + 3), PAVEMENT_Z), (0.4, 0.55, 1.75), OTHER, 0.25
            )


def street(rng: np.random.Generator) -> Iterator[Solid]:
    yield standing(BOX, (0, 0, ROAD_Z - 1), (200, 200, 1), GROUND, 0.2)
    yield from car(17, -0.4, rng)
    yield from car(-12, 1.6, rng)
    for side in (-1, 1):
        yield from street_side(side, rng)


def sweep(seed: int, beams: int, steps: int) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    solids = list(street(rng))
    elevation, azimuth = np.meshgrid(
        np.radians(np.linspace(6, -20, beams)),
        (np.arange(steps) + 0.5) * 2 * np.pi / steps,
        indexing="ij",
    )
    level = np.cos(elevation)
    rays = np.stack([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)], axis=-1)
    rays = rays.reshape(-1, 3)

    nearest = np.full(len(rays), np.inf)
    label, intensity = np.zeros(len(rays), np.uint8), np.zeros(len(rays))
    for solid in solids:
        with np.errstate(divide="ignore", invalid="ignore"):  # Rays that miss give NaN.
            distance, cosine = solid.cast(rays, rng)
        closer = distance < nearest
        nearest[closer], label[closer] = distance[closer], solid.label
        intensity[closer] = solid.reflectance * (0.5 + 0.5 * cosine[closer])

    returned = (nearest < FARTHEST) & (rng.random(len(rays)) > DROPOUT)
    ranges = nearest + rng.normal(0, RANGE_NOISE, len(rays))
    intensity = np.clip(intensity + rng.normal(0, 0.02, len(rays)), 0, 1)
    # Rounded as a sensor's are, which also keeps the file small.
    x, y, z = (np.round(rays[returned] * ranges[returned, None] * 512) / 512).astype(np.float32).T
    return {
        "x": x,
        "y": y,
        "z": z,
        "intensity": np.round(intensity[returned], 2).astype(np.float32),
        "time": np.zeros(len(x), np.float32),
        "ring": np.repeat(np.arange(beams, dtype=np.uint8), steps)[returned],
        "label": label[returned],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulate one lidar sweep of a street.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--beams", type=int, default=48)
    parser.add_argument("--steps", type=int, default=1200, help="rays for each beam")
    arguments = parser.parse_args()
    fields: dict[str, Any] = sweep(arguments.seed, arguments.beams, arguments.steps)
    np.savez_compressed(arguments.output, **fields)
    print(f"Wrote {len(fields['x']):,} points to {arguments.output}.")


if __name__ == "__main__":
    main()
