"""SemanticKITTI's `.label`: a uint32 for each point, with the class low and the instance high."""

from pathlib import Path

import numpy as np

from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.io.files import file_size


def labels_beside(scan: Path) -> Path | None:
    """In the same folder, or in `labels` next to `velodyne`."""
    name = scan.with_suffix(".label").name
    places = [scan.with_name(name)]
    if scan.resolve().parent.name == "velodyne":
        places.append(scan.resolve().parent.parent / "labels" / name)
    return next((place for place in places if place.is_file()), None)


def read_labels(path: Path) -> dict[str, Array]:
    if (size := file_size(path)) % 4:
        raise SpcliError(f"its {size:,} bytes are not a whole number of 4-byte labels")
    halves = np.fromfile(path, "<u2").reshape(-1, 2)
    return {"label": halves[:, 0], "instance": halves[:, 1]}
