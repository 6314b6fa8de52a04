"""All of a LAS file but its points.

Variable-length records (VLRs) stay as their bytes. laspy rewrites those that it knows, cuts long
names, and fails on text that is not ASCII.
"""

import io
import json
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, BinaryIO

import laspy
import numpy as np

from spcli.data.crs import Crs
from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.io.clouds.las.extra_bytes import ExtraField, parse_extra_fields
from spcli.io.clouds.records import count_mismatch
from spcli.io.text import decode_text

# Each kind of record has a user and a number.
Kind = tuple[bytes, int]
EXTRA_BYTES = (b"LASF_Spec", 4)
WAVEFORMS = (b"LASF_Spec", 65535)
WKT = (b"LASF_Projection", 2112)
GEO_KEYS = (b"LASF_Projection", 34735)
LASZIP = (b"laszip encoded", 22204)
NOTES = (b"spcli", 1)  # How to get back the values of a cloud from another format, as JSON.
NOTES_VERSION = 1

# Places in the fixed header.
RECORD_COUNT_AT, WAVEFORMS_AT, EXTENDED_RECORDS_AT = 100, 227, 235
_DATE_AT, _SIZES_AT, _LEGACY_COUNT_AT, _SCALES_AT = 90, 94, 107, 131
_SHORTEST_HEADER = 227
_RECORD, _EXTENDED_RECORD = struct.Struct("<2x16sHH32s"), struct.Struct("<2x16sHQ32s")


@dataclass(frozen=True)
class Record:
    kind: Kind
    description: bytes
    data: bytes
    is_extended: bool = False  # Then it follows the points.

    def packed(self) -> bytes:
        layout = _EXTENDED_RECORD if self.is_extended else _RECORD
        return layout.pack(*self.kind, len(self.data), self.description) + self.data


@dataclass(frozen=True)
class Header:
    fixed: Any  # laspy's header, without VLRs. To it, all extra bytes are one field.
    records: tuple[Record, ...] = ()
    padding: bytes = b""  # Between the VLRs and the points.

    @property
    def point_format(self) -> Any:
        return self.fixed.point_format

    @property
    def scales(self) -> Array:
        return np.asarray(self.fixed.scales)

    def data_of(self, kind: Kind) -> list[bytes]:
        return [record.data for record in self.records if record.kind == kind]

    def without(self, *users: bytes) -> "Header":
        return replace(self, records=tuple(r for r in self.records if r.kind[0] not in users))

    def with_record(self, record: Record) -> "Header":
        """In place of all others of its kind."""
        place = next((i for i, r in enumerate(self.records) if r.kind == record.kind), None)
        others = [each for each in self.records if each.kind != record.kind]
        others.insert(len(others) if place is None else place, record)
        return replace(self, records=tuple(others))

    @cached_property
    def extra_fields(self) -> list[ExtraField]:
        return parse_extra_fields(self.data_of(EXTRA_BYTES), self.point_format)

    @cached_property
    def notes(self) -> dict[str, Any]:
        with suppress(ValueError, IndexError, KeyError, TypeError):
            notes: dict[str, Any] = json.loads(self.data_of(NOTES)[0][:1000])
            if notes["format_version"] == NOTES_VERSION:
                return notes
        return {}

    def with_notes(self, **changes: int | None) -> "Header":
        notes = {key: value for key, value in (self.notes | changes).items() if value is not None}
        notes.pop("format_version", None)
        if not notes:
            return self.without(NOTES[0])
        text = json.dumps({"format_version": NOTES_VERSION} | notes)
        return self.with_record(Record(NOTES, b"Scales of the original values", text.encode()))

    def crs(self, source: str) -> Crs | None:
        wkt = decode_text(next(iter(self.data_of(WKT)), b"").strip(b"\0 '"))
        entries = (entry for data in self.data_of(GEO_KEYS) for entry in _geo_keys(data))
        keys = {key: value for key, location, _, value in entries if key and location == 0}
        return Crs(source, wkt, keys, bool(self.fixed.global_encoding.wkt)) if wkt or keys else None


def geo_keys_record(keys: dict[int, int]) -> Record:
    entries = [(1, 1, 0, len(keys)), *((key, 0, 1, value) for key, value in sorted(keys.items()))]
    return Record(GEO_KEYS, b"GeoTIFF keys", np.array(entries, "<u2").tobytes())


def _geo_keys(data: bytes) -> Iterable[tuple[int, ...]]:
    return struct.iter_unpack("<4H", data[8 : len(data) // 8 * 8])


def read_header(file: BinaryIO, size: int) -> Header:
    """Without the extended records, which may be large."""
    start = file.read(_SHORTEST_HEADER)
    if not start.startswith(b"LASF"):
        raise SpcliError("this is not a LAS file: it does not start with 'LASF'")
    if size < _SHORTEST_HEADER:
        raise SpcliError(f"a LAS header needs {_SHORTEST_HEADER} bytes, but the file has {size}")
    header_size, points_start, record_count = struct.unpack_from("<HII", start, _SIZES_AT)
    if size < points_start:
        raise count_mismatch(points_start, size, "bytes before the first point")
    if not _SHORTEST_HEADER <= header_size <= points_start - record_count * _RECORD.size:
        raise SpcliError(f"the header and its {record_count:,} VLRs do not fit before the points")
    scales = np.array(struct.unpack_from("<3d", start, _SCALES_AT))
    if not (np.isfinite(scales) & (scales != 0)).all():
        raise SpcliError(f"the header's coordinate scales are {scales.tolist()}")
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
    file.seek(min(header.fixed.start_of_first_evlr, size))
    extended = _read_records(file, header.fixed.number_of_evlrs, size, is_extended=True)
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
        records.append(Record(kind, description, file.read(length), is_extended))
    return tuple(records)
