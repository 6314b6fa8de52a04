"""Reading a written cloud back, to say how it differs from the one that was written."""

import difflib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, collecting_warnings
from spcli.io.clouds.columns import Losses, flattened, lost_georeference, rounding_error
from spcli.io.clouds.formats import LABELS
from spcli.io.clouds.readers import read_cloud

# Moving a cloud rounds its coordinates already, by about this much at survey distances.
_ROUNDING_OF_A_MOVE = 2e-9


def differences_on_reading(path: Path, cloud: PointCloud) -> Losses:
    """Nothing, if the file gives the same points, fields, scales and metadata."""
    if path.suffix.lower() in LABELS.written:
        return ["it holds only labels and instances"]
    with collecting_warnings():
        try:
            copy = read_cloud(path)
        except SpcliError as error:
            return [f"it cannot be read without options: {error.message}"]
        if len(copy) != len(cloud):
            return [f"it holds {len(copy):,} of the {len(cloud):,} points"]
        return [*_changed_fields(cloud, copy), *_changed_metadata(cloud, copy)]


def _error(values: Array, copied: Array) -> float:
    if np.array_equal(values, copied, equal_nan=True) and values.dtype == copied.dtype:
        return 0
    if not np.array_equal(np.isnan(values), np.isnan(copied)):
        return np.inf
    return rounding_error(values, copied)


def _changed_fields(cloud: PointCloud, copy: PointCloud) -> Iterator[str]:
    for name, values in cloud.fields.items():
        if values.ndim == 2 and name not in copy.fields:
            yield f"'{name}' is split into a field for each of its {values.shape[1]} values"
    ours, theirs = flattened(dict(cloud.fields)), flattened(dict(copy.fields))
    added = [name for name in theirs if name not in ours]
    if (details := cloud.details).las and details.las_layout.version:
        # The writer has moved these to the new point format, and warned of any loss.
        standard = {*details.las.header.point_format.standard_dimension_names}
        ours = {name: v for name, v in ours.items() if name in theirs or name not in standard}
    for name, values in ours.items():
        if name in theirs:
            was_moved = name in tuple(AXIS_NAMES) and (
                details.adjustments.moves_points or details.las_layout.scales
            )
            if (error := _error(values, theirs[name])) > (_ROUNDING_OF_A_MOVE if was_moved else 0):
                yield f"'{name}' changes by up to {error:.3g}"
        elif equal := [other for other in added if not _error(values, theirs[other])]:
            closest = difflib.get_close_matches(name.lower(), equal, n=1, cutoff=0)[0]
            yield f"'{name}' is named '{closest}'"
        else:
            yield f"it has no field '{name}'"
    if cloud.color_scale and cloud.color_scale != copy.color_scale:
        yield f"it does not say that colours run to {cloud.color_scale}"


def _changed_metadata(cloud: PointCloud, copy: PointCloud) -> Iterator[str]:
    ours, theirs = cloud.details, copy.details
    lost = list(ours.unread)
    if ours.las and not theirs.las:
        lost.append("the LAS header, with its scales and VLRs")
    elif ours.crs and not (theirs.crs and ours.crs.same_as(theirs.crs)):
        lost.append("the CRS")
    if ours.organized and ours.organized != theirs.organized:
        lost.append("the width and height of the organized cloud")
    if ours.viewpoint and not theirs.viewpoint:
        lost.append("the viewpoint")
    if ours.stamp not in (None, theirs.stamp):
        lost.append("the frame's stamp and frame_id")
    yield from (f"it does not hold {part}" for part in lost)
    metres = [each.units.metres if each.units else (1, 1, 1) for each in (cloud, copy)]
    if metres[0] != metres[1]:
        yield from lost_georeference(cloud) or [f"its units read as {copy.units}"]
