"""Writing a cloud in the format that a path's extension names."""

import re
from collections.abc import Iterable
from pathlib import Path

from spcli.data.cloud import PointCloud
from spcli.errors import SpcliError, listing, located, warn
from spcli.io.clouds.columns import Losses, lost_georeference
from spcli.io.clouds.formats import FORMATS, LABELS, LAS, SUFFIXES, Format
from spcli.io.clouds.parts import Parts
from spcli.io.clouds.round_trip import Differences, differences_on_reading
from spcli.io.files import atomic_write

STREAMED = LAS.written
_NAMES_THAT_PDAL_TAKES = {
    **dict.fromkeys((".las", ".laz"), r"[A-Za-z].*"),
    **dict.fromkeys((".ply", ".pcd", ".csv", ".txt"), r"[A-Za-z][A-Za-z0-9_ ]*"),
}


def format_to_write(path: Path) -> Format:
    """The format for a path. Call it before the work, to refuse a name that cannot be written."""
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


def takes_parts(path: Path) -> bool:
    """Whether the format is written in bounded memory. Otherwise all the parts are held."""
    return path.suffix.lower() != ".npz"


def write_cloud(path: Path, cloud: PointCloud) -> Losses:
    """Write a cloud, and return what its format could not hold."""
    return write_cloud_parts(path, [cloud])


def write_cloud_parts(
    path: Path, clouds: Iterable[PointCloud], verify: bool = False, is_joined: bool = False
) -> Losses:
    """Write consecutive parts as one cloud, and return what its format could not hold.

    Args:
        path: Its extension picks the format.
        clouds: At least one part.
        verify: Also compare what the file gives back, so that no losses means none at all.
        is_joined: Whether the parts come from several files, which may differ in any way.
    """
    chosen, clouds = format_to_write(path), iter(clouds)
    write, head = chosen.function("write"), next(clouds)
    with atomic_write(path) as file, Parts(head, clouds, Path(file.name).parent) as parts:
        cloud = parts.peek() if chosen is LAS and not is_joined else parts.first
        if chosen is LAS:  # Its records are checked before compressing, which saves a pass.
            found = Differences()
            losses: Losses = write(file, parts, path, found.add if verify else None)
            losses += found.losses(losses) if verify else []
        else:
            takes = list(__import__("inspect").signature(write).parameters)[1]
            losses = write(file, parts if takes == "parts" else parts.whole(), path)
            if chosen is LABELS:
                return ["it holds only labels and instances"] if verify else losses
            losses += lost_georeference(cloud)
            if verify and not losses:
                file.flush()
                losses = differences_on_reading(Path(file.name), path.name, parts)
        losses += parts.losses + [f"it does not hold {part}" for part in cloud.details.unread]
    allowed = _NAMES_THAT_PDAL_TAKES.get(path.suffix.lower())
    if allowed and (odd := [f"'{n}'" for n in cloud.fields if not re.fullmatch(allowed, n)]):
        warn(f"{path}: PDAL will not open it, because of the field names {listing(odd, 3)}")
    return list(dict.fromkeys(losses))
