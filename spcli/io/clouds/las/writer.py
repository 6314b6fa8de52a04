"""Writing LAS and LAZ. A cloud that came from such a file keeps its header, points and VLRs."""

import copy
import datetime
import re
import struct
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, option
from spcli.io.clouds import stamps
from spcli.io.clouds.columns import Losses, lost_georeference
from spcli.io.clouds.las import header as places
from spcli.io.clouds.las import laz
from spcli.io.clouds.las.fields import standard_names, store_fields
from spcli.io.clouds.las.grid import store_at_scales, store_coordinates
from spcli.io.clouds.las.header import LASZIP, WAVEFORMS, WKT, Header, Record, geo_keys_record
from spcli.io.clouds.las.reader import fields_of
from spcli.io.clouds.las.versions import format_in, in_version

# LAS demands a date. Today's would make a job's bytes depend on the day that it ran.
_DATE_OF_NEW_FILES = datetime.date(2000, 1, 1)
_SECONDS_IN_A_WEEK = 604_800
_LASTOOLS_INDEX = (b"LAStools", 30)
_CRS_USERS = (WKT[0], b"liblas")


def write(file: BinaryIO, cloud: PointCloud, path: Path, rest: Iterable[PointCloud] = ()) -> Losses:
    """`rest` are further parts of the LAS file that `cloud` came from."""
    losses = Losses()
    header, points = _as_las(cloud, losses)
    header = _with_crs(header, cloud, losses)
    if stamp := stamps.stamp_line(cloud.details):
        record = Record((stamps.KEY, 1), b"The frame's stamp", stamp.encode() + b"\0")
        header = replace(header, records=(record, *header.without(stamps.KEY).records))
    fixed, compress = copy.deepcopy(header.fixed), path.suffix.lower() == ".laz"
    records = [record for record in header.records if not record.is_extended]
    fixed.extra_vlr_bytes = b"".join(map(Record.packed, records)) + header.padding
    backend = laspy.LazBackend.LazrsParallel if laz.may_use_threads() else laspy.LazBackend.Lazrs
    try:
        # With "ignore", laspy passes on the bytes of header text that is not ASCII.
        writer = laspy.LasWriter(file, fixed, compress, backend, False, encoding_errors="ignore")
        writer.write_points(laspy.PackedPointRecord(points, fixed.point_format))
        for part in rest:
            part_header, points = _as_las(part, losses)
            if part_header.extra_fields != header.extra_fields:
                raise SpcliError("its parts need different extra fields, so it cannot be streamed")
            writer.write_points(laspy.PackedPointRecord(points, fixed.point_format))
        writer.close()
    except (laspy.LaspyException, NotImplementedError) as error:
        raise SpcliError(f"laspy cannot write it: {error}") from None
    _patch(file, places.RECORD_COUNT_AT, "<I", len(records) + int(compress))
    _append_extended_records(file, [record for record in header.records if record.is_extended])
    return list(dict.fromkeys(losses))


def _patch(file: BinaryIO, place: int, layout: str, *values: int) -> None:
    file.seek(place)
    file.write(struct.pack(layout, *values))


def _append_extended_records(file: BinaryIO, records: list[Record]) -> None:
    if records:
        _patch(file, places.EXTENDED_RECORDS_AT, "<QI", file.seek(0, 2), len(records))
    for record in records:
        if record.kind == WAVEFORMS:
            _patch(file, places.WAVEFORMS_AT, "<Q", file.seek(0, 2))
        file.seek(0, 2)
        file.write(record.packed())


def _as_las(cloud: PointCloud, losses: Losses) -> tuple[Header, Array]:
    if not (finite := cloud.finite).all():
        losses.append(f"{(~finite).sum():,} points without finite coordinates are left out")
        cloud = cloud.take(finite)
    layout = cloud.details.las_layout
    if (source := cloud.details.las) is None:
        header, points = _new_file(cloud)
        changed = list(cloud.fields)
    else:
        header, kind = _like_source(source.header, layout.version, losses), source.records.dtype
        points = source.records.view(f"V{kind.itemsize}").copy().view(kind)  # Not field by field.
        changed = _changed_fields(cloud, PointCloud(fields_of(header, points)))
        if layout.version:
            header, points = in_version(header, points, layout.version, changed, losses)
    have_moved = bool(set(changed) & set(AXIS_NAMES))
    if layout.scales:
        header = store_at_scales(header, points, cloud, have_moved, losses)
    elif have_moved:
        header = store_coordinates(header, points, cloud, losses)
    names = [name for name in changed if name not in tuple(AXIS_NAMES)]
    return store_fields(header, points, cloud, names, losses)


def _changed_fields(cloud: PointCloud, stored: PointCloud) -> list[str]:
    added = cloud.fields.keys() - stored.fields.keys()
    # A result replaces its field in every part of a file, even where it happens to equal it.
    replaced = {re.sub(r"^(original_)+", "", name) for name in added}
    return [
        name
        for name, values in cloud.fields.items()
        if name in added | replaced or not _are_equal(stored.fields[name], values)
    ]


def _are_equal(a: Array, b: Array) -> bool:
    """Looking for NaN is slow, and seldom needed."""
    return np.array_equal(a, b) or np.array_equal(a, b, equal_nan=b.dtype.kind == "f")


def _new_file(cloud: PointCloud) -> tuple[Header, Array]:
    """LAS 1.4 unless another is demanded, with every point a single return."""
    names = standard_names(cloud, list(cloud.fields), laspy.PointFormat(8))
    point_format = 6 if not cloud.color_scale else 8 if "nir" in names.values() else 7
    version = cloud.details.las_layout.version or "1.4"
    fixed = laspy.LasHeader(point_format=format_in(version, point_format), version=version)
    fixed.generating_software, fixed.creation_date = "spcli", _DATE_OF_NEW_FILES
    times = [cloud[name] for name, standard in names.items() if standard == "gps_time"]
    if times and ((times[0] < 0) | (times[0] > _SECONDS_IN_A_WEEK)).any():
        fixed.global_encoding.gps_time_type = laspy.header.GpsTimeType.STANDARD
    point = laspy.PackedPointRecord.zeros(1, fixed.point_format)
    point["return_number"] = point["number_of_returns"] = np.ones(1, np.uint8)
    return Header(fixed), point.array.repeat(len(cloud))


def _like_source(source: Header, version: str | None, losses: Losses) -> Header:
    if any(record.kind[0] == b"copc" for record in source.records):
        losses.append("it is not COPC: the points are kept, and their index is not")
    # An index of where points lie in the old file would be wrong in the new one.
    kept = source.without(b"copc", LASZIP[0]).records
    records = tuple(record for record in kept if record.kind != _LASTOOLS_INDEX)
    fixed = copy.deepcopy(source.fixed)
    fixed.creation_date = fixed.creation_date or _DATE_OF_NEW_FILES
    fixed.start_of_waveform_data_packet_record = 0
    if str(fixed.version) == "1.0" and version is None:
        fixed.version = laspy.header.Version(1, 1)
        losses.append("it is LAS 1.1, since 1.0 cannot be written")
    if fixed.global_encoding.waveform_data_packets_internal and fixed.version.minor < 4:
        fixed.global_encoding.waveform_data_packets_internal = False
        losses.append("the waveforms are left out")
    return replace(source, fixed=fixed, records=records)


def _with_crs(header: Header, cloud: PointCloud, losses: Losses) -> Header:
    """Point formats from 6 on must state a CRS as WKT, and LAS before 1.4 as GeoTIFF's keys."""
    details, needs_wkt = cloud.details, header.point_format.id >= 6
    crs, encoding = details.crs, header.fixed.global_encoding
    if details.crs_is_stated:
        header = header.without(*_CRS_USERS)
    elif details.adjustments.moves_points:  # They are no longer where the CRS says.
        header, crs = header.without(*_CRS_USERS), None
    own = header.crs("")
    if crs and header.fixed.version.minor >= 4:
        lacks_wkt = own is None or (needs_wkt and not encoding.wkt)
        if lacks_wkt and (wkt := crs.as_wkt()):
            record = Record(WKT, b"OGC coordinate system", wkt.encode() + b"\0")
            header, encoding.wkt = header.without(*_CRS_USERS).with_record(record), True
    elif crs and (own is None or (details.las_layout.version and own.wkt)):
        if keys := crs.as_keys():
            header = header.without(*_CRS_USERS).with_record(geo_keys_record(keys))
        elif details.crs_is_stated:
            raise SpcliError(
                f"LAS {header.fixed.version} holds only a CRS with an EPSG code",
                f"Write LAS 1.4 with {option('las_version', '1.4')}.",
            )
        elif own is not None and not own.keys:
            losses.append("its CRS has no EPSG code and stays WKT, which older programs ignore")
    if header.crs("") is None:
        losses += lost_georeference(cloud)
        if needs_wkt:
            encoding.wkt = True
    return header
