"""Score the preset `airborne` on labelled surveys, beside PDAL's ground filter with its defaults.

    python benchmarks/airborne_quality.py FOLDER [-w WEIGHTS] [--precision int8]

Files named isprs_* mark only ground (2) against the rest, and are scored by Cohen's kappa. The
others are pooled.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import laspy
import numpy as np
from measure import SPCLI, print_markdown

from spcli.evaluate.confusion import Confusion, Tally, tally_of

NAMES = ("ground", "vegetation", "building")
# Points that were never classified, noise, and points that the publisher added are not scored.
IGNORED = [0, 7, 18, 65, 66]


def classes(codes: np.ndarray) -> np.ndarray:
    return np.select([codes == 2, np.isin(codes, [3, 4, 5]), codes == 6], [0, 1, 2], len(NAMES))


def predictions(path: Path, options: list[str], scratch: Path) -> tuple[np.ndarray, np.ndarray]:
    """Ours and PDAL's, from a copy without classes."""
    data, blank = laspy.read(path), scratch / "blank.las"
    data.classification[:] = 0
    data.write(blank)
    ours, theirs = scratch / "ours.las", scratch / "theirs.las"
    run = [SPCLI, "run", "airborne", blank, "-o", ours, *options]
    for command in (run, ["pdal", "translate", blank, theirs, "smrf", "--writers.las.forward=all"]):
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    filtered = laspy.read(theirs)
    # PDAL may put later returns first, so both are brought into one order.
    back = np.argsort(np.lexsort((data.Z, data.Y, data.X)))
    in_order = np.array(filtered.classification)[np.lexsort((filtered.Z, filtered.Y, filtered.X))]
    return np.array(laspy.read(ours).classification), in_order[back]


def kappa(true: np.ndarray, found: np.ndarray) -> float:
    chance = true.mean() * found.mean() + (1 - true.mean()) * (1 - found.mean())
    return float(((true == found).mean() - chance) / (1 - chance))


def row(name: str, *tallies: Tally) -> tuple[str, ...]:
    ours, theirs = (Confusion(tally, range(len(NAMES) + 1)) for tally in tallies)
    ious = [
        f"{iou:.3f}" if count else "-" for iou, count in zip(ours.iou, ours.points, strict=True)
    ]
    return name, f"{ours.points.sum():,}", f"{theirs.iou[0]:.3f}", *ious[: len(NAMES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-w", "--weights", type=Path)
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    options = ["--precision", args.precision, *(["-w", args.weights] if args.weights else [])]
    pooled, rows, kappas = [Tally(), Tally()], [], {}
    for path in sorted(args.folder.glob("*.la[sz]")):
        with tempfile.TemporaryDirectory() as scratch:
            found = predictions(path, options, Path(scratch))
        true = np.array(laspy.read(path).classification)
        if path.name.startswith("isprs"):
            kappas[f"`{path.stem}`"] = [kappa(true == 2, codes == 2) for codes in found]
            continue
        scored = ~np.isin(true, IGNORED)
        tallies = [tally_of(classes(true[scored]), classes(codes[scored])) for codes in found]
        pooled = [total + tally for total, tally in zip(pooled, tallies, strict=True)]
        rows.append(row(f"`{path.stem}`", *tallies))
    headers = ("Survey", "Points", "Ground, `smrf`", *(name.title() for name in NAMES))
    print_markdown(headers, [*rows, row("Pooled", *pooled)])
    if kappas:
        kappas["Mean"] = list(np.mean(list(kappas.values()), axis=0))
        sides = (("`airborne`", 0), ("`smrf`", 1))
        table_rows = [(name, *(f"{both[i]:.1%}" for both in kappas.values())) for name, i in sides]
        print_markdown(("Kappa", *kappas), table_rows)


if __name__ == "__main__":
    main()
