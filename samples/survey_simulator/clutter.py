"""Power lines and noise, which are added to a finished survey, whether simulated or real."""

import numpy as np

from survey_simulator.land import Array, Noise, Random, log_uniform, turned

GROUND, LOW_NOISE, WIRE, TOWER, HIGH_NOISE = 2, 7, 14, 15, 18
RETURNS = ("return_number", "number_of_returns")
_CELL = 2.0  # In metres, of the grid on which wires are kept above roofs and crowns.

Points = dict[str, Array]


def with_clutter(points: Points, ground: Array, rng: Random, is_heavy: bool = False) -> Points:
    """Perhaps add power lines, low noise and high noise. `ground` is [3, n], on the bare earth.

    Heavy clutter has all three, and a line for every 35 m, so that most crops hold some.
    """
    xyz = np.array([points[axis] for axis in "xyz"])
    density = len(xyz.T) / len(np.unique(xyz[0] // 5 * 1e6 + xyz[1] // 5)) / 25
    added = [(np.zeros((3, 0)), 0)]
    lines = 1 + int(np.ptp(xyz[0]) / 35) if is_heavy else rng.choice(3, p=[0.55, 0.35, 0.1])
    for _ in range(lines):
        wires, towers = _power_line(ground, density, rng)
        added += [(wires[:, _is_clear(wires, xyz)], WIRE), (towers, TOWER)]
    if is_heavy or rng.random() < 0.6:
        added.append((_low_noise(ground, len(xyz.T), rng), LOW_NOISE))
    for _ in range(5 if is_heavy else int(rng.random() < 0.5)):
        added.append((_high_noise(xyz, rng), HIGH_NOISE))
    places = np.hstack([each for each, _ in added])
    codes = np.concatenate([np.full(len(each.T), code, np.uint8) for each, code in added])
    inside = ((places >= xyz.min(axis=1)[:, None]) & (places <= xyz.max(axis=1)[:, None]))[:2]
    # Most pulses go on past a wire, and low noise is a pulse's last return.
    goes_on = (codes != LOW_NOISE) & (rng.random(len(codes)) < rng.uniform(0.3 - is_heavy, 1))
    clutter = dict(zip("xyz", np.round(places, 2), strict=True)) | {
        "classification": codes,
        "return_number": np.ones(len(codes), np.uint8),
        "number_of_returns": (1 + goes_on).astype(np.uint8),
    }
    kept = inside.all(axis=0)
    return {name: np.concatenate([old, clutter[name][kept]]) for name, old in points.items()}


def heavily_cluttered(survey: Points, rng: Random) -> Points:
    ground = np.array([survey[axis][survey["classification"] == GROUND] for axis in "xyz"])
    points = with_clutter(survey, ground, rng, is_heavy=True)
    return points | {name: points[name] * survey[name].any() for name in RETURNS}


def _power_line(ground: Array, density: float, rng: Random) -> tuple[Array, Array]:
    """The returns from the wires, and from the lattice towers or poles, of one straight line."""
    is_tall = rng.random() < 0.6
    height = rng.uniform(18, 55) if is_tall else rng.uniform(7, 15)
    span, arm = height * rng.uniform(3, 7), height * log_uniform(rng, 0.03, 0.3 if is_tall else 0.2)
    angle, through = rng.uniform(0, np.pi), ground[:2, rng.integers(len(ground.T)), None]
    reach = np.ptp(ground[:2], axis=1).max() // span + 2
    stations = (np.arange(-reach, reach + 1) + rng.random() * (rng.random() < 0.5)) * span

    def placed(along: Array, across: Array, z: Array) -> Array:
        return np.vstack([through + turned(along, across, -angle), z])

    sites = placed(stations, 0 * stations, 0 * stations)
    feet = np.array([ground[2, np.hypot(*(ground[:2].T - s[:2]).T).argmin()] for s in sites.T])
    levels = height * (0.92 - 0.14 * np.arange(rng.choice([1, 1, 2, 3])))
    offsets = np.linspace(-arm, arm, rng.integers(2, 5))
    conductors = [(level, offset) for level in levels for offset in offsets]
    conductors += [(height, 0.0)] * (rng.random() < 0.4)  # An earth wire.
    sag, blur = height * rng.uniform(0.03, 0.35), log_uniform(rng, 0.01, 0.15)
    per_metre, wires = min(density * log_uniform(rng, 0.08, 1.5), 6), []
    for level, offset in conductors:
        along = rng.uniform(stations[0], stations[-1], rng.poisson(np.ptp(stations) * per_metre))
        share = (along - stations[0]) / span % 1
        z = np.interp(along, stations, feet) + level - 4 * sag * share * (1 - share)
        wires.append(placed(along, offset + 0 * z, z) + rng.normal(0, blur, (3, len(z))))

    per_tower = density * height * (rng.uniform(0.7, 3) if is_tall else rng.uniform(0.05, 0.3))
    tower = rng.integers(len(stations), size=rng.poisson(min(per_tower, 2500) * len(stations)))
    count, base = len(tower), height * rng.uniform(0.06, 0.13) * (is_tall and rng.random() < 0.8)
    z = height * rng.uniform(0.001, 1, count) ** 0.7
    # Each return is on a leg, on the bracing between two legs, or on a cross-arm.
    sides = rng.choice([-1.0, 1.0], (2, count))
    sides[rng.integers(2, size=count), np.arange(count)] *= rng.uniform(0, 1.6, count).clip(max=1)
    along, across = sides * (0.12 + base * (1 - 0.85 * z / height))
    on_arm = rng.random(count) < 0.3
    across = np.where(on_arm, rng.uniform(-arm, arm, count), across)
    z = np.where(on_arm, rng.choice(levels, count) + rng.random(count) * 0.03 * height, z)
    return np.hstack(wires), placed(stations[tower] + along, across, feet[tower] + z)


def _is_clear(wires: Array, xyz: Array) -> Array:
    """Whether each point of a wire is above everything that stands near it."""
    low = xyz[:2].min(axis=1)[:, None]
    cells = ((xyz[:2] - low) // _CELL).astype(np.intp)
    top = np.full(cells.max(axis=1) + 1, -np.inf)
    np.maximum.at(top, tuple(cells), xyz[2])
    under = ((wires[:2] - low) // _CELL).astype(np.intp).clip(0, cells.max(axis=1)[:, None])
    return np.asarray(wires[2] > top[tuple(under)] + 0.5)


def _low_noise(ground: Array, points: int, rng: Random) -> Array:
    """Multipath echoes: single ones, swarms, and mirror images of small surfaces."""
    count, depth = rng.poisson(points * log_uniform(rng, 1e-4, 6e-3)), log_uniform(rng, 1, 25)
    odds = np.exp(Noise(rng, log_uniform(rng, 5, 60))(*ground[:2]) * rng.uniform(0, 3))
    single = ground[:, rng.choice(len(odds), count, p=odds / odds.sum())]
    single[2] -= 0.7 + rng.exponential(depth, count)
    found = [single]
    for centre in ground.T[rng.integers(len(odds), size=rng.poisson(12 * rng.random() ** 2))]:
        radius, thickness = log_uniform(rng, 0.3, 3), log_uniform(rng, 0.03, 3)
        swarm = rng.normal(0, [radius, radius, thickness], (int(log_uniform(rng, 3, 50)), 3))
        swarm[:, 2] -= swarm[:, 2].max() + 1 + radius + rng.exponential(depth)
        found.append((centre + swarm).T)
    return np.hstack(found)


def _high_noise(xyz: Array, rng: Random) -> Array:
    """Birds, haze and wisps of cloud."""
    count = 1 + rng.poisson(len(xyz.T) * log_uniform(rng, 1e-4, 3e-3))
    below = xyz[:, rng.integers(len(xyz.T), size=count)]
    single = below + np.outer([0, 0, 1], 45 + rng.exponential(log_uniform(rng, 10, 500), count))
    found = [single]
    for centre in xyz.T[rng.integers(len(xyz.T), size=rng.poisson(0.8))]:
        radius, thickness = log_uniform(rng, 0.5, 15), log_uniform(rng, 0.2, 6)
        cloud = rng.normal(0, [radius, radius, thickness], (int(log_uniform(rng, 3, 400)), 3))
        found.append((centre + cloud + [0, 0, log_uniform(rng, 80, 1000)]).T)
    return np.hstack(found)


def perhaps_without_returns(points: Points, rng: Random) -> Points:
    """Many files number no returns, so two surveys in five get zeros."""
    if rng.random() < 0.6:
        return points
    return points | {name: 0 * points[name] for name in RETURNS}
