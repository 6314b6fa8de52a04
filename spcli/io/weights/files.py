"""Files of named weights: our own `.safetensors` and `.npz`, and torch checkpoints."""

import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from spcli.data.tensor import Array
from spcli.errors import SpcliError, located, require_version
from spcli.io.arrays import Archive, write_npz
from spcli.io.files import atomic_write, read_head
from spcli.io.weights.lazy import LazyArray, decode
from spcli.io.weights.torch_files import is_torch_file, read_torch_file

FORMAT_VERSION = 1  # A file that states none, as other tools write them, has version 1.
_VERSION_KEY = "spcli_format_version"
_SAFETENSORS_TYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
}  # fmt: skip


@dataclass(frozen=True)
class WeightsFile:
    source: str
    arrays: dict[str, LazyArray]
    is_ours: bool = False  # spcli wrote it, so its layout is native whatever the config states.
    is_torch: bool = False

    @classmethod
    def of(cls, source: str, arrays: Mapping[str, Array], is_ours: bool) -> "WeightsFile":
        return cls(source, {key: LazyArray.of(array) for key, array in arrays.items()}, is_ours)

    def in_memory(self) -> "WeightsFile":
        return replace(self, arrays={key: lazy.in_memory() for key, lazy in self.arrays.items()})

    def read(self, key: str) -> Array:
        with located(f"'{key}'"):
            return self.arrays[key].read()


def read_weights(path: Path) -> WeightsFile:
    with located(path):
        head = read_head(path)
        if is_torch_file(head) and path.suffix.lower() != ".npz":
            if not (tensors := read_torch_file(path)):
                raise SpcliError("the checkpoint holds no tensors")
            return WeightsFile(str(path), tensors, is_torch=True)
        if head[8:9] == b"{":
            arrays, version = _read_safetensors(path)
        elif head.startswith(b"PK") or path.suffix.lower() == ".npz":
            with Archive(path) as archive:
                arrays = {key: LazyArray.of(array) for key, array in archive.items()}
            version = str(arrays.pop(_VERSION_KEY).read()) if _VERSION_KEY in arrays else None
        elif head.startswith(b"version https://git-lfs"):
            raise SpcliError("this is a Git LFS pointer, not the weights", "Run git lfs pull.")
        else:
            raise SpcliError("this is not a torch checkpoint, a .safetensors file or an .npz")
        if version is not None:
            require_version(version, FORMAT_VERSION)
        return WeightsFile(str(path), arrays, is_ours=version is not None)


def _read_safetensors(path: Path) -> tuple[dict[str, LazyArray], str | None]:
    data = path.read_bytes()
    try:
        entries = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise SpcliError(f"cannot read this safetensors file ({error})") from None
    arrays = {}
    for name, entry in entries:
        if type_name := _SAFETENSORS_TYPES.get(entry["dtype"]):
            arrays[name] = LazyArray.of(decode(entry["data"], type_name).reshape(entry["shape"]))
        else:
            arrays[name] = LazyArray.unsupported(tuple(entry["shape"]), entry["dtype"])
    header = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])
    return arrays, (header.get("__metadata__") or {}).get(_VERSION_KEY)


def check_weights_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".safetensors", ".npz"):
        raise SpcliError(f"{path}: weights are written as .safetensors or .npz")


def write_weights(path: Path, arrays: Mapping[str, Array]) -> None:
    check_weights_suffix(path)
    if path.suffix.lower() == ".npz":
        write_npz(path, {**arrays, _VERSION_KEY: np.array(FORMAT_VERSION)})
    else:
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        with atomic_write(path) as file:
            file.write(safetensors.numpy.save(contiguous, {_VERSION_KEY: str(FORMAT_VERSION)}))
