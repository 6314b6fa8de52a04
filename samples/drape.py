"""Lay pieces of real, labelled surveys in metres over simulated hills, cliffs and quarries.

python samples/drape.py tiles/*.laz -o draped/ --count 10
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from survey_simulator import draped

import spcli


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("surveys", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--count", type=int, default=1, help="pieces of each survey")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(args.seed)
    for path in args.surveys:
        cloud = spcli.read_cloud(path)
        for index in range(args.count):
            fields: dict[str, Any] = draped(cloud.xyz, cloud["classification"], rng)
            np.savez(args.output / f"{path.stem}_{index:03}.npz", **fields)
    print(f"Wrote {args.count * len(args.surveys):,} clouds to {args.output}.")


if __name__ == "__main__":
    main()
