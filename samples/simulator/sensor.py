"""Casting one turn of a lidar's rays into a scene."""

import math
from dataclasses import dataclass

import numpy as np

from simulator.scene import Scene
from simulator.solids import CLASSES, GROUND, Array, Random, Solid
from simulator.terrain import Terrain

_TERRAIN_SAMPLES = 300
_REFLECTANCE = np.array([0.25, 0.5, 0.4, 0.3, 0.45])  # By class.


@dataclass(frozen=True)
class Sensor:
    beams: int = 48
    steps: int = 1200  # Rays of each beam.
    lowest: float = -20.0  # Degrees.
    highest: float = 8.0
    bunching: float = 1.0  # Above 1, beams lie closer together near the horizon.
    height: float = 1.73
    farthest: float = 70.0
    noise: float = 0.01
    miscalibration: float = 0.0  # The deviation of each beam's range offset.
    misalignment: float = 0.0  # The deviation of each beam's azimuth offset, in radians.
    mixing: float = 0.0  # The share of rays at an edge whose range is between both surfaces'.
    dropout: float = 0.02

    @classmethod
    def random(cls, rng: Random) -> "Sensor":
        beams = int(rng.choice([16, 32, 32, 40, 64, 64, 64, 64, 64, 128]))
        return cls(
            beams=beams,
            steps=int(rng.uniform(900, 1300) if beams > 64 else rng.triangular(900, 2100, 2200)),
            lowest=rng.uniform(-31, -15),
            highest=rng.uniform(1.8, 4) if rng.random() < 0.6 else rng.uniform(4, 22),
            bunching=1 if rng.random() < 0.4 else rng.uniform(1, 1.8),
            height=rng.uniform(1.5, 2.3) if rng.random() < 0.75 else rng.uniform(0.5, 3.5),
            farthest=rng.uniform(50, 100),
            noise=rng.uniform(0.004, 0.032),
            miscalibration=rng.uniform(0, 0.045),
            misalignment=rng.uniform(0, 0.06) ** 2,
            mixing=rng.uniform(0, 0.7),
            dropout=rng.uniform(0, 0.4) ** 2,
        )

    def elevations(self) -> Array:
        ends = (
            math.copysign(abs(end) ** (1 / self.bunching), end)
            for end in (self.lowest, self.highest)
        )
        even = np.linspace(next(ends), next(ends), self.beams)
        angles: Array = np.radians(np.sign(even) * np.abs(even) ** self.bunching)
        return angles


def _to_ground(terrain: Terrain, sensor: Sensor, eye: float, azimuth: Array, rng: Random) -> Array:
    """The range to the ground, [beams, steps]: where it first rises above each ray."""
    elevation, radii = sensor.elevations(), np.geomspace(0.7, sensor.farthest, _TERRAIN_SAMPLES)
    x, y = (np.outer(side(azimuth), radii).astype(np.float32) for side in (np.cos, np.sin))
    height, grass = terrain.survey(x, y)
    slopes, aims = (height - eye) / radii, np.tan(elevation)
    horizon = np.maximum.accumulate(slopes, axis=1)
    after = np.array([np.searchsorted(row, aims) for row in horizon]).T
    lands = (after > 0) & (after < len(radii))
    after, steps, aims = np.clip(after, 1, len(radii) - 1), np.arange(len(azimuth)), aims[:, None]
    above, below = ((aims - slopes[steps, at]) * radii[at] for at in (after - 1, after))
    radius = radii[after - 1] + (radii[after] - radii[after - 1]) * above / (above - below)
    blades = np.minimum(rng.exponential(1, radius.shape), 3) * grass[steps, after]
    radius -= blades / np.maximum((above - below) / (radii[after] - radii[after - 1]), 0.05)
    distances: Array = np.where(lands, radius / np.cos(elevation)[:, None], np.inf)
    return distances


def _rays_towards(solid: Solid, origin: Array, elevation: Array, steps: int) -> Array:
    """The indices of the rays that may hit the solid, by its bounding cylinder."""
    (x, y, z), (length, width, height) = solid.centre - origin, solid.half_size
    width, height = (width + abs(solid.roll) * height, height + abs(solid.roll) * width)
    radius, distance = math.hypot(length, width), math.hypot(x, y)
    spread = math.asin(radius / distance) if distance > radius else math.pi
    first, last = ((math.atan2(y, x) + s * spread) / (2 * math.pi) * steps for s in (-1, 1))
    columns = np.arange(math.floor(first) - 1, math.ceil(last) + 1)[:steps] % steps
    reaches = max(distance - radius, 0.01), distance + radius
    angles = [math.atan2(z + up * height, reach) for up in (-1, 1) for reach in reaches]
    beams = np.flatnonzero((elevation >= min(angles)) & (elevation <= max(angles)))
    return (beams[:, None] * steps + columns).ravel()


def sweep(scene: Scene, sensor: Sensor, rng: Random) -> dict[str, Array]:
    """The points, with the sensor at the origin, and the true class of each."""
    origin = np.array([0, 0, scene.terrain.height(0, 0) + sensor.height])
    elevation = sensor.elevations()
    azimuth = (np.arange(sensor.steps) + 0.5) * 2 * np.pi / sensor.steps
    level, rise = np.cos(elevation)[:, None], np.repeat(np.sin(elevation), sensor.steps)
    rays = np.stack([(level * np.cos(azimuth)).ravel(), (level * np.sin(azimuth)).ravel(), rise])

    with np.errstate(divide="ignore", invalid="ignore"):  # Rays that miss give NaN.
        nearest = _to_ground(scene.terrain, sensor, origin[2], azimuth, rng).ravel()
        label = np.full(len(nearest), GROUND, np.uint8)
        dark = np.zeros(len(nearest))
        for solid in sorted(scene.solids, key=lambda solid: math.hypot(*solid.centre[:2])):
            chosen = _rays_towards(solid, origin, elevation, sensor.steps)
            hidden_within = math.hypot(*solid.centre[:2]) - math.hypot(*solid.half_size)
            if len(chosen := chosen[nearest[chosen] > hidden_within]):
                distance = solid.cast(origin, rays[:, chosen], rng)
                closer = distance < nearest[chosen]
                nearest[chosen[closer]], label[chosen[closer]] = distance[closer], solid.label
                dark[chosen[closer]] = solid.dark
        step = np.roll(nearest, 1) - nearest
        mixed = (np.abs(step) < 1) & (rng.random(len(step)) < sensor.mixing)
        nearest[mixed] += step[mixed] * rng.uniform(0, 0.5, mixed.sum())

    # The ground is met at a glancing angle, so it fades sooner than the rest.
    fading = np.where(label == GROUND, rng.uniform(0.45, 1.2), 1.3) * sensor.farthest
    returned = (nearest < sensor.farthest) & (nearest < fading * rng.uniform(0.7, 1.1, len(label)))
    kept = np.flatnonzero(returned & (rng.random(len(label)) > np.maximum(sensor.dropout, dark)))
    ring, label = kept // sensor.steps, label[kept]
    errors = rng.normal(0, sensor.noise, len(kept))
    errors += rng.normal(0, sensor.miscalibration, sensor.beams)[ring]
    x, y, z = rays[:, kept] * (nearest[kept] + errors)
    turn = rng.normal(0, sensor.misalignment, sensor.beams)[ring]
    # Rounded as a sensor's are, which also keeps files small.
    x, y, z = (np.round(np.stack([x - turn * y, y + turn * x, z]) * 512) / 512).astype(np.float32)
    reflectance = (_REFLECTANCE + rng.normal(0, 0.05, len(CLASSES)))[label]
    intensity = np.clip(reflectance + rng.normal(0, 0.04, len(kept)), 0, 1)
    return {
        "x": x,
        "y": y,
        "z": z,
        "intensity": np.round(intensity, 2).astype(np.float32),
        "time": np.zeros(len(x), np.float32),
        "ring": ring.astype(np.uint8),
        "label": label,
    }
