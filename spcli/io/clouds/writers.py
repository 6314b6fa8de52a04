"""Writing a cloud in the format that a path's extension names, and verifying what was written."""

import difflib
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES
from spcli.data.units import same_lengths
from spcli.errors import SpcliError, collecting_warnings, listing, located, warn
from spcli.io.clouds.columns import Losses, flattened, lost_georeference, rounding_error
from spcli.io.clouds.formats import FORMATS, LABELS, LAS, SUFFIXES, Format
from spcli.io.clouds.parts import Parts, Spool
from spcli.io.clouds.readers import read_cloud_parts
from spcli.io.files import atomic_write

# Moving a cloud or changing its LAS grid rounds float64, by about this much at survey distances.
_ROUNDING_OF_A_MOVE = 2e-9
_POINTS_AT_ONCE = 250_000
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
    write, first = chosen.function("write"), next(clouds)
    is_one_pass = chosen is LAS and not is_joined and chosen.function("is_one_pass")(first)
    # Beside the output, since the system's temporary folder may be memory.
    with atomic_write(path) as file, tempfile.TemporaryFile(dir=Path(file.name).parent) as spool:
        parts = Parts([first] if is_one_pass else Spool(first, clouds, spool))
        cloud = parts.first
        if chosen is LAS:  # Its records are checked before compressing, which saves a pass.
            found = _Differences()
            losses: Losses = write(file, parts, path, clouds, found.add if verify else None)
            losses += found.losses(losses) if verify else []
        else:
            losses = write(file, parts, path)
            if chosen is LABELS:
                return ["it holds only labels and instances"] if verify else losses
            losses += lost_georeference(cloud)
            if verify and not losses:
                file.flush()
                losses = _differences_on_reading(Path(file.name), path.name, parts)
        losses += parts.losses + [f"it does not hold {part}" for part in cloud.details.unread]
    allowed = _NAMES_THAT_PDAL_TAKES.get(path.suffix.lower())
    if allowed and (odd := [f"'{n}'" for n in cloud.fields if not re.fullmatch(allowed, n)]):
        warn(f"{path}: PDAL will not open it, because of the field names {listing(odd, 3)}")
    return list(dict.fromkeys(losses))


class _Differences:
    """How a copy differs from its cloud in points, fields, colour scale and metadata."""

    def __init__(self, first: tuple[PointCloud, PointCloud] | None = None) -> None:
        """`first` has the metadata of both. By default, the first parts that are added do."""
        self._first, self._has_names = first, False
        self._errors: dict[str, float] = {}
        self._names = Losses()
        self._color_scale = 0

    def add(self, cloud: PointCloud, copy: PointCloud) -> None:
        """Compare one part of each. They hold the same points."""
        self._first = self._first or (cloud, copy)
        self._color_scale = max(self._color_scale, copy.color_scale or 0)
        ours, theirs = cloud.details.las, copy.details.las
        if ours and theirs and ours.records is theirs.records:
            return
        # The copy's other fields are decoded only to find out what a missing one is named.
        names = cloud.fields if cloud.fields.keys() <= copy.fields.keys() else copy.fields
        before = flattened(dict(cloud.fields))
        after = flattened({name: copy.fields[name] for name in names})
        details = cloud.details
        was_moved = (
            details.adjustments.moves_points or details.las_layout.scales or (ours and theirs)
        )
        for name in (name for name in before if name in after):
            harmless = _ROUNDING_OF_A_MOVE if was_moved and name in tuple(AXIS_NAMES) else 0
            if (error := rounding_error(before[name], after[name])) > harmless:
                self._errors[name] = max(error, self._errors.get(name, 0))
        if self._has_names:
            return
        self._has_names = True
        for name, values in cloud.fields.items():
            if values.ndim == 2 and name not in copy.fields:
                count = values.shape[1]
                self._names.append(f"'{name}' is split into a field for each of its {count} values")
        added = [name for name in after if name not in before]
        for name in (name for name in before if name not in after):
            equal = [other for other in added if not rounding_error(before[name], after[other])]
            closest = difflib.get_close_matches(name.lower(), equal, n=1, cutoff=0)
            self._names.append(
                f"'{name}' is named '{closest[0]}'" if closest else f"it has no field '{name}'"
            )

    def losses(self, known: Losses) -> Losses:
        """The differences, but for changed values that the writer has reported as `known`."""
        assert self._first is not None
        cloud, copy = self._first
        losses = self._names + [
            f"'{name}' changes by up to {error:.3g}"
            for name, error in self._errors.items()
            if not any(loss.startswith(f"'{name}' is rounded") for loss in known)
        ]
        # The first part of a LAS file may be darker than the rest, whose records are copied.
        is_copied = copy.details.las and not set(COLORS) & set(cloud.fields.replaced)
        if cloud.color_scale not in (None, self._color_scale) and not is_copied:
            losses.append(f"it does not say that colours run to {cloud.color_scale}")
        return losses + _lost_metadata(cloud, copy)


def _differences_on_reading(written: Path, name: str, parts: Parts) -> Losses:
    """Read back a file that still has its temporary name. `name` may tell its format."""
    with tempfile.TemporaryDirectory(prefix="spcli-") as folder, collecting_warnings():
        (link := Path(folder, name)).symlink_to(written.absolute())
        try:
            copies = read_cloud_parts(link, _POINTS_AT_ONCE)
            differences = _Differences((parts.first, copy := next(copies)))
            for part in parts:
                rest = part
                while len(rest) > len(copy):
                    differences.add(rest.take(slice(len(copy))), copy)
                    rest, copy = rest.take(slice(len(copy), None)), next(copies)
                differences.add(rest, copy.take(slice(len(rest))))
                copy = copy.take(slice(len(rest), None))
            if len(copy) or any(map(len, copies)):
                return ["it reads back with more points"]
        except StopIteration:
            return ["it reads back with fewer points"]
        except SpcliError as error:
            return [f"it cannot be read without options: {error.message.removeprefix(f'{link}: ')}"]
    return differences.losses([])


def _lost_metadata(cloud: PointCloud, copy: PointCloud) -> Losses:
    ours, theirs, lost = cloud.details, copy.details, []
    if ours.las and not theirs.las:
        lost.append("the LAS header, with its scales and VLRs")
    if ours.organized and ours.organized != theirs.organized:
        lost.append("the width and height of the organized cloud")
    if ours.viewpoint and not theirs.viewpoint:
        lost.append("the viewpoint")
    if ours.stamp not in (None, theirs.stamp):
        lost.append("the frame's stamp and frame_id")
    losses = [f"it does not hold {part}" for part in lost]
    if ours.crs and theirs.crs and ours.crs.states(theirs.crs) and ours.units is None:
        return losses
    if theirs.crs is None and theirs.units is None:
        return losses + lost_georeference(cloud)
    if ours.crs and ours.crs.name and not (theirs.crs and ours.crs.same_as(theirs.crs)):
        losses.append("it does not hold the CRS")
    if not same_lengths(cloud.units, copy.units):
        losses.append(f"its units read as {copy.units}")
    return losses
