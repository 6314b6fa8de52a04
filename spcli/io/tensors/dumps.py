"""Dumps: named tensors that any program saved, in files or in memory. Each is read on demand."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from spcli.data.precision import NAMED_PRECISIONS, Precision
from spcli.data.rows import Rows
from spcli.data.tensor import Array, SparseTensor, real_numbers, whole_numbers
from spcli.errors import SpcliError, listing, located
from spcli.io.arrays import Archive, read_npy
from spcli.io.files import PathLike, note_inputs, read_head
from spcli.io.tensors import libspconv
from spcli.io.tensors.results import Results, read_meta

UNNAMED = ""
ARRAY_SUFFIXES = (".npy", ".tensor")

_ROLES = {
    **dict.fromkeys(("features", "feature", "feats", "feat", "voxels"), "features"),
    **dict.fromkeys(("coords", "coordinates", "coors", "indices", "indexes"), "coords"),
    **{role: role for role in ("stride", "offset", "shape", "judged")},
}
_Reader = Callable[[], Array]


class RowCountError(SpcliError):
    """A tensor's coordinates and features have different lengths, which a diff reports."""

    def __init__(self, entry: "Entry", coords: Array, values: Array) -> None:
        super().__init__(
            f"{entry}: coords has {len(coords):,} rows, but features has {len(values):,}"
        )
        self.entry, self.coords, self.values = entry, coords, values


@dataclass(frozen=True)
class Entry:
    """One tensor of a dump: sparse rows, or a dense array."""

    source: str
    name: str
    parts: dict[str, _Reader]  # By role, such as "coords" and "features".
    meta: dict[str, Any] = field(default_factory=dict)  # Empty unless spcli wrote it.

    @property
    def config(self) -> str | None:
        """The config as text, which is equal for the results of one network."""
        return json.dumps(self.meta["config"], sort_keys=True) if "config" in self.meta else None

    @property
    def is_output(self) -> bool:
        config = self.meta.get("config")
        return isinstance(config, dict) and self.name in config.get("outputs", ())

    @property
    def precision(self) -> Precision:
        stated = self.meta.get("precision")
        return Precision(stated) if stated in NAMED_PRECISIONS else Precision.FP32

    def hash_of(self, key: str) -> object:
        """The hash of the "input" or "weights" that made it, if the file states one."""
        stated = self.meta.get(key)
        return stated.get("sha256") if isinstance(stated, dict) else stated

    def __str__(self) -> str:
        return f"{self.source}: '{self.name}'" if self.name else self.source

    @property
    def is_dense(self) -> bool:
        return "coords" not in self.parts

    def read_values(self) -> Array:
        """The features, or the whole of a dense array."""
        with located(self):
            if "features" not in self.parts:
                raise SpcliError("there are coords, but no features")
            return self._part("features")

    def read(self) -> Rows:
        """The rows of a sparse tensor, as they were saved."""
        values = self.read_values()
        with located(self):
            coords = whole_numbers(self._part("coords"), "coords")
            values = values[:, None] if values.ndim == 1 else values
            if coords.ndim != 2 or not 2 <= coords.shape[1] <= 5 or values.ndim != 2:
                raise SpcliError(
                    f"coords has shape {list(coords.shape)} and features {list(values.shape)}",
                    "They must be [N, 4] or [N, 3], and [N, channels].",
                )
            stride = self._part("stride").ravel().tolist() if "stride" in self.parts else []
        if len(coords) != len(values):
            raise RowCountError(self, coords, values)
        return Rows(coords, values, tuple(stride) or None)

    def judged_sites(self) -> Array | None:
        """The only sites that the tensor covers, in a dump that `diff --shrink` wrote."""
        if "judged" not in self.parts or self.is_dense:
            return None
        with located(self):
            sites = whole_numbers(self._part("judged"), "judged")
            if sites.shape[1:] != self._part("coords").shape[1:]:
                raise SpcliError("'judged' must list sites as 'coords' does")
        return sites

    def _part(self, role: str) -> Array:
        return real_numbers(self.parts[role](), role)


Dump = dict[str, Entry]
Saved = PathLike | Results | Mapping[str, Any] | SparseTensor | tuple[Any, Any] | list[Any] | Array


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
    return {UNNAMED: Entry(argument, UNNAMED, {"features": partial(_read_array, path)})}


def split_pair(argument: str) -> tuple[Path, Path] | None:
    """The two files of FEATURES:COORDS. A comma may stand for the colon."""
    for mark in re.finditer("[:,]", argument):
        pair = Path(argument[: mark.start()]), Path(argument[mark.end() :])
        if all(map(is_array_file, pair)) and not os.path.lexists(argument):
            return pair
    return None


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() == ".npy" or libspconv.is_tensor_file(path)


def _read_array(path: Path) -> Array:
    if libspconv.is_tensor_file(path):
        return libspconv.read_tensor_file(path)
    if read_head(path, 6) != b"\x93NUMPY" and path.suffix.lower() != ".npy":
        raise SpcliError("this is not an .npz, .npy or .tensor file")
    return read_npy(path)


def _read_named(path: Path) -> Array:
    with located(path):
        return _read_array(path)


def _pair_parts(argument: str, paths: Sequence[Path]) -> dict[str, _Reader]:
    """The files may come in either order, if their dtypes or names tell them apart."""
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


def _grouped_by_tensor(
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
    return _grouped_by_tensor(path, {key: partial(read, key) for key in keys}, meta)


def _open_folder(folder: Path) -> Dump:
    with located(folder):
        files = [path.relative_to(folder) for path in sorted(folder.rglob("*"))]
        files = [file for file in files if not any(part.startswith(".") for part in file.parts)]
        archives = [file for file in files if file.suffix.lower() == ".npz"]
        arrays = [f for f in files if f.suffix.lower() != ".npz" and is_array_file(folder / f)]
    note_inputs(folder / file for file in archives + arrays)
    readers: dict[str, _Reader] = {}
    for file in arrays:
        if (key := _key_of_file(file)) in readers:
            raise SpcliError(f"{folder}: two files are named '{key}'")
        readers[key] = partial(_read_named, folder / file)
    dump = _grouped_by_tensor(folder, readers, {})
    for file in archives:
        for name, entry in _open_archive(folder / file).items():
            key = "/".join(filter(None, [file.with_suffix("").as_posix(), name]))
            if dump.setdefault(key, entry) is not entry:
                raise SpcliError(f"{folder}: two tensors are named '{key}'")
    if not dump:
        kinds = listing((".npz", *ARRAY_SUFFIXES))
        raise SpcliError(f"{folder}: the folder holds no tensors in files of these kinds: {kinds}")
    return dump


def is_path(saved: object) -> TypeGuard[PathLike]:
    return isinstance(saved, str | os.PathLike)


def open_saved(saved: Saved, label: str) -> tuple[Dump, str]:
    """The tensors, and their source's name for messages: the path, or else `label`."""
    if isinstance(saved, str | os.PathLike):
        return open_dump(os.fspath(saved)), os.fspath(saved)
    meta = saved.meta if isinstance(saved, Results) else {}
    tensors = saved.tensors if isinstance(saved, Results) else saved
    dump, arrays = {}, {}
    for name, value in (tensors if isinstance(tensors, Mapping) else {UNNAMED: tensors}).items():
        if not isinstance(name, str):
            raise SpcliError(f"{label} has the key {name!r}, and tensors' names must be text")
        if (parts := _sparse_parts(value)) is not None:
            dump[name] = Entry(label, name, parts, meta)
        elif name not in ("meta", "point_voxel"):  # As in an .npz, such as NAME/coords.
            arrays[name] = partial(_as_array, value)
    return dump | _grouped_by_tensor(label, arrays, meta), label


def _sparse_parts(value: Any) -> dict[str, Callable[[], Array]] | None:
    if isinstance(value, tuple) and len(value) == 2:
        parts = {"coords": value[0], "features": value[1]}
    elif hasattr(value, "coords") and hasattr(value, "features"):
        parts = {"coords": value.coords, "features": value.features}
    else:
        return None
    if isinstance(value, SparseTensor):
        parts["stride"] = value.stride
    return {role: partial(_as_array, array) for role, array in parts.items()}


def _as_array(values: Any) -> Any:
    """A torch tensor may be on a GPU, need a gradient, or have a type that NumPy lacks."""
    if not hasattr(values, "detach"):
        return values
    values = values.detach().cpu()
    return np.asarray(values.float() if str(values.dtype) == "torch.bfloat16" else values)
