"""Tensors from a file or from memory, as one kind of dump."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from spcli.data.tensor import Array, SparseTensor
from spcli.errors import SpcliError
from spcli.io.files import PathLike
from spcli.io.tensors.dumps import UNNAMED, Dump, Entry, grouped_by_tensor, open_dump
from spcli.io.tensors.results import Results

Saved = PathLike | Results | Mapping[str, Any] | SparseTensor | tuple[Any, Any] | list[Any] | Array


def is_path(saved: object) -> bool:
    return isinstance(saved, str | os.PathLike)


def open_saved(saved: Saved, label: str) -> tuple[Dump, str]:
    """The tensors, and how messages call their source. `label` stands for tensors in memory."""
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
    return dump | grouped_by_tensor(label, arrays, meta), label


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
