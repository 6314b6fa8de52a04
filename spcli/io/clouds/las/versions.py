"""Moving points to another header: of another LAS version, or the one that merged files share."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import laspy
import numpy as np

from spcli.data.cloud import COLORS, Fields, PointCloud
from spcli.data.tensor import AXIS_NAMES
from spcli.errors import listing
from spcli.io.clouds.columns import Losses
from spcli.io.clouds.contents import Columns
from spcli.io.clouds.las import header as las
from spcli.io.clouds.las.fields import DEGREES_PER_SCAN_ANGLE, class_error, copy_bytes
from spcli.io.clouds.las.header import Header
from spcli.io.clouds.las.reader import LasPoints

# The nearest point format of each version, for those that need another.
_FORMATS = {
    "1.2": {4: 1, 5: 3, 6: 1, 7: 3, 8: 3, 9: 1, 10: 3},
    "1.3": {6: 1, 7: 3, 8: 3, 9: 4, 10: 5},
    "1.4": {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10},
}
_DEFINED_ENCODING_BITS = {"1.2": 0b1, "1.3": 0b1111, "1.4": 0b11111}
_UNCLASSIFIED, _KEY_POINT, _OVERLAP = 1, 8, 12  # From point format 6 on, the last two are flags.
_WAVEFORM_FIELDS = laspy.point.dims.WAVEFORM_FIELDS_NAMES
_LASTOOLS_INDEX, _COPC = (b"LAStools", 30), ((b"copc", 1), (b"copc", 1000))
# These say where points lie in their file, so they would be wrong in another.
INDEX_RECORDS = (las.LASZIP, _LASTOOLS_INDEX, *_COPC)


def format_in(version: str | None, point_format: int) -> int:
    return point_format if version is None else _FORMATS[version].get(point_format, point_format)


def in_version(header: Header, version: str, losses: Losses) -> Header:
    old = header.point_format
    header = header.with_format(version, format_in(version, old.id), old.num_extra_bytes)
    header = header.with_encoding(off=~_DEFINED_ENCODING_BITS[version])
    if version == "1.4":
        return header
    # Before LAS 1.4, only the waveforms of 1.3 may follow the points or be long.
    kept = [r for r in header.records if len(r.data) <= las.LONGEST_RECORD]
    kept = [r for r in kept if version == "1.3" or not r.span]
    if len(kept) < len(header.records):
        losses.append(f"its waveforms or other long records do not fit LAS {version}")
    return replace(header, records=tuple(replace(r, is_extended=bool(r.span)) for r in kept))


def shared_header(
    headers: Sequence[Header], has_standard_time: bool, losses: Losses
) -> tuple[Header, set[str]]:
    """The first header, with a point format that holds the fields of all.

    Also returns the fields whose bytes mean different things in different files.
    """
    first, formats = headers[0], {header.point_format.id for header in headers}
    needed = {name for each in formats for name in laspy.PointFormat(each).dimension_names}
    needed -= {"scan_angle_rank"} if max(formats) >= 6 else set()
    point_format = next(n for n in range(11) if needed <= {*laspy.PointFormat(n).dimension_names})
    version = max(str(header.fixed.version) for header in headers)
    layouts = {(h.exact, *(replace(field, start=0) for field in h.extra_fields)) for h in headers}
    extra_bytes = first.point_format.num_extra_bytes if len(layouts) == 1 else 0
    header, recoded = first.with_format(max(version, "1.1"), point_format, extra_bytes), set[str]()
    if len(layouts) > 1:
        header = replace(header.without([las.EXTRA_BYTES]), exact=frozenset())
        for each in headers:
            extra = {field.name for field in each.extra_fields} | each.exact
            recoded |= {name for name, stored in each.names.items() if stored in extra}
    for names, meaning in (
        (AXIS_NAMES, lambda h: (*h.scales, *h.fixed.offsets, h.notes.get("decimals"))),
        (COLORS, lambda h: h.notes.get("color_scale")),
        (["gps_time"], lambda h: h.time_shift),
    ):
        recoded |= set(names) if len({meaning(each) for each in headers}) > 1 else set()
    if len({each.fixed.file_source_id for each in headers}) > 1:
        header = header.with_fixed(file_source_id=0)
    bits = int(np.bitwise_or.reduce([each.encoding for each in headers]))
    time_type = bits & las.STANDARD_TIME if has_standard_time else 0
    header = header.with_encoding(time_type | bits & las.SYNTHETIC_RETURNS, off=las.STANDARD_TIME)
    if bits & (waveforms := las.INTERNAL_WAVEFORMS | las.EXTERNAL_WAVEFORMS):
        header = header.without([las.WAVEFORMS]).with_encoding(off=waveforms)
        losses.append("it does not hold the waveforms, which each file's points find by offset")
    known = (*INDEX_RECORDS, *las.CRS_RECORDS, las.EXTRA_BYTES, las.NOTES, las.STAMP, las.WAVEFORMS)
    records = {(r.kind, r.data) for each in headers for r in each.without(known).records}
    if others := records - {(r.kind, r.data) for r in first.records}:
        users = sorted({kind[0].decode(errors="replace") for kind, _ in others})
        losses.append(f"it has the first file's VLRs, and not the others' from {listing(users, 5)}")
    return header, recoded


def under_header(
    cloud: PointCloud, header: Header, recoded: Collection[str], losses: Losses
) -> PointCloud:
    """The cloud with records in the header's point format, and `recoded` taken out of them."""
    source = cloud.details.las
    assert source is not None
    old, new = source.header.point_format, header.point_format
    columns = {n: cloud.fields[n] for n in (*cloud.fields.replaced, *recoded) if n in cloud.fields}
    records = source.records
    if (old.id, old.size) != (new.id, new.size):
        records = np.zeros(len(cloud), new.dtype())
        if old.id == new.id:
            copy_bytes(source.records, 0, records, 0, new.num_standard_bytes)
        else:
            before = laspy.PackedPointRecord(source.records, old)
            _move_fields(before, laspy.PackedPointRecord(records, new), columns, losses)
        if size := new.num_extra_bytes:
            copy_bytes(
                source.records, old.num_standard_bytes, records, new.num_standard_bytes, size
            )
    removed = source.header.names.keys() - cloud.fields.keys()
    kept = dict.fromkeys(name for name in header.names if name not in removed)
    return cloud.with_fields(Fields(kept | columns, LasPoints(header, records)))


def _move_fields(source: Any, target: Any, replaced: Columns, losses: Losses) -> None:
    """Copy between laspy's point records. The old values of `replaced` fields need not fit."""
    old, new = source.point_format, target.point_format
    values = {name: np.asarray(source[name]) for name in old.standard_dimension_names}
    classes = replaced.get("classification", values["classification"])
    if old.id < 6 <= new.id:
        values["scan_angle"] = np.rint(values.pop("scan_angle_rank") / DEGREES_PER_SCAN_ANGLE)
        values["key_point"] |= values["classification"] == _KEY_POINT
        values["overlap"] = values["classification"] == _OVERLAP
        classes = np.where(values["overlap"] & (classes == _OVERLAP), _UNCLASSIFIED, classes)
    elif new.id < 6 <= old.id:
        angles = values.pop("scan_angle")
        values["scan_angle_rank"] = degrees = np.rint(angles * DEGREES_PER_SCAN_ANGLE)
        if (np.rint(degrees / DEGREES_PER_SCAN_ANGLE) != angles).any():
            losses.append("scan angles are rounded to whole degrees")
        classes = np.where(values["overlap"] & (classes <= _UNCLASSIFIED), _OVERLAP, classes)
        values["overlap"] &= classes != _OVERLAP
    (replaced if "classification" in replaced else values)["classification"] = classes
    for name, column in values.items():
        if name in replaced:
            continue
        if name not in new.standard_dimension_names:
            if column.any():
                what = "the waveforms" if name in _WAVEFORM_FIELDS else f"'{name}'"
                losses.append(f"point format {new.id} has no room for {what}")
            continue
        dimension = new.dimension_by_name(name)
        kind = dimension.dtype or np.dtype("u1")
        is_narrower = dimension.dtype is None or column.dtype != kind
        held = column.clip(dimension.min, dimension.max) if is_narrower else column
        if is_narrower and (beyond := column[held != column]).size:
            if name == "classification":
                raise class_error(new, beyond[0])
            losses.append(f"'{name}' is limited to {dimension.max}")
        target[name] = held.astype(kind, copy=False)
