"""Writing a cloud in the format that a path's extension names."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from spcli.data.cloud import PointCloud
from spcli.errors import SpcliError, listing, located, warn
from spcli.io.clouds.columns import Losses, lost_georeference
from spcli.io.clouds.formats import FORMATS, LABELS, LAS, SUFFIXES, Format
from spcli.io.files import atomic_write

STREAMED = LAS.written
_NAMES_THAT_PDAL_TAKES = {
    **dict.fromkeys((".las", ".laz"), r"[A-Za-z].*"),
    **dict.fromkeys((".ply", ".pcd", ".csv", ".txt"), r"[A-Za-z][A-Za-z0-9_ ]*"),
}


def format_to_write(path: Path) -> Format:
    """Call it before the work, to refuse a name that cannot be written."""
    with located(path):
        if path.name.lower().endswith(".copc.laz"):
            raise SpcliError(
                "spcli does not write COPC, and other programs refuse a plain LAZ of this name",
                "Write a .laz, and then index it: pdal translate out.laz out.copc.laz",
            )
        for known in FORMATS:
            if path.suffix.lower() in known.written:
                return known
        raise SpcliError("spcli does not write that format", f"It writes {listing(SUFFIXES)}.")


def write_cloud(path: Path, cloud: PointCloud) -> Losses:
    """What the format cannot hold is returned, and given as warnings."""
    return write_cloud_parts(path, iter([cloud]))


def write_cloud_parts(path: Path, parts: Iterator[PointCloud]) -> Losses:
    """Only the formats in STREAMED take more than one part."""
    chosen, cloud = format_to_write(path), next(parts)
    write: Callable[..., Losses] = chosen.function("write")
    with atomic_write(path) as file:
        losses = write(file, cloud, path, parts) if chosen is LAS else write(file, cloud, path)
    if chosen not in (LAS, LABELS):
        losses += lost_georeference(cloud)
    for loss in losses:
        warn(f"{path}: {loss}")
    allowed = _NAMES_THAT_PDAL_TAKES.get(path.suffix.lower())
    if allowed and (odd := [f"'{n}'" for n in cloud.fields if not re.fullmatch(allowed, n)]):
        warn(f"{path}: PDAL will not open it, because of the field names {listing(odd, 3)}")
    return losses
