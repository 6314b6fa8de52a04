"""Writing LAS and LAZ. A cloud from such a file keeps its header, records and VLRs."""

import datetime
import io
import itertools
import struct
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import laspy

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, option
from spcli.io.clouds import stamps
from spcli.io.clouds.columns import Losses, lost_georeference
from spcli.io.clouds.las import header as las
from spcli.io.clouds.las import laz
from spcli.io.clouds.las.fields import FieldEncoder, standard_names
from spcli.io.clouds.las.grid import store_coordinates, with_grid
from spcli.io.clouds.las.header import Header, Record
from spcli.io.clouds.las.reader import LasPoints
from spcli.io.clouds.las.versions import INDEX_RECORDS, format_in, in_version, under_header
from spcli.io.clouds.parts import Parts

# LAS demands a date. Today's would make a job's bytes depend on the day that it ran.
_DATE_OF_NEW_FILES = datetime.date(2000, 1, 1)

Check = Callable[[PointCloud, PointCloud], None]


def write(
    file: BinaryIO, parts: Parts, path: Path, later: Iterable[PointCloud], check: Check | None
) -> Losses:
    """Write the parts, and return what LAS could not hold.

    Args:
        later: More parts, which are read only once. See `is_one_pass`.
        check: Gets each part, and the cloud that its records decode to.
    """
    losses, first = Losses(), parts.first
    header, sets_coordinates = _header_for(first, losses), _sets_coordinates(first)

    def prepared(cloud: PointCloud) -> PointCloud:
        """In the header's point format, and without the points that LAS cannot hold."""
        if sets_coordinates and not (finite := cloud.finite).all():
            cloud = cloud.take(finite)
        if (source := cloud.details.las) is None or not cloud.details.las_layout.version:
            return cloud
        return under_header(cloud, header, ["gps_time"] if source.header.time_shift else [], losses)

    with_scales = with_grid(header, map(prepared, parts), losses) if sets_coordinates else header
    encoder = FieldEncoder(_with_crs(with_scales, first, losses), map(prepared, parts), losses)
    crs = encoder.header.crs(str(path))

    def encode(cloud: PointCloud) -> Array:
        is_unchanged = encoder.keeps_layout and not (cloud.fields.replaced or sets_coordinates)
        if is_unchanged and cloud.details.las is not None:
            points = cloud.details.las.records
        else:
            points = encoder.encode(cloud)
        if sets_coordinates:
            store_coordinates(encoder.header, points, cloud, losses)
        if check is not None:
            decoded = LasPoints(encoder.header, points).contents(crs).cloud("")
            stamps.restore_stamp(decoded.details, b"".join(encoder.header.data_of(las.STAMP)))
            check(cloud, decoded)
        return points

    blocks = (encode(prepared(cloud)) for cloud in itertools.chain(parts, later))
    written = _write_file(file, encoder.header, blocks, path.suffix.lower() == ".laz")
    if written < parts.count:
        losses.append(f"{parts.count - written:,} points without finite coordinates are left out")
    return losses


def _sets_coordinates(cloud: PointCloud) -> bool:
    return bool(cloud.details.las_layout.scales or set(cloud.fields.replaced) & set(AXIS_NAMES))


def is_one_pass(cloud: PointCloud) -> bool:
    """Whether the first part settles the header, as for a LAS source with only new classes."""
    if (source := cloud.details.las) is None or _sets_coordinates(cloud):
        return False
    return standard_names(cloud, laspy.PointFormat(10)).keys() <= {"classification"} and not (
        source.header.time_shift and cloud.details.las_layout.version
    )


def _header_for(cloud: PointCloud, losses: Losses) -> Header:
    """The source's header, or else a new one of LAS 1.4, unless another version is demanded."""
    version = cloud.details.las_layout.version
    if cloud.details.las is None:
        has_nir = "nir" in standard_names(cloud, laspy.PointFormat(8)).values()
        point_format = format_in(version, 6 if not cloud.color_scale else 8 if has_nir else 7)
        header = Header(laspy.LasHeader(point_format=point_format, version=version or "1.4"))
        date = _DATE_OF_NEW_FILES
    else:
        header = _kept_header(cloud.details.las.header, version, losses)
        date = header.fixed.creation_date or _DATE_OF_NEW_FILES
    # Of spcli's records, only the notes, which are JSON, are passed on.
    records = [r for r in header.records if r.kind[0] != stamps.KEY or r.data.startswith(b"{")]
    if line := stamps.stamp_line(cloud.details):
        records.insert(0, Record(las.STAMP, b"Stamp and labelling", line.encode() + b"\0"))
    header = replace(header, records=tuple(records))
    return header.with_fixed(generating_software="spcli", creation_date=date)


def _kept_header(header: Header, version: str | None, losses: Losses) -> Header:
    if any(record.kind[0] == b"copc" for record in header.records):
        losses.append("it is not COPC: the points are kept, and their index is not")
    if header.encoding & las.EXTERNAL_WAVEFORMS:
        losses.append("the waveforms stay in the input's .wdp file")
    if header.encoding & las.INTERNAL_WAVEFORMS and not header.data_of(las.WAVEFORMS):
        header = header.with_encoding(off=las.INTERNAL_WAVEFORMS)
        losses.append("the input's header promises waveforms, and they are not in the file")
    header = header.without(INDEX_RECORDS).with_fixed(start_of_waveform_data_packet_record=0)
    if version is not None:
        return in_version(header, version, losses)
    if header.fixed.version.minor == 0:
        losses.append("it is LAS 1.1, since 1.0 cannot be written")
        return header.with_fixed(version=laspy.header.Version(1, 1))
    return header


def _with_crs(header: Header, cloud: PointCloud, losses: Losses) -> Header:
    """Point formats from 6 on must state a CRS as WKT, and LAS before 1.4 as GeoTIFF keys."""
    details, needs_wkt = cloud.details, header.point_format.id >= 6
    crs, stored = details.crs, header.crs("")
    if details.adjustments.moves_points and not details.crs_is_stated:
        crs = None  # The points are no longer where the CRS says.
    if crs is None:
        losses += lost_georeference(cloud)
        header = header.without(las.CRS_RECORDS) if stored or needs_wkt else header
        return header.with_encoding(on=las.HAS_WKT) if needs_wkt else header
    is_stored = stored is not None and stored.states(crs)
    is_stored &= not details.crs_is_stated
    if header.fixed.version.minor >= 4:
        if is_stored and ((header.encoding & las.HAS_WKT and crs.wkt) or not needs_wkt):
            return header
        try:
            return header.with_wkt(crs.as_wkt())
        except SpcliError:
            if is_stored and not details.las_layout.version:
                return header  # The input breaks the rule already, and is copied as it is.
            raise
    if is_stored and not (details.las_layout.version and crs.wkt):
        return header
    if keys := crs.as_keys():
        return header.with_geo_keys(keys)
    if details.crs_is_stated:
        raise SpcliError(
            f"LAS {header.fixed.version} holds only a CRS with an EPSG code",
            f"Write LAS 1.4 with {option('las_version', '1.4')}.",
        )
    if not (is_stored and crs.keys):
        losses.append("its CRS has no EPSG code and is WKT, which older programs ignore")
    return header if is_stored else header.with_wkt(crs.as_wkt()).with_encoding(off=las.HAS_WKT)


def _write_file(file: BinaryIO, header: Header, blocks: Iterable[Array], compress: bool) -> int:
    """Returns the number of points."""
    packed = io.BytesIO()
    records = [record for record in header.records if not record.is_extended]
    for record in records:
        record.write(packed)
    fixed = header.with_fixed(extra_vlr_bytes=packed.getvalue() + header.padding).fixed
    backend = laspy.LazBackend.LazrsParallel if laz.may_use_threads() else laspy.LazBackend.Lazrs
    try:
        # With "ignore", laspy passes on the bytes of header text that is not ASCII.
        writer = laspy.LasWriter(file, fixed, compress, backend, False, encoding_errors="ignore")
        for points in blocks:
            if compress:
                laz.check_waveforms(points, fixed.point_format)
            writer.write_points(laspy.PackedPointRecord(points, fixed.point_format))
        writer.close()
    except (laspy.LaspyException, NotImplementedError) as error:
        raise SpcliError(f"laspy cannot write it: {error}") from None
    _patch(file, las.RECORD_COUNT_AT, "<I", len(records) + int(compress))
    extended = [record for record in header.records if record.is_extended]
    if extended and fixed.version.minor >= 4:
        _patch(file, las.EXTENDED_RECORDS_AT, "<QI", file.seek(0, io.SEEK_END), len(extended))
    for record in extended:
        if record.kind == las.WAVEFORMS:
            _patch(file, las.WAVEFORMS_AT, "<Q", file.seek(0, io.SEEK_END))
        file.seek(0, io.SEEK_END)
        record.write(file)
    return int(writer.header.point_count)


def _patch(file: BinaryIO, place: int, layout: str, *values: int) -> None:
    file.seek(place)
    file.write(struct.pack(layout, *values))
