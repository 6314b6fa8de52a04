"""Choosing the reader for a cloud: by the file's first bytes, and failing that by its name."""

import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from spcli.data.cloud import PointCloud
from spcli.data.tensor import Array
from spcli.data.units import Units, parse_units
from spcli.errors import SpcliError, listing, located, suggest, warn
from spcli.io.clouds import numpy_files, pcd, ply, raw
from spcli.io.clouds.labels import labels_beside, read_labels
from spcli.io.clouds.records import Contents
from spcli.io.files import PathLike, is_text, read_head
from spcli.resources import bundled

SAMPLE_PREFIX = "sample:"


@dataclass(frozen=True)
class _Given:
    """What the user says of a file that does not settle it."""

    names: Sequence[str] | None
    dtype: np.dtype[Any] | None
    decimal: str | None
    topic: str | None
    frame: int | None


@dataclass(frozen=True)
class Format:
    extensions: tuple[str, ...]
    signature: bytes | None  # A pattern for the first bytes.
    read: Callable[[Path, _Given], Contents | dict[str, Array]]


def _late(module: str) -> Any:
    """Most readers stand on a library that takes a while to import."""
    return importlib.import_module(f"spcli.io.clouds.{module}")


def _read_raw(path: Path, given: _Given) -> dict[str, Array]:
    columns = raw.read(path, given.names, given.dtype)
    if "label" in columns or (beside := labels_beside(path)) is None:
        return columns
    with located(beside):
        labels, points = read_labels(beside), len(next(iter(columns.values())))
        if len(labels["label"]) != points:
            raise SpcliError(f"it has {len(labels['label']):,} labels for {points:,} points")
    return columns | labels


_BOM = rb"(\xef\xbb\xbf)?"
RAW = Format((".bin",), None, _read_raw)
NPZ = Format(
    (".npz",), rb"PK(\x03\x04|\x05\x06)", lambda p, given: numpy_files.read_archive(p, given.names)
)
LAS = Format((".las", ".laz"), rb"LASF", lambda path, _: _late("las").read(path))
TEXT = Format(
    (".xyz", ".txt", ".csv", ".pts", ".tsv", ".asc"),
    None,
    lambda path, given: _late("text").read(path, given.names, given.decimal),
)
BAG = Format(
    (".bag", ".mcap", ".db3"),
    rb"#ROSBAG|\x89MCAP|SQLite format 3",
    lambda path, given: _late("bags").read(path, given.topic, given.frame),
)
FORMATS = (
    Format(
        (".pcd",),
        _BOM
        + rb"(?i:# ?\.PCD|(#[^\n]*\n|\s)*(VERSION[ \t]+[0.]|FIELDS[ \t].*\n(SIZE|TYPE|WIDTH)))",
        lambda path, _: pcd.read(path),
    ),
    Format((".ply",), _BOM + rb"(?i:ply)[ \t]*\r?\n", lambda path, _: ply.read(path)),
    LAS,
    Format((".e57",), rb"ASTM-E57", lambda path, _: _late("e57").read(path)),
    Format((".parquet",), rb"PAR1", lambda path, _: _late("arrow").read(path, True)),
    Format(
        (".feather", ".arrow"), rb"ARROW1|FEA1", lambda path, _: _late("arrow").read(path, False)
    ),
    Format((".npy",), rb"\x93NUMPY", lambda path, given: numpy_files.read_array(path, given.names)),
    Format((".obj",), None, lambda path, _: _late("meshes").read_obj(path)),
    Format((".off",), _BOM + rb"C?N?OFF\s*[0-9#]", lambda path, _: _late("meshes").read_off(path)),
    Format((".stl",), None, lambda path, _: _late("meshes").read_stl(path)),
    NPZ,
    BAG,
    TEXT,
    RAW,
)
EXTENSIONS = tuple(extension for known in FORMATS for extension in known.extensions)

# Recognized so that they are never taken for raw points.
_UNREADABLE = {
    b"\x89HDF\r\n": "an HDF5 file",
    b"\x01\x11\xff\x33": "a libspconv tensor",
    b"\x1f\x8b\x08\x00": "a gzip archive",
    b"\x1f\x8b\x08\x08": "a gzip archive",
    b"\x89PNG\r\n": "a PNG picture",
    b"version https://git-lfs": "a Git LFS pointer, and not the file itself",
}


def locate(source: PathLike) -> Path:
    """The file that a path or a `sample:NAME` stands for."""
    if not (isinstance(source, str) and source.startswith(SAMPLE_PREFIX)):
        return Path(source)
    samples, name = bundled("samples", ".npz"), source.removeprefix(SAMPLE_PREFIX)
    if name not in samples:
        raise SpcliError("there is no such sample", suggest(name, samples, "samples"))
    return samples[name]


def is_bag_folder(path: Path) -> bool:
    return (path / "metadata.yaml").is_file() and any(path.glob("*.db3*")) | any(
        path.glob("*.mcap*")
    )


def detect_format(path: Path, stated_raw: bool = False) -> Format:
    if is_bag_folder(path):
        return BAG
    head = read_head(path)
    for known in FORMATS:
        if known.signature and re.match(known.signature, head):
            return known
    hint = f"spcli reads {listing(EXTENSIONS, 40)}."
    for signature, description in _UNREADABLE.items():
        if head.startswith(signature):
            raise SpcliError(f"this is {description}", hint)
    named = next((known for known in FORMATS if path.suffix.lower() in known.extensions), None)
    if len(head) >= 16 and is_text(head):
        # OBJ and STL have no signature, and a cut PCD or PLY header deserves its own message.
        has_header = re.search(rb"(?im)^\s*(v|solid|fields|element)\s", head)
        is_mesh = path.suffix.lower() in (".obj", ".stl")
        return named if named and (is_mesh or (has_header and named is not RAW)) else TEXT
    if named is TEXT and head and not is_text(head):
        if not stated_raw:
            raise SpcliError("this is not text", "For raw points, pass --fields.")
        return RAW
    if named is None and not stated_raw:
        raise SpcliError("the format is not known", f"{hint} For raw points, pass --fields.")
    return named or RAW


def read_cloud(
    path: PathLike,
    fields: Sequence[str] | str | None = None,
    dtype: DTypeLike | None = None,
    *,
    units: str | None = None,
    decimal: str | None = None,
    topic: str | None = None,
    frame: int | None = None,
) -> PointCloud:
    """Read a cloud with every field that it has, in the file's own values and types.

    `fields` names the columns of a file without a header, with `_` for one to leave out, and
    `dtype` is the type of a `.bin`'s values. `units`, such as "ft", overrides the file's own.
    `decimal` is a text's decimal mark, where that is ambiguous. `topic` and `frame` are for bags.
    """
    layout = _Given(_checked_names(fields), _checked_dtype(dtype), decimal, topic, frame)
    stated = None if units is None else parse_units(units)
    if decimal not in (None, ".", ",") or (frame or 0) < 0:
        raise SpcliError("--decimal is a point or a comma, and --frame counts from 0")
    name = str(path) if frame is None else f"{path}#{frame}"
    with located(name):
        file = locate(path)
        found = detect_format(file, stated_raw=fields is not None)
        if found is not BAG and (topic, frame) != (None, None):
            raise SpcliError("--topic and --frame are for bags, and this is none")
        contents = found.read(file, layout)
        cloud = _cloud(
            contents if isinstance(contents, Contents) else Contents(contents), name, stated
        )
    unused = [name for name in layout.names or () if name != "_" and cloud.field_name(name) is None]
    if unused:
        warn(f"{path} names its own fields ({listing(cloud.fields)}), so --fields was not used")
    if layout.dtype is not None and found is not RAW and cloud["x"].dtype != layout.dtype:
        warn(f"{path} states its own types, so --dtype was not used")
    return cloud


def read_las_in_parts(path: str, at_once: int, units: str | None) -> Iterator[PointCloud]:
    with located(path):
        for contents in _late("las").read_parts(Path(path), at_once):
            yield _cloud(contents, path, None if units is None else parse_units(units))


def _cloud(contents: Contents, name: str, stated: Units | None) -> PointCloud:
    cloud = PointCloud(contents.fields, name)
    cloud.details.units, cloud.details.las = stated or contents.units, contents.las
    cloud.details.crs = contents.las.crs if contents.las else None
    return cloud


def _checked_names(fields: Sequence[str] | str | None) -> list[str] | None:
    if fields is None:
        return None
    names = [name.strip() for name in (fields.split(",") if isinstance(fields, str) else fields)]
    real = [name for name in names if name != "_"]
    if not real or "" in real or len(set(real)) < len(real):
        raise SpcliError(
            f"--fields {','.join(names)} has an empty or repeated name",
            "Name each column once, such as x,y,z,intensity, with _ for one to leave out.",
        )
    return names


def _checked_dtype(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    try:
        # To NumPy a bare "float" has 64 bits, and to C it has 32.
        checked = None if dtype in ("float", "int") else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        checked = None
    if checked is None or checked.kind not in "iuf" or checked.itemsize > 8:
        raise SpcliError(f"--dtype {dtype} is not a type such as float16, float32 or float64")
    return checked
