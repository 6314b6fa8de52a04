"""The objects in a street. Each is made at the origin, on level ground, heading along x."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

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


def _slab(
    back: tuple[float, float], front: tuple[float, float], width: float, **surface: Any
) -> Solid:
    """A vehicle's panel between two points of its side view, each as (x, z)."""
    (x, z), (run, rise) = np.add(back, front) / 2, np.subtract(front, back)
    half, roll = (width / 2, math.hypot(run, rise) / 2, 0.02), math.atan2(rise, run)
    return Solid(BOX, (x, 0, z), half, VEHICLE, yaw=-math.pi / 2, roll=roll, **surface)


def car(rng: Random) -> Parts:
    """A saloon, a hatchback, an estate or a people carrier."""
    length, width = rng.uniform(3.4, 5), rng.uniform(1.55, 1.95)
    floor, waist = rng.uniform(0.15, 0.3), rng.uniform(0.8, 1.1)
    roof = waist + rng.uniform(0.45, 0.8)
    paint = {"dark": rng.uniform(0, 0.85) ** 2, "lumps": rng.uniform(0, 0.035)}
    yield part(BOX, (0, 0, floor), (length - 0.8, width, waist - floor - 0.05), VEHICLE, **paint)
    for end in (-1, 1):
        nose = (rng.uniform(0.9, 1.5), width, (waist - floor) * rng.uniform(0.65, 0.95))
        kind = CYLINDER if rng.random() < 0.6 else ELLIPSOID
        yield part(kind, (end * (length - nose[0]) / 2, 0, floor), nose, VEHICLE, **paint)
    tail = -length / 2 + (rng.uniform(0.6, 0.9) if rng.random() < 0.35 else 0.15)
    cowl, glass = length / 2 - rng.uniform(0.7, 1.3), rng.uniform(0.45, 0.95)
    rear, front = tail + rng.uniform(0.15, 0.65), cowl - rng.uniform(0.6, 0.9)
    yield _slab((tail, waist), (rear, roof), width * 0.78, clear=glass)
    yield _slab((front, roof), (cowl, waist), width * 0.78, clear=glass)
    middle, span = (rear + front) / 2, max(front - rear, 0.8)
    yield part(
        BOX, (middle, 0, waist), (span, width * 0.82, roof - waist - 0.05), VEHICLE, clear=glass
    )
    yield part(
        ELLIPSOID, (middle, 0, roof - 0.14), (span * 1.4, width * 0.92, 0.2), VEHICLE, **paint
    )
    for along, across in itertools.product((rear, middle, front), (-0.4 * width, 0.4 * width)):
        yield part(BOX, (along, across, waist), (0.14, 0.06, roof - waist - 0.05), VEHICLE)
    yield part(BOX, (middle, 0, waist - 0.1), (1.2, width * 0.6, 0.45), VEHICLE, free_path=1.0)
    yield from _wheels(length, width, 0.64)


def lorry(rng: Random) -> Parts:
    """A lorry, a van or a bus."""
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
    yield part(
        BOX,
        (0, 0, -2),
        (length, depth, height + 2),
        BUILDING,
        windows=windows,
        lumps=rng.uniform(0, 0.22) ** 2,
    )
    if rng.random() < 0.65:  # A pitched roof is a box on its edge.
        along_x = rng.random() < 0.6
        ridge, span = (length, depth) if along_x else (depth, length)
        half = (ridge / 2 - 0.02, span * 0.37, span * 0.37)
        yield Solid(BOX, (0, 0, height), half, BUILDING, yaw=0 if along_x else 1.571, roll=0.785)
        if rng.random() < 0.6:
            yield part(BOX, (0, 0, height - 0.2), (length + 1, depth + 1, 0.2), BUILDING)
    for _ in range(rng.integers(0, 9)):  # Steps, pipes, shutters and sills.
        x, y = rng.uniform(-0.5, 0.5) * length, rng.choice([-0.5, 0.5]) * depth
        size = rng.uniform([0.1, 0.1, 0.3], [1.6, 0.7, 2.8]).tolist()
        yield part(BOX, (x, y, rng.choice([-0.2, 0.9, 2.5])), (size[0], size[1], size[2]), BUILDING)
    for _ in range(rng.integers(0, 5)):  # Bays, porches, balconies and garages.
        x, y = rng.uniform(-0.5, 0.5) * length, rng.choice([-0.5, 0.5]) * depth
        foot = -1 if rng.random() < 0.5 else rng.uniform(2.2, max(2.3, height - 1))
        rise = rng.uniform(3.2, 4.5) if foot < 0 else rng.uniform(0.15, 1.2)
        yield part(BOX, (x, y, foot), (rng.uniform(1, 5), rng.uniform(0.4, 3), rise), BUILDING)


def shed(rng: Random) -> Parts:
    """A shed, a garage or a carport."""
    length, depth, height = rng.uniform(2.8, 9), rng.uniform(3, 7), rng.uniform(2.2, 3.2)
    inset = rng.uniform(0.05, 1.5) if rng.random() < 0.7 else depth / 2 - 0.1
    yield part(BOX, (0, 0, -1), (length - 0.3, depth - 2 * inset, height + 1), BUILDING)
    yield part(BOX, (0, 0, height - 0.3), (length + 0.2, depth, 0.3), BUILDING)
    for end in (-1, 1):
        yield part(BOX, (end * length / 2, 0, -1), (0.25, depth, height + 1), BUILDING)


def conifer(rng: Random) -> Parts:
    """A tree whose branches reach down to the ground."""
    height, density = rng.uniform(2, 14), rng.uniform(0.05, 0.6)
    for tier in range(4):
        wide = (0.6 + 0.3 * height) * (1 - tier / 4.5)
        foot, size = (0, 0, height * (tier / 4.5 - 0.05)), (wide, wide, height / 2.5)
        yield part(ELLIPSOID, foot, size, VEGETATION, free_path=density, lumps=0.03 * height)


def thicket(rng: Random) -> Parts:
    """The edge of a wood, or an overgrown bank."""
    length, height = rng.uniform(5, 18), rng.uniform(1, 7)
    for _ in range(rng.integers(3, 7)):
        foot = (rng.uniform(-0.5, 0.5) * length, rng.normal(0, 0.7), -0.4 * height)
        size = (rng.uniform(3, 8), rng.uniform(2.5, 5), height * rng.uniform(0.9, 1.6))
        yield part(ELLIPSOID, foot, size, VEGETATION, free_path=rng.uniform(0.08, 0.6), lumps=0.3)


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
    size, density = 0.5 + rng.exponential(1.1), 0.02 + rng.uniform(0, 0.6) ** 2
    for _ in range(rng.integers(1, 5)):
        x, y = rng.normal(0, 0.25 * size, 2)
        length, width, height = rng.uniform(0.6, 1.4, 3) * size
        foot = (x, y, -height * rng.uniform(0.1, 0.45))
        yield part(
            ELLIPSOID,
            foot,
            (length, width, height),
            VEGETATION,
            free_path=density,
            lumps=size * rng.uniform(0.02, 0.1),
        )


def undergrowth(rng: Random) -> Parts:
    length, width, height = rng.uniform(1.5, 7), rng.uniform(0.8, 3), rng.uniform(0.25, 0.9)
    size, density = (length, width, 2 * height), rng.uniform(0.15, 0.7)
    yield part(ELLIPSOID, (0, 0, -height), size, VEGETATION, free_path=density)


def hedge(rng: Random, length: float, height: float, density: float) -> Parts:
    width = rng.uniform(0.7, 1.2)
    leaves = {"free_path": density, "lumps": 0.03 + density * rng.uniform(0.2, 1)}
    yield part(BOX, (0, 0, -0.5), (length + 0.3, width, height + 0.5), VEGETATION, **leaves)
    for _ in range(rng.integers(0, 1 + int(24 * density))):  # A dense one is clipped.
        foot = (rng.uniform(-0.5, 0.5) * length, rng.normal(0, 0.15), rng.uniform(0, 0.5) * height)
        size = (rng.uniform(0.8, 2.5), width + rng.uniform(0.1, 0.8), height * rng.uniform(0.5, 1))
        yield part(ELLIPSOID, foot, size, VEGETATION, free_path=1.5 * density)


@dataclass(frozen=True)
class Fence:
    """Boards, slats or mesh. A thick fence that no ray passes is a garden wall."""

    height: float
    thickness: float
    clear: float
    plinth: float  # The height of the low wall that it stands on.
    post: float  # The width of a post.
    sag: float

    @classmethod
    def random(cls, rng: Random) -> "Fence":
        clear = 0 if rng.random() < 0.35 else rng.uniform(0.05, 0.85)
        return cls(
            height=rng.uniform(0.5, 1.5) if rng.random() < 0.6 else rng.uniform(1.5, 2.5),
            thickness=0.25 if not clear and rng.random() < 0.5 else rng.uniform(0.03, 0.1),
            clear=clear,
            plinth=rng.uniform(0.1, 0.6) * (rng.random() < 0.5),
            post=rng.uniform(0.3, 0.5) if rng.random() < 0.25 else rng.uniform(0.05, 0.14),
            sag=rng.uniform(0, 0.25) ** 2,
        )

    def panel(self, rng: Random, length: float) -> Parts:
        lean = {"roll": rng.normal(0, self.sag), "yaw": rng.normal(0, self.sag), "lumps": self.sag}
        size = (length, self.thickness, self.height + 0.5)
        yield part(BOX, (0, 0, -0.5), size, OTHER, clear=self.clear, **lean)
        yield part(BOX, (0, 0, -0.5), (length, 0.25, 0.5 + self.plinth), OTHER)
        yield part(BOX, (length / 2, 0, -0.5), (self.post, self.post, self.height + 0.6), OTHER)
        for share in (0.3, 0.88) if self.clear else ():  # Rails.
            yield part(BOX, (0, 0.04, share * self.height), (length, 0.05, 0.06), OTHER)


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
