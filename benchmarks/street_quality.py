"""The IoU of each class of `street`, pooled over SemanticKITTI scans and their `.label` files.

python benchmarks/street_quality.py SCAN.bin... [-w WEIGHTS] [--precision int8]
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from measure import SPCLI, print_markdown

from spcli.interop.configs import load_config


def spcli(*arguments: object) -> bytes:
    return subprocess.run([SPCLI, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, nargs="+")
    parser.add_argument("-w", "--weights", type=Path)
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    options = ["--precision", args.precision, *(["-w", args.weights] if args.weights else [])]
    with tempfile.TemporaryDirectory() as scratch:
        ours, truth = Path(scratch, "ours"), Path(scratch, "truth")
        truth.mkdir()
        for index, scan in enumerate(args.scans):
            spcli("run", "street", scan, "-o", ours / f"{index}.label", *options)
            spcli("convert", scan, truth / f"{index}.label")
        report = json.loads(spcli("evaluate", ours, truth, "--classes", "street", "--json"))
    shares = ("iou", "precision", "recall")
    rows = [
        (each["name"], f"{each['points']:,}", *(f"{each[key] or 0:.3f}" for key in shares))
        for each in report["classes"]
    ]
    print_markdown(("Class", "Points", "IoU", "Precision", "Recall"), rows)
    classes = load_config("street").classes
    if classes and (absent := sorted({*classes.names} - {row[0] for row in rows})):
        print(f"In neither the truth nor the prediction: {', '.join(absent)}")
    print(f"Mean IoU {report['mean_iou']:.3f}")


if __name__ == "__main__":
    main()
