"""Parts of one cloud, or several clouds, joined without losing a field, a digit or a CRS."""

import math
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import IO, Any

import numpy as np

from spcli.data.cloud import COLORS, CloudDetails, Fields, PointCloud, plain_name
from spcli.data.tensor import AXIS_NAMES
from spcli.data.units import same_lengths
from spcli.errors import SpcliError, listing, located, option
from spcli.io.clouds.columns import SECONDS_IN_A_WEEK, Losses, converted, differs, is_standard_time

# For a cloud that lacks the field. Other floats are NaN there, and other integers 0.
_FILLS = {"return_number": 1, "number_of_returns": 1, **dict.fromkeys(("gps_time", *COLORS), 0)}


class Spool:
    """Clouds that can be passed over many times. All but the first wait in `file`."""

    def __init__(self, first: PointCloud, rest: Iterable[PointCloud], file: IO[bytes]) -> None:
        self._first, self._file, self._starts = first, file, list[int]()
        for cloud in rest:
            self._starts.append(file.tell())
            pickle.dump(cloud, file, pickle.HIGHEST_PROTOCOL)

    def __len__(self) -> int:
        return 1 + len(self._starts)

    def __iter__(self) -> Iterator[PointCloud]:
        yield self._first
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)


class Parts:
    """One or more clouds, each brought to the same fields, types, colour scale, CRS and LAS header.

    A field that a cloud lacks is filled in. Clouds in different units, coordinate systems or kinds
    of GPS time are refused. Each pass over the clouds holds one at a time.
    """

    def __init__(self, clouds: Sequence[PointCloud] | Spool) -> None:
        self.losses = Losses()  # What joining the clouds has changed.
        self.count = len(next(iter(clouds)))  # Of the points in all parts.
        self._clouds = clouds
        self._header: Any = None  # The one that several LAS files share.
        self._unlike_in_las: set[str] = set()  # The fields that those files encode differently.
        self._spellings: dict[str, str] = {}  # By plain name: LAS's, or else the first cloud's.
        if len(clouds) > 1:
            self._compare_metadata()
            self._compare_fields()
            if math.prod(self._details.organized or ()) != self.count:
                self._details.organized = None

    def __iter__(self) -> Iterator[PointCloud]:
        return map(self._conform, self._clouds) if len(self._clouds) > 1 else iter(self._clouds)

    @cached_property
    def first(self) -> PointCloud:
        return next(iter(self))

    def whole(self) -> PointCloud:
        parts = list(self)
        if len(parts) == 1:
            return parts[0].with_fields(parts[0].fields)
        fields = parts[0].fields
        las: Any = fields.las
        columns = {n: np.concatenate([part.fields[n] for part in parts]) for n in fields.replaced}
        if las is not None:
            blocks = [part.fields.las.records.view(np.uint8) for part in parts if part.fields.las]
            las = replace(las, records=np.concatenate(blocks).view(las.records.dtype))
        return parts[0].with_fields(Fields(fields.columns | columns, las))

    def _compare_metadata(self) -> None:
        files: dict[str, CloudDetails] = {}
        headers, is_standard = [], dict[str, bool]()
        first = reference = next(iter(self._clouds))
        for cloud in self._clouds:
            las = cloud.details.las
            if cloud.source not in files:
                files[cloud.source] = replace(
                    cloud.details, las=None, selected=None, own_sweep=None
                )
                headers += [las.header] if las else []
                uses = Counter(map(plain_name, cloud.fields))
                own = {plain_name(n): n for n in cloud.fields if uses[plain_name(n)] == 1}
                self._spellings = self._spellings | own if las else own | self._spellings
            reference = _better_referenced(reference, cloud)
            with located(cloud.source):
                key = cloud.field_like("gps_time")
            if key and (times := cloud.fields[key]).any():
                # Many headers say week time by default, whatever their points hold.
                is_stated = las is not None and las.header.fixed.global_encoding.gps_time_type
                if not is_standard.get(cloud.source):
                    is_standard[cloud.source] = bool(is_stated) or is_standard_time(times)
        self._spellings |= {name: name for name in (*AXIS_NAMES, *COLORS)}
        _check_same_times(is_standard)
        self._source, self._are_all_las = first.source, len(headers) == len(files)
        self._details = details = files[first.source]
        if len(files) == 1:
            return
        details.organized = details.viewpoint = details.stamp = details.frame_id = None
        details.crs = reference.details.crs
        details.unread = tuple({what: None for each in files.values() for what in each.unread})
        if len({each.labelling for each in files.values()}) > 1:
            details.labelling = None
        if headers:
            from spcli.io.clouds.las.versions import shared_header

            has_standard_time = any(is_standard.values())
            self._header, self._unlike_in_las = shared_header(
                headers, has_standard_time, self.losses
            )
            if not self._are_all_las:
                self.losses.append("it does not hold the LAS headers, since not all inputs are LAS")

    def _in_shared_form(self, cloud: PointCloud) -> PointCloud:
        """With the others' spellings of its fields, or under the shared LAS header."""
        if cloud.details.las is None:
            names = [self._spellings.get(plain_name(name), name) for name in cloud.fields]
            if len(set(names)) < len(names):  # It has two spellings of one name.
                return cloud
            return cloud.with_fields(dict(zip(names, cloud.fields.values(), strict=True)))
        if self._header is None:
            return cloud
        from spcli.io.clouds.las.versions import under_header

        return under_header(cloud, self._header, self._unlike_in_las, self.losses)

    def _compare_fields(self) -> None:
        self.count = 0
        self._shapes: dict[str, tuple[int, ...]] = {}  # Of one point's values.
        self._color_scales: dict[str, int] = {}  # Of each source, whose parts may infer less.
        self._recoded: set[str] = set()  # The fields that cannot stay in LAS records.
        types: dict[str, Counter[np.dtype[Any]]] = {}
        nonzero = set()
        for cloud in map(self._in_shared_form, self._clouds):
            self.count += len(cloud)
            self._recoded |= set(cloud.fields.replaced)
            for name, values in cloud.fields.items():
                if self._shapes.setdefault(name, values.shape[1:]) != values.shape[1:]:
                    raise SpcliError(
                        f"'{name}' has another number of values for each point in {cloud.source} "
                        "than in the clouds before it"
                    )
                types.setdefault(name, Counter())[values.dtype] += 1
                if name not in nonzero and values.any():
                    nonzero.add(name)
            if cloud.color_scale and any(cloud[name].any() for name in COLORS):
                known = self._color_scales.get(cloud.source, 0)
                self._color_scales[cloud.source] = max(known, cloud.color_scale)
        self._types = {name: self._common_type(name, set(each)) for name, each in types.items()}
        partial = [name for name, each in types.items() if each.total() < len(self._clouds)]
        self._recoded |= {*partial, *(name for name, each in types.items() if len(each) > 1)}
        if len(set(self._color_scales.values())) > 1:
            self._recoded |= set(COLORS)
        if used := [name for name in partial if name in nonzero]:
            self.losses.append(f"only some clouds have {listing(used)}, so the rest is filled in")

    def _common_type(self, name: str, types: set[np.dtype[Any]]) -> np.dtype[Any]:
        if name in COLORS and len(set(self._color_scales.values())) > 1:
            return np.result_type(np.float64 if any(t.kind == "f" for t in types) else "u2", *types)
        common = np.result_type(*types)
        if common.kind != "f" or not any(t.kind in "iu" and t.itemsize == 8 for t in types):
            return common
        # NumPy joins 64-bit integers with other kinds as float64, which rounds nanoseconds.
        has_floats = any(each.kind == "f" for each in types)
        for kind in ("f8", "i8", "u8") if has_floats else ("i8", "u8", "f8"):
            columns = (cloud.fields[name] for cloud in self._clouds if name in cloud.fields)
            if not any(differs(values, converted(values, kind)) for values in columns):
                return np.dtype(kind)
        raise SpcliError(
            f"no type holds every value of '{name}', which is {listing(sorted(map(str, types)))}",
            "Convert the clouds to one type first.",
        )

    def _conform(self, cloud: PointCloud) -> PointCloud:
        scale = max(self._color_scales.values(), default=cloud.color_scale or 255)
        factor = scale // self._color_scales.get(cloud.source, scale)
        cloud, columns = self._in_shared_form(cloud), dict.fromkeys(self._types)
        for name, kind in self._types.items():
            if name not in cloud.fields:
                missing = _FILLS.get(name, np.nan if kind.kind == "f" else 0)
                columns[name] = np.full((len(cloud), *self._shapes[name]), missing, kind)
            elif name in self._recoded or not self._are_all_las:
                values = cloud.fields[name].astype(kind, copy=False)
                # As a new view, so that it counts as replaced in every part.
                columns[name] = values * factor if name in COLORS and factor > 1 else values[:]
        las = cloud.details.las if self._are_all_las else None
        joined = cloud.with_fields(Fields(columns, las))
        joined.source, joined.details = self._source, replace(self._details, las=las)
        joined.color_scale = scale if set(COLORS) <= columns.keys() else None
        return joined


def _better_referenced(first: PointCloud, other: PointCloud) -> PointCloud:
    """Of two clouds in one frame, the one whose CRS says more. Two frames are refused."""
    a, b = first.details.crs, other.details.crs
    if a and b and a.states(b) and first.details.units == other.details.units:
        return first
    if not same_lengths(first.units, other.units):
        units = [f"is in {c.units}" if c.units else "states no units" for c in (first, other)]
        raise SpcliError(
            f"{first.source} {units[0]}, but {other.source} {units[1]}",
            f"Convert one of them, or correct a header with {option('units')} or {option('crs')}.",
        )
    if a is None or b is None:
        return first if b is None else other
    if not a.same_as(b):
        raise SpcliError(
            f"{first.source} and {other.source} have different coordinate systems or vertical "
            f"datums: {a.name or 'a user-defined one'} and {b.name or 'a user-defined one'}",
            f"Reproject one of them first, or correct a header with {option('crs')}.",
        )
    return other if b.has_vertical_datum and not a.has_vertical_datum else first


def _check_same_times(is_standard: dict[str, bool]) -> None:
    sources = {kind: source for source, kind in is_standard.items()}
    if len(sources) > 1:
        formula = {"gps_time": f"gps_time+WEEK*{SECONDS_IN_A_WEEK}-1e9"}
        raise SpcliError(
            f"{sources[False]} has GPS week time, but {sources[True]} has standard GPS time",
            f"Convert the first with {option('fields', formula)}, where WEEK is its GPS week.",
        )
