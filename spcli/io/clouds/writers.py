"""Writing a cloud. Each writer returns, in sentences, what its format could not hold."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing, located, warn
from spcli.io.arrays import write_npz
from spcli.io.files import atomic_write

Columns = dict[str, Array]
Losses = list[str]

_PLY_TYPES = {"i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort", "i4": "int", "u4": "uint"}
_PLY_TYPES |= {"f4": "float", "f8": "double"}
_PCD_NORMALS = {"nx": "normal_x", "ny": "normal_y", "nz": "normal_z"}


def flattened(columns: Columns) -> Columns:
    """With `name_0`, `name_1` and so on for a field that has several values."""
    parts = [
        (name if values.ndim == 1 else f"{name}_{index}", column)
        for name, values in columns.items()
        for index, column in enumerate([values] if values.ndim == 1 else values.T)
    ]
    if len(flat := dict(parts)) < len(parts):
        raise SpcliError(f"two fields would have one name: {listing(name for name, _ in parts)}")
    return flat


def widened(values: Array) -> Array:
    """Few formats have booleans or 16-bit floats."""
    return values.astype(
        {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype), copy=False
    )


def as_type(name: str, values: Array, kind: str, losses: Losses) -> Array:
    with np.errstate(all="ignore"):
        cast = values.astype(kind)
        moved = (cast.astype(values.dtype) != values) & (values == values)
        if moved.any():
            most = np.abs(cast[moved].astype(np.longdouble) - values[moved]).max()
            losses.append(f"'{name}' is rounded to {cast.dtype.name}, by up to {most:.3g}")
    return cast


def _single_words(columns: Columns, names: dict[str, str], losses: Losses) -> Columns:
    renamed: Columns = {}
    for name, values in columns.items():
        word = re.sub(r"\s", "_", name) if name.strip("_") else "unnamed"
        word = names[name] if name in names and names[name] not in columns else word
        if word in renamed:
            raise SpcliError(f"two fields would be named '{word}'")
        if word != name and name not in names:
            losses.append(f"'{name}' is named '{word}'")
        renamed[word] = widened(values)
    return renamed


def _with_byte_colors(cloud: PointCloud) -> tuple[Columns, bool]:
    """Viewers take colours as bytes. They are made so where that changes no value."""
    columns = dict(cloud.fields)
    fit = cloud.color_scale == 255 and all(
        (columns[c] == columns[c].astype("u1")).all() for c in COLORS
    )
    return columns | {name: columns[name].astype("u1") for name in COLORS if fit}, fit


def _records(columns: Columns) -> Array:
    layout = [
        (name, values.dtype.newbyteorder("<"), values.shape[1:]) for name, values in columns.items()
    ]
    table = np.empty(len(columns["x"]), layout)
    for name, values in columns.items():
        table[name] = values
    return table


def _write_pcd(file: BinaryIO, cloud: PointCloud, _: Path) -> Losses:
    (columns, bytewise), losses = _with_byte_colors(cloud), Losses()
    columns = _single_words(columns, _PCD_NORMALS, losses)
    vectors = [name for name in (*AXIS_NAMES, *_PCD_NORMALS.values()) if name in columns]
    rounded = Losses()
    single = {name: as_type(name, columns[name], "f4", rounded) for name in vectors}
    # Open3D reads binary float64 as zeros, so what needs float64 is written as text.
    as_text, columns = bool(rounded), columns if rounded else columns | single
    if bytewise and "rgb" not in columns:
        red, green, blue = (columns.pop(name).astype(np.uint32) for name in COLORS)
        columns["rgb"] = (red << 16 | green << 8 | blue).view("u4" if as_text else "f4")
    lines = {
        "VERSION": ["0.7"],
        "FIELDS": columns,
        "SIZE": [values.itemsize for values in columns.values()],
        "TYPE": [values.dtype.kind.upper() for values in columns.values()],
        "COUNT": [(*values.shape, 1)[1] for values in columns.values()],
        "WIDTH": [len(cloud)],
        "HEIGHT": [1],
        "VIEWPOINT": [0, 0, 0, 1, 0, 0, 0],
        "POINTS": [len(cloud)],
        "DATA": ["ascii" if as_text else "binary"],
    }
    header = "".join(f"{key} {' '.join(map(str, words))}\n" for key, words in lines.items())
    file.write(f"# .PCD v0.7\n{header}".encode())
    if as_text:
        _write_rows(file, flattened(columns), " ")
    else:
        file.write(_records(columns).data)
    return losses


def _write_ply(file: BinaryIO, cloud: PointCloud, _: Path) -> Losses:
    names = {"r": "red", "g": "green", "b": "blue"} if cloud.color_scale else {}
    names |= {theirs: ours for ours, theirs in _PCD_NORMALS.items()}
    losses = Losses()
    columns = _single_words(flattened(_with_byte_colors(cloud)[0]), names, losses)
    for name, values in columns.items():
        if values.dtype.str[1:] not in _PLY_TYPES:  # It has no 64-bit integers.
            small = np.array_equal(values, values.astype("i4"))
            columns[name] = as_type(name, values, "i4" if small else "f8", losses)
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(cloud)}"]
    lines += [f"property {_PLY_TYPES[v.dtype.str[1:]]} {name}" for name, v in columns.items()]
    file.write("\n".join([*lines, "end_header\n"]).encode())
    file.write(_records(columns).data)
    return losses


def _write_parquet(file: BinaryIO, cloud: PointCloud, path: Path) -> Losses:
    import pyarrow as pa
    import pyarrow.feather
    import pyarrow.parquet

    def column(values: Array) -> object:
        flat = pa.array(np.ascontiguousarray(values).ravel())
        return (
            flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
        )

    table = pa.table({name: column(values) for name, values in cloud.fields.items()})
    is_parquet = path.suffix.lower() == ".parquet"
    (pyarrow.parquet.write_table if is_parquet else pyarrow.feather.write_feather)(table, file)
    return []


def _write_rows(file: BinaryIO, columns: Columns, separator: str) -> None:
    import pyarrow as pa
    import pyarrow.csv

    # A float32's shortest digits would read back as another float64.
    table = pa.table(
        {n: v.astype("f8") if v.dtype.kind == "f" else widened(v) for n, v in columns.items()}
    )
    pyarrow.csv.write_csv(
        table, file, pyarrow.csv.WriteOptions(include_header=False, delimiter=separator)
    )


def _write_text(file: BinaryIO, cloud: PointCloud, path: Path) -> Losses:
    def cell(name: str) -> str:
        # A spreadsheet would run a name that starts like a formula.
        name = re.sub(r"^(?=\s*[-=+@])", "'", re.sub(r"[\r\n\t]", " ", name))
        return name if re.fullmatch(r"\w+", name) else '"' + name.replace('"', '""') + '"'

    is_csv, columns = path.suffix.lower() == ".csv", flattened(dict(cloud.fields))
    separator = "," if is_csv else " "
    file.write(("# " * (not is_csv) + separator.join(map(cell, columns)) + "\n").encode())
    _write_rows(file, columns, separator)
    return []


def _write_npy(file: BinaryIO, cloud: PointCloud, _: Path) -> Losses:
    columns, losses = flattened({**dict.fromkeys(AXIS_NAMES, cloud["x"]), **cloud.fields}), Losses()
    kind = np.result_type(np.float32, *columns.values()).name
    np.save(file, np.stack([as_type(n, v, kind, losses) for n, v in columns.items()], axis=1))
    named = [f"it has no names: read it with --fields {','.join(columns)}"]
    return losses + named * (len(columns) > 3)


def _write_bin(file: BinaryIO, cloud: PointCloud, path: Path) -> Losses:
    names = [*AXIS_NAMES, "intensity", *["ring"] * path.name.lower().endswith(".pcd.bin")]
    losses = [
        f"'{name}' is written as zero, since the cloud has none"
        for name in names
        if name not in cloud.fields
    ]
    if others := [name for name in cloud.fields if name not in names]:
        losses.append(f"it has no room for {listing(others)}")
    columns = (
        as_type(n, cloud[n] if n in cloud.fields else np.zeros(len(cloud)), "<f4", losses)
        for n in names
    )
    file.write(np.stack(list(columns), axis=1).tobytes())
    return losses


def _write_label(file: BinaryIO, cloud: PointCloud, _: Path) -> Losses:
    losses = Losses()
    instances = cloud.fields.get("instance", np.zeros(len(cloud)))
    halves = (
        as_type("label", cloud["label"], "<u2", losses),
        as_type("instance", instances, "<u2", losses),
    )
    if losses:
        raise SpcliError("labels and instances must be whole numbers from 0 to 65535")
    file.write(np.stack(halves, axis=1).tobytes())
    return []


_WRITERS: dict[str, Callable[[BinaryIO, PointCloud, Path], Losses]] = {
    ".pcd": _write_pcd,
    ".ply": _write_ply,
    **dict.fromkeys((".parquet", ".feather"), _write_parquet),
    **dict.fromkeys((".csv", ".xyz", ".txt"), _write_text),
    ".npy": _write_npy,
    ".bin": _write_bin,
    ".label": _write_label,
}
STREAMED = (".las", ".laz")
SUFFIXES = (*STREAMED, *_WRITERS, ".npz")


def write_cloud(path: Path, cloud: PointCloud) -> Losses:
    """The extension picks the format. What it cannot hold is returned, and given as warnings."""
    return write_cloud_parts(path, iter([cloud]))


def write_cloud_parts(path: Path, parts: Iterator[PointCloud]) -> Losses:
    """Only the formats in STREAMED take more than one."""
    suffix, losses, cloud = path.suffix.lower(), Losses(), next(parts)
    if suffix in STREAMED:
        from spcli.io.clouds import las_writer

        with atomic_write(path) as file:
            losses = las_writer.write(file, cloud, parts, compress=suffix == ".laz")
    elif suffix == ".npz":
        write_npz(path, cloud.fields)
    elif suffix in _WRITERS:
        with atomic_write(path) as file:
            losses = _WRITERS[suffix](file, cloud, path)
    else:
        with located(path):
            raise SpcliError("spcli does not write that format", f"It writes {listing(SUFFIXES)}.")
    units = None if suffix == ".label" else cloud.units
    if units is not None and (suffix not in (".las", ".laz") or cloud.details.las is None):
        losses += [f"it does not hold the CRS, {units.crs}"] * bool(units.crs)
        losses += [f"it does not say that the units are {units}"] * (units.metres != (1, 1, 1))
    for loss in losses:
        warn(f"{path}: {loss}")
    return losses
