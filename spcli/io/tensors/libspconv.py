"""libspconv's `.tensor` file: one array behind a header of little-endian int32 words."""

import math
import struct
from pathlib import Path

import numpy as np

from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.io.clouds.records import count_mismatch
from spcli.io.files import file_size, read_head

SIGNATURE = b"\x01\x11\xff\x33"
_MOST_DIMENSIONS = 16
_TYPES = {1: "<i4", 2: "<f2", 3: "<f4", 4: "<i8", 5: "<u8", 6: "<u4", 7: "i1", 8: "u1"}


def is_tensor_file(path: Path) -> bool:
    """libspconv's own samples have names such as `infer.xyz.voxels`, so the content decides."""
    if path.suffix.lower() == ".tensor":
        return True
    try:
        return read_head(path, len(SIGNATURE)) == SIGNATURE
    except (OSError, ValueError):
        return False  # Whoever reads the file reports why it cannot be read.


def read_tensor_file(path: Path) -> Array:
    head, size = read_head(path), file_size(path)
    if not head.startswith(SIGNATURE):
        raise SpcliError("the file does not start with the signature of a libspconv tensor")
    if size < 12:
        raise SpcliError(f"the file has {size} bytes, and a libspconv header needs at least 12")
    dimensions, code = struct.unpack_from("<2I", head, 4)
    if dimensions > _MOST_DIMENSIONS or code not in _TYPES:
        raise SpcliError(f"the header gives {dimensions} dimensions and the type code {code}")
    if size < (start := 12 + 4 * dimensions):
        raise count_mismatch(start, size, "bytes of header")
    shape, dtype = struct.unpack_from(f"<{dimensions}I", head, 12), np.dtype(_TYPES[code])
    if (needed := math.prod(shape) * dtype.itemsize) != size - start:
        raise count_mismatch(needed, size - start, f"bytes for an array of {list(shape)}")
    return np.fromfile(path, dtype, offset=start).reshape(shape)
