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
from spcli.errors import SpcliError, located
from spcli.io.arrays import Archive, write_npz
from spcli.io.files import atomic_write, read_head
from spcli.io.weights.torch_files import LazyArray, is_torch_file, read_torch_file

FORMAT_VERSION = 1  # A file that states none, as other tools write them, has version 1.
_VERSION_KEY = "spcli_format_version"
_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2"}
_TYPES |= {"I8": "i1", "U8": "u1", "BOOL": "?"}


@dataclass(frozen=True)
class WeightsFile:
    source: str
    arrays: dict[str, LazyArray]
    is_ours: bool = False  # It says so itself, and so is native whatever the config states.
    is_torch: bool = False

    @classmethod
    def of(cls, source: str, arrays: Mapping[str, Array], is_ours: bool) -> "WeightsFile":
        return cls(source, {key: LazyArray(a.shape, a.view) for key, a in arrays.items()}, is_ours)

    def in_memory(self) -> "WeightsFile":
        arrays = {key: lazy.read() for key, lazy in self.arrays.items()}
        return replace(self, arrays=self.of(self.source, arrays, self.is_ours).arrays)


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
                arrays = dict(archive)
            version = str(arrays.pop(_VERSION_KEY)) if _VERSION_KEY in arrays else None
        elif head.startswith(b"version https://git-lfs"):
            raise SpcliError("this is a Git LFS pointer, not the weights", "Run git lfs pull.")
        else:
            raise SpcliError("this is not a torch checkpoint, a .safetensors file or an .npz")
        if version not in (None, str(FORMAT_VERSION)):
            raise SpcliError(
                f"the weights have format version {version}, "
                f"and this spcli reads version {FORMAT_VERSION}",
                "Upgrade spcli.",
            )
        return WeightsFile.of(str(path), arrays, is_ours=version is not None)


def _read_safetensors(path: Path) -> tuple[dict[str, Array], str | None]:
    data = path.read_bytes()
    try:
        entries = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise SpcliError(f"the safetensors file is damaged or cut short ({error})") from None
    arrays = {}
    for name, entry in entries:
        if entry["dtype"] == "BF16":  # NumPy lacks the type, which is the top half of a float32.
            flat = (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif entry["dtype"] in _TYPES:
            flat = np.frombuffer(entry["data"], _TYPES[entry["dtype"]])
        else:
            raise SpcliError(f"'{name}' has the type {entry['dtype']}, which spcli does not read")
        arrays[name] = flat.reshape(entry["shape"])
    header = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])
    return arrays, (header.get("__metadata__") or {}).get(_VERSION_KEY)


def write_weights(path: Path, arrays: Mapping[str, Array]) -> None:
    if path.suffix.lower() == ".npz":
        write_npz(path, {**arrays, _VERSION_KEY: np.array(FORMAT_VERSION)})
    elif path.suffix.lower() == ".safetensors":
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        with atomic_write(path) as file:
            file.write(safetensors.numpy.save(contiguous, {_VERSION_KEY: str(FORMAT_VERSION)}))
    else:
        raise SpcliError(f"{path}: weights are written as .safetensors or .npz")
