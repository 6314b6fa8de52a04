"""What stands in a street. Each thing is made at the origin, on level ground, heading along x."""

from collections.abc import Iterator
from typing import Any

from simulator.solids import (
    ARCH,
    BOX,
    BUILDING,
    CYLINDER,
    ELLIPSOID,
    OTHER,
    VEGETATION,
    VEHICLE,
    Kind,
    Random,
    Solid,
    Vector,
)

Parts = Iterator[Solid]


def part(kind: Kind, foot: Vector, size: Vector, label: int, **surface: Any) -> Solid:
    """A solid whose underside is centred on `foot`."""
    half = (size[0] / 2, size[1] / 2, size[2] / 2)
    return Solid(kind, (foot[0], foot[1], foot[2] + half[2]), half, label, **surface)


def _wheels(length: float, width: float, size: float) -> Parts:
    for along in (-0.31 * length, 0.31 * length):
        for across in (0.12 - width / 2, width / 2 - 0.12):
            yield part(ARCH, (along, across, 0), (size, 0.22, size), VEHICLE, clear=0.1)


def car(rng: Random) -> Parts:
    length, width = rng.uniform(3.5, 4.9), rng.uniform(1.6, 1.95)
    floor, waist = rng.uniform(0.15, 0.3), rng.uniform(0.8, 1.1)
    roof, dark = waist + rng.uniform(0.45, 0.75), rng.uniform(0, 0.5) ** 2
    body = (length - 0.7, width, waist - floor - 0.1)
    yield part(BOX, (0, 0, floor), body, VEHICLE, clear=dark, free_path=0.02)
    for end in (-1, 1):
        nose = (1.3, width * 1.08, (waist - floor) * 1.1)
        yield part(ELLIPSOID, (end * (length / 2 - 0.6), 0, floor - 0.02), nose, VEHICLE)
    cabin, back = length * rng.uniform(0.65, 0.85), -length * rng.uniform(0.03, 0.1)
    rise, glass = roof - waist + 0.15, rng.uniform(0.2, 0.8)
    dome = (cabin, width * 0.85, 2 * rise)
    yield part(ARCH, (back, 0, roof - 2 * rise), dome, VEHICLE, clear=glass)
    yield part(ELLIPSOID, (back, 0, roof - 0.2), (cabin * 0.7, width * 0.9, 0.22), VEHICLE)
    yield part(BOX, (back, 0, waist - 0.1), (1.2, width * 0.6, 0.4), VEHICLE, free_path=0.8)
    yield from _wheels(length, width, 0.64)


def lorry(rng: Random) -> Parts:
    """Also a van or a bus."""
    length = rng.uniform(4.8, 6.5) if rng.random() < 0.65 else rng.uniform(7, 13)
    width, floor = min(2.55, 1.3 + length / 8), rng.uniform(0.25, 0.3 + length / 16)
    height = min(3.7, length * rng.uniform(0.36, 0.46))
    yield part(BOX, (-0.6, 0, floor), (length - 1.2, width, height - floor), VEHICLE)
    yield part(ARCH, (length / 2 - 1.2, 0, 0.25), (2.4, width, height * 0.8), VEHICLE, clear=0.2)
    yield from _wheels(length, width, 0.5 + length / 25)


def house(rng: Random, length: float, depth: float) -> Parts:
    height = rng.uniform(2.6, 7) if rng.random() < 0.6 else rng.uniform(7, 25)
    spacing = rng.uniform(2, 5)
    windows = spacing, spacing * rng.uniform(0, 0.6), rng.uniform(0.08, 0.35)
    yield part(BOX, (0, 0, -2), (length, depth, height + 2), BUILDING, windows=windows)
    if rng.random() < 0.65:  # A pitched roof is a box on its edge.
        along_x = rng.random() < 0.6
        ridge, span = (length, depth) if along_x else (depth, length)
        half = (ridge / 2 - 0.02, span * 0.37, span * 0.37)
        yield Solid(BOX, (0, 0, height), half, BUILDING, yaw=0 if along_x else 1.571, roll=0.785)
    for _ in range(rng.integers(0, 5)):  # Bays, porches, balconies and garages.
        x, y = rng.uniform(-0.5, 0.5) * length, rng.choice([-0.5, 0.5]) * depth
        foot = -1 if rng.random() < 0.5 else rng.uniform(2.2, max(2.3, height - 1))
        rise = rng.uniform(3.2, 4.5) if foot < 0 else rng.uniform(0.15, 1.2)
        yield part(BOX, (x, y, foot), (rng.uniform(1, 5), rng.uniform(0.4, 3), rise), BUILDING)


def tree(rng: Random) -> Parts:
    trunk, radius = rng.uniform(1, 4.5), rng.uniform(0.8, 4)
    girth, density = 0.06 + radius * rng.uniform(0.05, 0.17), rng.uniform(0.25, 1.6)
    stem = (girth, girth, trunk + radius + 0.5)
    yield part(CYLINDER, (0, 0, -0.5), stem, VEGETATION, roll=rng.normal(0, 0.04))
    for _ in range(rng.integers(2, 7)):
        x, y = rng.normal(0, 0.35 * radius, 2)
        wide, tall = rng.uniform(0.7, 1.6, 2) * radius
        foot = (x, y, trunk + rng.uniform(-0.2, 1.2) * radius)
        yield part(ELLIPSOID, foot, (wide, wide, tall), VEGETATION, free_path=density)


def bush(rng: Random) -> Parts:
    size, density = 0.5 + rng.exponential(1.1), rng.uniform(0.06, 0.4)
    for _ in range(rng.integers(1, 5)):
        x, y = rng.normal(0, 0.25 * size, 2)
        length, width, height = rng.uniform(0.6, 1.4, 3) * size
        foot = (x, y, -height * rng.uniform(0.1, 0.45))
        yield part(ELLIPSOID, foot, (length, width, height), VEGETATION, free_path=density)


def undergrowth(rng: Random) -> Parts:
    length, width, height = rng.uniform(1.5, 7), rng.uniform(0.8, 3), rng.uniform(0.25, 0.9)
    size, density = (length, width, 2 * height), rng.uniform(0.15, 0.7)
    yield part(ELLIPSOID, (0, 0, -height), size, VEGETATION, free_path=density)


def hedge(rng: Random, length: float, height: float, density: float) -> Parts:
    width = rng.uniform(0.7, 1.2)
    yield part(BOX, (0, 0, -0.5), (length, width, height + 0.5), VEGETATION, free_path=density)
    for _ in range(rng.integers(0, 5)):
        foot = (rng.uniform(-0.5, 0.5) * length, rng.normal(0, 0.15), rng.uniform(0, 0.5) * height)
        size = (rng.uniform(0.8, 2.5), width + rng.uniform(0.1, 0.8), height * rng.uniform(0.5, 1))
        yield part(ELLIPSOID, foot, size, VEGETATION, free_path=1.5 * density)


def fence(length: float, height: float, clear: float) -> Parts:
    """With nothing clear it is a garden wall."""
    size = (length, 0.05 if clear else 0.25, height + 0.5)
    yield part(BOX, (0, 0, -0.5), size, OTHER, clear=clear)
    yield part(BOX, (length / 2, 0, -0.5), (0.12, 0.12, height + 0.6), OTHER)


def guard_rail(length: float) -> Parts:
    yield part(BOX, (0, 0, 0.42), (length, 0.1, 0.32), OTHER)
    yield part(BOX, (0, 0, -0.3), (0.1, 0.1, 0.9), OTHER)


def pole(rng: Random) -> Parts:
    height, girth = (
        rng.uniform(0.8, 3) if rng.random() < 0.6 else rng.uniform(4, 9),
        rng.uniform(0.06, 0.22),
    )
    yield part(CYLINDER, (0, 0, -0.3), (girth, girth, height + 0.3), OTHER)
    if height > 2:
        plate = (0.05, rng.uniform(0.3, 1.1), rng.uniform(0.3, 0.9))
        yield part(BOX, (0, 0, height - 0.4), plate, OTHER)


def person(rng: Random) -> Parts:
    height, stride = rng.uniform(1.4, 1.9), rng.uniform(0, 0.25)
    for side in (-1, 1):
        yield part(CYLINDER, (side * stride, side * 0.1, 0), (0.16, 0.16, height / 2), OTHER)
    yield part(ELLIPSOID, (0, 0, height * 0.4), (0.32, 0.52, height * 0.5), OTHER)
    yield part(ELLIPSOID, (0, 0, height - 0.25), (0.2, 0.18, 0.25), OTHER)


def clutter(rng: Random) -> Parts:
    """A bin, a cabinet, a bench or a bicycle."""
    size = (rng.uniform(0.4, 1.7), rng.uniform(0.2, 0.8), rng.uniform(0.5, 1.4))
    clear = rng.uniform(0.3, 0.7) if size[1] < 0.35 else 0
    yield part(BOX if rng.random() < 0.7 else CYLINDER, (0, 0, -0.05), size, OTHER, clear=clear)
