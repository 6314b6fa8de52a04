"""Simulate lidar, with each point's true class: sweeps of a street, or airborne surveys.

python samples/simulate.py street samples/street.npz
python samples/simulate.py survey surveys/ --count 200
"""

import argparse
import multiprocessing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from simulator import Sensor, random_scene, sweep
from survey_simulator import Flight, survey

FEWEST_POINTS = 3000  # A sensor that stands inside a hedge sees next to nothing.
FLIGHTS = {
    "survey": Flight.random,
    "difficult-survey": Flight.difficult,
    "mine": Flight.over_mine,
    "forest": Flight.over_forest,
    "halls": Flight.over_halls,
}


def write_random(kind: str, folder: Path, seed: int, index: int) -> None:
    rng = np.random.default_rng([seed, 1 + index])
    fields: dict[str, Any] = {"x": ()}
    while len(fields["x"]) < FEWEST_POINTS:
        if kind == "street":
            fields = sweep(random_scene(rng, fenced=0.35), Sensor.random(rng), rng)
        else:
            fields = survey(FLIGHTS[kind](rng), rng)
    np.savez(folder / f"{index:05}.npz", **fields)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["street", *FLIGHTS])
    parser.add_argument("output", type=Path)
    parser.add_argument("--count", type=int, help="fill a folder, with a random sensor for each")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--beams", type=int, default=Sensor.beams)
    parser.add_argument("--steps", type=int, default=Sensor.steps, help="rays for each beam")
    args = parser.parse_args()
    if args.count:
        args.output.mkdir(parents=True, exist_ok=True)
        with multiprocessing.Pool() as pool:
            pool.map(partial(write_random, args.kind, args.output, args.seed), range(args.count), 4)
        print(f"Wrote {args.count:,} clouds to {args.output}.")
        return
    rng = np.random.default_rng(args.seed)
    fields: dict[str, Any] = (
        sweep(random_scene(rng), Sensor(args.beams, args.steps), rng)
        if args.kind == "street"
        else survey(Flight(), rng)
    )
    np.savez_compressed(args.output, **fields)
    print(f"Wrote {len(fields['x']):,} points to {args.output}.")


if __name__ == "__main__":
    main()
