"""Storing fields in LAS points: in a standard field where one fits, and else as extra bytes."""

import re
from dataclasses import replace
from typing import Any

import laspy
import numpy as np

from spcli.data.cloud import COLORS, EXACT_PREFIX, PointCloud
from spcli.data.tensor import Array
from spcli.errors import SpcliError, option
from spcli.io.clouds.columns import (
    Losses,
    flattened,
    nearest_integers,
    quantized,
    rounding_error,
    widened,
)
from spcli.io.clouds.contents import Columns
from spcli.io.clouds.las.extra_bytes import LONGEST_NAME, MOST_FIELDS, UNDESCRIBED, new_entry
from spcli.io.clouds.las.header import EXTRA_BYTES, Header, Record
from spcli.io.clouds.las.reader import COLOR_NAMES

DEGREES_PER_SCAN_ANGLE = 0.006
_SCAN_DEGREES = "scan_angle_rank"  # Point formats from 6 on have `scan_angle` in its place.
# What CloudCompare and PDAL call standard fields, where that is more than another spelling.
_OTHER_NAMES = {
    "infrared": "nir",
    "nearinfrared": "nir",
    "scanchannel": "scanner_channel",
    "scandirection": "scan_direction_flag",
    "flightlineedge": "edge_of_flight_line",
    "syntheticflag": "synthetic",
    "keypointflag": "key_point",
    "withheldflag": "withheld",
    "overlapflag": "overlap",
}


def _plain(name: str) -> str:
    return re.sub(r"[\s_]", "", name.lower().removeprefix("scalar_"))


def standard_names(cloud: PointCloud, names: list[str], point_format: Any) -> dict[str, str]:
    """The standard field that each name means, as `scalar_Gps_Time` means `gps_time`."""
    standard = [n for n in point_format.standard_dimension_names if n not in (*"XYZ", *COLOR_NAMES)]
    spellings = {_plain(name): name for name in (*standard, _SCAN_DEGREES)}
    spellings |= {other: name for other, name in _OTHER_NAMES.items() if name in standard}
    found: dict[str, str] = {}
    for name in (name for name in names if cloud.fields[name].ndim == 1):
        meant = spellings.get(_plain(name))
        if meant == "scan_angle" and name != meant and cloud[name].dtype.kind == "f":
            meant = _SCAN_DEGREES
        if meant == name or (meant and meant not in (*cloud.fields, *found.values())):
            found[name] = meant
    return found


def store_fields(
    header: Header, points: Array, cloud: PointCloud, names: list[str], losses: Losses
) -> tuple[Header, Array]:
    """The standard fields of `points` are changed in place."""
    record = laspy.PackedPointRecord(points, header.point_format)
    present = set(header.point_format.standard_dimension_names)
    extras: Columns = {}
    stored, has_extra_bytes = [], cloud.details.las_layout.has_extra_bytes
    if cloud.color_scale and "red" in present and set(names) & set(COLORS):
        header = _store_colors(header, record, cloud, extras)
        names, stored = [name for name in names if name not in COLORS], list(COLOR_NAMES)
    meanings = standard_names(cloud, names, header.point_format)
    for name in names:
        values, meant = cloud.fields[name], meanings.get(name)
        if meant == "classification" and name != meant and not _fits(record, meant, values):
            meant = None
        if meant == _SCAN_DEGREES and meant not in present:
            if "scan_angle" not in meanings.values() and not cloud.details.las:
                record["scan_angle"] = quantized(values, 1 / DEGREES_PER_SCAN_ANGLE, "i2")
            extras[meant] = values
        elif meant is None:
            extras |= flattened({name: values})
        else:
            extras |= _store_standard(record, meant, values, losses, has_extra_bytes)
            stored.append(meant)
    if not has_extra_bytes:
        header, points = _with_extras(header, points, {}, {f.name for f in header.extra_fields})
        records = tuple(record for record in header.records if record.kind != EXTRA_BYTES)
        return replace(header, records=records), points
    outdated = {*names, *(EXACT_PREFIX + name for name in stored)}
    return _with_extras(header, points, _with_short_names(extras, present, losses), outdated)


def _store_colors(header: Header, record: Any, cloud: PointCloud, extras: Columns) -> Header:
    """LAS demands 16 bits. A note, or else the exact values, lets spcli undo the scaling."""
    assert cloud.color_scale is not None
    colors = [cloud[name] for name in COLORS]
    are_bytes = cloud.color_scale == 255 and all(
        np.array_equal(quantized(values, 1, "u1"), values) for values in colors
    )
    for name, values in zip(COLOR_NAMES, colors, strict=True):
        record[name] = quantized(values, 65535 / cloud.color_scale, "u2")
        if not are_bytes and not np.array_equal(record[name], values):
            extras[EXACT_PREFIX + name] = values
    return header.with_notes(color_scale=255 if are_bytes else None)


def _nearest(dimension: Any, values: Array) -> Array:
    return nearest_integers(values, dimension.min, dimension.max).astype(dimension.dtype or "u1")


def _fits(record: Any, name: str, values: Array) -> bool:
    return np.array_equal(_nearest(record.point_format.dimension_by_name(name), values), values)


def _store_standard(
    record: Any, name: str, values: Array, losses: Losses, has_extra_bytes: bool
) -> Columns:
    """Values that the standard field cannot hold are returned, for an extra one."""
    dimension, exact = record.point_format.dimension_by_name(name), {EXACT_PREFIX + name: values}
    if dimension.kind == laspy.DimensionKind.FloatingPoint:
        record[name] = values
        is_rounded = rounding_error(values, np.asarray(record[name])) > 0
        return exact if is_rounded else {}
    nearest = _nearest(dimension, values)
    if np.array_equal(nearest, values):
        record[name] = nearest
        return {}
    if name == "classification":
        raise SpcliError(
            f"point format {record.point_format.id} holds the classes 0 to {dimension.max}, "
            f"and not {values[nearest != values][0]}",
            f"Write them to another field with {option('label_field')}, "
            f"or write LAS 1.4 with {option('las_version', '1.4')}.",
        )
    # LAS asks for these on a scale of 16 bits, so a share of 1 is scaled and nothing is amiss.
    if name in ("intensity", "nir") and not ((values < 0) | (values > 1)).any():
        record[name] = quantized(values, 65535, "u2")
    else:
        record[name] = nearest
        loss = f"'{name}' is rounded into {dimension.min} to {dimension.max}"
        if has_extra_bytes:
            loss += f" for other programs, and its own values are in '{EXACT_PREFIX}{name}'"
        losses.append(loss)
    return exact


def _with_short_names(extras: Columns, standard: set[str], losses: Losses) -> Columns:
    named: Columns = {}
    for name, values in extras.items():
        short = name.encode()[:LONGEST_NAME].decode(errors="ignore")
        if short in named or short in standard:
            raise SpcliError(f"two fields would be named '{short}'")
        if short != name:
            losses.append(f"'{name}' is named '{short}'")
        named[short] = widened(values)
    return named


def _with_extras(
    header: Header, points: Array, extras: Columns, outdated: set[str]
) -> tuple[Header, Array]:
    """Points with the source's extra fields, less those that are outdated, and then the new."""
    kept = [field for field in header.extra_fields if field.name not in {*extras, *outdated}]
    if not extras and len(kept) == len(header.extra_fields):
        return header, points
    entries, columns = [], []
    for field in kept:
        columns.append(field.stored(points))
        if field.entry:
            entries.append(field.entry)
        else:  # Fields can only follow described bytes, and laspy misreads an entry for plain ones.
            stem = field.name.encode()[: LONGEST_NAME - 6].decode(errors="ignore")
            entries += [new_entry(f"{stem}_{i}", field.dtype) for i in range(field.count)]
    for name, values in extras.items():
        columns.append(values.astype(values.dtype.newbyteorder("<"), order="C")[:, None])
        entries.append(new_entry(name, values.dtype))
    if len(entries) > MOST_FIELDS:
        raise SpcliError(f"LAS holds {MOST_FIELDS} extra fields, and this needs {len(entries):,}")
    as_bytes = points.view(np.uint8).reshape(len(points), points.itemsize)
    standard = as_bytes[:, : header.point_format.num_standard_bytes]
    table = _side_by_side([standard, *(column.view(np.uint8) for column in columns)])
    point_format = laspy.PointFormat(header.point_format.id)
    if size := table.shape[1] - standard.shape[1]:
        kind = laspy.DimensionKind.UnsignedInteger
        point_format.dimensions.append(
            laspy.DimensionInfo(UNDESCRIBED, kind, 8 * size, size, False)
        )
    header.point_format.dimensions = point_format.dimensions
    described = header.with_record(Record(EXTRA_BYTES, b"Extra Bytes Record", b"".join(entries)))
    return described, table.view(point_format.dtype())[:, 0]


def _side_by_side(blocks: list[Array]) -> Array:
    """Concatenate tables of bytes. Copying each row as one value is several times faster."""
    rows = [block.view(f"V{block.shape[1]}")[:, 0] for block in blocks]
    joined = np.rec.fromarrays(rows)
    return np.frombuffer(joined, np.uint8).reshape(len(joined), joined.itemsize)
