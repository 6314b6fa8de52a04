"""Built structures: houses, blocks, halls, bridges, walls and vehicles."""

from dataclasses import dataclass

import numpy as np

from survey_simulator.land import Array, Land, Noise, Random, log_uniform, turned

OTHER, BUILDING, BRIDGE = 1, 6, 17


@dataclass(frozen=True)
class Prism:
    """An upright box under a flat, sloping, gabled, hipped, vaulted or saw-tooth roof."""

    x: float
    y: float
    angle: float
    half_length: float
    half_width: float
    eaves: float  # Above sea level.
    code: int
    roof: str = "flat"
    pitch: float = 0.0
    has_walls: bool = True

    def top(self, along: Array, across: Array) -> Array:
        inwards = self.half_width - np.abs(across)
        match self.roof:
            case "gable":
                rise = inwards
            case "hip":
                rise = np.minimum(inwards, self.half_length - np.abs(along))
            case "vault":
                rise = (self.half_width**2 - across**2) / (2 * self.half_width)
            case "teeth":
                rise = across % min(8, self.half_width)
            case "ramp":
                rise = along
            case _:
                rise = across + self.half_width
        return np.asarray(self.eaves + self.pitch * rise)


def _ground(land: Land, x: Array, y: Array) -> list[float]:
    return [float(z) for z in land.height(np.asarray(x), np.asarray(y))]


def buildings(
    land: Land, extent: float, cover: float, halls: int, is_city: bool, rng: Random
) -> list[Prism]:
    """Lots on a turned grid, of which `cover` are built on, and perhaps a few very large halls.

    A city's buildings fill their lots, and most have flat roofs.
    """
    lot, angle = log_uniform(rng, 13, 55), land.angle
    steps = np.arange(-0.75 * extent, 0.75 * extent, lot)
    u, v = (
        side.ravel() + rng.normal(0, 0.1 * lot, side.size) for side in np.meshgrid(steps, steps)
    )
    x, y = turned(u, v, -angle)
    built = rng.random(len(x)) < cover * np.clip(1 + 1.5 * Noise(rng, 120)(x, y), 0, 2)
    built &= np.maximum(np.abs(x), np.abs(y)) < extent / 2 + lot
    for beside in land.from_roads(x, y):
        built &= beside > 0.3 * lot
    fill, storeys, flat = rng.uniform(0.22, 0.5), log_uniform(rng, 3, 14), rng.random()
    if is_city:
        fill, storeys, flat = rng.uniform(0.45, 0.7), rng.uniform(6, 22), rng.uniform(0.6, 1)
    sites = [
        (
            at_x,
            at_y,
            lot * fill * rng.uniform(0.6, 1.4),
            lot * fill * rng.uniform(0.45, 0.95),
            storeys * log_uniform(rng, 0.6, 1.7),
        )
        for at_x, at_y in zip(x[built], y[built], strict=True)
    ]
    by_chance = rng.poisson(0.5 + extent / 250) if cover and rng.random() < 0.6 else 0
    for _ in range(halls + by_chance):
        length = log_uniform(rng, 30 if halls else 18, 85)
        at_x, at_y = rng.uniform(-0.4, 0.4, 2) * extent
        sites = [s for s in sites if np.hypot(s[0] - at_x, s[1] - at_y) > 1.1 * length]
        sites.append((at_x, at_y, length, length * rng.uniform(0.3, 0.9), log_uniform(rng, 3, 22)))
    if not sites:
        return []
    parts = []
    for site, (floor, *corners) in zip(sites, _under(land, np.array(sites), angle), strict=True):
        if np.ptp(corners) > 14:  # Nobody builds across a cliff.
            continue
        turn = angle + rng.normal(0, 0.3) * (rng.random() < 0.3)
        floor = max(floor, max(corners) + rng.uniform(0.5, 2.5) - site[4])
        make = _complex if site[3] > 12 and rng.random() < 0.55 else _building
        parts += make(site, floor, turn, flat, rng)
    return parts


def _under(land: Land, sites: Array, angle: float) -> Array:
    """For each site, the ground's height at its centre and at its corners."""
    x, y, length, width = sites.T[:4, :, None]
    east, north = turned(length * [0, 1, 1, -1, -1], width * [0, 1, -1, 1, -1], -angle)
    return land.height(x + east, y + north)


def _complex(
    site: tuple[float, ...], floor: float, angle: float, flat: float, rng: Random
) -> list[Prism]:
    """Wings around a yard or side by side, or towers. Often a lower roof lies between them."""
    x, y, length, width, height = site
    half, height = min(rng.uniform(4, 9), 0.3 * width), max(height, rng.uniform(6, 14))
    match rng.choice(["yard", "comb", "towers"], p=[0.45, 0.35, 0.2]):
        case "yard":
            wings = [(0.0, side * (width - half), length, 0.0) for side in (-1, 1)]
            wings += [(side * (length - half), 0, width, np.pi / 2) for side in (-1, 1)]
            wings = wings[: rng.integers(3, 5)]
        case "comb":
            places = np.linspace(half - width, width - half, max(2, int(width / half / 1.6)))
            wings = [(0, place, length, 0) for place in places]
        case _:
            spots = rng.uniform(-0.6, 0.6, (rng.integers(1, 4), 2)) * [length, width]
            wings = [(u, v, half * rng.uniform(1, 2), 0) for u, v in spots]
            height *= rng.uniform(1, 2.5)
    parts, uneven = [], rng.uniform(0, 0.25)
    for along, across, span, turn in wings:
        east, north = turned(along, across, -angle)
        wing = (x + east, y + north, span, half, height * np.exp(rng.normal(0, uneven)))
        parts += _building(wing, floor, angle + turn, flat**0.5, rng)
    if rng.random() < 0.65:
        covered, low = length * rng.uniform(0.5, 1), rng.uniform(3.5, max(4, 0.7 * height))
        east, north = turned((length - covered) * rng.uniform(-1, 1), 0, -angle)
        size = (covered, width - half) if rng.random() < 0.5 else (width - half, covered)
        turn = 0 if size[0] == covered else np.pi / 2
        is_vaulted = rng.random() < 0.5
        hall = x + east, y + north, *size, rng.uniform(2.4, low) if is_vaulted else low
        parts += _building(hall, floor, angle + turn, flat, rng, is_vaulted)
    return parts


def _building(
    site: tuple[float, ...],
    floor: float,
    angle: float,
    flat: float,
    rng: Random,
    is_vaulted: bool = False,
) -> list[Prism]:
    x, y, length, width, height = site
    large, height = width > 11, max(height, 2.4)
    roof = str(
        rng.choice(
            ["gable", "vault", "vault", "teeth"] if large else ["gable", "gable", "hip", "shed"]
        )
    )
    pitch = rng.uniform(0.03, 0.45) if large or roof == "shed" else rng.uniform(0.25, 1.1)
    if is_vaulted:
        roof, pitch = "vault", rng.uniform(0.15, 0.8)
    elif rng.random() < (max(0.55, flat) if large else flat):
        roof, pitch = "flat", rng.uniform(0, 0.02)
    parts = [Prism(x, y, angle, length, width, floor + height, BUILDING, roof, pitch)]

    def add(along: float, across: float, size: Array, eaves: float, turn: float = 0) -> None:
        east, north = turned(along, across, -angle)
        shape = (roof, pitch) if size.min() > 2 and rng.random() < 0.6 else ("flat", 0.0)
        parts.append(
            Prism(x + east, y + north, angle + turn, size[0], size[1], eaves, BUILDING, *shape)
        )

    for _ in range(rng.poisson(1.2)):  # Wings, porches and garages.
        size = np.maximum(width * rng.uniform([0.5, 0.3], [1.3, 0.7]), 1.3)
        eaves = floor + max(2.3, height * rng.uniform(0.35, 1.25))
        add(length * rng.uniform(-1, 1), width * rng.choice([-1, 1]), size, eaves, np.pi / 2)
    for _ in range(min(rng.poisson(length * width * rng.uniform(0, 0.015)), 25)):  # On the roof.
        along, across = rng.uniform(-0.85, 0.85, 2) * [length, width]
        below = float(parts[0].top(np.array(along), np.array(across)))
        add(along, across, rng.uniform(0.3, 1 + width / 7, 2), below + log_uniform(rng, 0.3, 3))
    if roof == "flat" and rng.random() < 0.5:  # A parapet.
        top = floor + height + rng.uniform(0.3, 1.3)
        for side in (-1, 1):
            add(0, side * width, np.array([length, 0.2]), top)
            add(side * length, 0, np.array([0.2, width]), top)
    if large and rng.random() < 0.35 + 0.3 * is_vaulted:  # Rows of skylights or panels.
        rise, half = log_uniform(rng, 0.1, 1), log_uniform(rng, 0.15, 1.2)
        for across in np.arange(-0.8 * width, 0.8 * width, rng.uniform(3, 12)):
            below = float(parts[0].top(np.array(0), np.array(across)))
            add(0, across, np.array([0.8 * length, half]), below + rise)
    return parts


def furniture(land: Land, extent: float, cover: float, rng: Random) -> list[Prism]:
    """Parked vehicles, walls and bridges."""
    parts = []
    count = min(rng.poisson(extent**2 * (0.00003 + cover * rng.uniform(0, 0.0012))), 250)
    x, y = rng.uniform(-0.5, 0.5, (2, count)) * extent
    for at_x, at_y, floor in zip(x, y, _ground(land, x, y), strict=True):
        angle, kind = rng.uniform(0, np.pi), rng.random()
        if kind < 0.3:
            parts.append(
                Prism(
                    at_x, at_y, angle, rng.uniform(2, 12), 0.15, floor + rng.uniform(0.8, 2), OTHER
                )
            )
            continue
        size = (
            (rng.uniform(2.6, 7), 1.2, rng.uniform(2.2, 3.8)) if kind > 0.93 else (2.1, 0.9, 0.95)
        )
        for place in range(rng.geometric(0.4)):
            east, north = np.add(turned(0, 2.9 * size[1] * place, -angle), (at_x, at_y))
            parts.append(Prism(east, north, angle, size[0], size[1], floor + size[2], OTHER))
            parts.append(Prism(east, north, angle, 1.1, 0.75, floor + 1.45, OTHER))
    for _ in range(rng.poisson(extent / 500)):
        (at_x, at_y), angle = rng.uniform(-0.4, 0.4, 2) * extent, rng.uniform(0, np.pi)
        length = rng.uniform(12, 50)
        east, north = turned(np.array([-length, 0, length]), 0, -angle)
        first, middle, last = _ground(land, at_x + east, at_y + north)
        if (deck := (first + last) / 2) > middle + 2 and abs(
            pitch := (last - first) / (2 * length)
        ) < 0.12:
            parts.append(
                Prism(
                    at_x, at_y, angle, length, rng.uniform(2, 8), deck, BRIDGE, "ramp", pitch, False
                )
            )
    return parts
