"""Storing fields in LAS points: in a standard field where one fits, else as extra bytes."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import laspy
import numpy as np

from spcli.data.cloud import COLORS, EXACT_PREFIX, PointCloud, plain_name
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing, option
from spcli.io.clouds.columns import (
    Losses,
    converted,
    differs,
    flattened,
    is_standard_time,
    nearest_integers,
    quantized,
    widened,
)
from spcli.io.clouds.contents import Columns
from spcli.io.clouds.las.header import (
    EXTRA_BYTES,
    LONGEST_NAME,
    MOST_FIELDS,
    STANDARD_TIME,
    Header,
    Record,
    new_descriptor,
)
from spcli.io.clouds.las.reader import COLOR_NAMES

DEGREES_PER_SCAN_ANGLE = 0.006
_SCAN_DEGREES = "scan_angle_rank"  # Point formats from 6 on have `scan_angle` in its place.


def standard_names(cloud: PointCloud, point_format: Any) -> dict[str, str]:
    """The standard field that each replaced field means, as `scalar_Gps_Time` means `gps_time`."""
    standard = [n for n in point_format.standard_dimension_names if n not in (*"XYZ", *COLOR_NAMES)]
    spellings = {plain_name(name): name for name in (*standard, _SCAN_DEGREES)}
    names, found = cloud.fields.replaced, {}
    if cloud.color_scale and "red" in point_format.dimension_names and set(names) & set(COLORS):
        found = dict(zip(COLORS, COLOR_NAMES, strict=True))
    for name in (name for name in names if cloud.fields[name].ndim == 1):
        meant = spellings.get(plain_name(name))
        if meant == "scan_angle" and name != meant and cloud[name].dtype.kind == "f":
            meant = _SCAN_DEGREES
        if meant and (meant == name or meant not in (*cloud.fields, *found.values())):
            found[name] = meant
    return found


class FieldEncoder:
    """The layout of the point records for a cloud, and the code that fills them part by part.

    A field that is still as a LAS source had it is copied as bytes, and is never decoded.
    """

    def __init__(self, header: Header, parts: Iterator[PointCloud], losses: Losses) -> None:
        """Passes over all the parts only if standard fields get new values."""
        first = next(parts)
        self.header, self._format = header, header.point_format
        self._replaced = [name for name in first.fields.replaced if name not in tuple(AXIS_NAMES)]
        self._standard = standard_names(first, self._format)
        self._factors: dict[str, float] = {}  # For the fields that LAS has on a scale of 16 bits.
        self._exact: list[str] = []  # The fields that also get an `exact_NAME`.
        # Angles in degrees, for a point format that has finer steps. They are kept as extra bytes.
        self._degrees = next((n for n, s in self._standard.items() if s == _SCAN_DEGREES), None)
        if self._degrees and self._format.id >= 6:
            del self._standard[self._degrees]
        else:
            self._degrees = None
        self._survey(first, itertools.chain([first], parts), losses)
        self._lay_out(first, losses)

    def _survey(self, first: PointCloud, parts: Iterable[PointCloud], losses: Losses) -> None:
        """Find the values that do not fit their standard fields, and decide how to keep them."""
        misfits, beyond_one, beyond_bytes = set[str](), set[str](), False
        for part in parts if self._standard else ():
            for name, standard in self._standard.items():
                values = part.fields[name]
                if differs(values, self._nearest(standard, values)):
                    misfits.add(name)
                if standard in ("intensity", "nir") and ((values < 0) | (values > 1)).any():
                    beyond_one.add(name)
                if standard in COLOR_NAMES and first.color_scale == 255:
                    beyond_bytes |= differs(values, converted(values, "u1"))
                if standard == "gps_time" and is_standard_time(values):
                    self.header = self.header.with_encoding(on=STANDARD_TIME)
        for name, standard in list(self._standard.items()):
            if standard in COLOR_NAMES:  # A note, or else the exact values, undoes the scaling.
                self._factors[name] = 65535 / (first.color_scale or 65535)
                are_bytes = first.color_scale == 255 and not beyond_bytes
                self.header = self.header.with_notes(color_scale=255 if are_bytes else None)
                is_changed = name in misfits or first.color_scale != 65535
                self._exact += [name] if is_changed and not are_bytes else []
            elif name in misfits and standard == "classification":
                if name != standard:  # Another program's field of that name is then left as it is.
                    del self._standard[name]
            elif name in misfits:
                self._exact.append(name)
                if standard in ("intensity", "nir") and name not in beyond_one:
                    self._factors[name] = 65535
                elif standard != "gps_time":
                    dimension = self._format.dimension_by_name(standard)
                    loss = f"'{standard}' is rounded into {dimension.min} to {dimension.max}"
                    if first.details.las_layout.has_extra_bytes:
                        loss += f" for other programs, and kept in '{EXACT_PREFIX}{standard}'"
                    losses.append(loss)

    def _lay_out(self, first: PointCloud, losses: Losses) -> None:
        """The source's extra fields that are unchanged come first, and then the new ones."""
        kept, extras, exact = [], {}, set[str]()
        if not first.details.las_layout.has_extra_bytes:
            self._exact = []
        else:
            unchanged = first.fields.keys() - self._replaced
            stored = {self.header.names[name] for name in unchanged if name in self.header.names}
            exact = (stored - set(self._standard.values())) & self.header.exact
            stored |= {EXACT_PREFIX + name for name in exact}
            kept = [field for field in self.header.extra_fields if field.name in stored]
            extras = self._extras(first)
        exact |= {self._standard[name] for name in self._exact}
        self.header = replace(self.header, exact=frozenset(exact))
        self._kept, self._types = kept, {name: widened(v).dtype for name, v in extras.items()}
        self.keeps_layout = not extras and kept == self.header.extra_fields
        if self.keeps_layout:
            return
        descriptors: list[bytes] = []
        taken = {*self._format.standard_dimension_names, *(f.name for f in kept)}
        for field in kept:
            # Fields can only follow described bytes, and laspy misreads a descriptor of plain ones.
            stem = _cut(field.name, LONGEST_NAME - 6)
            plain = (new_descriptor(f"{stem}_{index}", field.dtype) for index in range(field.count))
            descriptors += [field.descriptor] if field.descriptor else plain
        for name, kind in self._types.items():
            if (short := _cut(name, LONGEST_NAME)) in taken:
                raise SpcliError(f"two fields would be named '{short}'")
            if short != name:
                losses.append(f"'{name}' is named '{short}'")
            taken.add(short)
            descriptors.append(new_descriptor(short, kind))
        if len(descriptors) > MOST_FIELDS:
            raise SpcliError(f"LAS holds {MOST_FIELDS} extra fields, and not {len(descriptors):,}")
        size = sum(field.size for field in kept) + sum(t.itemsize for t in self._types.values())
        header = self.header.with_format(str(self.header.fixed.version), self._format.id, size)
        record = Record(EXTRA_BYTES, b"Extra Bytes Record", b"".join(descriptors))
        self.header = header.with_record(record) if descriptors else header.without([EXTRA_BYTES])

    def _extras(self, cloud: PointCloud) -> Columns:
        extras: Columns = {}
        for name in dict.fromkeys([*self._replaced, *self._exact]):
            if name in self._exact:
                extras[EXACT_PREFIX + self._standard[name]] = cloud.fields[name]
            elif name not in self._standard:
                extras[_SCAN_DEGREES if name == self._degrees else name] = cloud.fields[name]
        return flattened(extras)

    def _nearest(self, standard: str, values: Array) -> Array:
        dimension = self._format.dimension_by_name(standard)
        if dimension.kind == laspy.DimensionKind.FloatingPoint:
            return converted(values, dimension.dtype)
        kind = dimension.dtype or np.dtype("u1")
        if values.dtype == kind:
            return values if dimension.dtype else np.minimum(values, dimension.max)
        return nearest_integers(values, dimension.min, dimension.max).astype(kind)

    def encode(self, cloud: PointCloud) -> Array:
        """The point records of one part. A new file's coordinates are still zero."""
        if unplanned := set(cloud.fields.replaced) - {*self._replaced, *AXIS_NAMES}:
            raise SpcliError(f"only some parts have new values for {listing(unplanned)}")
        points = np.zeros(len(cloud), self.header.point_format.dtype())
        record = laspy.PackedPointRecord(points, self.header.point_format)
        start = self._format.num_standard_bytes
        if (source := cloud.details.las) is None:
            # Each point is return 1 of 1.
            points["bit_fields"] = 0b0001_0001 if self._format.id >= 6 else 0b001_001
            if self._degrees and "scan_angle" not in self._standard.values():
                degrees = cloud.fields[self._degrees]
                record["scan_angle"] = quantized(degrees, 1 / DEGREES_PER_SCAN_ANGLE, "i2")
        else:
            copy_bytes(source.records, 0, points, 0, start)
            for field in self._kept:
                copy_bytes(source.records, field.start, points, start, field.size)
                start += field.size
        for name, standard in self._standard.items():
            record[standard] = self._stored(standard, cloud.fields[name], self._factors.get(name))
        for name, values in self._extras(cloud).items() if self._types else ():
            stored = converted(values, kind := self._types[name].newbyteorder("<"))
            if differs(values, stored):
                raise SpcliError(f"'{name}' changes its type from one part to the next")
            points.view(f"V{points.itemsize}").getfield(kind, start)[:] = stored
            start += kind.itemsize
        return points

    def _stored(self, standard: str, values: Array, factor: float | None) -> Array:
        if standard == "gps_time" and self.header.time_shift:
            return values - self.header.time_shift
        stored = quantized(values, factor, "u2") if factor else self._nearest(standard, values)
        if standard == "classification" and differs(values, stored):
            raise class_error(self._format, values[stored != values][0], "label_field")
        return stored


def class_error(point_format: Any, code: float, other_option: str | None = None) -> SpcliError:
    most = point_format.dimension_by_name("classification").max
    ways = [option("las_version", "1.4")] if point_format.id < 6 else []
    ways += [f"another field, named with {option(other_option)}"] if other_option else []
    return SpcliError(
        f"point format {point_format.id} holds the classes 0 to {most}, and not {code}",
        f"Such classes need {' or '.join(ways)}.",
    )


def copy_bytes(source: Array, start: int, target: Array, target_start: int, size: int) -> None:
    """Copy `size` bytes of each record. As one value, they move several times faster."""
    block = source.view(f"V{source.itemsize}").getfield(f"V{size}", start)
    target.view(f"V{target.itemsize}").getfield(f"V{size}", target_start)[:] = block


def _cut(name: str, size: int) -> str:
    return name.encode()[:size].decode(errors="ignore")
