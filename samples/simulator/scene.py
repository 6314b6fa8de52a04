"""A street, from a town centre to a country road."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from simulator import objects
from simulator.solids import Random, Solid
from simulator.terrain import Terrain

REACH = 85.0  # Along the street, each way.
_AROUND_SENSOR = 3.2


class Scene:
    def __init__(self, terrain: Terrain) -> None:
        self.terrain = terrain
        self.solids: list[Solid] = []

    def place(
        self, parts: Iterable[Solid], x: float, side: int, beside: float, turn: float = 0.0
    ) -> None:
        """Add an object `beside` metres from the road, but not on a side street or the sensor."""
        terrain = self.terrain
        y = terrain.middle(x) + side * (terrain.half_width + beside)
        if beside > 0 and terrain.from_road(x, y) < 0.7 * min(beside, 9):
            return
        z, yaw = terrain.height(x, y), terrain.heading(x) + turn
        cos, sin, moved = math.cos(yaw), math.sin(yaw), []
        for solid in parts:
            u, v, w = solid.centre
            centre = (x + cos * u - sin * v, y + sin * u + cos * v, z + w)
            moved.append(replace(solid, centre=centre, yaw=solid.yaw + yaw))
        if abs(x) > _AROUND_SENSOR + 2 or abs(y) > _AROUND_SENSOR - 1:
            self.solids += moved


def _spots(rng: Random, spacing: float) -> Iterator[float]:
    yield from rng.uniform(-REACH, REACH, rng.poisson(2 * REACH / spacing)).tolist()


def _houses(scene: Scene, rng: Random, side: int, front: float, gap: float) -> None:
    x, planted = -REACH, max(rng.uniform(-2, 3), 0)
    while x < REACH:
        length, depth = rng.uniform(6, 24), rng.uniform(7, 14)
        turn = rng.normal(0, 0.4) if gap > 4 and rng.random() < 0.3 else 0
        beside = front + depth / 2 + rng.exponential(0.3 + gap / 3) + abs(turn) * length / 2
        scene.place(objects.house(rng, length, depth), x + length / 2, side, beside, turn)
        for _ in range(rng.poisson(planted)):  # Beds along the wall.
            plant = objects.bush(rng) if rng.random() < 0.6 else objects.hedge(rng, 4, 1.1, 0.08)
            before = beside - depth / 2 - rng.uniform(0.6, 2)
            scene.place(plant, x + rng.uniform(0, length), side, max(before, 1))
        x += length + rng.exponential(gap)


def _boundaries(scene: Scene, rng: Random, side: int, beside: float, rural: bool) -> None:
    """Plot by plot: a hedge, a fence, a wall, a rail or nothing."""
    x, open_share = -REACH, rng.uniform(0, 0.8)
    while x < REACH:
        pieces, kind = int(rng.integers(2, 9)), rng.random()
        height, density = rng.uniform(0.6, 2.9), 0.02 + rng.uniform(0, 0.48) ** 2
        fence = objects.Fence.random(rng)
        for piece in range(pieces if rng.random() > open_share else 0):
            at = x + 3 * piece
            if kind < 0.55:
                scene.place(objects.hedge(rng, 3.1, height, density), at, side, beside + 0.7)
            if kind > 0.8 and rural:
                scene.place(objects.guard_rail(3.05), at, side, 0.5)
            elif kind > 0.45:
                scene.place(fence.panel(rng, 3.05), at, side, beside)
        if rng.random() > open_share:  # Between two plots.
            between = objects.hedge(rng, 7, height, density) if kind < 0.55 else fence.panel(rng, 7)
            scene.place(between, x, side, beside + 3.6, math.pi / 2)
        x += 3 * pieces + rng.uniform(0, 5)


def _gardens(scene: Scene, rng: Random, side: int, beside: float) -> None:
    """Long fences close to the pavement, with plants that stand behind them and grow over them."""
    x = -REACH
    while x < REACH:
        pieces, fence = int(rng.integers(3, 14)), objects.Fence.random(rng)
        planted, density = rng.uniform(-0.3, 1.2), 0.02 + rng.uniform(0, 0.48) ** 2
        has_hedge, rise = rng.random() < 0.3, rng.uniform(0.2, 1.6)
        for at in (x + 3 * piece for piece in range(pieces)):
            scene.place(fence.panel(rng, 3.05), at, side, beside)
            if has_hedge:
                hedge = objects.hedge(rng, 3.1, fence.height + rise, density)
                scene.place(hedge, at, side, beside + 0.6)
            elif rng.random() < planted:
                scene.place(objects.bush(rng), at, side, beside + rng.uniform(0.6, 2))
            if rng.random() < planted / 4:  # Weeds at its foot.
                scene.place(objects.undergrowth(rng), at, side, beside + rng.uniform(0, 0.6))
        x += 3 * pieces + rng.exponential(2)


def _vehicles(scene: Scene, rng: Random, side: int, rural: bool) -> None:
    def vehicle() -> Iterator[Solid]:
        return objects.car(rng) if rng.random() < 0.92 else objects.lorry(rng)

    parked, across = rng.uniform(-0.3, 0.3 if rural else 0.9), rng.random() < 0.15
    beside = 2.5 if across else rng.uniform(-1.1, 0.6)
    for slot in range(-20, 21) if across else range(-11, 12):
        if rng.random() < parked:
            x = slot * (2.8 if across else 6) + rng.normal(0, 0.2)
            turn = across * math.pi / 2 + math.pi * rng.integers(2) + rng.normal(0, 0.04)
            scene.place(vehicle(), x, side, beside, turn)
    for x in _spots(rng, rng.uniform(25, 150)):
        lane = -rng.uniform(1.4, max(1.5, scene.terrain.half_width - 1.3))
        scene.place(vehicle(), x, side, lane, math.pi * (side > 0))
    for x in _spots(rng, 90 if rural else 35):  # In drives and yards.
        scene.place(vehicle(), x, side, 3.5 + rng.exponential(5), rng.normal(math.pi / 2, 0.5))


def _roadside(scene: Scene, rng: Random, side: int, rural: bool, fenced: bool) -> None:
    paved, terraced = scene.terrain.sides[side].paved, not rural and rng.random() < 0.35
    front = paved + (rng.uniform(0.2, 1.5) if terraced else rng.uniform(1.5, 25 if rural else 8))
    _houses(scene, rng, side, front, 60 if rural else 1.5 if terraced else rng.uniform(3, 14))
    _houses(scene, rng, side, front + rng.uniform(20, 35), 90 if rural else 12)
    if fenced and not terraced:
        _gardens(scene, rng, side, paved + rng.exponential(0.4))
    elif not terraced:
        _boundaries(scene, rng, side, paved + rng.exponential(0.7), rural)
    _vehicles(scene, rng, side, rural)
    green = rng.uniform(0.1, 0.5) if terraced else rng.uniform(0.3, 2.2)
    # Each with its spacing along the street, and its nearest and usual distance from the road.
    scattered: list[tuple[Callable[[Random], Iterator[Solid]], float, float, float]] = [
        (objects.tree, 7 / green, 0.6, 12),
        (objects.conifer, 40 / green, paved + 1.5, 8),
        (objects.thicket, (12 if rural else 120) / green, paved + 3, 7),
        (objects.shed, 200 if rural else 45, paved + 3.5, 6),
        (objects.bush, 5 / green, paved + 0.7, 7),
        (objects.undergrowth, 10 / green, paved + 0.8, 4),
        (objects.pole, 16, 0.3, 1.5),
        (objects.person, 150 if rural else 35, 0.3, 1.5),
        (objects.clutter, 90 if rural else 22, 0.6, 3),
    ]
    for make, spacing, nearest, usual in scattered:
        for x in _spots(rng, spacing):
            turn = rng.normal(0, 0.3) if rng.random() < 0.7 else rng.uniform(0, math.pi)
            scene.place(make(rng), x, side, nearest + rng.exponential(usual), turn)


def random_scene(rng: Random, fenced: float = 0) -> Scene:
    """`fenced` is the chance that gardens with long fences line a side of the street."""
    rural = rng.random() < 0.25
    scene = Scene(Terrain(rng, rural))
    for side in (-1, 1):
        _roadside(scene, rng, side, rural, fenced > 0 and rng.random() < fenced)
    return scene
