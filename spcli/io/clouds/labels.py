"""SemanticKITTI's `.label`: a uint32 for each point, with the class low and the instance high."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.io.clouds.columns import Losses
from spcli.io.clouds.contents import Contents, ReadOptions
from spcli.io.clouds.parts import Parts
from spcli.io.clouds.records import Casts
from spcli.io.files import file_size, resolved


def labels_beside(scan: Path) -> Path | None:
    """A scan's `.label` file: in the same folder, or in `labels` next to `velodyne`."""
    name = scan.with_suffix(".label").name
    places = [scan.with_name(name)]
    if (folder := resolved(scan).parent).name == "velodyne":
        places.append(folder.parent / "labels" / name)
    return next((place for place in places if place.is_file()), None)


def scan_beside(labels: Path) -> Path | None:
    name = labels.with_suffix(".bin").name
    places = (labels.with_name(name), resolved(labels).parent.parent / "velodyne" / name)
    return next((place for place in places if place.is_file()), None)


def count_labels(path: Path) -> int:
    if (size := file_size(path)) % 4:
        raise SpcliError(f"its {size:,} bytes are not a whole number of 4-byte labels")
    return size // 4


def label_fields(data: Array) -> dict[str, Array]:
    """The fields `label` and `instance`, from the bytes of a `.label` file."""
    halves = data.view("<u2").reshape(-1, 2)
    return {"label": halves[:, 0], "instance": halves[:, 1]}


def read_labels(path: Path) -> dict[str, Array]:
    return label_fields(np.fromfile(path, np.uint8, 4 * count_labels(path)))


def read(path: Path, _: ReadOptions) -> Contents:
    raise SpcliError(
        "this file holds labels, and no points",
        "Name the .bin that it belongs to, and the labels are read with it.",
    )


def write(file: BinaryIO, parts: Parts, _: Path) -> Losses:
    cast = Casts()
    for part in parts:
        halves = np.zeros((len(part), 2), "<u2")
        halves[:, 0] = cast("label", part["label"], "<u2")
        if "instance" in part.fields:
            halves[:, 1] = cast("instance", part["instance"], "<u2")
        if cast.errors:
            raise SpcliError("labels and instances must be whole numbers from 0 to 65535")
        file.write(halves.tobytes())
    return []
