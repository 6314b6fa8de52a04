"""Tensors that any program saved, just as it saved them. Each is read only when asked for."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from spcli.data.tensor import Array, real_numbers, whole_numbers
from spcli.errors import SpcliError, listing, located
from spcli.io.arrays import Archive, read_npy
from spcli.io.files import read_head
from spcli.io.tensors import libspconv
from spcli.io.tensors.results import read_meta

UNNAMED = ""
ARRAY_SUFFIXES = (".npy", ".tensor")

_ROLES = {
    **dict.fromkeys(("features", "feature", "feats", "feat", "voxels"), "features"),
    **dict.fromkeys(("coords", "coordinates", "coors", "indices", "indexes"), "coords"),
    **{role: role for role in ("stride", "offset", "shape", "judged")},
}
_Reader = Callable[[], Array]


@dataclass(frozen=True)
class Stored:
    values: Array  # A row for each of `coords`, or without them a dense array.
    coords: Array | None = None
    stride: Array | None = None
    shape: Array | None = None
    judged: Array | None = None  # If given, nothing is known of any site but these.


@dataclass(frozen=True)
class Entry:
    source: str
    name: str
    parts: dict[str, _Reader]
    meta: dict[str, Any] = field(default_factory=dict)  # Empty unless spcli wrote it.

    @property
    def config(self) -> str | None:
        """Equal for results of one network."""
        return json.dumps(self.meta["config"], sort_keys=True) if "config" in self.meta else None

    @property
    def is_output(self) -> bool:
        config = self.meta.get("config")
        return isinstance(config, dict) and self.name in config.get("outputs", ())

    def __str__(self) -> str:
        return f"{self.source}: '{self.name}'" if self.name else self.source

    def read(self) -> Stored:
        with located(self):
            if "features" not in self.parts:
                raise SpcliError("there are coords, but no features")
            arrays = {role: real_numbers(read(), role) for role, read in self.parts.items()}
            values = arrays.pop("features")
            if "coords" not in arrays:
                return Stored(values)
            coords = whole_numbers(arrays["coords"], "coords")
            values = values[:, None] if values.ndim == 1 else values
            if coords.ndim != 2 or not 2 <= coords.shape[1] <= 5 or values.ndim != 2:
                raise SpcliError(
                    f"coords has shape {list(coords.shape)} and features {list(values.shape)}",
                    "They must be [N, 4] or [N, 3], and [N, channels].",
                )
            if len(coords) != len(values):
                raise SpcliError(
                    f"coords has {len(coords):,} rows, but features has {len(values):,}"
                )
            judged = arrays.get("judged")
            if judged is not None and judged.shape[1:] != coords.shape[1:]:
                raise SpcliError("'judged' must list sites as 'coords' does")
            judged = None if judged is None else whole_numbers(judged, "judged")
            return Stored(values, coords, arrays.get("stride"), arrays.get("shape"), judged)


Dump = dict[str, Entry]


def open_dump(argument: str) -> Dump:
    """An `.npz`, a folder, one dense array, or a pair of arrays written as FEATURES:COORDS."""
    if pair := split_pair(argument):
        return {UNNAMED: Entry(argument, UNNAMED, _pair_parts(argument, pair))}
    path = Path(argument)
    if path.is_dir():
        return _open_folder(path)
    with located(path):
        is_archive = read_head(path, 2) == b"PK" or path.suffix.lower() == ".npz"
    if is_archive:
        return _open_archive(path)
    return {UNNAMED: Entry(argument, UNNAMED, {"features": partial(read_array, path)})}


def split_pair(argument: str) -> tuple[Path, Path] | None:
    """The two files of FEATURES:COORDS. A comma may stand for the colon."""
    for mark in re.finditer("[:,]", argument):
        pair = Path(argument[: mark.start()]), Path(argument[mark.end() :])
        if all(map(is_array_file, pair)) and not os.path.lexists(argument):
            return pair
    return None


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() == ".npy" or libspconv.is_tensor_file(path)


def read_array(path: Path) -> Array:
    if libspconv.is_tensor_file(path):
        return libspconv.read_tensor_file(path)
    if read_head(path, 6) != b"\x93NUMPY" and path.suffix.lower() != ".npy":
        raise SpcliError("this is not an .npz, .npy or .tensor file")
    return read_npy(path)


def _read_named(path: Path) -> Array:
    with located(path):
        return read_array(path)


def _pair_parts(argument: str, paths: Sequence[Path]) -> dict[str, _Reader]:
    """The two may come in either order, if their types or their names tell them apart."""
    arrays = [_read_named(path) for path in paths]
    are_coords = [array.dtype.kind in "iu" and array.shape[1:] in ((3,), (4,)) for array in arrays]
    if sum(are_coords) != 1:
        roles = (_name_and_role(_key_of_file(Path(path.name)))[1] for path in paths)
        are_coords = [role == "coords" for role in roles]
    if sum(are_coords) != 1:
        raise SpcliError(
            f"{argument}: cannot tell which of the two holds the coordinates",
            "Save them as integers [N, 4], or put 'coords' in that file's name.",
        )
    coords, features = arrays if are_coords[0] else arrays[::-1]
    return {"coords": lambda: coords, "features": lambda: features}


def _name_and_role(key: str) -> tuple[str, str | None]:
    """`conv1/coords`, `conv1.coords` and `conv1_indices` are all the coords of `conv1`."""
    found = re.fullmatch(rf"(?:(.*)[/._-])?({'|'.join(_ROLES)})", key, re.IGNORECASE | re.DOTALL)
    return (found[1] or UNNAMED, _ROLES[found[2].lower()]) if found else (key, None)


def _key_of_file(path: Path) -> str:
    """Dumps are often named as `out_features.torch.fp16.npy`, or as `features_12.tensor`."""
    stem = (path.with_suffix("") if path.suffix.lower() in ARRAY_SUFFIXES else path).as_posix()
    roles = "|".join(word for word, role in _ROLES.items() if role in ("features", "coords"))
    found = re.fullmatch(rf"(.*[/._-])?({roles})[._-]([^/]+)", stem, re.IGNORECASE)
    if not found or _name_and_role(stem)[1]:
        return stem
    before = found[1] or ""
    return before + found[2] if before[-1:] not in ("", "/") else f"{before}{found[3]}/{found[2]}"


def grouped_by_tensor(
    source: Path | str, readers: Mapping[str, _Reader], meta: dict[str, Any]
) -> Dump:
    parts: dict[str, dict[str, _Reader]] = defaultdict(dict)
    for key, read in readers.items():
        name, role = _name_and_role(key)
        if (role := role or "features") in parts[name]:
            raise SpcliError(f"{source}: two arrays are the {role} of '{name}', such as '{key}'")
        parts[name][role] = read
    return {
        name: Entry(str(source), name, roles, meta)
        for name, roles in parts.items()
        if roles.keys() & {"coords", "features"}
    }


def _open_archive(path: Path) -> Dump:
    def read(key: str) -> Array:
        with Archive(path) as archive:
            return archive[key]

    with located(path), Archive(path) as archive:
        meta = read_meta(archive)
        keys = [key for key in archive if key not in ("meta", "point_voxel") and archive.shape(key)]
    return grouped_by_tensor(path, {key: partial(read, key) for key in keys}, meta)


def _open_folder(folder: Path) -> Dump:
    with located(folder):
        files = _files_in(folder)
    readers: dict[str, _Reader] = {}
    for file in (file for file in files if file.suffix.lower() != ".npz"):
        if (key := _key_of_file(file)) in readers:
            raise SpcliError(f"{folder}: two files are named '{key}'")
        readers[key] = partial(_read_named, folder / file)
    dump = grouped_by_tensor(folder, readers, {})
    for file in (file for file in files if file.suffix.lower() == ".npz"):
        for name, entry in _open_archive(folder / file).items():
            key = "/".join(filter(None, [file.with_suffix("").as_posix(), name]))
            if dump.setdefault(key, entry) is not entry:
                raise SpcliError(f"{folder}: two tensors are named '{key}'")
    if not dump:
        kinds = listing((".npz", *ARRAY_SUFFIXES))
        raise SpcliError(f"{folder}: the folder holds no tensors in files of these kinds: {kinds}")
    return dump


def dump_files(argument: str) -> list[Path]:
    """The files that `open_dump` reads."""
    if pair := split_pair(argument):
        return list(pair)
    path = Path(argument)
    with located(path):
        return [path / file for file in _files_in(path)] if path.is_dir() else [path]


def _files_in(folder: Path) -> list[Path]:
    """Those that hold tensors and are not hidden, relative to the folder."""
    relative = (path.relative_to(folder) for path in sorted(folder.rglob("*")))
    shown = (path for path in relative if not any(part.startswith(".") for part in path.parts))
    return [path for path in shown if path.suffix.lower() == ".npz" or is_array_file(folder / path)]
