"""Sending a scanner's pulses down into a landscape, and recording their returns."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from survey_simulator.clutter import GROUND, Points, perhaps_without_returns, with_clutter
from survey_simulator.land import Array, Land, Noise, Random, Relief, log_uniform, turned
from survey_simulator.plants import Stand, stands
from survey_simulator.structures import BUILDING, Prism, buildings, furniture

LOW, MEDIUM, HIGH = 3, 4, 5
_MOST_EXTENT = 520


@dataclass(frozen=True)
class Flight:
    pulses: int = 60_000
    density: float = 4.0  # Pulses on a square metre.
    noise: float = 0.02
    thickness: float = (
        0.0  # Of the ground's layer of points: litter, and strips that do not quite agree.
    )
    returns: int = 3  # The most that a pulse gives.
    relief: Relief = field(default_factory=Relief)
    built: float = 0.35
    wooded: float = 0.15
    halls: int = 0  # Very large buildings, in addition to the random ones.
    is_city: bool = False

    @classmethod
    def random(cls, rng: Random) -> "Flight":
        density = log_uniform(rng, 0.15, 1.5) if rng.random() < 0.4 else log_uniform(rng, 1.5, 25)
        kind = rng.choice(["town", "village", "forest", "open"], p=[0.38, 0.27, 0.25, 0.1])
        built = {"town": rng.uniform(0.4, 1), "village": rng.uniform(0.05, 0.4)}.get(kind, 0)
        wooded = rng.uniform(0.4, 1.2) if kind == "forest" else rng.random() ** 2 * 0.5
        steep = rng.random() < (0.25 if kind == "town" else 0.55)
        thick = rng.random() < (0.4 if kind == "forest" else 0.15)
        steepness = rng.uniform(0.12, 0.6) if steep else log_uniform(rng, 0.005, 0.12)
        return cls(
            pulses=int(np.clip(density * 150**2, 45_000, 140_000)),
            density=density,
            noise=log_uniform(rng, 0.01, 0.04 if density > 3 else 0.12),
            thickness=thick * rng.uniform(0.1, 0.55),
            returns=int(rng.choice([1, 2, 3, 4])),
            relief=Relief(steepness, walls=rng.poisson(built)),
            built=built,
            wooded=wooded,
        )

    @classmethod
    def difficult(cls, rng: Random) -> "Flight":
        """A survey of a kind that the real training data lacks."""
        usual = cls.random(rng)
        kinds = {"city": 0.2, "hilltops": 0.28, "quarry": 0.17}
        kinds |= {"hillside town": 0.16, "terraced town": 0.19}
        changes: dict[str, Any] = {"wooded": rng.uniform(0, 0.3)}
        match rng.choice([*kinds], p=[*kinds.values()]):
            case "city":
                density, relief = log_uniform(rng, 0.5, 8), Relief(log_uniform(rng, 0.004, 0.05))
                changes |= {"is_city": True, "built": rng.uniform(0.8, 2), "thickness": 0}
            case "hilltops":
                density = log_uniform(rng, 0.3, 10)
                relief = Relief(log_uniform(rng, 0.02, 0.35), knolls=int(rng.integers(2, 6)))
                changes = {"wooded": rng.random() ** 2 * 0.7, "built": max(rng.normal(0, 0.1), 0)}
            case "quarry":
                density = log_uniform(rng, 0.12, 0.5 if rng.random() < 0.6 else 5)
                steepness = log_uniform(rng, 0.03, 0.4)
                relief = Relief(steepness, int(rng.integers(4)), int(rng.integers(1, 3)))
                changes = {"wooded": rng.random() ** 3 * 0.4, "built": max(rng.normal(0, 0.03), 0)}
            case "hillside town":
                density = log_uniform(rng, 0.4, 3)
                relief = Relief(rng.uniform(0.1, 0.45), cliffs=2, walls=rng.poisson(1.5))
                changes["built"] = rng.uniform(0.2, 0.8)
            case _:
                density = log_uniform(rng, 0.4, 4)
                relief = Relief(log_uniform(rng, 0.01, 0.1), walls=int(rng.integers(2, 6)))
                changes["built"] = rng.uniform(0.3, 0.9)
        pulses = int(np.clip(density * 120**2, 45_000, 200_000))
        return replace(usual, pulses=pulses, density=density, relief=relief, **changes)

    @classmethod
    def over_halls(cls, rng: Random) -> "Flight":
        """Very large roofs, which look much like ground."""
        density = log_uniform(rng, 0.5, 16)
        return replace(
            cls.random(rng),
            pulses=int(np.clip(density * 190**2, 45_000, 200_000)),
            density=density,
            noise=log_uniform(rng, 0.015, 0.05),
            thickness=0,
            relief=Relief(0.03, walls=rng.poisson(0.5)),
            built=0.4,
            wooded=rng.uniform(0, 0.3),
            halls=int(rng.integers(2, 6)),
        )

    @classmethod
    def over_forest(cls, rng: Random) -> "Flight":
        """Woodland whose ground is mostly a thick layer of points."""
        density = log_uniform(rng, 1.2, 9)
        return replace(
            cls.random(rng),
            pulses=45_000,
            density=density,
            thickness=(rng.random() < 0.85) * rng.uniform(0.25, 0.6),
            built=0,
            wooded=rng.uniform(0.1, 1),
        )

    @classmethod
    def over_mine(cls, rng: Random) -> "Flight":
        """Bare ground above sheer faces, which looks much like a roof."""
        density = log_uniform(rng, 0.13, 0.5 if rng.random() < 0.65 else 3)
        return replace(
            cls.random(rng),
            pulses=45_000,
            density=density,
            noise=log_uniform(rng, 0.02, 0.1),
            thickness=0,
            relief=Relief(log_uniform(rng, 0.02, 0.2), pits=int(rng.integers(1, 4))),
            built=max(rng.normal(-0.02, 0.05), 0),
            wooded=rng.random() ** 4 * 0.3,
        )


def survey(flight: Flight, rng: Random) -> Points:
    extent = min(np.sqrt(flight.pulses / flight.density), _MOST_EXTENT)
    land, (x, y) = Land(rng, flight.relief, extent), _pulses(flight, extent, rng)
    ground = land.height(x, y)
    z, code = ground.copy(), np.full(len(x), GROUND, np.uint8)
    prisms = buildings(land, extent, flight.built, flight.halls, flight.is_city, rng)
    prisms += furniture(land, extent, flight.built, rng)
    for prism in prisms:
        _meet(prism, x, y, z, code)
    roofs = code == BUILDING
    z[roofs] += _roughness(x[roofs], y[roofs], rng)
    walls = _walls(prisms, land, flight, rng)
    # Each part has x, y, z, the class and the pulse. A pulse's returns come in their order.
    parts = [(*walls, len(x) + np.arange(len(walls[0])))]

    # Pulses that are still on their way down, and those over paving, where little grows.
    open_, bare = np.full(len(x), flight.returns), z > ground
    for beside in land.from_roads(x, y):
        bare |= beside < 0
    for stand in stands(rng, flight.wooded):
        parts += _through(stand, x, y, ground, z, bare, open_, rng)
    soil = ~bare & (open_ > 0)
    if flight.thickness:
        z[soil] += thick_layer(soil.sum(), flight.thickness, rng)
    else:
        grass = np.clip(Noise(rng, log_uniform(rng, 3, 40))(x, y) + rng.normal(-0.7, 0.6), 0, 1)
        blades = (
            soil * grass * rng.uniform(0.2, 0.7) * rng.random(len(x)) * (rng.random(len(x)) < 0.6)
        )
        z, code = z + blades, np.where(blades > 0.12, _by_height(blades), code)
    arrived = (open_ > 0) & (Noise(rng, 45)(x, y) < rng.uniform(1.1, 4))  # Water returns nothing.
    parts.append((x[arrived], y[arrived], z[arrived], code[arrived], np.flatnonzero(arrived)))
    bare_earth, returns, numbers = np.array([x, y, ground]), np.zeros(len(x) + len(walls[0])), []
    for *_, pulses in parts:
        returns[pulses] += 1
        numbers.append(returns[pulses])
    x, y, z, code, pulses = map(np.concatenate, zip(*parts, strict=True))
    inside = np.maximum(np.abs(x), np.abs(y)) <= extent / 2
    jitter = rng.normal(0, flight.noise, (3, inside.sum())) * [[2], [2], [1]]
    x, y, z = np.round(np.stack([x, y, z])[:, inside] + jitter, 2)
    fields = {
        "classification": code,
        "return_number": np.concatenate(numbers),
        "number_of_returns": returns[pulses],
    }
    points = {"x": x, "y": y, "z": z} | {k: v[inside].astype(np.uint8) for k, v in fields.items()}
    return perhaps_without_returns(with_clutter(points, bare_earth, rng), rng)


def thick_layer(count: int, thickness: float, rng: Random) -> Array:
    """The heights of ground points in litter and stubble: even, or thinning out to both sides."""
    if rng.random() < 0.3:
        return np.asarray(rng.random(count) ** rng.uniform(1, 1.6) * thickness)
    shape = log_uniform(rng, 4, 40)
    return np.asarray((rng.gamma(shape, size=count) - shape) / shape**0.5 * thickness / 3)


def _pulses(flight: Flight, extent: float, rng: Random) -> tuple[Array, Array]:
    """The pulses' x and y, sorted by x: on scan lines or random, denser where strips overlap."""
    step, stretch = flight.density**-0.5 / 1.15, log_uniform(rng, 1, 2)
    sides = (np.arange(-0.72 * extent, 0.72 * extent, step * s) for s in (stretch, 1 / stretch))
    u, v = (side.ravel() for side in np.meshgrid(*sides))
    u, v = np.stack([u, v]) + rng.normal(0, step * log_uniform(rng, 0.05, 1), (2, len(u)))
    overlap = np.sin(u / rng.uniform(15, 60) + rng.uniform(0, 6)) > 0
    x, y = turned(u, v, rng.uniform(0, np.pi))
    kept = (np.maximum(np.abs(x), np.abs(y)) < extent / 2) & (
        overlap | (rng.random(len(u)) < rng.uniform(0.5, 1))
    )
    order = np.argsort(x[kept])
    return x[kept][order], y[kept][order]


def _meet(prism: Prism, x: Array, y: Array, z: Array, code: Array) -> None:
    reach = np.hypot(prism.half_length, prism.half_width)
    first, end = np.searchsorted(x, [prism.x - reach, prism.x + reach])
    near = first + np.flatnonzero(np.abs(y[first:end] - prism.y) < reach)
    along, across = turned(x[near] - prism.x, y[near] - prism.y, prism.angle)
    top = prism.top(along, across)
    hit = (
        (np.abs(along) < prism.half_length) & (np.abs(across) < prism.half_width) & (top > z[near])
    )
    z[near[hit]], code[near[hit]] = top[hit], prism.code


def _roughness(x: Array, y: Array, rng: Random) -> Array:
    """Some roofs have gravel or turf, or sag, so that not every roof is smooth."""
    fine, coarse = Noise(rng, log_uniform(rng, 0.4, 3)), Noise(rng, log_uniform(rng, 6, 30))
    bumps = fine(x, y) * log_uniform(rng, 0.01, 0.1) + coarse(x, y) * log_uniform(rng, 0.02, 0.4)
    return np.asarray(bumps * np.clip(Noise(rng, 70)(x, y) + rng.normal(0.3, 0.5), 0, 1))


def _walls(prisms: list[Prism], land: Land, flight: Flight, rng: Random) -> tuple[Array, ...]:
    """Slanting pulses meet the walls that face the aircraft, and their balconies and ledges."""
    slant, bearing = rng.uniform(0, 0.22), rng.uniform(0, 2 * np.pi)
    found = [np.zeros((5, 0))]
    walled = [prism for prism in prisms if prism.has_walls]
    floors = land.height(*(np.array([getattr(p, axis) for p in walled]) for axis in "xy"))
    for prism, floor in zip(walled, floors, strict=True):
        length, width = prism.half_length, prism.half_width
        area = 4 * (length + width) * max(prism.eaves - floor, 0)
        storeys = int((prism.eaves - floor) // 3)
        ledge = rng.uniform(0.2, 1.5) if storeys > 1 and rng.random() < 0.35 else 0
        count = rng.poisson(area * flight.density * (slant / 3 + ledge * rng.uniform(0.02, 0.15)))
        share, jut = rng.random(count), ledge * rng.random(count)
        if ledge:
            share = (
                rng.integers(1, storeys, count) / storeys + share * rng.uniform(0, 0.2) / storeys
            )
        side, place = rng.choice([-1, 1], count), rng.uniform(-1, 1, count)
        long = rng.random(count) < length / (length + width)
        along, across = np.where(
            long, [place * length, side * (width + jut)], [side * (length + jut), place * width]
        )
        east, north = turned(along, across, -prism.angle)
        seen = turned(east, north, bearing)[0] > -0.3 * width
        rows = (prism.x + east, prism.y + north, share, [prism.eaves] * count, [prism.code] * count)
        found.append(np.array(rows)[:, seen])
    x, y, share, eaves, code = np.concatenate(found, axis=1)
    order = np.argsort(x)
    x, y, share, eaves, code = (values[order] for values in (x, y, share, eaves, code))
    ground = land.height(x, y)
    z, roofs = ground + share * (eaves - ground), ground.copy()
    for prism in prisms:
        _meet(prism, x, y, roofs, np.zeros(len(x), np.uint8))
    shown = (z > ground + 0.15) & ((z > roofs) | (np.abs(roofs - eaves) < 0.6))
    return x[shown], y[shown], z[shown], code[shown]


def _through(
    stand: Stand,
    x: Array,
    y: Array,
    ground: Array,
    solid: Array,
    bare: Array,
    open_: Array,
    rng: Random,
) -> list[tuple[Array, ...]]:
    """The returns from one layer of foliage. Each is taken off its pulse's count in `open_`."""
    top, bottom = stand.crowns(x, y)
    bottom = np.maximum(bottom, solid - ground)
    # Crowns hang over low roofs and over roads, but nothing grows on them.
    inside = (top > bottom + 0.1) & (
        ~bare
        | ((top > bottom + 3) & (top > 6) & (solid - ground < 7) & (Noise(rng, 9)(x, y) > 0.6))
    )
    parts: list[tuple[Array, ...]] = []
    softness = stand.softness
    for _ in range(3):
        height = top - rng.exponential(softness, len(x)) * (top - bottom + 0.3)
        hit = (
            inside
            & (open_ > 0)
            & (rng.random(len(x)) < stand.opacity)
            & (height > 0.5 * bottom + 0.15)
        )
        hit &= ground + height > solid + 0.15
        aside = rng.normal(0, 0.02, (2, hit.sum())) * height[hit]
        place = x[hit] + aside[0], y[hit] + aside[1], (ground + height)[hit]
        parts.append((*place, _by_height(height[hit]), np.flatnonzero(hit)))
        open_[hit] = np.where(rng.random(hit.sum()) < 0.45 * stand.opacity, 0, open_[hit] - 1)
        top, softness = np.where(hit, height - 1.2, top), 0.35  # A receiver needs time to recover.
        inside &= hit & (top > bottom)
    return parts


def _by_height(height: Array) -> Array:
    return np.array([LOW, MEDIUM, HIGH], np.uint8)[np.searchsorted([0.5, 1.5], height)]
