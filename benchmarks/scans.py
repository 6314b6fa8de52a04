"""The scan that each preset is timed on, and the result that is compared with a peer's."""

from pathlib import Path

from scan_files import SCANS

import spcli

COMPARED = {"second": "conv_out", "centerpoint": "conv_out", "minkunet": "classifier"}


def read_scan(folder: Path, preset: str) -> spcli.PointCloud:
    name, layout = SCANS[preset]
    return spcli.read_cloud(folder / name, **layout)
