"""Score the preset `airborne` on labelled surveys, beside PDAL's ground filter with its defaults.

    python benchmarks/airborne_quality.py FOLDER [-w WEIGHTS] [--precision int8]

Files named isprs_* mark only ground (2) against the rest, and are scored by Cohen's kappa. The
others are pooled. Exits with 1 if a target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import laspy
import numpy as np
from measure import SPCLI, Targets, print_markdown

from spcli.data.confusion import Confusion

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


def row(name: str, ours: Confusion, theirs: Confusion) -> tuple[str, ...]:
    ious = [
        f"{iou:.3f}" if count else "-" for iou, count in zip(ours.iou, ours.points, strict=True)
    ]
    return name, f"{ours.points.sum():,}", f"{theirs.iou[0]:.3f}", *ious[: len(NAMES)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-w", "--weights", type=Path)
    parser.add_argument("--precision", default="fp32")
    given, targets = parser.parse_args(), Targets()
    options = ["--precision", given.precision, *(["-w", given.weights] if given.weights else [])]
    pooled, rows, kappas = [Confusion(len(NAMES) + 1) for _ in range(2)], [], {}
    for path in sorted(given.folder.glob("*.la[sz]")):
        with tempfile.TemporaryDirectory() as scratch:
            found = predictions(path, options, Path(scratch))
        true = np.array(laspy.read(path).classification)
        if path.name.startswith("isprs"):
            kappas[f"`{path.stem}`"] = [kappa(true == 2, codes == 2) for codes in found]
            continue
        own = [Confusion(len(NAMES) + 1) for _ in found]
        for codes, *tables in zip(found, own, pooled, strict=True):
            for table in tables:
                table.add(np.where(np.isin(true, IGNORED), -1, classes(true)), classes(codes))
        rows.append(row(f"`{path.stem}`", *own))
    headers = ("Survey", "Points", "Ground, `smrf`", *(name.title() for name in NAMES))
    print_markdown(headers, [*rows, row("Pooled", *pooled)])
    ground, vegetation, building, _ = pooled[0].iou
    targets.require(ground > pooled[1].iou[0], "more ground IoU than smrf")
    targets.require(building >= 0.85, "a building IoU of 0.85")
    targets.require(vegetation >= 0.88, "a vegetation IoU of 0.88")
    if kappas:
        kappas["Mean"] = list(np.mean(list(kappas.values()), axis=0))
        sides = (("`airborne`", 0), ("`smrf`", 1))
        table_rows = [(name, *(f"{both[i]:.1%}" for both in kappas.values())) for name, i in sides]
        print_markdown(("Kappa", *kappas), table_rows)
        targets.require(kappas["Mean"][0] >= 0.85, "a mean kappa of 85%")
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
