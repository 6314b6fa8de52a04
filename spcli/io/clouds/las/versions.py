"""Moving points to another version of LAS, and so to its point formats."""

import copy
from collections.abc import Collection
from dataclasses import replace

import laspy
import numpy as np

from spcli.data.tensor import Array
from spcli.errors import SpcliError, option
from spcli.io.clouds.columns import Losses
from spcli.io.clouds.las.fields import DEGREES_PER_SCAN_ANGLE
from spcli.io.clouds.las.header import WAVEFORMS, Header

# The nearest point format of each version, for those that need another.
_FORMATS = {
    "1.2": {4: 1, 5: 3, 6: 1, 7: 3, 8: 3, 9: 1, 10: 3},
    "1.3": {6: 1, 7: 3, 8: 3, 9: 4, 10: 5},
    "1.4": {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10},
}
_LONGEST_RECORD = 65_535


def format_in(version: str | None, point_format: int) -> int:
    return point_format if version is None else _FORMATS[version].get(point_format, point_format)


def in_version(
    header: Header, points: Array, version: str, replaced: Collection[str], losses: Losses
) -> tuple[Header, Array]:
    """The fields in `replaced` are about to get new values, so their old ones need not fit."""
    old, fixed = header.point_format, copy.deepcopy(header.fixed)
    new = laspy.PointFormat(format_in(version, old.id))
    fixed.set_version_and_point_format(laspy.header.Version.from_str(version), new)
    fixed.point_format.dimensions += old.extra_dimensions
    header = replace(header, fixed=fixed)
    if version != "1.4":
        header = _without_extended_records(header, losses)
    if new.id == old.id:
        return header, points
    source = laspy.PackedPointRecord(points, old)
    target = laspy.PackedPointRecord.zeros(len(points), header.point_format)
    for name in old.standard_dimension_names:
        if name not in replaced:
            _move_field(name, np.asarray(source[name]), target, losses)
    for name in old.extra_dimension_names:
        target.array[name] = points[name]
    return header, target.array


def _move_field(name: str, values: Array, target: laspy.PackedPointRecord, losses: Losses) -> None:
    point_format = target.point_format
    if name == "scan_angle_rank" and point_format.id >= 6:
        name, values = "scan_angle", np.rint(values / DEGREES_PER_SCAN_ANGLE)
    elif name == "scan_angle":
        if values.any():
            losses.append("scan angles are rounded to whole degrees")
        name, values = "scan_angle_rank", np.rint(values * DEGREES_PER_SCAN_ANGLE)
    if name not in point_format.standard_dimension_names:
        if values.any():
            what = "waveforms" if name in laspy.point.dims.WAVEFORM_FIELDS_NAMES else f"'{name}'"
            losses.append(f"it loses {what}, which point format {point_format.id} lacks")
        return
    dimension = point_format.dimension_by_name(name)
    if dimension.kind != laspy.DimensionKind.FloatingPoint:
        if (beyond := values[(values < dimension.min) | (values > dimension.max)]).size:
            if name == "classification":
                raise SpcliError(
                    f"point format {point_format.id} holds the classes 0 to {dimension.max}, "
                    f"and not {beyond[0]}",
                    f"Those need {option('las_version', '1.4')}.",
                )
            losses.append(f"'{name}' is limited to {dimension.max}")
        values = values.clip(dimension.min, dimension.max).astype(dimension.dtype or "u1")
    target[name] = values


def _without_extended_records(header: Header, losses: Losses) -> Header:
    """Before LAS 1.4, records come before the points and must be short."""
    header.fixed.global_encoding.wkt = False
    header.fixed.global_encoding.waveform_data_packets_internal = False
    kept = [r for r in header.records if len(r.data) <= _LONGEST_RECORD and r.kind != WAVEFORMS]
    if len(kept) < len(header.records):
        losses.append("its waveforms or other long records need LAS 1.4, and are left out")
    return replace(header, records=tuple(replace(record, is_extended=False) for record in kept))
