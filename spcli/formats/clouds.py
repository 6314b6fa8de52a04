"""Choosing the reader for a cloud: by the file's first bytes, and failing that by its name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from spcli.cloud import PointCloud
from spcli.errors import SpcliError, listing, located, suggest, warn
from spcli.formats import numpy_clouds, pcd, ply, raw
from spcli.formats.files import PathLike, read_head
from spcli.resources import bundled
from spcli.tensor import Array

SAMPLE_PREFIX = "sample:"


@dataclass(frozen=True)
class _Layout:
    """What the user says of a file that does not describe itself."""

    names: Sequence[str] | None
    dtype: np.dtype[Any] | None


@dataclass(frozen=True)
class Format:
    name: str
    extensions: tuple[str, ...]
    signature: bytes | None  # A pattern for the first bytes.
    read: Callable[[Path, _Layout], dict[str, Array]]


def _read_las(path: Path, _: _Layout) -> dict[str, Array]:
    from spcli.formats import las  # laspy takes a while to import.

    return las.read(path)


_BOM = rb"(\xef\xbb\xbf)?"
RAW = Format("raw", (".bin",), None, lambda path, given: raw.read(path, given.names, given.dtype))
NPZ = Format(
    "NPZ",
    (".npz",),
    rb"PK(\x03\x04|\x05\x06)",
    lambda path, given: numpy_clouds.read_archive(path, given.names),
)
FORMATS = (
    Format(
        "PCD",
        (".pcd",),
        _BOM + rb"(?i:# ?\.PCD|(#[^\n]*\n|\s)*(VERSION|FIELDS)[ \t])",
        lambda path, _: pcd.read(path),
    ),
    Format("PLY", (".ply",), _BOM + rb"(?i:ply)[ \t]*\r?\n", lambda path, _: ply.read(path)),
    Format("LAS", (".las", ".laz"), rb"LASF", _read_las),
    Format(
        "NPY",
        (".npy",),
        rb"\x93NUMPY",
        lambda path, given: numpy_clouds.read_array(path, given.names),
    ),
    NPZ,
    RAW,
)
EXTENSIONS = tuple(extension for known in FORMATS for extension in known.extensions)

# Recognized so that they are never taken for raw points.
_UNREADABLE = {
    b"ASTM-E57": "an E57 file",
    b"ARROW1": "a Feather file",
    b"PAR1": "a Parquet file",
    b"#ROSBAG": "a ROS bag",
    b"\x89MCAP": "an MCAP file",
    b"SQLite format 3": "an SQLite database",
    b"\x89HDF\r\n": "an HDF5 file",
    b"\x01\x11\xff\x33": "a libspconv tensor",
    b"\x1f\x8b\x08\x00": "a gzip archive",
    b"\x1f\x8b\x08\x08": "a gzip archive",
    b"\x89PNG\r\n": "a PNG picture",
}


def locate(source: PathLike) -> Path:
    """The file that a path or a `sample:NAME` stands for."""
    if not (isinstance(source, str) and source.startswith(SAMPLE_PREFIX)):
        return Path(source)
    samples, name = bundled("samples", ".npz"), source.removeprefix(SAMPLE_PREFIX)
    if name not in samples:
        raise SpcliError("there is no such sample", suggest(name, samples, "samples"))
    return samples[name]


def detect_format(path: Path, stated_raw: bool = False) -> Format:
    head = read_head(path)
    for known in FORMATS:
        if known.signature and re.match(known.signature, head):
            return known
    hint = f"spcli reads {listing(EXTENSIONS)}."
    for signature, description in _UNREADABLE.items():
        if head.startswith(signature):
            raise SpcliError(f"this is {description}", hint)
    for known in FORMATS:
        if path.suffix.lower() in known.extensions:
            return known
    if stated_raw:
        return RAW
    raise SpcliError("the format is not known", f"{hint} For raw points, pass --fields.")


def read_cloud(
    path: PathLike, fields: Sequence[str] | str | None = None, dtype: DTypeLike | None = None
) -> PointCloud:
    """Read a cloud with every field that it has, in the file's own values and types.

    `fields` names the columns of a `.bin` or of a plain NumPy array, with `_` for one to leave
    out, and `dtype` is the type of a `.bin`'s values.
    """
    layout = _Layout(_checked_names(fields), _checked_dtype(dtype))
    with located(path):
        file = locate(path)
        found = detect_format(file, stated_raw=fields is not None)
        columns = found.read(file, layout)
        cloud = PointCloud(columns, str(path))
    unused = [name for name in layout.names or () if name != "_" and cloud._key(name) is None]
    if unused:
        warn(f"{path} names its own fields ({listing(cloud.fields)}), so --fields was not used")
    if layout.dtype is not None and found is not RAW and cloud["x"].dtype != layout.dtype:
        warn(f"{path} states its own types, so --dtype was not used")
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
