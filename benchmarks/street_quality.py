"""The IoU of each class of `street` on a SemanticKITTI scan, which has its `.label` beside it.

python benchmarks/street_quality.py SCAN.bin [-w WEIGHTS]
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from measure import print_markdown

import spcli

IGNORED = [0, 1]
# SemanticKITTI's ids. All that is left counts as other.
IDS = {
    "ground": [40, 44, 48, 49, 60, 72],
    "building": [50],
    "vegetation": [70, 71],
    "vehicle": [10, 13, 16, 18, 20, 252, 256, 257, 258, 259],
}
LEAST_GROUND_IOU = 0.93


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path)
    parser.add_argument("-w", "--weights", type=Path)
    arguments = parser.parse_args()
    model = spcli.Model.load("street", arguments.weights)
    voxels = model.voxelize(spcli.read_cloud(arguments.scan))
    found = model.run(voxels.tensor)["scores"].features.argmax(axis=1)[voxels.point_voxel]
    ids = np.fromfile(arguments.scan.with_suffix(".label"), "<u4") & 0xFFFF
    true = np.select([np.isin(ids, own) for own in IDS.values()], list(range(len(IDS))), len(IDS))
    judged, rows, ious = ~np.isin(ids, IGNORED), [], []
    for index, name in enumerate([*IDS, "other"]):
        ours, theirs = (found[judged] == index), (true[judged] == index)
        both = (ours & theirs).sum()
        ious.append(both / (ours | theirs).sum())
        shares = ious[-1], both / ours.sum(), both / theirs.sum()
        rows.append((name, f"{theirs.sum():,}", *(f"{share:.3f}" for share in shares)))
    print_markdown(("Class", "Points", "IoU", "Precision", "Recall"), rows)
    sys.exit(bool(ious[0] < LEAST_GROUND_IOU))


if __name__ == "__main__":
    main()
