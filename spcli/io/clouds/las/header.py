"""A LAS file's header and its variable-length records (VLRs).

VLRs are kept as bytes, because laspy rewrites those that it knows, cuts long names, and fails on
text that is not ASCII. docs/formats.md lists what spcli does with each field of the header.
"""

import copy
import io
import json
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import laspy
import numpy as np
from laspy.vlrs.known import ExtraBytesStruct

from spcli.data.cloud import EXACT_PREFIX, canonical_name
from spcli.data.crs import VERTICAL_CITATION, Crs, GeoKeys
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError
from spcli.io.clouds.records import count_mismatch
from spcli.io.text import as_utf8

UNDESCRIBED = "ExtraBytes"  # The name of the bytes that no descriptor covers.
LONGEST_NAME, LONGEST_RECORD = 32, 65_535

# An extra field's descriptor, as spcli writes it: a type, counted from 1, and a name.
_DESCRIPTOR = struct.Struct(f"<2xBx{LONGEST_NAME}s156x")
_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
MOST_FIELDS = LONGEST_RECORD // _DESCRIPTOR.size


@dataclass(frozen=True)
class ExtraField:
    name: str
    dtype: np.dtype[Any]
    count: int
    start: int  # The byte offset within a point record.
    descriptor: bytes | None  # None for bytes without a type.

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.count

    def values(self, points: Array) -> Array:
        """The values with their scale and offset applied, and NaN for `no_data`."""
        table = points.view(np.uint8).reshape(len(points), points.itemsize)
        values = stored = table[:, self.start : self.start + self.size].view(self.dtype)
        stated = ExtraBytesStruct.from_buffer_copy(self.descriptor or bytes(_DESCRIPTOR.size))
        if stated.scale or stated.offset:
            values = stored * np.array(stated.scale or [1.0]) + (stated.offset or 0)
        with np.errstate(all="ignore"):
            if stated.no_data is not None and (is_missing := stored == stated.no_data).any():
                values = np.where(is_missing, np.nan, values)
        return values[:, 0] if self.count == 1 else values


def new_descriptor(name: str, dtype: np.dtype[Any]) -> bytes:
    return _DESCRIPTOR.pack(1 + _TYPES.index(dtype.str[1:]), name.encode())


def _described_fields(data: bytes, start: int) -> Iterator[ExtraField]:
    for place in range(0, len(data), _DESCRIPTOR.size):
        stated = ExtraBytesStruct.from_buffer_copy(data, place)
        name, code = as_utf8(stated.name).decode(), stated.data_type
        if code > 3 * len(_TYPES):
            raise SpcliError(f"the extra field '{name}' has the type {code}, which LAS lacks")
        if count := stated.num_elements():
            field = ExtraField(
                name, stated.dtype().base, count, start, bytes(stated) if code else None
            )
            yield field
            start += field.size


# A kind of record is its user ID and its record ID.
Kind = tuple[bytes, int]
EXTRA_BYTES = (b"LASF_Spec", 4)
WAVEFORMS = (b"LASF_Spec", 65535)
WKT = (b"LASF_Projection", 2112)
GEO_KEYS = (b"LASF_Projection", 34735)
_GEO_DOUBLES, _GEO_TEXT = (b"LASF_Projection", 34736), (b"LASF_Projection", 34737)
_LIBLAS_WKT = (b"liblas", 2112)
CRS_RECORDS = (WKT, GEO_KEYS, _GEO_DOUBLES, _GEO_TEXT, _LIBLAS_WKT)
LASZIP = (b"laszip encoded", 22204)
NOTES = (b"spcli", 1)  # How to get back the values of a cloud from another format, as JSON.
NOTES_VERSION = 1
STAMP = (b"spcli", 2)

# Bits of the global encoding.
STANDARD_TIME, INTERNAL_WAVEFORMS, EXTERNAL_WAVEFORMS, SYNTHETIC_RETURNS = 1, 2, 4, 8
HAS_WKT, HAS_TIME_OFFSET = 16, 64

# Byte offsets in the fixed header.
RECORD_COUNT_AT, WAVEFORMS_AT, EXTENDED_RECORDS_AT = 100, 227, 235
_DATE_AT, _SIZES_AT, _LEGACY_COUNT_AT, _SCALES_AT = 90, 94, 107, 131
_SHORTEST_HEADER, _VERSION_AT, _NEWEST_VERSION = 227, 24, (1, 5)
_RECORD, _EXTENDED_RECORD = struct.Struct("<2x16sHH32s"), struct.Struct("<2x16sHQ32s")


@dataclass(frozen=True)
class Record:
    kind: Kind
    description: bytes
    data: bytes
    is_extended: bool = False  # An extended record follows the points.
    # Waveforms may be larger than memory, so they stay in their file: its path, start and length.
    span: tuple[Path, int, int] | None = None

    def write(self, file: BinaryIO) -> None:
        layout = _EXTENDED_RECORD if self.is_extended else _RECORD
        length = self.span[2] if self.span else len(self.data)
        file.write(layout.pack(*self.kind, length, self.description) + self.data)
        if self.span:
            with self.span[0].open("rb") as source:
                source.seek(self.span[1])
                for start in range(0, length, 1 << 20):
                    file.write(source.read(min(1 << 20, length - start)))


@dataclass(frozen=True)
class Header:
    fixed: Any  # laspy's header, without VLRs. It holds all extra bytes as one field.
    records: tuple[Record, ...] = ()
    padding: bytes = b""  # Between the VLRs and the points.
    exact: frozenset[str] = frozenset()  # The fields whose values are in `exact_NAME`.

    @property
    def encoding(self) -> int:
        return int(self.fixed.global_encoding.value)

    @property
    def time_shift(self) -> float:
        """The seconds to add to stored times to get adjusted standard GPS time, as before 1.5."""
        has_offset = self.fixed.version.minor >= 5 and self.encoding & HAS_TIME_OFFSET
        return 1e6 * self.fixed.gps_time_offset - 1e9 if has_offset else 0.0

    @property
    def point_format(self) -> Any:
        return self.fixed.point_format

    @property
    def scales(self) -> Array:
        return np.asarray(self.fixed.scales)

    def data_of(self, kind: Kind) -> list[bytes]:
        return [record.data for record in self.records if record.kind == kind]

    def with_fixed(self, **changes: Any) -> "Header":
        fixed = copy.copy(self.fixed)
        for name, value in changes.items():
            setattr(fixed, name, value)
        return replace(self, fixed=fixed)

    def with_encoding(self, on: int = 0, off: int = 0) -> "Header":
        return self.with_fixed(
            global_encoding=laspy.header.GlobalEncoding(self.encoding & ~off | on)
        )

    def with_format(self, version: str, point_format: int, extra_bytes: int) -> "Header":
        fixed, layout = self.with_fixed(vlrs=[]).fixed, laspy.PointFormat(point_format)
        if extra_bytes:
            kind = laspy.DimensionKind.UnsignedInteger
            extra = laspy.DimensionInfo(UNDESCRIBED, kind, 8 * extra_bytes, extra_bytes, False)
            layout.dimensions.append(extra)
        fixed.set_version_and_point_format(laspy.header.Version.from_str(version), layout)
        fixed.vlrs.clear()
        return replace(self, fixed=fixed)

    def without(self, kinds: Collection[Kind]) -> "Header":
        return replace(self, records=tuple(r for r in self.records if r.kind not in kinds))

    def with_record(self, record: Record) -> "Header":
        """The record replaces all others of its kind."""
        place = next((i for i, r in enumerate(self.records) if r.kind == record.kind), None)
        others = [each for each in self.records if each.kind != record.kind]
        others.insert(len(others) if place is None else place, record)
        return replace(self, records=tuple(others))

    @cached_property
    def extra_fields(self) -> list[ExtraField]:
        """Some surveys describe them in several VLRs, or have an outdated one."""
        fields: list[ExtraField] = []
        start, end = self.point_format.num_standard_bytes, self.point_format.size
        for index, data in enumerate(self.data_of(EXTRA_BYTES) if start < end else ()):
            more = [] if len(data) % _DESCRIPTOR.size else list(_described_fields(data, start))
            needed = start + sum(field.size for field in more)
            if needed <= end:
                fields, start = fields + more, needed
            elif index == 0:
                raise SpcliError(
                    f"its extra fields need points of {needed} bytes, and they have {end}"
                )
        if start < end:
            fields.append(ExtraField(UNDESCRIBED, np.dtype("u1"), end - start, start, None))
        named: dict[str, ExtraField] = {}
        standard = {*AXIS_NAMES, *self.point_format.standard_dimension_names}
        for field in fields:
            name = field.name
            while name in named or name in standard:
                name += "_"
            named[name] = replace(field, name=name)
        return list(named.values())

    @cached_property
    def names(self) -> dict[str, str]:
        """From each field's name in a cloud to its name in the file."""
        standard = list(self.point_format.standard_dimension_names)[3:]
        extra = [field.name for field in self.extra_fields]
        hidden = {EXACT_PREFIX + name for name in self.exact}
        stored = [name for name in (*AXIS_NAMES, *standard, *extra) if name not in hidden]
        names: dict[str, str] = {}
        for name in stored:
            short = canonical_name(name)
            names[name if short in stored or short in names else short] = name
        return names

    @cached_property
    def notes(self) -> dict[str, Any]:
        with suppress(ValueError, IndexError, KeyError, TypeError):
            notes: dict[str, Any] = json.loads(self.data_of(NOTES)[-1][:1000])
            if notes["format_version"] == NOTES_VERSION:
                return notes
        return {}

    def with_notes(self, **changes: int | None) -> "Header":
        notes = {key: value for key, value in (self.notes | changes).items() if value is not None}
        notes.pop("format_version", None)
        if not notes:
            return self.without([NOTES])
        text = json.dumps({"format_version": NOTES_VERSION} | notes)
        return self.with_record(Record(NOTES, b"Scales of the original values", text.encode()))

    def crs(self, source: str) -> Crs | None:
        texts = [*self.data_of(WKT), *self.data_of(_LIBLAS_WKT), b""]
        wkt = as_utf8(texts[0].strip(b"\0 '")).decode()
        doubles, text = (b"".join(self.data_of(kind)[:1]) for kind in (_GEO_DOUBLES, _GEO_TEXT))
        numbers = np.frombuffer(doubles, "<f8", len(doubles) // 8).tolist()
        keys: GeoKeys = {}
        for data in self.data_of(GEO_KEYS):
            for key, place, count, value in struct.iter_unpack("<4H", data[8 : len(data) // 8 * 8]):
                if key and place == 0:
                    keys[key] = value
                elif place == _GEO_DOUBLES[1]:
                    keys[key] = tuple(numbers[value : value + count])
                elif key == VERTICAL_CITATION and not wkt:  # A WKT names the datum better.
                    keys[key] = as_utf8(text[value : value + count].strip(b"\0| ")).decode()
        crs = Crs(source, wkt, keys, bool(self.encoding & HAS_WKT))
        return None if crs.is_empty else crs

    def with_wkt(self, wkt: str) -> "Header":
        record = Record(WKT, b"OGC coordinate system", wkt.encode() + b"\0")
        return self.without(CRS_RECORDS).with_record(record).with_encoding(on=HAS_WKT)

    def with_geo_keys(self, keys: GeoKeys) -> "Header":
        entries, doubles, text = [(1, 1, 0, len(keys))], list[float](), b""
        for key, value in sorted(keys.items()):
            if isinstance(value, tuple):
                entries.append((key, _GEO_DOUBLES[1], len(value), len(doubles)))
                doubles += value
            elif isinstance(value, str):
                text = f"{value}|".encode()
                entries.append((key, _GEO_TEXT[1], len(text), 0))
            else:
                entries.append((key, 0, 1, value))
        records = [Record(GEO_KEYS, b"GeoTIFF keys", np.array(entries, "<u2").tobytes())]
        values = {_GEO_DOUBLES: np.array(doubles, "<f8").tobytes(), _GEO_TEXT: text}
        records += [Record(kind, b"", data) for kind, data in values.items() if data]
        header = self.without(CRS_RECORDS).with_encoding(off=HAS_WKT)
        return replace(header, records=(*header.records, *records))


def read_header(file: BinaryIO, size: int) -> Header:
    """The header without its extended records."""
    start = file.read(_SHORTEST_HEADER)
    if not start.startswith(b"LASF"):
        raise SpcliError("this is not a LAS file: it does not start with 'LASF'")
    if size < _SHORTEST_HEADER:
        raise SpcliError(f"a LAS header needs {_SHORTEST_HEADER} bytes, but the file has {size}")
    if not (1, 0) <= (version := tuple(start[_VERSION_AT : _VERSION_AT + 2])) <= _NEWEST_VERSION:
        raise SpcliError(f"the header says LAS {version[0]}.{version[1]}; spcli reads 1.0 to 1.5")
    header_size, points_start, record_count = struct.unpack_from("<HII", start, _SIZES_AT)
    if size < points_start:
        raise count_mismatch(points_start, size, "bytes before the first point")
    if not _SHORTEST_HEADER <= header_size <= points_start - record_count * _RECORD.size:
        raise SpcliError(f"the header and its {record_count:,} VLRs do not fit before the points")
    scales, offsets = grid = np.reshape(struct.unpack_from("<6d", start, _SCALES_AT), (2, 3))
    if not ((np.abs(grid) < 1e290).all() and scales.all()):  # So every coordinate is finite.
        raise SpcliError(
            f"the header's coordinate scales are {scales.tolist()}, with offsets {offsets.tolist()}"
        )
    fixed = _parse_fixed(bytearray(start + file.read(header_size - _SHORTEST_HEADER)))
    fixed.offset_to_point_data = points_start
    records = _read_records(file, record_count, points_start, is_extended=False)
    return Header(fixed, records, file.read(points_start - file.tell()))


def _parse_fixed(data: bytearray) -> Any:
    struct.pack_into("<II", data, _SIZES_AT + 2, len(data), 0)
    day, year = struct.unpack_from("<HH", data, _DATE_AT)
    if day > 366 or not 1 < year < 9999:
        struct.pack_into("<HH", data, _DATE_AT, 0, 0)
    try:
        fixed = laspy.LasHeader.read_from(io.BytesIO(data))
    except laspy.errors.PointFormatNotSupported as error:
        raise SpcliError(f"the header gives the point format {error}, which LAS lacks") from None
    except (laspy.LaspyException, struct.error) as error:
        raise SpcliError(f"the header contradicts itself: {error}") from None
    # Programs that predate LAS 1.4 fill in only the older, 32-bit count.
    fixed.point_count = fixed.point_count or struct.unpack_from("<I", data, _LEGACY_COUNT_AT)[0]
    return fixed


def with_extended_records(header: Header, file: BinaryIO, size: int) -> Header:
    fixed = header.fixed
    start, count = fixed.start_of_first_evlr, fixed.number_of_evlrs
    file.seek(min(start, size))
    extended = _read_records(file, count, size, is_extended=True)
    # LAS 1.3 has one extended record, the waveforms, which only their own offset points to.
    start = fixed.start_of_waveform_data_packet_record
    if not count and header.encoding & INTERNAL_WAVEFORMS and fixed.offset_to_point_data <= start:
        file.seek(min(start, size))
        with suppress(SpcliError):  # The points are whole, and the writer reports the waveforms.
            extended = _read_records(file, 1, size, is_extended=True)
    return replace(header, records=header.records + extended)


def _read_records(file: BinaryIO, count: int, end: int, is_extended: bool) -> tuple[Record, ...]:
    layout = _EXTENDED_RECORD if is_extended else _RECORD
    records: list[Record] = []
    for _ in range(count):
        start = file.read(layout.size).ljust(layout.size, b"\xff")
        user, number, length, description = layout.unpack(start)
        if file.tell() + length > end:
            where = "the file ends" if is_extended else "the points start"
            raise SpcliError(f"{where} before the end of VLR {len(records) + 1} of {count:,}")
        kind = user.partition(b"\0")[0], number
        if is_extended and kind in (WAVEFORMS, (b"LAS_Spec", WAVEFORMS[1])):  # Leica's spelling.
            span = Path(file.name).absolute(), file.tell(), length
            records.append(Record(WAVEFORMS, description, b"", True, span))
            file.seek(length, io.SEEK_CUR)
        else:
            records.append(Record(kind, description, file.read(length), is_extended))
    return tuple(records)
