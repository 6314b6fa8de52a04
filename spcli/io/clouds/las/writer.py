"""Writing LAS and LAZ. A cloud from such a file keeps its header, records and VLRs."""

import copy
import datetime
import io
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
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


def write(file: BinaryIO, parts: Parts, path: Path, check: Check | None = None) -> Losses:
    """Write the parts. `check` gets each part, and the cloud that its records decode to."""
    losses = Losses()
    is_one_pass = _first_part_shows_layout(parts.peek())
    source = parts.peek() if is_one_pass else parts.first
    header = _header_for(source, losses)
    # Otherwise the grid and the record layout each take a pass over all the parts.
    surveyed = _Prepared([source] if is_one_pass else parts, header, losses)
    written = _Prepared(parts.once(), header, losses)
    sets_coordinates = _sets_coordinates(source)
    if sets_coordinates:
        header = with_grid(header, surveyed, losses)
    encoder = FieldEncoder(_with_crs(header, source, losses), surveyed, losses)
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
            decoded = LasPoints(encoder.header, points, encoder.exact).contents(crs).cloud("")
            stamps.restore_stamp(decoded.details, b"".join(encoder.header.data_of(las.STAMP)))
            check(cloud, decoded)
        return points

    _write_file(file, encoder.header, map(encode, written), path.suffix.lower() == ".laz")
    if written.left_out:
        losses.append(f"{written.left_out:,} points without finite coordinates are left out")
    return losses


def _sets_coordinates(cloud: PointCloud) -> bool:
    return bool(cloud.details.las_layout.scales or set(cloud.fields.replaced) & set(AXIS_NAMES))


def _first_part_shows_layout(cloud: PointCloud) -> bool:
    """True for a LAS source that gets only new classes and extra fields, which needs one pass."""
    if (source := cloud.details.las) is None or _sets_coordinates(cloud):
        return False
    return standard_names(cloud, laspy.PointFormat(10)).keys() <= {"classification"} and not (
        source.header.time_shift and cloud.details.las_layout.version
    )


@dataclass
class _Prepared:
    """The parts in the header's point format, without the points that LAS cannot hold."""

    parts: Iterable[PointCloud]
    header: Header
    losses: Losses
    left_out: int = 0

    def __iter__(self) -> Iterator[PointCloud]:
        return map(self._prepare, self.parts)

    def _prepare(self, cloud: PointCloud) -> PointCloud:
        if _sets_coordinates(cloud) and not (finite := cloud.finite).all():
            self.left_out += int((~finite).sum())
            cloud = cloud.take(finite)
        source = cloud.details.las
        if not (isinstance(source, LasPoints) and cloud.details.las_layout.version):
            return cloud
        recoded = ["gps_time"] if source.header.time_shift else []
        return under_header(cloud, replace(source, header=self.header), recoded, self.losses)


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


def _write_file(file: BinaryIO, header: Header, parts: Iterable[Array], compress: bool) -> None:
    fixed, packed = copy.deepcopy(header.fixed), io.BytesIO()
    records = [record for record in header.records if not record.is_extended]
    for record in records:
        record.write(packed)
    fixed.extra_vlr_bytes = packed.getvalue() + header.padding
    backend = laspy.LazBackend.LazrsParallel if laz.may_use_threads() else laspy.LazBackend.Lazrs
    try:
        # With "ignore", laspy passes on the bytes of header text that is not ASCII.
        writer = laspy.LasWriter(file, fixed, compress, backend, False, encoding_errors="ignore")
        for points in parts:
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


def _patch(file: BinaryIO, place: int, layout: str, *values: int) -> None:
    file.seek(place)
    file.write(struct.pack(layout, *values))
