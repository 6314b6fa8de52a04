"""The fields that follow the standard ones in each LAS point, and the VLR that describes them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.io.text import decode_text

LONGEST_NAME = 32
UNDESCRIBED = "ExtraBytes"  # The name of the bytes that no entry covers.

_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
_HAS_NO_DATA, _HAS_SCALE, _HAS_OFFSET = 1, 8, 16
_ENTRY = np.dtype(
    [
        ("reserved", "V2"),
        ("type", "u1"),  # 0 is for plain bytes, and then `options` counts them.
        ("options", "u1"),
        ("name", f"S{LONGEST_NAME}"),
        ("unused", "V4"),
        ("no_data", "V24"),
        ("limits", "V48"),
        ("scale", "<f8", 3),
        ("offset", "<f8", 3),
        ("description", "S32"),
    ]
)
MOST_FIELDS = 65535 // _ENTRY.itemsize


@dataclass(frozen=True)
class ExtraField:
    name: str
    dtype: np.dtype[Any]
    count: int
    start: int  # The byte offset within a point record.
    entry: bytes | None  # Its descriptor in the VLR. None for bytes without a type.

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.count

    def stored(self, points: Array) -> Array:
        """The values before scaling, as [points, count]."""
        table = points.view(np.uint8).reshape(len(points), points.itemsize)
        return table[:, self.start : self.start + self.size].view(self.dtype)

    def values(self, points: Array) -> Array:
        """The values with their scale and offset applied, and NaN for `no_data`."""
        values = stored = self.stored(points)
        entry = np.frombuffer(self.entry or bytes(_ENTRY.itemsize), _ENTRY)[0]
        if entry["options"] & (_HAS_SCALE | _HAS_OFFSET):
            scale = entry["scale"][: self.count] if entry["options"] & _HAS_SCALE else np.ones(1)
            offset = entry["offset"][: self.count] if entry["options"] & _HAS_OFFSET else 0
            values = stored * scale + offset
        if entry["options"] & _HAS_NO_DATA:
            no_data = np.frombuffer(entry["no_data"], f"<{self.dtype.kind}8", self.count)
            with np.errstate(all="ignore"):
                is_missing = stored == no_data.astype(self.dtype)
            if is_missing.any():
                values = np.where(is_missing, np.nan, values)
        return values[:, 0] if self.count == 1 else values


def new_entry(name: str, dtype: np.dtype[Any]) -> bytes:
    entry = np.zeros(1, _ENTRY)
    entry["type"], entry["name"] = 1 + _TYPES.index(dtype.str[1:]), name.encode()
    return entry.tobytes()


def parse_extra_fields(descriptions: list[bytes], point_format: Any) -> list[ExtraField]:
    """The fields that the VLRs describe. Some surveys have several VLRs, or an outdated one."""
    fields: list[ExtraField] = []
    start, end = point_format.num_standard_bytes, point_format.size
    for index, data in enumerate(descriptions if start < end else ()):
        more = _parse(data, start) if len(data) % _ENTRY.itemsize == 0 else []
        needed = start + sum(field.size for field in more)
        if needed > end and index == 0:
            raise SpcliError(f"its extra fields need points of {needed} bytes, and they have {end}")
        if needed <= end:
            fields, start = fields + more, needed
    if start < end:
        fields.append(ExtraField(UNDESCRIBED, np.dtype("u1"), end - start, start, None))
    taken, named = {"x", "y", "z", *point_format.standard_dimension_names}, []
    for field in fields:
        name = field.name
        while name in taken:
            name += "_"
        taken.add(name)
        named.append(ExtraField(name, field.dtype, field.count, field.start, field.entry))
    return named


def _parse(data: bytes, start: int) -> list[ExtraField]:
    fields = []
    for entry in np.frombuffer(data, _ENTRY):
        name, code = decode_text(entry["name"].partition(b"\0")[0]), int(entry["type"])
        if code > 3 * len(_TYPES):
            raise SpcliError(f"the extra field '{name}' has the type {code}, which LAS lacks")
        if code == 0:
            field = ExtraField(name, np.dtype("u1"), int(entry["options"]), start, None)
        else:
            more, kind = divmod(code - 1, len(_TYPES))
            field = ExtraField(name, np.dtype(f"<{_TYPES[kind]}"), 1 + more, start, entry.tobytes())
        if field.count:
            fields.append(field)
        start += field.size
    return fields
