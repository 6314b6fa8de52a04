"""The table of cloud formats, and detecting a file's format from its first bytes or its name.

A format's module has `read(path, options)`, which returns the file's `Contents` or yields them in
parts, and `write(file, parts, path)` if spcli writes that format. The module is imported on first
use, since most need a library that is slow to load.
"""

import importlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spcli.errors import SpcliError, listing, option
from spcli.io.clouds.contents import Contents, ReadOptions
from spcli.io.files import read_head, resolved
from spcli.io.text import is_text

_HEAD_BYTES = 1 << 14  # Room for a long comment before the first row.


@dataclass(frozen=True)
class Format:
    module: str
    extensions: tuple[str, ...]
    signature: bytes | None = None  # A pattern for the first bytes.
    written: tuple[str, ...] = ()  # The extensions that spcli writes.
    reader: str = "read"  # The name of the module's function.
    streams: bool = False  # Its reader yields parts, unless its module's `needs_whole` objects.

    def function(self, name: str, default: Any = None) -> Any:
        return getattr(importlib.import_module(f"spcli.io.{self.module}"), name, default)

    def read(self, path: Path, options: ReadOptions) -> Iterable[Contents]:
        """The file's parts. There is one if it cannot be split, or if `options.at_once` is None."""
        if options.at_once and not self.splits(path):
            options = replace(options, at_once=None)
        parts: Contents | Iterable[Contents] = self.function(self.reader)(path, options)
        return [parts] if isinstance(parts, Contents) else parts

    def splits(self, path: Path) -> bool:
        """Whether this file can be read in parts."""
        return self.streams and not self.function("needs_whole", lambda _: False)(path)


_BOM = rb"(\xef\xbb\xbf)?"
_REMARKS = rb"(?:#[^\n]*\n|\s)*"
_PCD_START = rb"(?i:# ?\.PCD|%b(VERSION[ \t]+[0.]|FIELDS[ \t].*\n(SIZE|TYPE|WIDTH)))" % _REMARKS
_OFF_START = _BOM + _REMARKS + rb"C?N?OFF\s*[0-9#]"
_TORCH_START = rb"(?s:PK\x03\x04.{26}[^/]{1,255}/data\.pkl|\x80.{1,12}l\xfc\x9cF\xf9 j\xa8P\x19)"

LAS = Format("clouds.las", (".las", ".laz"), rb"LASF", (".las", ".laz"), streams=True)
BAG = Format("ros.bags", (".bag", ".mcap", ".db3"), rb"#ROSBAG|\x89MCAP|SQLite format 3")
NPZ = Format("clouds.numpy_files", (".npz",), rb"PK(\x03\x04|\x05\x06)", (".npz",), "read_archive")
SCENE = Format("clouds.numpy_files", (".pth",), _TORCH_START, reader="read_scene")
_TEXT_EXTENSIONS = (".csv", ".xyz", ".txt", ".pts", ".tsv", ".asc")
TEXT = Format("clouds.text", _TEXT_EXTENSIONS, None, _TEXT_EXTENSIONS[:3], streams=True)
PTX = Format("clouds.scans", (".ptx",), reader="read_ptx", streams=True)
OBJ = Format("clouds.meshes", (".obj",), reader="read_obj", streams=True)
STL = Format("clouds.meshes", (".stl",), reader="read_stl")
RAW = Format("clouds.raw", (".bin",), None, (".bin",), streams=True)
LABELS = Format("clouds.raw", (), None, (".label",))
FORMATS = (
    LAS,
    Format("clouds.pcd", (".pcd",), _BOM + _PCD_START, (".pcd",), streams=True),
    Format("clouds.ply", (".ply",), _BOM + rb"(?i:ply)[ \t]*[\r\n]", (".ply",), streams=True),
    Format("clouds.e57", (".e57",), rb"ASTM-E57", streams=True),
    PTX,
    Format("clouds.arrow", (".parquet",), rb"PAR1", (".parquet",), "read_parquet", streams=True),
    Format(
        "clouds.arrow",
        (".feather", ".arrow"),
        rb"ARROW1|FEA1",
        (".feather",),
        "read_feather",
        streams=True,
    ),
    OBJ,
    Format("clouds.meshes", (".off",), _OFF_START, reader="read_off", streams=True),
    STL,
    BAG,
    TEXT,
    Format("clouds.numpy_files", (".npy",), rb"\x93NUMPY", (".npy",), "read_array", streams=True),
    SCENE,
    NPZ,
    RAW,
    LABELS,
)
EXTENSIONS = tuple(extension for known in FORMATS for extension in known.extensions)
SUFFIXES = tuple(extension for known in FORMATS for extension in known.written)
# Beside other scans, such files are a data set's notes, poses and checkpoints.
INCIDENTAL_EXTENSIONS = (".txt", ".pth")

# Formats without a signature. Their looks decide where the name cannot, as for a pipe.
_TYPICAL_TEXT = (
    (OBJ, rb"(\A|[\r\n])[ \t]*v[nt]?[ \t]+[-+.0-9]"),
    (STL, rb"\A\s*solid\b[^\n]*\n\s*facet\s"),
    (PTX, rb"\A\W*([0-9]+[ \t\r]*\n\s*){2}((\S+[ \t]+){2}\S+[ \t\r]*\n\s*){4}"),
)
# Recognized so that they are never taken for raw points.
_UNREADABLE = {
    b"\x89HDF\r\n": "an HDF5 file",
    b"\x01\x11\xff\x33": "a libspconv tensor",
    b"\x1f\x8b\x08\x00": "a gzip archive",
    b"\x1f\x8b\x08\x08": "a gzip archive",
    b"\x89PNG\r\n": "a PNG picture",
    b"version https://git-lfs": "a Git LFS pointer, and not the file itself",
}


def is_bag_folder(path: Path) -> bool:
    storages = ("*.db3*", "*.mcap*")
    return (path / "metadata.yaml").is_file() and any(any(path.glob(name)) for name in storages)


def is_scene_folder(path: Path) -> bool:
    return (path / "coord.npy").is_file()


def is_cloud_folder(path: Path) -> bool:
    """Whether a folder is one input, such as a ROS 2 bag, and not a batch of inputs."""
    return is_bag_folder(path) or is_scene_folder(path)


def prj_beside(path: Path) -> Path | None:
    """The file in which GIS programs keep a cloud's CRS."""
    stems = dict.fromkeys((path.stem, path.stem.removesuffix(".copc")))
    places = (path.parent / f"{stem}{suffix}" for stem in stems for suffix in (".prj", ".PRJ"))
    return next((place for place in places if place.is_file()), None)


def labels_beside(scan: Path) -> Path | None:
    """A scan's `.label` file: in the same folder, or in `labels` next to `velodyne`."""
    name = scan.with_suffix(".label").name
    places = [scan.with_name(name)]
    if (folder := resolved(scan).parent).name == "velodyne":
        places.append(folder.parent / "labels" / name)
    return next((place for place in places if place.is_file()), None)


def files_read(path: Path) -> list[Path]:
    """Every file that reading this cloud may open."""
    if is_bag_folder(path):
        patterns = ("metadata.yaml", "*.db3", "*.mcap", "*.zstd")
        return sorted(file for pattern in patterns for file in path.glob(pattern))
    if is_scene_folder(path):
        return sorted(path.glob("[!.]*.npy"))
    labels = labels_beside(path) if path.suffix.lower() == ".bin" else None
    return [file for file in (path, labels, prj_beside(path)) if file]


def detect_format(path: Path, stated_raw: bool = False) -> Format:
    """A file's format. `stated_raw` says that a file of no known format holds bare numbers."""
    if is_bag_folder(path) or path.name.lower().endswith((".db3.zstd", ".mcap.zstd")):
        return BAG
    if is_scene_folder(path):
        return SCENE
    head, suffix = read_head(path, _HEAD_BYTES), path.suffix.lower()
    if suffix in LABELS.written:
        return LABELS
    for known in FORMATS:
        if known.signature and re.match(known.signature, head):
            return known
    hint = f"spcli reads {listing(EXTENSIONS, 40)}."
    for signature, description in _UNREADABLE.items():
        if head.startswith(signature):
            raise SpcliError(f"this is {description}", hint)
    named = next((known for known in FORMATS if suffix in known.extensions), None)
    if named in (None, RAW) and (recognized := _recognized_without_name(path, head)):
        return recognized
    if len(head) >= 16 and is_text(head):
        # Some formats have no signature, and a cut PCD or PLY header deserves its own message.
        has_header = re.search(rb"(?im)^\s*(v|solid|fields|element)\s", head[:512])
        goes_by_name = suffix in (".obj", ".off", ".stl", ".ptx")
        return named if named and (goes_by_name or (has_header and named is not RAW)) else TEXT
    as_raw = f"If it holds binary numbers without a header, name them with {option('fields')}."
    if named is TEXT and head and not is_text(head):
        if not stated_raw:
            raise SpcliError("this is not text", as_raw)
        return RAW
    if named is None and not stated_raw:
        raise SpcliError("the format is not known", f"{hint} {as_raw}")
    return named or RAW


def _recognized_without_name(path: Path, head: bytes) -> Format | None:
    if is_text(head):
        return next((known for known, looks in _TYPICAL_TEXT if re.search(looks, head)), None)
    triangles = int.from_bytes(head[80:84], "little")
    return STL if triangles and path.stat().st_size == 84 + 50 * triangles else None
