"""How often `diff` names the right cause, or a false one, for a fault in a random network.

python benchmarks/planted_faults.py --seed 7 --cases 200
"""

import argparse
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.faults import outcome, planted  # type: ignore[import-not-found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=200)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*the config does not use")  # A skipped layer's weights.
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for index in range(options.cases):
            case = planted([options.seed, index])
            result, first = outcome(case)
            counts[result] += 1
            if result != "found":
                print(
                    f"{index}: {result}: {case.fault} in {case.layer}",
                    first and first.mends,
                    flush=True,
                )
    print(", ".join(f"{counts[result]} {result}" for result in ("found", "unknown", "false")))


if __name__ == "__main__":
    main()
