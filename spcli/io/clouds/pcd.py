"""The Point Cloud Library's format: ascii, binary and binary_compressed.

It is written in the types that PCL's point types have, since PCL ignores a field of another type.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spcli import _core
from spcli.data.cloud import COLORS, EXACT_PREFIX, CloudDetails, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, option, warn
from spcli.io.clouds import records, stamps
from spcli.io.clouds.columns import (
    Losses,
    as_records,
    byte_colors,
    columns_of,
    converted,
    exact_names,
    flattened,
    rounding_error,
    with_exact_restored,
    with_single_words,
    with_stand_ins,
)
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.clouds.parts import Parts
from spcli.io.clouds.records import Field, FileBytes

NO_VIEWPOINT = (0, 0, 0, 1, 0, 0, 0)
_KEYS = {"VERSION", "FIELDS", "COLUMNS", "SIZE", "TYPE", "COUNT"}
_KEYS |= {"WIDTH", "HEIGHT", "VIEWPOINT", "POINTS", "DATA"}
_SIZES = {"F": (2, 4, 8), "I": (1, 2, 4, 8), "U": (1, 2, 4, 8)}
_GREATEST_LZF_RATIO = 88  # Three bytes repeat at most 264.

_NORMALS = {"nx": "normal_x", "ny": "normal_y", "nz": "normal_z"}
_FLOAT_FIELDS = ("intensity", "curvature", *_NORMALS, *_NORMALS.values())
_FINEST_DECIMALS = 9
_NOTICEABLE_ROUNDING = 1e-4

Header = dict[str, list[str]]


def needs_whole(path: Path) -> bool:
    return _encoding(_read_header(records.mapped(path))[0]) != "binary"


def read(path: Path, options: ReadOptions) -> Iterator[Contents]:
    data = records.mapped(path)
    header, start = _read_header(data)
    fields, points, encoding = _fields(header), _point_count(header), _encoding(header)
    parts: Iterable[Columns]
    if encoding == "binary":
        if (present := (len(data) - start) // records.record_size(fields)) < points:
            raise records.count_mismatch(points, present)
        records.refuse_surplus(data, start + points * records.record_size(fields))
        parts = records.read_records(path, start, fields, points, options.at_once, unpack_colors)
    elif encoding == "ascii":
        parts = [with_exact_restored(unpack_colors(_text_records(data, start, fields, points)))]
        is_float = fields[-1].dtype.kind == "f" and fields[-1].name not in ("rgb", "rgba")
        records.warn_of_cut_number(path, data, is_float)
    else:
        columns = _compressed_records(data, start, fields, points)
        parts = [with_exact_restored(unpack_colors(columns))]
    for part in parts:
        details = CloudDetails(organized=_organized(header, points), viewpoint=_viewpoint(header))
        yield Contents(part, details)


def _encoding(header: Header) -> str:
    encoding = " ".join(header["DATA"]).lower()
    if encoding not in ("ascii", "binary", "binary_compressed"):
        raise SpcliError(f"DATA is '{encoding[:40]}', not ascii, binary or binary_compressed")
    return encoding


def _text_records(data: FileBytes, start: int, fields: Sequence[Field], points: int) -> Columns:
    if columns := records.plain_text_records(memoryview(data)[start:], fields, points):
        return columns
    lines = [line for line in records.text_lines(data, start) if not line.startswith(b"#")]
    if len(lines) != points:
        raise records.count_mismatch(points, len(lines))
    return records.text_records(lines, fields)


def _organized(header: Header, points: int) -> tuple[int, int] | None:
    width, height = (int(header.get(key, ["1"])[0]) for key in ("WIDTH", "HEIGHT"))
    return (width, height) if height > 1 and width * height == points else None


def _viewpoint(header: Header) -> tuple[float, ...] | None:
    """The sensor's pose. As in PCL, it does not move the points, so a malformed one is harmless."""
    try:
        pose = tuple(map(float, header.get("VIEWPOINT", ())))
    except ValueError:
        return None
    return pose if len(pose) == len(NO_VIEWPOINT) and pose != NO_VIEWPOINT else None


def _read_header(data: FileBytes) -> tuple[Header, int]:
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
    data: FileBytes, start: int, fields: Sequence[Field], points: int
) -> Columns:
    """One LZF stream that holds each field's values together."""
    if points == 0:
        records.refuse_surplus(data, start)
        return records.binary_records(b"", fields)
    if len(data) < start + 8:
        raise records.count_mismatch(points, 0)
    packed, size = struct.unpack_from("<II", data, start)
    start += 8
    if len(data) - start < packed:
        raise records.count_mismatch(packed, len(data) - start, "compressed bytes")
    records.refuse_surplus(data, start + packed)
    if size != points * records.record_size(fields):
        fields = [field for field in fields if field.name]  # Some writers leave the padding out.
    if size != (expected := points * records.record_size(fields)):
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


def unpack_colors(columns: Columns) -> Columns:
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


def write(file: BinaryIO, parts: Parts, path: Path) -> Losses:
    first, losses = parts.first, Losses()
    coordinate_type, keeps_coordinates = _coordinate_type(parts, path)
    # Open3D reads binary float64 as zeros, so coordinates that need float64 are written as text.
    as_text = coordinate_type == "f8"
    types = dict.fromkeys(AXIS_NAMES, coordinate_type)
    types |= {n: "f4" for n in _FLOAT_FIELDS if n in first.fields and first.fields[n].ndim == 1}
    labels = (part.fields["label"] for part in parts)
    if "label" in first.fields and not any(rounding_error(v, converted(v, "u4")) for v in labels):
        types["label"] = "u4"
    packs_colors = first.color_scale and not {"rgb", "rgba"} & first.fields.keys()

    def stand_ins(part: PointCloud) -> Columns:
        cast = {name: converted(part.fields[name], kind) for name, kind in types.items()}
        return cast | (byte_colors(part) if packs_colors else {})

    exact = exact_names(parts, stand_ins) - set("" if keeps_coordinates else AXIS_NAMES)
    names = {ours: theirs for ours, theirs in _NORMALS.items() if theirs not in first.fields}
    names |= {EXACT_PREFIX + ours: EXACT_PREFIX + theirs for ours, theirs in names.items()}

    def columns_to_write(part: PointCloud) -> Columns:
        columns = with_stand_ins(columns_of(part), stand_ins(part), exact)
        columns = with_single_words(columns, names, losses)
        if packs_colors:
            _pack_colors(columns, as_text)
        return columns

    file.write(_header(columns_to_write(first.take(slice(0))), first.details, parts.count, as_text))
    for columns in map(columns_to_write, parts):
        if as_text:
            from spcli.io.clouds.text import write_rows

            write_rows(file, flattened(columns), " ")
        else:
            file.write(as_records(columns))
    return losses


def _header(columns: Columns, details: CloudDetails, points: int, as_text: bool) -> bytes:
    width, height = details.organized or (points, 1)
    if width * height != points:
        width, height = points, 1
    lines = {
        "VERSION": ["0.7"],
        "FIELDS": columns,
        "SIZE": [values.itemsize for values in columns.values()],
        "TYPE": [values.dtype.kind.upper() for values in columns.values()],
        "COUNT": [values.shape[1] if values.ndim == 2 else 1 for values in columns.values()],
        "WIDTH": [width],
        "HEIGHT": [height],
        "VIEWPOINT": [str(n).removesuffix(".0") for n in details.viewpoint or NO_VIEWPOINT],
        "POINTS": [points],
        "DATA": ["ascii" if as_text else "binary"],
    }
    header = "".join(f"{key} {' '.join(map(str, words))}\n" for key, words in lines.items())
    comment = f"# .PCD v0.7 {stamps.stamp_line(details)}".rstrip()
    return f"{comment}\n{header}".encode()


def _coordinate_type(parts: Parts, path: Path) -> tuple[str, bool]:
    """The type to write x, y and z in, and whether `exact_` fields keep what it rounds.

    It is float32, unless the cloud's distance from the origin would then cost it precision.
    """
    cast, corners, decimal_steps = records.Casts(), [], []
    for part in parts:
        for axis in AXIS_NAMES:
            cast(axis, part[axis], "f4")
        if (xyz := part.xyz).dtype != np.float32 and len(xyz := xyz[part.finite]):
            corners += [xyz.min(axis=0), xyz.max(axis=0)]
            decimal_steps.append(_decimal_step(xyz))
    if not cast.errors or not corners:
        return "f4", True
    errors = np.array([cast.errors.get(axis, 0) for axis in AXIS_NAMES])
    las = parts.first.details.las
    if (errors < (np.abs(las.header.scales) if las else min(decimal_steps)) / 2).all():
        return "f4", las is None
    if np.abs(corners).max() > 4 * np.ptp(corners, axis=0).max():
        warn(
            f"{path}: float32 would move points by up to {errors.max():.3g}, so the coordinates "
            "are float64, which PCL's point types cannot load. For PCL, convert the cloud with "
            f"{option('recenter', True)}"
        )
        return "f8", True
    if errors.max() > _NOTICEABLE_ROUNDING:
        warn(
            f"{path}: other programs will read float32 coordinates, which are off by up to "
            f"{errors.max():.3g}. A .ply or .laz gives them every digit"
        )
    return "f4", True


def _decimal_step(xyz: Array) -> float:
    """The coarsest power of ten that all coordinates are multiples of, or 0."""
    sample = xyz[:: 1 + len(xyz) // 1000]
    for decimals in range(_FINEST_DECIMALS + 1):
        if np.abs(np.round(sample, decimals) - sample).max(initial=0) < 1e-3 * 10.0**-decimals:
            return 10.0**-decimals
    return 0


def _pack_colors(columns: Columns, as_text: bool) -> None:
    red, green, blue = (columns.pop(name).astype(np.uint32) for name in COLORS)
    packed = red << 16 | green << 8 | blue
    alpha = columns.get("alpha")
    if alpha is not None and alpha.dtype == np.uint8 and alpha.ndim == 1:
        columns["rgba"] = columns.pop("alpha").astype(np.uint32) << 24 | packed
    else:
        columns["rgb"] = packed if as_text else packed.view("f4")
