"""Make `street.npz`: one sweep of a simulated spinning lidar, with each point's true class.

python samples/simulate.py samples/street.npz [--seed N] [--beams N] [--steps N]
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from simulator import Sensor, random_scene, sweep


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulate one lidar sweep of a street.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--beams", type=int, default=Sensor.beams)
    parser.add_argument("--steps", type=int, default=Sensor.steps, help="rays for each beam")
    arguments = parser.parse_args()
    rng, sensor = np.random.default_rng(arguments.seed), Sensor(arguments.beams, arguments.steps)
    fields: dict[str, Any] = sweep(random_scene(rng), sensor, rng)
    np.savez_compressed(arguments.output, **fields)
    print(f"Wrote {len(fields['x']):,} points to {arguments.output}.")


if __name__ == "__main__":
    main()
