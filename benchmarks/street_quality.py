"""The IoU of each class of `street`, pooled over SemanticKITTI scans and their `.label` files.

python benchmarks/street_quality.py SCAN.bin... [-w WEIGHTS] [--precision int8]
"""

import argparse
from pathlib import Path

import numpy as np
from measure import print_markdown

import spcli
from spcli.data.confusion import Confusion

IGNORED = [0, 1]
# SemanticKITTI's ids. All that is left counts as other.
IDS = {
    "ground": [40, 44, 48, 49, 60, 72],
    "building": [50],
    "vegetation": [70, 71],
    "vehicle": [10, 13, 16, 18, 20, 252, 256, 257, 258, 259],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, nargs="+")
    parser.add_argument("-w", "--weights", type=Path)
    parser.add_argument("--precision", default="fp32")
    given, confusion = parser.parse_args(), Confusion(len(IDS) + 1)
    model = spcli.Model.load("street", given.weights, precision=given.precision)
    for scan in given.scans:
        voxels = model.voxelize(cloud := spcli.read_cloud(scan))
        found = model.run(voxels.tensor)["scores"].features.argmax(axis=1)[voxels.point_voxel]
        members = [np.isin(cloud["label"], ids) for ids in (IGNORED, *IDS.values())]
        confusion.add(np.select(members, list(range(-1, len(IDS))), len(IDS)), found)
    columns = (
        [*IDS, "other"],
        confusion.points,
        confusion.iou,
        confusion.precision,
        confusion.recall,
    )
    rows = [
        (name, f"{points:,}", *(f"{share:.3f}" for share in shares))
        for name, points, *shares in zip(*columns, strict=True)
    ]
    print_markdown(("Class", "Points", "IoU", "Precision", "Recall"), rows)
    print(f"Mean IoU {confusion.mean_iou:.3f}")


if __name__ == "__main__":
    main()
