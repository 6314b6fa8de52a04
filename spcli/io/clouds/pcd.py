"""The Point Cloud Library's format: ascii, binary and binary_compressed.

It is written in the types that PCL's point types have, since PCL ignores a field of another type.
"""

import struct
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spcli import _core
from spcli.data.cloud import COLORS, EXACT_PREFIX, CloudDetails, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, option, warn
from spcli.io.clouds import records, stamps, text_records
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
from spcli.io.clouds.records import FileBytes, Record

NO_VIEWPOINT = (0, 0, 0, 1, 0, 0, 0)
_KEYS = {"VERSION", "FIELDS", "COLUMNS", "SIZE", "TYPE", "COUNT"}
_KEYS |= {"WIDTH", "HEIGHT", "VIEWPOINT", "POINTS", "DATA"}
_SIZES = {"F": (2, 4, 8), "I": (1, 2, 4, 8), "U": (1, 2, 4, 8)}
_GREATEST_LZF_RATIO = 88  # Three bytes repeat at most 264.

_NORMALS = {"nx": "normal_x", "ny": "normal_y", "nz": "normal_z"}
_FLOAT_FIELDS = ("intensity", "curvature", *_NORMALS, *_NORMALS.values())
_FINEST_DECIMALS = 9
_NOTICEABLE_ROUNDING = 1e-4

Header = dict[str, str]


def needs_whole(path: Path) -> bool:
    return _read_header(records.mapped(path))[0]["DATA"].lower() == "binary_compressed"


def read(path: Path, options: ReadOptions) -> Iterator[Contents]:
    data = records.mapped(path)
    header, start = _read_header(data)
    record, (points, organized) = _record(header), _count_points(header)
    size = records.packed_type(record).itemsize
    at_once = options.part_length(size)
    parts: Iterable[Columns]
    match header["DATA"].lower():
        case "binary":
            if (present := (len(data) - start) // size) < points:
                raise records.count_mismatch(points, present)
            records.refuse_surplus(data, start + points * size)
            parts = records.read_records(path, start, record, points, at_once, unpack_colors)
        case "ascii":
            blocks = partial(text_records.line_blocks, path, start)
            parts = text_records.read_text_records(blocks, record, points, at_once, unpack_colors)
        case "binary_compressed":
            parts = [with_exact_restored(unpack_colors(_expanded(data, start, record, points)))]
        case other:
            raise SpcliError(f"DATA is '{other[:40]}', not ascii, binary or binary_compressed")
    for part in parts:
        yield Contents(part, CloudDetails(organized=organized, viewpoint=_viewpoint(header)))
    if header["DATA"].lower() == "ascii":
        text_records.warn_of_cut_number(path, record)


def _read_header(data: FileBytes) -> tuple[Header, int]:
    header: Header = {}
    for (word, *values), end in records.header_lines(data):
        key = word.upper()
        if key.startswith("#"):
            continue
        if key not in _KEYS:
            raise SpcliError(f"{word[:40]!r} does not belong in a PCD header")
        if key in header:
            raise SpcliError(f"the header has two {key} lines")
        header[key] = " ".join(values)
        if key == "DATA":
            return header, end
    raise SpcliError("the PCD header ends before its DATA line")


def _record(header: Header) -> Record:
    names = (header.get("FIELDS") or header.get("COLUMNS", "")).split()
    if not names:
        raise SpcliError("the header names no FIELDS")
    lines = []
    for key, default in (("SIZE", "4 "), ("TYPE", "F "), ("COUNT", "1 ")):
        lines.append(words := header.get(key, default * len(names)).split())
        if len(words) != len(names):
            raise SpcliError(f"the header has {len(names)} FIELDS, but {len(words)} under {key}")
    fields = []
    for name, size_word, kind, count_word in zip(names, *lines, strict=True):
        size = records.header_count(size_word, f"the size of '{name}'")
        count = records.header_count(count_word, f"the count of '{name}'")
        if size not in _SIZES.get(kind.upper(), ()):
            raise SpcliError(f"the field '{name}' has TYPE {kind} and SIZE {size}: no such type")
        fields.append((name, np.dtype(f"<{kind.lower()}{size}"), count))
    return records.record_of(fields)


def _count_points(header: Header) -> tuple[int, tuple[int, int] | None]:
    """The number of points, and the width and height if they form an image."""
    if "WIDTH" not in header and "POINTS" not in header:
        raise SpcliError("the header has neither POINTS nor WIDTH")
    width = records.header_count(header.get("WIDTH", "0"), "WIDTH")
    height = records.header_count(header.get("HEIGHT", "1"), "HEIGHT")
    points = records.header_count(header.get("POINTS", str(width * height)), "POINTS")
    if width * height not in (0, points):
        raise SpcliError(f"the header has POINTS {points:,}, but WIDTH x HEIGHT {width * height:,}")
    return points, (width, height) if width and height > 1 else None


def _viewpoint(header: Header) -> tuple[float, ...] | None:
    """The sensor's pose. As in PCL, it does not move the points, so a malformed one is harmless."""
    try:
        pose = tuple(map(float, header.get("VIEWPOINT", "").split()))
    except ValueError:
        return None
    return pose if len(pose) == len(NO_VIEWPOINT) and pose != NO_VIEWPOINT else None


def _expanded(data: FileBytes, start: int, record: Record, points: int) -> Columns:
    """Decode binary_compressed: one LZF stream that holds each field's values together."""
    named = records.without_padding(record)
    if points == 0:
        records.refuse_surplus(data, start)
        return {name: np.zeros(0, dtype) for name, dtype in named.items()}
    if len(data) < start + 8:
        raise records.count_mismatch(points, 0)
    packed, size = struct.unpack_from("<II", data, start)
    start += 8
    if len(data) - start < packed:
        raise records.count_mismatch(packed, len(data) - start, "compressed bytes")
    records.refuse_surplus(data, start + packed)
    if size != points * records.packed_type(record).itemsize:
        record = named  # Some writers leave the padding out.
    if size != (expected := points * records.packed_type(record).itemsize):
        raise SpcliError(f"{points:,} points need {expected:,} bytes, but the data holds {size:,}")
    if size > packed * _GREATEST_LZF_RATIO:
        raise SpcliError(f"{packed:,} compressed bytes cannot hold {points:,} points")
    try:
        expanded = _core.expand_lzf(np.frombuffer(data, np.uint8, packed, start), size)
    except _core.InputError as error:
        raise SpcliError(str(error)) from None
    starts = np.cumsum([0, *(points * dtype.itemsize for dtype in record.values())])
    offsets = dict(zip(record, starts.tolist(), strict=False))
    return {name: np.frombuffer(expanded, t, points, offsets[name]) for name, t in named.items()}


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
