"""Reading PCD: ascii, binary and binary_compressed."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spcli import _core
from spcli.data.cloud import CloudDetails
from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.io.clouds import records
from spcli.io.clouds.columns import with_exact_restored
from spcli.io.clouds.contents import Contents, ReadOptions
from spcli.io.clouds.records import Field

NO_VIEWPOINT = (0, 0, 0, 1, 0, 0, 0)
_KEYS = {"VERSION", "FIELDS", "COLUMNS", "SIZE", "TYPE", "COUNT"}
_KEYS |= {"WIDTH", "HEIGHT", "VIEWPOINT", "POINTS", "DATA"}
_SIZES = {"F": (2, 4, 8), "I": (1, 2, 4, 8), "U": (1, 2, 4, 8)}
_GREATEST_LZF_RATIO = 88  # Three bytes repeat at most 264.

Header = dict[str, list[str]]


def read(path: Path, _: ReadOptions) -> Contents:
    data = path.read_bytes()
    header, start = _read_header(data)
    fields = _fields(header)
    points = _point_count(header)
    encoding = " ".join(header["DATA"]).lower()
    if encoding == "ascii" and (
        quick := records.plain_text_records(memoryview(data)[start:], fields, points)
    ):
        columns = quick
    elif encoding == "ascii":
        lines = [line for line in records.text_lines(data, start) if not line.startswith(b"#")]
        if len(lines) != points:
            raise records.count_mismatch(points, len(lines))
        columns = records.text_records(lines, fields)
    elif encoding == "binary":
        columns, end = records.binary_records(data, start, fields, points)
        records.refuse_surplus(data, end)
    elif encoding == "binary_compressed":
        columns = _compressed_records(data, start, fields, points)
    else:
        raise SpcliError(f"DATA is '{encoding[:40]}', not ascii, binary or binary_compressed")
    if encoding == "ascii":
        is_float = fields[-1].dtype.kind == "f" and fields[-1].name not in ("rgb", "rgba")
        records.warn_of_cut_number(path, data, is_float)
    details = CloudDetails(organized=_organized(header, points), viewpoint=_viewpoint(header))
    return Contents(with_exact_restored(unpack_colors(columns)), details)


def _organized(header: Header, points: int) -> tuple[int, int] | None:
    width, height = (int(header.get(key, ["1"])[0]) for key in ("WIDTH", "HEIGHT"))
    return (width, height) if height > 1 and width * height == points else None


def _viewpoint(header: Header) -> tuple[float, ...] | None:
    try:
        pose = tuple(map(float, header.get("VIEWPOINT", ())))
    except ValueError:
        return None  # The points do not depend on it.
    return pose if len(pose) == len(NO_VIEWPOINT) and pose != NO_VIEWPOINT else None


def _read_header(data: bytes) -> tuple[Header, int]:
    header: Header = {}
    for words, end in records.header_lines(data):
        key = words[0].upper()
        if key.startswith("#"):
            continue
        if key not in _KEYS:
            raise SpcliError(f"{words[0][:40]!r} does not belong in a PCD header")
        if key in header:
            raise SpcliError(f"the header has two {key} lines")
        header[key] = words[1:]
        if key == "DATA":
            return header, end
    raise SpcliError("the PCD header ends before its DATA line")


def _fields(header: Header) -> list[Field]:
    names = header.get("FIELDS") or header.get("COLUMNS")
    if not names:
        raise SpcliError("the header names no FIELDS")
    lines = {
        key: header.get(key, [default] * len(names))
        for key, default in (("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1"))
    }
    for key, words in lines.items():
        if len(words) != len(names):
            raise SpcliError(f"the header has {len(names)} FIELDS, but {len(words)} under {key}")
    fields = []
    for name, size_word, kind, count_word in zip(names, *lines.values(), strict=True):
        size = records.header_count(size_word, f"the size of '{name}'")
        count = records.header_count(count_word, f"the count of '{name}'")
        if size not in _SIZES.get(kind.upper(), ()):
            raise SpcliError(f"the field '{name}' has TYPE {kind} and SIZE {size}: no such type")
        fields.append(
            Field(None if name == "_" else name, np.dtype(f"<{kind.lower()}{size}"), count)
        )
    records.check_fields(fields)
    return fields


def _point_count(header: Header) -> int:
    counts = {
        key: records.header_count(" ".join(header[key]), key)
        for key in ("WIDTH", "HEIGHT", "POINTS")
        if key in header
    }
    if "WIDTH" not in counts and "POINTS" not in counts:
        raise SpcliError("the header has neither POINTS nor WIDTH")
    grid = counts.get("WIDTH", 0) * counts.get("HEIGHT", 1)
    if grid and counts.get("POINTS", grid) != grid:
        raise SpcliError(f"the header has POINTS {counts['POINTS']:,}, but WIDTH x HEIGHT {grid:,}")
    return counts.get("POINTS", grid)


def _compressed_records(
    data: bytes, start: int, fields: Sequence[Field], points: int
) -> dict[str, Array]:
    """One LZF stream that holds each field's values together."""
    if points == 0:
        records.refuse_surplus(data, start)
        return records.binary_records(data, start, fields, 0)[0]
    if len(data) < start + 8:
        raise records.count_mismatch(points, 0)
    packed, size = struct.unpack_from("<II", data, start)
    start += 8
    if len(data) - start < packed:
        raise records.count_mismatch(packed, len(data) - start, "compressed bytes")
    records.refuse_surplus(data, start + packed)
    if size != points * sum(field.size for field in fields):
        fields = [field for field in fields if field.name]  # Some writers leave the padding out.
    if size != (expected := points * sum(field.size for field in fields)):
        raise SpcliError(f"{points:,} points need {expected:,} bytes, but the data holds {size:,}")
    if size > packed * _GREATEST_LZF_RATIO:
        raise SpcliError(f"{packed:,} compressed bytes cannot hold {points:,} points")
    try:
        expanded = _core.expand_lzf(np.frombuffer(data, np.uint8, packed, start), size)
    except _core.InputError as error:
        raise SpcliError(str(error)) from None
    columns, offset = {}, 0
    for field in fields:
        if field.name and field.count:
            columns[field.name] = records.field_view(expanded, field, points, offset, field.size)
        offset += points * field.size
    return columns


def unpack_colors(columns: dict[str, Array]) -> dict[str, Array]:
    """Split `rgb` or `rgba`, whose four bytes are a colour whatever type they are declared as."""
    unpacked = {}
    for name, values in columns.items():
        packed = name.lower() in ("rgb", "rgba") and values.ndim == 1 and values.itemsize == 4
        if not packed or any(channel in columns for channel in "rgb"):
            unpacked[name] = values
            continue
        channels = np.ascontiguousarray(values).view(np.uint8).reshape(-1, 4)
        unpacked |= {"r": channels[:, 2], "g": channels[:, 1], "b": channels[:, 0]}
        if name.lower() == "rgba":
            unpacked.setdefault("alpha", channels[:, 3])
    return unpacked
